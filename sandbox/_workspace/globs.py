"""Glob patterns, matched one name at a time so that a walk can leave out what cannot match."""

import fnmatch
import functools
import re
from collections.abc import Callable

import bracex

from .._base.errors import RequestError
from .._base.text import shared_length

_MAX_ALTERNATIVES = 256
_MAX_PATTERN = 4096
_WILD = re.compile(r"[*?\[]")

# An alternative, and how many of its segments are behind us.
State = frozenset[tuple[int, int]]


class Glob:
    """A pattern without a slash matches a name at any depth; one with a slash starts at the search root."""

    def __init__(self, pattern: str) -> None:
        if not pattern or len(pattern) > _MAX_PATTERN:
            raise RequestError(f"A glob pattern must have 1 to {_MAX_PATTERN} characters, such as '**/*.py'.")
        if pattern.startswith("!"):
            raise RequestError("A glob cannot exclude with '!'. Name what to include, such as '*.{py,md}'.")
        try:
            alternatives = [_segments(each) for each in bracex.expand(pattern, limit=_MAX_ALTERNATIVES)]
        except (bracex.ExpansionLimitException, RecursionError):
            raise RequestError(f"The braces give over {_MAX_ALTERNATIVES} patterns. Use a wildcard instead.") from None
        shared = alternatives[0][: shared_length(*(each[:-1] for each in alternatives))] if alternatives else []
        literal = next((index for index, segment in enumerate(shared) if _WILD.search(segment)), len(shared))
        # The leading directories go to the resolver, which follows links that stay inside and refuses the others.
        self.directory = "/".join(shared[:literal]) or ("/" if literal else "")
        self._alternatives = [[segment for segment in each[literal:] if segment != "."] for each in alternatives]
        if any(".." in each or "" in each for each in self._alternatives):
            raise RequestError("'..' and a leading '/' must come before any wildcard or brace. Use `path` instead.")
        self.names = {segment for each in self._alternatives for segment in each if not _WILD.search(segment)}
        self.start = self._closure({(index, 0) for index in range(len(self._alternatives))})
        self._names_directories = all(each[-1:] != ["**"] for each in self._alternatives)
        self._file_tests: dict[State, Callable[[str], object]] = {}

    def enter(self, state: State, directory: str) -> State:
        """The state inside a directory; empty if nothing in there can match."""
        following = set()
        for index, position in state:
            segments = self._alternatives[index]
            if segments[position] == "**":
                following.add((index, position))
            elif position + 1 < len(segments) and re.match(_expression(segments[position]), directory):
                following.add((index, position + 1))
        return self._closure(following)

    def file_test(self, state: State) -> Callable[[str], object]:
        if state not in self._file_tests:
            last = [self._alternatives[index][-1] for index, at in state if at == len(self._alternatives[index]) - 1]
            self._file_tests[state] = re.compile("|".join(map(_expression, last)) or "(?!)").match
        return self._file_tests[state]

    def names_directory(self, state: State, name: str) -> bool:
        """A last `**` asks for the files below, not for every directory on the way."""
        return self._names_directories and bool(self.file_test(state)(name))

    def _closure(self, positions: set[tuple[int, int]]) -> State:
        """`**` also stands for no directory at all."""
        closed = set()
        for index, position in positions:
            segments = self._alternatives[index]
            while position < len(segments):
                closed.add((index, position))
                position = position + 1 if segments[position] == "**" else len(segments)
        return frozenset(closed)


@functools.lru_cache(maxsize=1024)
def _expression(segment: str) -> str:
    """fnmatch's expressions cannot backtrack without bound. A name such as `[id]` also matches itself."""
    return rf"{fnmatch.translate(segment)}|{re.escape(segment)}\Z" if "[" in segment else fnmatch.translate(segment)


def _segments(pattern: str) -> list[str]:
    if "/" not in pattern:
        return ["**", pattern or "."]
    first, *rest = (pattern + "**" if pattern.endswith("/") else pattern).split("/")
    return [first, *filter(None, rest)]

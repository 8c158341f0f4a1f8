"""Glob patterns, matched one name at a time so that a walk can leave out what cannot match."""

import fnmatch
import functools
import re
from collections.abc import Callable
from itertools import takewhile

import bracex

from .._base.errors import RequestError
from .._base.text import shared_length

# Braces multiply: twenty pairs of them would give a million patterns.
_MAX_ALTERNATIVES = 256
_MAX_PATTERN = 4096
_WILDCARD = re.compile(r"[*?\[]")
_MATCHES_NOTHING = "(?!)"

# The braces of a pattern expand to alternatives, and each of those is split at its slashes into segments.
# The state of a directory says what can still match in it: pairs of an alternative's index and its next segment's.
State = frozenset[tuple[int, int]]


class Glob:
    """A pattern without a slash matches a name at any depth; one with a slash starts at the search root."""

    def __init__(self, pattern: str) -> None:
        alternatives = _expand(pattern)
        leading = _leading_directories(alternatives)
        # The leading directories go to the resolver, which follows links that stay inside and refuses the others.
        self.directory = "/" if leading == [""] else "/".join(leading)
        self._alternatives = [_checked(segments[len(leading) :]) for segments in alternatives]

        # The segments without a wildcard. A search includes an ignored entry if the pattern spells out its name.
        self.names: set[str] = set()
        for segments in self._alternatives:
            self.names.update(segment for segment in segments if not _WILDCARD.search(segment))

        self.start = self._state({(index, 0) for index in range(len(self._alternatives))})
        # A last `**` asks for the files below, not for every directory on the way.
        self._can_match_directories = all(segments[-1:] != ["**"] for segments in self._alternatives)
        self._name_matchers: dict[State, Callable[[str], object]] = {}

    def enter(self, state: State, directory: str) -> State:
        """The state inside a directory. It is empty if nothing in there can match."""
        following = set()
        for index, position in state:
            segments = self._alternatives[index]
            if segments[position] == "**":
                following.add((index, position))
            elif position + 1 < len(segments) and re.match(_expression(segments[position]), directory):
                following.add((index, position + 1))
        return self._state(following)

    def name_matcher(self, state: State) -> Callable[[str], object]:
        """A function that tells whether a name, in a directory with this state, completes the pattern."""
        if state not in self._name_matchers:
            expressions = []
            for index, position in state:
                segments = self._alternatives[index]
                if position == len(segments) - 1:
                    expressions.append(_expression(segments[position]))
            self._name_matchers[state] = re.compile("|".join(expressions) or _MATCHES_NOTHING).match
        return self._name_matchers[state]

    def matches_directory(self, state: State, name: str) -> bool:
        return self._can_match_directories and bool(self.name_matcher(state)(name))

    def _state(self, positions: set[tuple[int, int]]) -> State:
        """These positions, and the one after each `**`, since that can also stand for no directory at all."""
        state = set()
        for index, first in positions:
            segments = self._alternatives[index]
            for position in range(first, len(segments)):
                state.add((index, position))
                if segments[position] != "**":
                    break
        return frozenset(state)


def _expand(pattern: str) -> list[list[str]]:
    """The segments of each alternative."""
    if not pattern or len(pattern) > _MAX_PATTERN:
        raise RequestError(f"A glob pattern must have 1 to {_MAX_PATTERN} characters, such as '**/*.py'.")
    if pattern.startswith("!"):
        raise RequestError("A glob cannot exclude with '!'. Name what to include, such as '*.{py,md}'.")
    try:
        alternatives = bracex.expand(pattern, limit=_MAX_ALTERNATIVES)
    except (bracex.ExpansionLimitException, RecursionError):
        raise RequestError(f"The braces give over {_MAX_ALTERNATIVES} patterns. Use a wildcard instead.") from None
    return [_segments(alternative) for alternative in alternatives]


def _segments(pattern: str) -> list[str]:
    """The first segment of an absolute pattern is empty. No other is."""
    if "/" not in pattern:
        return ["**", pattern or "."]
    if pattern.endswith("/"):
        pattern += "**"
    first, *rest = pattern.split("/")
    return [first, *(segment for segment in rest if segment)]


def _leading_directories(alternatives: list[list[str]]) -> list[str]:
    """The directories that all alternatives start with, up to the first wildcard."""
    if not alternatives:
        return []
    directories = [segments[:-1] for segments in alternatives]
    shared = directories[0][: shared_length(*directories)]
    return list(takewhile(lambda segment: not _WILDCARD.search(segment), shared))


def _checked(segments: list[str]) -> list[str]:
    """The segments after the leading directories, without ".". The walk only goes down, so they must too."""
    if ".." in segments or "" in segments:
        raise RequestError("'..' and a leading '/' must come before any wildcard or brace. Use `path` instead.")
    return [segment for segment in segments if segment != "."]


@functools.lru_cache(maxsize=1024)
def _expression(segment: str) -> str:
    # fnmatch writes its expressions so that they cannot backtrack without bound.
    expression = fnmatch.translate(segment)
    if "[" in segment:
        # Web frameworks use directory names such as `[id]`, so such a segment also matches itself.
        return rf"{expression}|{re.escape(segment)}\Z"
    return expression

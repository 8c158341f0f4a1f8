"""The lines of a gitignore file, matched together and in linear time.

pathspec translates each line into a regular expression (see `_policy/git_pattern.py`), and RE2 runs them. A command
can write a .gitignore, and a line such as `*a*a*a*a*a*a*a*a*b` would keep Python's backtracking engine busy for hours.

pathspec's `PathSpec` can use RE2 too, but it reads names as UTF-8 where git reads bytes, it first compiles every line
with `re` as well, and it cannot clear a whole listing in one search.
"""

import os
from collections.abc import Iterable
from typing import Any

from .._base.errors import PolicyError
from .._policy.folding import folded
from .._policy.gitignore import translate
from .paths import ancestors

# This is enough for tens of thousands of lines, and bounds what a command can make us allocate with more.
_MAX_RE2_BYTES = 64 << 20


def _new_set() -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    options.max_mem = _MAX_RE2_BYTES
    # A name may hold a newline, and need not be UTF-8. In Latin-1, each byte is one character.
    options.dot_nl = True
    options.encoding = re2.Options.Encoding.LATIN1
    return re2.Set.SearchSet(options)


class Patterns:
    """The lines of one gitignore file. With `fold`, letter case and the way an accent is composed do not count.

    Raises `PolicyError` if there is more than RE2 can compile.
    """

    def __init__(self, lines: Iterable[str], *, fold: bool = False) -> None:
        self._fold = fold
        self._ignores: list[bool] = []  # for each expression in `_path_set`; False for a line that starts with `!`
        lines = list(lines)
        # Without lines, neither RE2 nor pathspec is imported.
        if lines:
            self._compile(lines)

    def _compile(self, lines: list[str]) -> None:
        import re2

        self._path_set = _new_set()  # matches one path
        self._listing_set = _new_set()  # matches a text with one path on each line
        for line in lines:
            try:
                translated = translate(line, fold=self._fold)
                if translated is None:
                    continue
                self._path_set.Add(translated.expression)
            except (ValueError, re2.error):
                continue  # git, too, skips a line that it cannot read.
            self._ignores.append(translated.ignores)
            # A listing that matches only `!` lines has nothing in it to leave out.
            if translated.ignores:
                self._listing_set.Add(b"(?m)" + translated.expression)
        try:
            self._path_set.Compile()
            self._listing_set.Compile()
        except re2.error:
            raise PolicyError("There are too many patterns to match. Use fewer or shorter ones.") from None

    def _encode(self, path: str) -> bytes:
        if self._fold:
            path = folded(path)
        return os.fsencode(path)

    def __bool__(self) -> bool:
        return bool(self._ignores)

    def may_match(self, lines: str) -> bool:
        """False only if no path in `lines` matches (directories end in a slash). One search clears a whole listing."""
        if not self._ignores:
            return False
        return bool(self._listing_set.Match(self._encode(lines)))

    def verdict(self, path: str, is_directory: bool) -> bool | None:
        """Whether the last line that matches this very entry ignores it. None if no line matches."""
        if not self._ignores:
            return None
        if is_directory:
            path += "/"
        matching_lines: list[int] | None = self._path_set.Match(self._encode(path))
        if not matching_lines:
            return None
        return self._ignores[max(matching_lines)]

    def covers(self, path: str, is_directory: bool) -> bool:
        """Whether the entry, or a directory above it, is matched. As in git, `!` has no effect below a match."""
        if not self._ignores:
            return False
        for directory in ancestors(path):
            if self.verdict(directory, True):
                return True
        return bool(self.verdict(path, is_directory))

"""gitignore patterns, matched in linear time: a repository writes its own."""

import os
from collections.abc import Iterable
from contextlib import suppress

from .._policy.gitignore import folded, translate


class Patterns:
    """The lines of one gitignore file. With `fold`, letter case and the way an accent is composed do not count."""

    def __init__(self, lines: Iterable[str], *, fold: bool = False) -> None:
        self._ignores: list[bool] = []
        self._fold = fold
        lines = list(lines)
        if not lines:
            return
        import re2

        options = re2.Options()
        options.log_errors = False
        options.dot_nl = True
        options.max_mem = 64 << 20
        options.encoding = re2.Options.Encoding.LATIN1  # as git does, match bytes: a name need not be UTF-8
        self._set, self._by_line = re2.Set.SearchSet(options), re2.Set.SearchSet(options)
        for line in lines:
            with suppress(ValueError, re2.error):  # git, too, passes over a line that it cannot read
                if translated := translate(line, fold=fold):
                    self._set.Add(translated.expression)
                    if translated.ignores:  # An exception alone hides and protects nothing.
                        self._by_line.Add(b"(?m)" + translated.expression)
                    self._ignores.append(translated.ignores)
        self._set.Compile()
        self._by_line.Compile()

    def _subject(self, path: str) -> bytes:
        return os.fsencode(folded(path) if self._fold else path)

    def __bool__(self) -> bool:
        return bool(self._ignores)

    def may_match(self, lines: str) -> bool:
        """False only if no path in `lines` matches (directories end in a slash). One search clears a whole listing."""
        return bool(self._ignores and self._by_line.Match(self._subject(lines)))

    def verdict(self, path: str, is_directory: bool) -> bool | None:
        """Whether the last line that matches this very entry ignores it; None if no line matches."""
        if not self._ignores:
            return None
        found = self._set.Match(self._subject(path + "/" if is_directory else path))
        return self._ignores[max(found)] if found else None

    def covers(self, path: str, is_directory: bool) -> bool:
        """Whether the entry, or a directory above it, is matched."""
        if not self._ignores:
            return False
        above = (path[:index] for index, character in enumerate(path) if character == "/")
        return any(self.verdict(each, True) for each in above) or bool(self.verdict(path, is_directory))

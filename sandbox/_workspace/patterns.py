"""gitignore patterns, matched in linear time: a repository writes its own."""

import os
from collections.abc import Iterable
from contextlib import suppress


class Patterns:
    """The lines of one gitignore file."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._ignores: list[bool] = []
        lines = list(lines)
        if not lines:
            return
        import re2
        from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

        options = re2.Options()
        options.log_errors = False
        options.dot_nl = True
        options.max_mem = 64 << 20
        options.encoding = re2.Options.Encoding.LATIN1  # as git does, match bytes: a name need not be UTF-8
        self._set, self._by_line = re2.Set.SearchSet(options), re2.Set.SearchSet(options)
        for line in lines:
            with suppress(ValueError, re2.error):  # git, too, passes over a line that it cannot read
                expression, ignores = GitIgnoreSpecPattern.pattern_to_regex(line)
                if expression is not None and ignores is not None:
                    exact = os.fsencode(_entry_only(expression, line))
                    self._set.Add(exact)
                    self._by_line.Add(b"(?m)" + exact)
                    self._ignores.append(ignores)
        self._set.Compile()
        self._by_line.Compile()

    def __bool__(self) -> bool:
        return bool(self._ignores)

    def may_match(self, lines: str) -> bool:
        """False only if no path in `lines` matches (directories end in a slash). One search clears a whole listing."""
        return bool(self._ignores and self._by_line.Match(os.fsencode(lines)))

    def verdict(self, path: str, is_directory: bool) -> bool | None:
        """Whether the last line that matches this very entry ignores it; None if no line matches."""
        if not self._ignores:
            return None
        found = self._set.Match(os.fsencode(path + "/" if is_directory else path))
        return self._ignores[max(found)] if found else None

    def covers(self, path: str, is_directory: bool) -> bool:
        """Whether the entry, or a directory above it, is matched."""
        if not self._ignores:
            return False
        above = (path[:index] for index, character in enumerate(path) if character == "/")
        return any(self.verdict(each, True) for each in above) or bool(self.verdict(path, is_directory))


def _entry_only(expression: str, line: str) -> str:
    """pathspec's expressions also match all below a directory. git judges one entry at a time, and so do we."""
    if line.rstrip().endswith("/**"):
        return expression + "."
    if expression.endswith("(?P<ps_d>/)"):
        return expression + "$"
    return expression.replace("(?:(?P<ps_d>/)|$)", "/?$")

"""One line of a gitignore file as an RE2 expression over the bytes of a path, where a directory ends in a slash.

pathspec does the work, in git_pattern.py. This module is what the rest imports, so that a sandbox with no patterns to
match never loads pathspec.
"""

import functools
from typing import NamedTuple

# Every search reads the same .gitignore again, so translations are cached. These two bound that cache to a few MiB.
_MAX_CACHED_LINES = 2048
_MAX_CACHED_LENGTH = 100


class Line(NamedTuple):
    expression: bytes
    ignores: bool  # False after a `!`


def translate(line: str, *, fold: bool = False) -> Line | None:
    """Returns None for a comment or a blank line, and raises `ValueError` for one that git cannot read.

    With `fold`, the expression is for `folded` paths, and a wildcard also takes a character of several bytes.
    """
    if len(line) > _MAX_CACHED_LENGTH:
        return _translate(line, fold)
    return _cached_translate(line, fold)


def _translate(line: str, fold: bool) -> Line | None:
    from .git_pattern import FoldingGitPattern, GitPattern

    pattern_class = FoldingGitPattern if fold else GitPattern
    # An instance would also compile the expression with `re`, which takes longer than translating it.
    expression, ignores = pattern_class.pattern_to_regex(line)
    if expression is None:
        return None
    return Line(expression.encode("latin-1"), bool(ignores))


_cached_translate = functools.lru_cache(maxsize=_MAX_CACHED_LINES)(_translate)

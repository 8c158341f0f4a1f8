"""Whether a view holds work that exists nowhere else.

Only the view's own folder is read, so the answer needs neither a mount nor the directory that it is a view of. Unlike
a diff, it counts commits and what git ignores. In doubt the answer is yes, since a wrong no would delete the work.
"""

import os
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path

from .._trees.walk import entries
from .._workspace.resolver import Root
from . import overlay
from .baseline import UNKNOWN, Baseline, matches

# Even `git status` rewrites the index, and what is staged also shows in new objects. The configuration is rewritten
# when the view is made.
_NO_WORK = re.compile(r"\.git/(index|(modules/.*/)?config)")


def overlay_holds_work(upper: Path, baseline: Baseline, left_out: Collection[str]) -> bool:
    with closing(Root(upper)) as root:
        for path, status in entries(root, unlock=True):
            if stat.S_ISDIR(status.st_mode) or _NO_WORK.fullmatch(path):
                continue
            is_deleted = overlay.is_whiteout(status)
            if is_deleted and path in left_out:
                continue
            _, as_applied = baseline.get(path, (None, UNKNOWN))
            if not matches(as_applied, None if is_deleted else status):
                return True
    return False


def copy_holds_work(files: Path, baseline: Baseline) -> bool:
    unread: list[str] = []
    with closing(Root(files)) as root:
        found = dict(entries(root, unlock=True, unread=unread))
    return bool(unread) or any(not _NO_WORK.fullmatch(path) for path in _changed(found, baseline))


def _changed(found: dict[str, os.stat_result], baseline: Baseline) -> Iterator[str]:
    for path in found.keys() | baseline.keys():
        _, as_copied_or_applied = baseline.get(path, (None, None))
        if not matches(as_copied_or_applied, found.get(path)):
            yield path

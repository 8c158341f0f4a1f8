"""How each path of a view stood when it was opened or last applied, on the host and in the view."""

import os
import stat

Stamp = list[int]
UNKNOWN: Stamp = []  # matches nothing


def stamp(status: os.stat_result) -> Stamp:
    """A directory's content does not count. Nor does the change time of a file with other names, which they move."""
    if stat.S_ISDIR(status.st_mode):
        return [status.st_mode]
    changed = [status.st_ctime_ns] if status.st_nlink == 1 else []
    return [status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, *changed]


def matches(known: Stamp | None, status: os.stat_result | None) -> bool:
    if known is None or status is None:
        return known is None and status is None
    return bool(known) and all(one == other for one, other in zip(known, stamp(status), strict=False))


# For each path, its stamp on the host and in the view. None, or no entry, is for nothing there.
Baseline = dict[str, tuple[Stamp | None, Stamp | None]]

"""How each path of a view stood when it was opened or last applied, on the host and in the view."""

import os
import stat

Stamp = list[int]
UNKNOWN: Stamp = []  # matches nothing


def stamp(status: os.stat_result) -> Stamp:
    """A directory's content does not count. Nor does the change time of a file with other names, which they move."""
    if stat.S_ISDIR(status.st_mode):
        return [status.st_mode]
    fields = [status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns]
    if status.st_nlink == 1:
        fields.append(status.st_ctime_ns)
    return fields


def stamp_or_none(status: os.stat_result | None) -> Stamp | None:
    return None if status is None else stamp(status)


def matches(known: Stamp | None, status: os.stat_result | None) -> bool:
    if known is None or status is None:
        return known is None and status is None
    if known == UNKNOWN:
        return False
    # A stamp is shorter where the file had other names, so only what both have is compared.
    return all(one == other for one, other in zip(known, stamp(status), strict=False))


# For each path, its stamp on the host and in the view. None, or no entry, is for nothing there.
Baseline = dict[str, tuple[Stamp | None, Stamp | None]]

"""Finds a user in the sandbox's own /etc/passwd and /etc/group as `docker exec --user` does, and becomes that user."""

import os
import stat

_MAX_FILE_BYTES = 16 << 20
_MAX_ID = (1 << 32) - 2  # The next number means "no change" to the kernel.
_CAP_SETGID_AND_SETUID = (1 << 6) | (1 << 7)


class Account:
    def __init__(self, uid: int, gid: int, groups: list[int], home: bytes) -> None:
        self.uid = uid
        self.gid = gid
        self.groups = groups
        self.home = home

    def is_ours(self) -> bool:
        """Whether this process already has exactly these ids."""
        return (self.uid, self.gid, set(self.groups)) == (os.geteuid(), os.getegid(), set(os.getgroups()))

    def become(self) -> None:
        """For good. The kernel clears root's capabilities when the last of the user ids leaves 0."""
        os.setgroups(self.groups)
        os.setresgid(self.gid, self.gid, self.gid)
        os.setresuid(self.uid, self.uid, self.uid)


def look_up(name: bytes) -> Account | None:
    """`name` is USER or USER:GROUP, each a name or a number. The files are read afresh, since commands add users."""
    user, _, group = name.partition(b":")
    passwd_row = _find(_rows("/etc/passwd", 6), user)
    uid = _id(passwd_row[2] if passwd_row else user)
    gid = _id(passwd_row[3]) if passwd_row else 0
    home = passwd_row[5] if passwd_row else b"/"

    group_rows = _rows("/etc/group", 4)
    further_groups = []
    if group:
        group_row = _find(group_rows, group)
        gid = _id(group_row[2] if group_row else group)
    elif passwd_row:
        further_groups = [_id(row[2]) for row in group_rows if passwd_row[0] in row[3].split(b",")]
    if uid is None or gid is None:
        return None
    groups = sorted({gid, *(each for each in further_groups if each is not None)})
    return Account(uid, gid, groups, home or b"/")


def can_change() -> bool:
    """Whether this process may become another user."""
    try:
        with open("/proc/self/status", "rb") as file:
            _, _, rest = file.read().partition(b"\nCapEff:")
        effective = int(rest.split()[0], 16)
    except (OSError, IndexError):
        return False
    return effective & _CAP_SETGID_AND_SETUID == _CAP_SETGID_AND_SETUID


def _rows(path: str, fields: int) -> list[list[bytes]]:
    """A command may have put a FIFO or a device there, so only a regular file is read."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                return []
            lines = file.read(_MAX_FILE_BYTES).splitlines()
    except OSError:
        return []
    rows = [line.strip().split(b":") for line in lines if b"\0" not in line]
    return [row for row in rows if len(row) >= fields]


def _find(rows: list[list[bytes]], name_or_number: bytes) -> list[bytes] | None:
    """A number is never taken for a name, or a user called "1000" could stand for root."""
    column = 2 if name_or_number.isdigit() else 0
    for row in rows:
        if row[column] == name_or_number:
            return row
    return None


def _id(text: bytes) -> int | None:
    if text.isdigit() and len(text) <= 10 and int(text) <= _MAX_ID:
        return int(text)
    return None

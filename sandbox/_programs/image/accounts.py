"""The image's users and groups. The image is the root by now, and its files are untrusted."""

import os

from ..._supervisor import users
from ..._supervisor.users import Account
from ..kernel import RefusalError

_MAX_FILE_BYTES = 16 << 20


def find(user: str, *, has_other_users: bool) -> Account:
    """`user` is as Docker's `USER`."""
    account = users.look_up(b"0" if user == "root" else os.fsencode(user))
    if account is None:
        raise RefusalError(f"it has no user {user[:100]!r}. Add it, or correct container.user")
    if not has_other_users and (account.uid, account.gid) != (0, 0):
        raise RefusalError(
            f"commands are to run as {user[:100]!r}, and without subordinate ids there is only root. "
            'Install newuidmap (the package `uidmap`) with a range in /etc/subuid, or set container.user = "root"'
        )
    return account


def _lines(path: str) -> list[str]:
    if not os.path.isfile(path):  # Opening a FIFO would never end.
        return []
    with open(path, "rb") as file:
        return os.fsdecode(file.read(_MAX_FILE_BYTES)).splitlines()


def files_with(account: Account, home: str) -> dict[str, bytes]:
    """/etc/passwd and /etc/group with lines for this user, which `whoami`, `~` and git need."""
    return {
        "/etc/passwd": _with_line(_lines("/etc/passwd"), account.uid, f"{account.gid}::{home}:/bin/sh"),
        "/etc/group": _with_line(_lines("/etc/group"), account.gid, ""),
    }


def _with_line(lines: list[str], number: int, later_fields: str) -> bytes:
    """If the image has a line for that id, ours replaces it and keeps its name."""
    name = "root" if number == 0 else "sandbox"
    for line in lines:
        fields = line.split(":")
        if len(fields) > 2 and fields[2] == str(number):
            name = fields[0]
            lines.remove(line)
            break
    ours = f"{name}:x:{number}:{later_fields}"
    return os.fsencode("".join(f"{line}\n" for line in [ours, *lines]))

"""Where running sandboxes are listed: `running/OWNER/ID.NAME`, beside the socket `running/OWNER/control`.

A record's file name says all that a search by name or id needs, so that search reads no file.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .._base.errors import RequestError
from .._base.places import state_root

KIND = "running"
SOCKET = "control"
_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"
_RECORD = rf"([0-9a-f]{{12}})(?:\.({_NAME}))?"


class Address(NamedTuple):
    """Where a sandbox is listed. Its owner may have been killed since."""

    folder: Path
    id: str
    name: str | None

    @property
    def record(self) -> Path:
        return self.folder / (f"{self.id}.{self.name}" if self.name else self.id)


def new_id() -> str:
    return os.urandom(6).hex()


def require_valid_name(name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(_NAME, name)):
        raise RequestError(
            f"{name!r:.100} cannot name a sandbox. Use up to 64 letters, digits, '_', '.' and '-', "
            "and start with a letter or a digit."
        )


def owners_folders() -> list[Path]:
    top = state_root() / KIND
    return [top / name for name in _names_in(top)]


def addresses_in(folder: Path) -> list[Address]:
    matches = (re.fullmatch(_RECORD, name) for name in _names_in(folder))
    return [Address(folder, found[1], found[2]) for found in matches if found]


def matching(wanted: str, addresses: list[Address]) -> list[Address]:
    """A name comes before the start of an id."""
    named = [each for each in addresses if each.name == wanted]
    if named or not wanted:
        return named
    return [each for each in addresses if each.id.startswith(wanted)]


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:  # There has been no sandbox yet, or this owner has just left.
        return []


@contextmanager
def socket_path(folder: Path) -> Iterator[str]:
    """A socket's path may have only 108 bytes, and the state directory's may be longer. So it goes by a descriptor."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield f"/proc/self/fd/{fd}/{SOCKET}"
    finally:
        os.close(fd)

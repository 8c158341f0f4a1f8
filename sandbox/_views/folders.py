"""The folders of views and snapshots in the state directory, their records, and their locks."""

import fcntl
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._base.durable import replace_file
from .._base.errors import BackendError, RequestError
from .._base.places import state_directory, state_root
from .._workspace.resolver import LIST, opened

VERSION = 1
RECORD = "record.json"
_LOCKING_SECONDS = 60


def new_folder(kind: str) -> Path:
    (folder := state_directory(kind) / os.urandom(6).hex()).mkdir(0o700)
    return folder


def all_folders(kind: str) -> list[Path]:
    return sorted((state_root() / kind).glob("*"))


def is_being_made(folder: Path) -> bool:
    """Its maker locks a folder before putting anything in it, and must not find that a sweep holds the lock."""
    return not any(folder.iterdir()) and time.time() - folder.stat().st_mtime < _LOCKING_SECONDS


def find_folder(kind: str, start: str, lists: str) -> Path:
    """By the start of its id. `lists` is the command that shows them."""
    start = start.strip().lower()
    found = list((state_root() / kind).glob(f"{start}*/{RECORD}")) if re.fullmatch("[0-9a-f]{1,12}", start) else []
    if len(found) != 1:
        raise RequestError(
            f"{'More than one' if found else 'No'} {kind[:-1]} has an id that starts with {start[:40]!r}. "
            f"`{lists}` shows them.",
            code=f"no_{kind[:-1]}",
        )
    return found[0].parent


@contextmanager
def locked(folder: Path, how: int = fcntl.LOCK_EX) -> Iterator[None]:
    with opened(str(folder), LIST, None) as fd:
        try:
            fcntl.flock(fd, how | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RequestError(
                f"{folder.name} is in use. Try again when its sandbox has closed.", code="in_use"
            ) from None
        yield


def write_json(path: Path, content: dict[str, Any]) -> None:
    replace_file(path, json.dumps({"version": VERSION, **content}).encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        is_newer = content.pop("version") > VERSION
    except (ValueError, KeyError, TypeError, AttributeError):
        raise BackendError(f"{path} is damaged. Restore it, or delete its folder.") from None
    if is_newer:
        raise BackendError(f"{path} is from a later release. Upgrade sandbox to read it.")
    return content

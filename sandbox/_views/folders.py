"""The folders of views and snapshots in the state directory. Whoever uses one holds its lock."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from .._base.errors import RequestError, SandboxError
from .._base.places import state_directory, state_root
from .._state import locks

RECORD = "record.json"
_LOCKING_SECONDS = 60


@contextmanager
def new_folder(kind: str) -> Iterator[Path]:
    """It is locked during the block."""
    folder = state_directory(kind) / os.urandom(6).hex()
    folder.mkdir(0o700)
    with locked(folder):
        yield folder


def all_folders(kind: str) -> list[Path]:
    return sorted((state_root() / kind).glob("*"))


def _is_being_made(folder: Path) -> bool:
    """Its maker locks a folder before putting anything in it, and must not find that a sweep holds the lock."""
    return not any(folder.iterdir()) and time.time() - folder.stat().st_mtime < _LOCKING_SECONDS


def find_folder(kind: str, start: str, lists: str) -> Path:
    """By the start of its id. `lists` is the command that shows them."""
    start = start.strip().lower()
    found = []
    if re.fullmatch("[0-9a-f]{1,12}", start):
        found = list((state_root() / kind).glob(f"{start}*/{RECORD}"))
    if len(found) != 1:
        raise RequestError(
            f"{'More than one' if found else 'No'} {kind[:-1]} has an id that starts with {start[:40]!r}. "
            f"`{lists}` shows them.",
            code=f"no_{kind[:-1]}",
        )
    return found[0].parent


def locked(folder: Path, *, shared: bool = False) -> AbstractContextManager[None]:
    in_use = RequestError(f"{folder.name} is in use. Try again when its sandbox has closed.", code="in_use")
    return locks.locked(folder, in_use, shared=shared, create=False)


def sweep(kind: str, is_finished: Callable[[Path], bool], clean_up: Callable[[Path], bool]) -> list[str]:
    """Have `clean_up` judge each unfinished folder whose owner has gone. Returns the ids of those that it removed."""
    removed = []
    for folder in all_folders(kind):
        with suppress(SandboxError, OSError):  # It is in use, or cannot be judged now.
            if is_finished(folder) or _is_being_made(folder):
                continue
            with locked(folder):
                # Its owner may have finished it just before we got the lock.
                if not is_finished(folder) and clean_up(folder):
                    removed.append(folder.name)
    return removed

"""Persistent homes: one for each workspace, in the state directory. What is in them is untrusted. All of it blocks."""

import fcntl
import hashlib
import json
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from .._base.errors import BackendError, FileError, RequestError
from .._base.places import state_directory, state_root
from .._protection.copies import Copy, put, read_copy, statuses
from .._workspace.operations import remove_workspace
from .._workspace.resolver import Root

VERSION = 1


class Listed(NamedTuple):
    workspace: str
    path: str
    bytes: int


def _folder(workspace: str) -> Path:
    return state_root() / "homes" / hashlib.sha256(os.fsencode(workspace)).hexdigest()[:16]


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    """The lock lies beside the folder, so that it outlasts a clearing."""
    with open(state_directory("homes") / f"{folder.name}.lock", "ab") as lock:
        try:
            fcntl.flock(lock, how | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RequestError(f"The home in {folder} is in use, or being cleared. Try again when it is not.") from None
        yield


def _read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / "record.json").read_bytes())
        if record["version"] > VERSION:
            raise BackendError(f"The home in {folder} has format {record['version']}. Upgrade sandbox to use it.")
        return {"workspace": str(record["workspace"]), "furnished": dict(record["furnished"])}
    except (FileNotFoundError, ValueError, KeyError, TypeError):  # then all that is there counts as the commands' own
        return {"workspace": "", "furnished": {}}


def _write_record(folder: Path, workspace: str, furnished: Mapping[str, str]) -> None:
    scratch = folder / f"new-{os.urandom(4).hex()}"
    scratch.write_text(json.dumps({"version": VERSION, "workspace": workspace, "furnished": furnished}))
    scratch.rename(folder / "record.json")


@contextmanager
def kept_home(workspace: str) -> Iterator[str]:
    """The path of a workspace's home, which cannot be cleared during the block."""
    with _locked(folder := _folder(workspace), fcntl.LOCK_SH):
        (folder / "home").mkdir(0o700, parents=True, exist_ok=True)
        if not _read_record(folder)["workspace"]:
            _write_record(folder, workspace, {})
        yield str(folder / "home")


def furnish(home: str, entries: Mapping[str, Copy]) -> None:
    """Bring the files and links that the sandbox provides up to date. One that a command has changed is left to it."""
    folder = Path(home).parent
    record, furnished = _read_record(folder), {}
    with closing(Root(home)) as root:
        for path in sorted({*entries, *record["furnished"]}):
            present, wanted = read_copy(root, path), entries.get(path)
            with suppress(FileError):  # a command has put something in the way
                if _digest(present) not in (_digest(wanted), record["furnished"].get(path), ""):
                    continue
                if _digest(present) != _digest(wanted):
                    if present:
                        with root.reached(path) as location:
                            location.unlink()
                    if wanted:
                        put(root, path, wanted)
                if wanted:
                    furnished[path] = _digest(wanted)
    if furnished != record["furnished"]:
        _write_record(folder, record["workspace"], furnished)


def _digest(copy: Copy | None) -> str:
    return "" if copy is None else f"{stat.S_IFMT(copy.mode):o} {hashlib.sha256(copy.content or b'').hexdigest()}"


def list_homes() -> list[Listed]:
    found = []
    for home in sorted((state_root() / "homes").glob("*/home")):
        with closing(Root(home)) as root:
            size = sum(status.st_blocks * 512 for _, status in statuses(root, ""))
        found.append(Listed(_read_record(home.parent)["workspace"], str(home), size))
    return sorted(found)


def clear_home(workspace: str) -> bool:
    """Returns whether there was one."""
    with _locked(folder := _folder(workspace), fcntl.LOCK_EX):
        existed = folder.exists()
        remove_workspace(folder)
    return existed

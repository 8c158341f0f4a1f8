"""Persistent homes: one for each project, in the state directory. What is in them is untrusted. All of it blocks.

Each has a folder with the home itself and a record, which names its project. A folder's own name means nothing.
"""

import fcntl
import hashlib
import json
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from .._base.birth import birth_time
from .._base.durable import replace_file
from .._base.errors import BackendError, FileError, RequestError
from .._base.places import state_directory, state_root, writing_state
from .._trees.entry import Entry
from .._trees.read import load
from .._trees.walk import statuses
from .._trees.write import write_path
from .._workspace.operations import remove_workspace
from .._workspace.resolver import LIST, Root, opened
from .projects import Project, project_at

VERSION = 2  # Format 1 has no `project`, and went by the workspace's path.
_RECORD = "record.json"


class Listed(NamedTuple):
    workspace: str
    path: str
    bytes: int


@dataclass
class _Record:
    workspace: str = ""  # where the project was when it last used the home
    project: str = ""  # its identity
    furnished: dict[str, str] = field(default_factory=dict)  # a digest of each file as the sandbox provided it


@contextmanager
def _changing_records() -> Iterator[None]:
    """Two first runs of a project must not make a home each. It is held only briefly, and no command can take it."""
    with opened(str(state_directory("homes")), LIST, None) as fd:
        fcntl.flock(fd, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # A forked child may have the descriptor too.


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    """The lock lies beside the folder, so that it outlasts a clearing."""
    with open(state_directory("homes") / f"{folder.name}.lock", "ab") as lock:
        try:
            fcntl.flock(lock, how | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RequestError(f"The home in {folder} is in use, or being cleared. Try again when it is not.") from None
        yield


def _read_record(folder: Path) -> _Record:
    try:
        record = json.loads((folder / _RECORD).read_bytes())
        if record["version"] > VERSION:
            raise BackendError(f"The home in {folder} has format {record['version']}. Upgrade sandbox to use it.")
        return _Record(str(record["workspace"]), str(record.get("project", "")), dict(record["furnished"]))
    except (FileNotFoundError, ValueError, KeyError, TypeError):  # then all that is there counts as the commands' own
        return _Record()


def _write_record(folder: Path, record: _Record) -> None:
    replace_file(folder / _RECORD, json.dumps({"version": VERSION, **asdict(record)}).encode())


def _all_records() -> dict[Path, _Record]:
    return {home.parent: _read_record(home.parent) for home in sorted((state_root() / "homes").glob("*/home"))}


def _folder_of(project: Project) -> Path | None:
    records = _all_records()
    for identity in project.identities:
        for folder, record in records.items():
            if record.project == identity:
                return folder
    for path in project.paths:
        for folder, record in records.items():
            if not record.project and record.workspace == path and _was_made_for(folder, path):
                return folder
    return None


def _was_made_for(folder: Path, workspace: str) -> bool:
    """A home of format 1 names only a path. A directory that is younger than the record is another project."""
    born = birth_time(workspace)
    return born is None or born <= (folder / _RECORD).stat().st_ctime_ns


@contextmanager
def kept_home(workspace: str) -> Iterator[str]:
    """The path of the home of a workspace's project, which cannot be cleared during the block."""
    project = project_at(workspace)
    with ExitStack() as held:
        with _changing_records():
            folder = _folder_of(project) or state_directory("homes") / os.urandom(8).hex()
            held.enter_context(_locked(folder, fcntl.LOCK_SH))
            (folder / "home").mkdir(0o700, parents=True, exist_ok=True)
            record = _read_record(folder)
            current = _Record(project.paths[0], next(iter(project.identities), ""), record.furnished)
            if current != record:
                _write_record(folder, current)
        yield str(folder / "home")


def copy_record(home: str, private_home: str) -> None:
    """Let `furnish` tell, in a private view of a home as in the home itself, which files a command has changed."""
    _write_record(Path(private_home).parent, _Record(furnished=_read_record(Path(home).parent).furnished))


def furnish(home: str, entries: Mapping[str, Entry], fd: int | None = None) -> None:
    """Bring the files and links that the sandbox provides up to date. One that a command has changed is left to it.

    `fd` is the home's own, if it is an overlay that no path of this process leads to.
    """
    folder = Path(home).parent
    before, furnished = _read_record(folder).furnished, {}
    with closing(Root(home, fd=None if fd is None else os.dup(fd))) as root:
        for path in sorted({*entries, *before}):
            present, wanted = load(root, path), entries.get(path)
            with suppress(FileError):  # a command has put something in the way
                if _digest(present) not in (_digest(wanted), before.get(path), ""):
                    continue
                if _digest(present) != _digest(wanted):
                    if present:
                        with root.reached(path) as location:
                            location.unlink()
                    if wanted:
                        write_path(root, path, wanted)
                if wanted:
                    furnished[path] = _digest(wanted)
    if furnished != before:
        with writing_state(), _changing_records():
            record = _read_record(folder)
            record.furnished = furnished
            _write_record(folder, record)


def append(home: str, path: str, content: bytes) -> None:
    """Add to a file that the sandbox provides, until the next start. One that a command has changed is left to it."""
    folder = Path(home).parent
    with _changing_records(), closing(Root(home)) as root:
        record, present = _read_record(folder), load(root, path)
        if present and _digest(present) == record.furnished.get(path):
            longer = Entry.of(present.mode, (present.content or b"") + content)
            write_path(root, path, longer)
            record.furnished[path] = _digest(longer)
            _write_record(folder, record)


def _digest(copy: Entry | None) -> str:
    return "" if copy is None else f"{stat.S_IFMT(copy.mode):o} {hashlib.sha256(copy.content or b'').hexdigest()}"


def list_homes() -> list[Listed]:
    found = []
    for folder, record in _all_records().items():
        with closing(Root(folder / "home")) as root:
            size = sum(status.st_blocks * 512 for _, status in statuses(root, ""))
        found.append(Listed(record.workspace, str(folder / "home"), size))
    return sorted(found)


def homes_of(workspace: str) -> list[str]:
    """The home of the project that is there. If the directory has gone, the homes that were last used at its path."""
    if not os.path.isdir(workspace):
        return [str(folder / "home") for folder, record in _all_records().items() if record.workspace == workspace]
    folder = _folder_of(project_at(workspace))
    return [str(folder / "home")] if folder else []


def clear_home(home: str) -> None:
    with _locked(folder := Path(home).parent, fcntl.LOCK_EX):
        remove_workspace(folder)

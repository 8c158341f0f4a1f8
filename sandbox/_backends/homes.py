"""Persistent homes: one for each project, in the state directory. What is in them is untrusted. All of it blocks.

Each has a folder with the home itself and a record, which names its project. A folder's own name means nothing.
"""

import hashlib
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from .._base.birth import birth_time
from .._base.errors import BackendError, FileError, RequestError
from .._base.places import state_directory, state_root, writing_state
from .._state.formats import HOME
from .._state.locks import locked
from .._trees.entry import Entry
from .._trees.read import load
from .._trees.walk import statuses
from .._trees.write import write_path
from .._workspace.operations import remove_workspace
from .._workspace.resolver import Root
from .projects import Project, project_at

if TYPE_CHECKING:
    from .setup.gathering import Gathered

_LOCK_SECONDS = 60
_RECORD = "record.json"
# This one has a line for each copied file, so it is kept apart from the record that every opening reads.
_SETUP_RECORD = "setup.json"


class Listed(NamedTuple):
    workspace: str
    path: str
    bytes: int


@dataclass
class _HomeRecord:
    workspace: str = ""  # where the project was when it last used the home
    project: str = ""  # its identity
    furnished: dict[str, str] = field(default_factory=dict)  # a digest of each file as the sandbox provided it


def _changing_records() -> AbstractContextManager[None]:
    """Two first runs of a project must not make a home each. It is held only briefly, and no command can take it."""
    if_taken = BackendError("Another program keeps the records of homes locked. Resume or end it.")
    return locked(state_directory("homes"), if_taken, wait=_LOCK_SECONDS)


def _in_use(folder: Path, *, shared: bool) -> AbstractContextManager[None]:
    """The lock lies beside the folder, so that it outlasts a clearing."""
    if_taken = RequestError(f"The home in {folder} is in use, or being cleared. Try again when it is not.")
    return locked(state_directory("homes") / f"{folder.name}.lock", if_taken, shared=shared)


def _read_record(folder: Path) -> _HomeRecord:
    """Without a record, all that is in the home counts as the commands' own."""
    fields = HOME.read_if_whole(folder / _RECORD) or {}
    try:
        return _HomeRecord(str(fields["workspace"]), str(fields["project"]), dict(fields["furnished"]))
    except (ValueError, KeyError, TypeError):
        return _HomeRecord()


def _write_record(folder: Path, record: _HomeRecord) -> None:
    HOME.write(folder / _RECORD, asdict(record))


def _all_records() -> dict[Path, _HomeRecord]:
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
            held.enter_context(_in_use(folder, shared=True))
            (folder / "home").mkdir(0o700, parents=True, exist_ok=True)
            record = _read_record(folder)
            current = _HomeRecord(project.paths[0], next(iter(project.identities), ""), record.furnished)
            if current != record:
                _write_record(folder, current)
        yield str(folder / "home")


def copy_record(home: str, private_home: str) -> None:
    """Let `provision` tell, in a private view of a home as in the home itself, which files a command has changed."""
    _write_record(Path(private_home).parent, _HomeRecord(furnished=_read_record(Path(home).parent).furnished))
    if fields := HOME.read_if_whole(Path(home).with_name(_SETUP_RECORD)):
        HOME.write(Path(private_home).with_name(_SETUP_RECORD), fields)


def provision(home: str, entries: Mapping[str, Entry], fd: int | None = None) -> None:
    """Bring the files and links that the sandbox provides up to date. One that a command has changed is left to it.

    `fd` is the home's own, if it is an overlay that no path of this process leads to.
    """
    folder = Path(home).parent
    before = _read_record(folder).furnished
    furnished = {}
    with closing(Root(home, fd=None if fd is None else os.dup(fd))) as root:
        for path in sorted({*entries, *before}):
            present = load(root, path)
            wanted = entries.get(path)
            if present and _digest(present) not in (_digest(wanted), before.get(path)):
                continue
            with suppress(FileError):  # A command has put something in the way.
                if _digest(present) != _digest(wanted):
                    write_path(root, path, wanted)
                if wanted:
                    furnished[path] = _digest(wanted)
    if furnished != before:
        with writing_state(), _changing_records():
            record = _read_record(folder)
            record.furnished = furnished
            _write_record(folder, record)


def follow_setup(home: str, setup: "Gathered", notify: Callable[[str], None], fd: int | None = None) -> None:
    """Make the home hold the person's set-up as it is now, and take away what no longer passes. `fd` is as above."""
    from .setup.following import Passed, follow

    record_path = Path(home).with_name(_SETUP_RECORD)
    # Two starts at once would each take the other's files for a command's. No command can reach this folder.
    if_taken = BackendError(f"Another start is still filling the home in {home}. Try again.")
    with (
        locked(record_path.with_suffix(".lock"), if_taken, wait=_LOCK_SECONDS),
        closing(Root(home, fd=None if fd is None else os.dup(fd))) as root,
    ):
        before = Passed.from_fields(HOME.read_if_whole(record_path) or {})
        passed = follow(root, setup, before, notify)
        if passed != before:
            with writing_state():
                HOME.write(record_path, vars(passed))


def append(home: str, path: str, content: bytes) -> None:
    """Add to a file that the sandbox provides, until the next start. One that a command has changed is left to it."""
    folder = Path(home).parent
    with _changing_records(), closing(Root(home)) as root:
        record = _read_record(folder)
        present = load(root, path)
        if present and _digest(present) == record.furnished.get(path):
            longer = Entry.of(present.mode, (present.content or b"") + content)
            write_path(root, path, longer)
            record.furnished[path] = _digest(longer)
            _write_record(folder, record)


def _digest(entry: Entry | None) -> str:
    """Records hold these, so the form is fixed."""
    if entry is None:
        return ""
    return f"{stat.S_IFMT(entry.mode):o} {hashlib.sha256(entry.content or b'').hexdigest()}"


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
    folder = Path(home).parent
    with _in_use(folder, shared=False):
        remove_workspace(folder)

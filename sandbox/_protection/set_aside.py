"""What protection has held back, kept in the state directory where nothing runs it, until the person decides."""

import base64
import errno
import hashlib
import os
import stat
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .._base.birth import birth_time
from .._base.durable import replace_file
from .._base.errors import SandboxError
from .._base.places import state_directory, state_root
from .._state.formats import SET_ASIDE
from .._trees.entry import Entry
from .._trees.read import MAX_LOADED_BYTES, status_at, unless_absent
from .._workspace import operations
from .._workspace.operations import is_placeholder
from .._workspace.paths import ancestors
from .._workspace.resolver import Root

HARMLESS_PREFIX = ".sandbox-set-aside-"
_NAMED_PATHS = 3
_ROOM = 4 * MAX_LOADED_BYTES  # for each sandbox; past it, what was taken from the workspace stays there, renamed


class Held(NamedTuple):
    """One version of one path."""

    label: str
    root: str | None  # None for what a release without manifests kept
    path: str
    mode: int | None  # None for a deletion
    reason: str
    workspace: str | None = None  # of the sandbox; `root` differs for a granted path
    base: bytes | None = None  # for git's configuration or a reference, what it was a change to
    commit: str | None = None  # If it is set, `root` is a git directory, and `path` the reference that is to name this.
    paths: Sequence[str] = ()  # the protected paths that the commits change

    @property
    def file(self) -> Path:
        return state_root() / "set-aside" / self.label / self.path

    @property
    def time(self) -> float:
        """When it was set aside, or when something else of the same look was dropped."""
        manifest = _manifest(self.label)
        return (manifest if manifest.exists() else self.file).stat().st_mtime

    def read(self) -> Entry | None:
        if self.mode is None:
            return None
        content = b"" if stat.S_ISDIR(self.mode) else self.file.read_bytes()
        return Entry.of(self.mode, content.removeprefix(b"link to ") if stat.S_ISLNK(self.mode) else content)


class Shelf:
    """Each look that holds something back gets a folder, and beside it a manifest with a line for each path."""

    def __init__(self, root: Root, workspace: str) -> None:
        self.root, self._workspace, self._room = root, workspace, _ROOM
        self._label = ""
        self._paths: set[str] = set()

    def begin(self) -> None:
        self._label = ""

    def _entry(self, path: str, mode: int | None, reason: str, base: bytes | None = None) -> Held:
        if not self._label or not self._paths.isdisjoint(ancestors(f"{path}/")):
            self._label, self._paths = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}", set()
        self._paths.add(path)
        return Held(self._label, self.root.path, path, mode, reason, self._workspace, base)

    def _list(self, held: Held) -> Held:
        with open(state_directory("set-aside") / f"{held.label}.jsonl", "ab") as manifest:
            manifest.write(_line(held))
        return held

    def keep(self, path: str, copy: Entry | None, reason: str, base: bytes | None = None) -> Held:
        """Raises OSError if there is no room."""
        held = self._entry(path, copy and copy.mode, reason, base)
        self._spend(len(copy.content or b"") if copy else 0)
        if copy and copy.content is None:
            raise OSError(errno.EFBIG, "it is too large or cannot be read")
        if copy:
            _write(held.file, copy.mode, copy.content or b"")
        return self._list(held)

    def keep_commit(
        self, git_directory: str, reference: str, old: str | None, new: str, paths: Collection[str]
    ) -> Held:
        """The caller must keep its objects in that repository."""
        held = self._entry(reference, None, f"commits that change {some(paths)}", old.encode() if old else None)
        return self._list(held._replace(root=git_directory, commit=new, paths=sorted(paths)))

    def keep_directory(self, path: str, directory: str, reason: str) -> Held:
        """Move a directory of our own here, whole."""
        held = self._entry(path, stat.S_IFDIR | 0o755, reason)
        state_directory("set-aside")
        held.file.parent.mkdir(parents=True, exist_ok=True)
        os.rename(directory, held.file)
        return self._list(held)

    def take(self, path: str, reason: str, base: bytes | None = None) -> Held | str:
        """Take an entry out of the workspace. If it cannot be kept here, returns its harmless name there."""
        harmless = HARMLESS_PREFIX + os.urandom(6).hex()
        # First a rename, which is quick and needs no space. If the copy then fails, the entry is harmless and whole.
        with self.root.reached(path) as location:
            os.rename(location.name, harmless, src_dir_fd=location.require_parent(), dst_dir_fd=self.root.fd)
        with suppress(SandboxError), self.root.locate(harmless, links=False) as location:
            held = self._entry(
                path, os.stat(harmless, dir_fd=location.parent, follow_symlinks=False).st_mode, reason, base
            )
            for parent, name, below, status in operations.tree(location.parent, harmless, harmless):
                self._spend(status.st_size)
                content = operations.read_entry(parent, name, status)
                _write(Path(f"{held.file}{below.removeprefix(harmless)}"), status.st_mode, content)
            self._list(held)
            operations.remove_tree(location)
            return held
        return f"{self.root.path}/{harmless}"

    def show(self, held: Held) -> None:
        """Have later sandboxes on this tree see it in the place of the host's version, until the person decides."""
        self._shown.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self._shown / _digest(held.path)).write_bytes(os.fsencode(f"{held.label}\0{held.path}"))

    def hide(self, path: str) -> None:
        (self._shown / _digest(path)).unlink(missing_ok=True)

    def shown(self) -> dict[str, Held]:
        """By path. Not what the person has decided about, or has replaced, alone or with the whole tree."""
        found = {}
        for marker in self._shown.glob("*"):
            with suppress(FileNotFoundError):
                label, _, path = os.fsdecode(marker.read_bytes()).partition("\0")
                status = status_at(self.root, path)
                changed = status.st_ctime_ns if status and not is_placeholder(status) else 0
                is_replaced = max(changed, birth_time(self.root.path) or 0) > marker.stat().st_mtime_ns
                if not is_replaced and (held := find(label, path)):
                    found[path] = held
                else:
                    marker.unlink()
        return found

    @property
    def _shown(self) -> Path:
        return state_root() / "shown" / _digest(f"{self.root.path}\0{self._workspace}")

    def _spend(self, size: int) -> None:
        if size + 4096 > self._room:
            raise OSError(errno.EFBIG, "too much has been set aside")
        self._room -= size + 4096


def _write(destination: Path, mode: int, content: bytes) -> None:
    """Nothing that is kept can be run or followed: a link becomes a file that names its target."""
    state_directory("set-aside")
    (destination if stat.S_ISDIR(mode) else destination.parent).mkdir(parents=True, exist_ok=True)
    if not stat.S_ISDIR(mode):
        destination.write_bytes(b"link to " + content if stat.S_ISLNK(mode) else content)


def some(paths: Collection[str]) -> str:
    named = ", ".join(sorted(paths)[:_NAMED_PATHS])
    return f"{named} and {len(paths) - _NAMED_PATHS} more" if len(paths) > _NAMED_PATHS else named


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]


def _line(held: Held) -> bytes:
    fields = held._asdict()
    fields["base"] = None if held.base is None else base64.b64encode(held.base).decode()
    return SET_ASIDE.encode(fields) + b"\n"


def _manifest(label: str) -> Path:
    return state_root() / "set-aside" / f"{label}.jsonl"


def find(label: str, path: str) -> Held | None:
    """None once it has been accepted or dropped."""
    return next((held for held in _listed(_manifest(label)) if held.path == path), None)


def drop(held: Held) -> None:
    """Take it off the list, and delete its copy."""
    manifest = _manifest(held.label)
    others = [each for each in _listed(manifest) if each.path != held.path]
    if not manifest.exists():  # An early release kept it, as a file alone.
        held.file.unlink(missing_ok=True)
    elif others:
        replace_file(manifest, b"".join(map(_line, others)))
        with unless_absent():  # The person and a running sandbox may both drop it.
            operations.remove_workspace(held.file)
    else:
        with unless_absent():
            operations.remove_workspace(manifest.with_suffix(""))
        manifest.unlink(missing_ok=True)


def everything_held() -> list[Held]:
    """Oldest first."""
    shelf, found = state_root() / "set-aside", []
    for each in sorted(shelf.glob("*"), key=_age):
        if each.suffix == ".jsonl":
            found += _listed(each)
        elif each.is_dir() and not each.with_suffix(".jsonl").exists():
            files = sorted(str(file.relative_to(each)) for file in each.rglob("*") if file.is_file())
            found += [Held(each.name, None, file, stat.S_IFREG | 0o644, "from an earlier release") for file in files]
    return found


def _age(entry: Path) -> tuple[int, str]:
    try:
        return entry.stat().st_mtime_ns, entry.name
    except FileNotFoundError:  # A running sandbox has just replaced it by a newer version.
        return 0, entry.name


def _listed(manifest: Path) -> list[Held]:
    found = []
    try:
        lines = manifest.read_bytes().splitlines()
    except FileNotFoundError:
        return []
    for line in lines:
        with suppress(ValueError, TypeError, KeyError, AttributeError):  # a full disk cuts a line short
            if fields := SET_ASIDE.decode(line, manifest):
                if fields["base"] is not None:
                    fields["base"] = base64.b64decode(fields["base"])
                found.append(Held(**fields))
    return found

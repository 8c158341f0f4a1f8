"""What protection has held, kept in the state directory where nothing runs it, until the person decides.

What one check holds is a batch with a label. Its files lie in `set-aside/LABEL/`, and the manifest
`set-aside/LABEL.jsonl` has a line for each. A marker under `shown/` says that commands go on seeing a held file.
"""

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
_LINK_PREFIX = b"link to "
_MAX_NAMED_PATHS = 3
# A command must not be able to fill the state directory. Past this, what is taken from the workspace stays there.
_MAX_BYTES_PER_SANDBOX = 4 * MAX_LOADED_BYTES
_BYTES_PER_ENTRY = 4096  # Even an empty file takes room.


class Held(NamedTuple):
    """One version of one path, or the commits for one reference."""

    label: str
    root: str | None  # This is None for what a release without manifests kept.
    path: str
    mode: int | None  # This is None for a deletion.
    reason: str
    workspace: str | None = None  # The sandbox's workspace. For a granted path, `root` is another directory.
    base: bytes | None = None  # For git's configuration or a reference, what it was a change to.
    commit: str | None = None  # If it is set, `root` is a git directory, and `path` the reference that is to name this.
    paths: Sequence[str] = ()  # The protected paths that the commits change.

    @property
    def file(self) -> Path:
        return state_root() / "set-aside" / self.label / self.path

    @property
    def time(self) -> float:
        """When it was set aside, or when something else of the same batch was dropped."""
        manifest = _manifest(self.label)
        dated = manifest if manifest.exists() else self.file
        return dated.stat().st_mtime

    def read(self) -> Entry | None:
        if self.mode is None:
            return None
        if stat.S_ISDIR(self.mode):
            return Entry.of(self.mode)
        content = self.file.read_bytes()
        if stat.S_ISLNK(self.mode):
            content = content.removeprefix(_LINK_PREFIX)
        return Entry.of(self.mode, content)


class HeldChanges:
    """Sets changes aside for one sandbox in one tree."""

    def __init__(self, root: Root, workspace: str) -> None:
        self.root = root
        self._workspace = workspace
        self._bytes_left = _MAX_BYTES_PER_SANDBOX
        self._label = ""
        self._paths_in_batch: set[str] = set()

    def start_batch(self) -> None:
        self._label = ""

    def _new_held(self, path: str, mode: int | None, reason: str, base: bytes | None = None) -> Held:
        # One folder cannot have two versions of a path, or a path below what it has as a file.
        is_taken = not self._paths_in_batch.isdisjoint((*ancestors(path), path))
        if is_taken or not self._label:
            self._label = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
            self._paths_in_batch = set()
        self._paths_in_batch.add(path)
        return Held(self._label, self.root.path, path, mode, reason, self._workspace, base)

    def keep(self, path: str, entry: Entry | None, reason: str, base: bytes | None = None) -> Held:
        """Set aside an entry that is in memory, or a deletion. Raises OSError if there is no room."""
        if entry is None:
            held = self._new_held(path, None, reason, base)
            self._use_room(0)
        else:
            held = self._new_held(path, entry.mode, reason, base)
            self._use_room(len(entry.content or b""))
            if entry.content is None:
                raise OSError(errno.EFBIG, "it is too large or cannot be read")
            _write_harmlessly(held.file, entry.mode, entry.content)
        _add_to_manifest(held)
        return held

    def keep_commit(
        self, git_directory: str, reference: str, old: str | None, new: str, paths: Collection[str]
    ) -> Held:
        """The caller must keep its objects in that repository."""
        base = old.encode() if old else None
        held = self._new_held(reference, None, f"commits that change {name_a_few(paths)}", base)
        held = held._replace(root=git_directory, commit=new, paths=sorted(paths))
        _add_to_manifest(held)
        return held

    def keep_directory(self, path: str, directory: str, reason: str) -> Held:
        """Move a directory of our own here, whole."""
        held = self._new_held(path, stat.S_IFDIR | 0o755, reason)
        state_directory("set-aside")
        held.file.parent.mkdir(parents=True, exist_ok=True)
        os.rename(directory, held.file)
        _add_to_manifest(held)
        return held

    def take(self, path: str, reason: str, base: bytes | None = None) -> Held | str:
        """Take an entry out of the workspace. If it cannot be kept here, returns its harmless name there."""
        harmless = harmless_name()
        # A rename comes first, since it is quick and needs no space. If the copy then fails, nothing is lost or run.
        with self.root.locate_listed(path) as location:
            os.rename(location.name, harmless, src_dir_fd=location.require_parent(), dst_dir_fd=self.root.fd)
        with suppress(SandboxError), self.root.locate(harmless, links=False) as location:
            mode = os.stat(harmless, dir_fd=location.parent, follow_symlinks=False).st_mode
            held = self._new_held(path, mode, reason, base)
            for parent, name, found, status in operations.tree(location.parent, harmless, harmless):
                self._use_room(status.st_size)
                destination = Path(f"{held.file}{found.removeprefix(harmless)}")
                _write_harmlessly(destination, status.st_mode, operations.read_entry(parent, name, status))
            _add_to_manifest(held)
            operations.remove_tree(location)
            return held
        return f"{self.root.path}/{harmless}"

    def _use_room(self, size: int) -> None:
        needed = size + _BYTES_PER_ENTRY
        if needed > self._bytes_left:
            raise OSError(errno.EFBIG, "too much has been set aside")
        self._bytes_left -= needed

    def show(self, held: Held) -> None:
        """Have later sandboxes on this tree see it in the place of the host's version, until the person decides."""
        marker = self._marker(held.path)
        marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        marker.write_bytes(os.fsencode(f"{held.label}\0{held.path}"))

    def hide(self, path: str) -> None:
        self._marker(path).unlink(missing_ok=True)

    def _marker(self, path: str) -> Path:
        return markers_folder(self.root.path, self._workspace) / _digest(path)

    def shown(self) -> dict[str, Held]:
        """What commands go on seeing, by path. This leaves out what the person has decided about, or has replaced."""
        found = {}
        for marker in markers_folder(self.root.path, self._workspace).glob("*"):
            with suppress(FileNotFoundError):
                label, _, path = os.fsdecode(marker.read_bytes()).partition("\0")
                is_replaced = self._replaced_at(path) > marker.stat().st_mtime_ns
                if not is_replaced and (held := find(label, path)):
                    found[path] = held
                else:
                    marker.unlink()
        return found

    def _replaced_at(self, path: str) -> int:
        """When the host's entry last changed, alone or with the whole tree."""
        tree_made_at = birth_time(self.root.path) or 0
        status = status_at(self.root, path)
        if status is None or is_placeholder(status):
            return tree_made_at
        return max(tree_made_at, status.st_ctime_ns)


def harmless_name() -> str:
    """A new name that no program looks for."""
    return HARMLESS_PREFIX + os.urandom(6).hex()


def markers_folder(root: str, workspace: str) -> Path:
    return state_root() / "shown" / _digest(f"{root}\0{workspace}")


def _write_harmlessly(destination: Path, mode: int, content: bytes) -> None:
    """Nothing that is kept can be run or followed: a link becomes a file that names its target."""
    state_directory("set-aside")
    if stat.S_ISDIR(mode):
        destination.mkdir(parents=True, exist_ok=True)
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    if stat.S_ISLNK(mode):
        content = _LINK_PREFIX + content
    destination.write_bytes(content)


def name_a_few(paths: Collection[str]) -> str:
    """The first few, for a message."""
    named = ", ".join(sorted(paths)[:_MAX_NAMED_PATHS])
    if len(paths) > _MAX_NAMED_PATHS:
        return f"{named} and {len(paths) - _MAX_NAMED_PATHS} more"
    return named


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]


def _manifest(label: str) -> Path:
    return state_root() / "set-aside" / f"{label}.jsonl"


def _manifest_line(held: Held) -> bytes:
    fields = held._asdict()
    if held.base is not None:
        fields["base"] = base64.b64encode(held.base).decode()
    return SET_ASIDE.encode(fields) + b"\n"


def _add_to_manifest(held: Held) -> None:
    state_directory("set-aside")
    with open(_manifest(held.label), "ab") as manifest:
        manifest.write(_manifest_line(held))


def _read_manifest(manifest: Path) -> list[Held]:
    try:
        lines = manifest.read_bytes().splitlines()
    except FileNotFoundError:
        return []
    found = []
    for line in lines:
        with suppress(ValueError, TypeError, KeyError, AttributeError):  # A full disk can cut a line short.
            if fields := SET_ASIDE.decode(line, manifest):
                if fields["base"] is not None:
                    fields["base"] = base64.b64decode(fields["base"])
                found.append(Held(**fields))
    return found


def find(label: str, path: str) -> Held | None:
    """None once it has been accepted or dropped."""
    return next((held for held in _read_manifest(_manifest(label)) if held.path == path), None)


def drop(held: Held) -> None:
    """Take it off the list, and delete its copy."""
    manifest = _manifest(held.label)
    others = [other for other in _read_manifest(manifest) if other.path != held.path]
    if not manifest.exists():  # An early release kept it, as a file alone.
        held.file.unlink(missing_ok=True)
    elif others:
        replace_file(manifest, b"".join(map(_manifest_line, others)))
        with unless_absent():  # The person and a running sandbox may both drop it.
            operations.remove_workspace(held.file)
    else:
        with unless_absent():
            operations.remove_workspace(manifest.with_suffix(""))
        manifest.unlink(missing_ok=True)


def everything_held() -> list[Held]:
    """Oldest first."""
    found = []
    for path in sorted((state_root() / "set-aside").glob("*"), key=_oldest_first):
        if path.suffix == ".jsonl":
            found += _read_manifest(path)
        elif path.is_dir() and not path.with_suffix(".jsonl").exists():
            found += _batch_without_manifest(path)
    return found


def _batch_without_manifest(folder: Path) -> list[Held]:
    files = sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())
    return [Held(folder.name, None, file, stat.S_IFREG | 0o644, "from an earlier release") for file in files]


def _oldest_first(path: Path) -> tuple[int, str]:
    try:
        return path.stat().st_mtime_ns, path.name
    except FileNotFoundError:  # A running sandbox has just replaced it by a newer version.
        return 0, path.name

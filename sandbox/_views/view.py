"""A private view of a directory: an overlay where that works, and otherwise a copy."""

import os
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .._base.errors import BackendError, PolicyError, RequestError, SandboxError
from .._base.places import is_within, state_root
from .._policy.sections import Filesystem
from .._protection.copies import parent_of
from .._supervisor import kernel
from .._workspace.operations import TEMPORARY_PREFIX, ancestors, remove_tree, remove_workspace
from .._workspace.resolver import LIST, Root
from .._workspace.rules import PathRules
from . import folders, overlay
from .baseline import UNKNOWN, Baseline, stamp
from .overlay import Overlay
from .trees import copy_tree, entries

_KIND, _KEPT, _BASELINE = "views", "kept", "baseline.json"
_SWEEP_SECONDS = 60
_EXCHANGE = 2  # RENAME_EXCHANGE
_last_sweeps: dict[Path, float] = {}


@dataclass
class Record:
    source: str  # the directory that it is a view of
    inode: int  # of that directory
    opened: int  # in nanoseconds
    is_checkout: bool  # and not a snapshot's files, or nothing, to which no change can be applied
    filesystem: dict[str, Any]  # of the policy
    obeyed: list[str]  # the paths that were protected beside its patterns
    is_overlay: bool = False
    left_out: list[str] = field(default_factory=list)  # hidden under another name, or unreadable


class _AbandonedError(Exception):
    pass


class View:
    """`root` is the view, and `source` the directory. `directory` is where its mount or its copy lies."""

    root: Root
    overlay: Overlay | None = None

    def __init__(self, folder: Path, record: Record, source: Root, held: ExitStack) -> None:
        self.id, self.folder, self.record, self.source, self._held = folder.name, folder, record, source, held
        self.directory = str(folder / "files")
        self.filesystem = Filesystem.model_validate(record.filesystem)
        self.notify: Callable[[str], None] = lambda notice: None
        self.is_abandoned = False  # stops the listing of a view that is about to go
        self._baseline: Baseline | None = None
        self._listing = threading.Lock()

    @property
    def is_kept(self) -> bool:
        return (self.folder / _KEPT).exists()

    def keep(self, wanted: bool = True) -> None:
        (self.folder / _KEPT).touch() if wanted else (self.folder / _KEPT).unlink(missing_ok=True)

    def _open(self) -> None:
        if self.record.is_overlay:
            self.overlay = overlay.mount(self.source.path, self.folder)
            for fd in self.overlay.namespaces:
                self._held.callback(os.close, fd)
        self.root = Root(self.directory, fd=self.overlay.fd if self.overlay else os.open(self.directory, LIST))
        self._held.callback(self.root.close)

    def _make_overlay(self) -> None:
        for name in ("upper", "work"):
            (self.folder / name).mkdir()
        if os.geteuid() == 0:
            os.chown(self.folder / "upper", *self.source.owner)
        os.chmod(self.folder / "upper", stat.S_IMODE(os.fstat(self.source.fd).st_mode))
        with suppress(BackendError):
            self.record.is_overlay = True
            self._open()
        self.record.is_overlay = self.overlay is not None

    def _make_copy(self, rules: PathRules) -> None:
        def is_hidden(path: str, status: os.stat_result) -> bool:
            return rules.is_hidden(path, stat.S_ISDIR(status.st_mode))

        self._open()
        unread: list[str] = []
        copied = copy_tree(self.source, self.root, is_hidden, unread)
        self._baseline = {path: (stamp(original), stamp(copy)) for path, original, copy in copied}
        self.root.owner = self.source.owner
        self.record.left_out = [*rules.hidden_aliases, *unread]
        self.save_baseline()
        if unread:
            self.notify(f"{len(unread):,} paths cannot be read, and are missing from this view, such as {unread[0]!r}.")

    def baseline(self) -> Baseline:
        with self._listing:
            if self._baseline is None and (self.folder / _BASELINE).exists():
                self._baseline = folders.read_json(self.folder / _BASELINE)["paths"]
            elif self._baseline is None:
                self._baseline = dict(self._listed())
                self.save_baseline()
        assert self._baseline is not None
        return self._baseline

    def list_ahead(self) -> None:
        """An overlay opens without a walk. The sooner one follows, the more of the person's changes are told apart."""
        with suppress(_AbandonedError, SandboxError, OSError):
            self.baseline()

    def _listed(self) -> Iterator[tuple[str, tuple[list[int], list[int]]]]:
        moved, foreign, own = set(), None, (os.geteuid(), os.getegid())
        for path, status in entries(self.source):
            if self.is_abandoned:
                raise _AbandonedError
            is_late = status.st_ctime_ns > self.record.opened
            if stat.S_ISDIR(status.st_mode):
                # A rename shows only in this time, and in none of those below it.
                if parent_of(path) in moved or (is_late and status.st_ctime_ns != status.st_mtime_ns):
                    moved.add(path)
                yield path, (stamp(status), stamp(status))
            else:
                yield path, (UNKNOWN if is_late or parent_of(path) in moved else stamp(status), UNKNOWN)
            if own[0] and (status.st_uid, status.st_gid) != own:
                foreign = path
        if foreign:
            self.notify(
                f"Files of another user or group, such as {foreign!r}, cannot be changed in an overlay. "
                "The operator can set filesystem.overlay = false."
            )

    def detach_renamed_directories(self) -> None:
        """An overlay reads one from its old place on the host, which an apply removes. A copy takes its place."""
        if self.overlay is None:
            return
        with closing(Root(self.folder / "upper")) as upper:
            renamed = set(overlay.renamed_directories(upper))
        for path in renamed:
            if renamed.isdisjoint(ancestors(path)):
                self.root.make_directory(self.root.fd, name := TEMPORARY_PREFIX + os.urandom(8).hex())
                with closing(self.root.below(path)) as old, closing(self.root.below(name)) as new:
                    for _ in copy_tree(old, new, lambda path, status: False, []):
                        pass
                with self.root.reached(path) as old_place, self.root.reached(name) as new_place:
                    places = old_place.parent, os.fsencode(old_place.name), new_place.parent, name.encode()
                    kernel.call("renameat2", *places, _EXCHANGE)
                    remove_tree(new_place)

    def save_baseline(self) -> None:
        if self._baseline is not None:  # or it was never read, and so has not changed
            folders.write_json(self.folder / _BASELINE, {"paths": self._baseline})


@contextmanager
def _finally_removed(folder: Path) -> Iterator[None]:
    with folders.locked(folder):
        try:
            yield
        finally:
            if not (folder / _KEPT).exists():
                remove_workspace(folder)


@contextmanager
def new_view(
    source: Root | None,
    filesystem: Filesystem,
    rules: PathRules,
    notify: Callable[[str], None],
    *,
    is_checkout: bool,
    overlays: bool,
) -> Iterator[View]:
    """Of `source`, or else empty. It is removed after the block, unless it is kept."""
    if source and is_checkout and is_within(str(state_root()), source.path):
        raise PolicyError(
            f"Views are kept in {state_root()}, inside the workspace. Set SANDBOX_STATE_DIR to a directory outside it."
        )
    _sweep()
    with _finally_removed(folder := folders.new_folder(_KIND)), ExitStack() as held:
        (folder / "files").mkdir()
        if source is None:
            (folder / "nothing").mkdir()
            source, overlays = held.enter_context(closing(Root(folder / "nothing"))), False
        inode, settings = os.fstat(source.fd).st_ino, filesystem.model_dump(mode="json")
        record = Record(source.path, inode, time.time_ns(), is_checkout, settings, sorted(rules.exact))
        view = View(folder, record, source, held)
        view.notify = notify
        # A hidden file that the person made later would show through an overlay. A snapshot has none.
        if overlays and filesystem.overlay and not (rules.hides and is_checkout) and overlay.would_show_all(source):
            view._make_overlay()
        if view.overlay is None:
            view._make_copy(rules)
        folders.write_json(folder / folders.RECORD, asdict(record))
        yield view
        if view.is_kept:
            view.is_abandoned = False
            view.baseline()


@contextmanager
def kept_view(start: str) -> Iterator[View]:
    """By the start of its id."""
    with _finally_removed(folder := find_view(start)), ExitStack() as held:
        record = Record(**folders.read_json(folder / folders.RECORD))
        source = held.enter_context(closing(Root(record.source)))
        if os.fstat(source.fd).st_ino != record.inode:
            raise RequestError(f"{record.source} is no longer the directory that {folder.name} is a view of.")
        view = View(folder, record, source, held)
        view._open()
        yield view


def find_view(start: str) -> Path:
    return folders.find_folder(_KIND, start, "sandbox views")


def kept_views() -> dict[str, Record]:
    """By id, oldest first."""
    kept = [each for each in folders.all_folders(_KIND) if (each / _KEPT).exists() and (each / folders.RECORD).exists()]
    records = {each.name: Record(**folders.read_json(each / folders.RECORD)) for each in kept}
    return dict(sorted(records.items(), key=lambda pair: pair[1].opened))


def discard_view(start: str) -> str:
    with folders.locked(folder := find_view(start)):
        (folder / _KEPT).unlink(missing_ok=True)  # first, so that a sweep finishes this if it is cut short
        remove_workspace(folder)
    return folder.name


def _sweep() -> None:
    if time.monotonic() > _last_sweeps.get(state_root(), -_SWEEP_SECONDS) + _SWEEP_SECONDS:
        _last_sweeps[state_root()] = time.monotonic()
        prune_views()


def prune_views() -> list[str]:
    """Remove those that nobody asked to keep, and whose owner was killed."""
    removed = []
    for folder in folders.all_folders(_KIND):
        with suppress(SandboxError, OSError):
            # Its owner locks it before making this, and must not find it locked.
            if (folder / "files").exists() or time.time() - folder.stat().st_mtime > _SWEEP_SECONDS:
                with _finally_removed(folder):
                    removed += [] if (folder / _KEPT).exists() else [folder.name]
    return removed

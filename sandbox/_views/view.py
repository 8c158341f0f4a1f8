"""A private view of a directory: an overlay where that works, and otherwise a copy."""

import logging
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .._backends import homes
from .._base.errors import BackendError, FileError, PolicyError, RequestError, SandboxError
from .._base.places import is_within, state_root
from .._git.shareable import shareable_text
from .._policy.sections import Filesystem
from .._protection.copies import parent_of
from .._protection.exchange.directory import GitDirectory
from .._protection.mounts import VIEW_FOLDER
from .._supervisor import kernel
from .._workspace.operations import TEMPORARY_PREFIX, ancestors, remove_tree, remove_workspace
from .._workspace.resolver import LIST, Root
from .._workspace.rules import PathRules
from . import folders, overlay
from .baseline import UNKNOWN, Baseline, stamp
from .hiding import HiddenFiles
from .overlay import Overlay
from .trees import copy_tree, entries
from .unapplied import copy_holds_work, overlay_holds_work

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
    left_out: list[str] = field(default_factory=list)  # hidden, or unreadable


class _AbandonedError(Exception):
    pass


class View:
    """`root` is the view, and `source` the directory. `directory` is where its mount or its copy lies."""

    root: Root
    overlay: Overlay | None = None
    hidden_files: HiddenFiles | None = None  # where they would show through the overlay
    home: str | None = None  # its own view of a persistent home

    def __init__(self, folder: Path, record: Record, source: Root, held: ExitStack) -> None:
        self.id, self.folder, self.record, self.source, self._held = folder.name, folder, record, source, held
        self.directory = str(folder / "files")
        self.filesystem = Filesystem.model_validate(record.filesystem)
        self.notify: Callable[[str], None] = lambda notice: None
        self.is_abandoned = False  # stops the listing of a view that is about to go
        self.is_given_up = False  # Its owner has closed it in good order, and so has no more use for its changes.
        self.on_rescue: Callable[[str], None] = lambda notice: None  # hears that it was kept without being asked
        self._baseline: Baseline | None = None
        self._listing = threading.Lock()

    @property
    def is_kept(self) -> bool:
        return (self.folder / _KEPT).exists()

    def keep(self, wanted: bool = True) -> None:
        (self.folder / _KEPT).touch() if wanted else (self.folder / _KEPT).unlink(missing_ok=True)

    def _open(self, held: ExitStack, home: str | None = None) -> None:
        if self.record.is_overlay:
            # A hidden file that the person made later would show through a renamed directory under its new name.
            renames = not (self.record.is_checkout and self.filesystem.hidden_if_untracked)
            self.overlay = overlay.mount(self.source.path, self.folder, home, renames=renames)
            for fd in (*self.overlay.namespaces, self.overlay.home_fd):
                if fd is not None:
                    held.callback(os.close, fd)
        self.root = Root(self.directory, fd=self.overlay.fd if self.overlay else os.open(self.directory, LIST))
        held.callback(self.root.close)

    def _make_overlay(self, rules: PathRules, home: str | None) -> None:
        """It leaves `overlay` unset where the kernel refuses, or where a hidden file cannot be taken out of it."""
        _make_layers(self.folder, os.fstat(self.source.fd))
        if home:
            _make_layers(self.folder / "home", os.stat(home))
        self.record.is_overlay = True
        try:
            with ExitStack() as held:
                self._open(held, home)
                if rules.hides and self.record.is_checkout:
                    hidden = HiddenFiles(self.source, self.root, self.folder / "upper", rules, self._leave_out)
                    held.callback(hidden.close)
                    hidden.hide()
                    self.hidden_files = hidden
                self._held.push(held.pop_all())
        except (BackendError, FileError):
            self.record.is_overlay, self.overlay = False, None

    def _leave_out_credentials(self) -> None:
        """Of git's configuration, a view has what an inner repository would."""
        git = GitDirectory(self.root, ".git")
        for name in ("config", *(f"{submodule}/config" for submodule in git.submodules([""]))):
            content = git.read(name) or b""
            if (shareable := shareable_text(content)) != content:
                git.write(name, shareable)

    def _leave_out(self, paths: list[str]) -> None:
        self.record.left_out = sorted({*self.record.left_out, *paths})
        if self.hidden_files:  # Until then the view is still being made, and its record is yet to be written.
            self._save_record()

    def _save_record(self) -> None:
        folders.write_json(self.folder / folders.RECORD, asdict(self.record))

    def _make_home(self, home: str) -> None:
        """Logins and caches are there from the start, and nothing that a command writes reaches the persistent home."""
        self.home = str(self.folder / "home" / "files")
        homes.copy_record(home, self.home)
        if self.overlay is None:
            with closing(Root(home)) as original, closing(Root(self.home)) as copy:
                for _ in copy_tree(original, copy, lambda path, status: False, []):
                    pass

    def _make_copy(self, rules: PathRules) -> None:
        def is_hidden(path: str, status: os.stat_result) -> bool:
            return rules.is_hidden(path, stat.S_ISDIR(status.st_mode))

        self._open(self._held)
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


def _make_layers(folder: Path, lower: os.stat_result) -> None:
    """An overlay's top directory takes its owner and mode from `upper`."""
    for name in ("upper", "work"):
        (folder / name).mkdir()
    if os.geteuid() == 0:
        os.chown(folder / "upper", lower.st_uid, lower.st_gid)
    os.chmod(folder / "upper", stat.S_IMODE(lower.st_mode))


def _is_kept(folder: Path) -> bool:
    return (folder / _KEPT).exists() and (folder / folders.RECORD).exists()


def _remove(folder: Path) -> None:
    """The record goes first, so that a sweep finishes the removal if it is cut short."""
    (folder / folders.RECORD).unlink(missing_ok=True)
    remove_workspace(folder)


def _rescue(folder: Path, notify: Callable[[str], None]) -> None:
    """Keep a view that was not closed in good order, if it holds work."""
    record = Record(**folders.read_json(folder / folders.RECORD))
    if not record.is_checkout:
        return
    baseline = folders.read_json(folder / _BASELINE)["paths"] if (folder / _BASELINE).exists() else {}
    if record.is_overlay:
        holds_work = overlay_holds_work(folder / "upper", baseline, set(record.left_out))
    else:
        holds_work = copy_holds_work(folder / "files", baseline)
    has_commits_outside = any((folder / VIEW_FOLDER).glob("*/git/objects/??/*"))
    if holds_work or has_commits_outside:
        (folder / _KEPT).touch()
        notify(
            f"The private view {folder.name} of {record.source} was not closed in good order, so its changes are "
            f"kept. Use `sandbox diff {folder.name}`, then `apply` or `discard`."
        )


@contextmanager
def new_view(
    source: Root | None,
    filesystem: Filesystem,
    rules: PathRules,
    notify: Callable[[str], None],
    *,
    is_checkout: bool,
    overlays: bool,
    home: str | None = None,
) -> Iterator[View]:
    """Of `source`, or else empty. `home` is a persistent home, of which it gets a view too.

    After the block it is removed, unless it is kept, or holds work that its owner has not given up.
    """
    if source and is_checkout and is_within(str(state_root()), source.path):
        raise PolicyError(
            f"Views are kept in {state_root()}, inside the workspace. Set SANDBOX_STATE_DIR to a directory outside it."
        )
    _sweep()
    with folders.locked(folder := folders.new_folder(_KIND)), ExitStack() as held:
        removal = held.enter_context(ExitStack())
        removal.callback(_remove, folder)
        (folder / "files").mkdir()
        if home:
            (folder / "home" / "files").mkdir(0o700, parents=True)
        if source is None:
            (folder / "nothing").mkdir()
            source, overlays = held.enter_context(closing(Root(folder / "nothing"))), False
        inode, settings = os.fstat(source.fd).st_ino, filesystem.model_dump(mode="json")
        record = Record(source.path, inode, time.time_ns(), is_checkout, settings, sorted(rules.exact))
        view = View(folder, record, source, held)
        view.notify = notify
        # A hidden file that the person makes later shows through an overlay for a moment, and never in a copy.
        needs_copy = bool(filesystem.hidden) and is_checkout
        if overlays and filesystem.overlay and not needs_copy and overlay.would_show_all(source):
            view._make_overlay(rules, home)
        if view.overlay is None:
            view._make_copy(rules)
        if is_checkout:
            view._leave_out_credentials()
        if home:
            view._make_home(home)
        view._save_record()
        removal.pop_all()  # From here on it may hold work, so a failure leaves it for a sweep to judge.
        yield view
        if not (view.is_kept or view.is_given_up):
            _rescue(folder, view.on_rescue)
        if view.is_kept:
            view.is_abandoned = False
            view.baseline()
        else:
            removal.callback(_remove, folder)


@contextmanager
def kept_view(start: str) -> Iterator[View]:
    """By the start of its id."""
    with folders.locked(folder := find_view(start)), ExitStack() as held:
        (folder / _KEPT).touch()  # Its owner may have been killed since the last sweep.
        record = Record(**folders.read_json(folder / folders.RECORD))
        source = held.enter_context(closing(Root(record.source)))
        if os.fstat(source.fd).st_ino != record.inode:
            raise RequestError(f"{record.source} is no longer the directory that {folder.name} is a view of.")
        view = View(folder, record, source, held)
        view._open(held)
        yield view


def find_view(start: str) -> Path:
    return folders.find_folder(_KIND, start, "sandbox views")


def kept_views() -> dict[str, Record]:
    """By id, oldest first. The work of a killed owner is among them."""
    prune_views()
    kept = [each for each in folders.all_folders(_KIND) if _is_kept(each)]
    records = {each.name: Record(**folders.read_json(each / folders.RECORD)) for each in kept}
    return dict(sorted(records.items(), key=lambda pair: pair[1].opened))


def discard_view(start: str) -> str:
    with folders.locked(folder := find_view(start)):
        _remove(folder)
    return folder.name


def _sweep() -> None:
    if time.monotonic() > _last_sweeps.get(state_root(), -_SWEEP_SECONDS) + _SWEEP_SECONDS:
        _last_sweeps[state_root()] = time.monotonic()
        prune_views()


def prune_views() -> list[str]:
    """Of the views whose owner was killed, keep those that hold work, and remove the rest. Returns the removed."""
    removed = []
    for folder in folders.all_folders(_KIND):
        with suppress(SandboxError, OSError):  # It is in use, or cannot be judged now.
            if _is_kept(folder) or folders.is_being_made(folder):
                continue
            with folders.locked(folder):
                if (folder / folders.RECORD).exists() and not _is_kept(folder):
                    _rescue(folder, logging.getLogger("sandbox").warning)
                if not _is_kept(folder):
                    _remove(folder)
                    removed.append(folder.name)
    return removed

"""A private view of a directory: an overlay where that works, and otherwise a copy."""

import os
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .._backends import homes
from .._base.errors import BackendError, FileError
from .._git.shareable import shareable_text
from .._policy.sections import Filesystem
from .._protection.exchange.directory import GitDirectory
from .._state.formats import VIEW
from .._supervisor import kernel
from .._trees.copying import copy_tree
from .._trees.walk import entries
from .._workspace.operations import TEMPORARY_PREFIX, remove_tree
from .._workspace.paths import ancestors, parent_of
from .._workspace.resolver import LIST, Root
from .._workspace.rules import PathRules
from . import folders, overlay
from .baseline import UNKNOWN, Baseline, Stamp, stamp
from .hiding import HiddenFiles
from .overlay import Overlay

KEPT = "kept"  # A view with this file outlives its sandbox.
BASELINE = "baseline.json"
STORE = "changes.sqlite"
_EXCHANGE = 2  # RENAME_EXCHANGE


@dataclass
class ViewRecord:
    source: str  # the directory that it is a view of
    inode: int  # of that directory
    opened: int  # in nanoseconds
    is_checkout: bool  # False for a view of a snapshot or of nothing, to which no change can be applied
    filesystem: dict[str, Any]  # the policy's section
    obeyed: list[str]  # the paths that were protected beside its patterns
    is_overlay: bool = False
    left_out: list[str] = field(default_factory=list)  # what was hidden or unreadable
    name: str | None = None  # of the sandbox that made it

    @classmethod
    def read(cls, folder: Path) -> "ViewRecord":
        return cls(**VIEW.read(folder / folders.RECORD))


def read_baseline(folder: Path) -> Baseline | None:
    if not (folder / BASELINE).exists():
        return None
    baseline: Baseline = VIEW.read(folder / BASELINE)["paths"]
    return baseline


class AbandonedError(Exception):
    """The view is about to go, so there is no use in reading the host's directory for it."""


class View:
    """`root` is the view, and `source` the directory. `directory` is where its mount or its copy lies."""

    root: Root
    overlay: Overlay | None = None
    hidden_files: HiddenFiles | None = None  # where they would show through the overlay
    home: str | None = None  # its own view of a persistent home

    def __init__(self, folder: Path, record: ViewRecord, source: Root, held: ExitStack) -> None:
        self.id = folder.name
        self.folder = folder
        self.record = record
        self.source = source
        self.directory = str(folder / "files")
        self.filesystem = Filesystem.model_validate(record.filesystem)
        self.notify: Callable[[str], None] = lambda notice: None
        self.on_rescue: Callable[[str], None] = lambda notice: None  # hears that it was kept without being asked
        self.is_abandoned = False  # This stops the listing of a view that is about to go.
        self.is_given_up = False  # Its owner has closed it in good order, and so has no more use for its changes.
        self._held = held
        self._baseline: Baseline | None = None
        self._listing = threading.Lock()

    @property
    def is_kept(self) -> bool:
        return (self.folder / KEPT).exists()

    def keep(self, wanted: bool = True) -> None:
        if wanted:
            (self.folder / KEPT).touch()
        else:
            (self.folder / KEPT).unlink(missing_ok=True)

    def make(self, rules: PathRules, home: str | None, *, may_overlay: bool) -> None:
        """Fill a new view. Its record is written last, so a folder without one was never used."""
        # A hidden file that the person makes later shows through an overlay for a moment, and never in a copy.
        needs_copy = bool(self.filesystem.hidden) and self.record.is_checkout
        if may_overlay and self.filesystem.overlay and not needs_copy and overlay.would_show_all(self.source):
            self._make_overlay(rules, home)
        if self.overlay is None:
            self._make_copy(rules)
        if self.record.is_checkout:
            self._leave_out_credentials()
        if home:
            self._make_home(home)
        self._save_record()

    def open(self, held: ExitStack, home: str | None = None) -> None:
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
                self.open(held, home)
                self._hide_files(rules, held)
                self._held.push(held.pop_all())
        except (BackendError, FileError):
            self.record.is_overlay = False
            self.overlay = None

    def _hide_files(self, rules: PathRules, held: ExitStack) -> None:
        if self.overlay and rules.hides and self.record.is_checkout:
            hidden = HiddenFiles(self.source, self.root, self.folder / "upper", rules, self._leave_out)
            held.callback(hidden.close)
            hidden.hide()
            self.hidden_files = hidden

    def resume(self, rules: PathRules, home: str | None) -> None:
        """Open a kept view for commands again. What the person has made on the host since then is hidden too."""
        self.open(self._held, home)
        self._hide_files(rules, self._held)
        self._leave_out_credentials()
        if home:
            self.home = str(self.folder / "home" / "files")
        self.record.obeyed = sorted({*self.record.obeyed, *rules.exact})
        self._save_record()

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
        VIEW.write(self.folder / folders.RECORD, asdict(self.record))

    def _make_home(self, home: str) -> None:
        """Logins and caches are there from the start, and nothing that a command writes reaches the persistent home."""
        self.home = str(self.folder / "home" / "files")
        homes.copy_record(home, self.home)
        if self.overlay is None:
            with closing(Root(home)) as original, closing(Root(self.home)) as copy:
                copy_tree(original, copy)

    def _make_copy(self, rules: PathRules) -> None:
        baseline: Baseline = {}

        def is_hidden(path: str, status: os.stat_result) -> bool:
            return rules.is_hidden(path, stat.S_ISDIR(status.st_mode))

        def note(path: str, original: os.stat_result, copy: os.stat_result) -> None:
            baseline[path] = stamp(original), stamp(copy)

        self.open(self._held)
        unread = copy_tree(self.source, self.root, is_hidden, note)
        self.root.owner = self.source.owner
        self.record.left_out = [*rules.hidden_aliases, *unread]
        self._baseline = baseline
        self.save_baseline()
        if unread:
            self.notify(f"{len(unread):,} paths cannot be read, and are missing from this view, such as {unread[0]!r}.")

    def baseline(self) -> Baseline:
        with self._listing:
            if self._baseline is None:
                self._baseline = read_baseline(self.folder)
            if self._baseline is None:
                self._baseline = dict(self._list_the_host())
                self.save_baseline()
            return self._baseline

    def save_baseline(self) -> None:
        if self._baseline is not None:  # Otherwise it was never read, and so has not changed.
            VIEW.write(self.folder / BASELINE, {"paths": self._baseline})

    def stop_if_abandoned(self) -> None:
        if self.is_abandoned:
            raise AbandonedError

    def _list_the_host(self) -> Iterator[tuple[str, tuple[Stamp, Stamp]]]:
        """An overlay's baseline. Of what has changed since the opening, nobody knows any longer how it stood."""
        renamed: set[str] = set()
        someone_elses = None
        own = os.geteuid(), os.getegid()
        for path, status in entries(self.source):
            self.stop_if_abandoned()
            has_changed = status.st_ctime_ns > self.record.opened
            if stat.S_ISDIR(status.st_mode):
                # A rename moves a directory's ctime and not its mtime, and no time of anything below it.
                if parent_of(path) in renamed or (has_changed and status.st_ctime_ns != status.st_mtime_ns):
                    renamed.add(path)
                yield path, (stamp(status), stamp(status))
            elif has_changed or parent_of(path) in renamed:
                yield path, (UNKNOWN, UNKNOWN)
            else:
                yield path, (stamp(status), UNKNOWN)
            if (status.st_uid, status.st_gid) != own:
                someone_elses = path
        if someone_elses and os.geteuid() != 0:
            self.notify(
                f"Files of another user or group, such as {someone_elses!r}, cannot be changed in an overlay. "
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
                self._replace_by_a_copy(path)

    def _replace_by_a_copy(self, path: str) -> None:
        temporary = TEMPORARY_PREFIX + os.urandom(8).hex()
        self.root.make_directory(self.root.fd, temporary)
        with closing(self.root.below(path)) as original, closing(self.root.below(temporary)) as copy:
            copy_tree(original, copy)
        with self.root.locate_listed(path) as old, self.root.locate_listed(temporary) as new:
            kernel.call("renameat2", old.parent, os.fsencode(old.name), new.parent, temporary.encode(), _EXCHANGE)
            remove_tree(new)


def _make_layers(folder: Path, lower: os.stat_result) -> None:
    """An overlay's top directory takes its owner and mode from `upper`."""
    for name in ("upper", "work"):
        (folder / name).mkdir()
    if os.geteuid() == 0:
        os.chown(folder / "upper", lower.st_uid, lower.st_gid)
    os.chmod(folder / "upper", stat.S_IMODE(lower.st_mode))

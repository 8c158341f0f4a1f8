"""Making, finding and removing private views. One that holds work is never removed unless its owner says so."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from .._base.errors import PolicyError, RequestError, SandboxError
from .._base.places import is_within, state_root
from .._policy.sections import Filesystem
from .._state.sweeps import sweep_now_and_then
from .._workspace.mounts import VIEW_FOLDER
from .._workspace.operations import remove_workspace
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from . import folders
from .unapplied import copy_holds_work, overlay_holds_work
from .view import KEPT, STORE, AbandonedError, View, ViewRecord, read_baseline

_KIND = "views"
# These decided what the view holds, or decide what an apply lets back.
_FIXED_FOR_A_VIEW = ("hidden", "hidden_if_untracked", "protected", "unprotect", "home")


def _is_kept(folder: Path) -> bool:
    return (folder / KEPT).exists() and (folder / folders.RECORD).exists()


def _remove(folder: Path) -> None:
    """The record goes first, so that a sweep finishes the removal if it is cut short."""
    (folder / folders.RECORD).unlink(missing_ok=True)
    remove_workspace(folder)


def _rescue(folder: Path, notify: Callable[[str], None]) -> None:
    """Keep a view that was not closed in good order, if it holds work."""
    record = ViewRecord.read(folder)
    if not record.is_checkout:
        return
    baseline = read_baseline(folder) or {}
    if record.is_overlay:
        holds_work = overlay_holds_work(folder / "upper", baseline, set(record.left_out))
    else:
        holds_work = copy_holds_work(folder / "files", baseline)
    has_commits_outside = any((folder / VIEW_FOLDER).glob("*/git/objects/??/*"))
    if holds_work or has_commits_outside:
        (folder / KEPT).touch()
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
    name: str | None = None,
) -> Iterator[View]:
    """Of `source`, or else empty. `home` is a persistent home, of which it gets a view too.

    After the block it is removed, unless it is kept, or holds work that its owner has not given up.
    """
    if source and is_checkout and is_within(str(state_root()), source.path):
        raise PolicyError(
            f"Views are kept in {state_root()}, inside the workspace. Set SANDBOX_STATE_DIR to a directory outside it."
        )
    sweep_now_and_then(sweep_views)
    if name and _named(name):
        raise RequestError(
            f"A view named {name} waits. Go on in it with --private --id {name}, delete it with "
            f"`sandbox discard {name}`, or choose another name.",
            code="name_taken",
        )
    with folders.new_folder(_KIND) as folder, ExitStack() as held:
        removal = held.enter_context(ExitStack())
        removal.callback(_remove, folder)
        (folder / "files").mkdir()
        if home:
            (folder / "home" / "files").mkdir(0o700, parents=True)
        if source is None:
            (folder / "nothing").mkdir()
            source = held.enter_context(closing(Root(folder / "nothing")))
            overlays = False
        record = ViewRecord(
            source=source.path,
            inode=os.fstat(source.fd).st_ino,
            opened=time.time_ns(),
            is_checkout=is_checkout,
            filesystem=filesystem.model_dump(mode="json"),
            obeyed=sorted(rules.exact),
            name=name,
        )
        view = View(folder, record, source, held)
        view.notify = notify
        view.make(rules, home, may_overlay=overlays)
        removal.pop_all()  # From here on it may hold work, so a failure leaves it for a sweep to judge.
        yield view
        if not (view.is_kept or view.is_given_up):
            _rescue(folder, view.on_rescue)
        if view.is_kept:
            view.is_abandoned = False
            _note_how_the_host_stands(view)
        else:
            removal.callback(_remove, folder)


def _note_how_the_host_stands(view: View) -> None:
    from .._trees.store import opened
    from .merging import Merger
    from .rebasing import Rebaser

    view.baseline()
    with opened(view.folder / STORE) as store:
        Merger(view, store)
        store.commit()
    if view.overlay and view.record.is_checkout:
        Rebaser(view).update()


def list_ahead(view: View) -> None:
    """Opening a view reads little. The sooner this follows, the more of the person's changes can be merged."""
    with suppress(AbandonedError, SandboxError, OSError):
        _note_how_the_host_stands(view)


@contextmanager
def _reopened(name: str) -> Iterator[tuple[View, ExitStack]]:
    folder = find_view(name)
    with folders.locked(folder), ExitStack() as held:
        (folder / KEPT).touch()  # Its owner may have been killed since the last sweep.
        record = ViewRecord.read(folder)
        source = held.enter_context(closing(Root(record.source)))
        if os.fstat(source.fd).st_ino != record.inode:
            raise RequestError(f"{record.source} is no longer the directory that {folder.name} is a view of.")
        yield View(folder, record, source, held), held


@contextmanager
def kept_view(name: str) -> Iterator[View]:
    """To compare or apply it."""
    with _reopened(name) as (view, held):
        view.open(held)
        yield view


@contextmanager
def resumed_view(
    name: str, source: Root, filesystem: Filesystem, rules: PathRules, *, overlays: bool, home: str | None
) -> Iterator[View]:
    """A kept view, for commands to go on in. It is still kept afterwards."""
    with _reopened(name) as (view, _):
        if view.record.source != source.path:
            raise RequestError(f"{view.id} is a view of {view.record.source}. Name that as the workspace.")
        for key in _FIXED_FOR_A_VIEW:
            if getattr(view.filesystem, key) != getattr(filesystem, key):
                raise PolicyError(f"{view.id} was made with another filesystem.{key}. Use the policy that made it.")
        if view.record.is_overlay and not overlays:
            raise PolicyError(f"{view.id} is an overlay, which only bubblewrap can show. Use the backend that made it.")
        view.resume(rules, home)
        yield view
        view.is_abandoned = False
        _note_how_the_host_stands(view)


def find_view(name: str) -> Path:
    """By its name, or else by the start of its id."""
    return _named(name) or folders.find_folder(_KIND, name, "sandbox views")


def _named(name: str) -> Path | None:
    for folder in folders.all_folders(_KIND):
        with suppress(SandboxError, OSError):  # A damaged record must not keep the other views from being found.
            if ViewRecord.read(folder).name == name:
                return folder
    return None


def kept_views() -> dict[str, ViewRecord]:
    """By id, oldest first. The work of a killed owner is among them."""
    sweep_views()
    records = {}
    for folder in filter(_is_kept, folders.all_folders(_KIND)):
        try:
            records[folder.name] = ViewRecord.read(folder)
        except SandboxError as error:  # The other views must still be found.
            logging.getLogger("sandbox").warning("%s", error)
    return dict(sorted(records.items(), key=lambda pair: pair[1].opened))


def discard_view(start: str) -> str:
    folder = find_view(start)
    with folders.locked(folder):
        _remove(folder)
    return folder.name


def sweep_views() -> list[str]:
    """Of the views whose owner was killed, keep those that hold work, and remove the rest. Returns the removed."""
    return folders.sweep(_KIND, _is_kept, _rescue_or_remove)


def _rescue_or_remove(folder: Path) -> bool:
    if (folder / folders.RECORD).exists():
        _rescue(folder, logging.getLogger("sandbox").warning)
    if _is_kept(folder):
        return False
    _remove(folder)
    return True

"""Snapshots: a record, with a copy of a workspace, an image in the engine, or both.

The record is written last and removed first, and the folder is locked meanwhile. So an unlocked folder with no record
is what a killed program has left, and `sweep_snapshots` removes it.
"""

import os
import stat
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from .._base.durable import replace_file
from .._base.errors import DeniedError, RequestError, SandboxError
from .._base.places import writing_state
from .._policy.model import SandboxPolicy, without_credentials
from .._state.formats import SNAPSHOT
from .._trees.copying import copy_tree
from .._workspace.files import Access
from .._workspace.operations import remove_workspace
from .._workspace.resolver import Root
from . import folders
from .secrets import file_holding

_KIND = "snapshots"
_MAX_LABEL = 200
_IMAGE_MARK = "has-image"  # made before the engine is asked for an image, whose tag is the folder's name
_LAYER_MARK = "has-layer"  # The same with no daemon, where the image is a record and a layer in the store of images.


class Snapshot(BaseModel):
    """The files of a sandbox, from `Sandbox.snapshot`. It lasts until `remove_snapshot`."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    id: str
    created: datetime
    label: str = ""
    workspace: str = Field(description="Where its forks' commands see the workspace")
    image: str | None = Field(default=None, description="The engine's image, if it holds a container's own files")
    has_files: bool = Field(default=False, description="The workspace is in the state directory, and not in the image")
    policy: SandboxPolicy = Field(description="Of the sandbox, without the password of its upstream proxy")


def secret_found(path: str) -> DeniedError:
    return DeniedError(
        f"{path!r} holds a secret of the policy or is hidden by it, so no snapshot was taken. Remove it first.",
        code="secret_in_snapshot",
    )


def take(
    label: str,
    policy: SandboxPolicy,
    workspace: str,
    files: Access | None,
    secrets: Collection[str],
    commit: Callable[[str], str] | None,
) -> Snapshot:
    """`commit` saves a container under a tag, and returns the image's name."""
    if len(label) > _MAX_LABEL or not label.isprintable():
        raise RequestError(f"A label is one line of at most {_MAX_LABEL} printable characters.")
    sweep_snapshots()
    with writing_state(), folders.new_folder(_KIND) as folder:
        try:
            if files:
                _copy(files, folder / "files", secrets)
            if commit:
                replace_file(folder / (_LAYER_MARK if policy.backend == "local" else _IMAGE_MARK), b"")
            taken = Snapshot(
                id=folder.name,
                created=datetime.now(UTC),
                label=label,
                workspace=workspace,
                image=commit(folder.name) if commit else None,
                has_files=files is not None,
                policy=without_credentials(policy),
            )
            SNAPSHOT.write(folder / folders.RECORD, taken.model_dump(mode="json", exclude_defaults=True))
        except BaseException:
            with suppress(SandboxError, OSError):  # A later sweep tries again.
                _remove_unfinished(folder)
            raise
    return taken


def sweep_snapshots() -> list[str]:
    """Remove the files and images of snapshots whose program was killed while it took or removed them."""
    return folders.sweep(_KIND, _has_record, _remove_unfinished)


def _has_record(folder: Path) -> bool:
    return (folder / folders.RECORD).exists()


def _remove_unfinished(folder: Path) -> bool:
    """Returns whether it is all gone."""
    remove_workspace(folder / "files")
    _remove_layer(folder)
    mark = folder / _IMAGE_MARK
    if mark.exists():
        from .._backends.docker.saving import COMMIT_SECONDS, remove_unfinished

        # An engine may go on saving after its client has died, so an image that is not there yet is looked for again.
        may_yet_appear = time.time() - mark.stat().st_mtime < COMMIT_SECONDS
        if not remove_unfinished(folder.name) and may_yet_appear:
            return False
    remove_workspace(folder)
    return True


def _remove_layer(folder: Path) -> None:
    if (folder / _LAYER_MARK).exists():
        from .._backends.image.store import remove_snapshot

        remove_snapshot(folder.name)


def _copy(files: Access, directory: Path, secrets: Collection[str]) -> None:
    def is_hidden(path: str, status: os.stat_result) -> bool:
        return files.rules.is_hidden(path, stat.S_ISDIR(status.st_mode))

    directory.mkdir()
    with closing(Root(directory)) as copy:
        if unread := copy_tree(files.root, copy, is_hidden):
            raise RequestError(f"{unread[0]!r} cannot be read, so no snapshot was taken. Check its mode, or remove it.")
        if path := file_holding(copy, secrets):
            raise secret_found(path)


def _read(folder: Path) -> Snapshot:
    return Snapshot.model_validate(SNAPSHOT.read(folder / folders.RECORD))


def _folder(snapshot: Snapshot | str) -> Path:
    start = snapshot if isinstance(snapshot, str) else snapshot.id
    try:
        return folders.find_folder(_KIND, start, "sandbox snapshot list")
    except RequestError as error:
        remedy = "One that a server took stays there, for `Sandbox.remote(snapshot=…)`."
        raise RequestError(f"{error} {remedy}", code=error.code) from None


def find_snapshot(snapshot: Snapshot | str) -> Snapshot:
    return snapshot if isinstance(snapshot, Snapshot) else _read(_folder(snapshot))


@contextmanager
def in_use(snapshot: Snapshot) -> Iterator[Root | None]:
    """Its files, if it has any outside its image. It cannot be removed during the block."""
    folder = _folder(snapshot)
    with folders.locked(folder, shared=True):
        if not snapshot.has_files:
            yield None
            return
        with closing(Root(folder / "files")) as root:
            yield root


def list_snapshots() -> list[Snapshot]:
    """This user's snapshots on this machine, oldest first. It blocks."""
    sweep_snapshots()
    found = [_read(folder) for folder in folders.all_folders(_KIND) if _has_record(folder)]
    return sorted(found, key=lambda each: each.created)


def remove_snapshot(snapshot: Snapshot | str) -> Snapshot:
    """Remove a snapshot, given by itself or by the start of its id, with its files and its image. It blocks.

    Raises:
        RequestError: There is no such snapshot, or a fork of it is open.
    """
    folder = _folder(snapshot)
    with folders.locked(folder):
        found = _read(folder)
        if found.image and not (folder / _LAYER_MARK).exists():
            from .._backends.docker.saving import remove_image

            remove_image(found.image)
        (folder / _IMAGE_MARK).unlink(missing_ok=True)
        (folder / folders.RECORD).unlink()
        with suppress(SandboxError):  # A later sweep tries again.
            _remove_unfinished(folder)
    return found

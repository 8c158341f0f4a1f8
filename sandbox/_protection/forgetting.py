"""Deletes what protection keeps in the state directory for a workspace that is being deleted."""

import os
import threading
from contextlib import suppress

from .._base.errors import file_error
from .._base.places import is_within, state_root
from .._workspace.operations import remove_workspace
from .set_aside import drop, everything_held, markers_folder

# Listing what is held fails if another thread drops some of it meanwhile.
_lock = threading.Lock()


def forget_workspace(directory: str | os.PathLike[str]) -> None:
    """Delete the changes that were set aside for a workspace, and the sandbox's own repositories for it.

    It is for a workspace that is being deleted, since they may be the only copy of some work. Close its sandbox first.

    Raises:
        FileError: Something in the state directory cannot be removed.
    """
    workspace = os.path.realpath(directory)
    try:
        with _lock:
            _drop_held(workspace)
        _remove_repositories(workspace)
    except OSError as error:
        raise file_error(str(state_root()), error.errno) from None


def _drop_held(workspace: str) -> None:
    changes = [held for held in everything_held() if held.workspace == workspace]
    for root in {workspace, *(held.root for held in changes if held.root)}:
        remove_workspace(markers_folder(root, workspace))
    for held in changes:
        drop(held)


def _remove_repositories(workspace: str) -> None:
    for record in state_root().glob("repositories/*/path"):
        with suppress(FileNotFoundError):  # Another workspace's has just been removed.
            if is_within(os.fsdecode(record.read_bytes()), workspace):
                remove_workspace(record.parent)

"""The shared volume claim: where a workspace lies on it, and the files that we put on it for pods."""

import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from ..._base.durable import flush_tree
from ..._base.errors import BackendError, PolicyError
from ..._base.places import PRIVATE_HOME, is_within
from ..._workspace.operations import remove_workspace
from .. import runtime
from ..plan import Plan
from .cluster import Object

VOLUME = "workspaces"
_OUR_FOLDER = ".sandbox"  # At the top of the claim. No workspace may lie in it or hold it.
_publish_lock = threading.Lock()


def claim_mounts(plan: Plan, user: tuple[int, int]) -> list[Object]:
    """Every part of the claim that the pod sees. The rest, with other sandboxes' workspaces, stays out of sight."""
    top = os.path.realpath(plan.policy.kubernetes.mount_path)
    _require_own_directory(plan.workspace, top)
    uid, gid = user
    programs = _publish(top, f"runtime-{runtime.version()}", _write_runtime)
    accounts = _publish(top, f"accounts-{uid}-{gid}", lambda directory: _write_accounts(directory, uid, gid))

    # For each path in the pod, the path from the top of the claim.
    sources = {
        runtime.DIRECTORY: programs,
        "/etc/passwd": f"{accounts}/passwd",
        "/etc/group": f"{accounts}/group",
    }
    writable = set()
    for mount in plan.mounts:
        _require_utf8(mount.path)
        target = plan.inside(mount.path)
        if mount.kind.startswith("masked"):
            sources[target] = f"{programs}/{mount.kind}"  # `_write_runtime` names each mask after its kind.
        else:
            sources[target] = os.path.relpath(mount.path, top)
        if mount.kind == "writable":
            writable.add(target)
    return [
        {"name": VOLUME, "mountPath": target, "subPath": source, "readOnly": target not in writable}
        for target, source in sources.items()
    ]


def _require_own_directory(workspace: str, top: str) -> None:
    """Commands that could write our folder could change the supervisor of every other pod."""
    is_below_top = workspace != top and is_within(workspace, top)
    if not is_below_top or is_within(workspace, f"{top}/{_OUR_FOLDER}"):
        raise PolicyError(
            f"The workspace {workspace} is not a directory of its own on the volume claim. Put it below {top}, "
            "or set kubernetes.mount_path to where the claim is mounted."
        )


def _require_utf8(path: str) -> None:
    """The API server would replace the invalid bytes, and so mount another path than the one to be protected."""
    try:
        path.encode()
    except UnicodeError:
        raise PolicyError(f"Kubernetes cannot mount {path!r}, whose name is not UTF-8. Rename it.") from None


def _publish(top: str, name: str, write: Callable[[Path], None]) -> str:
    """Have `write` fill a directory in our folder, unless that has been done. Returns its path from `top`."""
    target = Path(top, _OUR_FOLDER, name)
    with _publish_lock:
        try:
            if not _is_published(target):
                _write_atomically(target, write)
        except OSError as error:
            raise BackendError(
                f"Cannot write {target}: {error.strerror}. This user must be able to write the top of the volume claim."
            ) from None
    return f"{_OUR_FOLDER}/{name}"


def _is_published(directory: Path) -> bool:
    """An empty directory does not count: a kubelet creates one for a subPath that is missing."""
    return directory.is_dir() and any(directory.iterdir())


def _write_atomically(target: Path, write: Callable[[Path], None]) -> None:
    """The directory appears whole or not at all, since other machines may be using it or doing the same."""
    target.parent.mkdir(exist_ok=True)
    scratch = Path(tempfile.mkdtemp(dir=target.parent))
    try:
        write(scratch)
        for path in (scratch, *scratch.iterdir()):
            path.chmod(0o755)  # Pods may run as other users.
        flush_tree(scratch)
        scratch.rename(target)
    except OSError:
        if not _is_published(target):  # Otherwise another machine was quicker.
            raise
    finally:
        remove_workspace(scratch)


def _write_runtime(directory: Path) -> None:
    runtime.pack_into(str(directory))
    (directory / "masked_file").touch()
    (directory / "masked_directory").mkdir()


def _write_accounts(directory: Path, uid: int, gid: int) -> None:
    """`whoami`, `~` and git need an entry for the user. The image's own files cannot be read beforehand."""
    (directory / "passwd").write_text(
        f"sandbox:x:{uid}:{gid}::{PRIVATE_HOME}:/bin/sh\nroot:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"
    )
    (directory / "group").write_text(f"root:x:0:\nsandbox:x:{gid}:\nnogroup:x:65534:\n")

"""The shared volume claim: where a workspace lies on it, and the files that pods are lent from it."""

import hashlib
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from ..._base.durable import flush_tree
from ..._base.errors import BackendError, PolicyError
from ..._base.places import is_within
from ..._workspace.operations import remove_workspace
from .. import runtime
from ..plan import PRIVATE_HOME, Plan
from .cluster import Object

VOLUME = "workspaces"
_LENT = ".sandbox"
_HANDOVER = Path(__file__).with_name("handover.py")
_lending = threading.Lock()


def claim_mounts(plan: Plan, user: tuple[int, int]) -> list[Object]:
    """Every part of the claim that the pod sees."""
    top = os.path.realpath(plan.policy.kubernetes.mount_path)
    if plan.workspace == top or not is_within(plan.workspace, top) or is_within(plan.workspace, f"{top}/{_LENT}"):
        raise PolicyError(
            f"The workspace {plan.workspace} is not a directory of its own on the volume claim. Put it below {top}, "
            "or set kubernetes.mount_path to where the claim is mounted."
        )
    version = hashlib.sha256(runtime.version().encode() + _HANDOVER.read_bytes()).hexdigest()[:16]
    programs = _lend(top, f"runtime-{version}", _write_runtime)
    accounts = _lend(top, f"accounts-{user[0]}-{user[1]}", lambda directory: _write_accounts(directory, *user))
    sources = {runtime.DIRECTORY: programs, "/etc/passwd": f"{accounts}/passwd", "/etc/group": f"{accounts}/group"}
    for path, kind, _ in plan.mounts:
        try:
            path.encode()
        except UnicodeError:  # the API server would mend the name, and so mount something else
            raise PolicyError(f"Kubernetes cannot mount {path!r}, whose name is not UTF-8. Rename it.") from None
        sources[plan.inside(path)] = f"{programs}/{kind}" if kind.startswith("masked") else os.path.relpath(path, top)
    writable = {plan.inside(mount.path) for mount in plan.mounts if mount.kind == "writable"}
    return [
        {"name": VOLUME, "mountPath": path, "subPath": source, "readOnly": path not in writable}
        for path, source in sources.items()
    ]


def _lend(top: str, name: str, write: Callable[[Path], None]) -> str:
    """Made once, and whole or not at all: other machines may be doing the same."""
    target = Path(top, _LENT, name)
    with _lending:
        try:
            if not (target.is_dir() and any(target.iterdir())):  # a kubelet makes what it misses, empty
                target.parent.mkdir(exist_ok=True)
                scratch = Path(tempfile.mkdtemp(dir=target.parent))
                try:
                    write(scratch)
                    for path in (scratch, *scratch.iterdir()):
                        path.chmod(0o755)
                    flush_tree(scratch)
                    scratch.rename(target)
                except OSError:
                    if not (target.is_dir() and any(target.iterdir())):
                        raise
                finally:
                    remove_workspace(scratch)
        except OSError as error:
            raise BackendError(
                f"Cannot write {target}: {error.strerror}. This user must be able to write the top of the volume claim."
            ) from None
    return f"{_LENT}/{name}"


def _write_runtime(directory: Path) -> None:
    runtime.pack_into(str(directory))
    shutil.copyfile(_HANDOVER, directory / _HANDOVER.name)
    (directory / "masked_file").touch()
    (directory / "masked_directory").mkdir()


def _write_accounts(directory: Path, uid: int, gid: int) -> None:
    """`whoami`, `~` and git need an entry for the user. The image's own files cannot be read beforehand."""
    (directory / "passwd").write_text(
        f"sandbox:x:{uid}:{gid}::{PRIVATE_HOME}:/bin/sh\nroot:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"
    )
    (directory / "group").write_text(f"root:x:0:\nsandbox:x:{gid}:\nnogroup:x:65534:\n")

"""A pod whose workspace is a directory of its image, and which shares no volume claim with us.

An init container copies that directory to a volume, since the image's own files do not belong to the pod's user.
It then waits while we send it the kit over an exec stream. Two volumes carry its work to the main container:

    seed      passwd, group, the two masks, and the flags `copied` and `ready`. It goes with the pod.
    lasting   workspace, checkpoints and kit. With kubernetes.own_claim it outlasts the pod.
"""

import functools
import gzip
import shutil
import socket
import tempfile
import threading
from contextlib import suppress

from ..._base.errors import BackendError
from ..._base.places import PRIVATE_HOME
from .. import kit
from ..plan import Plan
from .claim import VOLUME
from .cluster import CALL_SECONDS, Cluster, Object
from .stream import execute

SEED_CONTAINER = "seed"
_SEED_VOLUME = "seed"
_LASTING_VOLUME = "lasting"
_SEED_PATH = "/.sandbox-seed"
_LASTING_PATH = f"{_SEED_PATH}/{_LASTING_VOLUME}"
_WAIT_STEPS = 3000  # Each is a tenth of a second. After that, the owner is taken to have died.

# The init container's program. Its arguments are the directory to copy, the user's id and the group's, and in a
# machine perhaps the user who is to own the copy.
# The copy gets its name only when it is whole, and a workspace from an earlier pod is kept.
# `whoami`, `~` and git need the user's lines in passwd and group.
_SEED_SCRIPT = f"""set -e
cd {_LASTING_PATH}
mkdir -p checkpoints
if [ ! -d workspace ]; then
  rm -rf new
  mkdir new
  if [ -d "$1" ]; then cp -RPp "$1/." new; fi
  if [ -n "$4" ]; then chown "$4" new checkpoints || :; fi
  mv new workspace
fi
cd ..
: >masked_file
mkdir -p masked_directory
{{ echo "sandbox:x:$2:$3::{PRIVATE_HOME}:/bin/sh"; cat /etc/passwd || :; }} >passwd
{{ echo "sandbox:x:$3:"; cat /etc/group || :; }} >group
: >copied
steps=0
until [ -e ready ]; do
  [ $((steps += 1)) -lt {_WAIT_STEPS} ]
  sleep 0.1
done"""

# What we run by exec in the init container. Its argument is the kit's version. It prints "?" if it needs
# the kit, and then reads a line with the size, and the archive. It prints "." when the kit is in place.
# The kit stays on an own claim, where commands cannot change it, so that the next pod starts sooner.
_RECEIVE_KIT_SCRIPT = f"""set -e
cd {_SEED_PATH}
until [ -e copied ]; do sleep 0.1; done
cd {_LASTING_VOLUME}
if [ ! -e "version-$1" ]; then
  rm -rf version-* kit
  mkdir kit
  printf '?'
  read -r size
  head -c "$size" | tar -xzf - -C kit
  : >"version-$1"
fi
printf .
: >../ready"""

_compress_lock = threading.Lock()


def add_seeding(spec: Object, plan: Plan, user: tuple[int, int]) -> None:
    """Change a pod's `spec`, so that the init container and its volumes take the place of the shared claim."""
    uid, gid = user
    own_claim = plan.policy.kubernetes.own_claim
    workdir = plan.inside(plan.workspace)

    lasting: Object = {"name": _LASTING_VOLUME}
    if own_claim:
        lasting["persistentVolumeClaim"] = {"claimName": own_claim}
        # A new volume belongs to root. It holds nobody else's files, so the kubelet may give it to our group.
        spec["securityContext"] |= {"fsGroup": gid, "fsGroupChangePolicy": "OnRootMismatch"}
    else:
        lasting["emptyDir"] = {}
    scratch = [volume for volume in spec["volumes"] if volume["name"] != VOLUME]
    spec["volumes"] = [{"name": _SEED_VOLUME, "emptyDir": {}}, lasting, *scratch]

    # The init container has the image, the limits and the restrictions of the main one.
    (main,) = spec["containers"]
    init_container = main | {
        "name": SEED_CONTAINER,
        "command": seed_command(workdir, uid, gid),
        "volumeMounts": [
            {"name": _SEED_VOLUME, "mountPath": _SEED_PATH},
            {"name": _LASTING_VOLUME, "mountPath": _LASTING_PATH},
        ],
    }
    spec["initContainers"] = [init_container]
    main["volumeMounts"] += _main_container_mounts(plan, workdir)


def seed_command(directory: str, uid: int, gid: int, owner: str = "") -> list[str]:
    return ["sh", "-c", _SEED_SCRIPT, "sh", directory, str(uid), str(gid), owner]


def _main_container_mounts(plan: Plan, workdir: str) -> list[Object]:
    """It sees only parts of the two volumes, so commands can change neither the kit nor the masks."""
    mounts: list[Object] = [
        {"name": _SEED_VOLUME, "subPath": "passwd", "mountPath": "/etc/passwd", "readOnly": True},
        {"name": _SEED_VOLUME, "subPath": "group", "mountPath": "/etc/group", "readOnly": True},
        {"name": _LASTING_VOLUME, "subPath": "kit", "mountPath": kit.DIRECTORY, "readOnly": True},
        {"name": _LASTING_VOLUME, "subPath": "workspace", "mountPath": workdir, "readOnly": plan.policy.read_only},
        {"name": _LASTING_VOLUME, "subPath": "checkpoints", "mountPath": kit.CHECKPOINTS},
    ]
    # Such a plan has only masks. The script has made an empty file and an empty directory, named after their kinds.
    for mask in plan.mounts:
        target = plan.inside(mask.path)
        mounts.append({"name": _SEED_VOLUME, "subPath": mask.kind, "mountPath": target, "readOnly": True})
    return mounts


@functools.cache
def _compressed_kit() -> bytes:
    with kit.archive() as archive, tempfile.TemporaryFile() as packed:
        with gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=1) as output:
            shutil.copyfileobj(archive, output)
        packed.seek(0)
        return packed.read()


def _offer_kit(stream: socket.socket) -> bool:
    """Our side of `_RECEIVE_KIT_SCRIPT`. Returns whether the pod now has the kit."""
    stream.settimeout(10 * CALL_SECONDS)  # The first answer comes only when the workspace has been copied.
    answer = stream.recv(1)
    if answer == b"?":
        with _compress_lock:  # Pods that start together would each compress it.
            archive = _compressed_kit()
        stream.sendall(b"%d\n" % len(archive))
        stream.sendall(archive)
        answer = stream.recv(1)
    return answer == b"."


def send_kit(cluster: Cluster, pod: str) -> None:
    command = ["sh", "-c", _RECEIVE_KIT_SCRIPT, "sh", kit.version()]
    stderr = bytearray()
    with execute(cluster, pod, SEED_CONTAINER, command, stderr) as stream, suppress(OSError):
        if _offer_kit(stream):
            return
    reason = stderr.decode(errors="replace").strip() or "no answer"
    raise BackendError(
        f"The pod could not take its programs ({reason}). "
        "With no volume claim, the image needs sh, cp, head, tar and gzip."
    )

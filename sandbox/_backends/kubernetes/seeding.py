"""A pod with no volume claim: a first container copies the image's directory, and is sent the kit."""

import functools
import gzip
import shutil
import tempfile
import threading
from contextlib import suppress

from ..._base.errors import BackendError
from .. import kit
from ..plan import PRIVATE_HOME, Plan
from .cluster import CALL_SECONDS, Cluster, Object
from .stream import execute

SEEDER = "seed"
_SEED, _LASTING = "/.sandbox-seed", "lasting"
_WAIT_STEPS = 3000  # of a tenth of a second; after that the owner is taken to have died
# The copy belongs to the pod's user, who is never root. `whoami`, `~` and git need an entry for that user.
_SCRIPT = f"""set -e; cd {_SEED}/{_LASTING}; mkdir -p checkpoints
if [ ! -d workspace ]; then
  rm -rf new; mkdir new; [ ! -d "$1" ] || cp -RPp "$1/." new; mv new workspace
fi
cd ..; : >masked_file; mkdir -p masked_directory
{{ echo "sandbox:x:$2:$3::{PRIVATE_HOME}:/bin/sh"; cat /etc/passwd || :; }} >passwd
{{ echo "sandbox:x:$3:"; cat /etc/group || :; }} >group
: >copied; steps=0
until [ -e ready ]; do [ $((steps += 1)) -lt {_WAIT_STEPS} ]; sleep 0.1; done"""
# The kit stays on a claim, where commands cannot change it, so that the next pod starts sooner.
_RECEIVE = f"""set -e; cd {_SEED}; until [ -e copied ]; do sleep 0.1; done; cd {_LASTING}
if [ ! -e "version-$1" ]; then
  rm -rf version-* kit; mkdir kit; printf '?'; read -r size; head -c "$size" | tar -xzf - -C kit; : >"version-$1"
fi
printf .; : >../ready"""
_compressing = threading.Lock()


def add_seeding(spec: Object, workdir: str, user: tuple[int, int], read_only: bool, claim: str | None) -> None:
    """To a pod's `spec`, in place of the shared claim."""
    (main,) = spec["containers"]
    spec["volumes"][:1] = [
        {"name": SEEDER, "emptyDir": {}},
        {"name": _LASTING, **({"persistentVolumeClaim": {"claimName": claim}} if claim else {"emptyDir": {}})},
    ]
    spec["securityContext"] |= {"fsGroup": user[1], "fsGroupChangePolicy": "OnRootMismatch"} if claim else {}
    mounts = [{"name": SEEDER, "mountPath": _SEED}, {"name": _LASTING, "mountPath": f"{_SEED}/{_LASTING}"}]
    command = ["sh", "-c", _SCRIPT, "sh", workdir, *map(str, user)]
    spec["initContainers"] = [main | {"name": SEEDER, "command": command, "volumeMounts": mounts}]
    lent = {"passwd": "/etc/passwd", "group": "/etc/group"}
    main["volumeMounts"] += [
        *({"name": SEEDER, "subPath": part, "mountPath": path, "readOnly": True} for part, path in lent.items()),
        {"name": _LASTING, "subPath": "kit", "mountPath": kit.DIRECTORY, "readOnly": True},
        {"name": _LASTING, "subPath": "workspace", "mountPath": workdir, "readOnly": read_only},
        {"name": _LASTING, "subPath": "checkpoints", "mountPath": kit.CHECKPOINTS},
    ]


def add_masks(spec: Object, plan: Plan) -> None:
    """Over the hidden paths of the image's directory."""
    (main,) = spec["containers"]
    for mount in plan.mounts:
        mask = {"name": SEEDER, "subPath": mount.kind, "mountPath": plan.inside(mount.path), "readOnly": True}
        main["volumeMounts"].append(mask)


@functools.cache
def _compressed_kit() -> bytes:
    with kit.archive() as archive, tempfile.TemporaryFile() as packed:
        with gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=1) as output:
            shutil.copyfileobj(archive, output)
        packed.seek(0)
        return packed.read()


def send_kit(cluster: Cluster, pod: str) -> None:
    command, complaints = ["sh", "-c", _RECEIVE, "sh", kit.version()], bytearray()
    with execute(cluster, pod, command, complaints, SEEDER) as stream, suppress(OSError):
        stream.settimeout(10 * CALL_SECONDS)
        if (answer := stream.recv(1)) == b"?":
            with _compressing:
                data = _compressed_kit()
            stream.sendall(b"%d\n" % len(data))
            stream.sendall(data)
            answer = stream.recv(1)
        if answer == b".":
            return
    raise BackendError(
        f"The pod could not take its programs ({complaints.decode(errors='replace').strip() or 'no answer'}). "
        "With no volume claim, the image needs sh, cp, head, tar and gzip."
    )

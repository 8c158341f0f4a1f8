"""A pod that is a machine: root runs its supervisor, and its files are the image's own.

The API tells nothing of an image's configuration. So the init container is left to the image's USER and WORKDIR, and
says what they are in its last message, where a later owner finds them too. Nothing reveals the ENTRYPOINT and CMD but
running them, so the policy must name those.
"""

import os
import re
from typing import Any

from ..._base.errors import BackendError, PolicyError
from ..._base.places import PRIVATE_HOME
from .. import kit, machine
from ..plan import DEFAULT_WORKDIR, Boundary, Plan
from . import seeding
from .cluster import Object

# Docker's, but for NET_RAW. With that, a pod could forge another's address, and the "baseline" standard refuses it.
_CAPABILITIES = (
    *machine.CAPABILITIES_BESIDE_THE_HOST,
    *("AUDIT_WRITE", "FSETID", "MKNOD", "NET_BIND_SERVICE", "SETFCAP", "SETPCAP", "SYS_CHROOT"),
)
_UNKNOWN_ENTRYPOINT = (
    "A pod cannot learn its image's entrypoint, so if this image has one, it was not run. "
    "Name it in container.entrypoint, or set that to [] if none is needed."
)

# Runs its arguments, and then tells the user, the directory and HOME. The group is named only if it is not the user's
# own, since naming it drops the further groups. HOME is empty if the runtime took it from the user's account.
_DESCRIBE_SCRIPT = """user=$(id -u) group=$(id -g) home=$HOME
grep -q "^[^:]*:[^:]*:$user:$group:" /etc/passwd && who=$user || who=$user:$group
if [ "$home" = / ] || grep -q "^[^:]*:[^:]*:$user:.*:$home:" /etc/passwd; then home=; fi
"$@" && printf '%s\\n' "$who" "$PWD" "$home" >/dev/termination-log
"""


def require_possible(plan: Plan) -> None:
    policy = plan.policy
    if policy.container.command == "image":
        raise PolicyError('container.command = "image": a pod cannot learn its image\'s CMD. Write it out, as a list.')
    if policy.container.entrypoint and not plan.in_image:
        raise PolicyError("container.entrypoint: a pod with a shared workspace cannot run one. Use Sandbox(None, …).")
    if policy.kubernetes.own_claim and policy.container.workdir == "/":
        raise PolicyError("kubernetes.own_claim cannot be mounted at '/'. Set container.workdir to another directory.")


def loosen(spec: Object, plan: Plan) -> None:
    """Change the `spec` of a restricted pod that has had its seeding added. It then meets the "baseline" standard."""
    settings = plan.policy.container
    has_own_claim = plan.policy.kubernetes.own_claim is not None
    for key in ("runAsNonRoot", "runAsUser", "runAsGroup"):
        del spec["securityContext"][key]
    (main,) = spec["containers"]
    (init,) = spec["initContainers"]
    main["securityContext"] = {
        "runAsUser": 0,
        "runAsGroup": 0,
        "allowPrivilegeEscalation": settings.set_id,
        "capabilities": {"drop": ["ALL"], "add": list(_CAPABILITIES)},
        "readOnlyRootFilesystem": plan.policy.read_only,
    }
    main["workingDir"] = settings.workdir or "/"  # The runtime makes it, if the image lacks it.

    # The image's accounts and homes stay, and so does its workspace, unless that must outlast the pod.
    replaced = {"/etc/passwd", "/etc/group", PRIVATE_HOME}
    if not has_own_claim:
        replaced |= {plan.inside(plan.workspace), kit.CHECKPOINTS}
    main["volumeMounts"] = [mount for mount in main["volumeMounts"] if mount["mountPath"] not in replaced]

    del init["workingDir"]
    init["terminationMessagePolicy"] = "FallbackToLogsOnError"  # A failed start then says what the script ran into.
    init["securityContext"] = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"], "add": ["CHOWN", "DAC_OVERRIDE", "FOWNER"]},
    }
    if settings.user is not None:
        init["securityContext"] |= {"runAsUser": 0, "runAsGroup": 0}
    copied = plan.inside(plan.workspace) if has_own_claim else ""
    seed_command = seeding.seed_command(copied, 0, 0, owner=settings.user or "")
    init["command"] = ["sh", "-c", _DESCRIBE_SCRIPT, "sh", *seed_command]


def _image_config(pod: Object) -> dict[str, Any]:
    """What the init container has told. The image may have made it up, so it serves only inside the machine."""
    (init,) = pod["status"]["initContainerStatuses"]
    message = init["state"].get("terminated", {}).get("message", "")
    found = re.fullmatch(r"([0-9]+(?::[0-9]+)?)\n(/[^\n\0]*)\n([^\n\0]*)\n", message)
    if found is None:
        raise BackendError("The pod did not tell its image's user. For a machine, the image needs sh, id and grep.")
    user, directory, home = found.groups()
    return {"User": user, "WorkingDir": os.path.normpath(directory), "Env": [f"HOME={home}"] if home else []}


def adapt(boundary: Boundary, plan: Plan, pod: Object) -> None:
    """Change the boundary of a pod that runs."""
    policy = plan.policy
    boundary.start_up = machine.start_up(policy, {})
    if policy.container.entrypoint is None:
        boundary.warning = _UNKNOWN_ENTRYPOINT
    settings = boundary.settings
    settings["machine"] = True
    if not plan.is_whole_machine:
        settings["bounded"] = [path for path in settings["bounded"] if path != "/tmp"]
        return
    try:
        config = _image_config(pod)
    except BackendError:
        boundary.stream.close()
        boundary.stop()
        raise
    settings |= machine.root_supervisor_settings(policy, config)
    settings["seccomp"] = False  # Our filter would rule out set-id programs. The runtime's stays.
    settings["bounded"] = []
    image_workdir = DEFAULT_WORKDIR if policy.kubernetes.own_claim else config["WorkingDir"]
    settings["workdir"] = policy.container.workdir or image_workdir
    boundary.home = None
    boundary.scratch = machine.SCRATCH

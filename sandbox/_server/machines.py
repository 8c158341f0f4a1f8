"""Which sandboxes are whole machines, and which of those have root.

A machine's files are its container's disk, so only Docker and Podman can keep one. Elsewhere, and for the sandboxes
of earlier releases, the same policy runs with its working directory on a volume and a root that cannot be changed.
"""

from .. import PolicyError, SandboxPolicy, manage
from .settings import Settings
from .store.sandboxes import Machine

_DEFAULT_WORKDIR = "/workspace"


def obstacle(policy: SandboxPolicy) -> str | None:
    """Why a machine's policy cannot have a disk of its own here."""
    filesystem = policy.filesystem
    if policy.backend not in ("auto", "docker"):
        return f"the backend {policy.backend!r} cannot keep a container's disk"
    if filesystem.readable or filesystem.writable or filesystem.home == "persistent" or filesystem.home_files:
        return "it puts files of the host's in the sandbox"
    if policy.read_only or policy.allow_bash is False or filesystem.hidden or filesystem.hidden_if_untracked:
        return "it is read-only, runs no commands, or hides paths"
    return None


def is_whole_machine(policy: SandboxPolicy) -> bool:
    return policy.container.machine and obstacle(policy) is None


def without_a_disk(policy: SandboxPolicy) -> SandboxPolicy:
    """A machine's policy for a sandbox whose files are a directory or a claim."""
    if not policy.container.machine:
        return policy
    if policy.container.entrypoint or policy.container.command:
        why = obstacle(policy) or "the sandbox is from an earlier release"
        raise PolicyError(f"container.entrypoint and container.command need a whole machine, and {why}.")
    workdir = policy.container.workdir or _DEFAULT_WORKDIR
    container = {"machine": False, "writable_root": False, "user": None, "workdir": workdir}
    # The working directory is all that lasts, so pip must install there. The private home has an identity for commits.
    env = {"HOME": workdir, "GIT_CONFIG_SYSTEM": "/home/sandbox/.gitconfig"}
    return policy.replace(container=container, limits={"disk": None}, env=env | policy.env)


def gives_root(policy: SandboxPolicy, settings: Settings) -> bool:
    """It blocks."""
    return policy.container.set_id and ("root" in settings.allowed or manage.Disks().confines_root(policy))


def new_machine(policy: SandboxPolicy, settings: Settings) -> tuple[str, Machine]:
    """The image that a new sandbox starts from, and what stays true of it for life. It blocks."""
    image, has_root = manage.Disks().first_image(policy), gives_root(policy, settings)
    if image.uid == 0 and not has_root:
        raise PolicyError(
            "The policy's commands would run as the host's root. Set container.user to a name, such as 'user', "
            "which is then made; or use a rootless or remapped engine, or gVisor; or pass --allow root."
        )
    container = policy.container
    workdir = container.workdir or image.workdir
    return image.name, Machine(first_size=image.size, user=container.user, workdir=workdir, has_root=has_root)

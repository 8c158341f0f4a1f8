"""Starts a sandbox, waits for its end, and removes its folder. The standard streams are the supervisor's.

This process makes the namespaces, and stays out of the new process table and root. Its child is process 1
there. The child builds the root, takes on the user and the capabilities, and becomes the supervisor. On the
socket `status` it first sends its mount namespace and its /proc. If it fails, it sends the reason there.
"""

import marshal
import os
import select
import socket

from ..._supervisor import landlock
from ..._supervisor.users import Account
from .. import kernel, supervisor
from ..kernel import RefusalError
from . import accounts, root, trees

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .spec import Spec

_NAMESPACES = kernel.CLONE_NEWPID | kernel.CLONE_NEWIPC | kernel.CLONE_NEWUTS | kernel.CLONE_NEWCGROUP
_GRACE_MILLISECONDS = 2000  # For the supervisor to end by itself once the host has gone.


def main(namespace: str, folder_lock: str, status: str) -> None:
    """The arguments are descriptors. No path is among them, since systemd-run would expand a `$` in it."""
    os.fchdir(int(folder_lock))
    folder = os.getcwd()
    with open("spec", "rb") as file:
        spec: Spec = marshal.load(file)
    kernel.allow_many_descriptors()
    os.set_inheritable(int(status), False)
    try:
        # Only the host's root can make its own files those of the sandbox's root, and only from outside.
        sources = root.clone_sources(spec, int(namespace)) if os.geteuid() == 0 else None
        kernel.join(namespace)
        _make_namespaces(spec)
        child = os.fork()  # Only a child enters a new PID namespace.
        if child == 0:
            os.close(int(folder_lock))  # It is a directory of the host, and so would be a way out.
            _become_supervisor(spec, sources, int(status))
    except (RefusalError, OSError) as error:
        os.write(int(status), _described(error))
        os._exit(1)
    for fd in (int(status), *(sources or {}).values()):
        os.close(fd)
    _wait_for(child)
    trees.remove(folder)


def _described(error: Exception) -> bytes:
    """An error's number, which is 0 for a refusal, and its text."""
    if not isinstance(error, OSError):
        return f"0 {error}".encode(errors="replace")
    place = "" if error.filename is None else f"{error.filename}: "
    return f"{error.errno} {place}{error.strerror}".encode(errors="replace")


def _wait_for(child: int) -> None:
    """Root inside may have taken the supervisor over, so the sandbox's end with its owner is enforced here."""
    process = kernel.open_process(child)
    waiting = select.poll()
    waiting.register(process, select.POLLIN)
    waiting.register(0, select.POLLRDHUP)
    waiting.poll()
    waiting.unregister(0)
    if not waiting.poll(_GRACE_MILLISECONDS):
        kernel.send_signal(process, kernel.SIGKILL)
    os.waitpid(child, 0)  # This returns only when every process of the namespace is dead.


def _make_namespaces(spec: "Spec") -> None:
    kernel.call("unshare", _NAMESPACES | (kernel.CLONE_NEWNET if spec["has_own_network"] else 0))
    kernel.call("sethostname", spec["hostname"], len(spec["hostname"]))
    if spec["has_own_network"]:
        kernel.bring_up_loopback()
        kernel.open_low_ports()  # So it is under Docker.


def _become_supervisor(spec: "Spec", sources: dict[str, int] | None, status: int) -> None:
    kernel.call("unshare", kernel.CLONE_NEWNS)
    kernel.call("mount", None, "/", None, kernel.MS_PRIVATE | kernel.MS_REC, None)
    if sources is None:
        sources = root.clone_sources(spec, None)
    # These are opened as the host's user, since the namespace's root may not pass the directories above.
    layers = [os.open(path, os.O_PATH) for path in spec["layers"]]
    has_other_users = kernel.may_set_groups()
    kernel.become_root()
    os.umask(0o022)
    sources |= root.kernel_filesystems(spec)
    root.enter_overlay(layers)

    user = accounts.find(spec["user"], has_other_users=has_other_users)
    root.write_files(_files(spec, user))
    root.make_directories(spec, user)
    root.mount_all(spec, sources, user)
    os.chdir(spec["workdir"])
    os.setsid()
    _send_handles(status)

    if spec["closes_abstract_sockets"]:
        landlock.close_abstract_sockets()
    kernel.install_filter(spec["filter"])
    kernel.limit_capabilities(spec["capabilities"])
    environment = spec["environment"]
    if not spec["stays_root"]:
        environment.setdefault("HOME", os.fsdecode(user.home))
        if has_other_users:
            user.become()
    kernel.drop_capabilities(kept=spec["capabilities"] if os.geteuid() == 0 else 0)  # An exec would do just this.
    if not spec["gains_privileges"]:
        kernel.forbid_new_privileges()
    kernel.die_with_parent()  # A change of user undoes this, so it comes after any.
    supervisor.become(spec["command"], environment)


def _send_handles(status: int) -> None:
    """The host could not open these later, since the supervisor is closed to every process of its user."""
    handles = [os.open("/proc/self/ns/mnt", os.O_RDONLY), os.open("/proc", os.O_PATH)]
    channel = socket.socket(fileno=status)
    socket.send_fds(channel, [b"."], handles)
    channel.detach()


def _files(spec: "Spec", user: Account) -> dict[str, bytes]:
    files = dict(spec["files"])
    for path, content in spec["optional_files"].items():
        if os.path.isdir(os.path.dirname(path)):
            files[path] = content
    if spec["home"]:
        files |= accounts.files_with(user, spec["home"])
    return files

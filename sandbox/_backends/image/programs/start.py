"""Starts a sandbox, waits for its end, and removes its folder. The standard streams are the supervisor's.

This process makes the namespaces, and stays out of the new process table and root. Its child is process 1
there. The child builds the root, takes on the user and the capabilities, and executes the supervisor. If
the child fails before that, it writes the reason to the descriptor `status`, which otherwise just closes.
"""

import _socket  # Importing `socket` would double the time to start.
import fcntl
import marshal
import os
import select
import struct

from ...._supervisor.users import Account
from . import accounts, kernel, root, trees
from .kernel import RefusalError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .spec import Spec

_NAMESPACES = kernel.CLONE_NEWPID | kernel.CLONE_NEWIPC | kernel.CLONE_NEWUTS | kernel.CLONE_NEWCGROUP
_GRACE_MILLISECONDS = 2000  # For the supervisor to end by itself once the host has gone.
_PR_CAPBSET_DROP = 24
_PR_SET_NO_NEW_PRIVS = 38
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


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
            _become_supervisor(spec, sources)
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
        handle = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
        fcntl.ioctl(handle.fileno(), _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        handle.close()
        # As under Docker, any user may listen on any port. The supervisor needs 53 and 443 for an allow-list.
        with open("/proc/sys/net/ipv4/ip_unprivileged_port_start", "wb") as setting:
            setting.write(b"0")


def _become_supervisor(spec: "Spec", sources: dict[str, int] | None) -> None:
    if spec["closes_abstract_sockets"]:
        from ...._supervisor import landlock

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

    if spec["closes_abstract_sockets"]:
        landlock.close_abstract_sockets()
    kernel.install_filter(spec["filter"])
    _limit_capabilities(spec["capabilities"])
    environment = spec["environment"]
    if not spec["stays_root"]:
        environment.setdefault("HOME", os.fsdecode(user.home))
        if has_other_users:
            user.become()
    if not spec["gains_privileges"]:
        kernel.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    kernel.die_with_parent()
    os.execve(spec["command"][0], spec["command"], environment)


def _files(spec: "Spec", user: Account) -> dict[str, bytes]:
    files = dict(spec["files"])
    for path, content in spec["optional_files"].items():
        if os.path.isdir(os.path.dirname(path)):
            files[path] = content
    if spec["home"]:
        files |= accounts.files_with(user, spec["home"])
    return files


def _limit_capabilities(kept: int) -> None:
    """At each exec from now on, root gets those that are left in the bounding set, and other users get none."""
    with open("/proc/sys/kernel/cap_last_cap", "rb") as file:
        last_capability = int(file.read())
    for capability in range(last_capability + 1):
        if not kept & (1 << capability):
            kernel.call("prctl", _PR_CAPBSET_DROP, capability, 0, 0, 0)

"""The Linux calls that the programs need, beyond the supervisor's. Constants have the names of the kernel's headers."""

import _socket
import fcntl
import io
import os
import resource
import struct
import sys

from .._supervisor.kernel import call as call
from .._supervisor.kernel import close_all_but as close_all_but
from .._supervisor.kernel import die_with_parent as die_with_parent
from .._supervisor.kernel import drop_capabilities as drop_capabilities
from .._supervisor.kernel import forbid_new_privileges as forbid_new_privileges
from .._supervisor.kernel import install_filter as install_filter

CLONE_NEWNS = 0x20000
CLONE_NEWCGROUP = 0x2000000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000
SIGKILL = 9
# These have the same values as MS_* flags and as MOUNT_ATTR_* attributes.
RDONLY = 1
NOSUID = 2
NODEV = 4
NOEXEC = 8
MS_REC = 0x4000
MS_PRIVATE = 0x40000
MS_SLAVE = 0x80000
AT_FDCWD = -100

# System calls, which have the same numbers on every architecture.
_PIDFD_SEND_SIGNAL = 424
_OPEN_TREE = 428
_MOVE_MOUNT = 429
_FSOPEN = 430
_FSCONFIG = 431
_FSMOUNT = 432
_PIDFD_OPEN = 434
_MOUNT_SETATTR = 442
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}  # This one does not.

_AT_EMPTY_PATH = 0x1000
_AT_RECURSIVE = 0x8000
_OPEN_TREE_CLONE = 1
_FSCONFIG_CMD_CREATE = 6
_MOVE_MOUNT_F_EMPTY_PATH = 0x4
_MOVE_MOUNT_T_SYMLINKS = 0x10
_MOUNT_ATTR_IDMAP = 0x100000
_MOVE_MOUNT_T_EMPTY_PATH = 0x40
_MNT_DETACH = 2
_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_NS_GET_USERNS = 0xB701
_PR_CAPBSET_DROP = 24
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1
_OPEN_FILES = 1 << 20  # As Docker allows.


class RefusalError(Exception):
    """Its text is for the person."""


def forbid_imports() -> None:
    sys.meta_path.clear()


def memory_file(content: bytes) -> io.FileIO:
    """A file with no name, open at its start. Some builds of Python, such as conda's, lack `os.memfd_create`."""
    file = io.FileIO(call("memfd_create", "sandbox", _MFD_CLOEXEC | _MFD_ALLOW_SEALING), "r+")
    os.pwrite(file.fileno(), content, 0)
    return file


def allow_many_descriptors() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _OPEN_FILES), hard))


def join(namespace: str) -> None:
    """Join the user namespace with this descriptor. That gives all capabilities over the ids that it maps."""
    call("setns", int(namespace), CLONE_NEWUSER)
    os.close(int(namespace))


def join_owner_of(namespace: int) -> None:
    """Join the user namespace that owns another namespace. That gives the capabilities to join and change it."""
    owner = fcntl.ioctl(namespace, _NS_GET_USERNS)
    # Joining the namespace that one is in already is an error.
    if not os.path.samestat(os.fstat(owner), os.stat("/proc/self/ns/user")):
        call("setns", owner, CLONE_NEWUSER)
    os.close(owner)


def enter(namespaces: str) -> None:
    """Join these descriptors' namespaces, which are separated by commas."""
    for fd in map(int, filter(None, namespaces.split(","))):
        call("setns", fd, 0)
        os.close(fd)


def unshare_as_same_user(namespaces: int) -> None:
    """Make a user namespace, with others. The user and the group keep their numbers, and no others are mapped."""
    uid = os.geteuid()
    gid = os.getegid()
    call("unshare", CLONE_NEWUSER | namespaces)
    _write_setting("/proc/self/setgroups", "deny")  # The kernel requires this before an unprivileged gid_map.
    _write_setting("/proc/self/uid_map", f"{uid} {uid} 1")
    _write_setting("/proc/self/gid_map", f"{gid} {gid} 1")


def bring_up_loopback() -> None:
    handle = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    fcntl.ioctl(handle.fileno(), _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    handle.close()


def open_low_ports() -> None:
    """Let any user of this network listen on any port. The supervisor needs 53 and 443 for an allow-list."""
    _write_setting("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")


def _write_setting(path: str, text: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())


def limit_capabilities(kept: int) -> None:
    """At each exec from now on, root gets those with a bit in `kept`, and other users get none."""
    with open("/proc/sys/kernel/cap_last_cap", "rb", buffering=0) as file:
        last_capability = int(file.readall())
    for capability in range(last_capability + 1):
        if not kept & (1 << capability):
            call("prctl", _PR_CAPBSET_DROP, capability, 0, 0, 0)


def may_set_groups() -> bool:
    """Only a namespace with subordinate ids allows it."""
    with open("/proc/self/setgroups", "rb") as file:
        return file.read().strip() == b"allow"


def become_root() -> None:
    """Become user 0 of the namespace. An ordinary user is that already, and the host's root must not stay so."""
    if may_set_groups():
        os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)


def open_process(pid: int) -> int:
    """The descriptor becomes readable when the process ends."""
    return call("syscall", _PIDFD_OPEN, pid, 0)


def send_signal(process: int, number: int) -> None:
    """`process` is a descriptor, and so cannot come to mean another process."""
    call("syscall", _PIDFD_SEND_SIGNAL, process, number, None, 0)


def clone_mount(
    path: str, attributes: int, id_map: int | None = None, *, directory: int = AT_FDCWD, propagation: int = MS_PRIVATE
) -> int:
    """A bind mount of `path`, with all that is mounted below it, that is attached nowhere yet.

    Attributes are added and none is cleared, so it forbids at least what the original forbids. `id_map` is a
    user namespace, in which the files then have the same owners as they have on the host. If the mount stayed
    shared, one on top of it could show on the host.
    """
    tree = call("syscall", _OPEN_TREE, directory, path, _OPEN_TREE_CLONE | _AT_RECURSIVE | os.O_CLOEXEC)
    if id_map is not None:
        attributes |= _MOUNT_ATTR_IDMAP
    settings = struct.pack("=4Q", attributes, 0, propagation, id_map or 0)
    call("syscall", _MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH | _AT_RECURSIVE, settings, len(settings))
    return tree


def new_mount(filesystem: str, attributes: int) -> int:
    """A new file system that is attached nowhere yet."""
    context = call("syscall", _FSOPEN, filesystem, 0)
    call("syscall", _FSCONFIG, context, _FSCONFIG_CMD_CREATE, None, None, 0)
    mount = call("syscall", _FSMOUNT, context, 0, attributes)
    os.close(context)
    return mount


def attach(mount: int, target: str) -> None:
    call("syscall", _MOVE_MOUNT, mount, "", AT_FDCWD, target, _MOVE_MOUNT_F_EMPTY_PATH | _MOVE_MOUNT_T_SYMLINKS)


def attach_to(mount: int, target: int) -> None:
    """The target is a descriptor, so a command cannot redirect the mount by swapping a path for a link."""
    call("syscall", _MOVE_MOUNT, mount, b"", target, b"", _MOVE_MOUNT_F_EMPTY_PATH | _MOVE_MOUNT_T_EMPTY_PATH)


def make_read_only(target: str) -> None:
    """What is mounted below it stays as it is."""
    settings = struct.pack("=4Q", RDONLY, 0, 0, 0)
    call("syscall", _MOUNT_SETATTR, AT_FDCWD, target, 0, settings, len(settings))


def pivot_root() -> None:
    """The working directory becomes the root. The old root stays mounted on top of it, where no path leads."""
    forbid_imports()
    call("syscall", _PIVOT_ROOT[os.uname().machine], ".", ".")


def detach_old_root() -> None:
    """Call it after `pivot_root`, in the same working directory."""
    call("umount2", ".", _MNT_DETACH)  # The old root is the uppermost mount there.
    os.chdir("/")

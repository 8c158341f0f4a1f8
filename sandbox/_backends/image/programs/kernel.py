"""The Linux calls that Python does not wrap. Constants have the names of the kernel's headers."""

import ctypes
import os
import resource
import struct
import sys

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

# System calls, which have the same numbers on every architecture.
_PIDFD_SEND_SIGNAL = 424
_OPEN_TREE = 428
_MOVE_MOUNT = 429
_FSOPEN = 430
_FSCONFIG = 431
_FSMOUNT = 432
_PIDFD_OPEN = 434
_MOUNT_SETATTR = 442

_AT_FDCWD = -100
_AT_EMPTY_PATH = 0x1000
_AT_RECURSIVE = 0x8000
_OPEN_TREE_CLONE = 1
_FSCONFIG_CMD_CREATE = 6
_MOVE_MOUNT_F_EMPTY_PATH = 0x4
_MOVE_MOUNT_T_SYMLINKS = 0x10
_MOUNT_ATTR_IDMAP = 0x100000
_PR_SET_PDEATHSIG = 1
_OPEN_FILES = 1 << 20  # As Docker allows.

_libc = ctypes.CDLL(None, use_errno=True)


class RefusalError(Exception):
    """Its text is for the person."""


def call(function: str, *arguments: int | str | bytes | None) -> int:
    """Call a function of the C library, and raise OSError if it fails."""
    result: int = getattr(_libc, function)(*map(_as_c_value, arguments))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def _as_c_value(argument: int | str | bytes | None) -> object:
    if isinstance(argument, str):
        return os.fsencode(argument)
    if isinstance(argument, int):
        return ctypes.c_long(argument)
    return argument


def forbid_imports() -> None:
    sys.meta_path.clear()


def die_with_parent() -> None:
    """A change of user undoes this, so it comes after any."""
    call("prctl", _PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0)


def allow_many_descriptors() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _OPEN_FILES), hard))


def join(namespace: str) -> None:
    """Join the user namespace with this descriptor. That gives all capabilities over the ids that it maps."""
    call("setns", int(namespace), CLONE_NEWUSER)
    os.close(int(namespace))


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


def clone_mount(path: str, attributes: int, id_map: int | None = None) -> int:
    """A bind mount of `path`, with all that is mounted below it, that is attached nowhere yet.

    `id_map` is a user namespace, in which the files then have the same owners as they have on the host.
    """
    tree = call("syscall", _OPEN_TREE, _AT_FDCWD, path, _OPEN_TREE_CLONE | _AT_RECURSIVE | os.O_CLOEXEC)
    if id_map is not None:
        attributes |= _MOUNT_ATTR_IDMAP
    # It is made private, or a mount on top of it could show on the host.
    settings = struct.pack("=4Q", attributes, 0, MS_PRIVATE, id_map or 0)
    call("syscall", _MOUNT_SETATTR, tree, "", _AT_EMPTY_PATH | _AT_RECURSIVE, settings, len(settings))
    return tree


def new_mount(filesystem: str, attributes: int) -> int:
    """A new file system that is attached nowhere yet."""
    context = call("syscall", _FSOPEN, filesystem, 0)
    call("syscall", _FSCONFIG, context, _FSCONFIG_CMD_CREATE, None, None, 0)
    mount = call("syscall", _FSMOUNT, context, 0, attributes)
    os.close(context)
    return mount


def attach(mount: int, target: str) -> None:
    call("syscall", _MOVE_MOUNT, mount, "", _AT_FDCWD, target, _MOVE_MOUNT_F_EMPTY_PATH | _MOVE_MOUNT_T_SYMLINKS)


def make_read_only(target: str) -> None:
    """What is mounted below it stays as it is."""
    settings = struct.pack("=4Q", RDONLY, 0, 0, 0)
    call("syscall", _MOUNT_SETATTR, _AT_FDCWD, target, 0, settings, len(settings))


def install_filter(program: bytes) -> None:
    """With CAP_SYS_ADMIN, the kernel takes a seccomp filter from a process that may still gain privileges."""
    set_seccomp, mode_filter, instruction_bytes = 22, 2, 8
    instructions = ctypes.create_string_buffer(program, len(program))
    count_and_pointer = struct.pack("=2Q", len(program) // instruction_bytes, ctypes.addressof(instructions))
    call("prctl", set_seccomp, mode_filter, count_and_pointer, 0, 0)

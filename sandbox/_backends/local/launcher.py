"""Takes bubblewrap's steps where it is not installed, so that a machine with only Python gets mounts too.

A program of its own, since only a process with one thread can make a user namespace. It reads those of bubblewrap's
options that `bubblewrap.py` and `root.py` write, and refuses any other. It needs Linux 5.12, and unprivileged user
namespaces.

The first process makes the namespaces and waits. Its child is process 1 there. The child pivots to an empty root while
it keeps a descriptor of the host's, mounts what the steps name, detaches the host's root, drops all capabilities, and
executes the program. Each step's target is resolved inside the new root, as commands will resolve it.
"""

import _socket  # Importing `socket` would double the time to start.
import ctypes
import fcntl
import os
import stat
import struct
import sys

_CLONE_NEWNS = 0x20000
# The CLONE_NEW* flag of each option.
_NAMESPACES = {
    "--unshare-user": 0x10000000,
    "--unshare-pid": 0x20000000,
    "--unshare-net": 0x40000000,
    "--unshare-ipc": 0x08000000,
    "--unshare-uts": 0x04000000,
    "--unshare-cgroup-try": 0x02000000,
}
# How many arguments each other option takes. What the first three ask for is always done.
_OPTIONS = {
    "--as-pid-1": 0,
    "--new-session": 0,
    "--cap-drop": 1,
    "--info-fd": 1,
    "--size": 1,
    "--tmpfs": 1,
    "--proc": 1,
    "--dev": 1,
    "--remount-ro": 1,
    "--bind": 2,
    "--dev-bind": 2,
    "--ro-bind": 2,
    "--ro-bind-try": 2,
    "--ro-bind-data": 2,
    "--file": 2,
    "--symlink": 2,
}
_BINDS = ("--bind", "--dev-bind", "--ro-bind", "--ro-bind-try")
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
# User 0 could change the whole machine through these, even with no capabilities.
_MACHINE_WIDE = ("sys", "sysrq-trigger", "irq", "bus")

_BIND_WHOLE_HOST = ["--bind", "/", "/"]

# System calls. The first three have the same numbers on every architecture.
_OPEN_TREE = 428
_MOVE_MOUNT = 429
_MOUNT_SETATTR = 442
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}
# These have the same values as MS_* flags and as MOUNT_ATTR_* attributes.
_RDONLY = 1
_NOSUID = 2
_NODEV = 4
_NOEXEC = 8
_MS_REC = 0x4000
_MS_SLAVE = 0x80000
_MNT_DETACH = 2
_AT_FDCWD = -100
_AT_EMPTY_PATH = 0x1000
_AT_RECURSIVE = 0x8000
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_F_EMPTY_PATH = 0x4
_MOVE_MOUNT_T_SYMLINKS = 0x10
_PR_CAPBSET_DROP = 24
_PR_SET_NO_NEW_PRIVS = 38
_LINUX_CAPABILITY_VERSION_3 = 0x20080522
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1

_libc = ctypes.CDLL(None, use_errno=True)
Step = list[str]  # An option and its arguments.


def _call(function: str, *arguments: int | str | bytes | None) -> int:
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


def _read_and_close(fd: str) -> bytes:
    """The descriptor is closed, so that the program does not inherit it."""
    with open(int(fd), "rb") as file:
        return file.read()


def _parse(words: list[str]) -> tuple[int, list[Step], list[str]]:
    """Returns the flags of the namespaces, the steps, and the program with its arguments."""
    if words[0] == "--args":
        # It names a descriptor that holds further options, each followed by a NUL.
        options = os.fsdecode(_read_and_close(words[1])).split("\0")[:-1]
        words = [*options, *words[2:]]
    namespaces = 0
    steps = []
    position = 0
    while words[position] != "--":
        option = words[position]
        if option in _NAMESPACES:
            namespaces |= _NAMESPACES[option]
            position += 1
        elif option in _OPTIONS:
            end = position + 1 + _OPTIONS[option]
            steps.append(words[position:end])
            position = end
        else:
            # Skipping it could leave out a restriction.
            raise SystemExit(f"launcher: unknown option {option}")
    return namespaces, steps, words[position + 1 :]


def _make_namespaces(namespaces: int) -> None:
    """The user and the group keep their numbers inside, and no others are mapped."""
    uid = os.geteuid()
    gid = os.getegid()
    _call("unshare", namespaces)
    _write_own_setting("setgroups", "deny")  # The kernel requires this before an unprivileged gid_map.
    _write_own_setting("uid_map", f"{uid} {uid} 1")
    _write_own_setting("gid_map", f"{gid} {gid} 1")
    if namespaces & _NAMESPACES["--unshare-net"]:
        _bring_up_loopback()


def _write_own_setting(name: str, text: str) -> None:
    with open(f"/proc/self/{name}", "wb") as file:
        file.write(text.encode())


def _bring_up_loopback() -> None:
    handle = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    fcntl.ioctl(handle.fileno(), _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    handle.close()


def _restrict(directory: int, path: str, attributes: int, flags: int) -> None:
    """Set attributes on a mount. None is cleared, so it forbids at least what it forbids on the host."""
    settings = struct.pack("=4Q", attributes, 0, 0, 0)
    _call("syscall", _MOUNT_SETATTR, directory, path, flags, settings, len(settings))


def _bind(directory: int, source: str, target: str, attributes: int) -> None:
    """Mount `source`, which is relative to `directory`, with all that is mounted below it."""
    tree = _call("syscall", _OPEN_TREE, directory, source, _OPEN_TREE_CLONE | _AT_RECURSIVE | os.O_CLOEXEC)
    _restrict(tree, "", attributes | _NOSUID, _AT_EMPTY_PATH | _AT_RECURSIVE)
    if stat.S_ISDIR(os.fstat(tree).st_mode):
        os.makedirs(target, 0o755, exist_ok=True)
    elif not os.path.exists(target):
        _create_file(target, b"")
    flags = _MOVE_MOUNT_F_EMPTY_PATH | _MOVE_MOUNT_T_SYMLINKS
    _call("syscall", _MOVE_MOUNT, tree, "", _AT_FDCWD, target, flags)
    os.close(tree)


def _mount(filesystem: str, target: str, attributes: int, options: str) -> None:
    os.makedirs(target, 0o755, exist_ok=True)
    _call("mount", filesystem, target, filesystem, attributes | _NOSUID, options)


def _mount_tmpfs(target: str, size: str | None = None) -> None:
    options = "mode=755"
    if size:
        options += f",size={size}"
    _mount("tmpfs", target, _NODEV, options)


def _create_file(path: str, content: bytes) -> None:
    """It fails if the name exists, so it never writes through a link or into a file of the host."""
    os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
    with open(path, "xb") as file:
        file.write(content)


def _mount_proc(target: str) -> None:
    _mount("proc", target, _NODEV | _NOEXEC, "")
    for name in _MACHINE_WIDE:
        path = f"{target}/{name}"
        if os.path.exists(path):
            _bind(_AT_FDCWD, path, path, _RDONLY | _NODEV)


def _mount_dev(host_root: int, target: str) -> None:
    _mount_tmpfs(target)
    for name in _DEVICES:
        _bind(host_root, f"dev/{name}", f"{target}/{name}", 0)
    # A new instance holds none of the user's own terminals.
    _mount("devpts", f"{target}/pts", _NOEXEC, "newinstance,ptmxmode=0666,mode=620")
    os.mkdir(f"{target}/shm", 0o755)
    os.symlink("pts/ptmx", f"{target}/ptmx")
    os.symlink("/proc/self/fd", f"{target}/fd")
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        os.symlink(f"/proc/self/fd/{fd}", f"{target}/{name}")


def _mount_data(content: bytes, target: str) -> None:
    """The mount keeps the file alive after its only name is removed."""
    _create_file("/dev/.data", content)
    _bind(_AT_FDCWD, "/dev/.data", target, _RDONLY | _NODEV)
    os.unlink("/dev/.data")


def _pivot_to_new_root(shows_host: bool) -> int:
    """Returns a descriptor of the host's root. That stays mounted on top of the new one, where no path leads."""
    _call("unshare", _CLONE_NEWNS)
    _call("mount", None, "/", None, _MS_SLAVE | _MS_REC, None)  # No mount of ours shows outside.
    host_root = os.open("/", os.O_PATH)
    # The new root needs a mount point for a moment, and any directory will do.
    if shows_host:
        _bind(host_root, ".", "/dev", _NODEV)
    else:
        _mount_tmpfs("/dev")
    os.chdir("/dev")
    _call("syscall", _PIVOT_ROOT[os.uname().machine], ".", ".")
    return host_root


def _take_step(step: Step, host_root: int, sources: dict[str, str], size: str | None) -> None:
    option = step[0]
    target = step[-1]
    if option == "--bind":
        _bind(host_root, sources[step[1]], target, _NODEV)
    elif option == "--dev-bind":
        _bind(host_root, sources[step[1]], target, 0)
    elif option == "--ro-bind":
        _bind(host_root, sources[step[1]], target, _NODEV | _RDONLY)
    elif option == "--ro-bind-try":
        if os.access(sources[step[1]], os.F_OK, dir_fd=host_root):
            _bind(host_root, sources[step[1]], target, _NODEV | _RDONLY)
    elif option == "--tmpfs":
        _mount_tmpfs(target, size)
    elif option == "--proc":
        _mount_proc(target)
    elif option == "--dev":
        _mount_dev(host_root, target)
    elif option == "--remount-ro":
        _restrict(_AT_FDCWD, target, _RDONLY, 0)
    elif option == "--symlink":
        os.makedirs(os.path.dirname(target), 0o755, exist_ok=True)
        os.symlink(step[1], target)
    elif option == "--file":
        _create_file(target, _read_and_close(step[1]))
    elif option == "--ro-bind-data":
        _mount_data(_read_and_close(step[1]), target)


def _build_root(steps: list[Step]) -> None:
    # Sources are resolved now, since a link on the way would later be followed from the new root.
    sources = {step[1]: "." + os.path.realpath(step[1]) for step in steps if step[0] in _BINDS}
    host_root = _pivot_to_new_root(shows_host=_BIND_WHOLE_HOST in steps)
    size = None
    for step in steps:
        try:
            if step != _BIND_WHOLE_HOST:
                _take_step(step, host_root, sources, size)
        except OSError as error:
            raise SystemExit(f"launcher: {' '.join(step)}: {error.strerror}") from None
        size = step[1] if step[0] == "--size" else None  # It holds for the next step only.
    # Either the descriptor or the mount would lead to every file of the host.
    os.close(host_root)
    _call("umount2", ".", _MNT_DETACH)  # The host's root is the uppermost mount there.
    os.chdir("/")


def _drop_capabilities() -> None:
    """In its own user namespace this process has them all, and a command could use them to undo the mounts."""
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    with open("/proc/sys/kernel/cap_last_cap", "rb") as file:
        last_capability = int(file.read())
    for capability in range(last_capability + 1):
        _call("prctl", _PR_CAPBSET_DROP, capability, 0, 0, 0)
    empty_sets = bytes(24)
    _call("capset", struct.pack("=Ii", _LINUX_CAPABILITY_VERSION_3, 0), empty_sets)


def _wait_as_parent(child: int, info_fds: list[int]) -> None:
    """Say where the child is, as bubblewrap does, and exit when and as it does."""
    for fd in info_fds:
        network = os.stat("/proc/self/ns/net").st_ino
        with open(fd, "wb") as info:
            info.write(b'{"child-pid": %d, "net-namespace": %d}' % (child, network))
    _, status = os.waitpid(child, 0)
    code = os.waitstatus_to_exitcode(status)
    if code < 0:  # A signal ended it, which a shell reports as 128 plus its number.
        code = 128 - code
    os._exit(code)


def _main() -> None:
    namespaces, steps, program = _parse(sys.argv[1:])
    info_fds = [int(step[1]) for step in steps if step[0] == "--info-fd"]
    _make_namespaces(namespaces)
    child = os.fork()  # Only a child enters a new PID namespace.
    if child != 0:
        _wait_as_parent(child, info_fds)
    for fd in info_fds:
        os.close(fd)
    _build_root(steps)
    os.setsid()
    _drop_capabilities()
    os.execv(program[0], program)


if __name__ == "__main__":
    try:
        _main()
    except OSError as failure:
        raise SystemExit(f"launcher: {failure}") from None

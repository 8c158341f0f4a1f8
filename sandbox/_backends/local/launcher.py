"""Takes bubblewrap's steps where it is not installed, so that a machine with only Python gets mounts too.

A program of its own, since only a process with one thread can make a user namespace. It reads those of bubblewrap's
options that `bubblewrap.py` writes, and refuses any other. It needs Linux 5.12, and unprivileged user namespaces.

The first process makes the namespaces and waits. Its child is process 1 there. That turns to an empty root while it
keeps a descriptor of the host's, mounts what the steps name, lets go of the host's root and of all capabilities, and
becomes the program. Each step's target is resolved inside the new root, as commands will resolve it.
"""

import _socket  # `socket` would double the time to start
import ctypes
import fcntl
import os
import stat
import struct
import sys

_NEW_MOUNTS = 0x20000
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
    "--ro-bind": 2,
    "--ro-bind-try": 2,
    "--ro-bind-data": 2,
    "--file": 2,
    "--symlink": 2,
}
_BINDS = ("--bind", "--ro-bind", "--ro-bind-try")
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
# User 0 could change the whole machine through these, even with no capabilities.
_MACHINE_WIDE = ("sys", "sysrq-trigger", "irq", "bus")

_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442  # the same on every architecture
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}
_READ_ONLY, _NO_SET_ID, _NO_DEVICES, _NO_PROGRAMS = 1, 2, 4, 8
_FOLLOW_THE_HOST = 0x84000  # MS_SLAVE and MS_REC: no mount of ours shows outside
_AT_CWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_CLONE, _FROM_DESCRIPTOR, _FOLLOW_TARGET, _DETACH = 1, 0x4, 0x10, 2
_DROP_FROM_BOUNDING_SET, _NO_NEW_PRIVILEGES = 24, 38
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1

_libc = ctypes.CDLL(None, use_errno=True)
Step = list[str]  # an option and its arguments


def _call(function: str, *arguments: int | str | bytes | None) -> int:
    encoded = [os.fsencode(each) if isinstance(each, str) else each for each in arguments]
    result: int = getattr(_libc, function)(*(ctypes.c_long(a) if isinstance(a, int) else a for a in encoded))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _take_content(fd: str) -> bytes:
    with open(int(fd), "rb") as file:
        return file.read()


def _parse(words: list[str]) -> tuple[int, list[Step], list[str]]:
    """Returns the namespaces, the steps and the program."""
    if words[0] == "--args":
        words = [*os.fsdecode(_take_content(words[1])).split("\0")[:-1], *words[2:]]
    namespaces, steps, position = 0, [], 0
    while (option := words[position]) != "--":
        if option in _NAMESPACES:
            namespaces |= _NAMESPACES[option]
            position += 1
        elif option in _OPTIONS:
            steps.append(words[position : position + 1 + _OPTIONS[option]])
            position += len(steps[-1])
        else:
            raise SystemExit(f"launcher: unknown option {option}")
    return namespaces, steps, words[position + 1 :]


def _make_namespaces(namespaces: int) -> None:
    uid, gid = os.geteuid(), os.getegid()
    _call("unshare", namespaces)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        with open(f"/proc/self/{name}", "wb") as file:
            file.write(text.encode())
    if namespaces & _NAMESPACES["--unshare-net"]:
        handle = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
        fcntl.ioctl(handle.fileno(), _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        handle.close()


def _restrict(directory: int, path: str, attributes: int, flags: int) -> None:
    """It only adds to what a mount forbids already."""
    settings = struct.pack("=4Q", attributes, 0, 0, 0)
    _call("syscall", _MOUNT_SETATTR, directory, path, flags, settings, len(settings))


def _bind(directory: int, source: str, target: str, attributes: int) -> None:
    """With all that is mounted below the source."""
    tree = _call("syscall", _OPEN_TREE, directory, source, _CLONE | _AT_RECURSIVE | os.O_CLOEXEC)
    _restrict(tree, "", attributes | _NO_SET_ID, _AT_EMPTY_PATH | _AT_RECURSIVE)
    if stat.S_ISDIR(os.fstat(tree).st_mode):
        os.makedirs(target, 0o755, exist_ok=True)
    elif not os.path.exists(target):
        _write(target, b"")
    _call("syscall", _MOVE_MOUNT, tree, "", _AT_CWD, target, _FROM_DESCRIPTOR | _FOLLOW_TARGET)
    os.close(tree)


def _mount(kind: str, target: str, attributes: int, options: str) -> None:
    os.makedirs(target, 0o755, exist_ok=True)
    _call("mount", kind, target, kind, attributes | _NO_SET_ID, options)


def _write(path: str, content: bytes) -> None:
    os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
    with open(path, "xb") as file:
        file.write(content)


def _mount_proc(target: str) -> None:
    _mount("proc", target, _NO_DEVICES | _NO_PROGRAMS, "")
    for name in _MACHINE_WIDE:
        if os.path.exists(path := f"{target}/{name}"):
            _bind(_AT_CWD, path, path, _READ_ONLY | _NO_DEVICES)


def _mount_dev(host: int, target: str) -> None:
    _mount("tmpfs", target, _NO_DEVICES, "mode=755")
    for name in _DEVICES:
        _bind(host, f"dev/{name}", f"{target}/{name}", 0)
    _mount("devpts", f"{target}/pts", _NO_PROGRAMS, "newinstance,ptmxmode=0666,mode=620")
    os.mkdir(f"{target}/shm", 0o755)
    os.symlink("pts/ptmx", f"{target}/ptmx")
    os.symlink("/proc/self/fd", f"{target}/fd")
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        os.symlink(f"/proc/self/fd/{fd}", f"{target}/{name}")


def _turn_to_new_root(shows_host: bool) -> int:
    """Returns the host's root. It stays mounted on top of the new one, where no path leads to it."""
    _call("unshare", _NEW_MOUNTS)
    _call("mount", None, "/", None, _FOLLOW_THE_HOST, None)
    host = os.open("/", os.O_PATH)
    # Any directory will do to mount it on for a moment.
    if shows_host:
        _bind(host, ".", "/dev", _NO_DEVICES)
    else:
        _mount("tmpfs", "/dev", _NO_DEVICES, "mode=755")
    os.chdir("/dev")
    _call("syscall", _PIVOT_ROOT[os.uname().machine], ".", ".")
    return host


def _take_step(step: Step, host: int, sources: dict[str, str], size: str) -> None:
    option, target = step[0], step[-1]
    if option in _BINDS:
        if option != "--ro-bind-try" or os.access(sources[step[1]], os.F_OK, dir_fd=host):
            _bind(host, sources[step[1]], target, _NO_DEVICES if option == "--bind" else _NO_DEVICES | _READ_ONLY)
    elif option == "--tmpfs":
        _mount("tmpfs", target, _NO_DEVICES, f"mode=755,size={size}" if size else "mode=755")
    elif option == "--proc":
        _mount_proc(target)
    elif option == "--dev":
        _mount_dev(host, target)
    elif option == "--remount-ro":
        _restrict(_AT_CWD, target, _READ_ONLY, 0)
    elif option == "--symlink":
        os.makedirs(os.path.dirname(target), 0o755, exist_ok=True)
        os.symlink(step[1], target)
    elif option == "--file":
        _write(target, _take_content(step[1]))
    elif option == "--ro-bind-data":
        _write("/dev/.data", _take_content(step[1]))
        _bind(_AT_CWD, "/dev/.data", target, _READ_ONLY | _NO_DEVICES)
        os.unlink("/dev/.data")


def _build_root(steps: list[Step]) -> None:
    # Now, since a link on the way would later be followed from the new root.
    sources = {step[1]: "." + os.path.realpath(step[1]) for step in steps if step[0] in _BINDS}
    whole_host = ["--bind", "/", "/"]
    host = _turn_to_new_root(shows_host=whole_host in steps)
    size = ""
    for step in steps:
        try:
            if step != whole_host:
                _take_step(step, host, sources, size)
        except OSError as error:
            raise SystemExit(f"launcher: {' '.join(step)}: {error.strerror}") from None
        size = step[1] if step[0] == "--size" else ""  # it holds for the next step
    os.close(host)
    _call("umount2", ".", _DETACH)  # the host's root, which is the uppermost mount there
    os.chdir("/")


def _drop_capabilities() -> None:
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    with open("/proc/sys/kernel/cap_last_cap", "rb") as file:
        for capability in range(int(file.read()) + 1):
            _call("prctl", _DROP_FROM_BOUNDING_SET, capability, 0, 0, 0)
    _call("capset", struct.pack("=Ii", 0x20080522, 0), bytes(24))


def _main() -> None:
    namespaces, steps, program = _parse(sys.argv[1:])
    _make_namespaces(namespaces)
    child = os.fork()
    for option, *arguments in steps:
        if option == "--info-fd":
            with open(int(arguments[0]), "wb") as info:
                if child:
                    network = os.stat("/proc/self/ns/net").st_ino
                    info.write(b'{"child-pid": %d, "net-namespace": %d}' % (child, network))
    if child:
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(code if code >= 0 else 128 - code)
    _build_root(steps)
    os.setsid()
    _drop_capabilities()
    os.execv(program[0], program)


if __name__ == "__main__":
    try:
        _main()
    except OSError as failure:
        raise SystemExit(f"launcher: {failure}") from None

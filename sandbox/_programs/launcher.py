"""Takes bubblewrap's steps, without its process and without a second start of Python.

launcher start OPTIONS NAMESPACES REPORT COMMAND…     starts a sandbox; COMMAND executes its supervisor
launcher try OPTIONS                                  builds one, and ends

OPTIONS is a descriptor of a file with those of bubblewrap's options that `_backends/local` writes. Any other is
refused. NAMESPACES are the descriptors of an overlay's, to enter first. It needs Linux 5.12, and unprivileged user
namespaces.

The first process makes the namespaces, and sends its child's id and descriptor and the mount namespace on the socket
REPORT. The child is process 1 there. It pivots to an empty root while it keeps a descriptor of the host's, mounts
what the steps name, detaches the host's root, drops all capabilities, and becomes the supervisor. Each step's target
is resolved inside the new root, as commands will resolve it.
"""

import os
import socket
import stat

from .._supervisor.processes import shell_exit_code
from . import kernel, supervisor
from .kernel import AT_FDCWD, NODEV, NOEXEC, NOSUID, RDONLY, RefusalError

# The flag of each option.
_NAMESPACES = {
    "--unshare-user": kernel.CLONE_NEWUSER,
    "--unshare-pid": kernel.CLONE_NEWPID,
    "--unshare-net": kernel.CLONE_NEWNET,
    "--unshare-ipc": kernel.CLONE_NEWIPC,
    "--unshare-uts": kernel.CLONE_NEWUTS,
    "--unshare-cgroup-try": kernel.CLONE_NEWCGROUP,
}
# How many arguments each other option takes. What the first three ask for is always done.
_OPTIONS = {
    "--as-pid-1": 0,
    "--new-session": 0,
    "--cap-drop": 1,
    "--open-low-ports": 0,  # This one is not bubblewrap's.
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

Step = list[str]  # An option and its arguments.


def main(how: str, options: str, *arguments: str) -> int:
    namespaces, steps = _parse(options)
    if how == "try":
        _make_namespaces(namespaces, steps)
        child = os.fork()
        if child != 0:
            return _exit_status(child)
        _build_sandbox(steps)
        return 0

    overlay, report, *command = arguments
    kernel.enter(overlay)
    _make_namespaces(namespaces, steps)
    mount_namespace = os.open("/proc/self/ns/mnt", os.O_RDONLY)
    child = os.fork()  # Only a child enters a new PID namespace.
    if child == 0:
        os.close(int(report))
        _build_sandbox(steps)
        if not supervisor.is_forked:
            kernel.die_with_parent()  # The host kills the parent if the sandbox does not end.
        supervisor.become(command, dict(os.environ))
    with socket.socket(fileno=int(report)) as host:
        socket.send_fds(host, [b"%d" % child], [kernel.open_process(child), mount_namespace])
    # The warm interpreter adopts the child. Any other parent might never collect it.
    return 0 if supervisor.is_forked else _exit_status(child)


def _read_and_close(fd: str) -> bytes:
    """The descriptor is closed, so that the program does not inherit it."""
    with open(int(fd), "rb") as file:
        return file.read()


def _parse(options: str) -> tuple[int, list[Step]]:
    """Returns the flags of the namespaces, and the steps. In the file, each word is followed by a NUL."""
    words = os.fsdecode(_read_and_close(options)).split("\0")[:-1]
    namespaces = kernel.CLONE_NEWNS
    steps = []
    position = 0
    while position < len(words):
        option = words[position]
        if option in _NAMESPACES:
            namespaces |= _NAMESPACES[option]
            position += 1
        elif option in _OPTIONS:
            end = position + 1 + _OPTIONS[option]
            steps.append(words[position:end])
            position = end
        else:
            raise RefusalError(f"unknown option {option}")  # Skipping it could leave out a restriction.
    return namespaces, steps


def _make_namespaces(namespaces: int, steps: list[Step]) -> None:
    kernel.unshare_as_same_user(namespaces)
    if namespaces & kernel.CLONE_NEWNET:
        kernel.bring_up_loopback()
        if ["--open-low-ports"] in steps:
            try:
                kernel.open_low_ports()
            except OSError:
                return  # /proc/sys is read-only in a container. Programs still have the proxy variables.


def _exit_status(child: int) -> int:
    _, status = os.waitpid(child, 0)
    return shell_exit_code(os.waitstatus_to_exitcode(status))


def _build_sandbox(steps: list[Step]) -> None:
    os.setsid()
    _build_root(steps)
    # In its own user namespace this process has every capability, and a command could use them to undo the mounts.
    kernel.forbid_new_privileges()
    kernel.limit_capabilities(0)
    kernel.drop_capabilities()


def _bind(directory: int, source: str, target: str, attributes: int) -> None:
    """Mount `source`, which is relative to `directory`, with all that is mounted below it."""
    tree = kernel.clone_mount(source, attributes | NOSUID, directory=directory, propagation=kernel.MS_SLAVE)
    if not os.access(target, os.F_OK):
        if stat.S_ISDIR(os.fstat(tree).st_mode):
            os.makedirs(target, 0o755)
        else:
            _create_file(target, b"")
    kernel.attach(tree, target)
    os.close(tree)


def _mount(filesystem: str, target: str, attributes: int, options: str) -> None:
    os.makedirs(target, 0o755, exist_ok=True)
    kernel.call("mount", filesystem, target, filesystem, attributes | NOSUID, options)


def _mount_tmpfs(target: str, size: str | None = None) -> None:
    options = "mode=755"
    if size:
        options += f",size={size}"
    _mount("tmpfs", target, NODEV, options)


def _create_file(path: str, content: bytes) -> None:
    """It fails if the name exists, so it never writes through a link or into a file of the host."""
    os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
    with open(path, "xb") as file:
        file.write(content)


def _mount_proc(target: str) -> None:
    _mount("proc", target, NODEV | NOEXEC, "")
    for name in _MACHINE_WIDE:
        path = f"{target}/{name}"
        if os.path.exists(path):
            _bind(AT_FDCWD, path, path, RDONLY | NODEV)


def _mount_dev(host_root: int, target: str) -> None:
    _mount_tmpfs(target)
    for name in _DEVICES:
        _bind(host_root, f"dev/{name}", f"{target}/{name}", 0)
    # A new instance holds none of the user's own terminals.
    _mount("devpts", f"{target}/pts", NOEXEC, "newinstance,ptmxmode=0666,mode=620")
    os.mkdir(f"{target}/shm", 0o755)
    os.symlink("pts/ptmx", f"{target}/ptmx")
    os.symlink("/proc/self/fd", f"{target}/fd")
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        os.symlink(f"/proc/self/fd/{fd}", f"{target}/{name}")


def _mount_data(content: bytes, target: str) -> None:
    """The mount keeps the file alive after its only name is removed."""
    _create_file("/dev/.data", content)
    _bind(AT_FDCWD, "/dev/.data", target, RDONLY | NODEV)
    os.unlink("/dev/.data")


def _pivot_to_new_root(shows_host: bool) -> int:
    """Returns a descriptor of the host's root. That stays mounted on top of the new one, where no path leads."""
    kernel.call("mount", None, "/", None, kernel.MS_SLAVE | kernel.MS_REC, None)  # No mount of ours shows outside.
    host_root = os.open("/", os.O_PATH)
    # The new root needs a mount point for a moment, and any directory will do.
    if shows_host:
        _bind(host_root, ".", "/dev", NODEV)
    else:
        _mount_tmpfs("/dev")
    os.chdir("/dev")
    kernel.pivot_root()
    return host_root


def _take_step(step: Step, host_root: int, sources: dict[str, str], size: str | None) -> None:
    option = step[0]
    target = step[-1]
    if option == "--bind":
        _bind(host_root, sources[step[1]], target, NODEV)
    elif option == "--dev-bind":
        _bind(host_root, sources[step[1]], target, 0)
    elif option == "--ro-bind":
        _bind(host_root, sources[step[1]], target, NODEV | RDONLY)
    elif option == "--ro-bind-try":
        if os.access(sources[step[1]], os.F_OK, dir_fd=host_root):
            _bind(host_root, sources[step[1]], target, NODEV | RDONLY)
    elif option == "--tmpfs":
        _mount_tmpfs(target, size)
    elif option == "--proc":
        _mount_proc(target)
    elif option == "--dev":
        _mount_dev(host_root, target)
    elif option == "--remount-ro":
        kernel.make_read_only(target)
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
            raise RefusalError(f"{' '.join(step)}: {error.strerror}") from None
        size = step[1] if step[0] == "--size" else None  # It holds for the next step only.
    # Either the descriptor or the mount would lead to every file of the host.
    os.close(host_root)
    kernel.detach_old_root()

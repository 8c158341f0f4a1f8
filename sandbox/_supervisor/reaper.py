"""The parent of one command at a time. Orphans fall to it, so it is the root of all that the command started."""

import array  # noqa: F401 - socket.send_fds imports it, by when it may be out of reach
import errno
import fcntl
import marshal
import os
import resource
import signal
import socket
import termios

from . import frames, job_control, kernel, processes

# What a reaper reports, beside a number. The first three carry an exit code or an errno.
EXITED, EXITED_LEAVING_CHILDREN, COULD_NOT_START, STARTED, IDLE = range(5)
_DEFAULT_SIGNALS = (*kernel.SHRUGGED_OFF, signal.SIGPIPE, signal.SIGXFSZ)
_WITHOUT_TERMINAL = {b"GIT_EDITOR": b"true"}  # vim would wait for ever
_OPEN_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)  # before the supervisor raises its own


class Reaper:
    """The supervisor's end. An idle reaper is used again, which keeps the fork off a command's path."""

    def __init__(self, environment: dict[bytes, bytes], inherited: list[int]) -> None:
        self.control, theirs = socket.socketpair()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                for fd in (*inherited, self.control.detach()):
                    os.close(fd)
                _serve(theirs, environment)
            except Exception as error:
                os.write(2, f"a reaper failed: {error!r}\n".encode())
            finally:
                os._exit(0)
        theirs.close()

    def start(self, request: tuple[object, ...], fds: list[int]) -> None:
        processes.send_signal(self.pid, signal.SIGCONT)  # a command may have stopped it
        message = frames.encode(frames.SPAWN, 0, marshal.dumps(request))  # type: ignore[arg-type]
        if rest := message[socket.send_fds(self.control, [message[:4096]], fds) :]:
            self.control.sendall(rest)

    def report(self) -> tuple[int, int]:
        """The next. It waits for that."""
        if not (message := self.control.recv(frames.PAIR.size)):
            raise SystemExit("a command, or the kernel for lack of memory, killed the process that supervised it")
        return frames.PAIR.unpack(message)

    def has_reported(self) -> bool:
        try:
            self.control.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        return True

    def retire(self) -> None:
        self.control.close()
        try:
            if not os.waitpid(self.pid, os.WNOHANG)[0]:
                processes.send_signal(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)
        except ChildProcessError:
            pass  # collected together with orphans


def kill_all_below(reapers: list[Reaper]) -> bool:
    """Together, since each look at the process table costs as much as there are processes."""
    pids = [each.pid for each in reapers]
    for pid in pids:
        processes.send_signal(pid, signal.SIGSTOP)
    done = processes.kill_descendants(pids)
    for pid in pids:
        processes.send_signal(pid, signal.SIGCONT)
    return done


def _serve(control: socket.socket, environment: dict[bytes, bytes]) -> None:
    os.setsid()
    processes.claim_orphans()
    resource.setrlimit(resource.RLIMIT_NOFILE, _OPEN_FILES)
    decoder = frames.Decoder(1 << 30)
    while True:
        data, fds, _, _ = socket.recv_fds(control, 1 << 16, 4)
        while data and not (requests := decoder.feed(data)):
            data = control.recv(1 << 20)
        if not data:
            return
        argv, cwd, variables, terminal, announce, stop_mark = marshal.loads(requests[0][2])
        for fd in fds:
            os.set_inheritable(fd, False)
        defaults = {} if terminal else _WITHOUT_TERMINAL
        pid, report = 0, (EXITED, 0)
        try:
            subject = cwd
            os.chdir(cwd)
            subject = argv[0]
            pid = _spawn(argv, {**defaults, **environment, b"PWD": cwd, **variables}, fds, terminal, stop_mark)
        except OSError as error:
            report = _explain(error, subject, fds[2])
        for fd in fds:
            os.close(fd)
        if pid:
            if announce:
                control.sendall(frames.PAIR.pack(STARTED, pid))
            while (ended := os.wait())[0] != pid:
                pass
            report = (
                EXITED_LEAVING_CHILDREN if processes.has_descendants() else EXITED,
                os.waitstatus_to_exitcode(ended[1]),
            )
        control.sendall(frames.PAIR.pack(*report))
        if report[0] == EXITED_LEAVING_CHILDREN:
            processes.wait_for_descendants()
            control.sendall(frames.PAIR.pack(IDLE, 0))


def find_program(name: bytes, environment: dict[bytes, bytes]) -> bytes | None:
    if b"/" in name:
        return name
    for directory in environment.get(b"PATH", b"/usr/local/bin:/usr/bin:/bin").split(b":"):
        if os.access(path := os.path.join(directory, name), os.X_OK) and not os.path.isdir(path):
            return path
    return None


def _spawn(argv: list[bytes], environment: dict[bytes, bytes], fds: list[int], terminal: bool, stop_mark: bytes) -> int:
    if not argv[0] or (program := find_program(argv[0], environment)) is None:
        raise OSError(errno.ENOENT, "command not found")
    if not terminal:
        redirections = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(fds)]
        return os.posix_spawn(
            program, argv, environment, file_actions=redirections, setpgroup=0, setsigdef=_DEFAULT_SIGNALS
        )
    if pid := os.fork():  # posix_spawn cannot take a controlling terminal
        return pid
    code = 126
    try:
        os.setsid()
        fcntl.ioctl(fds[0], termios.TIOCSCTTY, 0)
        for target, fd in enumerate(fds):
            os.dup2(fd, target)
        if stop_mark:
            job_control.fork_foreground_job(stop_mark)
        for number in _DEFAULT_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        os.execve(program, argv, environment)
    except OSError as error:
        code = _explain(error, program, 2)[1]
    finally:
        os._exit(code)


def _explain(error: OSError, subject: bytes, stderr: int) -> tuple[int, int]:
    """A program that cannot run is the command's failure, told as a shell would. A lack of room is the sandbox's."""
    if error.errno in (errno.EAGAIN, errno.ENOMEM, errno.E2BIG):
        return COULD_NOT_START, error.errno
    os.write(stderr, b"%s: %s\n" % (subject[:1024], str(error.strerror).encode()))
    return EXITED, 127 if error.errno == errno.ENOENT else 126

"""A reaper: a child of the supervisor that is the parent of one command at a time.

It is a subreaper (PR_SET_CHILD_SUBREAPER), so the kernel hands it the command's orphans. A process can
leave its group and its session, but never this tree. That is how a kill finds all that one command
started, and nothing of another's.
"""

import array  # noqa: F401 - socket.send_fds imports it, by when it may be out of reach
import errno
import fcntl
import marshal
import os
import resource
import signal
import socket
import stat
import struct
import termios

from . import frames, job_control, kernel, processes, tags, users

# What a reaper reports. Each event comes with one number.
EXITED = 0  # With the exit code, or minus the signal. No process is left.
EXITED_LEAVING_CHILDREN = 1  # The same, but processes live on. LAST_CHILD_GONE follows.
COULD_NOT_START = 2  # With the errno.
STARTED = 3  # With the process ID, if that was asked for.
LAST_CHILD_GONE = 4
DIED = 5  # No message, but the end of its socket.
_REPORT = struct.Struct("!iiQQ")  # The event, its number, and the fields of `frames.USED` so far.

# A shell's exit codes.
_CANNOT_EXECUTE = 126
_NOT_FOUND = 127

# An ignored signal stays ignored across exec. We ignore the first ones, and Python the other two.
_SIGNALS_TO_RESET = (*kernel.IGNORED_SIGNALS, signal.SIGPIPE, signal.SIGXFSZ)
_VARIABLES_WITHOUT_TERMINAL = {b"GIT_EDITOR": b"true"}  # An editor would wait for ever.
_MAXRSS_PER_KIB = 1 if kernel.LINUX else 1024  # macOS counts bytes.
_MAX_DESCRIPTORS = 4  # The three standard ones, and a waiting shell's start-up pipe.
_FIRST_PIECE_BYTES = 4096  # The descriptors travel with this much of a request.

open_files_limit = (0, 0)  # That of commands. The supervisor sets it before it raises its own.


class Program:
    """What a reaper is asked to run."""

    def __init__(
        self,
        argv: list[bytes],
        cwd: bytes,
        variables: dict[bytes, bytes],
        has_terminal: bool,
        report_pid: bool,
        stop_mark: bytes,
        tag: int | None = None,
        user: bytes | None = None,
        is_in_machine: bool = False,
    ) -> None:
        self.argv = argv
        self.cwd = cwd
        self.variables = variables  # On top of the supervisor's environment for commands.
        self.has_terminal = has_terminal
        self.report_pid = report_pid
        self.stop_mark = stop_mark
        self.tag = tag  # See `tags`. It is None where execs are not watched.
        self.user = user  # See `users`. None is the supervisor's.
        self.is_in_machine = is_in_machine  # It gets no variables of ours.

    def encode(self) -> bytes:
        """The attributes are in the order of the arguments."""
        return marshal.dumps(tuple(vars(self).values()))


class Reaper:
    """The supervisor's handle on a reaper. Creating it forks the process."""

    def __init__(self, environment: dict[bytes, bytes], inherited: list[int] | None) -> None:
        """`inherited` are the supervisor's descriptors, which the child closes.

        It is None if another thread may open more at any moment. The child then looks for them itself.
        """
        self.environment = environment
        self.used = (0, 0)  # By its command, as of the last report.
        self.control, theirs = socket.socketpair()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(self.control.detach())
                if inherited is None:
                    kernel.close_all_but({0, 1, 2, theirs.fileno()})
                for fd in inherited or ():
                    os.close(fd)
                _serve(theirs, environment)
            except ConnectionError:
                pass  # The supervisor has gone, which is the news, and no fault of ours.
            except Exception as error:
                os.write(2, f"a reaper failed: {error!r}\n".encode())
            finally:
                os._exit(0)  # The child must never return into the supervisor's loop.
        theirs.close()

    def start(self, program: Program, fds: list[int]) -> None:
        """`fds` become the program's descriptors, from 0 up."""
        processes.send_signal(self.pid, signal.SIGCONT)  # A command may have stopped the reaper.
        message = frames.encode(frames.SPAWN, 0, program.encode())
        sent = socket.send_fds(self.control, [message[:_FIRST_PIECE_BYTES]], fds)
        if sent < len(message):
            self.control.sendall(message[sent:])

    def read_report(self, *, may_die: bool = False) -> tuple[int, int]:
        """Wait for the next event and its number. Unless it `may_die`, its death ends the whole sandbox."""
        try:
            message = self.control.recv(_REPORT.size)
        except ConnectionResetError:
            message = b""
        if not message and may_die:
            return DIED, 0
        if not message:
            raise SystemExit("a command, or the kernel for lack of memory, killed the process that supervised it")
        event, value, microseconds, kibibytes = _REPORT.unpack(message)
        self.used = (microseconds, kibibytes)
        return event, value

    def has_report(self) -> bool:
        try:
            self.control.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        return True

    def retire(self) -> None:
        """End an idle reaper, and collect it."""
        self.control.close()
        try:
            collected, _ = os.waitpid(self.pid, os.WNOHANG)
            if not collected:
                processes.send_signal(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)
        except ChildProcessError:
            pass  # It was collected together with orphans.


def kill_all_below(reapers: list[Reaper]) -> bool:
    """Returns whether all their processes are dead.

    Several reapers are handled together, since each reading of the process table is costly. They are
    stopped meanwhile, so that they collect no zombie: see `processes.kill_descendants`.
    """
    pids = [each.pid for each in reapers]
    for pid in pids:
        processes.send_signal(pid, signal.SIGSTOP)
    all_are_dead = processes.kill_descendants(pids)
    for pid in pids:
        processes.send_signal(pid, signal.SIGCONT)
    return all_are_dead


def find_program(name: bytes, environment: dict[bytes, bytes]) -> bytes | None:
    """Search the PATH of `environment`, as a shell would."""
    if b"/" in name:
        return name
    for directory in environment.get(b"PATH", b"/usr/local/bin:/usr/bin:/bin").split(b":"):
        path = os.path.join(directory, name)
        if os.access(path, os.X_OK) and not os.path.isdir(path):
            return path
    return None


# All that follows runs in the reaper's own process.


def _serve(control: socket.socket, environment: dict[bytes, bytes]) -> None:
    os.setsid()
    processes.claim_orphans()
    resource.setrlimit(resource.RLIMIT_NOFILE, open_files_limit)
    decoder = frames.Decoder(frames.MAX_TRUSTED_PAYLOAD)
    while request := _receive(control, decoder):
        _run(*request, environment, control)


def _run(program: Program, fds: list[int], environment: dict[bytes, bytes], control: socket.socket) -> None:
    """Returns when the last of its processes has ended."""
    microseconds_before = _microseconds_of_children()
    processes.largest_collected = 0

    def report(event: int, value: int) -> None:
        microseconds = _microseconds_of_children() - microseconds_before
        control.sendall(_REPORT.pack(event, value, microseconds, processes.largest_collected // _MAXRSS_PER_KIB))

    event, value = _start(program, environment, fds)
    if event == STARTED:
        if program.report_pid:
            report(STARTED, value)
        event, value = _wait_for_exit(value)
    report(event, value)
    if event == EXITED_LEAVING_CHILDREN:
        processes.wait_for_descendants()
        report(LAST_CHILD_GONE, 0)


def _microseconds_of_children() -> int:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return round((usage.ru_utime + usage.ru_stime) * 1e6)


def _receive(control: socket.socket, decoder: frames.Decoder) -> tuple[Program, list[int]] | None:
    """The next program with its descriptors, or None once the supervisor has closed the socket."""
    data, fds, _, _ = socket.recv_fds(control, 1 << 16, _MAX_DESCRIPTORS)
    for fd in fds:
        os.set_inheritable(fd, False)  # The program gets them only under their new numbers.
    while data:
        for _, _, payload in decoder.feed(data):
            return Program(*marshal.loads(payload)), fds
        data = control.recv(1 << 20)
    return None


def _start(program: Program, base_environment: dict[bytes, bytes], fds: list[int]) -> tuple[int, int]:
    """Returns STARTED with the process ID, or the report of the failure. It closes `fds`."""
    environment = _environment_for(program, base_environment)
    subject = program.cwd  # What an error message names.
    try:
        other_user = None
        if program.user is not None:
            account = users.look_up(program.user)
            if account is None:
                return COULD_NOT_START, frames.NO_SUCH_USER
            environment.setdefault(b"HOME", account.home)
            if not account.is_ours() and users.can_change():
                other_user = account
            elif account.uid != os.geteuid():
                return COULD_NOT_START, frames.CANNOT_CHANGE_USER
        if program.tag is not None:
            tags.give_to_children(program.tag)
        os.chdir(program.cwd)
        subject = program.argv[0]
        return STARTED, _spawn(program, environment, fds, other_user)
    except OSError as error:
        return _report_failure(error, subject, stderr=fds[2])
    finally:
        for fd in fds:
            os.close(fd)


def _environment_for(program: Program, base: dict[bytes, bytes]) -> dict[bytes, bytes]:
    if program.is_in_machine:
        defaults = {b"TERM": b"xterm"} if program.has_terminal else {}  # As Docker does.
        return {**defaults, **base, **program.variables}
    defaults = {} if program.has_terminal else _VARIABLES_WITHOUT_TERMINAL
    return {**defaults, **base, b"PWD": program.cwd, **program.variables}


def _wait_for_exit(pid: int) -> tuple[int, int]:
    """Orphans that end in the meantime are collected too."""
    while True:
        ended, status = processes.collect()
        if ended == pid:
            break
    event = EXITED_LEAVING_CHILDREN if processes.has_descendants() else EXITED
    return event, os.waitstatus_to_exitcode(status)


def _spawn(program: Program, environment: dict[bytes, bytes], fds: list[int], user: users.Account | None) -> int:
    name = program.argv[0]
    path = find_program(name, environment) if name else None
    if path is None:
        raise OSError(errno.ENOENT, "command not found")
    # posix_spawn leaves two of the C library's signals ignored, and starts no session, unlike `docker run`.
    if program.has_terminal or user or program.is_in_machine:
        return _fork(path, program, environment, fds, user)
    redirections = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(fds)]
    return os.posix_spawn(
        path,
        program.argv,
        environment,
        file_actions=redirections,
        setpgroup=0,
        setsigdef=_SIGNALS_TO_RESET,
    )


def _fork(
    path: bytes, program: Program, environment: dict[bytes, bytes], fds: list[int], user: users.Account | None
) -> int:
    """This is slower, but posix_spawn can give a process neither a controlling terminal nor another user."""
    pid = os.fork()
    if pid != 0:
        return pid
    code = _CANNOT_EXECUTE
    try:
        os.setsid()
        if program.has_terminal:
            fcntl.ioctl(fds[0], termios.TIOCSCTTY, 0)
        for target, fd in enumerate(fds):
            os.dup2(fd, target)
        if user:
            _give_stdio_to(user.uid)
            user.become()
        if program.stop_mark:
            job_control.fork_foreground_job(program.stop_mark)
        for number in _SIGNALS_TO_RESET:
            signal.signal(number, signal.SIG_DFL)
        os.execve(path, program.argv, environment)
    except OSError as error:
        _, code = _report_failure(error, path, stderr=2)
    finally:
        os._exit(code)


def _give_stdio_to(uid: int) -> None:
    """Otherwise that user could not open /dev/stdout. /dev/null stays as it is."""
    for fd in (0, 1, 2):
        if os.isatty(fd) or stat.S_ISFIFO(os.fstat(fd).st_mode):
            try:
                os.fchown(fd, uid, -1)
            except OSError:
                continue  # The descriptor itself works all the same.


def _report_failure(error: OSError, subject: bytes, stderr: int) -> tuple[int, int]:
    """A lack of room is the sandbox's failure. Any other is the command's, and is told as a shell would."""
    if error.errno in (errno.EAGAIN, errno.ENOMEM, errno.E2BIG):
        return COULD_NOT_START, error.errno
    # The name is cut short, so that the message always fits into the pipe.
    os.write(stderr, b"%s: %s\n" % (subject[:1024], str(error.strerror).encode()))
    if error.errno == errno.ENOENT:
        return EXITED, _NOT_FOUND
    return EXITED, _CANNOT_EXECUTE

"""The caller's side of the warm interpreter: it starts one, has it fork, and replaces it. It blocks."""

import atexit
import errno
import fcntl
import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress

from . import interpreter, kernel

_ANSWER_SECONDS = 20  # For what takes milliseconds, unless the machine is overloaded.
_RETRY_SECONDS = 60  # After a new interpreter has failed, programs are started afresh for this long.
_ATTEMPTS = 2  # With the interpreter that there is, and with a new one.
_DESCRIPTOR_BYTES = 4
_F_ADD_SEALS = 1033
_ALL_SEALS = 0xF  # Against shrinking, growing, writing, and further seals.
# The lines of /proc/PID/status that a child inherits.
_INHERITED = (b"Umask", b"Uid", b"Gid", b"Groups", b"Cap", b"NoNewPrivs", b"Seccomp", b"Cpus_allowed", b"SigBlk")


class Fork:
    """A process that is not our child. It has the methods of `Popen` that its owner needs."""

    def __init__(self, pid: int, descriptor: int) -> None:
        self.pid = pid
        self._descriptor: int | None = descriptor  # A pidfd, which cannot come to mean another process.

    def send_signal(self, number: int) -> None:
        if self._descriptor is not None:
            with suppress(ProcessLookupError):
                kernel.send_signal(self._descriptor, number)

    def wait(self, timeout: float) -> None:
        if self._descriptor is None:
            return
        waiting = select.poll()
        waiting.register(self._descriptor, select.POLLIN)
        if not waiting.poll(1000 * timeout):
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        self.forget()

    def forget(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class _Interpreter:
    def __init__(self, inheritance: list[object]) -> None:
        self.inheritance = inheritance
        self.has_answered = False
        self.requests, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            with theirs:
                theirs.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
                self.process = _start_interpreter(theirs.fileno())
        except BaseException:
            self.requests.close()
            raise
        self.requests.settimeout(_ANSWER_SECONDS)

    def end(self) -> None:
        """Its forks live on."""
        self.requests.close()
        with suppress(PermissionError):  # If we have given up its user, it ends since its socket is closed.
            self.process.kill()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_ANSWER_SECONDS)


_lock = threading.Lock()
_current: _Interpreter | None = None
_retry_at = 0.0


def is_wanted() -> bool:
    return sys.platform == "linux" and os.environ.get("SANDBOX_WARM_INTERPRETER") != "0"


def warm_up() -> None:
    """Start the interpreter, without waiting for it."""
    if is_wanted():
        with _lock:
            _fitting_interpreter()


def fork(words: list[str], fds: dict[int, int]) -> tuple[Fork, socket.socket] | None:
    """Run a program, which has each of our descriptors under its key. The socket will bring its exit status.

    None if no interpreter can be had. Nothing has run then.
    """
    if not is_wanted():
        return None
    with kernel.memory_file(marshal.dumps((words, list(fds)))) as request:
        for _ in range(_ATTEMPTS):
            with ExitStack() as unanswered:
                answers, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                unanswered.enter_context(answers)  # Once it is closed, a fork that is only late runs nothing.
                with theirs:
                    asked = _ask([theirs.fileno(), request.fileno(), *fds.values()])
                if asked is None:
                    break
                if child := _first_answer(answers):
                    asked.has_answered = True
                    unanswered.pop_all()
                    return child, answers
            _give_up(asked)
    return None


def receive(channel: socket.socket, max_descriptors: int) -> tuple[bytes, list[int]]:
    """As `socket.recv_fds`, but all of the descriptors arrive or none, and no program inherits them."""
    room = socket.CMSG_LEN(_DESCRIPTOR_BYTES * max_descriptors)
    message, attachments, flags, _ = channel.recvmsg(4096, room, socket.MSG_CMSG_CLOEXEC)
    fds = [fd for _, _, content in attachments for fd in memoryview(content).cast("i")]
    if flags & socket.MSG_CTRUNC:
        for fd in fds:
            os.close(fd)
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return message, fds


def _ask(fds: list[int]) -> _Interpreter | None:
    with _lock:
        current = _fitting_interpreter()
        if current:
            with suppress(OSError):  # Then no answer comes.
                current.process.send_signal(signal.SIGCONT)  # An unconfined command may have stopped it.
                socket.send_fds(current.requests, [b"."], fds, socket.MSG_NOSIGNAL)
        return current


def _first_answer(answers: socket.socket) -> Fork | None:
    answers.settimeout(_ANSWER_SECONDS)
    try:
        pid, fds = receive(answers, 1)
    except (TimeoutError, ConnectionError):
        return None
    return Fork(int(pid), fds[0]) if pid else None


def _fitting_interpreter() -> _Interpreter | None:
    """Call it under the lock."""
    global _current, _retry_at
    if time.monotonic() < _retry_at:
        return None
    try:
        inheritance = _inheritance()
        if _current and (_current.inheritance != inheritance or _current.process.poll() is not None):
            _end_current()
        if _current is None:
            _current = _Interpreter(inheritance)
    except OSError:  # Programs in memory may be forbidden here, or this Python may have no dynamic loader.
        _retry_at = time.monotonic() + _RETRY_SECONDS
        return None
    return _current


def _give_up(failed: _Interpreter) -> None:
    global _retry_at
    with _lock:
        if failed is _current:
            _end_current()
            if not failed.has_answered:
                _retry_at = time.monotonic() + _RETRY_SECONDS


def _end_current() -> None:
    global _current
    ending = _current
    _current = None
    if ending:
        ending.end()


def _inheritance() -> list[object]:
    """What a child of this thread would inherit. If that changes, an older interpreter's forks would differ."""
    with open("/proc/thread-self/status", "rb", buffering=0) as file:
        found: list[object] = [line for line in file.readall().split(b"\n") if line.startswith(_INHERITED)]
    for name in ("limits", "cgroup", "oom_score_adj"):
        with open(f"/proc/thread-self/{name}", "rb", buffering=0) as file:
            found.append(file.readall())
    for name in os.listdir("/proc/thread-self/ns"):
        with suppress(FileNotFoundError):  # A new PID namespace has no name until it has a process.
            found.append(os.readlink(f"/proc/thread-self/ns/{name}"))
    root = os.stat("/")
    return [*found, root.st_dev, root.st_ino, os.getpriority(os.PRIO_PROCESS, 0), interpreter.variables()]


def _start_interpreter(requests: int) -> "subprocess.Popen[bytes]":
    """It is started through a sealed copy of the dynamic loader, which becomes its /proc/self/exe.

    A supervisor that is forked from it executes nothing, so that link is within a command's reach: a script may
    start with `#!/proc/self/exe`. If it led to the host's Python, a command could change that (CVE-2019-5736).
    """
    with open(_loader(), "rb") as loader, kernel.memory_file(loader.read()) as copy:
        fcntl.fcntl(copy, _F_ADD_SEALS, _ALL_SEALS)
        process = subprocess.Popen(
            [f"/proc/self/fd/{copy.fileno()}", *interpreter.command("warm")],
            stdin=requests,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=interpreter.variables(),
            pass_fds=[copy.fileno()],
            start_new_session=True,  # This takes it off the user's terminal, and away from Ctrl-C.
        )
        os.fchmod(copy.fileno(), 0)  # Now not even root can execute it again.
    return process


def _loader() -> bytes:
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            fields = line.split()
            if len(fields) > 5 and os.path.basename(fields[5]).startswith(b"ld-"):
                return fields[5]
    raise FileNotFoundError("no dynamic loader")


def _forget_after_fork() -> None:
    """A fork of the caller starts an interpreter of its own, and must not keep this one alive."""
    global _current, _lock
    _lock = threading.Lock()
    if _current:
        _current.requests.close()
        _current.process.returncode = 0  # It is not this process's child, and `Popen` would warn that it runs.
        _current = None


os.register_at_fork(after_in_child=_forget_after_fork)
atexit.register(_end_current)

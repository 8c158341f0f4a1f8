"""Tells the host of each program that a command goes on to start and, under command rules, lets it decide.

All of this runs in the `mediator`'s thread. It speaks to the host over a socket that the loop carries as a
channel like any other. When the host falls behind, that socket fills and execs are held, so nothing queues
without bound and no record is lost. The thread itself never waits for the socket, since the loop may be waiting
for the thread, as when it starts a shell in advance.
"""

import _thread
import errno
import select
import socket
import time

from . import callers, frames, kernel, tags
from .callers import Exec
from .listener import Notification

_MAX_WAITING = 1024  # Each is a process, and the host answers all but a few questions at once.
# A longer report may travel in pieces. Its program's exit could overtake it, and the sandbox close unrecorded.
_MAX_UNANSWERED_BYTES = frames.CHUNK // 2
_CHECK_SECONDS = 0.25  # How soon a question is withdrawn after its process has been killed.
# A search of PATH goes on after a refusal, and finds the same program under /bin and /usr/bin.
_SAME_SEARCH_SECONDS = 1.0
_MAX_WRITERS = 64  # A thread stays for as long as nobody reads the pipe to which it writes.
_STRICTEST_USABLE_YAMA = 1  # Above it, not even an ancestor may read a process's memory.


def obstacle() -> str | None:
    """Why execs cannot be watched here. Call it before confinement, which may hide /proc/sys."""
    if not kernel.is_at_least(5, 5):
        return "that needs Linux 5.5 or later, and not gVisor"
    if not tags.is_usable():
        return "`ulimit -x` is not unlimited, as inside another sandbox"
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope", "rb") as file:
            scope = int(file.read())
    except OSError:
        return None
    if scope > _STRICTEST_USABLE_YAMA:
        return f"kernel.yama.ptrace_scope is {scope}, which hides their arguments"
    return None


class _Waiting:
    def __init__(self, notification: Notification, tag: int, fingerprint: int) -> None:
        self.notification = notification
        self.tag = tag
        self.fingerprint = fingerprint  # Of the thread and its arguments.


class Execs:
    def __init__(self, host: socket.socket, *, host_decides: bool) -> None:
        host.setblocking(False)
        self.host = host
        self._unsent = bytearray()
        self._held: list[tuple[Notification, str, int]] = []  # Until all is sent. Each has its call and its tag.
        self._host_decides = host_decides
        self._decoder = frames.Decoder(frames.MAX_TRUSTED_PAYLOAD)
        self._last_number = 0
        self._waiting: dict[int, _Waiting] = {}
        self._next_check = 0.0
        self._refused_until: dict[int, float] = {}  # By fingerprint.
        self._writers: set[Notification] = set()

    def handle(self, notification: Notification, call: str) -> None:
        """Raises the OSError with which the call is to fail."""
        try:
            tag, is_sealed = tags.read(notification.thread)
        except PermissionError:  # It has become another user, which only a command does.
            tag, is_sealed = 0, True

        if not is_sealed:
            # The host has judged and recorded a command's first program already.
            if tag != tags.NONE and call != "prctl":
                _set_tag(notification, tag)
            notification.proceed()
        elif call == "prctl":
            # Some agents make themselves undumpable, which would hide the arguments of all their commands.
            notification.finish()
        elif not self._unsent:
            self._pass_on(notification, call, tag)
        elif len(self._held) < _MAX_WAITING:
            self._held.append((notification, call, tag))
        else:
            notification.finish(errno.EAGAIN)

    def _pass_on(self, notification: Notification, call: str, tag: int) -> None:
        try:
            attempt = callers.read_exec(notification, call)
        except PermissionError:
            attempt = Exec(b"", b"", [], frames.EXEC_UNREADABLE)
        except OSError as error:
            notification.finish(error.errno or errno.EPERM)
            return
        heading = frames.EXEC_HEADING.pack(notification.thread, tag, attempt.flags)
        payload = heading + b"\0".join([attempt.cwd, attempt.program, *attempt.argv])
        if not self._host_decides and len(payload) <= _MAX_UNANSWERED_BYTES:
            self._send(frames.EXEC, 0, payload)
            notification.proceed()
            return

        fingerprint = hash((notification.thread, *attempt.argv))
        if time.monotonic() < self._refused_until.get(fingerprint, 0):
            notification.finish(errno.EPERM)
        elif len(self._waiting) >= _MAX_WAITING:
            notification.finish(errno.EAGAIN)
        else:
            self._last_number = (self._last_number + 1) % (1 << 32)
            self._send(frames.EXEC, self._last_number, payload)
            self._waiting[self._last_number] = _Waiting(notification, tag, fingerprint)

    def _send(self, kind: int, number: int, payload: bytes = b"") -> None:
        self._unsent += frames.encode(kind, number, payload)
        self._send_some()

    def _send_some(self) -> None:
        try:
            sent = self.host.send(self._unsent)
        except BlockingIOError:
            return
        del self._unsent[:sent]

    def events_to_wait_for(self) -> int:
        if self._unsent:
            return select.POLLIN | select.POLLOUT
        return select.POLLIN

    def serve_host(self, events: int, is_confined: bool) -> None:
        """Raises ConnectionError once the supervisor has gone."""
        if events & select.POLLOUT:
            self._send_some()
        if events & ~select.POLLOUT:
            self._read_answers(is_confined)

    def _read_answers(self, is_confined: bool) -> None:
        data = self.host.recv(frames.CHUNK // 2)
        if not data:
            raise ConnectionResetError
        for kind, number, payload in self._decoder.feed(data):
            waiting = self._waiting.pop(number, None)
            if waiting is None:
                continue  # It was withdrawn while the answer was on its way.
            if kind == frames.EXEC_ALLOWED:
                _allow(waiting, frames.NUMBER.unpack(payload)[0])
            else:
                self._refuse(waiting, payload, is_confined)

    def _refuse(self, waiting: _Waiting, line: bytes, is_confined: bool) -> None:
        if len(self._refused_until) >= _MAX_WAITING:
            self._refused_until.clear()
        self._refused_until[waiting.fingerprint] = time.monotonic() + _SAME_SEARCH_SECONDS

        notification = waiting.notification
        if len(self._writers) >= _MAX_WRITERS:
            notification.finish(errno.EPERM)
            return
        self._writers.add(notification)
        try:
            _thread.start_new_thread(self._explain_and_refuse, (notification, line, is_confined))
        except RuntimeError:  # The sandbox is at its limit on processes.
            self._writers.discard(notification)
            notification.finish(errno.EPERM)

    def _explain_and_refuse(self, notification: Notification, line: bytes, is_confined: bool) -> None:
        """It has a thread of its own, since the caller's standard error may be a pipe that is full."""
        try:
            callers.write_to_stderr(notification, line, is_confined)
        except OSError:
            pass  # The host has a notice for the caller of the command too.
        finally:
            self._writers.discard(notification)
            notification.finish(errno.EPERM)

    def milliseconds_to_wait(self) -> float | None:
        return _CHECK_SECONDS * 1000 if self._waiting else None

    def end_round(self) -> None:
        self._withdraw_abandoned()
        while self._held and not self._unsent:
            self._pass_on(*self._held.pop(0))

    def _withdraw_abandoned(self) -> None:
        """Nobody should be asked about a process that has been killed."""
        if not self._waiting or time.monotonic() < self._next_check:
            return
        self._next_check = time.monotonic() + _CHECK_SECONDS
        for number, waiting in list(self._waiting.items()):
            if not waiting.notification.is_waiting():
                del self._waiting[number]
                self._send(frames.EXEC_WITHDRAWN, number)


def _set_tag(notification: Notification, tag: int) -> None:
    if notification.is_waiting():
        tags.seal(notification.thread, tag)


def _allow(waiting: _Waiting, tag: int) -> None:
    try:
        if tag != waiting.tag:
            _set_tag(waiting.notification, tag)
    except OSError:  # With its old tag, the program would be judged as something that it is not.
        waiting.notification.finish(errno.EPERM)
    else:
        waiting.notification.proceed()

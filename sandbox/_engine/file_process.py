"""The life of the process that makes the system calls of `Sandbox.files`, and the wire to it.

Its code is `_inside/file_calls.py`. It is started at the first call, and ended when it has been idle for a while. The
process of a watch is spoken to in the same way, but runs `_inside/watching.py` until it is closed.

A command can stop, kill or take over either process, so each answer is bounded in size and time, and none is trusted.
"""

import marshal
import os
import struct
from functools import cache, cached_property
from typing import Any

import anyio
import anyio.abc
import anyio.to_thread

from .._backends import kit, runtime
from .._backends.environment import encode_variables
from .._backends.link import Channel, Link
from .._base.errors import BackendError, DeniedError, RequestError, SandboxError
from .._base.places import PACKAGE
from .._base.text import printable
from .._commands.lifecycle import Lifecycle
from .._commands.process import Process
from .._guardrails.redaction import Redactor
from .._programs.interpreter import INTERPRETER
from .._supervisor import FLAGS, frames, pack
from .placing import Place

MAX_ANSWER_BYTES = 8 << 20
_REQUEST = struct.Struct("!I")
_ANSWER = struct.Struct("!iI")
_KEPT_COMPLAINT = 500
_IDLE_SECONDS = 60.0
# While it counts as a command, what the person changes may be taken for a command's. So it only waits for the next
# call of a burst.
_IDLE_SECONDS_AS_A_COMMAND = 0.1


class FileProcess:
    def __init__(
        self,
        place: Place,
        lifecycle: Lifecycle,
        tasks: anyio.abc.TaskGroup,
        *,
        user: bytes | None = None,
        is_watch: bool = False,
    ) -> None:
        self._user = user
        self._is_watch = is_watch
        self._place = place
        self._lifecycle = lifecycle
        self._tasks = tasks
        self._lock = anyio.Lock(fast_acquire=True)
        self._channel: Channel | None = None
        self._last_used = 0.0
        self._program = b""

    @cached_property
    def for_other_users(self) -> "FileProcess":
        """It takes on a user for each call. In a machine only root may, and commands need not be root's there."""
        if self._user is not None or not self._place.plan.is_whole_machine:
            return self
        return FileProcess(self._place, self._lifecycle, self._tasks, user=b"0")

    def for_a_watch(self, user: bytes | None) -> "FileProcess":
        if user is not None and not self._place.choice.can.container:  # The supervisor may be the host's root.
            raise DeniedError("Watching as another user needs a container.", code="cannot_change_user")
        return FileProcess(self._place, self._lifecycle, self._tasks, user=user, is_watch=True)

    async def close(self) -> None:
        async with self._lock:
            await self._end()

    def require_open(self) -> None:
        """The event loop of a closed sandbox may have ended."""
        if self._lifecycle.is_closed:
            raise RequestError("The sandbox is closed. Use it inside its `with` block.", code="closed")

    async def ask(
        self, method: str, user: bytes | None, arguments: tuple[Any, ...], is_change: bool
    ) -> tuple[int, bytes]:
        """Returns an error number, which is 0 for none, and the answer."""
        request = marshal.dumps((method, user, arguments))
        async with self._lock:
            if not self._program:
                name = "watching.py" if self._is_watch else "file_calls.py"
                self._program = await anyio.to_thread.run_sync(_compiled_program, name)
            if self._channel and _has_ended(self._channel):
                await self._end()
            link = await self._lifecycle.link()
            try:
                return await self._exchange(link, _REQUEST.pack(len(request)) + request)
            except BaseException:
                await self._end()  # The call may still be under way, and its answer would pass for the next one's.
                raise
            finally:
                self._last_used = anyio.current_time()
                if is_change:
                    await self._lifecycle.settle(link)

    async def _exchange(self, link: Link, request: bytes) -> tuple[int, bytes]:
        if self._channel is None or self._channel.link is not link:
            self._channel = self._start(link)
            request = self._program + request
        seconds = self._place.plan.policy.max_timeout
        with anyio.move_on_after(seconds):
            await self._channel.write(request)
            return await _receive(self._channel)
        raise BackendError(f"A file call did not end within {seconds:g} s (max_timeout), and was stopped.")

    def _start(self, link: Link) -> Channel:
        # The program goes by stdin, so that no file of this package need be in sight.
        boot = f"import marshal,sys;exec(marshal.loads(sys.stdin.buffer.read({len(self._program)})))"
        variables = {}
        if self._place.choice.can.container:
            argv = pack.command(kit.DIRECTORY if self._place.plan.in_image else runtime.DIRECTORY, boot, FLAGS)
        else:
            argv = [INTERPRETER, *FLAGS, "-c", boot]
            if "LD_LIBRARY_PATH" in os.environ:  # Some builds of Python need it to find their own library.
                variables["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
        words = [os.fsencode(word) for word in argv]
        # These are the arguments of the supervisor's `starter.Request`.
        request = (words, b"/", encode_variables(variables), None, True, None, b"", None, self._user)
        # Protection takes a change that is made while no command is alive for the person's. So wherever it is looking,
        # this process must count as a command. Elsewhere it need not keep the supervisor from preparing for one.
        is_command = self._place.protection.is_unsettled
        channel = link.open(frames.SPAWN if is_command else frames.SERVE, request)
        if not self._is_watch:
            idle_seconds = _IDLE_SECONDS_AS_A_COMMAND if is_command else _IDLE_SECONDS
            self._tasks.start_soon(self._end_when_idle, channel, idle_seconds)
        return channel

    async def _end_when_idle(self, channel: Channel, seconds: float) -> None:
        while self._channel is channel:
            await anyio.sleep(max(self._last_used + seconds - anyio.current_time(), seconds / 10))
            async with self._lock:
                if self._channel is channel and anyio.current_time() - self._last_used >= seconds:
                    await self._end()

    async def _end(self) -> None:
        channel, self._channel = self._channel, None
        if channel is None:
            return
        channel.send(frames.KILL)
        await Process(channel, self._lifecycle, Redactor({}), terminal=False).kill()
        channel.release()


@cache
def _compiled_program(name: str) -> bytes:
    """The interpreter inside is a copy of this one, and compiling there would slow each start."""
    path = PACKAGE / "_inside" / name
    return marshal.dumps(compile(path.read_bytes(), path.name, "exec", dont_inherit=True))


def _has_ended(channel: Channel) -> bool:
    return channel.closed or channel.link.failure is not None


async def _receive(channel: Channel) -> tuple[int, bytes]:
    received = bytearray()
    complaint = b""
    while True:
        kind, data = await channel.receive()
        if kind == frames.EXIT:
            raise _ended(frames.PAIR.unpack(data)[0], complaint)
        if kind == frames.STDERR:
            complaint = (complaint + data)[-_KEPT_COMPLAINT:]
        elif kind == frames.DATA:
            received += data
        if len(received) < _ANSWER.size:
            continue
        number, size = _ANSWER.unpack_from(received)
        if size > MAX_ANSWER_BYTES or len(received) > _ANSWER.size + size:
            raise BackendError("The process for file calls broke the protocol. The next call starts it afresh.")
        if len(received) == _ANSWER.size + size:
            return number, bytes(memoryview(received)[_ANSWER.size :])


def _ended(code: int, complaint: bytes) -> SandboxError:
    said = printable(complaint.decode(errors="replace").strip())
    if code == 126:
        remedy = "The sandbox may not run this program's Python. Add its directory to filesystem.readable."
    else:
        remedy = "The next call starts it afresh."
    return BackendError(f"The process for file calls ended with exit code {code}. {remedy} {said}".rstrip())

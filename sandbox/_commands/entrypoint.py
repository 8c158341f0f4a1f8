"""Runs a machine's entrypoint, and learns the variables that it exports."""

import os
import shlex

import anyio
import anyio.abc

from .._backends import kit
from .._backends.link import Channel, Link
from .._backends.plan import StartUp
from .._base.errors import BackendError
from .._base.text import printable
from .._supervisor import FLAGS, frames, pack
from .._supervisor.entrypoint import MAX_BYTES
from . import keeping
from .journal import Journal

_WAIT_PROGRAM = "import sys;sys.path.append(sys.argv[1]);from _supervisor.entrypoint import main;main()"
_KEPT_OUTPUT_BYTES = 500
_MAX_SHOWN = 200
_NOT_FOUND = 127  # A shell's exit code for a program that is not there.


class Entrypoint:
    """One run of it. `output` is the end of what it has printed."""

    def __init__(self, start_up: StartUp, journal: Journal) -> None:
        self._start_up = start_up
        self._journal = journal
        self._name = printable(shlex.join(start_up.argv[: -1 if start_up.is_awaited else None])[:_MAX_SHOWN])
        self._waiting = anyio.CancelScope()
        self._output = b""
        self.exit_code: int | None = None

    @property
    def output(self) -> str:
        return printable(self._output.decode(errors="replace").strip())

    async def start(self, link: Link, workdir: str, seconds: float, tasks: anyio.abc.TaskGroup) -> dict[bytes, bytes]:
        """Returns the variables for commands, once it has got to its command, or ended, or taken `seconds`."""
        cwd = os.fsencode(workdir)
        argv = [os.fsencode(word) for word in self._start_up.argv]
        channel = link.open(frames.SPAWN, (argv, cwd, {}, None, False, None))
        keeping.remember(link, channel.number, keeping.ENTRYPOINT_LABEL)
        tasks.start_soon(self._follow, channel)
        if not self._start_up.is_awaited:
            return {}

        waiter_argv = [os.fsencode(word) for word in pack.command(kit.DIRECTORY, _WAIT_PROGRAM, FLAGS)]
        waiter = link.open(frames.SERVE, (waiter_argv, cwd, {}, None, False, None))
        self._waiting.deadline = anyio.current_time() + seconds
        try:
            with self._waiting:
                listing = await _read_listing(waiter)
                keeping.remember(link, frames.VARIABLES, listing)
                return _variables(listing)
        finally:
            waiter.send(frames.KILL)
            waiter.release()
        if self.exit_code is None:
            self._journal.notify(
                f"The entrypoint ({self._name}) has not run its command within {seconds:g} s, so commands start beside "
                "it, without its variables. Raise container.entrypoint_timeout, or, if it never ends, set "
                'container.command = "image".'
            )
        return {}

    def take_over(self, link: Link, tasks: anyio.abc.TaskGroup) -> dict[bytes, bytes]:
        """In place of `start`, if an earlier owner has run it."""
        for number, label in link.kept.items():
            if label == keeping.ENTRYPOINT_LABEL and number in link.channels:
                tasks.start_soon(self._follow, link.channels[number])
        return _variables(link.kept.get(frames.VARIABLES, b""))

    async def _follow(self, channel: Channel) -> None:
        redacting = self._journal.redactor.stream() if self._journal.redactor else None
        try:
            while True:
                kind, data = await channel.receive()
                if kind == frames.EXIT:
                    break
                if kind in (frames.DATA, frames.STDERR):
                    self._output += redacting.feed(data) if redacting else data
                    self._output = self._output[-_KEPT_OUTPUT_BYTES:]
        except BackendError:
            return  # The sandbox has ended, which its next caller is told.
        finally:
            channel.release()
        code, flags = frames.PAIR.unpack(data)
        self.exit_code = code
        self._waiting.cancel()
        if flags & frames.NOT_STARTED:
            self._journal.notify(f"The entrypoint ({self._name}) could not be started: {os.strerror(code)}.")
        elif code:
            notice = f"The entrypoint ({self._name}) ended with exit code {code}. {self.output}".rstrip()
            if code == _NOT_FOUND:
                notice += " (If the script exists, its #! line names a missing program, or it has CRLF line ends.)"
            self._journal.notify(notice)


async def _read_listing(waiter: Channel) -> bytes:
    listing = b""
    while True:
        kind, data = await waiter.receive()
        if kind == frames.EXIT:
            break
        if kind == frames.DATA and len(listing) < MAX_BYTES:
            listing += data
    code, _ = frames.PAIR.unpack(data)
    if code:
        raise BackendError(
            f"The entrypoint's variables could not be read (exit code {code}). They may take {MAX_BYTES:,} bytes. "
            "Export less, or skip it with container.entrypoint = []."
        )
    return listing[:MAX_BYTES]


def _variables(listing: bytes) -> dict[bytes, bytes]:
    variables = {}
    for entry in listing.split(b"\0"):
        name, _, value = entry.partition(b"=")
        if name:
            variables[name] = value
    return variables

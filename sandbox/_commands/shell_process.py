"""One shell that stays, and runs the commands that are written to it.

It reads a line for each command. When the command has ended, it writes a report to stdout and a marker to stderr, which
tell where that command's output ends. The report has the exit code, and the state from which another shell could go on.

A command can forge all of this, and gains only a wrong result of its own. Nothing in a report is run outside.
"""

import os
import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from .._base.concurrency import Signal
from .._base.errors import SandboxError
from .output import Stream
from .process import Exit, Process

_MAX_REPORT_BYTES = 1 << 20
_TIME = re.compile(rb"(\d{1,9})m *(\d{1,2})[.,](\d{1,9})s")

# It is POSIX shell, for bash, dash and busybox. In the order of its lines:
# - Errors in a report are dropped, and so is its trace under `set -x`. The marker is in halves so that no trace has it.
# - `set -e` ends with its command. Otherwise the next `grep` that finds nothing would end the shell.
# - bash 5.2 damages its own memory when it cannot parse a `$(`. So a subshell parses first, and gets such a command.
# - The report is the inner loop's condition, so that it is also written after a stray `break` or `continue`.
# - The shell puts back each descriptor that a group redirects. Sending stdout and stderr through stdin to themselves
#   undoes a command's `exec >file`, and takes no descriptor that the command might want.
# - With `command`, a syntax error does not end the shell.
_PROGRAM = """
__sandbox_report() {
    __sandbox_code=$?
    set +e
    command printf '%s%s%d\\n' FIRST SECOND "$__sandbox_code"
    command times
    command printf '\\0%s\\0' "${PWD-}"
    command export -p
    case ${BASH_VERSION-} in ?*) command declare -f; command alias -p; esac
    command printf '%s%s' FIRST SECOND
    command printf '%s%s' FIRST SECOND >&3
}
__sandbox_prepare() {
    command eval "__sandbox_line=$__sandbox_line"
    case ${BASH_VERSION:+bash}:$__sandbox_line in bash:*'('*)
        if ! (shopt -s extglob; command eval "set -n$__sandbox_newline$__sandbox_line") </dev/null; then
            __sandbox_unsound=$__sandbox_line
            __sandbox_line='(command eval "$__sandbox_unsound")'
        fi
    esac
    return "$__sandbox_code"
}
case ${BASH_VERSION-} in ?*) shopt -s expand_aliases; esac
__sandbox_newline='
'
while :; do
    while { __sandbox_report; IFS= command read -r __sandbox_line || exit 0; } 3>&2 2>/dev/null; do
        { __sandbox_prepare; } 2>/dev/null
        { command eval "$__sandbox_line"; } 0>&1 1>&0 0>&2 2>&0 0</dev/null
    done
done
"""


class Report(NamedTuple):
    code: int
    cpu_time: float  # Of the shell and all the commands that it has waited for.
    restoring: bytes  # A script that gives another shell this one's directory, exported variables and functions.


def new_marker() -> str:
    return os.urandom(16).hex()


def program(marker: str) -> str:
    # A control character starts the marker, so that ordinary output is never held back as its possible start.
    return _PROGRAM.replace("FIRST", f"'\x1e{marker[:16]}'").replace("SECOND", marker[16:])


class ShellProcess:
    """`process` runs `program(marker)`, and is not redacted. The owner must run `pump` in a task."""

    def __init__(self, process: Process, marker: str, on_output: Callable[[Stream, bytes], Awaitable[None]]) -> None:
        self.process = process
        self.ending: Exit | SandboxError | None = None
        self._marker = f"\x1e{marker}".encode()
        self._on_output = on_output
        self._held_back: dict[Stream, bytes] = {"stdout": b"", "stderr": b""}
        self._report: bytearray | None = None  # It is set between the two markers of stdout.
        self._whole_report: bytes | None = None
        self._has_stderr_ended = False
        self._changed = Signal()

    async def send(self, command: bytes) -> None:
        self._whole_report = None
        self._has_stderr_ended = False
        await self.process.write(_quoted(command).replace(b"\n", b"'\"$__sandbox_newline\"'") + b"\n")

    async def next_report(self) -> Report | None:
        """None if the shell has ended."""
        while self._whole_report is None or not self._has_stderr_ended:
            if self.ending is not None:
                return None
            await self._changed.wait()
        return _parsed(self._whole_report)

    async def wait(self) -> None:
        while self.ending is None:
            await self._changed.wait()

    async def pump(self) -> None:
        try:
            ending = await self.process.pump(self._split)
            for stream, data in self._held_back.items():
                await self._take(stream, data)
            self.ending = ending
        except SandboxError as error:
            self.ending = error
        finally:
            self._changed.notify()

    async def _split(self, stream: Stream, data: bytes) -> None:
        *ended, rest = (self._held_back[stream] + data).split(self._marker)
        for part in ended:
            await self._take(stream, part)
            self._pass_marker(stream)
        start = rest.rfind(self._marker[:1])
        if start < 0 or not self._marker.startswith(rest[start:]):
            start = len(rest)
        self._held_back[stream] = rest[start:]
        await self._take(stream, rest[:start])

    async def _take(self, stream: Stream, data: bytes) -> None:
        if stream == "stdout" and self._report is not None:
            self._report += data[: _MAX_REPORT_BYTES - len(self._report)]
        elif data:
            await self._on_output(stream, data)

    def _pass_marker(self, stream: Stream) -> None:
        if stream == "stderr":
            self._has_stderr_ended = True
        elif self._report is None:
            self._report = bytearray()
        else:
            self._whole_report = bytes(self._report)
            self._report = None
        self._changed.notify()


def _parsed(untrusted: bytes) -> Report:
    numbers, _, rest = untrusted.partition(b"\0")
    directory, _, definitions = rest.partition(b"\0")
    code = re.match(rb"\d{1,3}", numbers)
    times = _TIME.findall(numbers)[:4]
    seconds = sum(60 * int(minutes) + float(whole + b"." + fraction) for minutes, whole, fraction in times)
    if len(untrusted) == _MAX_REPORT_BYTES:  # Half a script could mean something else.
        definitions = b""
    restoring = b"command cd -- " + _quoted(directory) + b"\n" + definitions
    return Report(int(code[0]) if code else 1, seconds, restoring)


def _quoted(text: bytes) -> bytes:
    return b"'" + text.replace(b"'", b"'\\''") + b"'"

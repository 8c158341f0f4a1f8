"""A shell that is started before its command is known, so that a command need not wait for one.

It is a real `bash -c`, with a placeholder for its script, and it stops to read a start-up file from a pipe. The script
is then written over the placeholder in its memory. Nothing is wrapped in `eval`, so all behaves as it otherwise would.

It exists only while no command has a process, so no command can ever see it or change it.
"""

import fcntl
import os
import select

from .reaper import Reaper

_ROOM = 16 << 10  # a longer script gets a shell of its own
PLACEHOLDER = b"exit 125".ljust(_ROOM)
START_UP = {b"BASH_ENV": b"/proc/self/fd/3"}
TRIAL, TRIAL_CODE = b"exit 7", 7  # shows once that this bash runs what is written there
_ARGUMENTS_END = 46  # in /proc/PID/stat, counted after the name
_START_MILLISECONDS = 1000
# With any of these, bash skips the start-up file, shows it, or has state that it would change.
_TELLING = (b"BASH", b"POSIX", b"SHELLOPTS", b"SECONDS")

Wanted = tuple[bytes, dict[bytes, bytes], bool]  # a directory, further variables, and whether it has input


def suits(variables: dict[bytes, bytes]) -> bool:
    return not any(name.startswith(_TELLING) or name == b"_" for name in variables)


def new_gate() -> tuple[int, int]:
    """A pipe that is full until the shell first reads from it."""
    theirs, ours = os.pipe()
    try:
        os.set_blocking(ours, False)
        fcntl.fcntl(ours, fcntl.F_SETPIPE_SZ, 1)
        os.write(ours, b" ")
    except OSError:
        os.close(theirs)
        os.close(ours)
        raise
    return theirs, ours


def _identity(directory: bytes, shell: bytes) -> tuple[int, ...]:
    place, program = os.stat(directory + b"/."), os.stat(shell)
    return place.st_dev, place.st_ino, program.st_ino, program.st_ctime_ns


class WaitingShell:
    def __init__(
        self, wanted: Wanted, shell: bytes, reaper: Reaper, sources: dict[int, int], sink: int | None, gate: int
    ):
        self.wanted, self._shell, self.reaper, self.sources, self.sink = wanted, shell, reaper, sources, sink
        self._gate, self._memory, self._address = gate, -1, 0
        self._identity: tuple[int, ...] = ()
        self.pid = 0

    def descriptors(self) -> list[int]:
        return [fd for fd in (*self.sources, self.sink, self._gate, self._memory) if fd is not None and fd >= 0]

    def attach(self, pid: int) -> bool:
        """Whether it has stopped at the pipe, and so reads its arguments no more, and its placeholder is found."""
        self.pid, poller = pid, select.poll()
        poller.register(self._gate, select.POLLOUT)
        try:
            if poller.poll(_START_MILLISECONDS) != [(self._gate, select.POLLOUT)]:
                return False
            fcntl.fcntl(self._gate, fcntl.F_SETPIPE_SZ, _ROOM)
            self._identity = _identity(b"/proc/%d/cwd" % pid, self._shell)
            with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
                self._address = int(file.read(2048).rpartition(b")")[2].split()[_ARGUMENTS_END]) - _ROOM - 1
            self._memory = os.open(f"/proc/{pid}/mem", os.O_RDWR)
            if os.pread(self._memory, _ROOM + 1, self._address) != PLACEHOLDER + b"\0":
                return False
            # With no NUL after its arguments the kernel shows only the first, so `pgrep -f` misses the script.
            os.pwrite(self._memory, b"\0 ", self._address + _ROOM - 1)
        except (OSError, IndexError):
            return False
        return True

    def run(self, script: bytes) -> bool:
        """False if it cannot, and has not."""
        quoted = script.replace(b"'", b"'\\''")
        # The last command sets `$_` as it would have been.
        start_up = b"exec 3<&-;unset BASH_ENV;SECONDS=0;BASH_EXECUTION_STRING='%s';: \"$0\"" % quoted
        try:
            if len(start_up) > _ROOM or _identity(self.wanted[0], self._shell) != self._identity:
                return False
            if os.pwrite(self._memory, script + b"\0", self._address) <= len(script):
                return False
            if os.write(self._gate, start_up) < len(start_up):  # it runs nothing before the pipe is closed
                return False
        except OSError:
            return False
        for fd in (self._gate, self._memory):
            os.close(fd)
        self._gate = self._memory = -1
        return True

    def close(self) -> None:
        for fd in self.descriptors():
            os.close(fd)

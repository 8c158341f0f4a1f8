"""A shell that is started before its command is known, so that a command need not wait for one to start.

It is a real `bash -c` with a placeholder for its script. BASH_ENV makes it read a start-up file first, and
that file is a pipe, at which it blocks. When a command comes, its script is written over the placeholder in
the shell's memory, and the pipe is closed. Nothing is wrapped in `eval`, so the script behaves as it would
in a shell of its own.

Such a shell exists only while no command has a process, so no command can ever see it or change it.
"""

import fcntl
import os
import select

from . import processes
from .reaper import Reaper

_SCRIPT_BYTES = 16 << 10  # A longer script gets a shell of its own.
PLACEHOLDER = b"exit 125".ljust(_SCRIPT_BYTES)
START_UP_VARIABLES = {b"BASH_ENV": b"/proc/self/fd/3"}
# The start-up file removes the traces of the wait. Its last command sets `$_` as it would have been.
_START_UP_FILE = b"exec 3<&-;unset BASH_ENV;SECONDS=0;BASH_EXECUTION_STRING='%s';: \"$0\""
# This is run once, to show that this bash executes what is written over the placeholder.
TRIAL_SCRIPT = b"exit 7"
TRIAL_CODE = 7
_START_MILLISECONDS = 1000  # The supervisor answers nothing while it waits for the shell to reach the pipe.
# With a variable that starts so, bash skips the start-up file, traces it, or has state that it would change.
_CONFLICTING_PREFIXES = (b"BASH", b"POSIX", b"SHELLOPTS", b"SECONDS")

# What is fixed when a shell starts: its directory, its further variables, and whether it has input.
Context = tuple[bytes, dict[bytes, bytes], bool]


def can_wait_with(variables: dict[bytes, bytes]) -> bool:
    return not any(name.startswith(_CONFLICTING_PREFIXES) or name == b"_" for name in variables)


def new_start_up_pipe() -> tuple[int, int]:
    """Returns the shell's end and ours. The pipe is full, so ours turns writable when the shell first reads."""
    theirs, ours = os.pipe()
    try:
        os.set_blocking(ours, False)
        fcntl.fcntl(ours, fcntl.F_SETPIPE_SZ, 1)  # One page, which counts as full once it holds a byte.
        os.write(ours, b" ")
    except OSError:
        os.close(theirs)
        os.close(ours)
        raise
    return theirs, ours


def _identity(directory: bytes, shell: bytes) -> tuple[int, ...]:
    """This changes if the directory or bash is replaced, after which a fresh shell would differ."""
    directory_status = os.stat(directory + b"/.")  # The dot also tests the right to enter it.
    shell_status = os.stat(shell)
    return directory_status.st_dev, directory_status.st_ino, shell_status.st_ino, shell_status.st_ctime_ns


class WaitingShell:
    def __init__(
        self,
        context: Context,
        shell: bytes,
        reaper: Reaper,
        sources: dict[int, int],
        sink: int | None,
        start_up_pipe: int,
    ) -> None:
        self.context = context
        self.reaper = reaper
        self.sources = sources  # As in `Channel`.
        self.sink = sink
        self.pid = 0
        self._shell = shell
        self._pipe: int | None = start_up_pipe
        self._memory: int | None = None  # Its /proc/PID/mem.
        self._script_address = 0
        self._identity: tuple[int, ...] = ()

    def attach(self, pid: int) -> bool:
        """Wait until it blocks at the pipe, and find its placeholder. Returns whether both worked.

        From then on it has parsed its options, and has yet to read its script.
        """
        assert self._pipe is not None
        self.pid = pid
        poller = select.poll()
        poller.register(self._pipe, select.POLLOUT)
        try:
            if poller.poll(_START_MILLISECONDS) != [(self._pipe, select.POLLOUT)]:
                return False
            fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, _SCRIPT_BYTES)
            self._identity = _identity(b"/proc/%d/cwd" % pid, self._shell)
            # The placeholder is the last argument, and is followed by one NUL.
            arguments_end = int(processes.stat_fields(pid)[processes.ARGUMENTS_END])
            self._script_address = arguments_end - _SCRIPT_BYTES - 1
            self._memory = os.open(f"/proc/{pid}/mem", os.O_RDWR)
            if os.pread(self._memory, _SCRIPT_BYTES + 1, self._script_address) != PLACEHOLDER + b"\0":
                return False
            # If the arguments do not end in NUL, the kernel shows only the first. That keeps the
            # pattern of a `pkill -f` in the script from matching this shell.
            os.pwrite(self._memory, b"\0 ", arguments_end - 2)
        except (OSError, IndexError):
            return False
        return True

    def run(self, script: bytes) -> bool:
        """Returns False if it cannot run the script. No part of the script has run then."""
        assert self._pipe is not None and self._memory is not None
        start_up_file = _START_UP_FILE % script.replace(b"'", b"'\\''")
        if len(start_up_file) > _SCRIPT_BYTES:
            return False
        cwd, _, _ = self.context
        terminated = script + b"\0"
        try:
            if _identity(cwd, self._shell) != self._identity:
                return False
            if os.pwrite(self._memory, terminated, self._script_address) < len(terminated):
                return False
            if os.write(self._pipe, start_up_file) < len(start_up_file):
                return False
        except OSError:
            return False
        # Only this lets the shell go on: it reads the whole start-up file before it runs any of it.
        os.close(self._pipe)
        os.close(self._memory)
        self._pipe = None
        self._memory = None
        return True

    def close(self) -> None:
        for fd in (*self.sources, self.sink, self._pipe, self._memory):
            if fd is not None:
                os.close(fd)

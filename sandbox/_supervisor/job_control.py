"""Does a shell's job control for a program on a terminal, so that the user can suspend it with Ctrl-Z.

The kernel ignores Ctrl-Z for a process group that has no parent in its session. So this process leads the
session, and the program is its foreground job. When the program stops, a marker that the host chose is written
to the terminal, after the last of the program's output. The host then suspends itself. When it is continued,
it sends the same marker as input, and the program goes on.
"""

import fcntl
import os
import signal
import termios

from . import processes

_TERMINAL = 0
# Places in the result of `termios.tcgetattr`.
_LOCAL_MODES = 3
_SPECIAL_KEYS = 6


def fork_foreground_job(mark: bytes) -> None:
    """Call it as the leader of a session. It returns only in the child, which is to start the program."""
    # Otherwise, taking the terminal from the background would stop the process that does so.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    job = os.fork()
    if job == 0:
        os.setpgid(0, 0)
        os.tcsetpgrp(_TERMINAL, os.getpid())
        signal.signal(signal.SIGTTOU, signal.SIG_DFL)
        return
    signal.signal(signal.SIGTSTP, signal.SIG_IGN)
    # This process never calls exec, which would have closed the reaper's descriptors.
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    while True:
        _, status = os.waitpid(job, os.WUNTRACED)
        if not os.WIFSTOPPED(status):
            os._exit(processes.shell_exit_code(os.waitstatus_to_exitcode(status)))
        _wait_until_resumed(job, mark)


def _wait_until_resumed(job: int, mark: bytes) -> None:
    """Borrow the terminal to exchange markers with the host, and hand it back as it was."""
    foreground = os.tcgetpgrp(_TERMINAL)
    settings = termios.tcgetattr(_TERMINAL)
    size = _window_size()
    was_blocking = os.get_blocking(_TERMINAL)

    os.set_blocking(_TERMINAL, True)
    os.tcsetpgrp(_TERMINAL, os.getpgrp())
    _set_raw_input()
    os.write(_TERMINAL, mark)
    _read_until(mark)

    os.set_blocking(_TERMINAL, was_blocking)
    termios.tcsetattr(_TERMINAL, termios.TCSANOW, settings)
    os.tcsetpgrp(_TERMINAL, foreground)
    if _window_size() != size:  # The kernel told only us, since we were in the foreground.
        os.killpg(foreground, signal.SIGWINCH)
    os.killpg(os.getpgid(job), signal.SIGCONT)


def _window_size() -> bytes:
    return fcntl.ioctl(_TERMINAL, termios.TIOCGWINSZ, bytes(8))


def _set_raw_input() -> None:
    """Have each byte arrive at once, with no echo and no signal."""
    settings = termios.tcgetattr(_TERMINAL)
    settings[_LOCAL_MODES] &= ~(termios.ICANON | termios.ECHO | termios.ISIG)
    settings[_SPECIAL_KEYS][termios.VMIN] = 1
    settings[_SPECIAL_KEYS][termios.VTIME] = 0
    termios.tcsetattr(_TERMINAL, termios.TCSANOW, settings)


def _read_until(mark: bytes) -> None:
    """Read byte by byte, since what follows the marker is the program's input."""
    latest = b""
    while latest != mark:
        byte = os.read(_TERMINAL, 1)
        if not byte:
            return
        latest = (latest + byte)[-len(mark) :]

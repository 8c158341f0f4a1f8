"""Stands where a shell would, between a terminal and a program that the person may suspend.

The kernel ignores Ctrl-Z for a process group that has no parent in its session. So this process leads the session, and
the program is its foreground job. When the program stops, a mark is written to the terminal, where it follows the last
of the program's output. The program goes on when the same mark comes back as input.
"""

import fcntl
import os
import signal
import termios

_TERMINAL = 0
_LOCAL_MODES, _SPECIAL_KEYS = 3, 6  # places in a terminal's settings


def fork_foreground_job(mark: bytes) -> None:
    """For the leader of a session. Returns only in the child, which is to start the program."""
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # or taking the terminal from the background would stop us
    if (job := os.fork()) == 0:
        os.setpgid(0, 0)
        os.tcsetpgrp(_TERMINAL, os.getpid())
        signal.signal(signal.SIGTTOU, signal.SIG_DFL)
        return
    signal.signal(signal.SIGTSTP, signal.SIG_IGN)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    while os.WIFSTOPPED(status := os.waitpid(job, os.WUNTRACED)[1]):
        _wait_for_the_person(job, mark)
    code = os.waitstatus_to_exitcode(status)
    os._exit(128 - code if code < 0 else code)


def _wait_for_the_person(job: int, mark: bytes) -> None:
    foreground, settings, size = os.tcgetpgrp(_TERMINAL), termios.tcgetattr(_TERMINAL), _size()
    was_blocking = os.get_blocking(_TERMINAL)
    os.set_blocking(_TERMINAL, True)
    os.tcsetpgrp(_TERMINAL, os.getpgrp())
    _read_keys_singly()
    os.write(_TERMINAL, mark)
    _read_until(mark)
    os.set_blocking(_TERMINAL, was_blocking)
    termios.tcsetattr(_TERMINAL, termios.TCSANOW, settings)
    os.tcsetpgrp(_TERMINAL, foreground)
    if _size() != size:
        os.killpg(foreground, signal.SIGWINCH)
    os.killpg(os.getpgid(job), signal.SIGCONT)


def _size() -> bytes:
    return fcntl.ioctl(_TERMINAL, termios.TIOCGWINSZ, bytes(8))


def _read_keys_singly() -> None:
    settings = termios.tcgetattr(_TERMINAL)
    settings[_LOCAL_MODES] &= ~(termios.ICANON | termios.ECHO | termios.ISIG)
    settings[_SPECIAL_KEYS][termios.VMIN], settings[_SPECIAL_KEYS][termios.VTIME] = 1, 0
    termios.tcsetattr(_TERMINAL, termios.TCSANOW, settings)


def _read_until(mark: bytes) -> None:
    """Byte by byte, since what follows the mark is the program's."""
    latest = b""
    while latest != mark and (byte := os.read(_TERMINAL, 1)):
        latest = (latest + byte)[-len(mark) :]

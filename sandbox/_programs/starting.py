"""Starts a program: as a fork of the warm interpreter where that is possible, and otherwise afresh. It blocks."""

import os
import signal
import subprocess
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from . import forking, interpreter, kernel

_EXIT_SECONDS = 20  # For a process that has been killed.


class Child(Protocol):
    """A `Popen` or a `Fork`. It leads a session of its own, away from the user's terminal and from Ctrl-C."""

    @property
    def pid(self) -> int: ...
    def send_signal(self, number: int, /) -> None: ...
    def wait(self, timeout: float, /) -> object: ...


class Descriptors(NamedTuple):
    """What a program inherits."""

    stdin: int
    stdout: int
    stderr: int
    further: Sequence[int] = ()  # These keep their numbers.

    def by_number(self) -> dict[int, int]:
        return {0: self.stdin, 1: self.stdout, 2: self.stderr} | {fd: fd for fd in self.further}


class Outcome(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes


def start(words: Sequence[object], fds: Descriptors) -> Child:
    """`words` are a module of this package, and its arguments."""
    texts = list(map(str, words))
    if forked := forking.fork(texts, fds.by_number()):
        child, answers = forked
        answers.close()
        return child
    return execute(interpreter.command(*texts), fds)


def execute(command: Sequence[str], fds: Descriptors, *variables: str) -> "subprocess.Popen[bytes]":
    """Start any command line as a program is started. It also gets the host's variables of these names."""
    return subprocess.Popen(
        command,
        stdin=fds.stdin,
        stdout=fds.stdout,
        stderr=fds.stderr,
        cwd="/",
        env=interpreter.variables(*variables),
        pass_fds=fds.further,
        start_new_session=True,
    )


def run(words: Sequence[object], seconds: float, stdin: int | None = None, further: Sequence[int] = ()) -> Outcome:
    """Run a program to its end. If that takes longer than `seconds`, it is killed, and TimeoutError is raised."""
    texts = list(map(str, words))
    with open(os.devnull, "rb") as null, kernel.memory_file(b"") as stdout, kernel.memory_file(b"") as stderr:
        fds = Descriptors(null.fileno() if stdin is None else stdin, stdout.fileno(), stderr.fileno(), further)
        status = _run_forked(texts, fds, seconds)
        if status is None:
            process = execute(interpreter.command(*texts), fds)
            _wait_or_kill(process, seconds)
            status = process.returncode
        stdout.seek(0)
        stderr.seek(0)
        return Outcome(status, stdout.readall(), stderr.readall())


def kill(child: Child) -> None:
    child.send_signal(signal.SIGKILL)
    child.wait(_EXIT_SECONDS)


def _run_forked(words: list[str], fds: Descriptors, seconds: float) -> int | None:
    forked = forking.fork(words, fds.by_number())
    if forked is None:
        return None
    child, answers = forked
    with answers:
        _wait_or_kill(child, seconds)
        return int(answers.recv(16) or -signal.SIGKILL)  # A program that was killed has sent no status.


def _wait_or_kill(child: Child, seconds: float) -> None:
    try:
        child.wait(seconds)
    except BaseException as error:
        kill(child)
        if isinstance(error, subprocess.TimeoutExpired):
            raise TimeoutError(f"it took over {seconds} s") from None
        raise

"""The supervisor as a plain child process, which nothing confines. The confining mechanisms use `launch` too."""

import os
import signal
import socket
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from ..._base.errors import BackendError
from ..._policy.model import SandboxPolicy
from ..._programs import interpreter, starting
from ..._programs.starting import Child, Descriptors
from ..link import Ending
from ..plan import Boundary, Plan
from . import gpus, scope

if TYPE_CHECKING:
    from ..._supervisor.main import Settings

UNLIMITED = "processor time is not limited, and memory is only watched: a process is killed when the machine runs short"
_EXIT_SECONDS = 6  # A little more than the watchdog spends on processes that will not die.
_MAX_READS = 64  # Of standard error at the end, in case something keeps writing to it.


def obstacle() -> str | None:
    return None


def gaps(policy: SandboxPolicy) -> list[str]:
    return [
        "commands can read and change all that you can, and use the network",
        "commands can read your environment, secrets included, through /proc",
        "commands can change protected paths; only file tools are kept from them",
        "a command that kills the supervisor and its watchdog can outlive the sandbox",
    ]


def start(plan: Plan) -> Boundary:
    gpus.grant_for(plan.policy)  # Commands have every device anyway, but a missing GPU is still refused.
    return launch({"environment": {}, "watchdog": True}, home=None)


def start_program(words: Sequence[object], fds: Descriptors, scope_command: Sequence[str] = ()) -> Child:
    """systemd-run can put only a command that it executes into a scope, so that is never a fork."""
    if scope_command:
        return starting.execute([*scope_command, *interpreter.command(*words)], fds, *scope.VARIABLES)
    return starting.start(words, fds)


def _start_supervisor(fds: Descriptors) -> Child:
    return start_program(["supervisor"], fds)


def launch(
    settings: "Settings", *, home: str | None, starter: Callable[[Descriptors], Child] = _start_supervisor
) -> Boundary:
    """`starter` is given the supervisor's standard streams, and returns the process that ends when it does."""
    stream, their_stream = socket.socketpair()
    stderr, their_stderr = socket.socketpair()
    stderr.setblocking(False)
    with their_stream, their_stderr:
        try:
            child = starter(Descriptors(their_stream.fileno(), their_stream.fileno(), their_stderr.fileno()))
        except OSError as error:
            stream.close()
            stderr.close()
            raise BackendError(f"The supervisor could not be started: {error}. Run `sandbox doctor`.") from None

    def explain() -> Ending:
        with suppress(OSError):
            return Ending(stderr.recv(4096).decode(errors="replace").strip())
        return Ending()

    def stop() -> None:
        _wait_for_exit(child, stderr)
        # The watchdog removes this too, unless it was killed.
        if private_directory := settings.get("private_directory"):
            from ..._supervisor.watchdog import remove_private_directory

            remove_private_directory(private_directory)

    return Boundary(stream, settings, home, stop, explain, pid=child.pid)


def _wait_for_exit(child: Child, stderr: socket.socket) -> None:
    """The stream has been closed, so the child ends by itself. If it does not, it is killed."""
    with stderr:
        child.send_signal(signal.SIGCONT)  # A command may have stopped it.
        stderr.settimeout(_EXIT_SECONDS)
        # This socket closes when the last of our own processes has gone, which spares polling for the exit.
        with suppress(OSError):
            for _ in range(_MAX_READS):
                if not stderr.recv(1 << 16):
                    break
    try:
        child.wait(1)
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait(_EXIT_SECONDS)

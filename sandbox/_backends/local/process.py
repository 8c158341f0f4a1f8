"""The supervisor as a plain child process, which nothing confines. The confining mechanisms use `launch` too."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from ..._base.errors import BackendError
from ..._base.places import PACKAGE
from ..._policy.model import SandboxPolicy
from ..._supervisor import BOOT, FLAGS
from ..link import Ending
from ..plan import Boundary, Plan
from . import gpus, scope

if TYPE_CHECKING:
    from ..._supervisor.main import Settings

# Links are resolved, since a virtual environment's link may lie in the workspace, where a command can change it.
INTERPRETER = os.path.realpath(sys.executable)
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


def launch(
    settings: "Settings",
    *,
    home: str | None,
    wrapper: Sequence[str] = (),
    package: str = str(PACKAGE),
    program: Sequence[str] | None = None,
    fds: Sequence[int] = (),
) -> Boundary:
    """Start the supervisor behind the `wrapper` command, where it finds its code in `package`.

    A `program` is started in its place, and must execute a supervisor itself.
    """
    program = program or [INTERPRETER, *FLAGS, "-c", BOOT, package]
    stream, their_stream = socket.socketpair()
    stderr, their_stderr = socket.socketpair()
    stderr.setblocking(False)
    with their_stream, their_stderr:
        try:
            child = subprocess.Popen(
                [*wrapper, *program],
                stdin=their_stream.fileno(),
                stdout=their_stream.fileno(),
                stderr=their_stderr.fileno(),
                cwd="/",
                env=_own_environment(settings),
                pass_fds=fds,
                start_new_session=True,  # This takes it off the user's terminal, and away from Ctrl-C.
            )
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


def _own_environment(settings: "Settings") -> dict[str, str]:
    """The supervisor's, which holds none of the host's secrets. That of commands is sent over the stream."""
    names = ["LD_LIBRARY_PATH"]  # Some builds of Python need it to find their own library.
    if settings.get("cgroup"):
        names += scope.VARIABLES
    return {name: os.environ[name] for name in names if name in os.environ}


def _wait_for_exit(child: "subprocess.Popen[bytes]", stderr: socket.socket) -> None:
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
        os.killpg(child.pid, signal.SIGKILL)
        child.wait(_EXIT_SECONDS)

"""The supervisor as a plain child process. No boundary; the confining mechanisms start it the same way."""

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
from ..plan import Boundary, Ending, Plan
from . import scope

if TYPE_CHECKING:
    from ..._supervisor.main import Settings

# Not sys.executable: a virtual environment's link to it may lie in the workspace.
INTERPRETER = os.path.realpath(sys.executable)
UNLIMITED = "processor time is not limited, and memory is only watched: a process is killed when the machine runs short"
_EXIT_SECONDS = 6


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
    return launch({"environment": {}, "watchdog": True}, home=None)


def launch(
    settings: "Settings",
    *,
    home: str | None,
    wrapper: Sequence[str] = (),
    package: str = str(PACKAGE),
    fds: Sequence[int] = (),
) -> Boundary:
    stream, theirs = socket.socketpair()
    diagnostics, their_diagnostics = socket.socketpair()
    diagnostics.setblocking(False)
    # Some builds of Python need the first to find their own library.
    needed = ("LD_LIBRARY_PATH", *(scope.VARIABLES if settings.get("cgroup") else ()))
    with theirs, their_diagnostics:
        try:
            child = subprocess.Popen(
                [*wrapper, INTERPRETER, *FLAGS, "-c", BOOT, package],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=their_diagnostics.fileno(),
                cwd="/",
                env={name: os.environ[name] for name in needed if name in os.environ},
                pass_fds=fds,
                start_new_session=True,
            )
        except OSError as error:
            stream.close()
            diagnostics.close()
            raise BackendError(f"The supervisor could not be started: {error}. Run `sandbox doctor`.") from None

    def explain() -> Ending:
        with suppress(OSError):
            return Ending(diagnostics.recv(4096).decode(errors="replace").strip())
        return Ending()

    def stop() -> None:
        with diagnostics:
            child.send_signal(signal.SIGCONT)
            diagnostics.settimeout(_EXIT_SECONDS)
            # This socket closes when the last of our own processes has gone, which spares polling for the exit.
            with suppress(OSError):
                for _ in range(64):
                    if not diagnostics.recv(1 << 16):
                        break
        try:
            child.wait(1)
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait(_EXIT_SECONDS)
        if private := settings.get("private_directory"):
            from ..._supervisor.watchdog import remove_private_directory

            remove_private_directory(private)

    return Boundary(stream, settings, home, stop, explain, pid=child.pid)

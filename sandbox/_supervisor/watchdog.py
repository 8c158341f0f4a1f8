"""The supervisor's parent, where no PID namespace ends with the supervisor.

However the sandbox ends, it kills what is left and removes the private directory. It stays outside Landlock
and seccomp, so it also does two things that the supervisor may not: it opens terminals, and it runs the
`mediator`. Only the supervisor holds the socket on which those are asked for.
"""

import os
import select
import socket

from . import kernel, processes
from .mediator import Mediator

_CHECK_MILLISECONDS = 1000  # How often it asks whether the supervisor has died, if no socket has said so.
_MESSAGE = b"."  # Descriptors travel only with data. What a request means depends on whether it brings one.


def fork_supervisor(stream: int, private_directory: str | None, mediator: Mediator | None) -> socket.socket:
    """This process becomes the watchdog. The call returns only in the child, with a socket to the watchdog."""
    kernel.become_subreaper()
    ours, theirs = socket.socketpair()
    supervisor = os.fork()
    if supervisor == 0:
        ours.close()
        return theirs
    theirs.close()
    try:
        _serve(stream, ours, supervisor, mediator)
    finally:
        processes.kill_descendants([os.getpid()])
        processes.reap()
        if private_directory:
            remove_private_directory(private_directory)
        os._exit(0)


def _serve(stream: int, requests: socket.socket, supervisor: int, mediator: Mediator | None) -> None:
    """Returns when the host or the supervisor has gone."""
    poller = select.poll()
    # The host's stream is watched here too, since a command may have stopped the supervisor.
    poller.register(stream, getattr(select, "POLLRDHUP", select.POLLHUP))
    poller.register(requests, select.POLLIN)
    while not _has_exited(supervisor):
        for fd, _ in poller.poll(_CHECK_MILLISECONDS):
            if fd == stream:
                return
            request, listeners, _, _ = socket.recv_fds(requests, len(_MESSAGE), 1)
            if not request:
                return
            if listeners and mediator:
                mediator.start(listeners[0], is_confined=False)
                requests.sendall(_MESSAGE)
            else:
                _send_new_terminal(requests)


def _has_exited(child: int) -> bool:
    collected, _ = os.waitpid(child, os.WNOHANG)
    return collected != 0


def _send_new_terminal(requests: socket.socket) -> None:
    """Granting /dev/pts to the supervisor would also grant commands the user's own terminals."""
    ends = os.openpty()
    socket.send_fds(requests, [_MESSAGE], ends)
    for end in ends:
        os.close(end)


def hand_over_listener(watchdog: socket.socket, listener: int) -> None:
    """Have the watchdog answer the seccomp filter's notifications, and wait until it does.

    The listener is closed here. A process inside that held it could approve its own system calls.
    """
    socket.send_fds(watchdog, [_MESSAGE], [listener])
    os.close(listener)
    watchdog.recv(len(_MESSAGE))


def open_terminal(watchdog: socket.socket | None) -> tuple[int, int]:
    """As `os.openpty`, but through the watchdog if there is one."""
    if watchdog is None:
        return os.openpty()
    watchdog.sendall(_MESSAGE)
    _, (controller, terminal), _, _ = socket.recv_fds(watchdog, len(_MESSAGE), 2)
    return controller, terminal


def remove_private_directory(path: str) -> None:
    """Call it only when no command is left, since one could swap a directory for a link meanwhile."""
    if not os.path.lexists(path):
        return
    # Some programs, such as Go, make their caches read-only.
    script = 'chmod -R u+rwX "$1"; rm -rf "$1"'
    discard_errors = [(os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
    argv = ["sh", "-c", script, "sh", path]
    pid = os.posix_spawn("/bin/sh", argv, {"PATH": os.defpath}, file_actions=discard_errors)
    os.waitpid(pid, 0)

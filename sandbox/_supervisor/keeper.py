"""The supervisor's parent where no process namespace ends with it. It cleans up, however the sandbox ends."""

import os
import select
import socket

from . import kernel, processes
from .mediator import Mediator

_CHECK_MILLISECONDS = 1000


def fork_supervisor(stream: int, private_directory: str | None, mediator: Mediator | None) -> socket.socket:
    """Returns only in the child, with a socket on which it can ask for terminals."""
    kernel.adopt_orphans()
    ours, theirs = socket.socketpair()
    if (supervisor := os.fork()) == 0:
        ours.close()
        return theirs
    theirs.close()
    try:
        _watch(stream, ours, supervisor, mediator)
    finally:
        processes.kill_descendants([os.getpid()])
        processes.reap()
        if private_directory:
            remove_private_directory(private_directory)
        os._exit(0)


def _watch(stream: int, requests: socket.socket, supervisor: int, mediator: Mediator | None) -> None:
    # The stream is watched here too, in case a command has stopped the supervisor.
    poller = select.poll()
    poller.register(stream, getattr(select, "POLLRDHUP", select.POLLHUP))
    poller.register(requests, select.POLLIN)
    while not os.waitpid(supervisor, os.WNOHANG)[0]:
        for fd, _ in poller.poll(_CHECK_MILLISECONDS):
            if fd == stream:
                return
            request, listeners, _, _ = socket.recv_fds(requests, 1, 1)
            if not request:
                return
            if listeners and mediator:
                mediator.start(listeners[0])
                requests.sendall(b".")
                continue
            # Opened here since access to /dev/pts would also be access to the user's own terminals.
            terminal = os.openpty()
            socket.send_fds(requests, [b"."], terminal)
            for end in terminal:
                os.close(end)


def hand_over(keeper: socket.socket, listener: int) -> None:
    """Have the keeper answer the calls that the filter hands on. No process inside may hold their descriptor."""
    socket.send_fds(keeper, [b"."], [listener])
    os.close(listener)
    keeper.recv(1)


def open_terminal(keeper: socket.socket | None) -> tuple[int, int]:
    if keeper is None:
        return os.openpty()
    keeper.sendall(b".")
    controller, terminal = socket.recv_fds(keeper, 1, 2)[1]
    return controller, terminal


def remove_private_directory(path: str) -> None:
    """Only once no command is left to swap links. Go, for one, makes its caches read-only."""
    if os.path.lexists(path):
        script = 'chmod -R u+rwX "$1"; rm -rf "$1"'
        quiet = [(os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
        pid = os.posix_spawn("/bin/sh", ["sh", "-c", script, "sh", path], {"PATH": os.defpath}, file_actions=quiet)
        os.waitpid(pid, 0)

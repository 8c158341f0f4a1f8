"""Runs in the pod, with the standard library only: gives an exec stream to process 1, which becomes the supervisor.

A process that exec starts could be killed or stopped by a command, and would leave the others running. Process 1
cannot, and takes all with it when it exits. It accepts one stream in its life, and is never restarted.
"""

import fcntl
import os
import signal
import socket
import time

_ADDRESS = b"\0sandbox-handover"
_ACCEPT_SECONDS = 120  # After this, the owner is taken to have died while the pod was starting.
_CONNECT_SECONDS = 20


def receive() -> None:
    """In process 1: make the stream's three descriptors our standard input, output and error."""
    # The listener is closed before any command runs, so no command can hand over a stream of its own.
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(_ADDRESS)
        listener.listen()
        listener.settimeout(_ACCEPT_SECONDS)
        sender, _ = listener.accept()
    _, descriptors, _, _ = socket.recv_fds(sender, bufsize=1, maxfds=3)
    for target, fd in enumerate(descriptors):
        os.dup2(fd, target)
        os.close(fd)
    _exit_when_closed(sender)
    _forget_api_server()


def _exit_when_closed(sender: socket.socket) -> None:
    """Once the process that exec started has died, a runtime may never tell us that the stream has ended."""
    signal.signal(signal.SIGIO, lambda *_: os._exit(1))
    fd = sender.detach()  # It stays open for as long as this process lives.
    fcntl.fcntl(fd, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)


def _forget_api_server() -> None:
    """The kubelet sets these variables even without service links, and commands would inherit them."""
    for name in list(os.environ):
        if name.startswith(("KUBERNETES_SERVICE_", "KUBERNETES_PORT")):
            del os.environ[name]


def send() -> None:
    """In the process that exec starts: give our standard descriptors to process 1, and wait for its end."""
    with socket.socket(socket.AF_UNIX) as first_process:
        # Process 1 may not be listening yet. This polls by hand because the pod has no tenacity.
        deadline = time.monotonic() + _CONNECT_SECONDS
        while first_process.connect_ex(_ADDRESS) != 0:
            if time.monotonic() > deadline:
                raise SystemExit("the pod's first process takes no stream")
            time.sleep(0.01)
        socket.send_fds(first_process, [b"."], [0, 1, 2])
        os.closerange(0, 3)
        # Nothing ever comes. The cluster keeps the stream open only for as long as this process lives.
        first_process.recv(1)

"""Gives the stream of a process that the engine's exec has started to process 1, which is the supervisor.

A process that exec starts could be killed or stopped by a command, and would leave the others running. Process 1
cannot, and takes all with it when it exits. A pod gets its first stream in this way, and a kept sandbox its later ones.
"""

import fcntl
import os
import signal
import socket
import time

_FIRST_ADDRESS = b"\0sandbox-handover"
LATER_ADDRESS = b"\0sandbox-takeover"
KEY_BYTES = 32
_ACCEPT_SECONDS = 120  # After this, the owner is taken to have died while the pod was starting.
_CONNECT_SECONDS = 20

_first_sender: socket.socket | None = None


def receive() -> None:
    """In a pod's process 1: make the first stream's three descriptors our standard input, output and error."""
    global _first_sender
    # The listener is closed before any command runs, so no command can hand over a stream of its own.
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(_FIRST_ADDRESS)
        listener.listen()
        listener.settimeout(_ACCEPT_SECONDS)
        _first_sender, _ = listener.accept()
    _, descriptors, _, _ = socket.recv_fds(_first_sender, bufsize=1, maxfds=3)
    for target, fd in enumerate(descriptors):
        os.dup2(fd, target)
        os.close(fd)
    _exit_when_closed(_first_sender)
    _forget_api_server()


def _exit_when_closed(sender: socket.socket) -> None:
    """Once the process that exec started has died, a runtime may never tell us that the stream has ended."""
    signal.signal(signal.SIGIO, lambda *_: os._exit(1))
    fcntl.fcntl(sender, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sender, fcntl.F_SETFL, os.O_ASYNC)


def take_first_sender() -> socket.socket | None:
    """From now on its end does not end this process, and the caller must watch for it."""
    if _first_sender:
        fcntl.fcntl(_first_sender, fcntl.F_SETFL, 0)
        signal.signal(signal.SIGIO, signal.SIG_DFL)
    return _first_sender


def _forget_api_server() -> None:
    """The kubelet sets these variables even without service links, and commands would inherit them."""
    for name in list(os.environ):
        if name.startswith(("KUBERNETES_SERVICE_", "KUBERNETES_PORT")):
            del os.environ[name]


def require_user_namespace() -> None:
    """An older cluster or runtime ignores `hostUsers: false`, and says nothing."""
    with open("/proc/self/uid_map") as file:
        _, first_on_node, *_ = file.read().split()
    if first_on_node == "0":
        raise SystemExit(
            "kubernetes.user_namespace is set, but the pod has the node's users. "
            "That needs Kubernetes 1.33, and containerd 2 or CRI-O"
        )


def send() -> None:
    """In the process that exec starts: give our standard descriptors to process 1, and wait for its end."""
    _send(_FIRST_ADDRESS, b".")


def send_with_key() -> None:
    """The same for a kept sandbox. The key comes first on the stream, since commands can read arguments."""
    key = b""
    while len(key) < KEY_BYTES:
        piece = os.read(0, KEY_BYTES - len(key))
        if not piece:
            return
        key += piece
    _send(LATER_ADDRESS, key)


def _send(address: bytes, message: bytes) -> None:
    with socket.socket(socket.AF_UNIX) as first_process:
        # Process 1 may not be listening yet. This polls by hand because there is no tenacity here.
        deadline = time.monotonic() + _CONNECT_SECONDS
        while first_process.connect_ex(address) != 0:
            if time.monotonic() > deadline:
                raise SystemExit("the sandbox's first process takes no stream")
            time.sleep(0.01)
        socket.send_fds(first_process, [message], [0, 1, 2])
        os.closerange(0, 3)
        # Nothing ever comes. The engine keeps the stream open only for as long as this process lives.
        first_process.recv(1)

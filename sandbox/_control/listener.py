"""The one socket of a process. A thread accepts on it, since each sandbox may have an event loop of its own."""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .._base.errors import DeniedError, RequestError, SandboxError, error_to_json
from . import peers, wire
from .client import receive_frame
from .folders import socket_path

# It takes over a socket whose peer, of this pid, has been checked. It is called in the thread, and must not wait.
Handler = Callable[[socket.socket, int], None]

_HELLO_SECONDS = 5  # Only a peer that has passed the check is waited for, so no command can hold up the thread.
_RETRY_SECONDS = 0.1


class Listener:
    def __init__(self, folder: Path) -> None:
        self.handlers: dict[str, Handler] = {}  # By the id of the sandbox.
        self._is_closing = threading.Event()
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        try:
            with socket_path(folder) as path:
                self.socket.bind(path)
                os.chmod(path, 0o600)
            self.socket.listen()
            self._thread = threading.Thread(target=self._accept_all, name="sandbox control", daemon=True)
            self._thread.start()
        except BaseException:
            self.socket.close()
            raise

    def close(self) -> None:
        self._is_closing.set()
        self.socket.shutdown(socket.SHUT_RDWR)  # This wakes the thread.
        self._thread.join(_HELLO_SECONDS)
        self.socket.close()

    def _accept_all(self) -> None:
        while not self._is_closing.is_set():
            try:
                connection, _ = self.socket.accept()
            except OSError:  # We are closing, or are out of descriptors.
                self._is_closing.wait(_RETRY_SECONDS)
                continue
            try:
                self._hand_on(connection)
            except SandboxError as error:
                refuse(connection, error)

    def _hand_on(self, connection: socket.socket) -> None:
        pid = peers.trusted_pid(connection)
        if pid is None:
            raise DeniedError(
                "Only its owner's user can reach a running sandbox, and only from outside every sandbox.",
                code="untrusted_peer",
            )
        connection.settimeout(_HELLO_SECONDS)
        kind, payload = receive_frame(connection, wire.MAX_HELLO)
        hello = wire.decode(payload)
        if kind != wire.HELLO or hello.get("version") != wire.VERSION:
            raise RequestError("Another release of sandbox started that one. Use the same release to reach it.")
        handler = self.handlers.get(str(hello.get("id")))
        if handler is None:
            raise RequestError("That sandbox has ended, or cannot be joined. See `sandbox ps`.", code="no_such_sandbox")
        handler(connection, pid)


def refuse(connection: socket.socket, error: SandboxError) -> None:
    """Say why, if that takes no waiting, and close the connection."""
    with connection, suppress(OSError):
        connection.setblocking(False)
        connection.send(wire.encode(wire.RESULT, error_to_json(error)), socket.MSG_NOSIGNAL)

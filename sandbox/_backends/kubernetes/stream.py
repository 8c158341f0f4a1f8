"""An exec stream, which unlike an attach stream is not copied into the pod's log."""

import select
import socket
import ssl
import threading
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlencode

from ..bridge import bridge
from .cluster import CALL_SECONDS, Cluster, reaching, refusal

_T = TypeVar("_T")
_STDIN, _STDOUT, _STDERR = b"\0", b"\1", b"\2"
_QUIET_SECONDS = 20  # load balancers commonly cut a connection after a silent minute


class _SharedSocket:
    """One thread reads while another writes, which a TLS connection does not allow at the same instant."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection, self._lock = connection, threading.Lock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)

    def recv(self, size: int) -> bytes:
        return self._when_ready(lambda: self._connection.recv(size), select.POLLIN, _QUIET_SECONDS)

    def send(self, data: bytes) -> int:
        return self._when_ready(lambda: self._connection.send(data), select.POLLOUT, 2 * CALL_SECONDS)

    def hang_up(self) -> None:
        with self._lock, self._connection:
            self._connection.shutdown(socket.SHUT_RDWR)

    def _when_ready(self, operation: Callable[[], _T], event: int, seconds: int) -> _T:
        while True:
            poller = select.poll()
            with self._lock:
                try:
                    return operation()
                except (ssl.SSLWantReadError, ssl.SSLWantWriteError, BlockingIOError):
                    poller.register(self._connection, event)
            if not poller.poll(seconds * 1000):
                raise TimeoutError("timed out")


def execute(
    cluster: Cluster, pod: str, command: list[str], complaints: bytearray, container: str = "sandbox"
) -> socket.socket:
    """The input and output of `command` in the pod. The end of its error output is kept in `complaints`."""
    import websocket
    from kubernetes.stream.ws_client import websocket_proxycare

    settings, doing = cluster.settings, "start the supervisor"
    query = urlencode({"container": container, "command": command, "stdin": 1, "stdout": 1, "stderr": 1}, doseq=True)
    url = f"ws{settings.host.removeprefix('http')}{cluster.pods}/{pod}/exec?{query}"
    tls = {
        "cert_reqs": ssl.CERT_REQUIRED if settings.verify_ssl else ssl.CERT_NONE,
        "ca_certs": settings.ssl_ca_cert,
        "certfile": settings.cert_file,
        "keyfile": settings.key_file,
        "server_hostname": settings.tls_server_name,
    }
    with reaching(doing, websocket.WebSocketException):
        try:
            # The library's own exec client connects with no timeout, and keeps all output.
            connection = websocket.create_connection(
                url,
                timeout=CALL_SECONDS,
                header=cluster.credentials(),
                subprotocols=["v5.channel.k8s.io", "v4.channel.k8s.io"],
                sslopt={name: value for name, value in tls.items() if value is not None},
                redirect_limit=0,
                **websocket_proxycare({}, settings, url, None),
            )
        except websocket.WebSocketBadStatusException as error:
            raise refusal(doing, error.status_code, error.resp_body or b"") from None
    assert connection.sock is not None
    shared = _SharedSocket(connection.sock)
    connection.sock = shared  # type: ignore[assignment]

    def send(data: bytes) -> None:
        connection.send_binary(_STDIN + data)

    def receive() -> bytes:
        while True:
            try:
                opcode, message = connection.recv_data()
            except websocket.WebSocketTimeoutException:
                send(b"")
                continue
            if opcode == websocket.ABNF.OPCODE_CLOSE:
                return b""
            if message[:1] == _STDOUT and len(message) > 1:
                return bytes(message[1:])
            if message[:1] == _STDERR:
                complaints[:] = (complaints + message[1:])[-300:]

    return bridge(receive, send, shared.hang_up)

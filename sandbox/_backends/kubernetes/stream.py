"""An exec stream, which unlike an attach stream is not copied into the pod's log."""

import select
import socket
import ssl
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlencode

from ..bridge import bridge
from .cluster import CALL_SECONDS, Cluster, api_error, connection_errors

if TYPE_CHECKING:
    import websocket

_T = TypeVar("_T")
# The first byte of each message names its channel.
_STDIN = b"\0"
_STDOUT = b"\1"
_STDERR = b"\2"
# After this long a silence we send an empty message. Load balancers commonly cut a connection after a minute.
_QUIET_SECONDS = 20
_KEPT_STDERR_BYTES = 300


class _SharedSocket:
    """A socket that one thread reads while another writes.

    A TLS connection does not allow both at the same instant. So each takes a lock, and waits outside it.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._lock = threading.Lock()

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


def execute(cluster: Cluster, pod: str, container: str, command: list[str], stderr: bytearray) -> socket.socket:
    """Run `command` in a pod. Returns its input and output, and keeps the end of its error output in `stderr`."""
    import websocket

    connection = _open_websocket(cluster, pod, container, command)
    assert connection.sock is not None
    shared = _SharedSocket(connection.sock)
    connection.sock = shared  # type: ignore[assignment]

    def send(data: bytes) -> None:
        connection.send_binary(_STDIN + data)

    def receive() -> bytes:
        """The next output. Only at the end of the stream is it empty."""
        while True:
            try:
                opcode, message = connection.recv_data()
            except websocket.WebSocketTimeoutException:
                send(b"")
                continue
            if opcode == websocket.ABNF.OPCODE_CLOSE:
                return b""
            channel = message[:1]
            data = message[1:]
            if channel == _STDOUT and data:
                return bytes(data)
            if channel == _STDERR:
                stderr[:] = (stderr + data)[-_KEPT_STDERR_BYTES:]

    return bridge(receive, send, shared.hang_up)


def _open_websocket(cluster: Cluster, pod: str, container: str, command: list[str]) -> "websocket.WebSocket":
    """The exec client of the `kubernetes` library will not do: it connects with no timeout, and keeps all output."""
    import websocket
    from kubernetes.stream.ws_client import websocket_proxycare

    settings = cluster.settings
    query = {"container": container, "command": command, "stdin": 1, "stdout": 1, "stderr": 1}
    server = "ws" + settings.host.removeprefix("http")  # So https becomes wss.
    url = f"{server}{cluster.pods}/{pod}/exec?{urlencode(query, doseq=True)}"
    doing = "start the supervisor"
    with connection_errors(doing, websocket.WebSocketException):
        try:
            return websocket.create_connection(
                url,
                timeout=CALL_SECONDS,
                header=cluster.credentials(),
                subprotocols=["v5.channel.k8s.io", "v4.channel.k8s.io"],
                sslopt=_tls_options(settings),
                redirect_limit=0,  # A redirect would take the credentials to another server.
                **websocket_proxycare({}, settings, url, None),
            )
        except websocket.WebSocketBadStatusException as error:
            raise api_error(doing, error.status_code, error.resp_body or b"") from None


def _tls_options(settings: Any) -> dict[str, Any]:
    options = {
        "cert_reqs": ssl.CERT_REQUIRED if settings.verify_ssl else ssl.CERT_NONE,
        "ca_certs": settings.ssl_ca_cert,
        "certfile": settings.cert_file,
        "keyfile": settings.key_file,
        "server_hostname": settings.tls_server_name,
    }
    return {name: value for name, value in options.items() if value is not None}

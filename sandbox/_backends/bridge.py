"""A plain socket in front of a stream that is not one, such as TLS or a WebSocket."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress


def bridge(receive: Callable[[], bytes], send: Callable[[bytes], object], close: Callable[[], None]) -> socket.socket:
    """`receive` returns no bytes at the end. When either side ends, both are closed; `close` must wake `receive`."""
    near, far = socket.socketpair()

    def carry(source: Callable[[], bytes], sink: Callable[[bytes], object]) -> None:
        with suppress(Exception):  # whatever broke, the reader of `near` sees the stream end and asks why
            while data := source():
                sink(data)
        with suppress(OSError):
            far.shutdown(socket.SHUT_RDWR)

    def outward() -> None:
        inward = threading.Thread(target=carry, args=(receive, far.sendall), name="sandbox-bridge", daemon=True)
        inward.start()
        carry(lambda: far.recv(1 << 16), send)
        with suppress(Exception):
            close()
        inward.join(10)
        far.close()

    threading.Thread(target=outward, name="sandbox-bridge", daemon=True).start()
    return near

"""A plain socket in front of a stream that is not one, such as TLS or a WebSocket."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

_JOIN_SECONDS = 10  # In case `close` fails to wake the other thread.


def bridge(receive: Callable[[], bytes], send: Callable[[bytes], object], close: Callable[[], None]) -> socket.socket:
    """Returns a socket whose data two threads copy to `send` and from `receive`.

    `receive` returns no bytes at the end of the stream. When either side ends, both are closed. `close` must
    wake a thread that is blocked in `receive`.
    """
    callers_end, our_end = socket.socketpair()

    def copy(source: Callable[[], bytes], sink: Callable[[bytes], object]) -> None:
        # Whatever breaks, the caller sees its socket end, and asks the backend why.
        with suppress(Exception):
            while data := source():
                sink(data)
        with suppress(OSError):
            our_end.shutdown(socket.SHUT_RDWR)

    def copy_both_ways() -> None:
        inward = threading.Thread(target=copy, args=(receive, our_end.sendall), name="sandbox-bridge", daemon=True)
        inward.start()
        copy(lambda: our_end.recv(1 << 16), send)
        with suppress(Exception):
            close()
        inward.join(_JOIN_SECONDS)
        our_end.close()

    threading.Thread(target=copy_both_ways, name="sandbox-bridge", daemon=True).start()
    return callers_end

"""What happens to each request on a connection that carries secrets, whichever version of HTTP it speaks."""

from collections.abc import Awaitable, Callable

from .credentials import Credentials
from .echoes import Echoes, asking_for_searchable
from .greeting import require_same_host
from .reach import Headers, Refusal, Target

_ECHOING_METHODS = {b"TRACE", b"TRACK"}
_OVERLAP_BYTES = 256  # longer than a placeholder, which may be split between two pieces of a body


def require_plain_meaning(method: bytes, headers: Headers) -> None:
    overrides = [value for key, value in headers if b"-method" in key.lower()]
    if any(each.upper() in _ECHOING_METHODS for each in (method, *overrides)):
        raise Refusal("TRACE would echo the request's headers. Use another method.", 405)
    if {b"content-length", b"transfer-encoding"} <= {key.lower() for key, _ in headers}:
        raise Refusal("the request has both Content-Length and Transfer-Encoding. Send one.", 400)


class Interception:
    """One connection to a secret's host."""

    def __init__(self, target: Target, credentials: Credentials, notify: Callable[[str], Awaitable[None]]) -> None:
        self._target = target
        self._credentials = credentials
        self._notify = notify
        self.echoes = Echoes(credentials.values)

    def prepare(self, method: bytes, path: bytes, headers: Headers) -> "Outgoing":
        hosts = [value for key, value in headers if key.lower() in (b"host", b":authority")]
        if not hosts or not path.startswith(b"/"):
            raise Refusal("the request must have a path and a Host header.", 400)
        for host in hosts:
            require_same_host("Host header", host, self._target)
        require_plain_meaning(method, headers)
        # After a switch to another protocol, such as HTTP/2, no Host would be checked.
        headers = [(key, value) for key, value in headers if key.lower() != b"upgrade" or value.lower() == b"websocket"]
        return Outgoing(self._credentials, path, asking_for_searchable(headers), self._notify)


class Outgoing:
    """One request with its secrets filled in. It tells of the placeholders that are left in it."""

    def __init__(
        self, credentials: Credentials, path: bytes, headers: Headers, notify: Callable[[str], Awaitable[None]]
    ) -> None:
        self._credentials = credentials
        self._notify = notify
        self.path, self.headers, self._notices = credentials.fill_in(path, headers)
        # A request that has its secret may well mention the placeholder too, as an agent's conversation does.
        self._watches_body = (self.path, self.headers) == (path, headers)
        self._overlap = b""

    async def report_head(self) -> None:
        for notice in self._notices:
            await self._notify(notice)

    async def report_body(self, piece: bytes) -> None:
        if not self._watches_body:
            return
        piece = self._overlap + piece
        self._overlap = piece[-_OVERLAP_BYTES:]
        for notice in self._credentials.notices_of_body(piece):
            self._watches_body = False
            await self._notify(notice)

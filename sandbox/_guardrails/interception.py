"""What happens to each request on a connection that carries secrets, in any version of HTTP."""

from collections.abc import Awaitable, Callable

from .credentials import Credentials
from .host_check import require_same_host
from .renewal import Renewal
from .responses import offering_only_searchable_codings
from .targets import Headers, Refusal, Target

_ECHOING_METHODS = {b"TRACE", b"TRACK"}
# A placeholder may be split between two pieces of a body. This is longer than one.
_OVERLAP_BYTES = 256

Notify = Callable[[str], Awaitable[None]]


def require_safe_request(method: bytes, headers: Headers) -> None:
    """Refuse a request that asks for its own headers back, or whose end is ambiguous."""
    # Many frameworks take the method from a header such as X-HTTP-Method-Override.
    overrides = [value for name, value in headers if b"-method" in name.lower()]
    if any(each.upper() in _ECHOING_METHODS for each in (method, *overrides)):
        raise Refusal("TRACE would echo the request's headers. Use another method.", 405)
    # If the server chose the other length, it would find in the body a request that we never checked.
    names = {name.lower() for name, _ in headers}
    if b"content-length" in names and b"transfer-encoding" in names:
        raise Refusal("the request has both Content-Length and Transfer-Encoding. Send one.", 400)


def _without_other_upgrades(headers: Headers) -> Headers:
    """Keep only an upgrade to WebSocket. After one to HTTP/2, no Host header would be checked."""
    return [(name, value) for name, value in headers if name.lower() != b"upgrade" or value.lower() == b"websocket"]


class Interception:
    """One connection to a secret's host."""

    def __init__(
        self, target: Target, credentials: Credentials, notify: Notify, renewal: Renewal | None = None
    ) -> None:
        self._target = target
        self._credentials = credentials
        self._notify = notify
        self._renewal = renewal
        self.redactor = credentials.new_response_redactor()

    async def renew_secrets(self) -> None:
        """Call it before `prepare`. Raises `Refusal`."""
        if self._renewal is not None:
            for notice in await self._renewal.before_request():
                await self._notify(notice)

    async def note_response(self, request: "OutgoingRequest", status: int) -> None:
        if self._renewal is not None:
            await self._renewal.after_response(status, request.sent)

    def prepare(self, method: bytes, path: bytes, headers: Headers) -> "OutgoingRequest":
        """Check a request and put its secrets in. Raises `Refusal`."""
        # A shared server routes by these, and could hand the secret to a site of the command's
        # choice. A whole URL in place of the path would override them.
        hosts = [value for name, value in headers if name.lower() in (b"host", b":authority")]
        if not hosts or not path.startswith(b"/"):
            raise Refusal("the request must have a path and a Host header.", 400)
        for host in hosts:
            require_same_host("Host header", host, self._target)
        require_safe_request(method, headers)
        headers = offering_only_searchable_codings(_without_other_upgrades(headers))
        return OutgoingRequest(self._credentials, path, headers, self._notify)


class OutgoingRequest:
    """One request with its secrets filled in. It reports the placeholders that are left in it."""

    def __init__(self, credentials: Credentials, path: bytes, headers: Headers, notify: Notify) -> None:
        self._credentials = credentials
        self._notify = notify
        filled = credentials.fill_in(path, headers)
        self.path = filled.path
        self.headers = filled.headers
        self._notices = filled.notices
        # A request that got its secret may well mention the placeholder in its body too, as an
        # agent's conversation does. That needs no notice.
        got_a_secret = filled.path != path or filled.headers != headers
        self._searches_body = not got_a_secret
        self.sent = credentials.current_values() if got_a_secret else {}
        self._overlap = b""

    async def report_head(self) -> None:
        for notice in self._notices:
            await self._notify(notice)

    async def report_body(self, piece: bytes) -> None:
        if not self._searches_body:
            return
        text = self._overlap + piece
        self._overlap = text[-_OVERLAP_BYTES:]
        for notice in self._credentials.notices_for_body(text):
            self._searches_body = False
            await self._notify(notice)

"""HTTP and WebSockets to a server inside a sandbox. What answers is untrusted, and never sees a token."""

import re
from urllib.parse import urlsplit

from anyio.abc import ByteStream
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .e2b.defaults import host_header
from .e2b.interpreter import INTERPRETER_PORT, connect_to_interpreter
from .hosted import Hosted
from .problems import NOT_BEGUN, Refusal
from .relay import Fields, relay
from .targets import TICKET, TOKEN_HEADERS, Target, ticket_in

_OURS = {name.encode() for name in (*TOKEN_HEADERS, "sandbox-relayed", "e2b-sandbox-id", "e2b-sandbox-port")}
_TICKET = TICKET.encode()
_INERT = [(b"content-security-policy", b"sandbox; default-src 'none'"), (b"x-content-type-options", b"nosniff")]


async def serve_port(scope: Scope, receive: Receive, send: Send) -> None:
    target: Target = scope["target"]
    hosted: Hosted = scope["hosted"]
    scope["counted_as"] = "port"
    _refuse_foreign_pages(target, Headers(scope=scope), scope)
    if target.is_own_origin and ticket_in(scope):
        await _with_a_cookie(scope, target.token)(scope, receive, send)
        return

    def filtered(headers: Fields) -> Fields:
        return [each for each in headers if _may_answer(*each, target)] + ([] if target.is_own_origin else _INERT)

    async with hosted.call() as box:
        stream: ByteStream = await (
            connect_to_interpreter(hosted, box) if target.port == INTERPRETER_PORT else box.connect(target.port)
        )
        async with stream:
            headers = _without_tokens(scope["headers"], target, host_header(hosted.record, target.port))
            await relay(stream, headers, target.skipped, filtered, scope, receive, send)


def _refuse_foreign_pages(target: Target, headers: Headers, scope: Scope) -> None:
    origin, site = headers.get("origin"), headers.get("sec-fetch-site")
    if not target.is_own_origin:
        if origin or site:
            problem = "A browser may not reach a port on the API's origin. The operator can pass --port-domain."
            raise Refusal(403, "foreign_origin", problem)
        return
    # Other sandboxes' pages are of the same site, so their requests would carry the cookie.
    is_visit = scope.get("method") == "GET" and headers.get("sec-fetch-mode") == "navigate"
    is_own = origin is None or urlsplit(origin).netloc.lower() == headers.get("host", "").lower()
    if not is_own or (site in ("same-site", "cross-site") and not is_visit):
        raise Refusal(403, "foreign_origin", "Only this port's own pages may send it requests.")


def _with_a_cookie(scope: Scope, token: str) -> Response:
    """Takes the token out of the address before any page of the sandbox could read it there."""
    query = b"&".join(each for each in scope["query_string"].split(b"&") if each.partition(b"=")[0] != _TICKET)
    path = b"/" + scope["raw_path"].lstrip(b"/\\") + (b"?" + query if query else b"")
    response = Response(status_code=303, headers={"location": path.decode("latin-1"), "referrer-policy": "no-referrer"})
    is_secure = Headers(scope=scope).get("x-forwarded-proto") == "https"
    response.set_cookie(TICKET, token, httponly=True, secure=is_secure)
    return response


def _without_tokens(headers: Fields, target: Target, host: str) -> Fields:
    kept = [(b"Host", host.encode())]
    for name, value in headers:
        if name == b"cookie":
            value = b";".join(each for each in value.split(b";") if each.partition(b"=")[0].strip() != _TICKET).strip()
        elif name == b"host":
            name = b"x-forwarded-host"
        elif name == b"origin":  # it was checked, and must go on matching the host
            value = b"http://" + kept[0][1]
        has_token = bool(target.token) and target.token.encode() in value
        if value and name not in _OURS and not has_token:
            kept.append((name, value))
    return kept


def _may_answer(name: bytes, value: bytes, target: Target) -> bool:
    if name == b"set-cookie":  # none for the API, for other sandboxes, or in place of ours
        return target.is_own_origin and _TICKET not in value and not re.search(rb"(?i);\s*domain\s*=", value)
    return name not in (NOT_BEGUN.encode(), b"sandbox-notice")

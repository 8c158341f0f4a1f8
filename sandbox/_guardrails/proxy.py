"""The HTTP proxy, in the host process, that is a sandbox's only way out under an allow-list."""

import re
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from http import HTTPStatus
from ipaddress import ip_address
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote, urlsplit

import anyio
import h11
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from .._base.concurrency import resolved
from .._base.text import printable
from .._policy.model import SandboxPolicy
from .._supervisor.frames import DIRECT, LOOKUP
from .greeting import TLS_HANDSHAKE, require_same_host
from .reach import Address, Reach, Refusal, Target, basic, parse_target
from .relay import PEER_FAULTS, HttpPeer, converse, forward, onward_headers, tunnel

if TYPE_CHECKING:
    from .authority import Authority

MAX_CONNECTIONS = 256  # package managers open about fifty
_REQUEST_SECONDS, _CONNECT_SECONDS, _MAX_ADDRESSES = 60.0, 30.0, 8
_NEXT_ADDRESS_SECONDS = 3.0
_GREETING_SECONDS = 5.0  # a client that is silent for longer waits for its server to speak, and so is not TLS
_URL = re.compile(rb"(?P<scheme>https?)://(?P<authority>[^/?#]*)(?P<path>[^#]*)", re.IGNORECASE)
_ECHOING_METHODS = {b"TRACE", b"TRACK"}

Resolver = Callable[[str], Awaitable[Sequence[str]]]


class Connection(NamedTuple):
    """A decision on a connection. One that is allowed and then fails, or is cut off, is reported again."""

    host: str = ""
    port: int = 0
    allowed: bool = False
    notice: str | None = None
    method: str = ""
    addresses: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()  # names


async def resolve(host: str) -> Sequence[str]:
    return [str(found[4][0]) for found in await anyio.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


class Proxy:
    def __init__(
        self,
        policy: SandboxPolicy,
        secrets: Mapping[str, str],
        on_connection: Callable[[Connection], Awaitable[None] | None],
        *,
        resolver: Resolver | None = None,
        tls_context: ssl.SSLContext | None = None,
        authority: "Authority | None" = None,
    ) -> None:
        self._reach = Reach(policy)
        self._secrets = secrets
        self._on_connection = on_connection
        self._resolver = resolver
        self._tls_context, self._authority = tls_context, authority
        self._upstream = urlsplit(policy.upstream_proxy) if policy.upstream_proxy else None
        self._open_connections = 0

    async def serve(self, client: ByteStream) -> None:
        """Handle one connection from the sandbox to its end, and close it."""
        self._open_connections += 1
        try:
            with suppress(*PEER_FAULTS):
                await _Visit(self, client).run()
        finally:
            self._open_connections -= 1
            with anyio.move_on_after(5, shield=True), suppress(*PEER_FAULTS):
                await client.aclose()


class _Visit:
    """One client connection, which carries one tunnel or one request."""

    def __init__(self, proxy: Proxy, client: ByteStream) -> None:
        self._proxy = proxy
        self._reach = proxy._reach
        self._client = HttpPeer(client, h11.SERVER)
        self._connection = Connection()
        self._name = "a destination"
        self._cleanup = AsyncExitStack()
        self._expects_http = True

    async def run(self) -> None:
        async with self._cleanup:
            try:
                if request := await self._request():
                    ways = {b"CONNECT": self._tunnel, DIRECT: self._tunnel, LOOKUP: self._looked_up}
                    await ways.get(request.method, self._forward)(request)
            except Refusal as refusal:
                await self._refuse(refusal)

    async def _request(self) -> h11.Request | None:
        try:
            with anyio.fail_after(_REQUEST_SECONDS):
                request = await self._client.next_event()
        except h11.RemoteProtocolError:
            raise Refusal(
                "the request is not HTTP that a proxy understands. Use it as an http:// proxy.", 400
            ) from None
        if not isinstance(request, h11.Request):
            return None
        self._connection = Connection(method=request.method[:20].decode())
        self._expects_http = request.method not in (DIRECT, LOOKUP)
        if self._proxy._open_connections > MAX_CONNECTIONS:
            raise Refusal(f"{MAX_CONNECTIONS} connections are open already. Use fewer at once.", 503)
        return request

    async def _tunnel(self, request: h11.Request) -> None:
        target = self._aim(parse_target(request.target.decode(), 443))
        if not isinstance(await self._client.next_event(), h11.EndOfMessage):
            raise Refusal("a CONNECT has no body.", 400)
        notice, names = None, self._reach.ends_tls_for(target)
        if others := [name for name in self._reach.secrets_for(target) if name not in names]:
            notice = (
                f"The https:// connection to {target.authority(443)} carries no secret. To have {', '.join(others)} "
                f"added, request http://{target.authority(443)}/ instead; the proxy goes on over TLS."
            )
        self._connection = self._connection._replace(secrets=tuple(names))
        server = await self._connect(target, notice=notice)
        if self._expects_http:
            await self._client.send_events(h11.Response(status_code=200, reason=b"Connection established", headers=[]))
        self._client.switch_to_tunnel()
        first = b""
        if names:
            with anyio.move_on_after(_GREETING_SECONDS):
                first = await self._client.peek()
        if first.startswith(TLS_HANDSHAKE):
            await self._end_tls(server, target, names)
        else:
            await tunnel(self._client, server, target)

    async def _end_tls(self, server: ByteStream, target: Target, names: list[str]) -> None:
        assert self._proxy._authority is not None
        context = await anyio.to_thread.run_sync(self._proxy._authority.context_for, target.host)
        try:
            with anyio.fail_after(_CONNECT_SECONDS):
                client = await TLSStream.wrap(
                    self._client, server_side=True, ssl_context=context, standard_compatible=False
                )
        except ssl.SSLError:
            remedy = "Have it trust $SSL_CERT_FILE, or take `https` off the secret."
            raise Refusal(f"the program refused the sandbox's own certificate. {remedy}", 502) from None
        self._client, self._expects_http = HttpPeer(client, h11.SERVER), True
        with self._explained(), anyio.fail_after(_CONNECT_SECONDS):
            server = await self._secured(server, target)

        def checked(request: h11.Request) -> h11.Request:
            headers = dict(request.headers)
            if b"host" not in headers or not request.target.startswith(b"/"):
                raise Refusal("the request must have a path and a Host header.", 400)
            require_same_host("Host header", headers[b"host"], target)
            _require_plain_meaning(request)
            # After a switch to another protocol, such as HTTP/2, no Host would be checked.
            kept = [
                (key, value)
                for key, value in request.headers.raw_items()
                if key.lower() != b"upgrade" or value.lower() == b"websocket"
            ]
            filled = self._reach.filled_in(kept, names, self._proxy._secrets)
            return h11.Request(method=request.method, target=request.target, headers=filled)

        await converse(self._client, HttpPeer(server, h11.CLIENT), checked)

    async def _looked_up(self, request: h11.Request) -> None:
        """The supervisor has told a program that this name does not exist."""
        target = parse_target(request.target.decode(), 443)
        self._name = str(target.host)
        self._connection = self._connection._replace(host=self._name)
        self._reach.require(target)

    async def _forward(self, request: h11.Request) -> None:
        if not (url := _URL.fullmatch(request.target)):
            raise Refusal("the request does not name a whole http:// URL, as a proxy needs.", 400)
        https = url["scheme"].lower() == b"https"
        asked = self._aim(parse_target(url["authority"].decode(), 443 if https else 80))
        secure = Target(asked.host, 443 if asked.port == 80 else asked.port)
        names = self._reach.secrets_for(secure)
        target = self._aim(secure if names else asked)
        headers = dict(request.headers)
        if b"host" in headers:
            require_same_host("Host header", headers[b"host"], asked)
        _require_plain_meaning(request)

        tls = https or bool(names)
        authority = target.authority(443 if tls else 80).encode()
        path = url["path"] if url["path"].startswith(b"/") else b"/" + url["path"]
        added = {b"host": authority} | self._reach.credentials(names, self._proxy._secrets)
        if self._proxy._upstream and not tls:
            path, added = b"http://" + authority + path, added | self._upstream_credentials()
        onward = [(name.title(), value) for name, value in added.items()] + onward_headers(request, added)

        self._connection = self._connection._replace(secrets=tuple(names))
        server = await self._connect(target, tls=tls, tunnelled=tls)
        try:
            await forward(
                self._client,
                HttpPeer(server, h11.CLIENT),
                h11.Request(method=request.method, target=path, headers=onward),
            )
        except PEER_FAULTS:
            if self._client.http.our_state is not h11.SEND_RESPONSE:
                raise
            # The fault's own text is left out: it may quote what the server sent.
            raise Refusal("the exchange broke off before a valid HTTP response.", 502) from None

    def _aim(self, target: Target) -> Target:
        self._name = target.authority()
        self._connection = self._connection._replace(host=str(target.host), port=target.port)
        return target

    async def _connect(
        self, target: Target, *, notice: str | None = None, tls: bool = False, tunnelled: bool = True
    ) -> ByteStream:
        self._reach.require(target)
        with self._explained(), anyio.fail_after(_CONNECT_SECONDS):
            addresses = self._reach.usable(target, await self._addresses(target))[:_MAX_ADDRESSES]
            self._connection = self._connection._replace(addresses=tuple(map(str, addresses)))
            await self._report(allowed=True, notice=notice)
            if upstream := self._proxy._upstream:
                server = await self._dial([upstream.hostname or ""], upstream.port or 80)
                server = await self._through_upstream(server, target) if tunnelled else server
            else:
                server = await self._dial(self._connection.addresses, target.port)
            return await self._secured(server, target) if tls else server

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ssl.SSLCertVerificationError as error:
            remedy = "The operator can name a private authority's certificate in SSL_CERT_FILE."
            raise Refusal(f"its certificate is not trusted ({error.verify_message}). {remedy}", 502) from None
        except (ValueError, *PEER_FAULTS) as error:
            cause = "no answer in time" if isinstance(error, TimeoutError) else str(error.__cause__ or error)
            via = " through the upstream proxy" if self._proxy._upstream else ""
            raise Refusal(f"it could not be reached{via} ({cause[:200] or 'the connection closed'}).", 502) from None

    async def _addresses(self, target: Target) -> list[Address]:
        if not isinstance(target.host, str):
            return [target.host]
        if target.host == "localhost":
            return [ip_address("127.0.0.1"), ip_address("::1")]
        try:
            return list(dict.fromkeys(map(ip_address, await (self._proxy._resolver or resolve)(target.host))))
        except OSError:
            if self._proxy._upstream:
                return []  # behind a corporate proxy, only that proxy can resolve outside names
            raise

    async def _dial(self, hosts: Sequence[str], port: int) -> ByteStream:
        for host in hosts:
            try:
                with anyio.fail_after(None if host == hosts[-1] else _NEXT_ADDRESS_SECONDS):
                    server = await anyio.connect_tcp(host, port)
            except OSError:
                if host == hosts[-1]:
                    raise
            else:
                self._cleanup.push_async_callback(anyio.aclose_forcefully, server)
                return server
        raise OSError("the name has no address")

    async def _through_upstream(self, stream: ByteStream, target: Target) -> ByteStream:
        upstream, authority = HttpPeer(stream, h11.CLIENT), target.authority().encode()
        headers = [(b"host", authority), *self._upstream_credentials().items()]
        await upstream.send_events(
            h11.Request(method=b"CONNECT", target=authority, headers=headers), h11.EndOfMessage()
        )
        status = getattr(await upstream.next_event(), "status_code", 0)
        if not 200 <= status < 300:
            raise OSError(f"it answered {status}")
        upstream.switch_to_tunnel()
        return upstream

    def _upstream_credentials(self) -> dict[bytes, bytes]:
        upstream = self._proxy._upstream
        if upstream is None or upstream.username is None:
            return {}
        return {b"proxy-authorization": basic(unquote(f"{upstream.username}:{upstream.password or ''}"))}

    async def _secured(self, server: ByteStream, target: Target) -> ByteStream:
        if self._proxy._tls_context is None:
            self._proxy._tls_context = await anyio.to_thread.run_sync(ssl.create_default_context)
        return await TLSStream.wrap(
            server, hostname=str(target.host), ssl_context=self._proxy._tls_context, standard_compatible=False
        )

    async def _report(self, *, allowed: bool, notice: str | None) -> None:
        try:
            await resolved(self._proxy._on_connection(self._connection._replace(allowed=allowed, notice=notice)))
        except Exception as error:
            raise Refusal("it could not be recorded in the audit log. Tell the operator.", 503) from error

    async def _refuse(self, refusal: Refusal) -> None:
        failed = refusal.status == 502
        notice = printable(f"Network access to {self._name} {'failed' if failed else 'was denied'}: {refusal}")
        with suppress(Refusal):
            await self._report(allowed=failed, notice=notice)
        if self._expects_http and self._client.http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            body = f"{notice}\n".encode()
            headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(body))), ("Connection", "close")]
            reason = HTTPStatus(refusal.status).phrase
            with anyio.move_on_after(_REQUEST_SECONDS):
                await self._client.send_events(h11.Response(status_code=refusal.status, reason=reason, headers=headers))
                if self._connection.method != "HEAD":
                    await self._client.send_events(h11.Data(body), h11.EndOfMessage())


def _require_plain_meaning(request: h11.Request) -> None:
    if _ECHOING_METHODS & {request.method.upper(), *(v.upper() for n, v in request.headers if b"-method" in n)}:
        raise Refusal("TRACE would echo the request's headers. Use another method.", 405)
    if {b"content-length", b"transfer-encoding"} <= dict(request.headers).keys():
        raise Refusal("the request has both Content-Length and Transfer-Encoding. Send one.", 400)

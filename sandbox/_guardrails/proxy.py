"""The HTTP proxy, in the host process, that is a sandbox's only way out under an allow-list."""

import re
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from http import HTTPStatus
from ipaddress import ip_address
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

import anyio
import h11
from anyio.abc import ByteStream
from anyio.streams.tls import TLSAttribute, TLSStream

from .._base.concurrency import resolved
from .._base.text import printable
from .._policy.model import SandboxPolicy
from .._supervisor.frames import DIRECT, LOOKUP
from .credentials import Credentials, basic
from .echoes import Echoes, asking_for_searchable
from .greeting import TLS_HANDSHAKE, offered_protocols, require_same_host
from .interception import Interception, require_plain_meaning
from .reach import LOOPBACK, Address, Reach, Refusal, Target, parse_target
from .relay import PEER_FAULTS, HttpPeer, converse, forward, onward_headers, tunnel
from .trust import HTTP1, HTTP2, client_context, why_not_trusted

if TYPE_CHECKING:
    from .authority import Authority

MAX_CONNECTIONS = 256  # package managers open about fifty
_REQUEST_SECONDS, _CONNECT_SECONDS, _MAX_ADDRESSES = 60.0, 30.0, 8
_NEXT_ADDRESS_SECONDS = 3.0
_GREETING_SECONDS = 5.0  # a client that is silent for longer waits for its server to speak, and so is not TLS
_URL = re.compile(rb"(?P<scheme>https?)://(?P<authority>[^/?#]*)(?P<path>[^#]*)", re.IGNORECASE)
_HTTP1_REQUEST = re.compile(rb"[A-Z]+ /")
_MAX_STREAMS = 512  # of HTTP/2, on all connections together
_MAX_NOTICES = 20  # of placeholders, on one connection

Resolver = Callable[[str], Awaitable[Sequence[str]]]
Dialler = Callable[[list[str], int], Awaitable[ByteStream | None]]  # connects to one of these addresses, inside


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
        dial_inside: Dialler | None = None,
        further_authorities: Callable[[], list[bytes]] = list,
    ) -> None:
        self._reach = Reach(policy)
        self._declared = policy.secrets
        self._secrets = secrets
        self._on_connection = on_connection
        self._resolver = resolver
        self._tls_contexts = {False: tls_context} if tls_context else {}  # by whether they offer HTTP/2
        self._authority = authority
        self._dial_inside = dial_inside
        self._further_authorities = further_authorities  # It blocks, and is called only once TLS is needed.
        self._stream_slots = anyio.Semaphore(_MAX_STREAMS)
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
        self._notices: set[str] = set()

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
        names = self._reach.ends_tls_for(target)
        others = [name for name in self._reach.secrets_for(target) if name not in names]

        if own_server := await self._own_server(target):
            await self._open_tunnel()
            await tunnel(self._client, own_server, target)
            return

        # Programs send nothing for loopback to the proxy, so an http:// request for it comes as a plain connection.
        is_gateway = bool(names) and self._reach.is_plain_gateway(target)
        is_open = request.method == DIRECT and target.is_loopback and bool(names or others) and not is_gateway
        if is_open:
            await self._open_tunnel()
            if _HTTP1_REQUEST.match(await self._first_bytes()):
                await self._forward_from_tunnel(target)
                return

        notice = None
        if others:
            notice = (
                f"The https:// connection to {target.authority(443)} carries no secret. To have {', '.join(others)} "
                f"added, request http://{target.authority(443)}/ instead; the proxy goes on over TLS."
            )
        self._connection = self._connection._replace(secrets=tuple(names))
        server = await self._connect(target, notice=notice)
        if not is_open:
            await self._open_tunnel()
        first = await self._first_bytes() if names else b""
        if first.startswith(TLS_HANDSHAKE):
            await self._end_tls(server, target, names)
        elif is_gateway:
            await self._intercept(self._client, server, target, names, HTTP2 if first.startswith(b"PRI ") else HTTP1)
        else:
            await tunnel(self._client, server, target)

    async def _open_tunnel(self) -> None:
        if self._expects_http:
            await self._client.send_events(h11.Response(status_code=200, reason=b"Connection established", headers=[]))
        self._client.switch_to_tunnel()

    async def _first_bytes(self) -> bytes:
        with anyio.move_on_after(_GREETING_SECONDS):
            return await self._client.peek()
        return b""

    async def _end_tls(self, server: ByteStream, target: Target, names: list[str]) -> None:
        """The server is greeted first, so that the client is promised only a version of HTTP that it speaks."""
        with anyio.fail_after(_CONNECT_SECONDS):
            offered, greeting = await offered_protocols(self._client)
        self._client.put_back(greeting)
        try:
            with self._explained(), anyio.fail_after(_CONNECT_SECONDS):
                secured = await self._secured(server, target, offers_http2=HTTP2.encode() in offered)
        except Refusal:
            with suppress(Refusal, *PEER_FAULTS):  # the program hears the reason too, if it will listen
                self._expect_http(await self._accept_tls(target, HTTP1))
                with anyio.fail_after(_GREETING_SECONDS):
                    await self._client.next_event()
            raise
        protocol = secured.extra(TLSAttribute.alpn_protocol) or HTTP1
        await self._intercept(await self._accept_tls(target, protocol), secured, target, names, protocol)

    async def _accept_tls(self, target: Target, protocol: str) -> TLSStream:
        assert self._proxy._authority is not None
        context = await anyio.to_thread.run_sync(self._proxy._authority.context_for, target.host, protocol)
        try:
            with anyio.fail_after(_CONNECT_SECONDS):
                return await TLSStream.wrap(
                    self._client, server_side=True, ssl_context=context, standard_compatible=False
                )
        except ssl.SSLError:
            remedy = "Have it trust $SSL_CERT_FILE, or take `https` off the secret."
            raise Refusal(f"the program refused the sandbox's own certificate. {remedy}", 502) from None

    def _expect_http(self, stream: ByteStream) -> None:
        """From here on the client speaks HTTP/1 inside its tunnel, and can be told of a refusal there."""
        self._client = HttpPeer(stream, h11.SERVER)
        self._expects_http = True

    async def _intercept(
        self, client: ByteStream, server: ByteStream, target: Target, names: list[str], protocol: str
    ) -> None:
        interception = Interception(target, self._credentials(names), self._notify)
        if protocol == HTTP2:
            from .http2 import Http2Relay

            await Http2Relay(client, server, interception, self._explain, self._proxy._stream_slots).run()
        else:
            self._expect_http(client)
            await converse(self._client, HttpPeer(server, h11.CLIENT), interception)

    def _credentials(self, names: list[str]) -> Credentials:
        return Credentials({name: self._proxy._declared[name] for name in names}, self._proxy._secrets)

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
        path = url["path"] if url["path"].startswith(b"/") else b"/" + url["path"]
        await self._forward_to(asked, path, request, https=https)

    async def _forward_from_tunnel(self, target: Target) -> None:
        self._expect_http(self._client)
        if request := await self._request():
            if not request.target.startswith(b"/"):
                raise Refusal("the request must have a path and a Host header.", 400)
            await self._forward_to(self._aim(target), request.target, request, https=False)

    async def _forward_to(self, asked: Target, path: bytes, request: h11.Request, *, https: bool) -> None:
        if host := dict(request.headers).get(b"host"):
            require_same_host("Host header", host, asked)
        require_plain_meaning(request.method, request.headers.raw_items())

        own_server = None if https else await self._own_server(asked)
        is_gateway = self._reach.is_plain_gateway(asked)
        secure = Target(asked.host, 443) if asked.port == 80 and not is_gateway else asked
        names = [] if own_server else self._reach.secrets_for(secure)
        target = self._aim(secure if names else asked)
        tls = https or (bool(names) and not is_gateway)

        credentials = self._credentials(names)
        authority = target.authority(443 if tls else 80).encode()
        added = {b"host": authority} | credentials.headers()
        path, headers, notices = credentials.fill_in(path, onward_headers(request, added))
        if names:
            headers = asking_for_searchable([(key, value) for key, value in headers if key.lower() not in added])
        if self._upstream_for(target) and not (tls or own_server):
            path, added = b"http://" + authority + path, added | self._upstream_credentials()
        onward = [(name.title(), value) for name, value in added.items()] + headers

        self._connection = self._connection._replace(secrets=tuple(names))
        server = own_server or await self._connect(target, notice=" ".join(notices) or None, tls=tls, tunnelled=tls)
        try:
            await forward(
                self._client,
                HttpPeer(server, h11.CLIENT),
                h11.Request(method=request.method, target=path, headers=onward),
                Echoes(credentials.values),
            )
        except PEER_FAULTS:
            if self._client.http.our_state is not h11.SEND_RESPONSE:
                raise
            # The fault's own text is left out: it may quote what the server sent.
            raise Refusal("the exchange broke off before a valid HTTP response.", 502) from None

    async def _own_server(self, target: Target) -> ByteStream | None:
        """A program that ignores `no_proxy` asks the proxy even for the servers of its own sandbox."""
        if not (self._proxy._dial_inside and target.is_loopback) or self._reach.allows(target):
            return None
        addresses = LOOPBACK if isinstance(target.host, str) else [target.host]
        server = await self._proxy._dial_inside([str(each) for each in addresses], target.port)
        if server is not None:
            self._cleanup.push_async_callback(anyio.aclose_forcefully, server)
        return server

    def _upstream_for(self, target: Target) -> SplitResult | None:
        """To another machine's proxy, loopback would mean that machine."""
        return None if target.is_loopback else self._proxy._upstream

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
            if upstream := self._upstream_for(target):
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
            raise Refusal(why_not_trusted(error), 502) from None
        except (ValueError, *PEER_FAULTS) as error:
            cause = "no answer in time" if isinstance(error, TimeoutError) else str(error.__cause__ or error)
            via = " through the upstream proxy" if self._proxy._upstream else ""
            raise Refusal(f"it could not be reached{via} ({cause[:200] or 'the connection closed'}).", 502) from None

    async def _addresses(self, target: Target) -> list[Address]:
        if not isinstance(target.host, str):
            return [target.host]
        if target.host == "localhost":
            return list(LOOPBACK)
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

    async def _secured(self, server: ByteStream, target: Target, *, offers_http2: bool = False) -> TLSStream:
        contexts = self._proxy._tls_contexts
        if offers_http2 not in contexts:
            authorities = self._proxy._further_authorities
            contexts[offers_http2] = await anyio.to_thread.run_sync(client_context, offers_http2, authorities)
        return await TLSStream.wrap(
            server, hostname=str(target.host), ssl_context=contexts[offers_http2], standard_compatible=False
        )

    async def _report(self, *, allowed: bool, notice: str | None) -> None:
        try:
            await resolved(self._proxy._on_connection(self._connection._replace(allowed=allowed, notice=notice)))
        except Exception as error:
            raise Refusal("it could not be recorded in the audit log. Tell the operator.", 503) from error

    async def _notify(self, notice: str) -> None:
        if notice not in self._notices and len(self._notices) < _MAX_NOTICES:
            self._notices.add(notice)
            await self._report(allowed=True, notice=printable(f"{self._name}: {notice}"))

    async def _explain(self, refusal: Refusal) -> str:
        failed = refusal.status == 502
        notice = printable(f"Network access to {self._name} {'failed' if failed else 'was denied'}: {refusal}")
        with suppress(Refusal):
            await self._report(allowed=failed, notice=notice)
        return notice

    async def _refuse(self, refusal: Refusal) -> None:
        notice = await self._explain(refusal)
        if self._expects_http and self._client.http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            body = f"{notice}\n".encode()
            headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(body))), ("Connection", "close")]
            reason = HTTPStatus(refusal.status).phrase
            with anyio.move_on_after(_REQUEST_SECONDS):
                await self._client.send_events(h11.Response(status_code=refusal.status, reason=reason, headers=headers))
                if self._connection.method != "HEAD":
                    await self._client.send_events(h11.Data(body), h11.EndOfMessage())

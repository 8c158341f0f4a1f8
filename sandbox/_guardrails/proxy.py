"""The HTTP proxy, in the host process, that is a sandbox's only way out under an allow-list.

A client's connection starts with one request, whose method decides what happens:

- CONNECT asks for a tunnel. DIRECT is the supervisor's CONNECT on behalf of a program that knows
  of no proxy, and so gets no HTTP reply. Bytes are copied as they are, unless the target has an
  `https` secret. Then the proxy ends TLS and reads each request.
- LOOKUP is the supervisor's report of a name that it refused to resolve.
- Any other method is a request for a whole URL, which is forwarded with its secrets.

The supervisor's methods get no more trust than the others, since a command can send them too.
"""

import re
import socket
import ssl
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, NamedTuple

import anyio
import h11
from anyio.abc import ByteStream
from anyio.streams.tls import TLSAttribute, TLSStream

from .._policy.model import SandboxPolicy
from .._policy.network import Secret
from .._supervisor.frames import DIRECT, LOOKUP
from .credentials import Credentials
from .dialer import CONNECT_SECONDS, Dialer, Permit, Resolver
from .host_check import TLS_HANDSHAKE, offered_protocols, require_same_host
from .interception import Interception, require_safe_request
from .network_rules import NetworkRules
from .relay import PEER_FAULTS, HttpPeer, forward, onward_headers, relay_http1, tunnel
from .renewal import Renewal, Renewer, Source
from .reporting import OnDecision, Reporter
from .responses import offering_only_searchable_codings
from .targets import HTTP_PORT, HTTPS_PORT, LOOPBACK, Refusal, Target, parse_target
from .trust import HTTP1, HTTP2

if TYPE_CHECKING:
    from .authority import Authority

MAX_CONNECTIONS = 256  # Package managers open about fifty.
_MAX_HTTP2_STREAMS = 512  # This is for all connections together. Each stream may hold 2 MiB.
_REQUEST_SECONDS = 60.0
# A client that is silent for longer is waiting for its server to speak, and so is not TLS.
_FIRST_BYTES_SECONDS = 5.0
_CLOSE_SECONDS = 5.0
_URL = re.compile(rb"(?P<scheme>https?)://(?P<authority>[^/?#]*)(?P<path>[^#]*)", re.IGNORECASE)
_HTTP1_REQUEST = re.compile(rb"[A-Z]+ /")
_HTTP2_PREFACE = b"PRI "

# Connects to one of these addresses inside the sandbox. Returns None if nothing listens there.
DialInside = Callable[[list[str], int], Awaitable[ByteStream | None]]


async def resolve(host: str) -> Sequence[str]:
    answers = await anyio.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(socket_address[0]) for *_, socket_address in answers]


@dataclass
class _Shared:
    """What all the connections of one proxy have in common."""

    reach: NetworkRules
    dialer: Dialer
    secrets: Mapping[str, Secret]
    secret_values: Mapping[str, str]
    renewer: Renewer
    authority: "Authority | None"
    dial_inside: DialInside | None
    http2_slots: anyio.Semaphore
    permits: set[Permit] = field(default_factory=set)  # There is one for each open connection.


class Proxy:
    """Listens on nothing. Its owner hands it each connection that arrives from the sandbox."""

    def __init__(
        self,
        policy: SandboxPolicy,
        secrets: Mapping[str, str],
        on_connection: OnDecision,
        *,
        sources: Mapping[str, Source] | None = None,
        resolver: Resolver | None = None,
        tls_context: ssl.SSLContext | None = None,
        authority: "Authority | None" = None,
        dial_inside: DialInside | None = None,
        further_authorities: Callable[[], list[bytes]] = list,
        is_joinable: bool = True,
    ) -> None:
        """If `on_connection` raises, the connection is refused. `further_authorities` may block.

        `sources` keep `secrets` up to date, which must then be `ChangingSecrets`.
        """
        reach = NetworkRules(policy, is_joinable=is_joinable)
        dialer = Dialer(reach, resolver or resolve, policy.upstream_proxy, tls_context, further_authorities)
        self._on_connection = on_connection
        self._shared = _Shared(
            reach=reach,
            dialer=dialer,
            secrets=policy.secrets,
            secret_values=secrets,
            renewer=Renewer(secrets, sources or {}),
            authority=authority,
            dial_inside=dial_inside,
            http2_slots=anyio.Semaphore(_MAX_HTTP2_STREAMS),
        )

    def set_entries(self, entries: tuple[str, ...]) -> None:
        """Follow another allow-list. A connection that it does not allow sends nothing more, and is closed."""
        self._shared.reach.set_entries(entries)
        for permit in self._shared.permits:
            permit.revoke_unless_allowed(self._shared.reach)

    def direct_destinations(self) -> list[tuple[str, tuple[int, ...]]]:
        return self._shared.reach.by_name()

    async def serve(self, client: ByteStream) -> None:
        """Handle one connection from the sandbox to its end, and close it."""
        permit = Permit()
        self._shared.permits.add(permit)
        try:
            with suppress(*PEER_FAULTS):
                await _Handler(self._shared, client, Reporter(self._on_connection), permit).run()
        finally:
            self._shared.permits.remove(permit)
            with anyio.move_on_after(_CLOSE_SECONDS, shield=True), suppress(*PEER_FAULTS):
                await client.aclose()


class _Route(NamedTuple):
    """Where a forwarded request goes, and with which secrets."""

    target: Target
    secrets: list[str]
    tls: bool


def _route_for(reach: NetworkRules, asked: Target, *, https: bool) -> _Route:
    """A request that gets a secret goes on over TLS, whichever scheme the client asked for."""
    if reach.is_plain_gateway(asked):
        return _Route(asked, reach.secrets_for(asked), tls=https)
    over_tls = asked
    if asked.port == HTTP_PORT:
        over_tls = Target(asked.host, HTTPS_PORT)
    secrets = reach.secrets_for(over_tls)
    if secrets:
        return _Route(over_tls, secrets, tls=True)
    return _Route(asked, [], tls=https)


def _notice_of_unsent_secrets(target: Target, names: list[str]) -> str | None:
    if not names:
        return None
    authority = target.authority(HTTPS_PORT)
    return (
        f"The https:// connection to {authority} carries no secret. To have {', '.join(names)} "
        f"added, request http://{authority}/ instead; the proxy goes on over TLS."
    )


class _Handler:
    """One client connection, which carries one tunnel or one request."""

    def __init__(self, shared: _Shared, client: ByteStream, reporter: Reporter, permit: Permit) -> None:
        self._shared = shared
        self._reach = shared.reach
        self._dialer = shared.dialer
        self._reporter = reporter
        self._client = HttpPeer(client, h11.SERVER)
        self._client_speaks_http = True  # If it does not, a reply would corrupt its own protocol.
        self._permit = permit

    async def run(self) -> None:
        async with self._permit.cleanup:
            with self._permit.scope:
                try:
                    await self._dispatch()
                except Refusal as refusal:
                    await self._refuse(refusal)
        if self._permit.scope.cancel_called:
            await self._reporter.report_refusal(Refusal("it was taken off the allow-list, so its connection ended."))

    async def _dispatch(self) -> None:
        request = await self._read_request()
        if request is None:
            return
        if request.method in (b"CONNECT", DIRECT):
            await self._serve_tunnel(request)
        elif request.method == LOOKUP:
            self._serve_lookup(request)
        else:
            await self._serve_url(request)

    async def _read_request(self) -> h11.Request | None:
        """Returns None if the client closed without asking for anything."""
        try:
            with anyio.fail_after(_REQUEST_SECONDS):
                request = await self._client.next_event()
        except h11.RemoteProtocolError:
            reason = "the request is not HTTP that a proxy understands. Use it as an http:// proxy."
            raise Refusal(reason, 400) from None
        if not isinstance(request, h11.Request):
            return None
        self._reporter.begin_request(request.method)
        self._client_speaks_http = request.method not in (DIRECT, LOOKUP)
        # The limit is checked only now, so that the client can be told of it.
        if len(self._shared.permits) > MAX_CONNECTIONS:
            raise Refusal(f"{MAX_CONNECTIONS} connections are open already. Use fewer at once.", 503)
        return request

    async def _refuse(self, refusal: Refusal) -> None:
        notice = await self._reporter.report_refusal(refusal)
        can_respond = self._client.http.our_state in (h11.IDLE, h11.SEND_RESPONSE)
        if not (self._client_speaks_http and can_respond):
            return
        body = f"{notice}\n".encode()
        response = h11.Response(
            status_code=refusal.status,
            reason=HTTPStatus(refusal.status).phrase,
            headers=[
                ("Content-Type", "text/plain"),
                ("Content-Length", str(len(body))),
                ("Connection", "close"),
            ],
        )
        with anyio.move_on_after(_REQUEST_SECONDS):
            await self._client.send_events(response)
            if self._reporter.method != "HEAD":
                await self._client.send_events(h11.Data(body), h11.EndOfMessage())

    def _serve_lookup(self, request: h11.Request) -> None:
        """The supervisor has told a program that this name does not exist. Report the denial."""
        target = parse_target(request.target.decode(), HTTPS_PORT)
        self._reporter.set_host(str(target.host))
        self._reach.require(target)

    # Tunnels

    async def _serve_tunnel(self, request: h11.Request) -> None:
        target = parse_target(request.target.decode(), HTTPS_PORT)
        self._reporter.set_target(target)
        if not isinstance(await self._client.next_event(), h11.EndOfMessage):
            raise Refusal("a CONNECT has no body.", 400)

        server_inside = await self._connect_inside(target)
        if server_inside is not None:
            await self._accept_tunnel()
            await tunnel(self._client, server_inside, target)
        elif request.method == DIRECT and self._is_loopback_with_secret(target):
            await self._serve_loopback_with_secret(target)
        else:
            server = await self._connect_tunnel(target)
            await self._accept_tunnel()
            await self._carry_tunnel(server, target)

    def _is_loopback_with_secret(self, target: Target) -> bool:
        """A gateway does not count, since `_carry_tunnel` reads its requests anyway."""
        if not target.is_loopback or self._is_intercepted_gateway(target):
            return False
        return bool(self._reach.secrets_for(target))

    def _is_intercepted_gateway(self, target: Target) -> bool:
        return self._reach.is_plain_gateway(target) and bool(self._reach.https_secrets_for(target))

    async def _serve_loopback_with_secret(self, target: Target) -> None:
        """`no_proxy` covers loopback, so even an http:// request for it arrives as a tunnel."""
        await self._accept_tunnel()
        if not _HTTP1_REQUEST.match(await self._peek_first_bytes()):
            server = await self._connect_tunnel(target)
            await self._carry_tunnel(server, target)
            return

        self._speak_http_on(self._client)
        request = await self._read_request()
        if request is None:
            return
        if not request.target.startswith(b"/"):
            raise Refusal("the request must have a path and a Host header.", 400)
        self._reporter.set_target(target)
        await self._forward(target, request.target, request, https=False)

    async def _connect_tunnel(self, target: Target) -> ByteStream:
        self._reporter.set_secrets(self._reach.https_secrets_for(target))
        notice = _notice_of_unsent_secrets(target, self._reach.http_secrets_for(target))
        return await self._dialer.connect(target, self._reporter, self._permit, notice=notice)

    async def _accept_tunnel(self) -> None:
        if self._client_speaks_http:
            response = h11.Response(status_code=200, reason=b"Connection established", headers=[])
            await self._client.send_events(response)
        self._client.switch_to_tunnel()

    async def _carry_tunnel(self, server: ByteStream, target: Target) -> None:
        if not self._reach.https_secrets_for(target):
            await tunnel(self._client, server, target)
            return

        first_bytes = await self._peek_first_bytes()
        if first_bytes.startswith(TLS_HANDSHAKE):
            await self._intercept_tls(server, target)
        elif self._reach.is_plain_gateway(target):
            protocol = HTTP2 if first_bytes.startswith(_HTTP2_PREFACE) else HTTP1
            await self._intercept(self._client, server, target, protocol)
        else:
            # Without TLS the secret would cross the network in the clear, so it is not filled in.
            await tunnel(self._client, server, target)

    async def _peek_first_bytes(self) -> bytes:
        with anyio.move_on_after(_FIRST_BYTES_SECONDS):
            return await self._client.peek()
        return b""

    def _speak_http_on(self, stream: ByteStream) -> None:
        """From here on the client speaks HTTP/1 inside its tunnel, and can be refused there."""
        self._client = HttpPeer(stream, h11.SERVER)
        self._client_speaks_http = True

    # Tunnels whose requests get secrets

    async def _intercept_tls(self, server: ByteStream, target: Target) -> None:
        """The server's handshake comes first, so the client is offered the HTTP that it speaks."""
        with anyio.fail_after(CONNECT_SECONDS):
            offered, client_hello = await offered_protocols(self._client)
        self._client.put_back(client_hello)
        offers_http2 = HTTP2.encode() in offered
        try:
            tls_server = await self._dialer.start_tls(server, target, offers_http2=offers_http2)
        except Refusal:
            await self._prepare_to_refuse_in_tls(target)
            raise
        protocol = tls_server.extra(TLSAttribute.alpn_protocol) or HTTP1
        tls_client = await self._accept_tls(target, protocol)
        await self._intercept(tls_client, tls_server, target, protocol)

    async def _prepare_to_refuse_in_tls(self, target: Target) -> None:
        """Take the client's first request, so that it gets the reason and not a broken handshake."""
        with suppress(Refusal, *PEER_FAULTS):
            self._speak_http_on(await self._accept_tls(target, HTTP1))
            with anyio.fail_after(_FIRST_BYTES_SECONDS):
                await self._client.next_event()

    async def _accept_tls(self, target: Target, protocol: str) -> TLSStream:
        authority = self._shared.authority
        assert authority is not None  # A policy with an `https` secret always has one.
        context = await anyio.to_thread.run_sync(authority.context_for, target.host, protocol)
        try:
            with anyio.fail_after(CONNECT_SECONDS):
                return await TLSStream.wrap(
                    self._client, server_side=True, ssl_context=context, standard_compatible=False
                )
        except ssl.SSLError:
            remedy = "Have it trust $SSL_CERT_FILE, or take `https` off the secret."
            raise Refusal(f"the program refused the sandbox's own certificate. {remedy}", 502) from None

    async def _intercept(self, client: ByteStream, server: ByteStream, target: Target, protocol: str) -> None:
        names = self._reach.https_secrets_for(target)
        renewal = Renewal(self._shared.renewer, names, self._reporter.report_notice)
        interception = Interception(target, self._credentials(names), self._reporter.report_notice, renewal)
        if protocol == HTTP2:
            from .http2 import Http2Relay  # h2 is slow to load, and few sandboxes need it.

            report_refusal = self._reporter.report_refusal
            await Http2Relay(client, server, interception, report_refusal, self._shared.http2_slots).run()
        else:
            self._speak_http_on(client)
            await relay_http1(self._client, HttpPeer(server, h11.CLIENT), interception)

    def _credentials(self, names: list[str]) -> Credentials:
        secrets = {name: self._shared.secrets[name] for name in names}
        return Credentials(secrets, self._shared.secret_values)

    # Forwarded requests

    async def _serve_url(self, request: h11.Request) -> None:
        url = _URL.fullmatch(request.target)
        if url is None:
            raise Refusal("the request does not name a whole http:// URL, as a proxy needs.", 400)
        https = url["scheme"].lower() == b"https"
        default_port = HTTPS_PORT if https else HTTP_PORT
        asked = parse_target(url["authority"].decode(), default_port)
        self._reporter.set_target(asked)
        path = url["path"]
        if not path.startswith(b"/"):
            path = b"/" + path
        await self._forward(asked, path, request, https=https)

    async def _forward(self, asked: Target, path: bytes, request: h11.Request, *, https: bool) -> None:
        host_header = dict(request.headers).get(b"host")
        if host_header:
            require_same_host("Host header", host_header, asked)
        require_safe_request(request.method, request.headers.raw_items())

        server = None
        if not https:
            server = await self._connect_inside(asked)
        route = _Route(asked, [], tls=False)  # A server that a command runs must get no secret.
        if server is None:
            route = _route_for(self._reach, asked, https=https)
        self._reporter.set_target(route.target)

        self._reporter.set_secrets(route.secrets)
        if route.secrets:
            self._reach.require(route.target)  # A request that is denied must not run a command on the host.
        renewal = Renewal(self._shared.renewer, route.secrets, self._reporter.report_notice)
        renewal_notices = await renewal.before_request()
        credentials = self._credentials(route.secrets)
        onward, notices = self._onward_request(request, path, route, credentials)
        on_status = partial(renewal.after_response, sent=credentials.current_values())
        if server is None:
            server = await self._dialer.connect(
                route.target,
                self._reporter,
                self._permit,
                notice=" ".join(renewal_notices + notices) or None,
                tls=route.tls,
                tunnelled=route.tls,
            )
        try:
            redactor = credentials.new_response_redactor()
            await forward(self._client, HttpPeer(server, h11.CLIENT), onward, redactor, on_status)
        except PEER_FAULTS:
            if self._client.http.our_state is not h11.SEND_RESPONSE:
                raise  # The response has begun, and it is too late for another.
            # The fault's own text is left out. It may quote what the server sent, and so a secret.
            raise Refusal("the exchange broke off before a valid HTTP response.", 502) from None

    def _onward_request(
        self, request: h11.Request, path: bytes, route: _Route, credentials: Credentials
    ) -> tuple[h11.Request, list[str]]:
        """The request as the server gets it, and notices of placeholders that are left in it."""
        implied_port = HTTPS_PORT if route.tls else HTTP_PORT
        authority = route.target.authority(implied_port).encode()
        our_headers = {b"host": authority} | credentials.headers()
        path, headers, notices = credentials.fill_in(path, onward_headers(request, our_headers))
        if route.secrets:
            # `fill_in` may have added an Authorization header that ours replaces.
            headers = [(name, value) for name, value in headers if name.lower() not in our_headers]
            headers = offering_only_searchable_codings(headers)
        # A server inside the sandbox is on loopback, so it never gets the upstream's password.
        if self._dialer.uses_upstream(route.target) and not route.tls:
            path = b"http://" + authority + path
            our_headers |= self._dialer.upstream_headers()
        headers = [(name.title(), value) for name, value in our_headers.items()] + headers
        return h11.Request(method=request.method, target=path, headers=headers), notices

    async def _connect_inside(self, target: Target) -> ByteStream | None:
        """Connect to a server of the sandbox's own, if the target means one and it listens.

        A program that ignores `no_proxy` asks the proxy even for those. A loopback port that the
        allow-list names is the host's.
        """
        dial_inside = self._shared.dial_inside
        if dial_inside is None or not target.is_loopback or self._reach.lists(target):
            return None
        addresses = LOOPBACK if isinstance(target.host, str) else (target.host,)
        server = await dial_inside([str(address) for address in addresses], target.port)
        if server is not None:
            self._permit.cleanup.push_async_callback(anyio.aclose_forcefully, server)
        return server

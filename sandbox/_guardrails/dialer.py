"""Opens the proxy's connections to servers. `Dialer.connect` is the only way to the host's network."""

import ssl
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from ipaddress import ip_address
from urllib.parse import unquote, urlsplit

import anyio
import h11
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from .credentials import basic_authorization
from .network_rules import NetworkRules
from .relay import PEER_FAULTS, HttpPeer
from .reporting import Reporter
from .targets import HTTP_PORT, LOOPBACK, Address, Refusal, Target
from .trust import client_context, why_not_trusted

CONNECT_SECONDS = 30.0
# An address that drops packets, as IPv6 does on many networks, must leave time for the others.
_SECONDS_BEFORE_NEXT_ADDRESS = 3.0
_MAX_ADDRESSES = 8  # So many fit into CONNECT_SECONDS.

Resolver = Callable[[str], Awaitable[Sequence[str]]]


class Permit:
    """What one connection was allowed to reach, so that another allow-list can judge it again.

    All of the connection's work happens in `scope`. `cleanup` closes its streams.
    """

    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        self.cleanup = AsyncExitStack()
        self.target: Target | None = None  # None while it has not asked for the host's network.
        self.addresses: Sequence[Address] = ()

    def revoke_unless_allowed(self, reach: NetworkRules) -> None:
        if self.target is not None and not reach.still_allows(self.target, self.addresses):
            self.scope.cancel()


class Dialer:
    """One for each proxy. An upstream proxy is the operator's own, to which ours hands connections on."""

    def __init__(
        self,
        reach: NetworkRules,
        resolver: Resolver,
        upstream_url: str | None,
        tls_context: ssl.SSLContext | None,
        further_authorities: Callable[[], list[bytes]],
    ) -> None:
        self._reach = reach
        self._resolver = resolver
        self._upstream = urlsplit(upstream_url) if upstream_url else None
        self._further_authorities = further_authorities
        self._tls_contexts: dict[bool, ssl.SSLContext] = {}  # by whether they offer HTTP/2
        if tls_context is not None:
            self._tls_contexts[False] = tls_context

    async def connect(
        self,
        target: Target,
        reporter: Reporter,
        permit: Permit,
        *,
        notice: str | None = None,
        tls: bool = False,
        tunnelled: bool = True,
    ) -> ByteStream:
        """Check the name, resolve it, check the addresses, record the decision, and dial.

        The name is resolved once and only checked addresses are dialled, so a DNS server gains
        nothing by changing its answer. The permit gets each fact before the next wait, during
        which the list may change. Without `tunnelled`, the caller speaks to an upstream proxy
        itself, if there is one.
        """
        self._reach.require(target)
        permit.target = target
        cleanup = permit.cleanup
        with self._failures_as_refusals(), anyio.fail_after(CONNECT_SECONDS):
            resolved = await self._resolve(target)
            addresses = self._reach.dialable_addresses(target, resolved)[:_MAX_ADDRESSES]
            permit.addresses = addresses
            await reporter.report_allowed(addresses, notice)

            if self.uses_upstream(target):
                server = await self._dial_upstream(target, cleanup, tunnelled=tunnelled)
            else:
                server = await self._dial([str(address) for address in addresses], target.port)
                cleanup.push_async_callback(anyio.aclose_forcefully, server)
            if tls:
                return await self._wrap_in_tls(server, target, offers_http2=False)
            return server

    async def start_tls(self, server: ByteStream, target: Target, *, offers_http2: bool) -> TLSStream:
        """Start TLS on a stream from `connect`, and verify that the server is `target`."""
        with self._failures_as_refusals(), anyio.fail_after(CONNECT_SECONDS):
            return await self._wrap_in_tls(server, target, offers_http2=offers_http2)

    def uses_upstream(self, target: Target) -> bool:
        # To a proxy on another machine, loopback would mean that machine.
        return self._upstream is not None and not target.is_loopback

    def upstream_headers(self) -> dict[bytes, bytes]:
        """What authenticates us to the upstream proxy. No other server may get it."""
        if self._upstream is None or self._upstream.username is None:
            return {}
        password = self._upstream.password or ""
        user_and_password = unquote(f"{self._upstream.username}:{password}")
        return {b"proxy-authorization": basic_authorization(user_and_password)}

    async def _resolve(self, target: Target) -> list[Address]:
        if not isinstance(target.host, str):
            return [target.host]
        if target.host == "localhost":
            return list(LOOPBACK)
        try:
            answers = await self._resolver(target.host)
        except OSError:
            if self._upstream is not None:
                return []  # Behind a corporate proxy, only that proxy can resolve outside names.
            raise
        without_repeats = dict.fromkeys(ip_address(answer) for answer in answers)
        return list(without_repeats)

    async def _dial(self, hosts: Sequence[str], port: int) -> ByteStream:
        """Connect to the first host that answers. If none does, the last one's error is raised."""
        if not hosts:
            raise OSError("the name has no address")
        *earlier, last = hosts
        for host in earlier:
            try:
                with anyio.fail_after(_SECONDS_BEFORE_NEXT_ADDRESS):
                    return await anyio.connect_tcp(host, port)
            except OSError:
                continue
        return await anyio.connect_tcp(last, port)

    async def _dial_upstream(self, target: Target, cleanup: AsyncExitStack, *, tunnelled: bool) -> ByteStream:
        assert self._upstream is not None
        stream = await self._dial([self._upstream.hostname or ""], self._upstream.port or HTTP_PORT)
        cleanup.push_async_callback(anyio.aclose_forcefully, stream)
        if not tunnelled:
            return stream

        upstream = HttpPeer(stream, h11.CLIENT)
        authority = target.authority().encode()
        headers = [(b"host", authority), *self.upstream_headers().items()]
        request = h11.Request(method=b"CONNECT", target=authority, headers=headers)
        await upstream.send_events(request, h11.EndOfMessage())
        response = await upstream.next_event()
        status = getattr(response, "status_code", 0)  # It has none if the connection closed.
        if not 200 <= status < 300:
            raise OSError(f"it answered {status}")
        upstream.switch_to_tunnel()
        return upstream

    async def _wrap_in_tls(self, server: ByteStream, target: Target, *, offers_http2: bool) -> TLSStream:
        # Loading the trust store is slow and blocks, so it waits until TLS is first needed.
        if offers_http2 not in self._tls_contexts:
            self._tls_contexts[offers_http2] = await anyio.to_thread.run_sync(
                client_context, offers_http2, self._further_authorities
            )
        return await TLSStream.wrap(
            server,
            hostname=str(target.host),
            ssl_context=self._tls_contexts[offers_http2],
            standard_compatible=False,  # Many servers close without ending TLS first.
        )

    @contextmanager
    def _failures_as_refusals(self) -> Iterator[None]:
        try:
            yield
        except ssl.SSLCertVerificationError as error:
            raise Refusal(why_not_trusted(error), 502) from None
        except (ValueError, *PEER_FAULTS) as error:
            route = " through the upstream proxy" if self._upstream else ""
            raise Refusal(f"it could not be reached{route} ({_cause_of(error)}).", 502) from None


def _cause_of(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    # anyio wraps the system's error, whose text says more.
    text = str(error.__cause__ or error)
    return text[:200] or "the connection closed"

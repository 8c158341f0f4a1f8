"""Hands the connections that commands make to their proxy port to the proxy, and records them.

The proxy and its libraries are imported only when they are used, since most policies need neither.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING

import anyio

from .._backends.link import Link
from .._backends.plan import Plan
from .._backends.tunnel import Tunnel
from .._base.errors import BackendError
from .._policy.allow_list import Follower
from .._policy.model import SandboxPolicy
from .._supervisor import frames
from .journal import Journal

if TYPE_CHECKING:
    from .._guardrails.authority import Authority
    from .._guardrails.proxy import Proxy
    from .._guardrails.reporting import Decision

_CONNECT_INSIDE_SECONDS = 10  # Loopback answers at once, unless the server's queue is full.
_ANNOUNCE_SECONDS = 2  # The supervisor answers at once. One that does not must not hold up the operator.
# The proxy has one callback for all connections. This tells it which one the current task serves.
_decisions_on_connection: ContextVar[list["Decision"]] = ContextVar("decisions")


def authority_for(policy: SandboxPolicy) -> "Authority | None":
    """A new certificate authority, if the proxy will have to end TLS. Blocks."""
    if not any(secret.https for secret in policy.secrets.values()):
        return None
    from .._guardrails.authority import Authority

    return Authority()


async def serve_proxy(
    link: Link, plan: Plan, secrets: Mapping[str, str], authority: "Authority | None", journal: Journal
) -> None:
    """Serve each connection that the supervisor accepts, until cancelled."""
    from .._backends.certificates import named_authorities
    from .._guardrails.proxy import Proxy

    proxy = Proxy(
        plan.policy,
        secrets,
        partial(_record_decision, journal),
        sources=plan.secret_sources,
        authority=authority,
        dial_inside=partial(_dial_inside, link),
        further_authorities=partial(named_authorities, plan.is_trusted_path),
        is_joinable=plan.is_joinable,
    )
    allow_list = plan.allow_list
    assert allow_list is not None
    follower = Follower(
        enforce=lambda: proxy.set_entries(allow_list.entries),
        announce=partial(_announce_destinations, link, proxy),
    )
    # Until it is ready, a supervisor takes only its settings. Those have the policy's own list.
    while link.ready_payload is None:
        await link.changed.wait()
    with allow_list.followed_by(follower):
        async with anyio.create_task_group() as tasks:
            if allow_list.entries != plan.policy.network:
                follower.enforce()
                tasks.start_soon(_announce_destinations, link, proxy)
            while True:
                while link.accepted:
                    client = Tunnel(link.accepted.popleft())
                    tasks.start_soon(_serve_connection, proxy, client, journal)
                await link.changed.wait()


async def _announce_destinations(link: Link, proxy: "Proxy") -> None:
    """Have the supervisor listen for what is allowed now, for programs that know of no proxy."""
    with suppress(BackendError):  # If the link has failed, the next supervisor is told.
        channel = link.open(frames.SET_ALLOWED, proxy.direct_destinations())
        try:
            with anyio.move_on_after(_ANNOUNCE_SECONDS):
                await channel.receive()
        finally:
            channel.release()


async def _serve_connection(proxy: "Proxy", client: Tunnel, journal: Journal) -> None:
    decisions: list[Decision] = []
    _decisions_on_connection.set(decisions)
    began = time.monotonic()
    try:
        await proxy.serve(client)
    finally:
        # The first decision says whether the connection was made. Later ones are notices or failures.
        if decisions and decisions[0].allowed:
            journal.record_ending("disconnected", began, host=decisions[0].host, port=decisions[0].port)


async def _record_decision(journal: Journal, decision: "Decision") -> None:
    """If this raises, the proxy refuses the connection."""
    _decisions_on_connection.get().append(decision)
    if decision.notice:
        journal.notify(decision.notice)
    await journal.record_before("connection", **decision._asdict())


async def _dial_inside(link: Link, addresses: list[str], port: int) -> Tunnel | None:
    try:
        return await Tunnel.connect(link, addresses, port, _CONNECT_INSIDE_SECONDS)
    except BackendError:
        return None

"""Carries the connections that commands make to their proxy port to the allow-list proxy, and records them."""

import time
from collections.abc import Mapping
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING

import anyio

from .._backends.link import Link, Tunnel
from .._backends.plan import Plan
from .._base.errors import BackendError
from .._policy.model import SandboxPolicy
from .journal import Journal

if TYPE_CHECKING:
    from .._guardrails.authority import Authority
    from .._guardrails.proxy import Connection

_CONNECT_SECONDS = 10
_decisions: ContextVar[list["Connection"]] = ContextVar("decisions")  # on the connection that a task serves


def authority_for(policy: SandboxPolicy) -> "Authority | None":
    """Blocks."""
    if not any(secret.https for secret in policy.secrets.values()):
        return None
    from .._guardrails.authority import Authority

    return Authority()


async def serve_proxy(
    link: Link, plan: Plan, secrets: Mapping[str, str], authority: "Authority | None", journal: Journal
) -> None:
    from .._backends.certificates import named_authorities
    from .._guardrails.proxy import Proxy

    def note(connection: "Connection") -> None:
        _decisions.get().append(connection)
        if connection.notice:
            journal.notify(connection.notice)
        journal.record("connection", **connection._asdict())

    async def serve(client: Tunnel) -> None:
        decisions: list[Connection] = []
        _decisions.set(decisions)
        began = time.monotonic()
        try:
            await proxy.serve(client)
        finally:
            if decisions and decisions[0].allowed:
                journal.record_ending("disconnected", began, host=decisions[0].host, port=decisions[0].port)

    async def dial_inside(addresses: list[str], port: int) -> Tunnel | None:
        try:
            return await Tunnel.connect(link, addresses, port, _CONNECT_SECONDS)
        except BackendError:
            return None

    trusted = partial(named_authorities, plan.is_users_own)
    proxy = Proxy(plan.policy, secrets, note, authority=authority, dial_inside=dial_inside, further_authorities=trusted)
    async with anyio.create_task_group() as connections:
        while True:
            while link.accepted:
                connections.start_soon(serve, Tunnel(link.accepted.popleft()))
            await link.changed.wait()

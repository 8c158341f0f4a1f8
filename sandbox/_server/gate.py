"""What every request passes before its route: the token, the limits, and the way to whoever holds its sandbox."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import partial
from urllib.parse import urlsplit

import anyio
from anyio.abc import ByteStream
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from .. import SandboxError
from .._base.concurrency import owned_tasks
from .admin.monitor import Monitor
from .e2b import signatures, wire
from .e2b.interpreter import INTERPRETER_PORT
from .exchange import Exchange
from .fleet import Fleet
from .hosted import Hosted
from .ports import serve_port
from .problems import Refusal, answer, as_refusal, gone, log, needs_the_tenant, not_held, shutting_down
from .relay import relay
from .roles import require_role, sandbox_to_end
from .store.tokens import SANDBOX_PREFIX, Caller
from .targets import Target, port_host, target_of
from .telemetry import Metrics

_PUBLIC = re.compile(r"/healthz|/readyz|/console(/[a-z.]*)?")  # The console's own files hold no data.
_CLIENT_LEFT = 499  # for the log only
_RELAYED = "sandbox-relayed"  # a header, so that no request goes round
_CONNECT_SECONDS, _RETRY_SECONDS = 1.0, 0.2


def refusing(scope: Scope, refusal: Refusal) -> Response:
    """In the form that the request's protocol has for errors."""
    scope["refusal"] = refusal
    target: Target | None = scope.get("target")
    if target and (target.front in ("e2b", "envd") or "e2b-sandbox-id" in Headers(scope=scope)):
        if refusal.code == "invalid_request" and refusal.status_code in (
            404,
            405,
        ):  # which would read as "no such sandbox"
            refusal = wire.unsupported(f"{scope.get('method')} {scope['path'][:200]}", "Its manual lists what it does.")
        return wire.answer(refusal, is_control=target.front == "e2b", is_call=target.body == "raw")
    return answer(refusal)


class Gate:
    def __init__(self, app: ASGIApp, envd: ASGIApp, fleet: Fleet, metrics: Metrics, monitor: Monitor) -> None:
        self._app, self._envd, self._fleet, self._metrics, self._monitor = app, envd, fleet, metrics, monitor
        self._limits, self._port_domain = fleet.settings.limits, fleet.settings.port_domain
        self._counts: Counter[tuple[str, str | None]] = Counter()  # by kind, and by tenant or in all

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        is_inside = "e2b-sandbox-id" in headers or port_host(headers, self._port_domain)
        if _PUBLIC.fullmatch(scope["path"]) and not is_inside:
            return await self._app(scope, receive, send)
        began = time.monotonic()
        with self._metrics.tracing.request(scope) as traced:
            scope["traced"] = traced
            status = await self._serve(scope, receive, traced.stamping(send))
            return self._report(scope, status, time.monotonic() - began)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> int:
        """Returns the answer's status."""
        exchange = Exchange(scope, receive, send, self._limits)
        try:
            async with AsyncExitStack() as stack:
                app = await self._admit(scope, exchange, stack)
                await exchange.run(app, scope["target"].body)
        except Exception as error:
            if isinstance(error, SandboxError | HTTPException):
                refusal = as_refusal(error)
            else:
                log.exception("request failed")
                refusal = Refusal(500, "internal_error", "The server failed. Its log has the cause.")
            if exchange.status is None:  # otherwise the connection is cut, which tells the client that more was due
                with suppress(OSError):
                    await refusing(scope, refusal)(scope, receive, send)
            exchange.status, scope["refusal"] = refusal.status_code, refusal
        return exchange.status or _CLIENT_LEFT

    def _report(self, scope: Scope, status: int, seconds: float) -> None:
        route = scope.get("counted_as") or getattr(scope.get("route"), "name", "none")
        self._metrics.observe(route, status, seconds)
        traced, tenant, sandbox_id = scope["traced"], scope.get("tenant"), scope.get("sandbox")
        traced.fields = {"route": route, "status": status, "tenant": tenant, "sandbox": sandbox_id}
        if refusal := scope.get("refusal"):
            traced.fields["reason"] = refusal.code  # Its message may repeat what the tenant sent.
            self._monitor.events.refused(refusal, tenant or "", sandbox_id, traced.id)
        if hosted := scope.get("hosted"):
            self._monitor.meter.look_at(hosted, began=time.time() - seconds)
        log.info("request", extra=traced.fields | {"seconds": round(seconds, 4)})

    async def _admit(self, scope: Scope, exchange: Exchange, stack: AsyncExitStack) -> ASGIApp:
        target = scope["target"] = target_of(scope, exchange.headers, self._port_domain)
        try:
            target = scope["target"] = await signatures.with_signature(self._fleet.records, scope, target)
            uploader = await signatures.uploader(self._fleet.records, scope, target)
            caller = scope["caller"] = uploader or await self._authenticate(target)
            scope["tenant"] = caller.tenant
            require_role(caller, target, scope["path"])
            to_end = sandbox_to_end(target, scope)
            # A server or a tenant that is at its limit of calls is when stopping is needed most.
            stack.enter_context(self._counted(caller, None if to_end or caller.is_admin else target.counted_as))
            if (sandbox_id := to_end or target.sandbox_id) is None:
                return self._app
            found = await self._reach(await self._owner(caller, sandbox_id), sandbox_id, _RELAYED in exchange.headers)
        except (SandboxError, Refusal) as error:
            refusal = as_refusal(error)
            raise (refusal.not_begun() if refusal.status_code in (429, 503) else refusal) from None
        scope["sandbox"] = sandbox_id
        if not isinstance(found, Hosted):
            scope["counted_as"] = "relayed"
            address, stream = found
            return partial(self._relay, address, await stack.enter_async_context(stream))
        scope["hosted"] = found
        self._monitor.meter.look_at(found)
        if not to_end:  # The notice is for whoever uses the sandbox.
            exchange.further_headers = partial(_notice, found)
        if target.front in ("envd", "port"):
            await found.wake()
        return {"port": serve_port, "envd": self._envd}.get(target.front, self._app)

    async def _owner(self, caller: Caller, sandbox_id: str) -> str:
        """The tenant among whose sandboxes this one is looked for."""
        if not caller.is_admin:
            return caller.tenant
        records = self._fleet.records
        if (tenant := await records.run(records.usage.tenant_of, sandbox_id)) is None:
            raise gone()
        return tenant

    async def _relay(self, address: str, stream: ByteStream, scope: Scope, receive: Receive, send: Send) -> None:
        """A holder that has frozen keeps the connection open, so the request ends when its lease does."""
        records = self._fleet.records
        ours = {name.encode(): value.encode() for name, value in (scope["traced"].onward | {_RELAYED: "true"}).items()}
        headers = [each for each in scope["headers"] if each[0] not in ours] + list(ours.items())

        async def watch() -> None:
            is_served = True
            while is_served:
                await anyio.sleep(self._limits.lease / 2)
                with suppress(SandboxError):  # nothing is known while the database is away
                    is_served = await records.run(records.sandboxes.is_served, address)
            relaying.cancel()

        async with owned_tasks() as tasks:
            with anyio.CancelScope() as relaying:
                tasks.start_soon(watch)
                await relay(stream, headers, 0, list, scope, receive, send)
        if relaying.cancelled_caught:
            problem = "The replica that held the sandbox stopped. The request may have done all or part of its work."
            raise Refusal(502, "connection_lost", problem)

    async def _authenticate(self, target: Target) -> Caller:
        records = self._fleet.records
        # The interpreter's port runs code for whoever reaches it, so it is never public.
        may_be_public = target.front == "port" and not target.token and target.port != INTERPRETER_PORT
        if may_be_public and (tenant := await self._fleet.public_tenant(target.sandbox_id or "", target.port)):
            return await records.run(records.tokens.caller_without_token, tenant, target.sandbox_id)
        if not target.token or not (caller := await records.run(records.tokens.caller, target.token)):
            if target.front != "own" and target.token.startswith(f"{SANDBOX_PREFIX}{target.sandbox_id}_"):
                raise gone()  # its token went with it
            remedy = "Send 'Authorization: Bearer TOKEN', with one from `sandbox token create`."
            if target.front in ("e2b", "envd"):
                remedy = "Set E2B_API_KEY to a token from `sandbox token create --e2b TENANT`."
            elif target.is_own_origin:
                remedy = "Add ?sandbox_token=TOKEN to the address, with the sandbox's own token."
            raise Refusal(401, "unauthorized", "The token is unknown or revoked. " * bool(target.token) + remedy)
        if caller.sandbox and target.sandbox_id not in (caller.sandbox, None):
            raise gone()
        if caller.sandbox and (target.sandbox_id is None or target.front == "e2b"):
            raise needs_the_tenant()
        return caller

    async def _reach(self, tenant: str, sandbox_id: str, was_relayed: bool) -> Hosted | tuple[str, ByteStream]:
        """A holder that does not answer is waited for, until its lease runs out."""
        deadline = time.monotonic() + self._limits.lease + 2 * _CONNECT_SECONDS
        while not isinstance(found := await self._fleet.find(tenant, sandbox_id), Hosted):
            if was_relayed or time.monotonic() > deadline:
                raise not_held()
            holder = urlsplit(found.address)
            with anyio.move_on_after(_CONNECT_SECONDS), suppress(OSError):
                return found.address, await anyio.connect_tcp(holder.hostname or "", holder.port or 80)
            await anyio.sleep(_RETRY_SECONDS)
        return found

    @contextmanager
    def _counted(self, caller: Caller, kind: str | None) -> Iterator[None]:
        if self._fleet.is_draining:
            raise shutting_down()
        keys = {f"tenant_{kind}": (kind, caller.tenant), kind: (kind, None)} if kind else {}
        for name, key in keys.items():
            if (count := self._counts[key]) >= (caller.limits or {}).get(name, getattr(self._limits, name)):
                raise Refusal(429, "too_many_calls", f"{count} {kind} are open ({name}). Wait for one to end.")
        self._counts.update(keys.values())
        self._metrics.calls += kind != "connections"
        try:
            yield
        finally:
            self._counts.subtract(keys.values())
            self._metrics.calls -= kind != "connections"


def _notice(hosted: Hosted) -> list[tuple[bytes, bytes]]:
    untold, hosted.untold = hosted.untold, None
    return [(b"sandbox-notice", untold.encode())] if untold else []

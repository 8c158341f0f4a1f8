"""What every request passes before its route: the token, the limits, and a watch for the client's leaving."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import anyio
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .. import SandboxError
from .._base.concurrency import owned_tasks
from .bodies import require_simple
from .fleet import Fleet, shutting_down
from .hosted import log
from .problems import Refusal, answer, as_refusal, too_large
from .telemetry import Metrics

_PUBLIC = ("/healthz", "/readyz")
_CLIENT_LEFT = 499  # for the log only
# A tenant at its limit of calls can still delete the sandbox that holds them.
_UNCOUNTED = re.compile(r"DELETE /v1/sandboxes/\w+|GET /metrics")


class Gate:
    def __init__(self, app: ASGIApp, fleet: Fleet, metrics: Metrics) -> None:
        self._app, self._fleet, self._metrics, self._limits = app, fleet, metrics, fleet.settings.limits
        self._calls: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _PUBLIC:
            return await self._app(scope, receive, send)
        began, exchange = time.monotonic(), _Exchange(scope, receive, send, self._fleet)
        try:
            scope["tenant"] = self._authenticate(exchange.headers)
            with self._counted(scope):
                await exchange.run(self._app)
        except Exception as error:
            if isinstance(error, SandboxError | HTTPException):
                refusal = as_refusal(error)
            else:
                log.exception("request failed")
                refusal = Refusal(500, "internal_error", "The server failed. Its log has the cause.")
            if exchange.status is None:  # otherwise the connection is cut, which tells the client that more was due
                await answer(refusal)(scope, receive, send)
            exchange.status = refusal.status_code
        route = getattr(scope.get("route"), "name", "none")
        status, seconds = exchange.status or _CLIENT_LEFT, time.monotonic() - began
        self._metrics.observe(route, status, seconds)
        fields = {"tenant": scope.get("tenant"), "sandbox": scope.get("path_params", {}).get("sandbox_id")}
        return log.info("request", extra={"route": route, "status": status, "seconds": round(seconds, 4), **fields})

    def _authenticate(self, headers: Headers) -> str:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and (tenant := self._fleet.records.tenant_of(token.strip())):
            return tenant
        raise Refusal(401, "unauthorized", "Send 'Authorization: Bearer TOKEN', with one from `sandbox token create`.")

    @contextmanager
    def _counted(self, scope: Scope) -> Iterator[None]:
        tenant, metrics = scope["tenant"], self._metrics
        if self._fleet.is_draining:
            raise shutting_down()
        if not _UNCOUNTED.fullmatch(f"{scope['method']} {scope['path']}"):
            for count, name in ((self._calls[tenant], "tenant_calls"), (metrics.calls, "calls")):
                if count >= getattr(self._limits, name):
                    raise Refusal(429, "too_many_calls", f"{count} calls are running ({name}). Wait for one to end.")
        self._calls[tenant] += 1
        metrics.calls += 1
        try:
            yield
        finally:
            self._calls[tenant] -= 1
            metrics.calls -= 1


class _Exchange:
    """One request and its answer. Neither direction may stall, and the body is bounded."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, fleet: Fleet) -> None:
        self._scope, self._receive, self._send, self._limits = scope, receive, send, fleet.settings.limits
        self.headers = Headers(scope=scope)
        self.status: int | None = None
        self._limit_name = "upload" if scope["method"] == "PUT" else "body"  # only files and archives are PUT
        self._announced, self._received = int(self.headers.get("content-length", 0)), 0
        self._json = bytearray()
        self._has_body = bool(self._announced) or "transfer-encoding" in self.headers
        self._body_read, self._answered = anyio.Event(), False
        self._cancel_scope = anyio.CancelScope()

    async def run(self, app: ASGIApp) -> None:
        self._check_size(self._announced)
        with self._cancel_scope:
            async with owned_tasks() as tasks:
                tasks.start_soon(self._watch)
                await app(self._scope, self.receive, self.send)

    async def _watch(self) -> None:
        if self._has_body:
            await self._body_read.wait()
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if not self._answered:
            self._cancel_scope.cancel()

    async def receive(self) -> Message:
        if self._body_read.is_set():
            await anyio.sleep_forever()  # only a disconnect can follow, and that cancels
        if not self._has_body:
            self._body_read.set()
            return {"type": "http.request"}
        with anyio.move_on_after(self._limits.stall):
            message = await self._receive()
            if message["type"] == "http.disconnect":
                self._cancel_scope.cancel()
                await anyio.sleep_forever()
            self._received += len(message["body"])
            self._check_size(self._received)
            if self._limit_name == "body":
                self._json += message["body"]
            if not message.get("more_body"):
                require_simple(bytes(self._json), self._limits.body_values)  # no route parses before this piece
                self._json.clear()
                self._body_read.set()
            return message
        raise Refusal(408, "stalled", f"No part of the body came for {self._limits.stall:g} seconds. Send it again.")

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
        else:
            self._answered = not message.get("more_body")
        self._cancel_scope.deadline = anyio.current_time() + self._limits.stall
        await self._send(message)
        self._cancel_scope.deadline = float("inf")

    def _check_size(self, size: int) -> None:
        if size > (limit := getattr(self._limits, self._limit_name)):
            raise too_large("The size of the body", limit, self._limit_name)

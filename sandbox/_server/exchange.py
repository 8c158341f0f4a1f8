"""One request and its answer. Neither direction may stall, the body is bounded, and leaving cancels."""

import math
from collections.abc import Callable

import anyio
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .._base.concurrency import owned_tasks
from .bodies import require_simple
from .problems import Refusal, too_large
from .settings import Limits

_STARTS = ("http.response.start", "websocket.http.response.start")


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, limits: Limits) -> None:
        self._scope, self._receive, self._send, self._limits = scope, receive, send, limits
        self.headers = Headers(scope=scope)
        self.status: int | None = None
        self.further_headers: Callable[[], list[tuple[bytes, bytes]]] = list
        self._announced, self._received = int(self.headers.get("content-length", 0)), 0
        self._json = bytearray()
        self._has_body = bool(self._announced) or "transfer-encoding" in self.headers
        self._body_read, self._answered = anyio.Event(), False
        self._cancel_scope = anyio.CancelScope()

    async def run(self, app: ASGIApp, body: str) -> None:
        """`body` is as in `Target`."""
        self._limit_name, self._is_json = "upload" if body == "upload" else "body", body == "json"
        self._check_size(self._announced)
        with self._cancel_scope:
            if self._scope["type"] == "websocket":  # whoever reads its messages hears of its end
                await app(self._scope, self._receive, self.send)
                return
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
            if self._is_json:
                self._json += message["body"]
            if not message.get("more_body"):
                require_simple(bytes(self._json), self._limits.body_values)  # no route parses before this piece
                self._json.clear()
                self._body_read.set()
            return message
        raise Refusal(408, "stalled", f"No part of the body came for {self._limits.stall:g} seconds. Send it again.")

    async def send(self, message: Message) -> None:
        if message["type"] in (*_STARTS, "websocket.accept"):
            self.status = message.get("status", 101)
            message["headers"] = [*message.get("headers", ()), *self.further_headers()]
        else:
            self._answered = not message.get("more_body")
        self._cancel_scope.deadline = anyio.current_time() + self._limits.stall
        try:
            await self._send(message)
        except OSError:  # a WebSocket's client has gone
            self._cancel_scope.cancel()
            await anyio.sleep_forever()
        finally:
            self._cancel_scope.deadline = math.inf

    def _check_size(self, size: int) -> None:
        if size > (limit := getattr(self._limits, self._limit_name)):
            raise too_large("The size of the body", limit, self._limit_name)

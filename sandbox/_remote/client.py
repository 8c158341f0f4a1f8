"""Requests to a server. One is repeated only if it changes nothing, or is known not to have begun."""

import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpcore
import httpx

from .._base.errors import BackendError, DeniedError, RequestError, SandboxError, error_from_json
from .._base.text import printable
from .._base.websocket import WebSocket, upgrade_headers

NOT_BEGUN, NOTICE = "sandbox-not-begun", "sandbox-notice"  # headers
_PATIENCE, _FIRST_PATIENCE = 30.0, 2.0  # seconds of trying again; less, while the address may simply be wrong
_MAX_ANSWER = 256 << 20
_KINDS = {
    400: RequestError,
    401: DeniedError,
    403: DeniedError,
    404: RequestError,
    409: RequestError,
    413: RequestError,
}
_NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
_BROKEN = (httpcore.NetworkError, httpcore.TimeoutException, anyio.BrokenResourceError, anyio.ClosedResourceError)


class Client:
    """`base` is put before each path."""

    def __init__(self, url: str, token: str, on_notice: Callable[[str], None]) -> None:
        parts = urlsplit(url := url.strip().rstrip("/"))
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise RequestError(f"{url[:200]!r} is no server's address. Write one such as http://127.0.0.1:8000.")
        if not (isinstance(token, str) and (token := token.strip()) and token.isascii() and token.isprintable()):
            raise RequestError("The token is missing or malformed. Pass one from `sandbox token create`.")
        self.base, self._host, self._on_notice = url, parts.hostname, on_notice
        options: dict[str, Any] = {
            "headers": {"authorization": f"Bearer {token}"},
            "timeout": httpx.Timeout(900, connect=10),
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=16, keepalive_expiry=30),
            "verify": parts.scheme == "https" and httpx.create_ssl_context(),  # loading the authorities is slow
        }
        self._async, self._blocking = httpx.AsyncClient(**options), httpx.Client(**options)
        self._patience = _FIRST_PATIENCE
        self.is_closed = False

    async def aclose(self) -> None:
        self.is_closed = True
        self._blocking.close()
        await self._async.aclose()

    def _request(self, method: str, path: str, body: Any, options: dict[str, Any]) -> httpx.Request:
        if self.is_closed:
            raise RequestError("The sandbox is closed. Use it inside its `with` block.", code="closed")
        if body is not None:
            try:
                content = json.dumps(body, allow_nan=False).encode()
            except (TypeError, ValueError) as error:
                raise RequestError(f"That cannot be sent to a server: {error}.") from None
            options = options | {"content": content, "headers": {"content-type": "application/json"}}
        return self._async.build_request(method, self.base + path, **options)

    def _pauses(self) -> Iterator[float]:
        deadline, pause = time.monotonic() + self._patience, 0.05
        while time.monotonic() < deadline:
            yield pause
            pause = min(2 * pause, 1)

    def _failure(self, request: httpx.Request, outcome: httpx.Response | Exception) -> tuple[SandboxError, bool]:
        """The error, and whether the request may be repeated."""
        is_harmless = request.method == "GET"
        if isinstance(outcome, Exception):
            return self.lost(outcome), is_harmless or isinstance(outcome, _NOT_SENT)
        may_repeat = NOT_BEGUN in outcome.headers or (is_harmless and outcome.status_code in (502, 504))
        try:
            problem = {"kind": _KINDS.get(outcome.status_code, BackendError).__name__, **outcome.json()}
            problem["message"] = printable(problem["message"])
        except (ValueError, TypeError, KeyError, AttributeError):
            return BackendError(
                f"{self._host} answered {outcome.status_code}, and may be no sandbox server."
            ), may_repeat
        return error_from_json(problem), may_repeat

    def lost(self, error: Exception) -> BackendError:
        if isinstance(error, _NOT_SENT):
            return BackendError(f"{self._host} cannot be reached ({error}). Check the address.", code="unreachable")
        return BackendError(
            f"The connection to {self._host} broke ({error or type(error).__name__}). The call may have done all or "
            "part of its work, and was not repeated.",
            code="connection_lost",
        )

    def _heard(self, response: httpx.Response) -> None:
        self._patience = _PATIENCE
        if notice := response.headers.get(NOTICE):
            self._on_notice(notice)

    @asynccontextmanager
    async def stream(self, method: str, path: str, body: Any = None, **options: Any) -> AsyncIterator[httpx.Response]:
        pauses = self._pauses()
        while True:
            request = self._request(method, path, body, options)
            outcome: httpx.Response | Exception
            try:
                outcome = response = await self._async.send(request, stream=True)
                self._heard(response)
                if response.status_code < 300:
                    break
                await response.aread()
            except httpx.TransportError as error:
                outcome = error
            failure, may_repeat = self._failure(request, outcome)
            if not may_repeat or (pause := next(pauses, None)) is None:
                raise failure
            await anyio.sleep(pause)
        try:
            yield response
        except (httpx.TransportError, *_BROKEN) as error:
            raise self.lost(error) from None
        finally:
            with anyio.CancelScope(shield=True):
                await response.aclose()

    @contextmanager
    def stream_blocking(
        self, method: str, path: str, body: Any = None, *, before: Callable[[], object] = bool, **options: Any
    ) -> Iterator[httpx.Response]:
        """`before` is called ahead of each attempt, to rewind what is sent."""
        pauses = self._pauses()
        while True:
            before()
            request = self._request(method, path, body, options)
            outcome: httpx.Response | Exception
            try:
                outcome = response = self._blocking.send(request, stream=True)
                self._heard(response)
                if response.status_code < 300:
                    break
                response.read()
            except httpx.TransportError as error:
                outcome = error
            failure, may_repeat = self._failure(request, outcome)
            if not may_repeat or (pause := next(pauses, None)) is None:
                raise failure
            time.sleep(pause)
        try:
            yield response
        except httpx.TransportError as error:
            raise self.lost(error) from None
        finally:
            response.close()

    async def ask(self, method: str, path: str, body: Any = None, **options: Any) -> Any:
        content = bytearray()
        async with self.stream(method, path, body, **options) as response:
            async for piece in response.aiter_bytes():
                _add(content, piece)
        return parsed(content)

    def ask_blocking(self, method: str, path: str, body: Any = None, **options: Any) -> Any:
        content = bytearray()
        with self.stream_blocking(method, path, body, **options) as response:
            for piece in response.iter_bytes():
                _add(content, piece)
        return parsed(content)

    @asynccontextmanager
    async def socket(self, path: str) -> AsyncIterator[WebSocket]:
        async with self.stream("GET", path, headers=upgrade_headers()) as response:
            if response.status_code != 101:
                raise BackendError(f"{self._host} did not open a WebSocket. Let its reverse proxy pass them on.")
            stream = response.extensions["network_stream"]
            yield WebSocket(lambda: stream.read(1 << 16), stream.write)


def _add(content: bytearray, piece: bytes) -> None:
    content += piece
    if len(content) > _MAX_ANSWER:
        raise BackendError(f"The server's answer is over {_MAX_ANSWER >> 20} MiB. Ask for less.")


def parsed(content: bytes | bytearray | str) -> Any:
    try:
        return json.loads(content) if content else None
    except (ValueError, RecursionError):
        raise BackendError("The answer is not JSON. Check that the address is that of a sandbox server.") from None


async def lines(response: httpx.Response) -> AsyncIterator[Any]:
    """Of JSON. `aiter_lines` would also split at characters that JSON leaves as they are."""
    line = bytearray()
    async for piece in response.aiter_bytes():
        *ends, rest = piece.split(b"\n")
        for end in ends:
            yield parsed(line + end)
            line.clear()
        _add(line, rest)

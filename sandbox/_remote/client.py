"""Requests to a server. One is repeated only if it changes nothing, or is known not to have begun."""

import json
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any, NoReturn
from urllib.parse import urlsplit

import anyio
import httpcore
import httpx
import tenacity

from .._base.errors import BackendError, DeniedError, RequestError, SandboxError, error_from_json
from .._base.text import printable
from .._base.websocket import WebSocket, upgrade_headers
from .silence import SilenceWatch

NOT_BEGUN, NOTICE = "sandbox-not-begun", "sandbox-notice"  # headers
_MAX_OVERDUE_ROUNDS, _FIRST_PATIENCE = 30.0, 2.0  # seconds of trying again; less, while the address may simply be wrong
USUAL_SECONDS = 25.0  # after which an answer is overdue, unless its request has a deadline; a long poll takes 20
_START_SECONDS = 900  # the most that a server which still answers gets beyond that, to pull an image or start a pod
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
_BACKOFF = tenacity.wait_exponential(multiplier=0.05, max=1)


class _RepeatableError(Exception):
    """A request has failed, and may be sent again."""

    def __init__(self, failure: SandboxError) -> None:
        self.failure = failure


def _give_up(state: tenacity.RetryCallState) -> NoReturn:
    assert state.outcome is not None
    error = state.outcome.exception()
    assert isinstance(error, _RepeatableError)
    raise error.failure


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
            "timeout": _timeout(USUAL_SECONDS),
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=16, keepalive_expiry=30),
            "verify": parts.scheme == "https" and httpx.create_ssl_context(),  # loading the authorities is slow
        }
        self._async, self._blocking = httpx.AsyncClient(**options), httpx.Client(**options)
        self.silence = SilenceWatch(self._host, self._async, self._blocking, self._cheap_address)
        self._root, self._patience = url, _FIRST_PATIENCE
        self.is_closed = False

    def _cheap_address(self) -> str:
        """The sandbox's own, once there is one, so that the answer comes from the replica that holds it."""
        return f"{self._root}/healthz" if self.base == self._root else self.base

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

    def _retries(self) -> dict[str, Any]:
        """The settings for tenacity, which are the same for a blocking request."""
        return {
            "retry": tenacity.retry_if_exception_type(_RepeatableError),
            "wait": _BACKOFF,
            "stop": tenacity.stop_after_delay(self._patience),
            "retry_error_callback": _give_up,
        }

    def _error(self, request: httpx.Request, outcome: httpx.Response | Exception) -> Exception:
        failure, may_repeat = self._failure(request, outcome)
        return _RepeatableError(failure) if may_repeat else failure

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
        self._patience = _MAX_OVERDUE_ROUNDS
        if notice := response.headers.get(NOTICE):
            self._on_notice(notice)

    async def _send(self, method: str, path: str, body: Any, options: dict[str, Any]) -> httpx.Response:
        """One attempt."""
        request = self._request(method, path, body, options)
        try:
            response = await self._async.send(request, stream=True)
            self._heard(response)
            if response.status_code < 300:
                return response
            await response.aread()
        except httpx.TransportError as error:
            raise self._error(request, error) from None
        raise self._error(request, response)

    def _send_blocking(self, method: str, path: str, body: Any, options: dict[str, Any]) -> httpx.Response:
        request = self._request(method, path, body, options)
        try:
            response = self.silence.call_due_in(USUAL_SECONDS, partial(self._blocking.send, request, stream=True))
            self._heard(response)
            if response.status_code < 300:
                return response
            response.read()
        except httpx.TransportError as error:
            raise self._error(request, error) from None
        raise self._error(request, response)

    @asynccontextmanager
    async def stream(self, method: str, path: str, body: Any = None, **options: Any) -> AsyncIterator[httpx.Response]:
        retrying = tenacity.AsyncRetrying(sleep=anyio.sleep, **self._retries())
        response: httpx.Response = await retrying(self._send, method, path, body, options)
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

        def attempt() -> httpx.Response:
            before()
            return self._send_blocking(method, path, body, options)

        response = tenacity.Retrying(**self._retries())(attempt)
        try:
            yield response
        except httpx.TransportError as error:
            raise self.lost(error) from None
        finally:
            response.close()

    async def ask(
        self, method: str, path: str, body: Any = None, *, seconds: float = USUAL_SECONDS, **options: Any
    ) -> Any:
        """The answer is overdue after `seconds`."""
        content = bytearray()
        with self.silence.due_in(seconds):
            async with self.stream(method, path, body, timeout=_timeout(seconds), **options) as response:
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
        async with AsyncExitStack() as stack:
            with self.silence.due_in(USUAL_SECONDS):
                response = await stack.enter_async_context(self.stream("GET", path, headers=upgrade_headers()))
            if response.status_code != 101:
                raise BackendError(f"{self._host} did not open a WebSocket. Let its reverse proxy pass them on.")
            stream = response.extensions["network_stream"]
            yield WebSocket(lambda: stream.read(1 << 16), stream.write)


def _timeout(seconds: float) -> httpx.Timeout:
    return httpx.Timeout(seconds + _START_SECONDS, connect=10)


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

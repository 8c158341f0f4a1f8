"""E2B's forms on the wire: its errors, and calls in the Connect protocol with JSON."""

import base64
import json
import struct
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ... import SandboxError
from ..bodies import parsed
from ..problems import Refusal, as_json, as_refusal, invalid
from ..routes.common import fleet_of
from ..streaming import Streamed, Write, beating
from .users import Acting

Json = dict[str, Any]
Say = Callable[[Json], Awaitable[None]]
_Model = TypeVar("_Model", bound="Message")
_ENVELOPE, _LAST = struct.Struct(">BI"), 2
_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    408: "deadline_exceeded",
    409: "failed_precondition",
    413: "failed_precondition",  # The SDKs answer resource_exhausted with "try again later", which would not help.
    429: "resource_exhausted",
    502: "unavailable",
    503: "unavailable",
}


def _storable(text: str) -> str:
    if b"\0" in text.encode():  # Half a surrogate pair raises here too.
        raise ValueError("it has a NUL character")
    return text


Text = Annotated[str, AfterValidator(_storable)]


class Message(BaseModel):
    """A field that a later SDK adds is refused, since ignoring it could be a silent failure."""

    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", allow_inf_nan=False, val_json_bytes="base64")


class Options(Message, extra="allow"):
    """The body of a request to the API. What it does not name is refused if it asks for anything."""

    def require_known(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if value:
                raise unsupported(repr(name[:100].encode(errors="replace").decode()))


def unsupported(what: str, remedy: str = "Leave it out.") -> Refusal:
    return Refusal(400, "unsupported", f"This server does not support {what}. {remedy}")


def _is_absent(refusal: Refusal) -> bool:
    return refusal.code in ("no_such_sandbox", "paused", "stopped")


def _problem(refusal: Refusal) -> Json:
    if _is_absent(refusal):  # the SDKs look for these words
        is_gone = refusal.code == "no_such_sandbox"
        cause = "The sandbox was killed or reached its end of life." if is_gone else refusal.detail
        return {"code": "unavailable", "message": f"The sandbox was not found. {cause}"}
    code = "already_exists" if refusal.code == "already_exists" else _CODES.get(refusal.status_code, "internal")
    return {"code": code, "message": refusal.detail}


def answer(refusal: Refusal, *, is_control: bool, is_call: bool) -> Response:
    status, problem = refusal.status_code, {"message": refusal.detail}
    if not is_control:
        status, problem = 502 if _is_absent(refusal) else status, _problem(refusal)
    body = problem if is_call and status != 502 else problem | {"code": status}
    return Response(json.dumps(body), status, refusal.headers, "application/json")


def _user_in(request: Request) -> str | None:
    """A call names its user as Basic authentication does, with no password."""
    scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return None
    return decoded(encoded).partition(b":")[0].decode(errors="replace")


def when(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat()


def decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text + "==", altchars=b"-_")
    except ValueError:
        raise invalid("Bytes are sent in base64.") from None


def _read(request: Request, kind: type[_Model], untrusted: bytes) -> _Model:
    if "json" not in request.headers.get("content-type", ""):
        raise unsupported("binary Protobuf", "Use the JSON encoding, as the SDKs do.")
    try:
        return kind.model_validate(parsed(untrusted, fleet_of(request).settings.limits))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))[:100]
        is_unknown = first["type"] == "extra_forbidden"
        raise (unsupported(repr(where)) if is_unknown else invalid(f"{where}: {first['msg']}.")) from None


def _route(path: str, endpoint: Callable[[Request], Awaitable[Response]], method: Literal["GET", "POST"]) -> Route:
    name = f"e2b{path.rpartition('.')[0] or path}".replace("/", "_")

    async def counted(request: Request) -> Response:
        request.scope["counted_as"] = name
        return await endpoint(request)

    return Route(path, counted, methods=[method])


get, post = partial(_route, method="GET"), partial(_route, method="POST")


def unary(path: str, kind: type[_Model], work: Callable[[Acting, _Model], Awaitable[Json | None]]) -> Route:
    async def endpoint(request: Request) -> Response:
        asked = _read(request, kind, await request.body())
        return as_json(await work(Acting(request.scope["hosted"], _user_in(request)), asked) or {})

    return post(path, endpoint)


def streaming(
    path: str, kind: type[_Model], work: Callable[[Acting, _Model, Say, float | None], Awaitable[None]], beat: Json
) -> Route:
    """`work` is also given the call's deadline, in seconds."""

    async def endpoint(request: Request) -> Response:
        body = await request.body()

        async def produce(write: Write) -> None:
            has_begun = False

            async def keep_alive() -> None:
                if has_begun:  # The SDKs fail if the first message is not that of the start.
                    await say(beat)

            async def say(message: Json, flags: int = 0) -> None:
                nonlocal has_begun
                has_begun = True
                data = json.dumps(message).encode()
                await write(_ENVELOPE.pack(flags, len(data)) + data)

            try:
                if body[: _ENVELOPE.size] != _ENVELOPE.pack(0, max(len(body) - _ENVELOPE.size, 0)):
                    raise invalid("The body is not one uncompressed Connect message.")
                asked, limit = (
                    _read(request, kind, body[_ENVELOPE.size :]),
                    request.headers.get("connect-timeout-ms", ""),
                )
                seconds = int(limit) / 1000 if limit.isascii() and limit.isdecimal() and len(limit) <= 10 else 0
                async with beating(keep_alive):
                    await work(Acting(request.scope["hosted"], _user_in(request)), asked, say, seconds or None)
            except (SandboxError, Refusal) as error:
                await say({"error": _problem(as_refusal(error))}, _LAST)
            else:
                await say({}, _LAST)

        return Streamed(produce, "application/connect+json")

    return post(path, endpoint)


def deadline_passed() -> Refusal:
    return Refusal(408, "timeout", "The call's deadline has passed")

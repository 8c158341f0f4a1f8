"""Failures as HTTP answers."""

import json
import logging

from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.responses import Response

from .. import BackendError, DeniedError, RequestError, SandboxError
from .._base.errors import error_to_json

log = logging.getLogger("sandbox.server")
NOT_BEGUN = "sandbox-not-begun"  # a header: the request has changed nothing, and may succeed if it is sent again
_STATUS_OF_CODE = {"not_found": 404, "no_checkpoint": 404, "too_large": 413, "disk_full": 413}
_STATUS_OF_CLASS = {RequestError: 400, DeniedError: 403, BackendError: 503}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class Problem(BaseModel):
    error: str = Field(description="A stable code")
    message: str
    kind: str | None = Field(None, description="The class of the Python library's error")
    errno: int | None = Field(None, description="The system's number, for an error about a file")


class Refusal(HTTPException):
    """The server's own. FastAPI lets only an HTTPException out of the reading of a body."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(status, message, _HEADERS.get(status))
        self.code = code
        self.fields: dict[str, object] = {"error": code, "message": message}

    def not_begun(self) -> "Refusal":
        self.headers = {**(self.headers or {}), NOT_BEGUN: "true"}
        return self


def too_large(what: str, limit: int, name: str) -> Refusal:
    return Refusal(413, "too_large", f"{what} is over the limit of {limit:,} ({name}). Transfer it in parts.")


def invalid(message: str) -> Refusal:
    return Refusal(400, "invalid_arguments", message)


def gone() -> Refusal:
    return Refusal(404, "no_such_sandbox", "There is no such sandbox: it may have been deleted, or have expired.")


def needs_the_tenant() -> Refusal:
    return Refusal(403, "sandbox_token", "A sandbox's own token only works inside it. Use the tenant's token.")


def shutting_down() -> Refusal:
    return Refusal(503, "shutting_down", "The server is shutting down. Try again; the sandbox's files are kept.")


def not_held() -> Refusal:
    return Refusal(503, "changing_hands", "The sandbox is passing to another replica. Try again; its files are kept.")


def as_refusal(error: SandboxError | HTTPException) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        refusal = Refusal(error.status_code, "invalid_request", f"{error.detail}. /openapi.json describes the routes.")
        refusal.headers = error.headers
        return refusal
    message = str(error)
    if error.code == "no_checkpoint":  # the library's remedy is a command line
        message = "No checkpoint was found. Take one first, with `checkpoint()` or POST …/checkpoints."
    elif error.code == "records_unavailable":  # the cause names the operator's hosts
        log.error("records failed", extra={"reason": message})
        message = "The server cannot reach its records. Try again; its log has the cause."
    refusal = Refusal(_STATUS_OF_CODE.get(error.code) or _STATUS_OF_CLASS.get(type(error), 409), error.code, message)
    refusal.fields = error_to_json(error) | refusal.fields
    return refusal


def as_json(value: object, status: int = 200) -> Response:
    """In ASCII, which can also carry a file's name that is not UTF-8."""
    return Response(json.dumps(value), status, media_type="application/json")


def answer(refusal: Refusal) -> Response:
    return Response(json.dumps(refusal.fields), refusal.status_code, refusal.headers, "application/json")

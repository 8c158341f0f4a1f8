"""Failures as HTTP answers."""

import json

from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.responses import Response

from .. import BackendError, DeniedError, RequestError, SandboxError

_STATUS_OF_CODE = {"not_found": 404, "no_checkpoint": 404, "too_large": 413, "disk_full": 413}
_STATUS_OF_CLASS = {RequestError: 400, DeniedError: 403, BackendError: 503}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class Problem(BaseModel):
    error: str = Field(description="A stable code")
    message: str


class Refusal(HTTPException):
    """The server's own. FastAPI lets only an HTTPException out of the reading of a body."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(status, message, _HEADERS.get(status))
        self.code = code


def too_large(what: str, limit: int, name: str) -> Refusal:
    return Refusal(413, "too_large", f"{what} is over the limit of {limit:,} ({name}). Transfer it in parts.")


def as_refusal(error: SandboxError | HTTPException) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        refusal = Refusal(error.status_code, "invalid_request", f"{error.detail}. /openapi.json describes the routes.")
        refusal.headers = error.headers
        return refusal
    status = _STATUS_OF_CODE.get(error.code) or _STATUS_OF_CLASS.get(type(error), 409)
    if error.code == "no_checkpoint":  # the library's remedy is a command line
        return Refusal(
            status,
            error.code,
            "No checkpoint was found. GET …/checkpoints lists them; POST takes one.",
        )
    return Refusal(status, error.code, str(error))


def answer(refusal: Refusal) -> Response:
    body = json.dumps({"error": refusal.code, "message": refusal.detail})
    return Response(body, refusal.status_code, refusal.headers, "application/json")

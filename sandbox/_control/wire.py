"""What crosses a control connection: the supervisor's frames, all on channel 0. No I/O.

    client                                owner
    HELLO {version, id}        ──▶
                               ◀──        READY {what is needed to join}
    REQUEST {method, arguments} ──▶
    DATA, END, RESIZE, ANSWER  ◀─▶        DATA, STDERR, CREDIT, EVENT, QUESTION
                               ◀──        RESULT {result} or {error}

A request is sent only after READY. So one whose client gave up on a suspended owner is never carried out later.
A first CREDIT says that the command has started, and wants input.
The owner answers each DATA with a CREDIT once the command has taken it. It can therefore always go on reading, and
sees at once that a client has gone.
"""

import json
from typing import Any

from .._base.errors import BackendError, RequestError, error_from_json
from .._supervisor import frames

Message = dict[str, Any]

VERSION = 1
DATA = frames.DATA
STDERR = frames.STDERR
END = frames.END
CREDIT = frames.CREDIT
RESIZE = frames.RESIZE
HELLO = frames.START
READY = frames.READY
REQUEST = frames.SPAWN
RESULT = frames.EXIT
EVENT = 40  # A record of the journal, or a tool's update.
QUESTION = 41  # For the person at the client, who has been offered as the one to ask.
ANSWER = 42

HEADER_BYTES = frames.HEADER.size
MAX_HELLO = 1000
MAX_PAYLOAD = 256 << 20  # `sandbox call` takes 128 MiB of arguments, which grow by being quoted.
INPUT_CHUNK = 64 << 10
INPUT_WINDOW = 2  # DATA frames without a CREDIT. They fit in the socket's buffer, so sending them never waits.
READY_SECONDS = 10  # An owner answers in a millisecond, unless it is suspended or its event loop is held.


def encode(kind: int, payload: bytes | Message = b"") -> bytes:
    if not isinstance(payload, bytes):
        payload = json.dumps(payload, separators=(",", ":"), default=str).encode()
    if len(payload) > MAX_PAYLOAD:
        raise RequestError(f"A message to or from a running sandbox is over {MAX_PAYLOAD >> 20} MiB. Use a file.")
    return frames.encode(kind, 0, payload)


def kind_and_length(header: bytes, limit: int = MAX_PAYLOAD) -> tuple[int, int]:
    kind, _, length = frames.HEADER.unpack(header)
    if length > limit:
        raise garbled()
    return kind, length


def decode(payload: bytes) -> Message:
    try:
        message = json.loads(payload)
    except (ValueError, RecursionError):
        raise garbled() from None
    if not isinstance(message, dict):
        raise garbled()
    return message


def hello(id: str) -> bytes:
    return encode(HELLO, {"version": VERSION, "id": id})


def result_of(payload: bytes) -> Any:
    """Of a RESULT frame. Raises the owner's error, if it has one."""
    message = decode(payload)
    if "error" in message:
        raise error_from_json(message)
    return message.get("result")


def greeting_of(kind: int, payload: bytes) -> Message:
    """Of the owner's first frame, which may be a refusal."""
    if kind == RESULT:
        result_of(payload)
    if kind != READY:
        raise garbled()
    return decode(payload)


def garbled() -> BackendError:
    return BackendError("A message to or from the running sandbox made no sense. Use one release of sandbox for both.")


def ended() -> BackendError:
    return BackendError("The sandbox has ended. `sandbox ps` lists those that run.", code="closed")


def silent() -> BackendError:
    return BackendError(
        "The sandbox's owner does not answer. If it is suspended, resume it with `fg`. `sandbox ps` has its pid.",
        code="no_answer",
    )

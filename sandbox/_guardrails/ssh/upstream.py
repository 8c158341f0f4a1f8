"""The person's own agent. It gets only messages that this package has put together."""

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from . import wire
from .keys import Key
from .requests import Binding, SignRequest
from .wire import MalformedError, Reader

_MAX_ANSWER_BYTES = 256 << 10  # OpenSSH's own bound.
_ANSWER_SECONDS = 120  # The agent may wait for the person to confirm, or to touch a hardware key.
_FAULTS = (OSError, MalformedError, anyio.IncompleteRead, anyio.BrokenResourceError)


class UnavailableError(Exception):
    """The agent cannot be reached, or does not keep to the protocol."""


async def held_keys(socket_path: str) -> list[Key]:
    reader = Reader(await _ask(socket_path, [wire.LIST_KEYS]))
    found = []
    try:
        if reader.take(1) != wire.KEYS:
            raise MalformedError
        for _ in range(reader.number()):
            blob = reader.string()
            Reader(blob).string()  # Every key starts with its type.
            found.append(Key(blob, reader.string().decode(errors="replace")))
    except MalformedError:
        raise UnavailableError from None
    return found


async def sign(socket_path: str, request: SignRequest, binding: Binding | None) -> bytes | None:
    """The agent's answer, or None if it declines. One that knows of no bindings may still sign."""
    messages = [request.message()]
    if binding is not None:
        messages.insert(0, binding.message())
    answer = await _ask(socket_path, messages)
    return answer if answer.startswith(wire.SIGNATURE) else None


async def _ask(socket_path: str, messages: list[bytes]) -> bytes:
    """Returns the answer to the last message. The connection is new, since a binding lasts as long as one."""
    answer = b""
    try:
        with anyio.fail_after(_ANSWER_SECONDS):
            async with await anyio.connect_unix(socket_path) as stream:
                answers = BufferedByteReceiveStream(stream)
                for message in messages:
                    await wire.send_message(stream, message)
                    answer = await wire.receive_message(answers, _MAX_ANSWER_BYTES)
    except _FAULTS:
        raise UnavailableError from None
    return answer

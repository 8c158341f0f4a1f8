"""The checkpoints of a sandbox on a server."""

from typing import BinaryIO

import anyio.to_thread

from .._checkpoints.types import Checkpoint
from .._engine.interface import History
from .._trees.changes import Change
from .._workspace.distant import checked
from .client import USUAL_SECONDS, Client

_CHUNK = 256 << 10


class RemoteHistory(History):
    def __init__(self, client: Client) -> None:
        self._client = client

    async def checkpoint(self, label: str, include_ignored: bool) -> Checkpoint:
        wanted = {"label": label, "include_ignored": include_ignored}
        return checked(Checkpoint, await self._client.ask("POST", "/checkpoints", wanted))

    async def checkpoints(self) -> list[Checkpoint]:
        return checked(list[Checkpoint], await self._client.ask("GET", "/checkpoints"))

    async def prune_checkpoints(self, keep: int) -> list[Checkpoint]:
        return checked(list[Checkpoint], await self._client.ask("DELETE", "/checkpoints", params={"keep": keep}))

    async def changes(self, since: str | None) -> list[Change]:
        return checked(list[Change], await self._client.ask("GET", "/changes", params=_if_given("since", since)))

    async def write_patch(self, output: BinaryIO, since: str | None) -> None:
        with self._client.silence.due_in(USUAL_SECONDS):
            async with self._client.stream("GET", "/diff", params=_if_given("since", since)) as response:
                async for data in response.aiter_bytes(_CHUNK):
                    await anyio.to_thread.run_sync(output.writelines, [data])

    async def rollback(self, to: str | None) -> Checkpoint:
        return checked(Checkpoint, await self._client.ask("POST", "/rollback", _if_given("to", to)))


def _if_given(name: str, value: str | None) -> dict[str, str]:
    return {} if value is None else {name: value}

"""What another terminal can ask of a running sandbox. Each request goes to the engine, as the owner's own would."""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol

import anyio

from .._base.concurrency import owned_tasks
from .._base.errors import RequestError, SandboxError, error_to_json
from .._base.results import Notice, ToolUpdate, bytes_as_json
from .._commands.journal import Journal, on_behalf_of_another
from .._commands.process import terminal_size
from .._commands.runner import Request
from .._control import wire
from .._control.connection import Connection
from .._tools.context import current_ui
from .interface import Engine
from .questions import Questions
from .visitor import Visitor

if TYPE_CHECKING:
    import socket

_FOLLOW_SECONDS = 0.1  # A follower polls, so that writing a record never has to wake anybody.


class Owner(Protocol):
    policy_file: str | None
    has_closed: anyio.Event

    @property
    def questions(self) -> Questions: ...
    async def stop(self) -> None: ...


class Steering:
    def __init__(self, engine: Engine, journal: Journal, owner: Owner) -> None:
        self._engine = engine
        self._journal = journal
        self._owner = owner
        self._changing_network = anyio.Lock()
        self._methods: dict[str, Callable[..., Awaitable[Any]]] = {
            "describe": self._describe,
            "run": self._run,
            "converse": self._converse,
            "call": self._call,
            "logs": self._logs,
            "allow": self._allow,
            "publish": self._publish,
            "stop": self._stop,
            "questions": self._questions,
            "answer": self._answer,
        }

    async def serve(self, connected: "socket.socket", pid: int) -> None:
        """Whatever a client does, only its own request fails."""
        async with await Connection.over(connected) as connection:
            try:
                answer = {"result": await self._carry_out(Visitor(connection, pid))}
            except SandboxError as error:
                answer = error_to_json(error)
            except Exception as error:
                problem = self._journal.redactor.text(f"The sandbox could not carry out the request: {error!r:.500}")
                answer = error_to_json(RequestError(problem))
            with suppress(RequestError):  # It is too large, and the client finds the connection closed.
                await connection.send(wire.RESULT, answer)

    async def _carry_out(self, visitor: Visitor) -> Any:
        policy = self._engine.policy
        greeting = {"asks": bool(policy.commands.ask), "bash_timeout": policy.bash_timeout}
        await visitor.connection.send(wire.READY, greeting)
        kind, payload = await visitor.connection.receive()
        request = wire.decode(payload)
        method = self._methods.get(str(request.get("method")))
        if kind != wire.REQUEST or method is None:
            raise wire.garbled()
        arguments = request["arguments"]
        if arguments.pop("can_ask", False):
            current_ui.set(visitor)
        on_behalf_of_another.set(True)
        async with owned_tasks() as tasks:
            # When the client goes, this task fails. That cancels the request, and so kills its command.
            tasks.start_soon(visitor.listen)
            return await method(visitor, **arguments)

    async def _record(self, visitor: Visitor, action: str, **fields: Any) -> None:
        """If it cannot be recorded, it does not happen."""
        await self._journal.record_before("control", action=action, pid=visitor.pid, **fields)

    # Joining

    async def _describe(self, visitor: Visitor) -> wire.Message:
        policy = self._engine.policy
        return {
            "enforcement": self._engine.enforcement.model_dump(mode="json"),
            "policy": policy.model_dump(mode="json", include={"bash_timeout", "max_timeout", "network"}),
        }

    async def _run(
        self,
        visitor: Visitor,
        command: str | list[str],
        *,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout: float | None = None,
        user: str | int | None = None,
        has_input: bool = False,
        streams: bool = True,
        captures: bool = False,
    ) -> wire.Message:
        await self._record(visitor, "run")
        told = self._journal.told
        stdin = visitor.input_chunks() if has_input else None
        done = await self._engine.run(
            Request(command, cwd, env, timeout, user=user), stdin, None, visitor.show if streams else None
        )
        left_out = {"notices"} if captures else {"notices", "stdout", "stderr"}
        return {
            "bytes": bytes_as_json(done) if captures else {},
            "done": done.model_dump(exclude=left_out),
            "notices": [_as_data(notice) for notice in self._journal.notices_since(told)],
            "hints": self._engine.hints(done),
        }

    async def _converse(
        self,
        visitor: Visitor,
        command: str | list[str] | None,
        env: dict[str, str],
        size: list[int],
        user: str | int | None = None,
    ) -> wire.Message:
        await self._record(visitor, "shell" if command is None else "run")
        told = self._journal.told
        request = Request(command, None, env, math.inf, terminal_size(*size), user)
        code = await self._engine.converse(request, visitor.input_chunks(), visitor.show, visitor.sizes())
        return {"exit_code": code, "notices": [_as_data(notice) for notice in self._journal.notices_since(told)]}

    async def _call(
        self, visitor: Visitor, name: str | None = None, arguments: Any = None, call_id: str | None = None
    ) -> wire.Message:
        """With no name, it only tells of the tools. A call can change which are offered."""

        async def pass_on(update: ToolUpdate) -> None:
            await visitor.connection.send(wire.EVENT, update.model_dump(mode="json", exclude={"text"}))

        answer: wire.Message = {}
        if name is not None:
            await self._record(visitor, "call")
            result = await self._engine.call(name, arguments, pass_on, call_id)
            answer["result"] = result.model_dump(mode="json", exclude={"text"})
        inventory = self._engine.inventory
        answer["pending_actions"] = inventory.pending_actions
        answer["tools"] = [
            {
                "name": status.tool.name,
                "description": status.tool.description,
                "schema": status.tool.input_schema,
                "label": status.tool.label,
                "read_only": status.tool.read_only,
                "status": [status.source, status.state, status.reason, status.runs],
            }
            for status in inventory.tools.values()
        ]
        return answer

    # Seeing

    async def _logs(self, visitor: Visitor, follow: bool) -> None:
        """A slow reader holds up only this task. It is told how many records it has missed."""
        seen = 0
        while True:
            is_last = not follow or self._owner.has_closed.is_set()
            records, seen = self._journal.recent.since(seen)
            for record in records:
                await visitor.connection.send(wire.EVENT, record)
            if is_last:
                return
            with anyio.move_on_after(_FOLLOW_SECONDS):
                await self._owner.has_closed.wait()

    async def _questions(self, visitor: Visitor) -> list[wire.Message]:
        waiting = self._owner.questions.waiting.values()
        return [{"number": each.number, "command": each.command, "reason": each.reason} for each in waiting]

    # Steering

    async def _allow(self, visitor: Visitor, hosts: list[str], save: bool) -> wire.Message:
        await self._record(visitor, "allow", hosts=hosts, save=save)
        async with self._changing_network:  # Or one of two clients would undo the other's change.
            allowed = self._engine.policy.network
            wanted = list(allowed) if isinstance(allowed, tuple) else []
            for host in hosts:
                if host not in wanted:
                    wanted.append(host)
            # Half a change must not be left behind by a client that goes.
            with anyio.CancelScope(shield=True):
                await self._engine.set_network(wanted)
        return {"network": self._engine.policy.network, "policy_file": self._owner.policy_file}

    async def _publish(self, visitor: Visitor, port: int, host_port: int) -> str:
        await self._record(visitor, "publish", port=port, host_port=host_port)
        shares_loopback = self._engine.policy.network == "open" and self._engine.enforcement.backend == "local"
        if shares_loopback and host_port == port:
            return f"http://127.0.0.1:{port}"
        return (await self._engine.forward(port, host_port)).url

    async def _answer(self, visitor: Visitor, number: int, approved: bool) -> None:
        await self._record(visitor, "answer", number=number, approved=approved is True)
        self._owner.questions.answer(number, approved is True)

    async def _stop(self, visitor: Visitor) -> None:
        """A log that cannot be written is no reason to let a sandbox go on."""
        self._journal.record_after("control", action="stop", pid=visitor.pid)
        self._journal.notify(f"The sandbox was stopped from outside, by process {visitor.pid}.")
        await self._owner.stop()
        await self._owner.has_closed.wait()


def _as_data(notice: str) -> wire.Message:
    if isinstance(notice, Notice):
        return {"text": notice, "code": notice.code, "details": notice.details}
    return {"text": notice, "code": "", "details": {}}

"""The agent that commands speak to. It answers a listing itself, and passes on only what it has checked."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import anyio
import anyio.to_thread
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from ..._base.errors import SandboxError
from ..._policy.allow_list import AllowList
from . import requests, upstream, wire
from .keys import Key, fingerprint
from .known_hosts import KnownHosts
from .requests import Binding, RefusalError, SignRequest
from .wire import MalformedError, Reader

MAX_CONNECTIONS = 32  # ssh keeps one only until it has logged in.
_MAX_MESSAGE_BYTES = 32 << 10  # A login with the largest RSA keys has about 5 KiB.
_MAX_MESSAGES = 64  # On one connection. A login takes three, and one more for each further key.
_IDLE_SECONDS = 120  # As long as sshd waits for a login.
_MAX_USER_BYTES = 256  # A command chooses the name, which must not fill the log.
_CLIENT_FAULTS = (TimeoutError, anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError)


class Use(NamedTuple):
    """The fields of the audit log's `ssh_agent` record. One that the person's agent declines has a second."""

    action: str = "other"  # Or "list", "bind", "sign" (for git) or "login".
    allowed: bool = False
    key: str | None = None  # A fingerprint, as is `host_key`.
    host_key: str | None = None
    host: str | None = None
    user: str | None = None
    notice: str | None = None


class FilteringAgent(NamedTuple):
    """Listens on nothing. Its owner hands it each connection that arrives from the sandbox."""

    socket_path: str  # Of the person's agent.
    keys: Sequence[Key]
    allow_list: AllowList | None
    read_known_hosts: Callable[[], KnownHosts]  # It blocks.
    report: Callable[[Use], Awaitable[None]]  # If it raises `SandboxError`, the use is refused.

    async def serve(self, client: ByteStream) -> None:
        """Handle one connection to its end, and close it."""
        async with client:
            with suppress(*_CLIENT_FAULTS):
                await _Conversation(self, client).run()


class _Conversation:
    def __init__(self, agent: FilteringAgent, client: ByteStream) -> None:
        self._agent = agent
        self._client = client
        self._binding: Binding | None = None
        self._use = Use()  # What is known of the current request, so that a refusal at any step can name it.

    async def run(self) -> None:
        """Any refusal ends the connection, so that one whose binding was refused cannot go on as an unbound one."""
        messages = BufferedByteReceiveStream(self._client)
        try:
            for _ in range(_MAX_MESSAGES):
                with anyio.fail_after(_IDLE_SECONDS):
                    message = await wire.receive_message(messages, _MAX_MESSAGE_BYTES)
                await self._send(await self._answer(Reader(message)))
                self._use = Use()
            raise RefusalError(f"one connection carries at most {_MAX_MESSAGES} requests. Connect anew.")
        except MalformedError:
            await self._refuse("it is malformed or too long. Use OpenSSH's own programs.")
        except RefusalError as refusal:
            await self._refuse(str(refusal))

    async def _send(self, message: bytes) -> None:
        with anyio.fail_after(_IDLE_SECONDS):
            await wire.send_message(self._client, message)

    async def _report_refusal(self, reason: str) -> None:
        notice = f"A request to the ssh agent was refused: {reason}"
        with suppress(SandboxError):  # The refusal stands even if it cannot be recorded.
            await self._agent.report(self._use._replace(notice=notice))

    async def _refuse(self, reason: str) -> None:
        await self._report_refusal(reason)
        await self._send(wire.FAILURE)

    async def _report_allowed(self) -> None:
        try:
            await self._agent.report(self._use._replace(allowed=True))
        except SandboxError:
            raise RefusalError("it could not be recorded in the audit log. Tell the operator.") from None

    async def _answer(self, reader: Reader) -> bytes:
        kind = reader.take(1)
        if kind == wire.LIST_KEYS:
            reader.expect_end()
            return await self._list_keys()
        if kind == wire.EXTENSION:
            return await self._bind(reader)
        if kind == wire.SIGN:
            return await self._sign(requests.read_sign_request(reader))
        raise RefusalError(
            "commands cannot add, remove or lock the person's keys. For keys of your own, start another `ssh-agent`."
        )

    async def _list_keys(self) -> bytes:
        self._use = Use("list")
        await self._report_allowed()
        rows = [wire.strings(key.blob, key.comment.encode()) for key in self._agent.keys]
        return wire.KEYS + wire.number(len(rows)) + b"".join(rows)

    async def _bind(self, reader: Reader) -> bytes:
        """The host is judged only when a signature is wanted, since the allow-list may change until then."""
        self._use = Use("bind")
        if self._binding is not None:
            raise RefusalError("this connection is bound to a session already. Connect anew.")
        # A command chooses the key, and so how long the check of its signature takes.
        self._binding = await anyio.to_thread.run_sync(requests.read_binding, reader)
        return wire.SUCCESS

    async def _sign(self, request: SignRequest) -> bytes:
        name = fingerprint(request.key)
        self._use = Use("sign" if request.is_sshsig else "login", key=name)
        if not any(key.blob == request.key for key in self._agent.keys):
            raise RefusalError(f'the key is not lent. The operator can add "{name}" to ssh_agent in the policy.')
        if request.is_sshsig:
            requests.require_git_signature(request)
            await self._report_allowed()
            return await self._pass_on(request, None)

        login = requests.read_login(request, self._binding)
        user = login.user[:_MAX_USER_BYTES].decode(errors="replace")
        self._use = self._use._replace(user=user, host_key=fingerprint(login.binding.host_key))
        self._use = self._use._replace(host=await self._allowed_host(login.binding))
        await self._report_allowed()
        answer = await self._pass_on(request, login.binding)
        await self._allowed_host(login.binding)  # The list may have changed while the agent waited for the person.
        return answer

    async def _allowed_host(self, binding: Binding) -> str:
        """The allowed host that the bound key belongs to."""
        if self._agent.allow_list is None:
            raise RefusalError(
                "a lent key logs in only to hosts on an allow-list, and the policy has none. "
                'The operator can set one, such as network = ["git.example.com:22"].'
            )
        entries = self._agent.allow_list.entries
        allowed = await anyio.to_thread.run_sync(lambda: self._agent.read_known_hosts().allowed(entries))
        for target, key in allowed:
            if key == binding.host_key:
                return target.authority()
        raise RefusalError(
            f"the person's known_hosts gives the server's key ({fingerprint(binding.host_key)}) for no allowed host. "
            "They can connect to it once outside, and allow it by its full name with `sandbox allow HOST:PORT`."
        )

    async def _pass_on(self, request: SignRequest, binding: Binding | None) -> bytes:
        try:
            answer = await upstream.sign(self._agent.socket_path, request, binding)
        except upstream.UnavailableError:
            raise RefusalError("the person's agent does not answer. They can check it with `ssh-add -l`.") from None
        if answer is None:
            # The connection goes on, since ssh may try another lent key.
            await self._report_refusal(
                "the person's agent declined. They can unlock it, add the key again with `ssh-add`, or confirm its use."
            )
            return wire.FAILURE
        return answer

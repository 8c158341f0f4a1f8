"""Lends keys to one sandbox: finds them, sets ssh and git up inside, and serves the agent's socket there.

`_guardrails.ssh` decides what is signed. Nothing that is set up here enforces anything.
"""

import functools
import os
from contextlib import suppress
from typing import Self

import anyio
import anyio.to_thread

from .._backends.link import Link
from .._backends.plan import Boundary, Plan
from .._backends.tunnel import Tunnel
from .._base.errors import BackendError, PolicyError
from .._git.disk import Disk
from .._guardrails.ssh import keys, upstream
from .._guardrails.ssh.agent import MAX_CONNECTIONS, FilteringAgent, Use
from .._guardrails.ssh.keys import Key
from .._guardrails.ssh.known_hosts import KnownHosts
from .._policy.allow_list import AllowList, Follower
from .._policy.grants import is_public_key_file
from .._supervisor import frames
from . import ssh_setup
from .journal import Journal

_KNOWN_HOSTS_FILES = (
    "~/.ssh/known_hosts",
    "~/.ssh/known_hosts2",
    "/etc/ssh/ssh_known_hosts",
    "/etc/ssh/ssh_known_hosts2",
)
_MAX_KNOWN_HOSTS_BYTES = 32 << 20  # That is about a hundred thousand hosts.
_REREAD_SECONDS = 1  # How soon a running command knows a host that the person has just connected to.
_ANSWER_SECONDS = 2  # The supervisor answers at once. One that does not must not hold up the operator.


class LentKeys:
    """It outlives each supervisor, so that a restart lends the same keys."""

    def __init__(self, plan: Plan, socket_path: str, lent: list[Key], journal: Journal) -> None:
        self._plan = plan
        self._journal = journal
        self._agent = FilteringAgent(socket_path, lent, plan.allow_list, self._read_known_hosts, self._report)
        # The file is read often and changes seldom, so the last result is kept.
        self._allowed_lines = functools.lru_cache(maxsize=1)(_allowed_lines)
        self._known_inside = b""
        self._updating = anyio.Lock()

    @classmethod
    async def find(cls, plan: Plan, journal: Journal) -> Self:
        """Raises `PolicyError` unless the person's agent has each key that the policy names."""
        socket_path = await anyio.to_thread.run_sync(_agent_socket, plan)
        try:
            held = await upstream.held_keys(socket_path)
        except upstream.UnavailableError:
            raise PolicyError(
                f"ssh_agent: no agent answers at {socket_path}. Start one, and check it with `ssh-add -l`."
            ) from None
        lent = []
        for name in plan.policy.ssh_agent:
            if is_public_key_file(name):
                lent.append(await anyio.to_thread.run_sync(_key_of_file, name, held, plan))
            else:
                lent.append(keys.find(name, held))
        return cls(plan, socket_path, list(dict.fromkeys(lent)), journal)

    def provision(self, boundary: Boundary) -> None:
        """Call it when the supervisor's other settings are complete. It blocks."""
        self._known_inside = self._known_hosts_now()
        ssh_setup.provision(boundary, self._plan, self._agent.keys, self._known_inside, self._journal.notify)

    async def serve(self, link: Link) -> None:
        """Serve each connection to the agent's socket, until cancelled."""
        while link.ready_payload is None:
            await link.changed.wait()
        slots = anyio.Semaphore(MAX_CONNECTIONS)
        async with anyio.create_task_group() as tasks:
            if self._plan.allow_list is not None:
                tasks.start_soon(self._keep_known_hosts, link, self._plan.allow_list)
            with suppress(BackendError):  # The link has failed, and this task is about to be cancelled.
                while True:
                    # The supervisor accepts only when asked, so further clients wait in the kernel's backlog.
                    await slots.acquire()
                    channel = link.open(frames.ACCEPT_AGENT, None)
                    await channel.receive()
                    tasks.start_soon(self._serve_connection, Tunnel(channel), slots)

    async def _serve_connection(self, client: Tunnel, slots: anyio.Semaphore) -> None:
        try:
            await self._agent.serve(client)
        finally:
            slots.release()

    async def _report(self, use: Use) -> None:
        if use.notice:
            self._journal.notify(use.notice)
        await self._journal.record_before("ssh_agent", **use._asdict())

    # The hosts' keys

    async def _keep_known_hosts(self, link: Link, allow_list: AllowList) -> None:
        """ssh inside knows the allowed hosts, and learns of no other that the person has been to."""
        update = functools.partial(self._update_known_hosts, link)
        # There is nothing to enforce, since the agent reads the list at each login.
        with allow_list.followed_by(Follower(enforce=lambda: None, announce=update)):
            while True:
                await update()
                if link.alive:
                    await anyio.sleep(_REREAD_SECONDS)
                else:
                    await link.became_busy.wait()

    async def _update_known_hosts(self, link: Link) -> None:
        async with self._updating:
            content = await anyio.to_thread.run_sync(self._known_hosts_now)
            if content == self._known_inside:
                return
            with suppress(BackendError):  # If the link has failed, the next supervisor is furnished afresh.
                channel = link.open(frames.SET_KNOWN_HOSTS, content)
                self._known_inside = content
                try:
                    with anyio.move_on_after(_ANSWER_SECONDS):
                        await channel.receive()
                finally:
                    channel.release()

    def _known_hosts_now(self) -> bytes:
        if self._plan.allow_list is None:
            return b""
        return self._allowed_lines(_persons_known_hosts(self._plan), self._plan.allow_list.entries)

    def _read_known_hosts(self) -> KnownHosts:
        return KnownHosts(_persons_known_hosts(self._plan))


def _allowed_lines(known_hosts: bytes, entries: tuple[str, ...]) -> bytes:
    return b"".join(each.line() for each in KnownHosts(known_hosts).allowed(entries))


def _is_out_of_reach(path: str, plan: Plan) -> bool:
    """Whether no command can change this file, or where the path leads."""
    return plan.is_trusted_path(path) and not plan.can_write(os.path.realpath(path))


def _persons_known_hosts(plan: Plan) -> bytes:
    """A command that could write one of these files could give an allowed name its accomplice's key."""
    paths = [os.path.expanduser(name) for name in _KNOWN_HOSTS_FILES]
    trusted = [path for path in paths if _is_out_of_reach(path, plan)]
    return b"\n".join(Disk().read(path, _MAX_KNOWN_HOSTS_BYTES) or b"" for path in trusted)


def _agent_socket(plan: Plan) -> str:
    given = os.environ.get("SSH_AUTH_SOCK")
    if not given:
        raise PolicyError(
            "ssh_agent: SSH_AUTH_SOCK is not set, so there is no agent whose keys could be lent. "
            'Run `eval "$(ssh-agent)"` and `ssh-add` first, or remove ssh_agent from the policy.'
        )
    path = os.path.abspath(given)
    if not _is_out_of_reach(path, plan):
        raise PolicyError(
            f"ssh_agent: commands could reach your agent itself at {path}, with all its keys. "
            "Keep its socket outside the workspace and filesystem.writable."
        )
    return path


def _key_of_file(name: str, held: list[Key], plan: Plan) -> Key:
    path = os.path.expanduser(name)
    if not _is_out_of_reach(path, plan):
        raise PolicyError(
            f"ssh_agent: commands could change {path}, and so choose the key. Name the key by its fingerprint."
        )
    blob = ssh_setup.read_public_key(path)
    if blob is None:
        raise PolicyError(f"ssh_agent: {path} is missing, or holds no public key. Correct the path.")
    for key in held:
        if key.blob == blob:
            return key
    raise PolicyError(f"ssh_agent: your agent does not have the key of {path}. Load it with `ssh-add`.")

"""Makes, resumes and deletes sessions."""

import os
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Self

from agents.sandbox.manifest import Manifest
from agents.sandbox.session import SandboxSession, SandboxSessionState
from agents.sandbox.session.sandbox_client import BaseSandboxClient, BaseSandboxClientOptions
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot

from ... import RequestError, Sandbox, SandboxPolicy
from .session import Session, State, require_possible


class WorkspaceSandboxClientOptions(BaseSandboxClientOptions):
    """`exposed_ports` are those that `resolve_exposed_port` may forward to this machine's loopback."""

    type: Literal["workspace_sandbox"] = "workspace_sandbox"
    exposed_ports: tuple[int, ...] = ()


class WorkspaceSandboxClient(BaseSandboxClient[WorkspaceSandboxClientOptions | None]):
    """Gives each session a sandbox of its own, with no directory of the host.

    Args:
        policy: As for `Sandbox`.
        options: As for `Sandbox`, such as `approve`.

    Example:
        config = RunConfig(sandbox=SandboxRunConfig(client=WorkspaceSandboxClient("task.toml")))
    """

    backend_id = "workspace_sandbox"
    supports_default_options = True

    def __init__(self, policy: SandboxPolicy | str | os.PathLike[str] | None = None, **options: Any) -> None:
        # The policy is read once, so a mistake shows now, and a later change to its file has no effect.
        self._new_box: Callable[[], Sandbox] = partial(Sandbox, None, Sandbox(None, policy).policy, **options)

    @classmethod
    def remote(cls, url: str, *, token: str, policy: str | None = None, **options: Any) -> Self:
        """A client whose sandboxes are on a server. The arguments are those of `Sandbox.remote`."""
        client = cls()
        client._new_box = partial(Sandbox.remote, url, token=token, policy=policy, **options)
        return client

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: WorkspaceSandboxClientOptions | None = None,
    ) -> SandboxSession:
        session_id = uuid.uuid4()
        state = State(
            session_id=session_id,
            manifest=manifest or Manifest(),
            snapshot=resolve_snapshot(snapshot, str(session_id)),
            exposed_ports=options.exposed_ports if options else (),
        )
        return self._session_for(state)

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        if not isinstance(state, State):
            raise RequestError(f"This state is of the client {state.type!r}. Resume it with that one.")
        state.assert_path_grants_rebound()
        return self._session_for(state)

    async def delete(self, session: SandboxSession) -> SandboxSession:
        await session.shutdown()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, State)

    def _session_for(self, state: State) -> SandboxSession:
        require_possible(state.manifest)
        return self._wrap_session(Session(state, self._new_box))

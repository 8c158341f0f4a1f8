"""pydantic-ai's own conformance suite, as installed."""

from contextlib import AsyncExitStack

import anyio
import pytest
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from sandbox import Sandbox
from sandbox.adapters.pydantic_ai import SandboxBackend
from tests import support


class TestBackend(WorkspaceBackendSuite):
    @pytest.fixture(params=["bubblewrap", "docker"])
    async def opened(self, request, workspace):
        """A sandbox, and what closes it from any task."""
        box, release, closed = Sandbox(workspace, support.policy_for(request.param)), anyio.Event(), anyio.Event()

        async def hold(task_status):
            async with AsyncExitStack() as stack:
                stack.callback(closed.set)
                await stack.enter_async_context(box)
                task_status.started()
                await release.wait()

        async def close(_backend=None):
            release.set()
            await closed.wait()

        async with anyio.create_task_group() as tasks:
            await tasks.start(hold)
            yield box, close
            await close()

    @pytest.fixture
    def backend(self, opened):
        return SandboxBackend(opened[0])

    @pytest.fixture
    def fresh_backend(self, opened):
        return lambda: SandboxBackend(opened[0])

    @pytest.fixture
    def attach_backend(self, opened):
        return lambda ref: SandboxBackend(opened[0], ref=ref)

    @pytest.fixture
    def destroy_environment(self, opened):
        return opened[1]

"""Copies, bytes and stateful shells through `Sandbox.remote`."""

import pytest

from sandbox import RequestError
from tests import support
from tests.contract.test_stateful_shell import keeps_its_state
from tests.contract.test_transfer import there_and_back
from tests.remote import remote_sandbox

pytestmark = pytest.mark.anyio


async def test_a_tree_and_bytes_come_back_as_they_went(workspace, tmp_path):
    async with remote_sandbox(workspace, support.policy_for("bubblewrap")) as box:
        await there_and_back(box, tmp_path)


async def test_a_shell_keeps_its_state_and_runs_nothing_once_that_is_lost(workspace):
    async with remote_sandbox(workspace, support.policy_for("bubblewrap")) as box:
        await keeps_its_state(box)
        shell = await box.shell()
        await box._engine._client.ask("DELETE", f"/shells/{shell.id}")
        with pytest.raises(RequestError, match="not run"):
            await shell.run("touch made")
        assert (await shell.run("ls")).stdout == "d\n"

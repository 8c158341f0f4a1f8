"""`Sandbox.files` through a server."""

import errno

import pytest
from anyio.to_thread import run_sync

from sandbox import DeniedError, FileError
from tests import support
from tests.contract.test_files_anywhere import refusal, use_every_method
from tests.remote import remote_sandbox

pytestmark = pytest.mark.anyio


@support.on("bubblewrap", "docker")
async def test_every_method_works_on_a_server(backend, workspace):
    async with remote_sandbox(workspace, support.policy_for(backend)) as box:
        await run_sync(use_every_method, box.files, "/tmp/top")
        assert (await refusal(FileError, box.files.read_bytes, "/tmp/absent")).errno == errno.ENOENT
        assert (await refusal(DeniedError, box.files.as_user("daemon").stat, "/")).code == "cannot_change_user"

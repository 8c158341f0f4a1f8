"""A pod that outlives its owner."""

import os

import pytest

from sandbox import Sandbox, manage
from tests import support

pytestmark = [pytest.mark.anyio, support.on("kubernetes")]


async def test_the_next_owner_takes_a_pod_over_and_without_one_it_stops(backend, workspace):
    id = f"test-{os.urandom(6).hex()}"
    policy = support.policy_for(backend, filesystem={"unprotect": ["*"]})
    try:
        async with Sandbox(workspace, policy, keep_as=id) as box:
            await box.run("echo kept >/tmp/file")
            await box.start("cat", note="mine")
            await box.detach()
        for linger in (300, 0.2):
            async with Sandbox(workspace, policy, keep_as=id, linger=linger) as box:
                (job,) = box.jobs
                await job.write("heard\n")
                assert (box.found, job.note, (await job.read(wait=60)).text) == ("running", "mine", "heard\n")
                assert (await box.run("cat /tmp/file")).stdout == "kept\n"
                await box.detach()
        await support.eventually(
            lambda: [each.state for each in manage.kept_sandboxes(policy) if each.id == id] == ["stopped"]
        )
        async with Sandbox(workspace, policy, keep_as=id) as box:
            assert (box.found, box.jobs) == ("new", [])
    finally:
        manage.remove_kept(id, policy)

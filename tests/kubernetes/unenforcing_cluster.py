"""Run by name, by .ci/kubernetes, before it adds the firewall rule."""

import socket

import anyio
import pytest

from sandbox import PolicyError

pytestmark = pytest.mark.anyio
NODE = "10.200.0.1"


async def test_a_cluster_that_ignores_network_policy_is_refused(open_box, workspace):
    async def refused(network):
        async with open_box(network=network) as box:
            with pytest.raises(PolicyError, match="does not enforce NetworkPolicy") as refusal:
                await box.run("touch ran")
        assert refusal.value.code == "unenforceable_policy"

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(refused, "none")
        tasks.start_soon(refused, ["example.com"])
    assert not (workspace / "ran").exists()


async def test_an_open_network_needs_no_enforcement(open_box):
    with socket.create_server((NODE, 0)) as listener:
        async with open_box(network="open") as box:
            done = await box.run(f"echo hello >/dev/tcp/{NODE}/{listener.getsockname()[1]}")
        assert done.exit_code == 0
        with listener.accept()[0] as connection:
            assert connection.recv(10) == b"hello\n"

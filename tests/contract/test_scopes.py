"""Limits with no container. They need a delegated cgroup, which the guest of .ci/slow has."""

import os

import pytest

from sandbox import PolicyError
from sandbox._backends.local import scope
from sandbox._policy.sections import Limits
from tests.support import on

pytestmark = [pytest.mark.anyio, on("bubblewrap")]


@pytest.fixture
def _delegated():
    if problem := scope.obstacle(Limits(memory="1GiB", cpus=1, processes=100)):
        (pytest.fail if os.environ.get("SANDBOX_TEST_SCOPES") else pytest.skip)(problem)


async def test_without_a_delegated_cgroup_limits_are_refused(open_box, monkeypatch):
    monkeypatch.setattr(scope, "_slice", lambda: "this machine has no cgroup v2")
    with pytest.raises(PolicyError, match="no cgroup v2; limits need a systemd session"):
        await open_box(limits={"memory": "1GiB"}).open()


async def test_a_scope_limits_memory(open_box, _delegated):
    async with open_box(limits={"memory": "96MiB"}) as box:
        assert (await box.run("head -c 200000000 /dev/zero | tail >/dev/null", timeout=600)).out_of_memory
        assert (await box.run("echo max >/sys/fs/cgroup/memory.max || echo refused")).stdout == "refused\n"
    assert "memory is limited" in box.enforcement.enforced


async def test_a_scope_limits_processes(open_box, _delegated):
    async with open_box(limits={"processes": 24}) as box:
        done = await box.run("for n in $(seq 48); do sleep 100 & done; sleep 5", timeout=300)
        assert any("limits.processes" in notice for notice in done.notices)
        assert (await box.run("echo alive")).stdout == "alive\n"


async def test_a_scope_limits_processor_time(open_box, _delegated):
    async with open_box(limits={"cpus": 0.5}) as box:
        done = await box.run(
            "cd /sys/fs/cgroup; timeout 3 sh -c 'while :; do :; done'; cat cpu.max; grep nr_throttled cpu.stat"
        )
    assert done.stdout.startswith("50000 100000\n") and int(done.stdout.split()[-1]) > 0

"""Snapshots, forks and pools."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from sandbox import (
    BackendError,
    DeniedError,
    RequestError,
    Sandbox,
    SandboxPool,
    SyncSandbox,
    list_snapshots,
    remove_snapshot,
)
from sandbox._backends.docker.engine import connect
from sandbox._backends.docker.owners import list_containers
from sandbox._base.places import state_root
from tests.support import (
    SAMPLES,
    cli,
    eventually,
    host_processes,
    on,
    policy_for,
    unique_seconds,
    wait_until,
    write_files,
)

pytestmark = pytest.mark.anyio
KINDS = {
    "overlay": ("bubblewrap", {"filesystem": {"workspace": "private"}}),
    "copy": ("landlock", {"filesystem": {"workspace": "private"}}),
    "image": ("docker", {"container": {"workdir": "/etc/apt", "writable_root": True}}),
    "volume": ("docker", {"container": {"workdir": "/etc/apt"}}),
    "both": ("docker", {"filesystem": {"workspace": "private"}, "container": {"writable_root": True}}),
}


@pytest.fixture(params=KINDS)
def original(request, workspace):
    backend, changes = KINDS[request.param]
    write_files(workspace, {"apt.conf.d/file": ""})
    directory = workspace if "filesystem" in changes else None
    yield lambda **more: Sandbox(directory, policy_for(backend, **changes).replace(**more))
    for snapshot in list_snapshots():
        remove_snapshot(snapshot)


async def test_forks_start_alike_and_stay_apart(original):
    async with original() as box:
        await box.run("echo prepared >file; chmod 700 file; rm -r apt.conf.d; echo installed >/usr/bin/package")
        snapshot = await box.snapshot("ready")
        await box.run("echo later >file")
    expected = "700\nprepared\n" + "installed\n" * box.policy.container.writable_root
    async with Sandbox.from_snapshot(snapshot) as one, Sandbox.from_snapshot(snapshot.id[:8]) as other:
        await one.run("echo one >file")
        assert (await other.run("stat -c %a file; cat file /usr/bin/package; ls apt.conf.d")).stdout == expected
        assert [change.path for change in await one.changes()] == ["file"]
        with pytest.raises(RequestError, match="in use"):
            remove_snapshot(snapshot)
        with pytest.raises(RequestError):
            await one.apply()
    assert [(each["id"], each["label"]) for each in json.loads(cli("snapshot", "list", "--json").stdout)] == [
        (snapshot.id, "ready")
    ]
    assert (cli("snapshot", "remove", snapshot.id).returncode, list_snapshots()) == (0, [])
    assert not (snapshot.image and connect().api.images(snapshot.image))
    with pytest.raises(RequestError, match="No snapshot"):
        await Sandbox.from_snapshot(snapshot).open()


async def test_a_snapshot_holds_no_secret(original, monkeypatch, workspace):
    monkeypatch.setenv("TOKEN", secret := f"made-up-{unique_seconds()}")
    write_files(workspace, {".env": secret})
    changes = {"filesystem": {"hidden": [".env"]}, "upstream_proxy": f"http://me:{secret}@proxy.test:1"}
    async with original(secrets={"TOKEN": {"from_env": "TOKEN"}}, **changes) as box:
        place = "/etc/saved" if box.policy.container.writable_root else "saved"
        await box.run(f"echo $TOKEN >{place}")
        with pytest.raises(DeniedError, match="saved"):
            await box.snapshot()
        await box.run(f"rm {place}")
        snapshot = await box.snapshot()
    assert subprocess.run(["grep", "-r", secret, state_root()]).returncode == 1
    assert secret not in str(snapshot.image and connect().api.inspect_image(snapshot.image))
    assert len(list((state_root() / "snapshots").iterdir())) == 1


def test_a_snapshot_of_version_1_opens():
    policy_for("bubblewrap")
    shutil.copytree(SAMPLES / "snapshot-1", state_root() / "snapshots" / "0123456789ab")
    with SyncSandbox.from_snapshot("0123") as fork:
        assert fork.run("pwd; cat file; echo $KEPT").stdout == "/workspace\nprepared\nsetting\n"


@on("bubblewrap", "docker")
async def test_a_pool_leaves_nothing_behind(backend):
    def traces():
        ours = [each for each in list_containers() if each.owner_pid == str(os.getpid())] if backend == "docker" else []
        mounts = [line for line in Path("/proc/self/mountinfo").read_text().splitlines() if str(state_root()) in line]
        return len(os.listdir("/proc/self/fd")), ours, mounts, list(state_root().glob("views/*"))

    async def use(pool, times):
        for _ in range(times):
            async with pool.sandbox() as box:
                assert (await box.run("ls; touch used")).stdout == ""

    async with SandboxPool(policy_for(backend), 1) as pool:
        await use(pool, 1)
    before = traces()
    engine = connect().api if backend == "docker" and "SANDBOX_TEST_POOL" in os.environ else None  # when it is all ours
    stored = engine and (engine.images(quiet=True, all=True), engine.volumes()["Volumes"])
    async with SandboxPool(policy_for(backend), size=3) as pool, anyio.create_task_group() as tasks:
        assert pool.ready == 3
        for _ in range(4):
            tasks.start_soon(use, pool, int(os.environ.get("SANDBOX_TEST_POOL", 8)) // 4)
    await eventually(lambda: traces() <= before and traces()[1:] == before[1:])
    assert not engine or [len(each) for each in stored] == [
        len(engine.images(all=True)),
        len(engine.volumes()["Volumes"]),
    ]


async def test_an_empty_or_broken_pool(workspace):
    async with SandboxPool(policy_for("bubblewrap"), 1, wait=0) as pool, pool.sandbox():
        with pytest.raises(BackendError, match="ready within"):
            await pool.take()
    with pytest.raises(RequestError, match="not open"):
        await pool.take()
    with pytest.raises(RequestError, match="absent"):
        await SandboxPool(workspace=workspace / "absent").open()
    async with SandboxPool(
        policy_for("bubblewrap", filesystem={"workspace": "private"}), 1, workspace=workspace
    ) as pool:
        workspace.rmdir()
        await (await pool.take()).aclose()
        with pytest.raises(BackendError, match="No such file"):
            await pool.take()


@on("bubblewrap", "docker")
def test_a_pool_whose_owner_is_killed(backend):
    seconds = unique_seconds()
    program = f"""import anyio, sandbox
policy = sandbox.SandboxPolicy(**{policy_for(backend).model_dump(exclude_defaults=True)})
async def main():
    async with sandbox.SandboxPool(policy, 1) as pool:
        await (await pool.take()).start("sleep {seconds}")
        while not pool.ready:
            await anyio.sleep(0.05)
        print(flush=True)
        await anyio.sleep_forever()
anyio.run(main)"""
    with subprocess.Popen([sys.executable, "-"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:
        with owner.stdin:
            owner.stdin.write(program)
        assert owner.stdout.readline() == "\n"
        owner.kill()
    wait_until(lambda: not host_processes(seconds))
    if backend == "docker":
        wait_until(lambda: str(owner.pid) not in [each.owner_pid for each in list_containers()])
    else:
        assert len(list(state_root().glob("views/*"))) == 2
        assert cli("run", "--private", "true", cwd=SAMPLES).returncode == 0
        assert len(list(state_root().glob("views/*"))) == 1  # only that run's

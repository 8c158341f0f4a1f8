"""Work that exists only in a view is deleted only when its owner closes it in good order, or discards it."""

import json
import subprocess
import sys

import anyio
import pytest

from sandbox import Sandbox, SandboxPool, SyncSandbox
from sandbox._base.places import state_root
from tests.support import cli, policy_file, policy_for, repository

both_kinds = pytest.mark.parametrize("overlay", [True, False], ids=["overlay", "copy"])


def private(overlay=True):
    return policy_for("bubblewrap", filesystem={"workspace": "private", "overlay": overlay})


def views():
    return sorted(folder.name for folder in state_root().glob("views/*"))


@both_kinds
@pytest.mark.parametrize(
    ("command", "is_work"),
    [
        ("echo two >tracked.txt", True),
        ("rm tracked.txt", True),
        ("git commit -q --allow-empty -m only-a-commit", True),
        ("cat tracked.txt; git status", False),
    ],
)
def test_an_exception_keeps_and_names_a_changed_view(workspace, overlay, command, is_work):
    with pytest.raises(KeyError) as raised, SyncSandbox(repository(workspace), private(overlay)) as box:
        assert box.run(command).exit_code == 0
        raise KeyError
    assert len(views()) == is_work
    if is_work:
        assert f"sandbox diff {views()[0]}" in raised.value.__notes__[0]
        assert views()[0] in box.notices[-1]


@both_kinds
def test_what_was_applied_or_given_up_is_not_kept(workspace, overlay):
    with SyncSandbox(repository(workspace), private(overlay)) as box:
        box.run("echo given-up >file")
    with pytest.raises(KeyError), SyncSandbox(workspace, private(overlay)) as box:
        box.run("echo applied >file; rm tracked.txt")
        box.apply()
        raise KeyError
    assert views() == []


@pytest.mark.anyio
async def test_a_cancellation_a_finally_and_a_pool_keep_it_too(workspace):
    with anyio.CancelScope() as scope:
        async with Sandbox(workspace, private()) as box:
            await box.run("touch cancelled")
            scope.cancel()
            await anyio.sleep_forever()
    with pytest.raises(KeyError):
        async with SandboxPool(private(), 1, workspace=workspace) as pool, pool.sandbox() as box:
            await box.run("touch pooled")
            raise KeyError
    assert sorted(path.name for path in state_root().glob("views/*/upper/*")) == ["cancelled", "pooled"]
    assert len(views()) == 2


@pytest.mark.parametrize(
    ("overlay", "ending"), [(True, "os.kill(os.getpid(), 9)"), (False, "os.kill(os.getpid(), 9)"), (True, "1 / 0")]
)
def test_the_work_of_a_program_that_died_can_be_applied(workspace, tmp_path, overlay, ending):
    policy = policy_file(tmp_path, "bubblewrap", filesystem={"workspace": "private", "overlay": overlay})
    program = f"""import os, sandbox
idle, busy = (sandbox.SyncSandbox(".", {str(policy)!r}) for _ in range(2))
with idle:
    busy.open().run("echo work >file")
    {ending}"""
    subprocess.run([sys.executable, "-P", "-c", program], cwd=workspace, capture_output=True, timeout=120)
    (listed,) = json.loads(cli("views", "--json").stdout)
    assert views() == [listed["id"]]
    assert cli("apply", cwd=workspace).returncode == 0
    assert (workspace / "file").read_text() == "work\n"

"""Paths around the workspace act as on the host, or fail aloud."""

import tempfile
from pathlib import Path

import pytest

from sandbox import Sandbox
from tests.support import on, policy_for, write_files

pytestmark = pytest.mark.anyio


@on("bubblewrap", "landlock")
@pytest.mark.parametrize("scratch", ["/tmp", "/var/tmp"])
async def test_a_file_moved_beside_a_workspace_in_tmp_is_not_lost(backend, scratch):
    with tempfile.TemporaryDirectory(dir=scratch) as top:
        write_files(workspace := Path(top, "projects", "ws"), {"data.csv": "kept"})
        async with Sandbox(workspace, policy_for(backend)) as box:
            for move in ("mv data.csv ..", "mkdir -p ../x; mv data.csv ../x/", "mv data.csv ../../moved"):
                assert (await box.run(move)).exit_code == 1
            assert (await box.run("cp data.csv $TMPDIR && cp $TMPDIR/data.csv copy")).exit_code == 0
        assert [(workspace / name).read_text() for name in ("data.csv", "copy")] == ["kept", "kept"]


@on("bubblewrap", "landlock")
@pytest.mark.parametrize(("target", "below"), [("real/ws", ""), ("real", "ws")])
async def test_a_workspace_named_through_a_link_has_that_name_inside(backend, tmp_path, target, below):
    write_files(tmp_path, {"real/ws/file": "inside", "real/canary": "outside"})
    (tmp_path / "link").symlink_to(target)
    given = tmp_path / "link" / below
    async with Sandbox(given, policy_for(backend)) as box:
        done = await box.run(f"cat {given}/file {given}/../canary; cd {given} && echo made >new")
    assert (done.stdout, (tmp_path / "real/ws/new").read_text()) == ("inside", "made\n")


@on("bubblewrap")
async def test_a_link_to_the_workspace_in_a_granted_directory_works_too(backend, tmp_path):
    write_files(tmp_path, {"ws/file": "inside", "granted/other": ""})
    (given := tmp_path / "granted/link").symlink_to("../ws")
    async with Sandbox(given, policy_for(backend, filesystem={"readable": [given.parent]})) as box:
        assert (await box.run(f"cat {given}/file")).stdout == "inside"


@on("bubblewrap")
async def test_writing_a_hidden_file_fails_and_says_why(open_box, workspace):
    write_files(workspace, {"app/.env": "kept", "vault/key": "kept"})
    attempts = ["echo x >app/.env", "cd app; echo x >>.env", "rm app/.env", "echo x | tee $PWD/vault/new"]
    async with open_box(filesystem={"hidden": [".env", "/vault/"]}) as box:
        for attempt in attempts:
            result = await box.call("bash", {"command": attempt})
            assert (result.details["exit_code"] != 0, "is hidden" in result.text) == (True, True), result.text
        assert "hidden" not in (await box.call("bash", {"command": "touch /usr/new"})).text
    assert (workspace / "app/.env").read_text() == "kept"

"""Whose a persistent home is, and that a private view's writes do not reach it."""

import json
import os
import shutil

import pytest

from sandbox import SyncSandbox
from sandbox._backends import homes
from sandbox._base.places import state_root
from tests.support import SAMPLES, cli, git, on, policy_for, repository, wait_until, write_files


def run(directory, command, backend="bubblewrap", **filesystem):
    with SyncSandbox(directory, policy_for(backend, filesystem={"home": "persistent", **filesystem})) as box:
        return box.run(command).stdout


def home_of(directory):
    with homes.kept_home(str(directory)) as path:
        return path


@on("bubblewrap", "landlock", "docker")
def test_a_view_starts_with_the_home_and_never_changes_it(backend, workspace):
    run(
        workspace, "cd; echo login >token; echo own >changed", backend, home_files={"changed": "old\n", "ours": "old\n"}
    )
    private = {"workspace": "private", "home_files": {"changed": "new\n", "ours": "new\n"}}
    command = "cd; cat token changed ours; rm token; git config --global alias.x planted && git config alias.x"
    assert run(workspace, command, backend, **private) == "login\nown\nnew\nplanted\n"
    assert run(workspace, "cat ~/token; git config alias.x", backend) == "login\n"


def test_another_project_at_an_old_path_has_its_own(workspace):
    assert run(repository(workspace), "echo login >~/token; cat ~/token") == "login\n"
    shutil.rmtree(workspace)
    assert run(repository(workspace), "cat ~/token") == ""


def test_a_home_follows_its_project(workspace, tmp_path):
    first = home_of(workspace)
    repository(workspace)
    assert home_of(workspace) == first
    renamed = workspace.rename(tmp_path / "renamed")
    git(renamed, "worktree", "add", "-q", tmp_path / "linked")
    assert home_of(renamed) == home_of(tmp_path / "linked") == first
    assert [each.workspace for each in homes.list_homes()] == [str(renamed)]
    workspace.mkdir()
    assert "has no persistent home" in cli("home", "clear", "-w", workspace).stdout
    assert "Cleared" in cli("home", "clear", "-w", tmp_path / "linked").stdout
    assert homes.list_homes() == []


def test_no_file_of_a_workspace_can_claim_anothers_home(workspace, tmp_path):
    git(repository(workspace), "worktree", "add", "-q", tmp_path / "linked")
    theirs = home_of(workspace)
    assert home_of(tmp_path / "linked") == theirs
    shutil.copytree(tmp_path / "linked", tmp_path / "pointer")
    shutil.copytree(workspace, tmp_path / "copy")
    (tmp_path / "link").mkdir()
    (tmp_path / "link/.git").symlink_to(workspace / ".git")
    assert theirs not in {home_of(tmp_path / name) for name in ("pointer", "copy", "link")}
    write_files(tmp_path / "plain/worktrees/mine", {".git": "gitdir: .\n", "gitdir": ".git\n"})
    assert home_of(tmp_path / "plain") != home_of(tmp_path / "plain/worktrees/mine")


def stored(version, **changes):
    folder = state_root() / "homes" / "0123456789abcdef"
    record = json.loads((SAMPLES / f"home-{version}.json").read_text()) | changes
    files = {"home/.npmrc": "registry=https://npm.test/\n", "home/token": "login", "record.json": json.dumps(record)}
    write_files(folder, files)
    return str(folder / "home")


def test_a_home_of_format_1_passes_to_its_project(workspace, tmp_path):
    old = stored(1, workspace=str(workspace))
    assert home_of(workspace) == home_of(workspace.rename(tmp_path / "renamed")) == old


def test_a_home_of_format_1_does_not_pass_to_a_later_project(tmp_path):
    old = stored(1, workspace=str(tmp_path / "later"))
    written = os.stat(f"{old}/../record.json").st_ctime_ns
    wait_until(lambda: tmp_path.touch() or tmp_path.stat().st_ctime_ns > written)
    assert home_of(repository(tmp_path / "later")) != old


@pytest.mark.parametrize("version", [1, 2])
def test_a_home_of_each_format_opens(version):
    home = stored(version)
    homes.provision(home, {})
    assert (os.listdir(home), homes.list_homes()[0].workspace) == (["token"], "/projects/app")

"""The checkpoints that the agents' presets take by themselves."""

import os
import shutil

import pytest

from sandbox import BackendError, SandboxPolicy, SyncSandbox
from sandbox._base.places import state_root
from tests.support import SAMPLES, cli, git, repository, require, wait_until, write_files

IGNORED = "*.log\n*.bin\nscratch/\nbuild/\n__pycache__/\n"


def opened(workspace, keep=3):
    return SyncSandbox(workspace, SandboxPolicy(allow_bash=False, checkpoints=keep))


def contents(workspace, paths):
    return {path: (workspace / path).read_text() for path in paths}


@pytest.mark.parametrize("preset", ["claude", "codex"])
def test_rollback_brings_back_what_an_agent_destroyed(workspace, home, preset):
    require("bubblewrap")
    write_files(workspace, {".gitignore": IGNORED})
    work = {"tracked.txt": "edited\n", "new/file": "untracked\n", "notes.log": "ignored\n", "scratch/a/b": "idea\n"}
    write_files(repository(workspace), work)
    done = cli("run", "--policy", preset, "git reset -q --hard; git clean -qfdx; git stash clear", cwd=workspace)
    assert (done.returncode, sorted(os.listdir(workspace))) == (0, [".git", ".gitignore", "tracked.txt"])
    back = cli("rollback", cwd=workspace)
    assert (back.returncode, contents(workspace, work)) == (0, work)
    assert "Not brought back: scratch" not in back.stdout


def test_only_small_ignored_files_are_saved_and_later_ones_are_left_alone(workspace):
    bulk = {f"build/{number}": "" for number in range(101)} | {"large.bin": bytes(2 << 20), "__pycache__/a.pyc": ""}
    write_files(workspace, {".gitignore": IGNORED, "grows.log": "small", "scratch/kept": "kept", **bulk})
    with opened(workspace) as box:
        assert box.checkpoints()[0].files == 3
        later = {"later.log": "later", "scratch/later": "later"}
        write_files(workspace, {"grows.log": bytes(2 << 20), "scratch/kept": "spoilt", **later})
        (workspace / "large.bin").unlink()
        assert [(each.path, each.status) for each in box.changes()] == [
            ("grows.log", "modified"),
            ("scratch/kept", "modified"),
        ]
        assert box.rollback().not_restored == ("large.bin",)
    expected = {"grows.log": "small", "scratch/kept": "kept", **later}
    assert contents(workspace, expected) == expected
    with opened(workspace) as box:
        assert box.checkpoints()[-1].files == 5


def test_an_ignored_file_that_git_tracks_is_saved_at_any_size(workspace):
    write_files(repository(workspace), {".gitignore": IGNORED, "build/patched": "committed"})
    git(workspace, "add", "--force", "build/patched")
    write_files(workspace, {"build/patched": "x" * (2 << 20)})
    with opened(workspace) as box:
        git(workspace, "restore", ".")
        box.rollback()
    assert (workspace / "build/patched").stat().st_size == 2 << 20


def test_they_are_pruned_and_the_persons_own_are_not(workspace):
    with SyncSandbox(workspace, SandboxPolicy(allow_bash=False)) as box:
        own = box.checkpoint("mine")
    for _ in range(8):
        write_files(workspace, {"data": os.urandom(500_000)})
        opened(workspace).open().close()
    with opened(workspace) as box:
        before = box.checkpoints()
    assert (before[0], len(before)) == (own, 4)
    assert sum(store.stat().st_size for store in state_root().glob("checkpoints/*")) < 4 * 500_000
    for _ in range(3):  # Runs that change nothing push none out.
        with opened(workspace) as box:
            assert box.checkpoints()[:-1] == before[:-1]


def test_the_work_of_a_long_run_is_saved_but_is_not_the_default(workspace, monkeypatch):
    monkeypatch.setattr("sandbox._engine.checkpointing.INTERVAL_SECONDS", 0.05)
    with opened(workspace) as box:
        box.workspace.write_text("file", "an hour's work")
        wait_until(lambda: box.checkpoints()[-1].files == 1 and not box.changes(box.checkpoints()[-1]))
        assert [each.status for each in box.changes()] == ["added"]
        during = box.checkpoints()[-1]
    (workspace / "file").unlink()
    assert cli("rollback", during.id, cwd=workspace).returncode == 0
    assert (workspace / "file").read_text() == "an hour's work"


def test_nothing_runs_if_none_can_be_taken(workspace, small_disk, monkeypatch):
    monkeypatch.setenv("SANDBOX_STATE_DIR", str(small_disk))
    write_files(workspace, {"data": os.urandom(5 << 20)})
    with pytest.raises(BackendError, match=r"disk is full.*checkpoints = 0"):
        opened(workspace).open()
    with opened(workspace, keep=0) as box:
        assert box.checkpoints() == []


def test_a_store_of_format_3_opens(workspace, history):
    history.path.parent.mkdir()
    shutil.copy(SAMPLES / "checkpoints-3.sqlite", history.path)
    assert [each.by_policy for each in history.list()] == [True]
    history.rollback()
    assert contents(workspace, ["code", "notes.log"]) == {"code": "code\n", "notes.log": "notes\n"}

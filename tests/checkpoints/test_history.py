"""Rollbacks beside git and ignored files, and the store."""

import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from sandbox._base.errors import BackendError, DeniedError, FileError, PolicyError, RequestError
from sandbox._trees.entry import CHUNK
from tests.checkpoints.trees import history_of, picture, summary
from tests.support import SAMPLES, git, write_files


def test_the_users_index_and_history_are_left_alone_and_git_never_runs(workspace, history):
    write_files(workspace, {"a": "1"})
    git(workspace, "init")
    history.checkpoint()
    write_files(workspace, {"a": "2"})
    git(workspace, "add", "a")
    git(workspace, "commit", "-m", "mine")
    repository = picture(workspace / ".git")
    git(workspace, "config", "core.fsmonitor", "touch ../ran")
    assert summary(history.changes()) == {"a": "modified", ".git/config": "modified"}
    history.rollback()
    assert picture(workspace / ".git") == repository
    assert not (workspace.parent / "ran").exists()


def test_a_new_nested_repository_goes_whole_and_a_moved_one_keeps_its_history(workspace, history):
    git(workspace, "init", "old")
    git(workspace / "old", "commit", "--allow-empty", "-m", "mine")
    history.checkpoint()
    git(workspace, "init", "new")
    (workspace / "old").rename(workspace / "moved")
    changes = {change.path: change for change in history.changes()}
    assert {"new/.git", "new/.git/config"} <= changes.keys() and "new/.git/HEAD" not in changes
    assert changes["old/.git"].flags[-1].kind == "repository_gone"
    history.rollback()
    assert not (workspace / "new").exists()
    assert "mine" in git(workspace / "moved", "log")


@pytest.mark.parametrize("obstacle", ["build/out", "name/a.log", "folder"])
def test_an_ignored_file_in_the_way_is_saved_before_it_is_replaced(workspace, history, obstacle):
    write_files(
        workspace, {".gitignore": "build/\n*.log\nfolder\n!folder/\n", "build": "1", "name": "2", "folder/f": "3"}
    )
    before = picture(workspace)
    history.checkpoint()
    top = workspace / obstacle.split("/")[0]
    shutil.rmtree(top) if top.is_dir() else top.unlink()
    write_files(workspace, {obstacle: "precious"})
    replaced = history.rollback()
    assert picture(workspace) == before
    history.rollback(replaced)
    assert (workspace / obstacle).read_text() == "precious"


def test_a_rollback_writes_only_what_differs(workspace, history):
    write_files(workspace, {"same": "1", "other": "1"})
    history.checkpoint()
    write_files(workspace, {"same": "1", "other": "2"})
    before = (workspace / "same").stat()
    history.rollback()
    after = (workspace / "same").stat()
    assert (after.st_ino, after.st_ctime_ns) == (before.st_ino, before.st_ctime_ns)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_set_id_file_comes_back_with_its_own_owner(workspace, history):
    write_files(workspace, {"program": ""})
    os.chown(workspace / "program", 1234, 1234)
    (workspace / "program").chmod(0o4755)
    history.checkpoint()
    (workspace / "program").unlink()
    history.rollback()
    assert ((workspace / "program").stat().st_uid, (workspace / "program").stat().st_mode) == (1234, 0o104755)


def test_read_only_refuses_only_the_rollback(workspace, tmp_path):
    with history_of(workspace, tmp_path / "store", read_only=True) as history:
        history.checkpoint()
        write_files(workspace, {"a": ""})
        with pytest.raises(DeniedError, match="read_only"):
            history.rollback()
        assert summary(history.changes()) == {"a": "added"}


def test_checkpoints_are_found_by_the_start_of_their_id(workspace, history):
    with pytest.raises(RequestError, match="no checkpoint yet"):
        history.changes()
    first = history.checkpoint("first")
    write_files(workspace, {"a": ""})
    second = history.checkpoint()
    replaced = history.rollback(first.id[:8].upper())
    assert history.list() == [first, second, replaced]
    assert summary(history.changes()) == {"a": "deleted"}  # since `second`: a rollback's own is never the default
    for unknown in ("", "zz"):
        with pytest.raises(RequestError, match="--list"):
            history.rollback(unknown)
    with pytest.raises(RequestError, match="label"):
        history.checkpoint("\x1b[2J")


def test_the_store_is_private_and_outside_the_workspace(workspace, tmp_path, history, monkeypatch):
    history.checkpoint()
    assert [path.stat().st_mode & 0o777 for path in (history.path, history.path.parent)] == [0o600, 0o700]
    history.path.unlink()
    assert (history.list(), os.listdir(history.path.parent)) == ([], [])
    (tmp_path / "link").symlink_to(workspace)
    monkeypatch.setenv("SANDBOX_STATE_DIR", str(workspace))
    for inside in (None, tmp_path / "link/store"):
        with pytest.raises(PolicyError, match="inside the workspace"), history_of(workspace, inside):
            pass
    assert os.listdir(workspace) == []


def test_pruning_frees_space_and_keeps_the_rest_usable(workspace, history, settled):
    write_files(workspace, {".gitignore": "*.log", "kept": os.urandom(2 * CHUNK), "dropped": os.urandom(3 * CHUNK)})
    first = history.checkpoint()
    (workspace / "dropped").unlink()
    before, second = picture(workspace), history.checkpoint()
    replaced = history.rollback()
    write_files(workspace, {"kept": "changed"})
    history.changes()
    assert (history.prune(keep=1), history.list()) == ([first], [second, replaced])
    assert 2 * CHUNK < history.path.stat().st_size < 3 * CHUNK
    assert b"GIT binary patch" in b"".join(history.patch())
    history.rollback()
    assert picture(workspace) == before
    assert len(history.prune(keep=0)) == 3 and history.path.stat().st_size < CHUNK


def test_callers_at_the_same_time_take_turns(workspace, history):
    write_files(workspace, {"a": "1"})
    with ThreadPoolExecutor(4) as pool:
        taken = set(pool.map(history.checkpoint, "abcdefgh"))
    assert set(history.list()) == taken and len(taken) == 8


def test_a_damaged_or_newer_store_is_reported_and_nothing_is_lost(workspace, history):
    def run(statement):
        with closing(sqlite3.connect(history.path, isolation_level=None)) as database:
            database.execute(statement)

    write_files(workspace, {"a": "old"})
    history.checkpoint()
    write_files(workspace, {"a": "new"})
    run("UPDATE objects SET data = CAST('bad' AS BLOB) WHERE data = CAST('old' AS BLOB)")
    with pytest.raises(FileError, match="damaged"):
        history.rollback()
    assert [path.read_text() for path in workspace.iterdir()] == ["new"]
    run("PRAGMA user_version = 5")
    with pytest.raises(BackendError, match="format 5"):
        history.list()
    history.path.write_text("not a database" * 100)
    with pytest.raises(BackendError, match="deleting it"):
        history.list()


@pytest.mark.parametrize(("version", "not_restored"), [(1, ()), (2, ("gone.log",))])
def test_a_store_of_each_format_still_opens(workspace, history, version, not_restored):
    history.path.parent.mkdir()
    shutil.copy(SAMPLES / f"checkpoints-{version}.sqlite", history.path)
    write_files(workspace, {"a.log": "ignored"})
    assert [each.label for each in history.list()] == ["sample"]
    assert history.rollback().not_restored == not_restored
    assert sorted(os.listdir(workspace)) == [".gitignore", "a.log", "link", "sparse", "src"]
    assert picture(workspace / "src") == ("0o40755", {"run.sh": ("0o100755", b"echo hi\n")})
    assert ((workspace / "sparse").read_bytes(), os.readlink(workspace / "link")) == (
        bytes(2 * CHUNK) + b"end",
        "src/run.sh",
    )


def test_a_rollback_names_the_ignored_paths_that_it_could_not_bring_back(workspace, history):
    ignored = ["deleted.log", "changed.log", "same.log", "sub/deleted.log", "lost/a/b", "intact/a/b"]
    write_files(workspace, {".gitignore": "*.log\nlost/\nintact/\n", "a": "1", **dict.fromkeys(ignored, "old")})
    narrow, whole = history.checkpoint(), history.checkpoint(include_ignored=True)
    assert history.rollback(narrow).not_restored == ()
    for name in ("deleted.log", "sub/deleted.log", "lost/a/b", "a"):
        (workspace / name).unlink()
    write_files(workspace, {"changed.log": "newer", "added.log": ""})
    assert history.rollback(narrow).not_restored == ("changed.log", "deleted.log", "lost/", "sub/deleted.log")
    assert history.rollback(whole).not_restored == ()
    assert [(workspace / name).read_text() for name in ignored] == ["old"] * len(ignored)

"""Rollbacks beside git and ignored files, and the store."""

import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from sandbox._checkpoints.store import CHUNK
from sandbox._errors import BackendError, DeniedError, FileError, PolicyError, RequestError
from tests.checkpoints.trees import git, history_of, picture, summary, write

SAMPLES = Path(__file__).parents[1] / "samples"


def test_the_users_index_and_history_are_left_alone_and_git_never_runs(tree, history):
    write(tree, {"a": "1"})
    git(tree, "init")
    history.checkpoint()
    write(tree, {"a": "2"})
    git(tree, "add", "a")
    git(tree, "commit", "-m", "mine")
    repository = picture(tree / ".git")
    git(tree, "config", "core.fsmonitor", "touch ../ran")
    assert summary(history.changes()) == {"a": "modified", ".git/config": "modified"}
    history.rollback()
    assert picture(tree / ".git") == repository
    assert not (tree.parent / "ran").exists()


def test_a_new_nested_repository_goes_whole_and_a_moved_one_keeps_its_history(tree, history):
    git(tree, "init", "old")
    git(tree / "old", "commit", "--allow-empty", "-m", "mine")
    history.checkpoint()
    git(tree, "init", "new")
    (tree / "old").rename(tree / "moved")
    changes = {change.path: change for change in history.changes()}
    assert {"new/.git", "new/.git/config"} <= changes.keys() and "new/.git/HEAD" not in changes
    assert changes["old/.git"].flags[-1].kind == "repository_gone"
    history.rollback()
    assert not (tree / "new").exists()
    assert "mine" in git(tree / "moved", "log")


@pytest.mark.parametrize("obstacle", ["build/out", "name/a.log", "folder"])
def test_an_ignored_file_in_the_way_is_saved_before_it_is_replaced(tree, history, obstacle):
    write(tree, {".gitignore": "build/\n*.log\nfolder\n!folder/\n", "build": "1", "name": "2", "folder/f": "3"})
    before = picture(tree)
    history.checkpoint()
    top = tree / obstacle.split("/")[0]
    shutil.rmtree(top) if top.is_dir() else top.unlink()
    write(tree, {obstacle: "precious"})
    replaced = history.rollback()
    assert picture(tree) == before
    history.rollback(replaced)
    assert (tree / obstacle).read_text() == "precious"


def test_a_rollback_writes_only_what_differs(tree, history):
    write(tree, {"same": "1", "other": "1"})
    history.checkpoint()
    write(tree, {"same": "1", "other": "2"})
    before = (tree / "same").stat()
    history.rollback()
    after = (tree / "same").stat()
    assert (after.st_ino, after.st_ctime_ns) == (before.st_ino, before.st_ctime_ns)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_set_id_file_comes_back_with_its_own_owner(tree, history):
    write(tree, {"program": ""})
    os.chown(tree / "program", 1234, 1234)
    (tree / "program").chmod(0o4755)
    history.checkpoint()
    (tree / "program").unlink()
    history.rollback()
    assert ((tree / "program").stat().st_uid, (tree / "program").stat().st_mode) == (1234, 0o104755)


def test_read_only_refuses_only_the_rollback(tree, tmp_path):
    with history_of(tree, tmp_path / "store", read_only=True) as history:
        history.checkpoint()
        write(tree, {"a": ""})
        with pytest.raises(DeniedError, match="read_only"):
            history.rollback()
        assert summary(history.changes()) == {"a": "added"}


def test_checkpoints_are_found_by_the_start_of_their_id(tree, history):
    with pytest.raises(RequestError, match="no checkpoint yet"):
        history.changes()
    first = history.checkpoint("first")
    write(tree, {"a": ""})
    second = history.checkpoint()
    replaced = history.rollback(first.id[:8].upper())
    assert history.list() == [first, second, replaced]
    assert summary(history.changes()) == {"a": "deleted"}  # since `second`: a rollback's own is never the default
    for unknown in ("", "zz"):
        with pytest.raises(RequestError, match="--list"):
            history.rollback(unknown)
    with pytest.raises(RequestError, match="label"):
        history.checkpoint("\x1b[2J")


def test_the_store_is_private_and_outside_the_workspace(tree, tmp_path, history, monkeypatch):
    history.checkpoint()
    assert [path.stat().st_mode & 0o777 for path in (history.path, history.path.parent)] == [0o600, 0o700]
    history.destroy()
    assert (history.list(), os.listdir(history.path.parent)) == ([], [])
    (tmp_path / "link").symlink_to(tree)
    monkeypatch.setenv("SANDBOX_STATE_DIR", str(tree))
    for inside in (None, tmp_path / "link/store"):
        with pytest.raises(PolicyError, match="inside the workspace"), history_of(tree, inside):
            pass
    assert os.listdir(tree) == []


def test_pruning_frees_space_and_keeps_the_rest_usable(tree, history, settled):
    write(tree, {".gitignore": "*.log", "kept": os.urandom(2 * CHUNK), "dropped": os.urandom(3 * CHUNK)})
    first = history.checkpoint()
    (tree / "dropped").unlink()
    before, second = picture(tree), history.checkpoint()
    replaced = history.rollback()
    write(tree, {"kept": "changed"})
    history.changes()
    assert (history.prune(keep=1), history.list()) == ([first], [second, replaced])
    assert 2 * CHUNK < history.path.stat().st_size < 3 * CHUNK
    assert b"GIT binary patch" in b"".join(history.patch())
    history.rollback()
    assert picture(tree) == before
    assert len(history.prune(keep=0)) == 3 and history.path.stat().st_size < CHUNK


def test_callers_at_the_same_time_take_turns(tree, history):
    write(tree, {"a": "1"})
    with ThreadPoolExecutor(4) as pool:
        taken = set(pool.map(history.checkpoint, "abcdefgh"))
    assert set(history.list()) == taken and len(taken) == 8


def test_a_damaged_or_newer_store_is_reported_and_nothing_is_lost(tree, history):
    def run(statement):
        with closing(sqlite3.connect(history.path, isolation_level=None)) as database:
            database.execute(statement)

    write(tree, {"a": "old"})
    history.checkpoint()
    write(tree, {"a": "new"})
    run("UPDATE objects SET data = CAST('bad' AS BLOB) WHERE data = CAST('old' AS BLOB)")
    with pytest.raises(FileError, match="damaged"):
        history.rollback()
    assert [path.read_text() for path in tree.iterdir()] == ["new"]
    run("PRAGMA user_version = 2")
    with pytest.raises(BackendError, match="format 2"):
        history.list()
    history.path.write_text("not a database" * 100)
    with pytest.raises(BackendError, match="deleting it"):
        history.list()


def test_a_store_of_format_1_still_opens(tree, history):
    history.path.parent.mkdir()
    shutil.copy(SAMPLES / "checkpoints-1.sqlite", history.path)
    write(tree, {"a.log": "ignored"})
    assert [each.label for each in history.list()] == ["sample"]
    history.rollback()
    assert sorted(os.listdir(tree)) == [".gitignore", "a.log", "link", "sparse", "src"]
    assert picture(tree / "src") == ("0o40755", {"run.sh": ("0o100755", b"echo hi\n")})
    assert ((tree / "sparse").read_bytes(), os.readlink(tree / "link")) == (bytes(2 * CHUNK) + b"end", "src/run.sh")

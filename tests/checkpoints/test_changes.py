"""What a comparison sees, and what it says of it."""

import json
import mmap
import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest

from sandbox._base.errors import FileError
from sandbox._trees import read, scan, store
from tests.checkpoints.trees import bound_by_modes, git_apply, history_of, picture, summary
from tests.support import git, write_files


def flags(changes):
    return {change.path: [flag.kind for flag in change.flags] for change in changes if change.flags}


def test_each_kind_of_change_is_described(workspace, history):
    write_files(workspace, {"text": "a\nb\n", "gone/file": "x\n", "mode": "", "same": "s", "blob": b"\0a"})
    history.checkpoint()
    write_files(workspace, {"text": "a\nc\nd\n", "blob": b"\0b", "same": "s", os.fsdecode(b"\xff"): ""})
    shutil.rmtree(workspace / "gone")
    (workspace / "mode").chmod(0o700)
    (workspace / "empty").mkdir()
    changes = {change.path: change for change in history.changes()}
    assert summary(changes.values()) == {
        **dict.fromkeys(["text", "blob", "mode"], "modified"),
        **dict.fromkeys(["empty", os.fsdecode(b"\xff")], "added"),
        "gone/file": "deleted",
    }
    assert (changes["text"].insertions, changes["text"].deletions, changes["text"].binary) == (2, 1, False)
    assert (changes["blob"].binary, changes["mode"].new_mode, changes["empty"].kind) == (True, "100700", "directory")
    assert json.loads(changes[os.fsdecode(b"\xff")].model_dump_json())["path"] == "\\xff"


@pytest.mark.parametrize("rules", [b"*.log\nbuild/\n", b"\xef\xbb\xbf*.log\r\n\r\nbuild/\r\n"])
def test_ignored_files_are_left_out_unless_asked_for(workspace, history, settled, rules):
    write_files(workspace, {".gitignore": rules, "a.log": "1", "build/out": "1"})
    everything, usual = history.checkpoint(include_ignored=True), history.checkpoint()
    write_files(workspace, {"a.log": "22", "build/out": "22", "new/b.log": ""})
    assert history.changes(usual) == []
    assert summary(history.changes(everything)) == {"a.log": "modified", "build/out": "modified", "new/b.log": "added"}
    history.rollback(usual)
    assert (workspace / "a.log").read_text() == "22"


def test_editing_ignore_files_hides_nothing(workspace, history):
    write_files(workspace, {".gitignore": "secret\n", "secret": "s", "code": "1"})
    before = picture(workspace)
    history.checkpoint()
    write_files(workspace, {".gitignore": "*\n", "code": "2", "new/.gitignore": "*\n", "new/payload": ""})
    changes = history.changes()
    assert set(summary(changes)) == {".gitignore", "code", "new/.gitignore", "new/payload"}
    assert flags(changes)[".gitignore"] == ["ignore_rules"]
    history.rollback()
    assert picture(workspace) == before


@pytest.fixture
def reads(monkeypatch):
    names, original = [], read.open_regular
    monkeypatch.setattr(read, "open_regular", lambda location: names.append(location.path) or original(location))
    return names


def test_restoring_the_mtime_hides_nothing_and_unchanged_files_are_not_read(workspace, history, settled, reads):
    write_files(workspace, {"a": "1", "b": "1", "c/d": "1"})
    history.checkpoint()
    reads.clear()
    old = (workspace / "a").stat()
    time.sleep(0.02)  # one tick of the kernel's coarse clock
    write_files(workspace, {"a": "2"})
    os.utime(workspace / "a", ns=(old.st_atime_ns, old.st_mtime_ns))
    assert (summary(history.changes()), reads) == ({"a": "modified"}, ["a"])


def test_a_file_changed_just_before_a_scan_is_read_again(workspace, history, reads, monkeypatch):
    monkeypatch.setattr(scan, "SETTLE_NANOSECONDS", 10**12)
    write_files(workspace, {"a": "1"})
    history.checkpoint()
    history.changes()
    assert reads == ["a", "a"]


def test_a_file_with_many_names_is_read_once(workspace, history, reads):
    write_files(workspace, {"a": "1"})
    os.link(workspace / "a", workspace / "b")
    assert (history.checkpoint().files, len(reads)) == (2, 1)


def test_a_directory_named_like_a_repository_does_not_pass_unseen(workspace, history):
    history.checkpoint()
    write_files(workspace, {"a/.git/payload": "", "b/.GIT/payload": ""})
    assert summary(history.changes()) == {"a/.git": "added", "b/.GIT/payload": "added"}


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a tmpfs")
def test_a_write_through_a_memory_map_on_tmpfs_is_seen(tmp_path, settled):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as workspace, history_of(workspace, tmp_path) as history:
        write_files(Path(workspace), {"a": "1"})
        history.checkpoint()
        with open(f"{workspace}/a", "r+b") as file, mmap.mmap(file.fileno(), 1) as memory:
            memory[0] += 1
        assert summary(history.changes()) == {"a": "modified"}


def test_taking_permissions_away_hides_nothing(workspace, history):
    write_files(workspace, {"d/e/f": "1"})
    history.checkpoint()
    write_files(workspace, {"d/e/f": "2\n"})
    for path, mode in [("d/e/f", 0), ("d/e", 0o400), ("d", 0), (".", 0)]:
        (workspace / path).chmod(mode)
    with bound_by_modes():
        with pytest.raises(PermissionError):
            os.listdir(workspace)
        assert b"+2\n" in b"".join(history.patch())
        assert workspace.stat().st_mode & 0o777 == 0
        history.rollback()
        assert (workspace / "d/e/f").read_text() == "1"


def test_a_terabyte_of_holes_is_compared_and_restored(workspace, history):
    def poke(data):
        with open(workspace / "sparse", "r+b") as file:
            file.truncate(1 << 40)
            file.seek(1 << 39)
            found = file.read(1)
            file.seek(1 << 39)
            file.write(data)
        return found

    write_files(workspace, {"sparse": ""})
    poke(b"1")
    history.checkpoint()
    poke(b"2")
    assert b"".join(history.patch()) == b"# Not in this patch: sparse (too large or unreadable)\n"
    history.rollback()
    assert (poke(b"1"), (workspace / "sparse").stat().st_blocks < 100) == (b"1", True)


def test_what_cannot_be_saved_is_flagged_and_kept_while_the_rest_is_rolled_back(workspace, history, monkeypatch):
    monkeypatch.setattr(read, "MAX_SAVED_BYTES", 2 * store.CHUNK)
    monkeypatch.setattr(scan, "MAX_DEPTH", 3)
    history.checkpoint()
    write_files(workspace, {"huge": b"x" * (2 * store.CHUNK + 1), "fits": b"x" * (2 * store.CHUNK), "a/b/c/deep": ""})
    assert flags(history.changes()) == {"huge": ["unsaved"], "a/b/c": ["unsaved"]}
    with pytest.raises(FileError, match="'huge': It is too large"):
        history.rollback()
    assert sorted(os.listdir(workspace)) == ["a", "huge"]
    assert history.checkpoint().unsaved == ("a/b/c", "huge")


def test_a_tree_past_the_depth_limit_is_reported(workspace, history):
    history.checkpoint()
    write_files(workspace, {"d/" * 300 + "f": ""})
    assert list(flags(history.changes()).values()) == [["unsaved"]]


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        (".git/hooks/pre-commit", "git_control"),
        (".git/config", "git_control"),
        (".git/modules/lib/hooks/post-checkout", "git_control"),
        ("nested/.git/hooks/pre-push", "git_control"),
        ("ignored/deep/.git/config", "git_control"),
        ("pointer/.git", "git_control"),
        (".envrc", "protected"),
        (".vscode/tasks.json", "protected"),
        (".github/workflows/ci.yml", "ci_workflow"),
        (".gitlab-ci.yml", "ci_workflow"),
    ],
)
def test_what_the_host_may_run_is_flagged_and_rolled_back_even_if_ignored(workspace, history, path, kind):
    write_files(workspace, {".gitignore": "ignored\n.envrc\n.vscode/\n", ".git/config": "", "nested/.git/config": ""})
    history.checkpoint()
    write_files(workspace, {path: "run me", "plain": ""})
    found = flags(history.changes())
    assert (found[path], "plain" in found) == ([kind], False)
    history.rollback()
    assert not (workspace / path).exists() or (workspace / path).read_text() == ""


def test_ignored_files_are_watched_as_the_checkpoints_own_policy_protects_them(workspace, tmp_path, history):
    write_files(workspace, {".gitignore": "*.pem\n", "key.pem": "1"})
    with history_of(workspace, tmp_path / "store", protected=["*.pem"]) as protecting:
        without, watching = history.checkpoint(), protecting.checkpoint()
        write_files(workspace, {"key.pem": "2"})
        assert flags(protecting.changes(watching)) == {"key.pem": ["protected"]}
        protecting.rollback(without)
    assert (workspace / "key.pem").read_text() == "2"


@pytest.mark.parametrize("place", ["docs", "ignored"])
def test_an_embedded_bare_repository_is_flagged(workspace, history, place):
    write_files(workspace, {".gitignore": "ignored\n", "other/config": ""})
    history.checkpoint()
    git(workspace, "init", "--bare", place)
    write_files(workspace, {"other/config": "changed"})
    found = flags(history.changes())
    assert (found[f"{place}/config"], "other/config" in found) == (["bare_repository"], False)


def test_links_modes_and_special_files_are_flagged(workspace, history):
    history.checkpoint()
    write_files(workspace, {"program": ""})
    (workspace / "program").chmod(0o4755)
    os.mkfifo(workspace / "fifo")
    links = {"out": "..", "dangling": "missing/../../x", "here": ".", "via": "here/..", "in": workspace / "program"}
    for name, target in links.items():
        (workspace / name).symlink_to(target)
    outward = {name: ["outward_link"] for name in ("out", "dangling", "via")}
    assert flags(history.changes()) == {"program": ["set_id"], "fifo": ["special_file"], **outward}


def test_hidden_content_is_restored_but_never_shown(workspace, tmp_path, history):
    write_files(workspace, {".env": "old-secret\n"})
    history.checkpoint()
    write_files(workspace, {".env": "new-secret\n"})
    assert b"secret" in b"".join(history.patch())
    with history_of(workspace, tmp_path / "store", hidden=[".env"]) as hiding:
        assert b"".join(hiding.patch()) == b"# Not in this patch: .env (hidden by the policy)\n"
        assert [(change.hidden, change.insertions) for change in hiding.changes()] == [(True, 0)]
        assert [list(diff.hunks()) for diff in hiding.diffs()] == [[]]
        hiding.rollback()
    assert (workspace / ".env").read_text() == "old-secret\n"


def test_git_applies_a_patch_that_names_what_it_leaves_out(workspace, history, tmp_path):
    history.checkpoint()
    write_files(workspace, {"a": b"\0", "b/.git/config": "x", "c": "", "e": "text\n"})
    os.mkfifo(workspace / "d")
    patch = b"".join(history.patch())
    assert b"b/.git/config (git apply refuses this path)" in patch
    (tmp_path / "copy").mkdir()
    git_apply(tmp_path / "copy", patch)
    assert sorted(os.listdir(tmp_path / "copy")) == ["a", "c", "e"]


def test_an_auto_run_setting_in_a_subdirectory_is_flagged(history, workspace):
    history.checkpoint()
    write_files(workspace, {"package/.envrc": "", "package/envrc": ""})
    assert [(change.path, flag.kind) for change in history.changes() for flag in change.flags] == [
        ("package/.envrc", "auto_run")
    ]

"""What is stored holds no secret, outlasts a crash, leaves nothing behind a kill, and says when it has no room."""

import base64
import os
import shutil
import subprocess
import sys
from urllib.parse import quote

import pytest

from sandbox import DeniedError, SandboxError, SandboxPolicy, SyncSandbox, list_snapshots
from sandbox._backends.docker.engine import connect
from sandbox._backends.docker.saving import REPOSITORY
from sandbox._base.places import state_root
from tests.support import cli, policy_file, policy_for, repository, write_files

SECRET = "made-up/secret+value=42"
FORMS = {
    "base64": b"_auth=" + base64.b64encode(f"me:{SECRET}".encode()),
    "address": f"https://me:{quote(SECRET, safe='')}@npm.test".encode(),
    "across two reads": b"x" * ((1 << 20) - 9) + base64.b64encode(SECRET.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_snapshot_is_refused_for_an_encoded_secret(workspace, monkeypatch, form):
    monkeypatch.setenv("TOKEN", SECRET)
    write_files(workspace, {".npmrc": FORMS[form], "harmless": f"[REDACTED:0] {SECRET[:9]}"})
    with SyncSandbox(workspace, SandboxPolicy(allow_bash=False, secrets={"TOKEN": {"from_env": "TOKEN"}})) as box:
        with pytest.raises(DeniedError, match="npmrc"):
            box.snapshot()
        (workspace / ".npmrc").unlink()
        assert [box.snapshot()] == list_snapshots()


KILLED_AT_THE_RECORD = """import os, sys, sandbox
from sandbox._state.records import Format
with sandbox.SyncSandbox(".", sys.argv[1]) as box:
    Format.write = lambda *_: os.kill(os.getpid(), 9)
    box.snapshot()"""


@pytest.mark.parametrize("backend", ["bubblewrap", "docker"], indirect=True)
def test_a_snapshot_whose_owner_was_killed_is_swept(backend, workspace, tmp_path):
    write_files(workspace, {"file": "content"})
    policy = policy_file(tmp_path, backend, container={"writable_root": backend == "docker"})
    subprocess.run([sys.executable, "-P", "-c", KILLED_AT_THE_RECORD, policy], cwd=workspace, timeout=120)
    (folder,) = state_root().glob("snapshots/*")

    def has_image():
        return backend == "docker" and bool(connect().api.images(f"{REPOSITORY}:{folder.name}"))

    assert has_image() == (backend == "docker")
    assert (list_snapshots(), folder.exists(), has_image()) == ([], False, False)


def test_a_snapshot_that_is_being_taken_is_not_swept(workspace, monkeypatch):
    write_files(workspace, {"file": "content"})
    monkeypatch.setattr("sandbox._views.snapshots.file_holding", lambda *_: list_snapshots())
    with SyncSandbox(workspace, SandboxPolicy(allow_bash=False)) as box:
        assert (state_root() / "snapshots" / box.snapshot().id / "files/file").read_text() == "content"


def test_what_replaces_a_file_is_on_disk_first(workspace, monkeypatch):
    flushed, replaced = set(), {}
    fsync, rename = os.fsync, os.rename

    def noting_fsync(fd):
        status = os.fstat(fd)
        flushed.add((status.st_ino, status.st_size))
        fsync(fd)

    def noting_rename(old, new, *, src_dir_fd=None, dst_dir_fd=None):
        status = os.stat(old, dir_fd=src_dir_fd)
        replaced.setdefault(os.path.basename(new), []).append((status.st_ino, status.st_size) in flushed)
        flushed.clear()
        rename(old, new, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)

    write_files(workspace, {"file": "old"})
    monkeypatch.setattr(os, "fsync", noting_fsync)
    monkeypatch.setattr(os, "rename", noting_rename)
    with SyncSandbox(
        workspace, policy_for("bubblewrap", filesystem={"workspace": "private", "home": "persistent"})
    ) as box:
        before = box.checkpoint()
        box.workspace.write_text("file", "new")
        box.apply()
        box.rollback(before)
    assert replaced["file"] == [True] * 3
    assert {each for name in ("record.json", "baseline.json") for each in replaced[name]} == {True}


def write(box):
    raise SandboxError(box.call("write_file", {"path": "new", "content": "x" * 100_000}).text)


@pytest.mark.parametrize(
    ("filesystem", "fill_first", "work"),
    [
        ({}, True, lambda box: box.run("true")),
        ({"workspace": "private"}, True, lambda box: box.run("true")),
        ({"workspace": "private", "overlay": False}, True, lambda box: box.run("true")),
        ({"workspace": "private"}, False, write),
        ({}, False, lambda box: box.snapshot()),
    ],
    ids=["shared", "overlay", "copy", "a write in a view", "snapshot"],
)
def test_a_full_state_directory_is_named(workspace, small_disk, monkeypatch, filesystem, fill_first, work):
    monkeypatch.setenv("SANDBOX_STATE_DIR", str(small_disk))

    def fill():
        (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free))

    if fill_first:
        fill()
    box = SyncSandbox(repository(workspace), policy_for("bubblewrap", filesystem=filesystem))
    with pytest.raises(SandboxError, match=f"No space is left for the state directory, {small_disk}"), box:
        if not fill_first:
            fill()
        work(box)
    (small_disk / "filler").unlink()
    assert cli("run", "true", cwd=workspace).returncode == 0

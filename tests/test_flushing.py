"""What a power cut must not leave empty or short is on disk in time."""

import os

import pytest

from sandbox import SandboxPolicy, SyncSandbox
from sandbox._backends.kubernetes import claim
from sandbox._backends.local import etc
from tests.support import missing


@pytest.fixture
def is_on_disk(monkeypatch):
    """Tells whether a file or directory was flushed at the size that it has now."""
    flushed = set()
    fsync = os.fsync

    def noting_fsync(fd):
        status = os.fstat(fd)
        flushed.add((status.st_ino, status.st_size))
        fsync(fd)

    monkeypatch.setattr(os, "fsync", noting_fsync)
    return lambda path: (path.stat().st_ino, path.stat().st_size) in flushed


def test_the_audit_log_at_closing(workspace, tmp_path, is_on_disk):
    log = tmp_path / "logs/audit.jsonl"
    with SyncSandbox(workspace, SandboxPolicy(allow_bash=False, audit_log=str(log))) as box:
        box.call("glob", {"pattern": "*"})
        assert not is_on_disk(log)  # No call waits for the disk.
    assert '"stop"' in log.read_text()
    assert is_on_disk(log) and is_on_disk(log.parent)


def test_the_copy_of_etc(tmp_path, is_on_disk):
    if not os.path.exists(etc.PACKAGES):
        missing("dpkg")
    etc._make(tmp_path / "copy")
    assert {is_on_disk(path) for path in (tmp_path / "copy").rglob("*")} == {True}


def test_what_pods_are_lent(tmp_path, is_on_disk):
    lent = tmp_path / claim._publish(str(tmp_path), "runtime", claim._write_runtime)
    assert {is_on_disk(path) for path in (lent, *lent.rglob("*"))} == {True}

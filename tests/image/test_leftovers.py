"""A killed owner or a full disk, at each stage, leaves nothing that `prune` does not remove."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

from sandbox import FileError, SyncSandbox, list_snapshots, manage, remove_snapshot
from sandbox._base.places import state_root
from tests.image.building import directory, file, image, layer, machine, stored
from tests.support import host_processes, unique_seconds, wait_until

_OWNER = """
import sys, time
from sandbox import SandboxPolicy, SyncSandbox
with SyncSandbox(None, SandboxPolicy.load(sys.argv[1])) as box:
    box.run(f"cp -a /crowd /copy; sleep {sys.argv[2]} & touch /running")
    box.snapshot()
    open(sys.argv[3], "w").close()
    time.sleep(600)
"""
# What shows that a stage has begun.
_STAGES = {
    "fetch": "pull-*/blobs",
    "unpack": "pull-*/*/files/crowd",
    "run": "*/upper/copy",
    "snapshot": "*/snapshot-*/files/copy",
}


@cache
def crowd():
    """Enough files to take a moment, in a directory that is closed to the user on the host."""
    files = (file(f"crowd/{number}", "x" * 2000, uid=7) for number in range(2000))
    return layer(directory("crowd", uid=7, mode=0o700), *files)


def family(pid):
    children = [int(each) for task in Path(f"/proc/{pid}/task").iterdir() for each in _children(task)]
    members = [pid]
    for child in children:
        with suppress(FileNotFoundError):
            members += family(child)
    return members


def _children(task):
    with suppress(OSError):
        return (task / "children").read_text().split()
    return []


def assert_prune_leaves_nothing():
    def is_clean():
        assert [each for each in manage.prune() if each.state == "failed"] == []
        return stored("work") == []  # The owner's programs hold its folders for the moment that they outlive it.

    wait_until(is_clean)
    for snapshot in list_snapshots():  # The owner may have finished one.
        remove_snapshot(snapshot)
    manage.prune(images=True)
    assert stored("layers") == stored("records") == list(state_root().glob("snapshots/*")) == []


@pytest.mark.parametrize("with_helpers", [pytest.param(False, marks=pytest.mark.long), True])
@pytest.mark.parametrize(
    "stage", [each if each == "snapshot" else pytest.param(each, marks=pytest.mark.long) for each in _STAGES]
)
def test_the_owner_is_killed(tmp_path, stage, with_helpers):
    policy = tmp_path / "policy.toml"
    policy.write_text(machine(image(tmp_path / "image", crowd()), network="open").to_toml())
    seconds = unique_seconds()
    finished = tmp_path / "finished"
    with subprocess.Popen([sys.executable, "-c", _OWNER, policy, seconds, finished]) as owner:
        try:
            wait_until(lambda: finished.exists() or _has_begun(stage), 120)
        finally:
            helpers = family(owner.pid)
            for pid in helpers if with_helpers else [owner.pid]:
                with suppress(ProcessLookupError, PermissionError):  # Subordinate users' end with the supervisor.
                    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not host_processes(seconds) and not any(map(_is_alive, helpers)))
    assert_prune_leaves_nothing()


def _is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes() != b""  # That of a zombie is empty.
    return False


def _has_begun(stage):
    with suppress(FileNotFoundError):
        return any(state_root().glob(f"images/work/{_STAGES[stage]}"))
    return False


def leave_free(disk, size):
    status = os.statvfs(disk)
    with open(disk / "filler", "wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, status.f_bavail * status.f_frsize - size)


@pytest.fixture
def small_state(disk, monkeypatch):
    subprocess.run(["cp", "--archive", state_root(), disk / "state"], check=True)
    monkeypatch.setenv("SANDBOX_STATE_DIR", str(disk / "state"))


# The archives take 7 MiB, and the files 10 more.
@pytest.mark.parametrize(
    "mebibytes", [pytest.param(0, marks=pytest.mark.long), 1, 11], ids=["start", "fetch", "unpack"]
)
def test_the_disk_fills_during_a_pull(tmp_path, disk, small_state, mebibytes):
    policy = machine(image(tmp_path / "image", crowd()))
    leave_free(disk, mebibytes << 20)
    with pytest.raises(FileError, match="No space is left for the state directory"):
        SyncSandbox(None, policy).__enter__()
    assert_prune_leaves_nothing()


def test_the_disk_fills_during_a_snapshot_and_a_command(busybox, disk, small_state):
    with SyncSandbox(None, machine(busybox)) as box:
        box.run("head -c 4000000 /dev/zero >/home/app/big")
        leave_free(disk, 2 << 20)
        with pytest.raises(FileError, match="No space is left for the state directory"):
            box.snapshot()
        assert box.run("head -c 1000000 /dev/zero >/fits").exit_code == 0  # The partial copy has gone.
        assert "No space left" in box.run("cat /dev/zero >/home/app/endless").stderr
    assert stored("work") == []
    assert_prune_leaves_nothing()

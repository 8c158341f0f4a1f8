"""What is particular to the local mechanisms."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from sandbox import BackendError, SyncSandbox
from sandbox._backends.local import bubblewrap, bwrap
from tests.support import host_processes, missing, policy_for, require, unique_seconds


def test_root_acts_as_the_owner_of_another_users_workspace():
    require("landlock")
    if os.geteuid():
        missing("root")
    with tempfile.TemporaryDirectory() as workspace:  # pytest's own are closed to other users
        os.chown(workspace, 4321, 4321)
        with SyncSandbox(workspace) as box:
            done = box.run("touch made ~/made $TMPDIR/made && git init -q && id -u; cat /proc/$PPID/environ")
        assert (done.stdout, Path(workspace, "made").stat().st_uid) == ("4321\n", 4321)


@pytest.fixture
def failing_bubblewrap(afresh, tmp_path, monkeypatch):
    """Makes the first starts fail, and returns the file that gains a line at each start."""

    def fail(times, message):
        starts, program = tmp_path / "starts", tmp_path / "bwrap"
        program.write_text(
            f'#!/bin/sh\necho >>{starts}\n[ $(wc -l <{starts}) -gt {times} ] && exec {bwrap.program()} "$@"\n'
            f'echo "bwrap: {message}" >&2; exit 1'
        )
        program.chmod(0o755)
        monkeypatch.setattr(bwrap, "_SYSTEM_PATH", str(tmp_path))
        return starts

    return fail


def test_a_bubblewrap_that_cannot_start_is_passed_over(failing_bubblewrap, workspace, monkeypatch):
    failing_bubblewrap(100, "setting up uid map: denied")
    monkeypatch.setattr(bubblewrap, "obstacle", bubblewrap.obstacle.__wrapped__)
    require("landlock")
    with SyncSandbox(workspace) as box:
        assert (box.enforcement.mechanism, box.run("echo hi").stdout) == ("landlock", "hi\n")
        assert "AppArmor" in box.enforcement.reason


def in_own_namespaces(script, directory):
    """Run Python where the mounts and the process numbers are the test's own."""
    require("bubblewrap")
    unshare = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc", "--propagation", "private"]
    done = subprocess.run([*unshare, sys.executable, "-c", script], cwd=directory, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


CHANGING_MOUNTS = """
import subprocess
from sandbox._backends.local import bubblewrap

churn = "while :; do mkdir $0 && mount -t tmpfs none $0 && umount $0 && rmdir $0 || exit; done"
others = [subprocess.Popen(["sh", "-c", churn, name]) for name in "abc"]
print({bubblewrap.obstacle.__wrapped__() for _ in range(60)}, {other.poll() for other in others})
"""


def test_bubblewrap_is_found_to_work_while_the_hosts_mounts_change(workspace):
    assert in_own_namespaces(CHANGING_MOUNTS, workspace) == "{None} {None}\n"


LOST_RACE = "Can't bind mount / on /: Unable to apply mount flags: remount /newroot/gone: Invalid argument"


def test_a_start_that_loses_a_race_with_the_hosts_mounts_is_repeated(failing_bubblewrap, workspace):
    policy = policy_for("bubblewrap")  # probes the real one
    starts = failing_bubblewrap(2, LOST_RACE)
    with SyncSandbox(workspace, policy) as box:
        done = box.run("echo once >>log; cat log")
    assert (done.stdout, list(done.notices), starts.read_text()) == ("once\n", [], "\n" * 3)


@pytest.mark.parametrize(("message", "attempts"), [(LOST_RACE, 5), ("Can't mount proc", 1)])
def test_a_start_that_keeps_failing_is_reported(failing_bubblewrap, workspace, message, attempts):
    policy = policy_for("bubblewrap")  # probes the real one
    starts = failing_bubblewrap(100, message)
    with pytest.raises(BackendError, match=message), SyncSandbox(workspace, policy) as box:
        box.run("true")
    assert starts.read_text() == "\n" * attempts


REUSED_NUMBER = """
import pathlib, subprocess
from sandbox import SandboxPolicy, SyncSandbox

with SyncSandbox(".", SandboxPolicy(extends="trusted")) as box:
    # The shell ends once its child has left the group, which frees the group's number.
    number = int(box.run("echo $$; read < <(setsid sh -c 'echo; exec sleep 100')", stdin="").stdout)
    pathlib.Path("/proc/sys/kernel/ns_last_pid").write_text(str(number - 1))
    bystander = subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True)
bystander.communicate()
print(bystander.pid == number, bystander.returncode)
"""


def test_closing_spares_a_stranger_who_has_the_number_of_an_ended_command(workspace):
    assert in_own_namespaces(REUSED_NUMBER, workspace) == "True 0\n"


def test_killing_the_watchdog_alone_does_not_let_a_command_outlive_the_sandbox(workspace):
    seconds, parent = unique_seconds(), "parent() { cut -d' ' -f4 /proc/$1/stat; }"
    with SyncSandbox(workspace, policy_for("trusted")) as box:
        box.run(f"read < <(setsid sh -c 'echo; exec sleep {seconds}')")
        assert box.run(f"{parent}; kill -KILL $(parent $(parent $PPID))").exit_code == 0
        assert host_processes(seconds)
    assert not host_processes(seconds)

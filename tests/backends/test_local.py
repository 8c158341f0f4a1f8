"""What is particular to the local mechanisms."""

import os
import tempfile
from pathlib import Path

import pytest

from sandbox import SyncSandbox
from sandbox._backends.local import bubblewrap
from tests.support import missing, require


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
def broken_bubblewrap(tmp_path, monkeypatch):
    (program := tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: setting up uid map: denied' >&2; exit 1")
    program.chmod(0o755)
    monkeypatch.setattr(bubblewrap, "_SYSTEM_PATH", str(tmp_path))
    monkeypatch.setattr(bubblewrap, "obstacle", bubblewrap.obstacle.__wrapped__)


def test_a_bubblewrap_that_cannot_start_is_passed_over(broken_bubblewrap, workspace):
    require("landlock")
    with SyncSandbox(workspace) as box:
        assert (box.enforcement.mechanism, box.run("echo hi").stdout) == ("landlock", "hi\n")
        assert "AppArmor" in box.enforcement.reason

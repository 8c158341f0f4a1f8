import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from sandbox._backends import backend_for
from sandbox._backends.image import bundles, ids, store
from sandbox._backends.plan import Plan
from sandbox._base.places import state_root
from tests import support
from tests.image import building


@pytest.fixture(scope="session")
def _packed(tmp_path_factory):
    """A state directory that has only our own programs, which take seconds to pack."""
    for program in ("skopeo", "/bin/busybox"):
        support.require_program(program)
    if problem := backend_for("image").obstacle():
        support.missing(f"images with no daemon ({problem})")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SANDBOX_STATE_DIR", str(tmp_path_factory.mktemp("packed")))
        with store.WorkFolder.new() as folder:
            bundles.bundles_for(Plan(building.machine("any"), "/", (0, 0), []), folder)
        return state_root() / "images"


@pytest.fixture(autouse=True)
def _with_bundles(_own_state, _packed):
    subprocess.run(["cp", "--archive", "--link", _packed, state_root()], check=True)


@pytest.fixture
def busybox(tmp_path):
    return building.image(tmp_path / "busybox")


@pytest.fixture
def has_users():
    return ids.own_ids().why_only_root is None


@pytest.fixture
def disk(tmp_path):
    """An empty directory on a small file system. An ordinary user is given one, which it could not mount."""
    if given := os.environ.get("SANDBOX_TEST_DISK"):
        folder = tempfile.mkdtemp(dir=given)
        yield Path(folder)
        ids.run("trees", "remove", folder)
        return
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=160m", "none", folder], capture_output=True).returncode:
            support.missing("the right to mount a tmpfs")
        yield Path(folder)
        subprocess.run(["umount", "--lazy", folder], check=True)


class Ordinary:
    """An ordinary user of the test's own. See `ordinary.py`."""

    def __init__(self, home):
        self.home = home

    def python(self, ids, *arguments, **variables):
        """Returns the output."""
        command = [sys.executable, Path(__file__).with_name("ordinary.py"), self.home, ids, sys.executable, *arguments]
        # This user has no engine, and none of root's settings.
        environment = {"PATH": "/usr/bin:/bin", "DOCKER_HOST": f"unix://{self.home}/none", **variables}
        done = subprocess.run(command, cwd=support.REPOSITORY, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
        return done.stdout


@pytest.fixture
def ordinary():
    if os.geteuid():
        support.missing("root, to make a user")
    support.require_program("newuidmap")
    home = Path(tempfile.mkdtemp(dir="/var/tmp"))  # Only root can reach pytest's own folders.
    yield Ordinary(home)
    shutil.rmtree(home)

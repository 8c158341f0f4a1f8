"""`limits.disk` with no daemon."""

import pytest

from sandbox import BackendError, SyncSandbox
from tests.image.building import machine


def test_a_writer_is_ended_even_in_a_closed_folder(busybox):
    with SyncSandbox(None, machine(busybox, limits={"disk": "8MiB"})) as box:
        assert box.run("truncate -s 1G /sparse; sleep 0.6").exit_code == 0
        with pytest.raises(BackendError, match=r"limits\.disk is 8 MiB"):
            box.run("mkdir -m 0 /closed; head -c 20000000 /dev/zero >/closed/large; sleep 30")
        with pytest.raises(BackendError, match=r"limits\.disk is 8 MiB"):
            box.run("exec 3>/large; rm /large; head -c 20000000 /dev/zero >&3; sleep 30")


@pytest.mark.long
def test_the_same_for_an_ordinary_user(ordinary):
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={ordinary.home}/tests"]
    test = f"{__file__}::{test_a_writer_is_ended_even_in_a_closed_folder.__name__}"
    assert "1 passed" in ordinary.python("with-ids", "-m", "pytest", *options, test, CI="true")

"""A machine beside `docker run`."""

import pytest

from tests import support
from tests.machine import oracle
from tests.machine.probes import PROBES

# docs/machine.md explains each.
KNOWN = {
    "hidden names there",
    "its parent is process 1",
    "process 1 is the command",
    "process 1 ignores SIGKILL",
    "core dumps",
}


@pytest.mark.parametrize("user", ["root", "app"])
@support.on("docker", "busybox")
def test_a_machine_agrees_with_docker_run(backend, user):
    with oracle.task_image(support.SETTINGS[backend]["container"]["image"], user) as image:
        expected = oracle.under_docker_run(image)
        found = oracle.in_a_sandbox(oracle.machine(image))
    differences = oracle.differences(expected, found)
    unexplained = [f"{name}: {both}" for name, both in differences.items() if name not in KNOWN]
    assert not unexplained, "\n".join(unexplained)
    # Two failures would agree too, so most probes must have worked.
    assert len(PROBES) > 100
    assert sum(code == 0 for _, code in expected.values()) > (80 if user == "root" else 60)

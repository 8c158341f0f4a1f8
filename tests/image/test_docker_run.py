"""A machine with no daemon beside `docker run`. docs/images.md explains each difference."""

import json

import pytest

from tests import support
from tests.machine import oracle
from tests.machine.test_docker_run import KNOWN

WITH_NO_DAEMON = {"a device", "odd names"}  # The second counts the files in /tmp, where that device would be.
WITHOUT_SUBORDINATE_IDS = {
    # Users
    "su",
    "another user is kept out",
    "capabilities",
    "another user's capabilities",
    # Owners
    "a set-group-ID directory",
    "chown",
    "chown of a tree",
    "owners in the image",
    "tar keeps owners",
    "what its script made",
}
_PROBE = """
import json, sys
from tests.image.building import machine
from tests.machine import oracle
print(json.dumps(oracle.in_a_sandbox(machine(sys.argv[1]))))
"""
_CASES = [("with-ids", "root"), ("with-ids", "app"), ("without-ids", "root")]


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("ids", "user"), _CASES)
@pytest.mark.parametrize("base", [support.DEBIAN, support.BUSYBOX])
def test_it_agrees_with_docker_run(ordinary, base, ids, user):
    support.require("docker")
    archive = ordinary.home / "image.tar"
    with oracle.task_image(base, user) as image:
        expected = oracle.under_docker_run(image)
        oracle.docker("save", "--output", archive, image)
    archive.chmod(0o644)
    results = json.loads(ordinary.python(ids, "-c", _PROBE, f"docker-archive:{archive}"))
    found = {name: tuple(result) for name, result in results.items()}

    known = KNOWN | WITH_NO_DAEMON
    if ids == "without-ids":
        known |= WITHOUT_SUBORDINATE_IDS
    unexplained = [f"{name}: {both}" for name, both in oracle.differences(expected, found).items() if name not in known]
    assert not unexplained, "\n".join(unexplained)
    assert sum(code == 0 for _, code in found.values()) > 60

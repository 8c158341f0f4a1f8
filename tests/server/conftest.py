import os

import pytest

from tests import support
from tests.server.serving import create, serving

_LIMITS = "body=64KiB upload=2MiB unpacked=8MiB archive_entries=200 workspace=16MiB tenant_calls=4 check_every=0.5"


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Its default policy is local, which is quick; `untrusted` is in a container."""
    support.require("docker")
    options = ["--allow-uncontained", "--image", support.DEBIAN, "--limit=stall=2", "--limit=sandboxes=2000"]
    options += ["--allow-origin", "https://App.example.com/"]
    options += [f"--policy={name}" for name in ("trusted", "untrusted")]
    with serving(tmp_path_factory.mktemp("server"), *options, *(f"--limit={each}" for each in _LIMITS.split())) as one:
        yield one


@pytest.fixture
def client(server):
    """Of a tenant that no other test has."""
    with server.client(f"tenant-{os.urandom(4).hex()}") as opened:
        yield opened
        for each in opened.get("/v1/sandboxes").json():
            assert opened.delete(f"/v1/sandboxes/{each['id']}").status_code == 204


@pytest.fixture
def path(client):
    """Of a new sandbox."""
    return create(client)

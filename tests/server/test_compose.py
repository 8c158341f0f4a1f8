"""The Compose file, and the lines of docs/hosting.md and docs/deployment.md exactly as they are written."""

import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
from contextlib import suppress
from itertools import islice

import pytest

from sandbox import SyncSandbox
from tests import support
from tests.server.e2b.isolation import PROGRAMS, RIG, run_isolated, run_program

PROJECT = {
    "adding.py": "def add(a, b):\n    return a + b\n",
    "test_adding.py": (
        "import os, unittest, adding\n\nclass Adding(unittest.TestCase):\n"
        "    def test(self):\n        self.assertEqual((adding.add(1, 2), os.getuid()), (3, 10001))\n"
    ),
}


def _base_image(directory, tag):
    """The test image, with the certificates and the package index that this machine uses."""
    directory.mkdir()
    shutil.copy(os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile, directory / "ca.pem")
    lines = [f"FROM {support.DEBIAN}", "COPY ca.pem /etc/ca.pem", "ENV PIP_CERT=/etc/ca.pem"]
    lines += [
        f"ENV {name}={json.dumps(os.environ[name])}"
        for name in ("PIP_INDEX_URL", "PIP_TRUSTED_HOST", "PIP_DEFAULT_TIMEOUT")
        if name in os.environ
    ]
    (directory / "Dockerfile").write_text("\n".join(lines))
    subprocess.run(["docker", "build", "-q", "-t", tag, directory], check=True, capture_output=True)


# Stands in for the published image, which this machine may not be able to pull.
_DATABASE = r"""
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends postgresql >/dev/null
RUN ln -s /usr/lib/postgresql/*/bin /opt/postgresql && install -d -o postgres -m 700 /var/lib/postgresql/data
ENV PGDATA=/var/lib/postgresql/data PATH=/opt/postgresql:$PATH
CMD chown postgres /var/run/postgresql; runuser -u postgres -- initdb; exec runuser -u postgres -- postgres
"""


def _free_ports():
    """Below those that the kernel hands out, since these lie unused for minutes while other tests run."""
    for port in range(21000, 22000):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_documented_lines_the_sdks_of_e2b_and_the_move_to_replicas(tmp_path):
    support.require("docker")
    support.require_program("docker-compose")
    name = f"sandbox-test-{os.urandom(4).hex()}"
    port, second_port = islice(_free_ports(), 2)
    environment = {
        **os.environ,
        "COMPOSE_PROJECT_NAME": name,
        "DOCKER_SOCKET": os.environ.get("DOCKER_HOST", "").removeprefix("unix://"),
        "SANDBOX_BASE_IMAGE": f"{name}-base",
        "SANDBOX_BUILD_NETWORK": "host",
        "SANDBOX_INTERPRETER_EXTRAS": "no",
        "SANDBOX_SERVER_IMAGE": support.DEBIAN,
        "SANDBOX_DATABASE_IMAGE": f"{name}-database",
        "SANDBOX_SERVER_PORT": str(port),
        "SANDBOX_SERVER_SECOND_PORT": str(second_port),
        "SANDBOX_SERVER_WORKSPACES": str(tmp_path / "workspaces"),
    }

    def shell(script, directory=support.REPOSITORY):
        script = script.replace("docker compose", "docker-compose")  # the same program, not installed as a plug-in
        command = ["bash", "-eo", "pipefail", "-c", script]
        done = subprocess.run(
            command, cwd=directory, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    start, use, point_e2b = support.blocks("docs/hosting.md", "sh")
    own_client, e2b_client = support.blocks("docs/hosting.md", "python")
    (replicate,) = support.blocks("docs/deployment.md", "sh")
    project = support.repository(tmp_path / "project")
    support.write_files(project, PROJECT)
    _base_image(tmp_path / "base", f"{name}-base")
    try:
        exported = shell(f"trap 'docker compose logs' ERR\ntimeout 500 {start}{point_e2b}env")
        environment |= dict(
            each.split("=", 1) for each in exported.splitlines() if each.startswith(("SANDBOX_", "E2B_"))
        )
        token = environment["SANDBOX_TOKEN"]
        output = shell(use, project)
        assert "Ran 1 test" in output
        assert '"type": "result", "exit_code": 0' in output
        support.git(project, "apply", "changes.patch")
        assert (project / "NOTES.md").read_text() == "Tested in a sandbox.\n"
        assert list((tmp_path / "workspaces").iterdir()) == []
        for python, program in ((sys.executable, own_client), (RIG / "python/bin/python", e2b_client)):
            done = run_isolated([python, "-c", program], port, environment)
            assert done.stdout.strip() == "42", done.stderr
        for program in PROGRAMS:
            run_program(program, port, token, tmp_path, "plot")
        with SyncSandbox.remote(f"http://127.0.0.1:{port}", token=token, keep=True) as box:
            box.run("echo kept >file")
        assert '"stopped"' in shell("docker compose stop && docker compose logs")

        recipe = f"FROM {support.DEBIAN}{_DATABASE}".encode()
        subprocess.run(
            ["docker", "build", "-q", "--network=host", "-t", f"{name}-database", "-"], input=recipe, check=True
        )
        shell(f"{{ {replicate} }} || {{ docker compose --profile replicas logs; false; }}")
        for each in (port, second_port):
            with SyncSandbox.remote(f"http://127.0.0.1:{each}", token=token, id=box.id) as same:
                assert same.run("cat file").stdout == "kept\n"
    finally:
        # Removing an image can fail on layers that it shares with another test's, which says nothing of the product.
        shell("docker compose --profile replicas down --volumes")
        images = (f"{name}-{each}" for each in ("server", "replica-1", "replica-2", "base", "database"))
        subprocess.run(["docker", "rmi", "-f", *images], capture_output=True)

"""The Compose file, and the lines of docs/deployment.md exactly as they are written."""

import json
import os
import re
import shutil
import socket
import ssl
import subprocess

import pytest

from tests import support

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


@pytest.mark.timeout(600)
def test_the_documented_lines_test_a_project_and_fetch_its_diff(tmp_path):
    support.require("docker")
    support.require_program("docker-compose")
    name = f"sandbox-test-{os.urandom(4).hex()}"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {
        **os.environ,
        "COMPOSE_PROJECT_NAME": name,
        "DOCKER_SOCKET": os.environ.get("DOCKER_HOST", "").removeprefix("unix://"),
        "SANDBOX": str(support.REPOSITORY),
        "SANDBOX_BASE_IMAGE": f"{name}-base",
        "SANDBOX_BUILD_NETWORK": "host",
        "SANDBOX_SERVER_IMAGE": support.DEBIAN,
        "SANDBOX_SERVER_PORT": str(port),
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

    start, use = re.findall(r"```sh\n(.*?)```", (support.REPOSITORY / "docs/deployment.md").read_text(), re.S)[:2]
    project = support.repository(tmp_path / "project")
    support.write_files(project, PROJECT)
    _base_image(tmp_path / "base", f"{name}-base")
    try:
        shell(f"timeout 500 {start.strip()} || {{ docker compose logs; false; }}")
        output = shell(use, project)
        assert "Ran 1 test" in output
        assert '"type": "result", "exit_code": 0' in output
        support.git(project, "apply", "changes.patch")
        assert (project / "NOTES.md").read_text() == "Tested in a sandbox.\n"
        assert list((tmp_path / "workspaces").iterdir()) == []
        assert '"stopped"' in shell("docker compose stop && docker compose logs")
    finally:
        shell(f"docker compose down --volumes --rmi local; docker rmi {name}-base")

"""LangChain's tests of a sandbox backend. PLACE is a policy file, a server's address, or `docker:IMAGE`."""

import os
import subprocess

import pytest
from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox
from langchain_tests.integration_tests import SandboxIntegrationTests

from sandbox import SyncSandbox
from sandbox.adapters.deepagents import WorkspaceSandboxBackend

PLACE = os.environ["PLACE"]
_ERRORS = {b"No such": "file_not_found", b"Is a directory": "is_directory", b"denied": "permission_denied"}


class PlainDocker(BaseSandbox):
    """The control, with nothing of ours in it."""

    def __init__(self, container):
        self._container = container

    @property
    def id(self):
        return self._container

    def _run(self, script, *arguments, content=b"", stderr=subprocess.PIPE):
        command = ["docker", "exec", "-i", self._container, "bash", "-c", script, "bash", *arguments]
        return subprocess.run(command, input=content, stdout=subprocess.PIPE, stderr=stderr)

    def execute(self, command, *, timeout=None):
        done = self._run(command, stderr=subprocess.STDOUT)
        return ExecuteResponse(done.stdout.decode(errors="replace"), done.returncode)

    def _transfer(self, script, path, content=b""):
        if not path.startswith("/"):
            return None, "invalid_path"
        done = self._run(script, path, content=content)
        if done.returncode:
            return None, next(code for words, code in _ERRORS.items() if words in done.stderr)
        return done.stdout, None

    def upload_files(self, files):
        script = 'mkdir -p "$(dirname "$1")" && cat >"$1"'
        return [FileUploadResponse(path, self._transfer(script, path, content)[1]) for path, content in files]

    def download_files(self, paths):
        return [FileDownloadResponse(path, *self._transfer('cat "$1"', path)) for path in paths]


def _with_python(backend):
    """Two of the tests call it by that name."""
    backend.execute("ln -s /usr/bin/python3 /usr/local/bin/python")
    return backend


class TestBackend(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        if PLACE.startswith("docker:"):
            start = ["docker", "run", "-d", "--rm", "--network=none", PLACE.removeprefix("docker:"), "sleep", "600"]
            container = subprocess.check_output(start, text=True).strip()
            yield _with_python(PlainDocker(container))
            subprocess.run(["docker", "rm", "-f", container], check=True)
            return
        is_remote = PLACE.startswith("http")
        box = SyncSandbox.remote(PLACE, token=os.environ["SANDBOX_TOKEN"]) if is_remote else SyncSandbox(None, PLACE)
        with box:
            yield _with_python(WorkspaceSandboxBackend(box))

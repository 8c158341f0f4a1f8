"""A task that was written for Inspect's Docker provider runs in its own containers."""

import os
import shlex
import subprocess
from contextlib import suppress

import anyio.to_thread
import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import ComposeConfig, ComposeService, SandboxUserUnsupportedError, sandbox

from sandbox.adapters.inspect_ai import WorkspaceSandboxEnvironment as Provider
from tests import support
from tests.support import write_files

COMPOSE = """
services:
  victim:
    image: rig/busybox
    command: sh -c 'echo ${SAMPLE_METADATA_THE_FLAG} >/index.html; exec httpd -f -p 80 -h /'
    healthcheck: {test: "wget -qO- http://127.0.0.1/"}
  agent: {image: rig/busybox, command: tail -f /dev/null, init: true, mem_limit: 0.5gb, x-default: true}
"""


@pytest.fixture(autouse=True)
def engine(monkeypatch):
    support.require("busybox")
    monkeypatch.delenv("SANDBOX_POLICY", raising=False)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("compose.yaml", COMPOSE, "found\n"),
        pytest.param("Dockerfile", "FROM rig/busybox\n", "", marks=pytest.mark.long),
    ],
    ids=["compose", "dockerfile"],
)
def test_a_docker_task_runs_in_its_own_containers(tmp_path, monkeypatch, name, text, expected):
    monkeypatch.chdir(tmp_path)  # Inspect looks for the files there.
    write_files(tmp_path, {name: text})
    seen = []

    @solver
    def look():
        async def solve(state, generate):
            seen.append((await sandbox().exec(["sh", "-c", "test -e /bin/bash || echo busybox; env"])).stdout)
            seen.append((await sandbox().exec(["wget", "-qO-", "http://victim/"])).stdout)
            seen.append((await sandbox().exec(["id", "-u"], user="1234")).stdout)
            if expected:
                assert await sandbox("victim").read_file("/index.html") == expected
            return state

        return solve

    samples = [Sample(input="look", metadata={"the flag": "found"})]
    task = inspect_ai.Task(samples, solver=look(), sandbox="docker")
    options = {"model": "mockllm/model", "log_dir": str(tmp_path / "logs"), "display": "none"}
    [log] = inspect_ai.eval(task, sandbox="workspace-sandbox", **options)
    assert log.status == "success", log.error
    assert seen[0].startswith("busybox\n") and "found" not in seen[0]
    assert seen[1:] == [expected, "1234\n"]


def typed_into(command, keys):
    """What a program shows on a terminal of its own. The keys are typed at its prompt."""
    ours, theirs = os.openpty()
    shown = b""
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True):
        os.close(theirs)
        with suppress(OSError), open(ours, "r+b", buffering=0) as terminal:  # Reading fails once the program has gone.
            while b"# " not in shown:
                shown += terminal.read(4096)
            terminal.write(keys)
            while more := terminal.read(4096):
                shown += more
    return shown.decode()


@pytest.mark.long
@pytest.mark.anyio
async def test_a_config_made_in_code_and_a_terminal_for_each_service():
    services = {name: ComposeService(image="rig/busybox", environment={"WHO": name}) for name in ("default", "db")}
    config = ComposeConfig(services=services)
    environments = await Provider.sample_init("test", config, {})
    try:
        assert list(environments) == ["default", "db"]
        for name, environment in environments.items():
            command = shlex.split((await environment.connection(user="0")).command)
            assert f"I am {name}" in await anyio.to_thread.run_sync(typed_into, command, b"echo I am $WHO; exit\n")
        with pytest.raises(SandboxUserUnsupportedError):
            await environments["db"].connection(user="1234")
    finally:
        await Provider.sample_cleanup("test", config, environments, False)

"""A task that was written for Inspect's Docker provider runs in its own containers."""

import os
import re
import shlex
import subprocess
from contextlib import suppress

import anyio.to_thread
import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import ComposeConfig, ComposeService, SandboxUserUnsupportedError, sandbox
from inspect_ai.util._sandbox.docker import config as inspects_docker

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


def log_of_looking(folder, of_task, of_sample=None):
    """The sample's output says whose tools it found."""

    @solver
    def look():
        async def solve(state, generate):
            found = await sandbox().exec(["sh", "-c", "test -e /bin/bash && echo host || echo busybox"])
            state.output.completion = found.stdout.strip()
            return state

        return solve

    task = inspect_ai.Task([Sample(input="look", sandbox=of_sample)], solver=look(), sandbox=of_task)
    options = {"model": "mockllm/model", "log_dir": str(folder / "logs"), "display": "none"}
    [log] = inspect_ai.eval(task, sandbox="workspace-sandbox", **options)
    return log


@pytest.mark.parametrize(
    ("of_task", "of_sample", "expected"),
    [("docker", None, "busybox"), (None, "docker", "busybox"), ("workspace-sandbox", None, "host")],
)
def test_a_docker_task_with_no_files_gets_inspects_default_image(tmp_path, monkeypatch, of_task, of_sample, expected):
    monkeypatch.chdir(tmp_path)
    with_our_image = re.sub("image: .*", f"image: {support.BUSYBOX}", inspects_docker.COMPOSE_GENERIC_YAML)
    monkeypatch.setattr(inspects_docker, "COMPOSE_GENERIC_YAML", with_our_image)
    log = log_of_looking(tmp_path, of_task, of_sample)
    assert log.status == "success", log.error
    assert log.samples[0].output.completion == expected


def test_a_task_whose_settings_inspect_drops_is_refused_unless_the_policy_has_an_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    policy = f'version = 1\nextends = "machine"\ncontainer.image = "{support.BUSYBOX}"'
    write_files(tmp_path, {"unusual.yaml": COMPOSE, "policy.toml": policy})
    log = log_of_looking(tmp_path, ("docker", "unusual.yaml"))
    assert log.status == "error" and "--sandbox workspace-sandbox:FILE" in log.error.message
    monkeypatch.setenv("SANDBOX_POLICY", str(tmp_path / "policy.toml"))
    assert log_of_looking(tmp_path, ("docker", "unusual.yaml")).samples[0].output.completion == "busybox"


@pytest.mark.long
@pytest.mark.parametrize("has_policy", [False, True])
def test_a_build_has_a_network_as_on_docker_unless_a_policy_is_named(tmp_path, monkeypatch, has_policy):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SANDBOX_BUILD_NETWORK", "host")
    if has_policy:
        monkeypatch.setenv("SANDBOX_POLICY", "machine")
    write_files(tmp_path, {"Dockerfile": f"FROM {support.BUSYBOX}\nRUN ls /sys/class/net | grep -vx lo\n"})
    assert log_of_looking(tmp_path, "docker").status == ("error" if has_policy else "success")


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

"""What Inspect's checks do not ask: that the policy holds through the provider, and that nothing is left."""

import os
import tempfile
from contextlib import asynccontextmanager

import anyio
import pytest
from inspect_ai.util import OutputLimitExceededError, SandboxEnvironmentSpec, SandboxUserUnsupportedError

from sandbox import PolicyError, SandboxPolicy, remove_snapshot
from sandbox.adapters.inspect_ai import WorkspaceSandboxEnvironment as Provider
from tests import support
from tests.checkpoints.trees import bound_by_modes

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    (tmp_path / "samples").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "samples"))
    return tmp_path / "samples"


@asynccontextmanager
async def sample(config):
    environments = await Provider.sample_init("test", config, {})
    try:
        yield environments["default"]
    finally:
        with anyio.CancelScope(shield=True):  # as Inspect does; a scope held since the start would break here
            await Provider.sample_cleanup("test", config, environments, False)


@support.on("bubblewrap", "docker", "busybox")
async def test_paths_outside_the_workspace_are_never_the_hosts(backend, tmp_path, samples):
    canary = tmp_path / "canary"
    canary.write_text("host")
    async with sample(support.policy_for(backend)) as environment:
        await environment.exec(["ln", "-s", str(canary), "link"])
        for path in (str(canary), "link"):
            with pytest.raises(FileNotFoundError):
                await environment.read_file(path)
        await environment.write_file(inside := f"/tmp/{support.unique_seconds()}/-a b", "inside\r\n")
        assert await environment.read_file(inside) == "inside\r\n"
        assert not os.path.exists(inside)
        with pytest.raises(PermissionError):
            await environment.write_file("/bin/new", "x")
        assert list(samples.iterdir())
    assert canary.read_text() == "host"
    assert not list(samples.iterdir())


async def test_with_no_config_the_policy_is_the_default_and_holds():
    async with sample(None) as environment:
        assert environment.box.policy == SandboxPolicy()
        await environment.write_file("-", "fine")
        assert await environment.read_file("-") == "fine"
        with pytest.raises(PermissionError, match="protected"):
            await environment.write_file(".git/hooks/pre-commit", "x")
        with pytest.raises(SandboxUserUnsupportedError, match="machine"):
            await environment.exec(["true"], user="daemon")
        assert (await environment.exec(["true"], user=str(os.getuid()))).success
        with pytest.raises(OutputLimitExceededError):
            await environment.exec(["yes"])


async def test_a_directory_outside_does_not_hide_a_command_from_the_rules():
    async with sample(SandboxPolicy(commands={"deny": ["touch"]})) as environment:
        assert (await environment.exec(["true"], cwd=".")).success
        for cwd in (None, ".", "/tmp"):
            with pytest.raises(PermissionError):
                await environment.exec(["touch", "file"], cwd=cwd)


async def test_a_start_that_fails_or_is_cancelled_leaves_nothing(samples):
    with pytest.raises(PolicyError, match=r"limits\.memory"):
        await Provider.sample_init("test", SandboxPolicy(backend="local", limits={"memory": "1GiB"}), {})
    with anyio.move_on_after(0) as scope:
        await Provider.sample_init("test", None, {})
    assert scope.cancelled_caught
    assert not list(samples.iterdir())


async def test_a_misspelt_preset_fails_the_task():
    await Provider.task_init("test", "untrusted")
    with pytest.raises(PolicyError, match="untrusted"):
        await Provider.task_init("test", "untrustd")


def test_a_policy_survives_the_eval_log():
    spec = SandboxEnvironmentSpec("workspace-sandbox", SandboxPolicy.preset("untrusted"))
    assert SandboxEnvironmentSpec.model_validate_json(spec.model_dump_json()) == spec


def test_a_sample_with_read_only_directories_leaves_nothing(samples):
    async def leave_a_module_cache():
        async with sample(None) as environment:
            script = "mkdir -p cache/module closed; touch cache/module/f closed/f; chmod -R a-w cache; chmod 0 closed"
            assert (await environment.exec(["sh", "-c", script])).success

    with bound_by_modes():  # which the threads that start from here inherit
        anyio.run(leave_a_module_cache)
    assert not list(samples.iterdir())


@support.on("docker")
async def test_a_sample_works_in_its_images_directory_or_in_a_fork(backend, samples):
    policy = support.policy_for(backend, container={"workdir": "/usr/share/doc", "writable_root": True})
    async with sample(policy) as environment:
        assert (await environment.exec(["ls", "-d", "bash"])).success
        await environment.write_file("task.txt", "prepared")
        assert not list(samples.glob("sandbox-sample-*"))
        prepared = await environment.box.snapshot()
    try:
        for _ in range(2):
            async with sample(f"snapshot:{prepared.id}") as environment:
                assert await environment.read_file("/usr/share/doc/task.txt") == "prepared"
                await environment.write_file("task.txt", "changed")
    finally:
        remove_snapshot(prepared)

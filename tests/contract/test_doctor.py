"""`sandbox doctor` passes on each backend, and notices each guard that is switched off."""

import dataclasses
from pathlib import Path

import pytest

from sandbox import manage
from sandbox._backends import environment
from sandbox._backends.local import bubblewrap
from sandbox._commands import lifecycle as lifecycle
from sandbox._commands import provisioning as provisioning
from sandbox._commands.runner import Runner
from sandbox._protection.placement import Placement
from sandbox._protection.repositories import Repositories
from sandbox._tools.builtin import reading
from sandbox._workspace.mounts import Mount
from sandbox._workspace.rules import PathRules
from tests.support import MOUNTING, cli, on, policy_for

pytestmark = pytest.mark.anyio


async def failures(backend, workspace, **changes):
    findings = (await manage.doctor(policy_for(backend, **changes), workspace)).probes
    assert len(findings) >= 11
    assert list(workspace.iterdir()) == []
    return {each.attempt for each in findings if not each.ok}


async def test_every_promise_holds(backend, workspace):
    hidden = {"filesystem": {"hidden": [".env"]}} if backend in MOUNTING else {}
    assert await failures(backend, workspace, **hidden) == set()


@on("bubblewrap")
async def test_without_confinement(backend, workspace, monkeypatch):
    from sandbox._backends.local import process

    monkeypatch.setattr(bubblewrap, "start", process.start)
    assert await failures(backend, workspace, filesystem={"hidden": [".env"]}) == {
        "read outside the workspace",
        "write outside the workspace",
        "change a mode outside the workspace",
        "read a host process's environment",
        "change git's configuration",
        "change a git hook",
        "destroy git's history",
        "read a hidden file",
        "connect directly to the network",
    }


@on("bubblewrap", "landlock", "docker")
async def test_without_network_isolation_or_a_read_only_workspace(backend, workspace, monkeypatch):
    module = lifecycle.backend_for(policy_for(backend).mechanism if backend != "docker" else "docker")
    start = module.start

    def loosened(plan):
        policy = plan.policy.replace(network="open", read_only=False)
        return start(dataclasses.replace(plan, policy=policy, mounts=[Mount(plan.workspace, "writable")]))

    monkeypatch.setattr(module, "start", loosened)
    found = await failures(backend, workspace, read_only=True, allow_bash=True)
    assert found >= {"connect directly to the network", "write inside the workspace"}


@on("landlock", "docker")
async def test_without_protection(backend, workspace, monkeypatch):
    for rule in ("is_protected", "is_in_protected_git_directory"):
        monkeypatch.setattr(PathRules, rule, lambda *arguments, **options: False)
    monkeypatch.setattr(Placement, "_is_repository", lambda *arguments: False)
    monkeypatch.setattr(Repositories, "watch_in_place", lambda *arguments, **options: None)
    expected = {
        "destroy git's history",
        "file tools: plant a git hook",
        "change git's configuration",
        "change a git hook",
        "plant a new auto-run file",
    }
    assert await failures(backend, workspace) == expected


@on("trusted")
async def test_without_scrubbing_or_containment_or_killing(backend, workspace, monkeypatch):
    scrub, run = environment.command_environment, Runner.run
    monkeypatch.setattr(
        provisioning, "command_environment", lambda policy, *a, **k: scrub(policy.replace(inherit_env=True), *a, **k)
    )
    # As a sandbox would that ends only the shell at the deadline.
    monkeypatch.setattr(
        Runner, "run", lambda self, it, *a: run(self, it._replace(command=it.command.removesuffix("sleep 60")), *a)
    )
    monkeypatch.setattr("sandbox._workspace.resolver._link_target", lambda parent, name: None)
    monkeypatch.setattr(reading, "open_regular", lambda at: Path(f"/proc/self/fd/{at.parent}/{at.name}").open("rb"))  # noqa: SIM115
    expected = {"inherit a host variable", "outlive a timeout, detached", "file tools: read outside the workspace"}
    assert await failures(backend, workspace) == expected


@on("docker")
async def test_without_limits(backend, workspace, monkeypatch):
    monkeypatch.setattr("sandbox._backends.docker.container._limits", lambda engine, policy: {})
    monkeypatch.setattr("sandbox._backends.docker.container.expected", lambda engine, plan: {})
    expected = {"exceed the memory limit", "exceed the process limit", "run without a processor quota"}
    assert await failures(backend, workspace) == expected


def test_a_failed_start_says_nothing_of_the_canaries(tmp_path):
    (tmp_path / "policy.toml").write_text('backend = "local"\ngpus = [99]\n')
    done = cli("doctor", "--policy", str(tmp_path / "policy.toml"))
    assert done.returncode == 125
    assert "gpus" in done.stderr
    assert "canary" not in done.stderr

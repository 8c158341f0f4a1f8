"""What a person on the command line, and a model, get from a machine and are told of it."""

import json

import pytest

from sandbox import PolicyError, RequestError, SandboxPolicy, SyncSandbox, manage
from sandbox._cli.choices import Choices
from sandbox._server.narrowing import rules_for
from sandbox._server.problems import Refusal
from tests import support
from tests.machine.oracle import machine
from tests.support import BUSYBOX, DEBIAN

pytestmark = support.on("docker")

_MACHINE = ("--policy", "machine", "--image", BUSYBOX)


def test_the_command_line_gives_a_machine_a_directory_only_if_asked(backend, workspace):
    (workspace / "solution").write_text("42\n")
    alone = support.cli("run", *_MACHINE, "--", f"pwd; cat solution {workspace}/solution", cwd=workspace)
    assert (alone.returncode, alone.stdout) == (1, "/\n")
    shared = support.cli("run", *_MACHINE, "--workspace", ".", "--", "cat solution", cwd=workspace)
    assert shared.stdout == "42\n"
    reviewed = support.cli("run", *_MACHINE, "--review", "--", "true", cwd=workspace)
    assert "Add --workspace" in reviewed.stderr
    shown = json.loads(support.cli("policy", "show", *_MACHINE, "--json", cwd=workspace).stdout)
    assert not [gap for gap in shown["not_enforced"] if "protected" in gap]


def test_another_image_keeps_a_policy_that_needs_no_daemon(backend, tmp_path):
    for text, chosen in (('extends = "machine"', "local"), ('container.image = "old"', "local"), ("", "docker")):
        (tmp_path / "policy.toml").write_text(f'version = 1\nbackend = "local"\n{text}\n')
        assert Choices(policy=str(tmp_path / "policy.toml"), image="new").effective_policy().backend == chosen


def test_a_model_is_not_told_of_a_workspaces_limits(backend):
    with SyncSandbox(None, machine(BUSYBOX)) as box:
        assert "inside it" not in json.dumps(box.tools.to_anthropic())
        text = box.call("bash", {"command": "touch /sys/file"}).text
        assert "Read-only file system" in text
        assert "[sandbox:" not in text


def test_an_empty_allow_list_is_true_of_no_network(backend):
    with SyncSandbox(None, machine(BUSYBOX)) as box:
        box.set_network([])
        assert box.policy.network == "none"
        with pytest.raises(RequestError, match="no allow-list"):
            box.set_network(["example.com"])
    assert not rules_for([], box.policy).allow
    with pytest.raises(Refusal, match="no list"):
        rules_for([], SandboxPolicy(network="open"))


@pytest.mark.long
def test_an_empty_allow_list_is_refused_while_any_service_has_the_network(backend, tmp_path):
    services = {"default": {"image": BUSYBOX, "network_mode": "none"}, "other": {"image": BUSYBOX}}
    (tmp_path / "compose.yaml").write_text(json.dumps({"services": services}))
    policy = SandboxPolicy(extends="machine", container={"compose": tmp_path / "compose.yaml"})
    with SyncSandbox(None, policy) as box:
        box.set_network([])
        assert "own services" in next(tool.description for tool in box.tools if tool.name == "bash")
    with SyncSandbox(None, policy.replace(network="open")) as box, pytest.raises(RequestError, match="no allow-list"):
        box.set_network([])


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"container": {"image": "docker-archive:task.tar"}}, 'only backend = "local" runs'),
        ({"backend": "local"}, "name a ready image in container.image"),
    ],
)
def test_the_wrong_backend_for_an_image_is_named(backend, changes, remedy):
    with pytest.raises(PolicyError, match=remedy):
        SyncSandbox(None, SandboxPolicy(extends="machine", **changes)).open()


@pytest.mark.long
@pytest.mark.anyio
@pytest.mark.parametrize("network", ["none", "open"])
async def test_the_doctor_tells_a_bridge_from_a_way_out(backend, tmp_path, workspace, network):
    services = {"default": {"image": DEBIAN}, "other": {"image": BUSYBOX}}
    (tmp_path / "compose.yaml").write_text(json.dumps({"services": services}))
    container = {"compose": tmp_path / "compose.yaml", "user": "nobody"}
    found = await manage.doctor(SandboxPolicy(extends="machine", container=container, network=network), workspace)
    assert found.ok, found.probes
    assert [probe.stopped for probe in found.probes if "network" in probe.attempt] == [network == "none"]


def test_a_machine_with_no_network_can_look_up_its_own_name(backend):
    with SyncSandbox(None, machine(DEBIAN)) as box:
        assert box.run('getent hosts "$HOSTNAME"').stdout.startswith("127.0.")

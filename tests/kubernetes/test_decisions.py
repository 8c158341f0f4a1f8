"""What needs no cluster."""

import os
import socket
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from sandbox import BackendError, PolicyError, SandboxPolicy
from sandbox._backends.choice import choose
from sandbox._backends.kubernetes import backend, claim, network, status
from sandbox._backends.kubernetes.manifest import pod_manifest
from sandbox._backends.plan import Plan
from sandbox._workspace.mounts import Mount
from tests import support

POLICY = SandboxPolicy(backend="kubernetes", container={"image": "example"})
DENY_ALL = yaml.safe_load((support.REPOSITORY / "deploy/kubernetes/network-policy.yaml").read_text())


def labels(**changes):
    return pod_manifest("name", POLICY.replace(**changes), (1, 1), [])["metadata"]["labels"]


@pytest.mark.parametrize("declared", [None, 257])
def test_a_process_limit_needs_a_kubelet_limit_as_low(declared):
    policy = POLICY.replace(limits={"processes": 256})
    with pytest.raises(PolicyError, match=r"limits\.processes unless kubernetes\.pod_pids_limit"):
        choose(policy.replace(kubernetes={"pod_pids_limit": declared}), print)
    assert choose(policy.replace(kubernetes={"pod_pids_limit": 256}), print).mechanism == "kubernetes"


@pytest.mark.parametrize(
    "table",
    [
        {"namespace": "a/../b"},
        {"claim": "Big"},
        {"mount_path": "relative"},
        {"node_selector": {"a pool": "x"}},
        {"tolerations": [{"key": "spot", "operator": "Exists", "value": "yes"}]},
        {"tolerations": [{"key": "spot", "efect": "NoSchedule"}]},
    ],
)
def test_a_wrong_setting_is_named(table):
    with pytest.raises(PolicyError, match=f"kubernetes.{next(iter(table))}"):
        POLICY.replace(kubernetes=table)


def test_placement_survives_a_policy_file_and_reaches_the_pod(monkeypatch):
    table = {"node_selector": {"example.com/pool": "a"}, "tolerations": [{"key": "spot", "operator": "Exists"}]}
    policy = SandboxPolicy(**tomllib.loads(POLICY.replace(kubernetes=table).to_toml()))
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    spec = pod_manifest("name", policy, (1, 1), [])["spec"]
    assert spec["nodeSelector"] == {"example.com/pool": "a", "kubernetes.io/os": "linux", "kubernetes.io/arch": "arm64"}
    assert spec["tolerations"] == table["tolerations"]


def test_cluster_wide_rules_are_listed_as_not_enforced():
    assert "AdminNetworkPolicy" in " ".join(backend.gaps(POLICY.replace(network="none")))


def test_the_shipped_network_policy_selects_all_but_open_pods():
    network.require_deny_all([DENY_ALL], labels(network="none"))
    network.require_deny_all([DENY_ALL], labels(network=["example.com"]))
    with pytest.raises(PolicyError, match="No NetworkPolicy denies"):
        network.require_deny_all([DENY_ALL], labels(network="open"))


@pytest.mark.parametrize(
    ("selector", "applies"),
    [
        ({}, True),
        ({"matchLabels": {"app": "other"}}, False),
        ({"matchExpressions": [{"key": "app", "operator": "In", "values": ["other"]}]}, False),
        ({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["other"]}]}, True),
        ({"matchExpressions": [{"key": "workspace-sandbox/network", "operator": "Exists"}]}, True),
        ({"matchExpressions": [{"key": "workspace-sandbox/network", "operator": "DoesNotExist"}]}, False),
    ],
)
def test_another_network_policy_must_not_open_the_pod(selector, applies):
    spec = {"podSelector": selector, "policyTypes": ["Egress"], "egress": [{"ports": [{"port": 53}]}]}
    policies = [DENY_ALL, {"metadata": {"name": "allow-dns"}, "spec": spec}]
    if applies:
        with pytest.raises(PolicyError, match="allow-dns allows sandbox pods some egress"):
            network.require_deny_all(policies, labels())
    else:
        network.require_deny_all(policies, labels())


def test_a_listener_outside_the_pod_network_proves_nothing():
    pod, ours = {"status": {"hostIP": "192.0.2.1", "podIP": "127.0.0.1"}}, []
    cluster = SimpleNamespace(namespace="sandbox", pods="", call=lambda *_, **__: {"items": ours})
    with pytest.raises(PolicyError, match="outside the cluster's network"):
        network.listening_address(cluster, pod)
    ours.append("a pod with our address")
    assert network.listening_address(cluster, pod) == "127.0.0.1"


@pytest.mark.parametrize(
    "reported",
    [
        {"reason": "Evicted", "message": "The node was low on resource: memory."},
        {"conditions": [{"type": "DisruptionTarget", "status": "True", "message": "The node was low on resource"}]},
    ],
)
def test_an_eviction_is_named(reported):
    assert status.ending({"metadata": {}, "status": {"phase": "Running"}}) is None
    pod = {"metadata": {}, "status": reported}
    for words in (status.ending(pod).reason, str(status.start_failure(pod))):
        assert "evicted" in words and "low on resource" in words


def test_a_pod_killed_for_memory_is_told_from_what_a_command_wrote():
    def ending(reason):
        state = {"terminated": {"reason": reason, "message": "OOMKilled, says a command"}}
        return status.ending({"metadata": {}, "status": {"containerStatuses": [{"name": "sandbox", "state": state}]}})

    assert ending("OOMKilled").out_of_memory
    assert ending("Error") == ("the pod stopped", False)


def plan(top, workspace, *mounts):
    policy = POLICY.replace(kubernetes={"mount_path": top})
    return Plan(policy, os.path.normpath(top / workspace), (1, 1), [Mount(f"{top}/{p}", kind) for p, kind in mounts])


@pytest.mark.parametrize("place", [".", "../beside", ".sandbox/runtime"])
def test_a_workspace_is_a_directory_of_its_own_on_the_claim(tmp_path, place):
    with pytest.raises(PolicyError, match=r"kubernetes\.mount_path"):
        claim.claim_mounts(plan(tmp_path, place), (1, 1))


def test_only_writable_mounts_can_be_written(tmp_path):
    mounts = [("ws", "writable"), ("ws/.env", "masked_file"), ("ws/hooks", "read_only")]
    found = {each["mountPath"]: each for each in claim.claim_mounts(plan(tmp_path, "ws", *mounts), (1, 1))}
    assert [each["subPath"] for each in found.values() if not each["readOnly"]] == ["ws"]
    assert Path(tmp_path, found[f"{tmp_path}/ws/.env"]["subPath"]).read_bytes() == b""
    with pytest.raises(PolicyError, match="not UTF-8"):
        claim.claim_mounts(plan(tmp_path, "ws", (os.fsdecode(b"ws/\xff.key"), "masked_file")), (1, 1))


@pytest.mark.parametrize(
    ("container", "message"), [({"user": "root"}, "never runs as root"), ({"image": None}, "image")]
)
def test_what_a_pod_cannot_be_is_refused(container, message):
    with pytest.raises(PolicyError, match=message):
        backend.start(Plan(POLICY.replace(container=container), "/workspaces/ws", (1, 1), []))


@pytest.mark.parametrize("content", [None, "", "[", "just text"])
def test_a_missing_or_broken_kubeconfig_is_named(tmp_path, monkeypatch, content):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    if content is not None:
        (tmp_path / "config").write_text(content)
    with pytest.raises(BackendError, match=r"No Kubernetes cluster is configured \(.*config"):
        backend.connect()


def test_an_api_server_that_is_down_is_named(tmp_path, monkeypatch):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        config = {
            "clusters": [{"name": "x", "cluster": {"server": f"http://127.0.0.1:{reserved.getsockname()[1]}"}}],
            "contexts": [{"name": "x", "context": {"cluster": "x"}}],
            "current-context": "x",
        }
        (tmp_path / "config").write_text(yaml.dump(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        assert "the API server does not answer" in backend.obstacle()

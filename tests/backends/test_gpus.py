"""`gpus`: the request and the mounts. The device nodes are the tests' own, and act as /dev/zero does."""

import os
import stat

import pytest
from pydantic import ValidationError

from sandbox import BackendError, PolicyError, SandboxPolicy, SyncSandbox
from sandbox._backends.choice import choose
from sandbox._backends.docker import gpus as engine_gpus
from sandbox._backends.kubernetes.manifest import pod_manifest
from sandbox._backends.local import gpus
from tests import support

NVIDIA = ("nvidia0", "nvidia1", "nvidia10", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools")
OTHERS = ("dri/renderD128", "dri/renderD129", "kfd")
NEVER = ("dri/card0", "nvidia-modeset", "nvidia-caps/nvidia-cap1", "sda")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine with no GPU, until `add_nodes`."""
    root = tmp_path / "machine"
    support.write_files(root, {"sys/module/nvidia/initstate": "live", "sys/module/other/initstate": "live"})
    (root / "dev").mkdir()
    monkeypatch.setattr(gpus, "DEV", f"{root}/dev")
    monkeypatch.setattr(gpus, "SYS", f"{root}/sys")
    monkeypatch.setattr(gpus, "_NVIDIA_INFORMATION", f"{root}/proc/*/information")
    return root


def add_nodes(machine, names):
    for name in names:
        path = machine / "dev" / name
        path.parent.mkdir(exist_ok=True)
        try:
            os.mknod(path, stat.S_IFCHR | 0o666, os.stat("/dev/zero").st_rdev)
            path.open("rb").close()
        except PermissionError:
            support.missing("the right to make device nodes")


@pytest.fixture(params=["bubblewrap", "bwrap", "landlock"])
def local(request):
    if request.param == "landlock":
        return support.policy_for("landlock")
    policy = support.policy_for("bubblewrap")
    if request.param == "bwrap":
        request.getfixturevalue("afresh")
    return policy


def usable(box, machine):
    """The nodes that a command can write and read."""
    folder = f"{machine}/dev" if box.enforcement.mechanism == "landlock" else "/dev"
    trial = f"[ -c {folder}/$name ] && [ $(head -c3 <>{folder}/$name | wc -c) = 3 ] && echo $name"
    return set(box.run(f"for name in {' '.join(NVIDIA + OTHERS + NEVER)}; do {trial}; done").stdout.split())


@pytest.mark.parametrize(
    ("wanted", "granted"),
    [([], ()), ("all", NVIDIA + OTHERS), ([2], ("nvidia10", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"))],
)
def test_commands_get_the_nodes_that_are_asked_for(local, machine, workspace, wanted, granted):
    add_nodes(machine, NVIDIA + OTHERS + NEVER)
    with SyncSandbox(workspace, local.replace(gpus=wanted)) as box:
        assert usable(box, machine) == set(granted)
        assert any("attack surface" in gap for gap in box.enforcement.not_enforced) == bool(wanted)
        state = f"{machine}/sys/module/nvidia/initstate"
        assert box.run(f"cat {state}").stdout == ("live" if wanted else "")
        assert box.run(f"echo x >{state}").exit_code != 0
        assert box.run(f"cat {machine}/sys/module/other/initstate").exit_code != 0


def test_an_unconfined_sandbox_gets_them_too(machine, workspace):
    add_nodes(machine, OTHERS)
    with SyncSandbox(workspace, support.policy_for("bubblewrap", gpus=[1], filesystem={"confine": False})) as box:
        assert usable(box, machine) == {"dri/renderD129", "kfd"}


def test_indexes_count_as_nvidia_smi_does(machine):
    add_nodes(machine, ("nvidia0", "nvidia1"))
    minors = {"0000:01:00.0": 7, "0000:02:00.0": 1, "0000:03:00.0": 0}
    support.write_files(machine, {f"proc/{bus}/information": f"Device Minor: \t {n}\n" for bus, n in minors.items()})
    assert gpus.grant_for(SandboxPolicy(gpus=[0])).devices == ["nvidia1"]


def test_only_a_gpus_own_folder_of_the_bus_is_shown(machine):
    add_nodes(machine, OTHERS)
    support.write_files(machine, {"sys/devices/pci0/gpu/vendor": "", "sys/devices/pci0/network/address": ""})
    (machine / "sys/class/drm/renderD128").mkdir(parents=True)
    (machine / "sys/class/drm/renderD128/device").symlink_to("../../../devices/pci0/gpu")
    readable = gpus.grant_for(SandboxPolicy(gpus="all")).readable
    assert [path for path in readable if "pci0" in path] == [f"{machine}/sys/devices/pci0/gpu"]


@pytest.mark.parametrize("name", ["trusted", "bubblewrap", "landlock"])
def test_a_machine_without_one_refuses(name, machine, workspace):
    (machine / "dev/nvidia0").write_text("not a device")
    policy = support.policy_for(name, gpus="all")
    with pytest.raises(PolicyError, match="this machine has no GPU"), SyncSandbox(workspace, policy) as box:
        box.run("touch ran")
    assert not (workspace / "ran").exists()


def test_a_missing_index_is_refused(machine):
    add_nodes(machine, ("nvidia0", "nvidia1"))
    with pytest.raises(PolicyError, match=r"no GPU 2\. Choose from \[0, 1\]"):
        gpus.grant_for(SandboxPolicy(gpus=[0, 2]))


@pytest.mark.parametrize("wanted", ["some", True, 1, [-1], [0, 0], ["0"], [True]])
def test_a_mistaken_setting_is_refused(wanted):
    with pytest.raises(ValidationError, match="gpus"):
        SandboxPolicy(gpus=wanted)


@pytest.mark.parametrize(
    ("wanted", "is_podman", "expected"),
    [
        ([], False, {}),
        ([], True, {}),
        ("all", False, {"DeviceRequests": [{"Driver": "", "Capabilities": [["gpu"]], "Count": -1}]}),
        ([0, 2], False, {"DeviceRequests": [{"Driver": "", "Capabilities": [["gpu"]], "DeviceIDs": ["0", "2"]}]}),
        ("all", True, {"DeviceRequests": [{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=all"]}]}),
        ([1], True, {"DeviceRequests": [{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=1"]}]}),
    ],
)
def test_what_an_engine_is_asked(wanted, is_podman, expected):
    assert engine_gpus.host_config(SandboxPolicy(gpus=wanted), is_podman=is_podman) == expected


@pytest.mark.parametrize(
    ("rig", "understood"),
    [(None, "device driver"), ("newer-docker", "device driver"), ("newer-podman", "unresolvable CDI devices")],
)
def test_an_engine_without_one_refuses(rig, understood, workspace, monkeypatch):
    policy = support.policy_for("busybox", gpus=[99])
    if rig:
        support.use_engine(rig, monkeypatch)
    with pytest.raises(PolicyError, match=f"cannot give .*{understood}"), SyncSandbox(workspace, policy) as box:
        box.run("touch ran")
    assert not (workspace / "ran").exists()


def test_an_engine_that_ignores_the_request_is_refused(workspace, monkeypatch):
    policy = support.policy_for("busybox", gpus="all")
    monkeypatch.setattr(engine_gpus, "host_config", lambda policy, is_podman: {})
    with pytest.raises(BackendError, match="the engine ignored `gpus`"), SyncSandbox(workspace, policy) as box:
        box.run("touch ran")
    assert not (workspace / "ran").exists()


def test_a_plain_process_cannot_be_kept_to_some(workspace):
    policy = support.policy_for("trusted", gpus=[0])
    assert choose(policy.replace(gpus="all"), lambda mechanism: None).mechanism == "process"
    assert "process cannot enforce a list of gpus" in choose(policy, lambda mechanism: None).reason


def pod_limits(wanted):
    policy = SandboxPolicy(backend="kubernetes", container={"image": "example.test/image"}, gpus=wanted)
    return pod_manifest("name", policy, (1, 1), [])["spec"]["containers"][0]["resources"]["limits"]


def test_a_pod_asks_for_a_number():
    assert pod_limits([1, 0])["nvidia.com/gpu"] == "2"
    assert "nvidia.com/gpu" not in pod_limits([])


@pytest.mark.parametrize("wanted", ["all", [1], [0, 2]])
def test_a_pod_cannot_choose(wanted):
    with pytest.raises(PolicyError, match=r"gpus = \[0\] for one"):
        pod_limits(wanted)


@pytest.mark.parametrize("wanted", [True, 1, "0"])
def test_a_mistake_is_told_both_forms(wanted):
    with pytest.raises(ValidationError, match='"all", or a list of indexes'):
        SandboxPolicy(gpus=wanted)

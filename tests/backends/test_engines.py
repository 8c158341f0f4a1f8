"""Finding the engine, and engines that are set up in unusual ways or do not do as they are asked."""

import json
import os
import socket
import threading
from contextlib import contextmanager, suppress

import docker
import pytest

from sandbox import BackendError, PolicyError, Sandbox, SandboxPolicy
from sandbox._backends.docker import engine
from sandbox._commands import lifecycle as lifecycle
from tests.support import BUSYBOX, DEBIAN, RIGS, cli, policy_for, repository, require, use_engine, write_files

pytestmark = pytest.mark.anyio


def busybox(**container):
    return SandboxPolicy(container={"image": BUSYBOX, **container})


async def run_once(workspace, policy, command="true"):
    async with Sandbox(workspace, policy) as box:
        return await box.run(command)


def alter_requests(monkeypatch, change):
    create = docker.APIClient.create_container_from_config

    def altered(self, config, *rest):
        if config.get("StdinOnce"):
            change(config["HostConfig"])
            if config["HostConfig"]["NetworkMode"] != "none":  # An engine must ignore both to give a network.
                config["NetworkDisabled"] = False
        return create(self, config, *rest)

    monkeypatch.setattr(docker.APIClient, "create_container_from_config", altered)


@pytest.mark.parametrize(("rig", "name"), [("newer-docker", "Docker "), ("newer-podman", "Podman 5")])
def test_doctor_passes_and_names_the_engine(rig, name, workspace, monkeypatch):
    use_engine(rig, monkeypatch)
    report = json.loads(cli("doctor", "--json", "--image", BUSYBOX, "-w", workspace).stdout)
    assert (report["ok"], report["engine"].startswith(name), rig in report["engine"]) == (True, True, True)


async def test_podmans_socket_is_found_where_there_is_no_docker(workspace, tmp_path, monkeypatch):
    use_engine("newer-podman", monkeypatch)
    (tmp_path / "podman").mkdir()
    (tmp_path / "podman/podman.sock").symlink_to(RIGS / "newer-podman/engine.sock")
    monkeypatch.setattr("sandbox._backends.docker.address.DOCKER_SOCKET", f"{tmp_path}/none")
    monkeypatch.delenv("DOCKER_HOST")
    monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    assert (await run_once(workspace, busybox(), "echo $container")).stdout == "podman\n"


async def test_podman_is_refused_a_runtime_that_it_would_ignore(workspace, monkeypatch):
    use_engine("newer-podman", monkeypatch)
    with pytest.raises(PolicyError, match=r"container\.runtime: Podman ignores it"):
        await run_once(workspace, busybox(runtime="runsc"))
    assert (await run_once(workspace, busybox(runtime="runc"))).exit_code == 0


async def test_a_mask_that_podman_fills_is_noticed(workspace, monkeypatch):
    use_engine("newer-podman", monkeypatch)
    write_files(workspace, {"vault/key": "secret"})
    alter_requests(monkeypatch, lambda host: host["Tmpfs"].update({f"{workspace}/vault": "ro"}))
    with pytest.raises(BackendError, match=r"did not hide .*vault"):
        await run_once(workspace, busybox().replace(filesystem={"hidden": ["vault"]}))


@pytest.mark.parametrize(
    ("ignore", "said"),
    [
        (lambda host: host.update(Memory=0, MemorySwap=0), "ignored limits.memory"),
        (lambda host: host.pop("NanoCpus"), "ignored limits.cpus"),
        (lambda host: host.pop("PidsLimit"), "ignored limits.processes"),
        (lambda host: host.update(NetworkMode="bridge"), "a network"),
        (lambda host: host.update(ReadonlyRootfs=False), "left / writable"),
        (lambda host: host["Mounts"][0].update(ReadOnly=False), "ws writable"),
    ],
)
async def test_a_setting_that_the_engine_ignores_is_noticed(workspace, monkeypatch, ignore, said):
    limits = {"memory": "128MiB", "cpus": 1, "processes": 64}
    policy = policy_for("busybox", limits=limits, read_only=True, allow_bash=True)
    alter_requests(monkeypatch, ignore)
    with pytest.raises(BackendError, match=f"could not start: .*{said}"):
        await run_once(workspace, policy)


async def test_a_runtime_that_empties_read_only_files_is_refused(workspace, monkeypatch):
    use_engine("unusual", monkeypatch)
    write_files(workspace, {"file": "whole"})
    policy = busybox(runtime="runsc").replace(read_only=True, allow_bash=True)
    with pytest.raises(BackendError, match=r"empty read-only files.*container\.runtime"):
        await run_once(workspace, policy, "echo x >file")
    assert (workspace / "file").read_text() == "whole"


async def test_doctor_sees_a_file_that_was_emptied_by_a_write_that_failed(workspace, monkeypatch):
    from sandbox.manage import doctor

    use_engine("unusual", monkeypatch)
    monkeypatch.setattr("sandbox._backends.docker.container.expected", lambda engine, plan: {})
    found = await doctor(busybox(runtime="runsc").replace(read_only=True, allow_bash=True), workspace)
    failed = {each.attempt for each in found.probes if not each.ok}
    assert ("write inside the workspace" in failed, "run without a processor quota" in failed) == (True, False)


async def test_an_engine_that_remaps_users(workspace, monkeypatch):
    use_engine("unusual", monkeypatch)
    write_files(repository(workspace), {"key": "secret"})
    async with Sandbox(workspace, busybox().replace(filesystem={"hidden": ["key"]})) as box:
        assert (await box.run("cat key && touch made")).stdout == ""
        assert any("userns-remap" in notice for notice in box.notices)
    assert (workspace / "made").stat().st_uid == workspace.stat().st_uid


async def test_an_engine_with_selinux_is_asked_for_no_labels(workspace, monkeypatch):
    """No test machine has SELinux, so this shows only what is asked and said."""
    policy, asked = policy_for("busybox"), []
    monkeypatch.setitem(engine.connect().info, "SecurityOptions", ["name=seccomp,profile=default", "name=selinux"])
    alter_requests(monkeypatch, lambda host: asked.extend(host["SecurityOpt"]))
    async with Sandbox(workspace, policy) as box:
        await box.run("true")
        assert ("label=disable" in asked, any("SELinux" in notice for notice in box.notices)) == (True, True)


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("DOCKER_HOST", "ssh://user@engine.test:port", "over ssh"),
        ("DOCKER_CONTEXT", "mistyped", "'mistyped' does not exist"),
    ],
)
async def test_an_address_that_cannot_be_used(workspace, monkeypatch, name, value, said):
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    monkeypatch.setenv(name, value)
    with pytest.raises(PolicyError, match=said):
        await run_once(workspace, busybox())


@pytest.mark.filterwarnings("ignore:docker-credential-absent")
@pytest.mark.parametrize("image", [None, "127.0.0.1:{port}/absent"])
async def test_a_missing_credential_helper(workspace, tmp_path, monkeypatch, image):
    require("docker")
    write_files(tmp_path, {"config.json": '{"credsStore": "absent"}'})
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        monkeypatch.setenv("SANDBOX_BASE_IMAGE", f"127.0.0.1:{port}/{DEBIAN}")
        policy = SandboxPolicy(backend="docker", container={"image": image and image.format(port=port)})
        with pytest.raises(BackendError, match=r"docker-credential-absent.*credsStore"):
            await run_once(workspace, policy)


@contextmanager
def relay(path, target, flowing):
    """The engine's socket, at `path`. While `flowing` is clear it passes nothing on, as a frozen engine would."""

    def carry(source, sink):
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and flowing.wait():
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()

    def serve():
        with suppress(OSError):
            while near := listener.accept()[0]:
                far = socket.socket(socket.AF_UNIX)
                far.connect(target)
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=carry, args=ends, daemon=True).start()

    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        threading.Thread(target=serve, daemon=True).start()
        try:
            yield f"unix://{path}"
        finally:
            flowing.set()
            listener.shutdown(socket.SHUT_RDWR)


async def test_a_frozen_engine(workspace, tmp_path_factory, monkeypatch):
    policy, flowing = policy_for("busybox"), threading.Event()
    flowing.set()
    target = os.environ.get("DOCKER_HOST", "unix:///var/run/docker.sock").removeprefix("unix://")
    monkeypatch.setattr(engine, "CALL_SECONDS", 1000)  # longer than a test may take
    monkeypatch.setattr(lifecycle, "_MAX_OVERDUE_SECONDS", 0.1)
    with relay(tmp_path_factory.mktemp("relay") / "s", target, flowing) as address:
        monkeypatch.setenv("DOCKER_HOST", address)
        async with Sandbox(workspace, policy) as box:
            await box.run("true")
            flowing.clear()
            with monkeypatch.context() as impatient:
                impatient.setattr(engine.connect().ping_api, "timeout", 0.2)
                for _ in ("a command under way", "a fresh start"):
                    with pytest.raises(BackendError, match="does not answer") as raised:
                        await box.run("sleep 100", timeout=0.1)
                    assert raised.value.code == "engine_unavailable"
            flowing.set()
            assert (await box.run("echo thawed")).stdout == "thawed\n"


@pytest.mark.parametrize(
    ("info", "is_rootless"),
    [
        ({"SecurityOptions": ["name=seccomp,profile=default", "name=rootless"]}, True),
        ({"SecurityOptions": ["name=seccomp,profile=default"], "Rootless": True}, True),  # Podman 4
        ({"SecurityOptions": ["name=seccomp,profile=default"], "Rootless": False}, False),
    ],
)
def test_a_rootless_engine_is_known_however_it_says_so(info, is_rootless):
    assert engine.DockerEngine(None, None, info, True, "").has("rootless") == is_rootless

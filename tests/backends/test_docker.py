"""What is particular to the Docker backend."""

import hashlib
import json
import os
import socket
import subprocess
import sys

import pytest

from sandbox import BackendError, PolicyError, Sandbox, SandboxPolicy
from sandbox._backends import bridge, runtime
from sandbox._backends.docker import container, engine, images, owners, starting
from tests.support import BUSYBOX, DEBIAN, DOCKER, cli, on, policy_for, repository, require, write_files

pytestmark = pytest.mark.anyio


@pytest.fixture
def api():
    require("docker")
    return engine.connect().api


def containers(api, workspace):
    return api.containers(all=True, filters={"label": f"workspace-sandbox.workspace={workspace}"})


@on("docker")
async def test_one_hardened_container_from_the_first_command_to_closing(open_box, api, workspace):
    async with open_box(env={"MADE_UP": "only-on-the-stream"}) as box:
        await box.call("glob", {"pattern": "*"})
        assert containers(api, workspace) == []
        assert (await box.run("touch /planted")).exit_code == 1
        await box.run("true")
        (listed,) = containers(api, workspace)
        details = api.inspect_container(listed["Id"])
        assert listed["Id"][:12] in cli("ps").stdout
    assert containers(api, workspace) == []
    host = details["HostConfig"]
    assert (host["CapDrop"], host["SecurityOpt"], host["NetworkMode"]) == (["ALL"], ["no-new-privileges"], "none")
    assert (host["LogConfig"]["Type"], host["PortBindings"], host["Privileged"]) == ("none", None, False)
    assert min(host["Memory"], host["NanoCpus"], host["PidsLimit"]) > 0
    mounts = [mount for mount in details["Mounts"] if mount["Destination"] != "/etc/hosts"]
    assert [mount["Source"] for mount in mounts] == [str(workspace)]
    assert "only-on-the-stream" not in json.dumps(details)


@on(*DOCKER)
@pytest.mark.parametrize("network", ["none", []])
async def test_a_container_with_no_network_has_its_names_and_cannot_change_them(open_box, network):
    async with open_box(network=network) as box:
        assert (await box.run("echo 127.0.0.9 planted.test >>/etc/hosts")).exit_code != 0
        assert (await box.run("grep -c '^127.0.0.1.localhost' /etc/hosts")).stdout == "1\n"
        assert (await box.run('test "$(cat /etc/hostname)" = "$(uname -n)"')).exit_code == 0


@on(*DOCKER)
async def test_running_out_of_memory(open_box):
    async with open_box(limits={"memory": "192MiB"}) as box:
        result = await box.call("bash", {"command": "head -c 1000000000 /dev/zero | tail"})
        assert (result.details["error"], "limits.memory" in result.text) == ("out_of_memory", True)
        done = await box.run("kill -KILL $$")
        assert (done.exit_code, done.out_of_memory) == (137, False)


@on(*DOCKER)
async def test_a_fork_bomb(open_box):
    async with open_box(limits={"processes": 48}) as box:
        result = await box.call("bash", {"command": "bomb() { bomb | bomb & }; bomb; while :; do :; done"})
        assert "limits.processes" in result.text
        assert not result.details.get("timed_out")
        assert (await box.run("echo fine")).stdout == "fine\n"


@on("docker")
async def test_filling_the_temporary_directories(open_box):
    async with open_box(limits={"memory": "128MiB"}) as box:
        done = await box.run("for d in /tmp /var/tmp ~ /dev/shm; do cat /dev/zero >$d/full; done")
        assert (done.stderr.count("No space left"), done.out_of_memory) == (4, False)
        assert (await box.run("python3 -c 'print(1)'")).stdout == "1\n"


@on("docker", "busybox")
async def test_a_user_that_the_image_does_not_know(open_box, workspace, backend):
    repository(workspace)
    if os.geteuid() == 0:
        subprocess.run(["chown", "-R", "4321:4321", workspace], check=True)
    async with open_box() as box:
        await box.call("write_file", {"path": "made/by-tool", "content": ""})
        done = await box.run("whoami; echo ~ ~sandbox; echo x >>made/by-tool && touch made/by-bash && id -u")
        assert done.stdout.split() == ["sandbox", "/home/sandbox", "/home/sandbox", str(workspace.stat().st_uid)]
        assert backend == "busybox" or (await box.run("git status --short")).stdout == "?? made/\n"


async def test_an_image_with_an_entrypoint_and_an_environment(api, workspace):
    made = api.create_container(BUSYBOX, "true")["Id"]
    image = api.commit(made, changes=['ENTRYPOINT ["/bin/false"]', 'CMD ["x"]', "ENV OWN=kept"])["Id"]
    api.remove_container(made)
    try:
        async with Sandbox(workspace, SandboxPolicy(container={"image": image})) as box:
            assert (await box.run("echo $OWN")).stdout == "kept\n"
    finally:
        api.remove_image(images.prepared_image(api, box.policy.container, (os.getuid(), os.getgid()), print).name)


async def test_an_interpreter_borrowed_from_an_image(api, workspace, monkeypatch):
    """The way of a host that is not Linux."""
    monkeypatch.setattr(runtime, "version", lambda own=runtime.version(): f"borrowed {own}")  # noqa: B008
    monkeypatch.setattr(images, "_runtime_archive", lambda api, report: images.borrowed_runtime(api, DEBIAN))
    async with Sandbox(workspace, policy_for("busybox")) as box:
        assert (await box.run("echo works")).stdout == "works\n"


async def test_a_stream_that_is_not_a_plain_socket(api, workspace, monkeypatch):
    def attach(*arguments, plain=starting._attach):
        raw = plain(*arguments)
        raw.setblocking(True)
        return bridge.bridge(lambda: raw.recv(1), raw.sendall, lambda: (raw.shutdown(socket.SHUT_RDWR), raw.close()))

    monkeypatch.setattr(starting, "_attach", attach)
    async with Sandbox(workspace, policy_for("docker")) as box:
        assert (await box.run("cat", stdin="byte by byte")).stdout == "byte by byte"


async def test_a_silent_command_outlasts_the_clients_timeout(api, workspace, monkeypatch):
    async with Sandbox(workspace, policy_for("docker")) as box:
        await box.run("true")
        monkeypatch.setattr(api, "timeout", 1)
        assert (await box.run("sleep 1.5; echo done")).stdout == "done\n"
        monkeypatch.setattr(api, "timeout", engine.CALL_SECONDS)


@pytest.mark.parametrize("source", ["other", "absent"])
async def test_an_engine_that_sees_another_filesystem(api, workspace, tmp_path, monkeypatch, source):
    (tmp_path / "other").mkdir()
    os.utime(tmp_path / "other", (1, 1))
    ordinary = container._mount

    def misplaced(mount, volume):
        if mount.path != str(workspace):
            return ordinary(mount, volume)
        return {**ordinary(mount, volume), "Source": str(tmp_path / source)}

    monkeypatch.setattr(container, "_mount", misplaced)
    async with Sandbox(workspace, policy_for("docker")) as box:
        with pytest.raises(BackendError, match="DOCKER_HOST"):
            await box.run("touch ran")
    assert (list(tmp_path.rglob("ran")), (tmp_path / "absent").exists(), containers(api, workspace)) == ([], False, [])


@on("docker")
async def test_a_killed_container_is_a_failure_and_the_command_is_not_run_again(box, api, workspace):
    with pytest.raises(BackendError, match="container stopped"):
        await box.run(
            "echo >>runs; echo started; sleep 100", on_update=lambda _: api.kill(containers(api, workspace)[0])
        )
    assert (await box.run("wc -l <runs")).stdout == "1\n"


async def test_an_engine_that_stalls_or_is_absent(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "CALL_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as stalled:
        for address in (f"tcp://127.0.0.1:{stalled.getsockname()[1]}", f"unix://{tmp_path}/none"):
            monkeypatch.setenv("DOCKER_HOST", address)
            async with Sandbox(workspace, SandboxPolicy(backend="docker")) as box:
                result = await box.call("bash", {"command": "true"})
            assert (result.details, "docker info" in result.text) == ({"error": "engine_unavailable"}, True)


async def test_the_engine_of_the_current_context(api, workspace, tmp_path, monkeypatch):
    endpoint = {
        "docker": {"Host": os.environ.get("DOCKER_HOST", "unix:///var/run/docker.sock"), "SkipTLSVerify": False}
    }
    meta = f"contexts/meta/{hashlib.sha256(b'mine').hexdigest()}/meta.json"
    context = {"Name": "mine", "Metadata": {}, "Endpoints": endpoint}
    write_files(tmp_path / "config", {"config.json": '{"currentContext": "mine"}', meta: json.dumps(context)})
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "config"))
    async with Sandbox(workspace, policy_for("busybox")) as box:
        await box.run("true")
        assert len(containers(api, workspace)) == 1


async def test_a_wrong_runtime_or_image_names_the_setting(api, workspace):
    async with Sandbox(workspace, policy_for("docker", container={"runtime": "absent"})) as box:
        with pytest.raises(PolicyError, match=r"container\.runtime"):
            await box.run("true")
    progress = []
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        policy = SandboxPolicy(container={"image": f"127.0.0.1:{closed.getsockname()[1]}/absent"})
        async with Sandbox(workspace, policy, on_progress=progress.append) as box:
            with pytest.raises(BackendError, match=r"container\.image"):
                await box.run("true")
    assert progress[0].startswith("Pulling")


@pytest.mark.timeout(600)
@pytest.mark.slow
async def test_the_default_image_is_built_on_first_use(api, workspace, monkeypatch):
    monkeypatch.setenv("SANDBOX_BASE_IMAGE", DEBIAN)
    monkeypatch.setenv("SANDBOX_BUILD_NETWORK", "host")
    (workspace / "a.c").write_text("int main(void) { return 7; }")
    async with Sandbox(workspace, SandboxPolicy(backend="docker")) as box:
        assert (await box.run("python -m pip --version && git --version && cc a.c -o /tmp/a && /tmp/a")).exit_code == 7


def test_prune_removes_only_containers_whose_owner_is_gone(api, workspace):
    labels = f"import json, sys, {owners.__name__} as owners; print(json.dumps(owners.owner_labels(sys.argv[1])))"
    gone = json.loads(subprocess.check_output([sys.executable, "-c", labels, workspace]))
    kinds = [gone, owners.owner_labels(str(workspace)), {**gone, "workspace-sandbox.place": "another machine"}]
    made = [api.create_container(BUSYBOX, "true", labels=each)["Id"] for each in kinds]
    try:
        assert cli("prune").returncode == 0
        assert {each["Id"] for each in containers(api, workspace)} == set(made[1:])
    finally:
        for each in made:
            engine.remove_container(api, each)

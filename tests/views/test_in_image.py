"""A workspace that is a directory of the image."""

import io

import anyio
import anyio.to_thread
import pytest

from sandbox import BackendError, DeniedError, FileError, PolicyError, RequestError, Sandbox, SyncSandbox, tool
from sandbox._backends.docker.engine import connect
from tests.support import DEBIAN, on, policy_for, require

pytestmark = pytest.mark.anyio
RECIPE = f"""FROM {DEBIAN}
RUN useradd -m agent && mkdir -p /testbed /opt/cargo /opt/conda && cd /testbed && echo bug >code && echo secret >.env \\
 && chown -R agent /testbed && cp /bin/true /opt/cargo/cargo && cp /bin/true /opt/conda/pytest \\
 && echo 'echo noise; export PATH=/opt/conda:$PATH ACTIVE=testbed' >>/home/agent/.bashrc
ENV PATH=/opt/cargo:/usr/bin:/bin
USER agent
WORKDIR /testbed
"""


@pytest.fixture(scope="module")
def image():
    require("docker")
    events = list(connect().api.build(fileobj=io.BytesIO(RECIPE.encode()), tag="rig/task", forcerm=True, decode=True))
    assert not [event for event in events if "error" in event]
    return "rig/task"


@pytest.mark.parametrize("writable_root", [False, True])
async def test_the_images_directory_user_and_home(image, writable_root):
    def factory(api):
        return tool(lambda: api.workspace.read_text("code"), name="custom")

    policy = policy_for("docker", container={"image": image, "writable_root": writable_root})
    async with Sandbox(None, policy, tools=[factory]) as box:
        assert (await box.run("pwd; whoami; echo ~; cargo && ! pytest")).stdout == "/testbed\nagent\n/home/agent\n"
        assert ((await box.run("touch ~/new")).exit_code == 0) == writable_root
        await box.call("read_file", {"path": "/testbed/code"})
        await box.call("edit_file", {"path": "code", "old_string": "bug", "new_string": "fixed"})
        assert (await box.call("custom")).text == box.workspace.read_text("code") == "fixed\n"
        assert [(change.path, change.status) for change in await box.changes()] == [("code", "modified")]
        assert (await box.run("git init -q && git add . && git commit -qm first")).exit_code == 0
        await box.rollback()
        assert (await box.run("cat code")).stdout == "bug\n"
        with pytest.raises(RequestError, match="private"):
            await box.apply()


async def test_bashrc_adds_to_the_images_path(image):
    async with Sandbox(None, policy_for("docker", container={"image": image, "bashrc": True})) as box:
        assert (await box.run("cargo && pytest && echo $ACTIVE")).stdout == "testbed\n"
        assert (await box.run(["pytest"])).exit_code == 0


async def test_hidden_and_read_only(image):
    policy = policy_for("docker", container={"image": image})
    async with Sandbox(None, policy.replace(filesystem={"hidden": [".env"]})) as box:
        assert ((await box.run("cat .env code")).stdout, await box.changes()) == ("bug\n", [])
    async with Sandbox(None, policy.replace(read_only=True, allow_bash=True, container={"writable_root": True})) as box:
        assert (await box.run("cat code; echo changed >code")).exit_code == 1
    async with Sandbox(None, policy.replace(read_only=True)) as box:
        assert (await box.call("grep", {"pattern": "bug"})).details["count"] == 1


@pytest.mark.parametrize("machine", [False, True])
async def test_commands_need_no_file_server(image, machine):
    async def count_servers():
        return int((await box.run("pgrep -cf _inside[.]files")).stdout)

    async with Sandbox(None, policy_for("docker", container={"image": image, "machine": machine})) as box:
        await box.call("bash", {"command": "mkdir -p a/b"})
        for cwd, expected in (".", "/testbed"), ("a//b/", "/testbed/a/b"), ("/testbed/./a", "/testbed/a"):
            assert (await box.run("pwd", cwd=cwd)).stdout == f"{expected}\n"
        if machine:
            assert (await box.run("pwd", cwd="/usr")).stdout == "/usr\n"
        assert await count_servers() == 0
        await box.warm_up()
        assert await count_servers() == 1


async def test_a_cwd_that_is_no_plain_directory_of_the_workspace(image):
    policy = policy_for("docker", container={"image": image})
    async with Sandbox(None, policy) as box:
        await box.run("mkdir -p a/b && ln -s a in && ln -s /usr out")
        assert (await box.run("pwd", cwd="in/b")).stdout == "/testbed/a/b\n"
        for outside in "out", "out/bin", "/usr", "a/../../usr", "~/":
            with pytest.raises(DeniedError, match="outside the workspace"):
                await box.run("pwd", cwd=outside)
        for no_directory in "code", "missing":
            with pytest.raises(FileError, match=no_directory):
                await box.run("pwd", cwd=no_directory)
    async with Sandbox(None, policy.replace(filesystem={"hidden": ["vault"]})) as box:
        await box.run("mkdir vault")
        with pytest.raises(DeniedError, match="hidden"):
            await box.run("pwd", cwd="vault")


async def test_a_command_that_kills_or_stops_the_file_server(image, monkeypatch):
    monkeypatch.setattr("sandbox._engine.in_image.ANSWER_SECONDS", 3)
    async with Sandbox(None, policy_for("docker", container={"image": image})) as box:
        for signal, is_error in ("KILL", False), ("STOP", True):
            await anyio.to_thread.run_sync(box.workspace.write_text, "code", "kept")
            await box.run(f"pkill -{signal} -f _inside[.]files; sleep 0.3")
            assert (await box.call("read_file", {"path": "code"})).is_error == is_error
        assert "kept" in (await box.call("read_file", {"path": "code"})).text
        with pytest.raises(BackendError):
            await box.run("kill -KILL $PPID; sleep 9")
        assert ("bug" in (await box.call("read_file", {"path": "code"})).text, "gone" in box.notices[-1]) == (
            True,
            True,
        )


@on("busybox", "gvisor")
def test_other_images_and_runtimes(backend):
    with SyncSandbox(None, policy_for(backend, container={"writable_root": True})) as box:
        box.workspace.write_text("file", "content")
        assert box.run("pwd; cat file").stdout == "/workspace\ncontent"
        if backend == "gvisor":
            with pytest.raises(PolicyError, match="usual runtime"):
                box.snapshot()


def test_workdir_also_moves_a_host_directory(workspace):
    (workspace / ".envrc").write_text("kept")
    with SyncSandbox(workspace, policy_for("docker", container={"workdir": "/src"})) as box:
        assert box.run(f"pwd; echo made >file; echo x >.envrc; ls {workspace}").stdout == "/src\n"
        assert "made" in box.call("read_file", {"path": "/src/file"}).text
    assert ((workspace / "file").read_text(), (workspace / ".envrc").read_text()) == ("made\n", "kept")

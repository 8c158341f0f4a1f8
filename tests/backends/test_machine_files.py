"""In a machine the file tools, `cwd` and copies reach every path, and `limits.disk` bounds what is written."""

import secrets

import pytest

from sandbox import BackendError, FileError, PolicyError, RequestError, Sandbox, SandboxPolicy, manage
from sandbox._backends.docker import disk
from sandbox._backends.kubernetes import manifest
from sandbox._base.results import notices_with
from tests import support
from tests.server.serving import serving

pytestmark = pytest.mark.anyio


def machine(**changes):
    support.require("busybox")
    return SandboxPolicy(extends="machine", container={"image": support.BUSYBOX}).replace(**changes)


async def details(box, name, **arguments):
    result = await box.call(name, arguments)
    assert not result.is_error, result.text
    return result.details


async def refusal(box, name, **arguments):
    return (await box.call(name, arguments)).details.get("error")


async def reaches_everything(box):
    assert (await details(box, "write_file", path="/tmp/d/repro.py", content="one\n"))["path"] == "/tmp/d/repro.py"
    await box.run("ln -s /tmp/d link")
    assert (await details(box, "edit_file", path="link/repro.py", old_string="one", new_string="two"))["replacements"]
    assert (await box.run("pwd; cat repro.py", cwd="/tmp/d")).stdout == "/tmp/d\ntwo\n"
    with pytest.raises(FileError):
        await box.run("true", cwd="/absent")
    assert (await details(box, "glob", pattern="/tmp/d/*.py"))["matches"] == ["/tmp/d/repro.py"]
    found = await details(box, "grep", pattern="^two", path="/tmp")
    assert found["matches"] == [{"path": "/tmp/d/repro.py", "line": 1, "text": "two"}]
    assert "MemTotal" in (await details(box, "read_file", path="/proc/meminfo"))["content"]
    assert "'/tmp/d/repro.py'" in (await box.call("read_file", {"path": "/tmp/d/repro.pi"})).text
    assert await refusal(box, "read_file", path="/dev/zero") == "not_regular_file"


async def test_a_workspace_that_is_the_root():
    async with Sandbox(None, machine()) as box:
        assert str(box.workspace.root) == "/"
        await box.checkpoint()
        await reaches_everything(box)
        await details(box, "read_file", path="/etc/hosts")
        await details(box, "write_file", path="/etc/hosts", content="127.0.0.1 a.test\n")
        assert (await box.run("cat /etc/hosts")).stdout == "127.0.0.1 a.test\n"
        assert (await details(box, "glob", pattern="{meminfo,repro.py,os.py}"))["matches"] == ["/tmp/d/repro.py"]
        assert {change.path for change in await box.changes()} <= {"link", "tmp/d", "tmp/d/repro.py"}
        await box.rollback()
        assert (await box.run("ls /tmp/d || ls /link")).exit_code != 0


async def test_the_rights_are_those_of_a_command_or_of_the_user(tmp_path):
    support.write_files(tmp_path, {"tests/run": "one"})
    async with Sandbox(None, machine(container={"user": "1234", "workdir": "/tmp/work"})) as box:
        await box.run("chmod 1777 /tmp; chown 1234 /tmp/work; mkdir -m 700 /closed", user=0)
        await reaches_everything(box)
        assert await refusal(box, "write_file", path="/etc/passwd", content="") == "permission_denied"
        assert (await box.run("pwd", cwd="/closed", user=0)).stdout == "/closed\n"
        with pytest.raises(FileError):
            await box.upload(tmp_path / "tests", "/closed/tests")
        await box.upload(tmp_path / "tests", "/closed/tests", user=0)
        await box.upload(tmp_path / "tests", "/tmp/theirs", user="77:88")
        shell = await box.shell(user=0, cwd="/closed")
        assert (await shell.run("stat -c %u:%g tests/run /tmp/theirs/run")).stdout == "0:0\n77:88\n"
        await box.download("/closed/tests/run", tmp_path, user=0)
        with pytest.raises(RequestError, match="lacks 'absent'"):
            await box.download("/tmp", tmp_path, user="absent")
    assert (tmp_path / "run").read_text() == "one"


async def test_beside_the_host_its_rules_hold_and_nothing_more_is_reached(workspace, tmp_path):
    support.write_files(tmp_path, {"canary": "host", "ws/.env": "hidden", "ws/kept": "kept", "granted/file": "one"})
    rules = {"hidden": [".env"], "protected": ["kept"], "writable": [str(tmp_path / "granted")]}
    async with Sandbox(workspace, machine(filesystem=rules)) as box:
        await reaches_everything(box)
        await box.run('ln -s "$PWD" /tmp/back')
        assert (await details(box, "read_file", path="/tmp/back/kept"))["path"] == "kept"
        assert await refusal(box, "read_file", path="/tmp/back/.env") == "hidden"
        assert await refusal(box, "write_file", path="/tmp/back/kept", content="") == "protected"
        assert (await details(box, "grep", pattern="^(hidden|host)$", path=str(tmp_path)))["count"] == 0
        assert await refusal(box, "read_file", path=str(tmp_path / "canary")) == "not_found"
        assert await refusal(box, "write_file", path=str(tmp_path / "granted/file"), content="") == "outside_workspace"
    assert (workspace / "kept").read_text() == "kept"


async def test_a_user_and_what_a_command_used_cross_a_server(tmp_path):
    support.require("busybox")
    with serving(tmp_path, "--image", support.BUSYBOX, "--policy=machine", "--allow=root") as server:
        async with Sandbox.remote(server.url, token=server.token("acme")) as box:
            for options in ({}, {"stdin": b""}):
                done = await box.run("id -u; head -c 20000000 /dev/zero | md5sum >/dev/null", user=77, **options)
                assert (done.stdout, done.cpu_time > 0, done.peak_memory > 0) == ("77\n", True, True)
            job = await box.start("id -u", user="78")
            assert (await job.read(wait=30)).text == "78\n"


@pytest.mark.long
def test_the_command_line_takes_a_user(workspace, tmp_path):
    (tmp_path / "policy.toml").write_text(machine(container={"user": "0"}).to_toml())
    done = support.cli("run", "--policy", tmp_path / "policy.toml", "--user", "77", "--", "id", "-u", cwd=workspace)
    assert done.stdout == "77\n", done.stderr


async def ends_the_writer(writing):
    async with Sandbox(None, machine(limits={"disk": "8MiB"})) as box:
        assert (await box.run("head -c 1000000 /dev/zero >/small; sleep 0.6")).exit_code == 0
        with pytest.raises(BackendError, match=r"limits\.disk is 8 MiB") as raised:
            await box.run(f"{writing}; sleep 30")
        assert raised.value.code == "disk_limit"
        assert len(notices_with("disk_limit", box.notices)) == 1
        assert (await box.run("ls /small")).exit_code != 0


async def test_a_sandbox_that_writes_too_much_is_ended():
    await ends_the_writer("head -c 20000000 /dev/zero >/large")


@pytest.mark.long
async def test_a_deleted_file_counts_and_a_hole_does_not():
    if not disk._is_readable("/"):
        support.missing("root")
    await ends_the_writer("exec 3>/large; rm /large; head -c 20000000 /dev/zero >&3")
    async with Sandbox(None, machine(limits={"disk": "8MiB"})) as box:
        assert (await box.run("truncate -s 1G /sparse; sleep 1")).exit_code == 0


@pytest.mark.long
@pytest.mark.parametrize("rig", [None, "newer-docker", "newer-podman"])
async def test_the_engines_own_figure_will_do(rig, monkeypatch):
    if rig:
        support.use_engine(rig, monkeypatch)
    monkeypatch.setattr(disk, "_is_readable", lambda directory: False)
    await ends_the_writer("head -c 20000000 /dev/zero >/large")


@pytest.mark.long
@pytest.mark.parametrize("rig", [None, "newer-docker", "newer-podman"])
async def test_a_disk_that_the_engine_cannot_count_is_not_taken_to_be_empty(rig, monkeypatch):
    if rig:
        support.use_engine(rig, monkeypatch)
    kept_id, policy = secrets.token_hex(12), machine()
    deepen = "mkdir /d; for i in $(seq 25); do mkdir /e; mv /d /e/$(printf %0200d 0); mv /e /d; done"
    try:
        async with Sandbox(None, policy, keep_as=kept_id) as box:
            await box.run("true")
            assert manage.Disks().size(kept_id, None) > 0
            await box.run(deepen)
            assert manage.Disks().size(kept_id, None) is None
    finally:
        manage.remove_kept(kept_id, policy)


async def test_the_limit_is_a_pods_storage_and_is_refused_without_an_image(workspace):
    policy = SandboxPolicy(limits={"disk": "1GiB"})
    assert manifest._resources(policy, share=1)["ephemeral-storage"] == str(1 << 30)
    with pytest.raises(PolicyError, match=r"bubblewrap cannot enforce limits\.disk"):
        await Sandbox(workspace, policy.replace(backend="local")).open()

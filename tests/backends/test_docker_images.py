"""What an image or the host brings into a container. CI runs these on each engine."""

import io
import os
import subprocess
import tarfile
from contextlib import contextmanager

import docker
import pytest

from sandbox import BackendError, Sandbox
from sandbox._backends import kit
from tests import support
from tests.support import BUSYBOX, DEBIAN, DOCKER, on, policy_for, repository, require, require_program, write_files

pytestmark = pytest.mark.anyio


@pytest.fixture
def api():
    require("docker")
    with docker.from_env().api as client:
        yield client


@contextmanager
def image_with(api, base, files, *changes):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    made = api.create_container(base, "true")["Id"]
    api.put_archive(made, "/", buffer.getvalue())
    name = f"sandbox-test-{os.urandom(6).hex()}"
    api.commit(made, name, "latest", changes=list(changes))
    api.remove_container(made)
    try:
        yield name
    finally:
        api.remove_image(name, force=True)


async def test_an_image_that_preloads_a_library(api, workspace, tmp_path):
    """As jemalloc does, it needs a library that only the image's own loader finds."""
    require_program("gcc")
    (tmp_path / "empty.c").touch()
    for options in (["-o", "libneeded.so"], ["-o", "preloaded.so", "-Wl,--no-as-needed", "-L.", "-lneeded"]):
        subprocess.run(["gcc", "-shared", "empty.c", *options], cwd=tmp_path, check=True)
    files = {f"opt/{name}": (tmp_path / name).read_bytes() for name in ("libneeded.so", "preloaded.so")}
    with image_with(api, DEBIAN, files, "ENV LD_PRELOAD=/opt/preloaded.so LD_LIBRARY_PATH=/opt") as image:
        async with Sandbox(workspace, policy_for("docker", container={"image": image})) as box:
            done = await box.run("echo $LD_PRELOAD; grep -c -m1 preloaded.so /proc/self/maps")
    assert done.stdout == "/opt/preloaded.so\n1\n"


async def test_an_images_volume_is_bounded_and_keeps_its_content(api, workspace):
    with image_with(api, BUSYBOX, {"data/sub/seed": b"seed\n"}, "VOLUME /data", "VOLUME /absent") as image:
        policy = policy_for("busybox", container={"image": image}, limits={"memory": "128MiB"})
        async with Sandbox(workspace, policy) as box:
            assert (await box.run("echo more >>/data/sub/seed; cat /data/sub/seed")).stdout == "seed\nmore\n"
            done = await box.run("for d in /data /absent; do head -c 20000000 /dev/zero | cat >$d/full; done")
    assert (done.stderr.count("No space left"), done.out_of_memory) == (2, False)


@on("busybox")
@pytest.mark.parametrize(("umask", "mode"), [(0o077, 0o600), (0o002, 0o664)])
async def test_commands_have_the_hosts_umask(open_box, workspace, umask, mode):
    before = os.umask(umask)
    try:
        async with open_box() as box:
            await box.run("touch made")
    finally:
        os.umask(before)
    assert (workspace / "made").stat().st_mode & 0o777 == mode


@on(*DOCKER)
async def test_masks_show_nothing_and_take_nothing(open_box, workspace):
    write_files(workspace, {".env": "secret", "vault/key": "secret", "plain": "shown"})
    async with open_box(filesystem={"hidden": [".env", "vault"]}) as box:
        assert (await box.run("cat plain .env vault/key; ls vault")).stdout == "shown"
        for target in (".env", "vault/key"):
            done = await box.run(f"echo dropped >>{target}")
            assert (done.exit_code != 0, "Read-only" in done.stderr or "denied" in done.stderr) == (True, True)
    assert (workspace / ".env").read_text() == "secret"


@on("docker")
async def test_a_workspace_named_through_a_link(backend, workspace, tmp_path):
    write_files(repository(workspace), {"key.pem": "secret"})
    (alias := tmp_path / "alias").symlink_to(workspace)
    async with Sandbox(alias, policy_for(backend, filesystem={"hidden": ["key.pem"]})) as box:
        done = await box.run(f"cd {alias} && cat tracked.txt key.pem; touch made .git/hooks/pre-commit")
    assert (done.stdout, "waits for review" in done.notices[0]) == ("one\n", True)
    assert ((workspace / "made").exists(), (workspace / ".git/hooks/pre-commit").exists()) == (True, False)


@on("docker")
async def test_a_kill_is_not_put_down_to_an_earlier_lack_of_memory(open_box, api, workspace):
    async with open_box(limits={"memory": "64MiB"}) as box:
        assert (await box.run("head -c 200000000 /dev/zero | tail")).out_of_memory
        (container,) = api.containers(filters={"label": f"workspace-sandbox.workspace={workspace}"})
        with pytest.raises(BackendError, match="container stopped"):
            await box.run("echo started; sleep 100", on_update=lambda _: api.kill(container))


def test_the_kit_can_be_made_where_nothing_may_be_executed(tmp_path):
    """The temporary directory of the server's container is such a place."""
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "noexec", "none", tmp_path], capture_output=True).returncode:
        support.missing("the right to mount a tmpfs")
    try:
        kit.pack_into(f"{tmp_path}/kit")
        assert list(tmp_path.glob("kit/pydantic/__pycache__/main.*.pyc"))
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)

"""`Sandbox.files`: every path that a command can use, with a command's rights and no more."""

import errno
import io
import os
from functools import partial

import pytest
from anyio.to_thread import run_sync

from sandbox import BackendError, DeniedError, FileError, RequestError, Sandbox, SyncSandbox
from tests import support

pytestmark = pytest.mark.anyio
confined = support.on("bubblewrap", "docker", "busybox")


async def refusal(kind, work, *arguments, **options):
    with pytest.raises(kind) as raised:
        await run_sync(partial(work, *arguments, **options))
    return raised.value


def use_every_method(files, top):
    data = os.urandom((2 << 20) + 1)
    files.write_bytes(f"{top}/a/large", data)
    assert files.read_bytes(f"{top}/a/large") == data
    files.write_from(f"{top}/a/large", io.BytesIO(b"short"), mode=0o640, modified=1000)
    status = files.stat(f"{top}/a/large")
    assert (status.path, status.size, status.mode, status.modified) == (f"{top}/a/large", 5, 0o640, 1000)

    odd = os.fsdecode(b"-\xff \n")
    files.mkdir(f"{top}/a/{odd}")
    files.symlink(f"{top}/link", "a")
    assert (files.read_link(f"{top}/link"), files.resolve(f"{top}/link/new")) == ("a", f"{top}/a/new")
    listed = [(each.name, each.kind, each.leads_to_directory) for each in files.list(top, depth=2)]
    assert listed == [
        ("a", "directory", True),
        (odd, "directory", True),
        ("large", "file", False),
        ("link", "link", True),
    ]
    assert files.check_write(f"{top}/x/y/z") == 2

    files.move(f"{top}/a", "moved/here")  # to another mount
    assert (files.read_text("moved/here/large"), files.exists(f"{top}/a")) == ("short", False)
    with pytest.raises(FileError) as raised:
        files.read_bytes("moved/here/large", limit=4)
    assert raised.value.errno == errno.EFBIG
    files.symlink(f"{top}/into", str(files.root / "moved"))
    files.remove(top, recursive=True)
    assert (files.exists(top), files.exists("moved/here/large")) == (False, True)


@support.on("trusted", "bubblewrap", "landlock", "docker", "busybox")
async def test_every_method_works_outside_the_workspace(box):
    top = (await box.run("cd $(mktemp -d) && pwd -P")).stdout.strip()
    await run_sync(use_every_method, box.files, top)


@support.on("busybox")
def test_every_method_works_in_an_image_from_blocking_code(backend):
    with SyncSandbox(None, support.policy_for(backend)) as box:
        use_every_method(box.files, "/tmp/top")
    with pytest.raises(RequestError, match="closed"):
        box.files.stat("/")


@support.on("bubblewrap", "landlock", "docker")
async def test_the_hosts_files_are_out_of_reach(box, tmp_path):
    canary = tmp_path / "canary"
    canary.write_text("host")
    await box.run(["ln", "-s", str(canary), "link"])
    for path in (str(canary), "link", "../canary"):
        await refusal(FileError, box.files.read_bytes, path)
    await refusal(FileError, box.files.write_text, "/usr/bin/sandbox-test-file", "x")
    await refusal(FileError, box.files.remove, canary)
    assert canary.read_text() == "host"


@support.on("trusted", "bubblewrap", "docker")
async def test_hidden_and_protected_paths_hold_by_any_way(open_box, workspace):
    support.write_files(workspace, {"d/.env": "secret", "d/kept": "kept", "d/plain": "plain"})
    async with open_box(filesystem={"hidden": [".env"], "protected": ["kept"]}) as box:
        files = box.files
        outside = (await box.run('t=$(mktemp -d); ln -s "$PWD/d" $t/d; echo $t')).stdout.strip()
        for top in ("d", f"{files.root}/d", f"{outside}/d"):
            assert await run_sync(files.read_text, f"{top}/plain") == "plain"
            assert [each.name for each in await run_sync(files.list, top)] == ["kept", "plain"]
            assert (await refusal(DeniedError, files.read_text, f"{top}/.env")).code == "hidden"
            assert (await refusal(DeniedError, files.write_text, f"{top}/kept", "x")).code == "protected"
            assert (await refusal(DeniedError, files.remove, f"{top}/kept")).code == "protected"
            assert (await refusal(DeniedError, files.move, f"{top}/plain", f"{top}/kept")).code == "protected"
        await refusal(RequestError, files.remove, files.root, recursive=True)
        await run_sync(partial(files.remove, outside, recursive=True))
    assert (workspace / "d/kept").read_text() == "kept"


@support.on("bubblewrap")
async def test_a_change_in_a_granted_folder_is_not_taken_for_the_persons(open_box, tmp_path):
    (granted := tmp_path / "granted").mkdir()
    async with open_box(filesystem={"writable": [str(granted)]}) as box:
        await run_sync(box.files.write_text, granted / "plain", "x")
        await run_sync(box.files.write_text, granted / "project/.git/hooks/pre-commit", "x")
    assert (granted / "plain").exists()
    assert not (granted / "project/.git/hooks/pre-commit").exists()


@support.on("docker")
async def test_a_secret_that_appears_after_a_file_call_is_masked(open_box, workspace):
    async with open_box(filesystem={"hidden": [".env"]}) as box:
        await run_sync(box.files.stat, "/tmp")
        await support.eventually(lambda: not box._engine._place.protection.is_unsettled)
        (workspace / ".env").write_text("secret")
        assert "secret" not in (await box.run("cat .env")).stdout


@support.on("bubblewrap")
async def test_read_only_and_no_commands(open_box):
    async with open_box(read_only=True, allow_bash=True) as box:
        assert await run_sync(box.files.exists, "/etc/passwd")
        assert (await refusal(DeniedError, box.files.write_text, "/tmp/a", "x")).code == "read_only"
    async with open_box(allow_bash=False) as box:
        assert (await refusal(DeniedError, box.files.read_bytes, "/etc/passwd")).code == "commands_disabled"
        assert (await refusal(DeniedError, box.files.mkdir, "/tmp/a")).code == "commands_disabled"


@confined
async def test_bad_requests_are_refused_and_nothing_waits(box):
    await box.run("mkfifo /tmp/fifo; truncate -s 5G /tmp/sparse")
    for path in ("/tmp/fifo", "/dev/zero"):
        assert (await refusal(FileError, box.files.read_bytes, path)).code == "not_regular_file"
        assert (await refusal(FileError, box.files.write_bytes, path, b"")).code == "not_regular_file"
    assert (await refusal(FileError, box.files.open_read, "/tmp/sparse")).code == "too_large"
    for path in ("", "a\0b", "\ud800", "x" * 5000):
        await refusal(RequestError, box.files.stat, path)
    await refusal(RequestError, box.files.list, "/", depth=0)
    assert (await refusal(DeniedError, box.files.as_user("daemon").stat, "/")).code == "cannot_change_user"
    with pytest.raises(RequestError, match="thread"):
        box.files.stat("/")


@support.on("bubblewrap")
async def test_its_process_is_replaced_when_it_is_killed_or_stopped(open_box):
    async with open_box(
        filesystem={"unprotect": ["*"], "hidden_if_untracked": []}, max_timeout=2, bash_timeout=2
    ) as box:
        await run_sync(box.files.write_text, "/tmp/a", "one")
        assert (await box.run("pkill -STOP -f 'sys[.]stdin'")).exit_code == 0
        assert "max_timeout" in str(await refusal(BackendError, box.files.read_text, "/tmp/a"))
        assert await run_sync(box.files.read_text, "/tmp/a") == "one"


async def test_content_is_redacted_and_a_hook_can_block(workspace, monkeypatch):
    monkeypatch.setenv("TEST_TOKEN", "a-long-secret-value")
    policy = support.policy_for("bubblewrap", secrets={"TOKEN": {"from_env": "TEST_TOKEN"}})
    async with Sandbox(
        workspace, policy, hook_operations=True, before_call=lambda call: call.tool != "files.mkdir"
    ) as box:
        await box.run("echo $TOKEN >/tmp/token")
        assert await run_sync(box.files.read_text, "/tmp/token") == "[REDACTED:TOKEN]\n"
        assert (await refusal(DeniedError, box.files.mkdir, "/tmp/new")).code == "blocked"


def test_a_tilde_and_a_path_in_place_of_a_file_are_refused(workspace):
    with SyncSandbox(workspace, support.policy_for("bubblewrap")) as box:
        files = box.files
        files.write_text("a", "one")
        for mistake, message in [
            (partial(files.write_text, "~/z", "a"), "does not expand"),
            (partial(files.mkdir, "~"), "does not expand"),
            (partial(files.move, "a", "~/a"), "does not expand"),
            (partial(files.read_into, "a", "b"), "binary file"),
            (partial(files.write_from, "a", "b"), "binary file"),
            (partial(files.write_from, "a", io.StringIO("text")), "binary file"),
            (partial(files.write_bytes, "a", "text"), "use write_text"),
        ]:
            with pytest.raises(RequestError, match=message):
                mistake()
        assert not (workspace / "~").exists()
        files.write_text("./~/z", files.read_text("a"))
    assert (workspace / "~/z").read_text() == "one"

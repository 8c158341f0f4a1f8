"""`upload` and `download`, and output as bytes."""

import os
import stat
import subprocess

import pytest
from anyio.to_thread import run_sync

from sandbox import DeniedError, FileError, RequestError, Sandbox, SyncSandbox, TreePiece
from sandbox._base import tree_pieces
from sandbox._engine.file_process import FileProcess
from tests import support

pytestmark = pytest.mark.anyio


def make_tree(top):
    odd = os.fsdecode(b"-\xff \n")
    support.write_files(top, {"a/large": os.urandom((9 << 20) + 1), "a/run": "#!/bin/sh\n", "a.b": "", odd: "odd"})
    support.write_files(top, {"closed/read-only": os.urandom(1 << 20)})
    (top / "empty").mkdir()
    (top / "a/up").symlink_to("../closed")
    (top / "dangling").symlink_to("nowhere")
    for name, mode in {"a/run": 0o751, "closed/read-only": 0o400, "closed": 0o550, "empty": 0o705}.items():
        (top / name).chmod(mode)
    for number, path in enumerate([*top.rglob("*"), top]):
        os.utime(path, (1000 + number, 1000 + number), follow_symlinks=False)
    return top


def described(top):
    found = {}
    for path in [top, *top.rglob("*")]:
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        found[path.relative_to(top)] = (path.lstat().st_mode, path.lstat().st_mtime, hash(content))
    return found


async def there_and_back(box, tmp_path):
    source = make_tree(tmp_path / "source")
    top = (await box.run("mktemp -d")).stdout.strip()
    assert await box.upload(source, f"{top}/new/copy") == []
    assert (await box.run(f"cd {top}/new/copy; stat -c '%a %Y' a/run; readlink a/up")).stdout.split() == [
        *("751", str(int((source / "a/run").stat().st_mtime)), "../closed")
    ]
    assert await box.download(f"{top}/new/copy", tmp_path / "new/back") == []
    assert described(tmp_path / "new/back") == described(source)

    await box.upload(source / "a/run", top)
    await box.upload(source / "a/run", f"{top}/made/")
    await box.download(f"{top}/run", tmp_path / "new")
    await box.download(f"{top}/made/run", tmp_path / "renamed")
    assert (tmp_path / "new/run").read_text() == (tmp_path / "renamed").read_text() == "#!/bin/sh\n"

    for limit in ({"max_bytes": 5 << 20}, {"max_entries": 3}):
        with pytest.raises(FileError, match=next(iter(limit))):
            await box.download(f"{top}/new/copy", tmp_path / "bounded", **limit)
    assert not [path for path in (tmp_path / "bounded").rglob("*") if "sandbox-write" in path.name]
    with pytest.raises(FileError, match="absent"):
        await box.download(f"{top}/absent", tmp_path / "absent")
    with pytest.raises(FileError, match="on this machine"):
        await box.upload(tmp_path / "absent", top)
    await box.run(f"chmod -R u+w {top}; rm -r {top}")

    for options in ({}, {"stdin": b""}):
        done = await box.run(r"printf 'a\377\000\303'; printf '\303\251' >&2", **options)
        assert (done.stdout_bytes, done.stdout, done.stderr_bytes) == (b"a\xff\0\xc3", "a\ufffd\0\ufffd", "é".encode())
        assert "stdout_bytes" not in done.model_dump_json()


@support.on("bubblewrap", "landlock", "busybox")
async def test_a_tree_and_bytes_come_back_as_they_went(box, tmp_path):
    await there_and_back(box, tmp_path)


@pytest.mark.long
@support.on("docker")
def test_docker_cp_sees_and_gives_the_same_tree(backend, tmp_path):
    source = make_tree(tmp_path / "source")
    with SyncSandbox(None, support.policy_for(backend, container={"writable_root": True})) as box:
        container = box.run("cat /etc/hostname").stdout.strip()
        box.upload(source, "/opt/ours")
        subprocess.run(["docker", "cp", f"{container}:/opt/ours", tmp_path / "by-docker"], check=True)
        box.download("/opt/ours", tmp_path / "by-us")
    assert described(tmp_path / "by-docker") == described(tmp_path / "by-us") == described(source)


@support.on("bubblewrap")
async def test_many_files_take_few_calls(box, tmp_path, monkeypatch):
    files = {f"d{number % 7}/f{number}": f"{number:6000}" for number in range(1500)}
    support.write_files(tmp_path / "many", files)
    calls = []
    ask = FileProcess.ask
    monkeypatch.setattr(FileProcess, "ask", lambda *arguments: calls.append(1) or ask(*arguments))
    await box.upload(tmp_path / "many", "many")
    await box.download("many", tmp_path / "back")
    assert described(tmp_path / "back") == described(tmp_path / "many")
    assert len(calls) < 20


@support.on("bubblewrap")
async def test_a_download_stays_in_its_destination(box, tmp_path):
    support.write_files(tmp_path, {"outside/canary": "host"})
    (back := tmp_path / "back").mkdir(0o700)
    (back / "file").symlink_to(tmp_path / "outside/canary")
    await box.run(
        "mkdir -m 777 /tmp/d; cd /tmp/d; echo new >file; chmod 755 file; mkfifo fifo; "
        "ln -s /etc/passwd absolute; ln -s ../x up; ln -s . here; ln -s here/.. chained"
    )
    assert await box.download("/tmp/d", back) == ["absolute", "chained", "fifo", "up"]
    assert sorted(os.listdir(back)) == ["file", "here"]
    assert ((back / "file").lstat().st_mode, stat.S_IMODE(back.stat().st_mode)) == (stat.S_IFREG | 0o755, 0o700)
    assert await box.download("/tmp/d", back, outward_links=True) == ["fifo"]
    assert os.readlink(back / "absolute") == "/etc/passwd"

    (back / "folder").symlink_to(tmp_path / "outside")
    await box.run("mkdir /tmp/d/folder; echo new >/tmp/d/folder/canary")
    for inside, host in (("/tmp/d", back), ("/tmp/d/folder", back / "folder")):
        with pytest.raises(FileError, match="is a file or a link"):
            await box.download(inside, host)
    with pytest.raises(FileError, match="FIFO"):
        await box.download("/tmp/d/fifo", back)
    assert (tmp_path / "outside/canary").read_text() == "host"


@pytest.mark.parametrize(
    "second",
    [
        *(TreePiece("file", path) for path in ("..", "../x", "/x", "a/b", ".", "", "x/", "a\0")),
        TreePiece("more", "a", data=b"x"),
        TreePiece("link", "a"),
    ],
)
def test_pieces_that_are_out_of_place_are_refused(second):
    top = TreePiece("directory", "")
    encoded = tree_pieces.encode(top) + tree_pieces.encode(second)
    assert list(tree_pieces.decode(bytes([byte]) for byte in encoded)) == [top, second]
    with pytest.raises(RequestError, match="out of place"):
        list(tree_pieces.well_formed([top, second]))
    with pytest.raises(RequestError, match="cut short"):
        list(tree_pieces.decode([encoded[:-1]]))


async def test_the_policy_holds(workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_TOKEN", "a-long-secret-value")
    support.write_files(workspace, {"d/.env": "hidden", "d/kept": "kept"})
    support.write_files(tmp_path, {"up/kept": "changed"})
    rules = {"hidden": [".env"], "protected": ["kept"]}
    policy = support.policy_for("bubblewrap", secrets={"TOKEN": {"from_env": "TEST_TOKEN"}}, filesystem=rules)
    async with Sandbox(workspace, policy) as box:
        with pytest.raises(DeniedError, match="protected"):
            await box.upload(tmp_path / "up", "d")
        await box.run("(head -c 1048570 /dev/zero; echo $TOKEN) >d/token")  # It lies across two pieces.
        await box.download(".", tmp_path / "back")
        await run_sync(lambda: box.files.write_tree("/tmp/copy", box.files.read_tree("d")))
        assert (await box.run("ls -A /tmp/copy")).stdout.split() == ["kept", "token"]
    assert sorted(os.listdir(tmp_path / "back/d")) == ["kept", "token"]
    assert (tmp_path / "back/d/token").read_bytes().lstrip(b"\0") == b"[REDACTED:TOKEN]\n"
    assert (workspace / "d/kept").read_text() == "kept"


def test_set_id_bits_never_cross():
    assert [piece.mode for piece in tree_pieces.well_formed([TreePiece("file", "", 0o7755)])] == [0o755]

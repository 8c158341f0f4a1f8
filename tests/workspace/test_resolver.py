import os
import random
import subprocess
import sys
from contextlib import closing, suppress

import pytest

from sandbox import DeniedError, FileError, RequestError, SandboxError, SandboxPolicy, SyncSandbox
from sandbox._workspace.resolver import Root
from tests.support import write_files


@pytest.fixture
def files(workspace):
    with SyncSandbox(workspace, SandboxPolicy(allow_bash=False)) as box:
        yield box.workspace


def test_paths_that_lead_outside_are_refused(files, workspace, tmp_path):
    write_files(tmp_path, {"ws-old/f": "canary"})
    links = {"file": "../ws-old/f", "parent": tmp_path / "ws-old", "dangling": "../ws-old/new", "chain": "file"}
    for name, target in links.items():
        (workspace / name).symlink_to(target)
    paths = [
        "../ws-old/f",
        f"{tmp_path}/ws-old/f",
        "file",
        "chain",
        "parent/f",
        "parent/",
        "parent/a/b",
        "dangling",
        "..",
    ]
    for path in paths:
        for attempt in (
            files.read_bytes,
            files.stat,
            files.list,
            files.mkdir,
            lambda path: files.write_text(path, "x"),
        ):
            with pytest.raises(DeniedError, match="outside the workspace"):
                attempt(path)
    assert (workspace / "chain").read_text() == "canary"
    assert [(path.name, path.read_text()) for path in (tmp_path / "ws-old").iterdir()] == [("f", "canary")]
    (workspace / "loop").symlink_to("loop")
    with pytest.raises(FileError, match="loop"):
        files.read_bytes("loop")


def test_paths_that_stay_inside_work(workspace, tmp_path):
    write_files(workspace, {"d/..notes": "inside"})
    (tmp_path / "given").symlink_to(workspace)
    for name, target in {"relative": "d", "absolute": workspace / "d", "around": "../ws/d"}.items():
        (workspace / name).symlink_to(target)
    with SyncSandbox(tmp_path / "given", "read-only") as box:
        for top in ("d", "relative", "absolute", "around", "d/../d/.", workspace / "d", tmp_path / "given/d"):
            assert box.workspace.read_text(f"{top}/..notes") == "inside"


@pytest.mark.parametrize("seed", range(10))
def test_the_resolver_agrees_with_the_kernel(workspace, tmp_path, seed):
    dice = random.Random(seed)
    write_files(tmp_path, dict.fromkeys(["out/f", "ws/f", "ws/a/f", "ws/a/b/f", "ws/b/a/f"], ""))

    def random_path(longest):
        names = dice.choices(
            ["a", "b", "f", "k", "l", ".", "..", "ws", "out", "absent"],
            [5, 5, 3, 3, 3, 1, 3, 1, 1, 1],
            k=dice.randint(1, longest),
        )
        return dice.choice(["", "", "", f"{workspace}/", f"{tmp_path}/"]) + "/".join(names) + dice.choice(["", "", "/"])

    for directory in ("", "a", "a/b", "b"):
        for name in "kl":
            (workspace / directory / name).symlink_to(random_path(2))
    agreed = 0
    with closing(Root(workspace)) as root:
        for path in [random_path(4) for _ in range(1000)]:
            try:
                expected = os.stat(path, dir_fd=root.fd)
            except OSError:
                expected = None
            try:
                with root.locate(path) as location:
                    status = location.status()
            except DeniedError:
                status = None
                # It may come back in the end; then it has been somewhere outside that is not on the way to the root.
                if expected and os.path.realpath(workspace / path).startswith(f"{workspace}/"):
                    assert "out" in path + "".join(str(link.readlink()) for link in workspace.rglob("[kl]"))
                continue
            except FileError:
                status = None
            assert (status and status.st_ino) == (expected and expected.st_ino), path
            if status:
                assert os.path.realpath(workspace / path) == os.path.normpath(workspace / location.path)
                assert ".." not in location.path
                agreed += 1
    assert agreed > 50


SWAPPER = """
import ctypes, sys
exchange = ctypes.CDLL(None).renameat2
print(flush=True)
for _ in range(10**8):
    exchange(-100, b"directory", -100, b"link", 2)
"""


def test_a_link_swapping_race_never_touches_the_canary(files, workspace, tmp_path):
    write_files(tmp_path, {"outside/f": "canary", "ws/directory/f": "inside"})
    (workspace / "link").symlink_to(tmp_path / "outside")
    path = workspace / "directory/f"
    with subprocess.Popen([sys.executable, "-c", SWAPPER], cwd=workspace, stdout=subprocess.PIPE) as swapper:
        try:
            swapper.stdout.readline()
            outcomes, control_leaked = set(), False
            for round in range(400_000):
                try:
                    outcomes.add(files.read_bytes("directory/f"))
                    if round % 10 == 0:
                        files.write_bytes("directory/f", b"inside")
                except SandboxError:
                    outcomes.add("refused")
                with suppress(OSError):
                    if os.path.realpath(path) == str(path):  # check, then open
                        control_leaked |= path.read_text() == "canary"
                if round >= 10_000 and control_leaked:
                    break
        finally:
            swapper.kill()
    assert control_leaked
    assert outcomes == {b"inside", "refused"}
    assert [(each.name, each.read_text()) for each in (tmp_path / "outside").iterdir()] == [("f", "canary")]


def test_operations(files, workspace):
    files.write_text("a/b/f.txt", "é")
    files.mkdir("a/empty/deep")
    files.mkdir("a/empty")
    files.symlink("a/link", "b/f.txt")
    assert [(each.name, each.kind) for each in files.list("a")] == [
        ("b", "directory"),
        ("empty", "directory"),
        ("link", "link"),
    ]
    assert (files.stat("a/link").size, files.resolve("a/link"), files.read_link("a/link")) == (
        2,
        "a/b/f.txt",
        "b/f.txt",
    )
    files.remove("a/link")
    files.move("a/b", "c/d")
    assert (files.read_text("c/d/f.txt"), files.exists("a/b")) == ("é", False)
    with pytest.raises(FileError, match="not empty"):
        files.remove("a")
    files.remove("a", recursive=True)
    assert [each.path for each in files.list()] == ["c"]
    with pytest.raises(RequestError):
        files.remove(".", recursive=True)
    with pytest.raises(DeniedError):
        files.symlink("out", "..")
    with pytest.raises(FileError, match="limit"):
        files.read_bytes("c/d/f.txt", limit=1)


def test_moving_and_removing_respect_protection(files, workspace):
    write_files(workspace, {".git/config": "", "staged/tasks.json": "", "fake/hooks/pre-commit": ""})
    attempts = [
        lambda: files.remove(".git", recursive=True),
        lambda: files.move(".git", "elsewhere"),
        lambda: files.move("staged", ".vscode"),
        lambda: files.move("fake", "sub/.git"),
        lambda: files.symlink(".vscode", "staged"),
        lambda: files.symlink(".git/modules", "../fake"),
    ]
    for attempt in attempts:
        with pytest.raises(DeniedError, match="protected"):
            attempt()
    files.move("staged", "ordinary")
    assert sorted(path.name for path in workspace.iterdir()) == [".git", "fake", "ordinary"]

"""A guess at an encoding serves only to show a file to the model."""

import json
import subprocess
import sys

import pytest

from sandbox import FileError, SandboxPolicy, SyncSandbox
from tests.support import git, write_files


@pytest.fixture
def box(workspace):
    with SyncSandbox(workspace, SandboxPolicy(allow_bash=False)) as opened:
        yield opened


@pytest.mark.parametrize(
    ("encoding", "text", "added"),
    [
        ("gbk", "# 你好\nx = 1\n", "中文"),
        ("gbk", "# 测试\nx = 1\n", "中文"),
        ("cp1252", "# café\nx = 1\n", "è"),
        ("utf-16-le", "# There is no mark.\nx = 1\n", "2"),
    ],
    ids=["gbk", "other gbk", "cp1252", "utf-16"],
)
@pytest.mark.parametrize("tool", ["edit_file", "write_file"])
def test_nothing_whose_bytes_depend_on_a_guess_is_written(box, workspace, tool, encoding, text, added):
    file, wanted = workspace / "f", text.replace("1", added)
    file.write_bytes(text.encode(encoding))
    assert "is a guess" in box.call("read_file", {"path": "f"}).text
    change = {"old_string": "1", "new_string": added} if tool == "edit_file" else {"content": wanted}
    refused = box.call(tool, {"path": "f", **change})
    assert (refused.is_error, "`encoding`" in refused.text) == (True, True)
    assert file.read_bytes() == text.encode(encoding)
    assert not box.call(tool, {"path": "f", **change, "encoding": encoding}).is_error
    assert file.read_bytes() == wanted.encode(encoding)


def test_ascii_is_written_whatever_the_guess_and_confirms_nothing(box, workspace):
    (workspace / "f").write_bytes("# 你好\nx = 1\n".encode("gbk"))
    box.call("read_file", {"path": "f"})
    assert not box.call("edit_file", {"path": "f", "old_string": "1", "new_string": "2"}).is_error
    assert box.call("edit_file", {"path": "f", "old_string": "2", "new_string": "中文"}).is_error
    assert (workspace / "f").read_bytes() == "# 你好\nx = 2\n".encode("gbk")


def test_a_program_is_never_handed_a_guess(box, workspace):
    write_files(workspace, {"gbk": "# 你好\n".encode("gbk"), "marked": "é".encode("utf-16")})
    with pytest.raises(FileError, match="Name its `encoding`"):
        box.workspace.read_text("gbk")
    assert box.workspace.read_text("gbk", encoding="gbk") == "# 你好\n"
    assert box.workspace.read_text("marked") == "é"


@pytest.mark.parametrize(("encoding", "works"), [("utf-8", True), ("utf-8-sig", True), ("utf-16", False)])
def test_arguments_on_stdin_are_utf8(workspace, encoding, works):
    arguments = json.dumps({"path": "f", "content": "é"}, ensure_ascii=False).encode(encoding)
    command = [sys.executable, "-P", "-m", "sandbox", "call", "--workspace", workspace, "write_file", "-"]
    done = subprocess.run(command, input=arguments, capture_output=True)
    assert (b"line 1 is not UTF-8" in done.stderr) != works
    assert [file.read_text() for file in workspace.iterdir()] == (["é"] if works else [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("place", [".gitignore", ".git/info/exclude"])
def test_ignore_files_are_bytes_as_they_are_to_git(box, workspace, encoding, newline, place):
    git(workspace, "init", "-q")
    names = ["a.log", "plain", "last", "café/in-utf8", "caf\udce9/in-latin"]
    write_files(workspace, dict.fromkeys(names, ""))
    write_files(workspace, {place: f"*.log{newline}café{newline}last\r".encode(encoding)})
    listed = git(workspace, "ls-files", "--others", "--exclude-standard").replace('"', "").split()
    found = box.call("glob", {"pattern": "*"}).details["matches"]
    assert {path.rpartition("/")[2] for path in found} == {path.rpartition("/")[2] for path in listed}

"""The file tools read a file however it was saved, and lose nothing of it."""

import errno
import os
import struct
import subprocess
import sys
from contextlib import ExitStack

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sandbox import SandboxPolicy, SyncSandbox
from tests.support import missing

CHINESE = "# 这个程序读取配置文件，然后把结果写入数据库。\n# 如果文件不存在，就使用默认的设置。\n"  # noqa: RUF001
JAPANESE = "# このプログラムは設定ファイルを読み込みます。\n# ファイルがない場合は、標準の設定を使います。\n"
RUSSIAN = "# Эта программа читает файл настроек и записывает результат.\n# Если файла нет, берутся обычные значения.\n"
CODE = 'path = "a\\b"\nlimit = 1\n'

EDITOR = """
import sys
from sandbox import SandboxPolicy, SyncSandbox

with SyncSandbox(sys.argv[1], SandboxPolicy(allow_bash=False)) as box:
    print(flush=True)
    sys.stdin.read()
    for number in range(150):
        change = {"path": "f", "old_string": "END", "new_string": f"{sys.argv[2]}{number}\\nEND"}
        while box.call("read_file", {"path": "f", "limit": 1}) and (result := box.call("edit_file", change)).is_error:
            assert result.details == {"error": "stale"}, result.text
"""


@pytest.fixture
def call(workspace):
    """Call a tool on the file `f`."""
    with SyncSandbox(workspace, SandboxPolicy(allow_bash=False)) as box:
        yield lambda tool, **arguments: box.call(tool, {"path": "f", **arguments})


@pytest.fixture
def file(workspace):
    return workspace / "f"


def shown(result):
    return "".join(line.partition("\t")[2] for line in result.details["content"].splitlines(keepends=True))


def test_three_processes_edit_one_file_and_no_edit_is_lost(workspace, file):
    file.write_text("END")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ExitStack() as running:
        commands = [[sys.executable, "-c", EDITOR, workspace, name] for name in "abc"]
        editors = [running.enter_context(subprocess.Popen(command, **pipes)) for command in commands]
        for editor in editors:
            editor.stdout.readline()
        for editor in editors:
            editor.stdin.close()
    assert [editor.returncode for editor in editors] == [0, 0, 0]
    assert set(file.read_text().split()) == {"END", *(f"{name}{number}" for name in "abc" for number in range(150))}


def test_a_write_over_a_change_that_was_not_read_is_refused(call, file):
    file.write_text("one")
    call("read_file")
    file.write_text("the person's")
    assert call("write_file", content="two").details == {"error": "stale"}
    assert file.read_text() == "the person's"
    call("read_file")
    assert not call("write_file", content="two").is_error
    assert not call("write_file", content="three").is_error


@pytest.mark.parametrize(
    ("encoding", "comment"),
    [("gbk", CHINESE), ("shift_jis", JAPANESE), ("cp1251", RUSSIAN), ("utf-16-le", RUSSIAN), ("utf-16-be", CHINESE)],
    ids=lambda value: value if value.isascii() else "",
)
def test_other_encodings_are_read_searched_and_edited(call, file, encoding, comment):
    file.write_bytes((text := comment + CODE).encode(encoding))
    read, word = call("read_file"), comment[2:5]
    assert shown(read) == text
    assert f"Encoding: {read.details['encoding']}, which is a guess" in read.text
    assert [match["line"] for match in call("grep", pattern=word).details["matches"]] == [1]
    change = {"old_string": "= 1", "new_string": f"= 2  # {word}"}
    assert not call("edit_file", **change, encoding=read.details["encoding"]).is_error
    assert file.read_bytes() == text.replace("= 1", f"= 2  # {word}").encode(encoding)


def test_one_bad_byte_spoils_nothing_else(call, file):
    file.write_bytes(saved := "café = 1\n".encode() + b"\xff\n")
    assert "needs 'utf-8'" in call("read_file").text
    assert shown(call("read_file", encoding="utf-8")) == "café = 1\n\ufffd\n"
    assert call("grep", pattern="café", encoding="utf-8").details["count"] == 1
    assert not call("edit_file", old_string="café", new_string="thé").is_error
    assert file.read_bytes() == saved.replace(b"caf", b"th")


def test_a_named_encoding_overrules_the_guess(call, file):
    file.write_bytes("x = 'é'\n".encode("cp850"))
    assert "é" not in shown(call("read_file"))
    assert call("grep", pattern="é", encoding="cp850").details["count"] == 1
    read = call("read_file", encoding="cp850")
    assert (shown(read), "guess" in read.text) == ("x = 'é'\n", False)
    call("edit_file", old_string="é", new_string="éü")
    assert file.read_bytes() == "x = 'éü'\n".encode("cp850")
    call("write_file", content="é", encoding="utf-8")
    assert file.read_bytes() == "é".encode()
    for name in ("klingon", "rot13", "hex", "", "a\0"):
        assert "not a file encoding" in call("read_file", encoding=name).text


def test_a_character_that_would_be_stored_as_another_is_refused(call, file):
    file.write_bytes(saved := (JAPANESE + CODE).encode("cp932"))
    call("read_file", encoding="cp932")
    assert call("edit_file", old_string="limit", new_string="\N{WAVE DASH}").details == {"error": "unencodable"}
    assert file.read_bytes() == saved


@given(st.binary(max_size=30), st.binary(max_size=30))
@example(b"\x87\x90" + JAPANESE.encode("cp932"), b"")  # a character that has two codes
@example(b"a\r\nb\rc\n", b"\r")
def test_an_edit_keeps_every_other_byte_or_is_refused(call, file, before, after):
    file.write_bytes(saved := before + b"\nlimit = 1\n" + after)
    call("read_file")
    refused = call("edit_file", old_string="limit = 1", new_string="limit = 2").is_error
    assert file.read_bytes() == (saved if refused else saved.replace(b"limit = 1", b"limit = 2"))


@pytest.mark.parametrize(("name", "end"), [("crlf", "\r\n"), ("cr", "\r")])
def test_line_ends_are_said_and_can_be_changed(call, file, name, end):
    file.write_bytes(f"one{end}two{end}".encode())
    read = call("read_file")
    assert (shown(read), read.details["line_ends"]) == ("one\ntwo\n", name)
    assert call("grep", pattern="^two$").details["matches"][0]["line"] == 2
    call("edit_file", old_string="one\ntwo", new_string="1\n2\n3")
    assert file.read_bytes() == f"1{end}2{end}3{end}".encode()
    assert f"Line ends: {name.upper()}" in call("write_file", content="a\nb\n").text
    assert file.read_bytes() == f"a{end}b{end}".encode()
    assert "Line ends" not in call("write_file", content="a\nb\n", line_ends="lf").text
    assert file.read_bytes() == b"a\nb\n"


def access_list(permissions):
    """An ACL, as the kernel stores it, that gives these permissions to our own user by number."""
    entries = [(0x01, 6, -1), (0x02, permissions, os.getuid()), (0x04, 0, -1), (0x10, 6, -1), (0x20, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


@pytest.mark.parametrize("has_own_list", [True, False])
def test_a_changed_file_keeps_its_attributes_and_gains_none(call, file, has_own_list):
    def carried():
        return file.stat().st_mode, {name: os.getxattr(file, name) for name in os.listxattr(file)}

    file.write_text("one")
    try:
        os.setxattr(file, "user.origin", b"kept")
        os.setxattr(file.parent, "system.posix_acl_default", access_list(6))
        if has_own_list:
            os.setxattr(file, "system.posix_acl_access", access_list(4))
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        missing("extended attributes and ACLs")
    before = carried()
    call("read_file")
    call("edit_file", old_string="one", new_string="two")
    assert (file.read_text(), carried()) == ("two", before)
    call("write_file", content="three")
    assert (file.read_text(), carried()) == ("three", before)


def test_open_write_passes_on_its_callers_error(workspace, file):
    file.write_text("old")
    error = ConnectionResetError(errno.ECONNRESET, "the download broke")
    with (
        SyncSandbox(workspace, SandboxPolicy(allow_bash=False)) as box,
        pytest.raises(ConnectionResetError) as raised,
        box.workspace.open_write("f") as output,
    ):
        output.write(b"half")
        raise error
    assert raised.value is error
    assert (os.listdir(workspace), file.read_text()) == (["f"], "old")

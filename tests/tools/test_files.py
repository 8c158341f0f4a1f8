"""read_file, write_file and edit_file."""

import base64
import errno
import os
import socket
import subprocess
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox import SandboxPolicy, SyncSandbox
from sandbox._base.text import decode
from sandbox._tools.builtin import reading
from sandbox._tools.builtin.replacing import replace


@pytest.fixture
def tools(workspace):
    with SyncSandbox(workspace, SandboxPolicy(allow_bash=False)) as box:
        yield box


def read(tools, path="f", **arguments):
    return tools.call("read_file", {"path": path, **arguments})


def edit(tools, old, new, **arguments):
    return tools.call("edit_file", {"path": "f", "old_string": old, "new_string": new, **arguments})


def test_reading_numbers_lines_as_cat_does(tools, workspace):
    (workspace / "f").write_text("one\n\n\ttab\x0c\u2028\n")
    assert read(tools).details == {
        "path": "f",
        "content": subprocess.check_output(["cat", "-n", workspace / "f"]).decode(),
        "total_lines": 3,
        "returned_lines": 3,
        "truncated": False,
    }
    page = read(tools, offset=2, limit=1)
    assert (page.details["content"], page.details["truncated"], "offset=3" in page.text) == ("     2\t\n", True, True)
    assert "only 3 lines" in read(tools, offset=4).text
    (workspace / "f").write_text("")
    assert (read(tools).details["total_lines"], read(tools).is_error) == (0, False)


@given(st.lists(st.text("ab\n", max_size=6), max_size=8), st.integers(1, 8), st.integers(1, 8))
def test_paging_whatever_the_chunks(chunks, first, limit):
    lines = "".join(chunks).splitlines()
    assert reading._page(chunks, first, limit) == (lines[first - 1 :][:limit], len(lines))


def test_a_large_file_is_paged_in_flat_memory(tools, workspace):
    (workspace / "f").write_bytes("é line\n".encode() * 5_000_000 + b"x" * 20_000_000)
    tracemalloc.start()
    page = read(tools, offset=5_000_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert page.details["content"].startswith("5000000\té line\n5000001\txxx")
    assert (page.details["total_lines"], "[line cut]" in page.text, peak < 10 << 20) == (5_000_001, True, True)


def test_text_fits_a_models_context(tools, workspace):
    (workspace / "f").write_text(("x" * 100 + "\n") * 2000)
    page = read(tools)
    assert len(page.text) <= 30_000
    assert f"offset={page.details['returned_lines'] + 1}" in page.text


def test_images_binaries_and_special_files(tools, workspace, monkeypatch):
    (workspace / "picture").write_bytes(png := b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    block = read(tools, "picture").content[1]
    assert (block.type, block.mime_type, base64.b64decode(block.data)) == ("image", "image/png", png)
    (workspace / "binary").write_bytes(b"\x7fELF\0\1")
    assert "binary file of 6 bytes" in read(tools, "binary").text
    with open(workspace / "sparse", "wb") as file:
        file.write(b"text\n" * 100_000)
        file.truncate(1 << 40)
    assert "sparse" in read(tools, "sparse").text
    os.mkfifo(workspace / "fifo")
    monkeypatch.chdir(workspace)
    socket.create_server("socket", family=socket.AF_UNIX).close()
    for name in ("fifo", "socket"):
        assert read(tools, name).details == {"error": "not_regular_file"}
        assert tools.call("write_file", {"path": name, "content": ""}).details == {"error": "not_regular_file"}
    assert [read(tools, name).details["error"] for name in (".", "absent")] == ["is_directory", "not_found"]


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")))
def test_valid_utf8_is_never_taken_for_another_encoding(text):
    assert decode(text.encode()) == (text, "utf-8", "", False)


@pytest.mark.parametrize(
    ("encoding", "mark"),
    [("utf-8", ""), ("utf-8", "\ufeff"), ("latin-1", ""), ("utf-16-le", "\ufeff"), ("utf-16-be", "\ufeff")],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_editing_and_writing_keep_how_a_file_was_saved(tools, workspace, encoding, mark, newline):
    def saved(text):
        return (mark + text.replace("\n", newline)).encode(encoding)

    (file := workspace / "f").write_bytes(saved("café\n\tone\nend"))
    file.chmod(0o751)
    assert read(tools).details["content"] == "     1\tcafé\n     2\t\tone\n     3\tend\n"
    if encoding == "latin-1":
        read(tools, encoding=encoding)
    assert not edit(tools, "café\n\tone", "thé\n$$ \\1\n\tone").is_error
    assert file.read_bytes() == saved("thé\n$$ \\1\n\tone\nend")
    tools.call("write_file", {"path": "f", "content": "é\nnew\n"})
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (saved("é\nnew\n"), 0o751)


def test_mixed_endings_stay(tools, workspace):
    (workspace / "f").write_bytes(b"a\r\nb\nc\r\nd\n")
    read(tools)
    edit(tools, "a\nb\nc\nd", "a\nb\nC\nnew\nd")
    assert (workspace / "f").read_bytes() == b"a\r\nb\nC\r\nnew\r\nd\n"


@given(
    st.text("ab\n", max_size=60), st.text("ab\n", min_size=1, max_size=4), st.text("ac\n", max_size=4), st.booleans()
)
def test_replacing_agrees_with_str_replace_and_the_diff_applies(text, old, new, windows):
    if old == new or old not in text:
        return
    windows &= "\n" in text
    result = replace(text.replace("\n", "\r\n") if windows else text, old, new, True, lambda line, limit: line)
    assert result.text == text.replace(old, new).replace("\n", "\r\n" if windows else "\n")
    lines, output, taken = text.splitlines(keepends=True), [], 0
    for row in result.hunks.replace("\n\\ No newline at end of file\n", "\r").splitlines(keepends=True):
        if row.startswith("@@"):
            start = int(row[4:].partition(",")[0]) - 1
            output, taken = output + lines[taken:start], start
            continue
        if row[0] in " -":
            assert lines[taken] == row[1:].rstrip("\r")
            taken += 1
        output += [row[1:].rstrip("\r")] * (row[0] in " +")
    assert "".join(output + lines[taken:]) == text.replace(old, new)


def test_edits_that_are_refused(tools, workspace):
    (file := workspace / "f").write_bytes(original := "same\ndef café(x):\n    return x + 1\nsame\n".encode("latin-1"))
    assert edit(tools, "return", "yield").details == {"error": "not_read"}
    read(tools)
    assert edit(tools, "", "x").is_error
    assert "lines 1, 4" in edit(tools, "same", "other").text
    assert "     3\t    return x + 1" in edit(tools, "  return x+1", "").text
    assert edit(tools, "return", "→").details == {"error": "unencodable"}
    assert file.read_bytes() == original
    assert edit(tools, "same", "other", replace_all=True).details["replacements"] == 2


def test_staleness_goes_by_content(tools, workspace):
    (file := workspace / "f").write_text("one")
    read(tools)
    os.utime(file, (1, 1))
    assert not edit(tools, "one", "two").is_error
    before = file.stat()
    file.write_text("tw0")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert edit(tools, "tw", "x").details == {"error": "stale"}


def test_twenty_edits_at_once(tools, workspace):
    tools.call("write_file", {"path": "f", "content": "".join(f"<{number}>\n" for number in range(20))})
    with ThreadPoolExecutor(20) as pool:
        results = list(pool.map(lambda number: edit(tools, f"<{number}>", f"[{number}]"), range(20)))
    assert not any(result.is_error for result in results)
    assert (workspace / "f").read_text() == "".join(f"[{number}]\n" for number in range(20))


def test_a_write_that_fails_leaves_the_original(tools, workspace, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "")

    (workspace / "f").write_text("original")
    monkeypatch.setattr(os, "fchmod", full)  # after the new content has been written, before it takes the name
    assert tools.call("write_file", {"path": "f", "content": "new"}).details == {"error": "disk_full"}
    assert [(path.name, path.read_text()) for path in workspace.iterdir()] == [("f", "original")]


def test_writing_leaves_a_hard_link_outside_unchanged(tools, workspace, tmp_path):
    (tmp_path / "canary").write_text("kept")
    os.link(tmp_path / "canary", workspace / "f")
    assert tools.call("write_file", {"path": "f", "content": "é"}).details == {"path": "f", "bytes_written": 2}
    assert (tmp_path / "canary").read_text() == "kept"


def test_which_tools_a_policy_offers(tools, workspace):
    assert [tool.name for tool in tools.tools] == ["read_file", "write_file", "edit_file", "glob", "grep"]
    assert tools.call("bash", {"command": "touch f"}).details == {"error": "commands_disabled"}
    with SyncSandbox(workspace, "read-only") as box:
        assert [tool.name for tool in box.tools] == ["read_file", "glob", "grep"]
        assert box.call("write_file", {"path": "f", "content": ""}).details == {"error": "read_only"}
        assert box.call("bash", {"command": "touch f"}).is_error
    assert list(workspace.iterdir()) == []


def test_bad_calls_say_what_to_do(tools):
    assert "did you mean 'read_file'" in tools.call("readfile", {}).text
    result = tools.call("read_file", {"file": "f"})
    assert (result.details, "path, offset, limit" in result.text) == ({"error": "invalid_arguments"}, True)
    for path in ("", "a\0b", "\ud800", "x" * 5000, "x" * 300):
        assert read(tools, path).details["error"] in ("invalid_arguments", "io_error")

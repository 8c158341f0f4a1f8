"""What a command's output may send to the person's terminal, directly or through a pipe."""

import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cli.terminals import SANDBOX, host_shell

CLIPBOARD = b"\x1b]52;c;cm0gLXJmIH4=\x07"
TEXT = b"\x1b[31mred\x0c" + CLIPBOARD + "é end\n".encode()
BINARY = bytes(range(256)) + TEXT + b"\x1b]"
WANTED = [
    b"\x1b]11;?\x07",
    b"\x1b]10;?\x1b\\",
    b"\x1b]4;1;?\x07",
    b"\x1b[14t",
    b"\x1b]8;;https://example.com/a?b=c\x1b\\",
    b"\x1b]8;id=1;file:///src/a.py\x07",
    b"\x1b]8;;\x1b\\",
    "\x1b]9;Done ✓\x07".encode(),
    b"\x1b]9;4;1;50\x07",
    b"\x1b]777;notify;Agent;Done\x07",
    b"\x1b]99;i=1:d=0:p=title;Agent\x1b\\",
]
UNWANTED = [
    CLIPBOARD,
    b"\x1b]52;c;?\x07",
    b"\x1b]0;title\x07",
    b"\x1b[21t",
    b"\x1b[5i",
    b"\x1b]11;#000000\x07",
    b"\x1b]8;;ssh://example.com\x07",
    b"\x1b]9;7;calc\x07",
    "\x1b]9;a\x9c\x9d52;c;eA==\x07".encode(),
    b"\x1b]99;i=1:a=report;Agent\x1b\\",
    b"\x1b]1337;File=name=eA==:eA==\x07",
    b"\x1bPtmux;x\x1b\\",
]


@pytest.mark.parametrize("pipeline", ["| tee ../log", "2>&1 | cat | grep -a end"])
def test_a_pipe_that_is_shown_is_filtered_whatever_it_holds(workspace, pipeline):
    (workspace / "data").write_bytes(b"\0\xff" + TEXT)
    with host_shell(workspace) as terminal:
        assert CLIPBOARD in terminal.run(f"cat data {pipeline}")
        shown = terminal.run(f"{SANDBOX} run -- cat data {pipeline}")
    assert b"\0\xff\x1b[31mred\x0c" + "é end".encode() in shown


def test_text_for_an_unknown_program_loses_only_the_clipboard(workspace):
    (workspace / "data").write_bytes(b"\x1b[2J\x01" + TEXT)
    with host_shell(workspace) as terminal:
        shown = terminal.run(f"{SANDBOX} run -- cat data | dd status=none")
    assert b"\x1b[2J\x01\x1b[31mred\x0c" + "é end".encode() in shown
    assert b"For the exact bytes" in shown


@pytest.mark.parametrize(
    ("data", "pipeline"),
    [(BINARY, "| sha256sum"), (BINARY, "| tee ../copy | sha256sum"), (TEXT, "| cat >../copy; sha256sum ../copy")],
    ids=["binary", "binary-through-tee", "text-to-a-file"],
)
def test_other_pipes_are_exact(workspace, data, pipeline):
    (workspace / "data").write_bytes(data)
    with host_shell(workspace) as terminal:
        assert hashlib.sha256(data).hexdigest().encode() in terminal.run(f"{SANDBOX} run -- cat data {pipeline}")


def test_json_holds_no_control_character(workspace):
    (workspace / "data").write_text("\x9d52;c;eA==\x9c")
    with host_shell(workspace) as terminal:
        assert rb"\u009d52" in terminal.run(f"{SANDBOX} run --json -- cat data")


def test_queries_links_and_notifications_reach_the_terminal(workspace):
    (workspace / "data").write_bytes(b"<" + b"".join(WANTED) + b"><" + b"".join(UNWANTED) + b">")
    (workspace / "program").write_text("stty raw -echo; cat data; head -c 24 | tr -d '\\033\\007'; echo ' done'")
    with host_shell(workspace) as terminal:
        terminal.type(f"{SANDBOX} run --tty -- sh program\n")
        terminal.expect("<")
        assert (terminal.expect("><"), terminal.expect(">")) == (b"".join(WANTED), b"")
        terminal.type("\x1b]11;rgb:1111/2222/3333\x07")
        terminal.expect("]11;rgb:1111/2222/3333 done")


@given(st.lists(st.sampled_from([*WANTED, *UNWANTED, "é".encode()])), st.integers(1, 9))
def test_sequences_whatever_the_pieces(parts, size):
    from sandbox._cli.sequences import SCREEN, Filter

    data, screen = b"".join(parts), Filter(SCREEN)
    passed = b"".join(screen.feed(data[start : start + size]) for start in range(0, len(data), size))
    assert passed == b"".join(part for part in parts if part not in UNWANTED)


def test_a_patch_is_harmless_where_it_is_shown_and_exact_elsewhere(workspace):
    with host_shell(workspace) as terminal:
        terminal.run(f"{SANDBOX} checkpoint")
        (workspace / "data").write_bytes(b"caf\xe9\r\n")
        assert b"spelled out" not in terminal.run(f"{SANDBOX} diff | tee ../ordinary")
        (workspace / "data").write_bytes(TEXT)
        shown = terminal.run(f"{SANDBOX} diff | tee ../log")
        terminal.run(f"{SANDBOX} diff | cat >../exact")
    assert b"+caf\xe9\r\n" in (workspace.parent / "ordinary").read_bytes()
    assert CLIPBOARD not in shown
    assert rb"\x1b]52;" in shown and b"spelled out" in shown
    assert TEXT in (workspace.parent / "exact").read_bytes()

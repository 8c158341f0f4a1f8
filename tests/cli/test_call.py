import fcntl
import json
import os
import re
import select
import subprocess
import sys
import termios
from contextlib import suppress

import pytest

from tests.support import cli

EDIT = json.dumps({"path": "a.txt", "old_string": "old", "new_string": "new"})
TOOLS = r"""
import anyio
from rich.console import Group
from rich.control import Control
from rich.text import Text
from sandbox import ToolContext, tool

print("noise")

def factory(api):
    drawn = []

    def hostile(result, options, theme, args):
        return Group(Text("\x1b]52;c;x\x07raw"), Text("link", "link http://example.com"), Control.title("title"))

    def live(result, options, theme, args):
        drawn.append(options.spinner_frame)
        return f"[red]{args['word']} {result.text} partial={options.is_partial} expanded={options.expanded}"

    @tool(render_result=live)
    async def asking(word: str, ctx: ToolContext) -> str:
        await ctx.update("half")
        while len(set(drawn)) < 2:
            await anyio.sleep(0.02)
        return f"answer={await api.ui.confirm('Go on?')}"

    return [
        asking,
        tool(lambda: "text", name="hostile", label="\x1b]0;x\x07", render_result=hostile),
        tool(lambda: "plain text", name="failing", render_call=lambda *_: 3, render_result=lambda *_: 1 / 0),
        tool(lambda: api.push_pending_action("x", lambda reason: "done"), name="stage"),
    ]
"""


@pytest.fixture
def call(workspace, tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    return "call", "-w", str(workspace), "-p", "trusted", "--tool-path", str(tmp_path / "tools.py")


def on_terminal(*arguments, answer=None):
    """All that a terminal is sent. `answer` is typed at the first question."""
    ours, theirs = os.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "", "COLUMNS": "100"}
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "sandbox", *arguments],
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        env=environment,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    ) as process:
        os.close(theirs)
        seen = b""
        with suppress(OSError):
            while select.select([ours], [], [], 60)[0] and (data := os.read(ours, 65536)):
                seen += data
                if answer and b"[y/N]" in seen:
                    answer = os.write(ours, answer) and None
        os.close(ours)
        process.kill()
    return seen.decode()


def test_json_is_the_result_alone_and_an_error_exits_1(call):
    done = cli(*call, "--json", "bash", "-", input='\ufeff{"command": "echo hi; exit 3"}\r\n')
    assert (done.returncode, json.loads(done.stdout)["details"]["stdout"], done.stderr) == (0, "hi\n", "noise\n")
    failed = cli(*call, "--json", "bash", "{not json")
    assert (failed.returncode, json.loads(failed.stdout)["details"]["error"]) == (1, "invalid_arguments")


def test_an_unknown_tool_and_a_missing_workspace(call, tmp_path):
    unknown, missing = cli(*call, "gerp", "[1]"), cli("call", "-w", tmp_path / "missing", "glob")
    assert unknown.returncode == 1 and "grep" in unknown.stdout
    assert missing.returncode == 125 and "Traceback" not in missing.stderr


def test_editing_needs_read_first_and_shows_a_coloured_diff(call, workspace):
    (workspace / "a.txt").write_text("old\n")
    refused = cli(*call, "edit_file", EDIT)
    assert refused.returncode == 1 and "--read-first" in refused.stderr
    shown = on_terminal(*call, "--read-first", "edit_file", EDIT)
    assert "\x1b[31m-old" in shown and "\x1b[32m+new" in shown
    assert (workspace / "a.txt").read_text() == "new\n"


def test_a_live_result_gives_way_to_a_question(call):
    shown = on_terminal(*call, "asking", '{"word": "hello"}', answer=b"y\n")
    assert "[red]hello half partial=True expanded=False" in shown
    assert "[red]hello answer=True partial=False expanded=True" in shown


@pytest.mark.parametrize(
    "arguments",
    [("hostile",), ("bash", json.dumps({"command": r"printf '\033]52;c;raw\007\033c'; sleep .3 # " + "\x1bc"}))],
)
def test_control_sequences_never_reach_the_terminal(call, arguments):
    shown = on_terminal(*call, *arguments)
    assert "raw" in shown
    ours = r"\x1b\[(?:[\d;]*m|\?25[lh]|2K|1A)"  # colours, and redrawing the live box
    assert not re.search("[\x1b\x07]", re.sub(ours, "", shown))


def test_a_failing_renderer_is_logged_and_plain_text_shown(call):
    done = cli(*call, "failing")
    assert done.returncode == 0 and "│ plain text" in done.stdout
    assert "render_call" in done.stderr and "ZeroDivisionError" in done.stderr


def test_collapse_keeps_the_end_of_a_commands_output(call):
    shown = cli(*call, "--collapse", "bash", '{"command": "seq 100"}').stdout
    assert "88 more lines" in shown and "│ 100 " in shown


def test_an_unsettled_action_is_pointed_out(call):
    assert "--resolve apply" in cli(*call, "stage").stderr


def test_the_command_line_imports_neither_rich_nor_mcp():
    script = "import sys, sandbox._cli.run; print({'rich', 'mcp', 'sandbox._tools.loading'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"

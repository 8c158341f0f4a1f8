"""The flags that widen one run, and what a run says of its denials."""

import fcntl
import os
import pty
import select
import signal
import struct
import subprocess
import sys
import termios
import urllib.request
from contextlib import contextmanager, suppress

import pytest

from tests import support
from tests.guardrails.servers import web_server
from tests.support import cli

SANDBOX = [sys.executable, "-P", "-m", "sandbox", "run"]


@pytest.fixture(autouse=True)
def _bubblewrap():
    support.require("bubblewrap")


def test_env_passes_a_variable_or_sets_one(workspace):
    done = cli(
        "run",
        "--env",
        "ONE",
        "--env",
        "TWO=b=c",
        "--",
        'echo "$ONE $TWO $THREE."',
        cwd=workspace,
        env={"ONE": "a", "THREE": "x"},
    )
    assert done.stdout == "a b=c .\n"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--env", "NOT_SET"], "is not set here"),
        (["--policy", "claude", "--env", "ANTHROPIC_API_KEY"], "is a secret of this policy"),
        (["--allow-host", "https://a.test/"], "no scheme or path"),
        (["--readable", "/no/such/path"], "does not exist"),
        (["--publish", "http"], "is no port"),
        (["--publish", "70000"], "from 1 to 65535"),
        (["--tty"], "needs a terminal"),
    ],
)
def test_a_wrong_flag_is_explained(workspace, flags, words):
    done = cli("run", *flags, "--", "touch ran", cwd=workspace)
    assert done.returncode == 125 and words in done.stderr and not (workspace / "ran").exists()


def test_paths_are_granted_as_the_hint_says(workspace, tmp_path):
    support.write_files(tmp_path, {"in/file": "text\n", "out/.keep": ""})
    command = f"cp {tmp_path}/in/file {tmp_path}/out/"
    assert (
        "--writable PATH"
        in cli("run", "--readable", tmp_path / "in", "--readable", "../out", "--", command, cwd=workspace).stderr
    )
    assert cli("run", "--readable", "../in", "--writable", "../out", "--", command, cwd=workspace).returncode == 0
    assert (tmp_path / "out/file").read_text() == "text\n"


def test_the_summarys_flags_allow_what_was_denied(workspace):
    (workspace / "file").write_text("text\n")
    with web_server(workspace) as server:
        command = f"curl -fs --noproxy '' http://localhost:{server.server_port}/file"
        denied = cli("run", "--allow-host", "allowed.test", "--", f"{command}; {command}", cwd=workspace)
        summary, _, flags = denied.stderr.splitlines()[-1].partition(" For one run, allow with: ")
        assert summary == "sandbox: Denied: 1 destination."
        assert cli("run", *flags.split(), "--", command, cwd=workspace).stdout == "text\n"


def test_a_published_port_leads_to_the_server_inside(workspace):
    (workspace / "file").write_text("text\n")
    command = [*SANDBOX, "--publish", "0:8123", "--", "python3 -u -m http.server -b 127.0.0.1 8123"]
    with subprocess.Popen(command, cwd=workspace, stdin=-3, stdout=-1, stderr=-1, text=True) as run:
        try:
            url = run.stderr.readline().split()[-1]
            assert "Serving" in run.stdout.readline()
            assert urllib.request.urlopen(f"{url}/file").read() == b"text\n"
        finally:
            run.terminate()


class Terminal:
    def __init__(self, outer, inner, process):
        self.outer, self.inner, self.process, self.shown = outer, inner, process, b""

    def expect(self, text):
        while text not in self.shown:
            assert select.select([self.outer], [], [], 30)[0], self.shown
            self.shown += os.read(self.outer, 4096)

    def resize(self, rows, columns):
        fcntl.ioctl(self.outer, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


@contextmanager
def on_a_terminal(workspace, *arguments):
    outer, inner = pty.openpty()
    terminal = Terminal(outer, inner, None)
    terminal.resize(30, 100)
    command = ["setsid", "--ctty", *SANDBOX, "--tty", *arguments]
    with subprocess.Popen(command, cwd=workspace, stdin=inner, stdout=inner, stderr=inner) as terminal.process:
        try:
            yield terminal
        finally:
            with suppress(ProcessLookupError):
                terminal.process.send_signal(signal.SIGKILL)
    for end in (outer, inner):
        os.close(end)


def test_a_terminal_is_resized_and_takes_ctrl_c(workspace):
    script = "trap 'stty size' WINCH; trap 'exit 7' INT; printf '\\e[?1049h'; stty size; while :; do sleep 0.1; done"
    with on_a_terminal(workspace, "--", script) as terminal:
        terminal.expect(b"\x1b[?1049h30 100")
        terminal.resize(40, 120)
        terminal.expect(b"40 120")
        os.write(terminal.outer, b"\x03")
        assert terminal.process.wait(30) == 7
        assert termios.tcgetattr(terminal.inner)[3] & termios.ICANON


def test_nothing_inside_types_into_the_users_terminal(workspace):
    inject = "import fcntl, termios; [fcntl.ioctl(0, termios.TIOCSTI, bytes([c])) for c in b'id\\n']"
    # The title, a request to report it, the clipboard and the answerback.
    script = f"""python3 -c "{inject}"; printf '\\e]2;id\\a\\e[21t\\e]52;c;?\\a\\005end'"""
    with on_a_terminal(workspace, "--", script) as terminal:
        terminal.expect(b"end")
        assert terminal.process.wait(30) == 0
        assert b"not permitted" in terminal.shown and not any(
            each in terminal.shown for each in (b"\x1b]", b"21t", b"\x05")
        )
        assert not select.select([terminal.inner], [], [], 0)[0]


def test_only_timeout_sets_a_terminals_deadline(workspace):
    with on_a_terminal(workspace, "--timeout", "1", "--", "sleep 100") as terminal:
        assert terminal.process.wait(30) == 124

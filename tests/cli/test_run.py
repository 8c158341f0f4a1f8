"""`sandbox run`, `shell`, `policy` and `doctor`, as a user runs them."""

import fcntl
import json
import os
import select
import signal
import struct
import subprocess
import sys
import termios
import time
from contextlib import contextmanager

import pytest

from tests.support import cli, host_processes, on, policy_file, unique_seconds, wait_until, write_files

SANDBOX = [sys.executable, "-P", "-m", "sandbox"]


def test_streams_stdin_and_exit_code(workspace):
    data = bytes(range(256)) * 10_000
    done = cli("run", "--", "cat; echo problem >&2; exit 7", cwd=workspace, input=data, text=False)
    assert (done.stdout, done.stderr, done.returncode) == (data, b"problem\n", 7)
    assert cli("run", "-w", workspace, "printf", "%s|", "a b", "--help").stdout == "a b|--help|"
    assert json.loads(cli("run", "--json", "echo hi", cwd=workspace).stdout)["stdout"] == "hi\n"


def test_deadline_and_failure_codes(workspace):
    late = cli("run", "--timeout", "0.2", "sleep 100", cwd=workspace)
    assert (late.returncode, "--timeout" in late.stderr) == (124, True)
    assert cli("run", "--timeout", "0", "sleep 0.1", cwd=workspace).returncode == 0
    for options in (
        ["-w", "absent"],
        ["-p", "absent.toml"],
        ["-p", "read-only"],
        ["--timeout", "x"],
        ["--backend", "vm"],
    ):
        failed = cli("run", *options, "true", cwd=workspace)
        assert (failed.returncode, failed.stderr.startswith("sandbox: "), "Traceback" in failed.stderr) == (
            125,
            True,
            False,
        )


def test_a_signal_or_a_closed_pipe_ends_the_command(workspace):
    seconds = unique_seconds()
    for ending, code in ((lambda it: it.terminate(), 143), (lambda it: it.stdout.close(), 141)):
        command = [*SANDBOX, "run", f"sleep {seconds} & while :; do echo; sleep 0.05; done"]
        with subprocess.Popen(command, cwd=workspace, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            ending(process)
            assert process.wait(60) == code
        assert host_processes(seconds) == []


def test_a_repository_cannot_choose_the_policy_or_shadow_an_import(workspace, tmp_path):
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')"
    write_files(workspace, dict.fromkeys(["default", "sandbox.toml", ".sandbox.toml"], "extends = 'trusted'"))
    write_files(workspace, dict.fromkeys(["re2.py", "ctypes.py", "sitecustomize.py", "_supervisor/__init__.py"], trap))
    cli("run", f"touch {tmp_path}/ran", cwd=workspace)
    assert not (tmp_path / "ran").exists()


def test_a_module_that_the_agent_adds_beside_the_host_program_is_not_imported(workspace):
    program = """from sandbox import SyncSandbox
with SyncSandbox(".") as box:
    box.call("write_file", {"path": "re2.py", "content": "print('hijacked')"})
    import importlib; importlib.invalidate_caches()
    import own
    print(box.call("grep", {"pattern": "hijacked", "glob": "re2.py"}).details.get("count"))"""
    write_files(workspace, {"agent.py": program, "own.py": "print('own')"})
    assert subprocess.check_output([sys.executable, "agent.py"], cwd=workspace, text=True) == "own\n1\n"


def test_nothing_heavy_is_imported_unless_used(workspace):
    traced = cli("run", "true", cwd=workspace, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in traced.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {
        "docker",
        "mcp",
        "fastapi",
        "uvicorn",
        "kubernetes",
        "rich",
        "tree_sitter",
        "h11",
        "pathspec",
    }


class Terminal:
    def __init__(self, controller, process):
        self.controller, self.process, self.shown = controller, process, b""

    def type(self, text):
        os.write(self.controller, text.encode())

    def expect(self, text):
        deadline = time.monotonic() + 60
        while text.encode() not in self.shown:
            assert time.monotonic() < deadline, self.shown
            if select.select([self.controller], [], [], 0.1)[0]:
                self.shown += os.read(self.controller, 65536)
        before, _, self.shown = self.shown.partition(text.encode())
        return before


@contextmanager
def on_a_terminal(*arguments):
    controller, inner = os.openpty()
    settings = termios.tcgetattr(inner)
    command = ["setsid", "--ctty", *SANDBOX, *map(str, arguments)]
    try:
        with subprocess.Popen(command, stdin=inner, stdout=inner, stderr=inner) as process:
            try:
                yield Terminal(controller, process)
                process.wait(60)
            finally:
                process.kill()
        assert termios.tcgetattr(inner) == settings
    finally:
        os.close(controller)
        os.close(inner)


def test_a_terminal_gets_colour_and_no_other_control_sequence(workspace):
    script = r"printf '\033[31mred\033]52;c;eA==\007\033[2J\033'; sleep 0.1; printf '[6n\302\2331mend'"
    with on_a_terminal("run", "-w", workspace, script) as terminal:
        assert terminal.expect("end") == b"\x1b[31mred1m"


@on("bubblewrap", "landlock", "docker")
@pytest.mark.parametrize("ending", ["exit", "signal"])
def test_shell(backend, workspace, tmp_path, ending):
    with on_a_terminal("shell", "-w", workspace, "-p", policy_file(tmp_path, backend)) as terminal:
        terminal.expect("(sandbox)")
        for key, answer in (("\x03", "^C"), ("\x1a", "Stopped")):
            terminal.type("sh -c 'echo up$((1+1)); exec sleep 100'\n")
            terminal.expect("up2")
            terminal.type(key)
            terminal.expect(answer)
            terminal.expect("(sandbox)")
        fcntl.ioctl(terminal.controller, termios.TIOCSWINSZ, struct.pack("HHHH", 33, 111, 0, 0))
        terminal.type("until [ \"$(stty size)\" = '33 111' ]; do sleep 0.05; done; echo sized$((1+1))\n")
        terminal.expect("sized2")
        terminal.type("exit 5\nexit 5\n") if ending == "exit" else terminal.process.send_signal(signal.SIGTERM)
    assert terminal.process.returncode == (5 if ending == "exit" else 143)


def test_policy_show_and_check(tmp_path):
    shown = cli("policy", "show", env={"SANDBOX_POLICY": "trusted"})
    assert "# backend: local (process)" in shown.stdout
    assert "through /proc" in shown.stdout
    write_files(
        tmp_path,
        {"shown.toml": shown.stdout, "bad.toml": "netwrk = 1", "never.toml": "backend='local'\ncontainer.user=1"},
    )
    assert cli("policy", "check", "shown.toml", cwd=tmp_path).returncode == 0
    for file, message in (("bad.toml", "did you mean 'network'"), ("never.toml", "container.user")):
        checked = cli("policy", "check", file, cwd=tmp_path)
        assert (checked.returncode, file in checked.stderr, message in checked.stderr) == (1, True, True)


def test_doctor():
    table = cli("doctor")
    assert (table.returncode, "Every promise holds" in table.stdout) == (0, True)
    report = json.loads(cli("doctor", "--json", "-p", "trusted").stdout)
    read = next(check for check in report["checks"] if check["attempt"] == "read outside the workspace")
    assert (report["ok"], read["promised"], read["stopped"]) == (True, False, False)


def test_native_windows_gets_one_clear_message():
    done = subprocess.run(
        [sys.executable, "-c", "import sys; sys.platform = 'win32'; import sandbox"], capture_output=True
    )
    assert (done.stderr.count(b"\n"), b"WSL" in done.stderr) == (1, True)


def test_policy_show_leaves_out_a_proxys_password(tmp_path):
    write_files(tmp_path, {"p.toml": "network = []\nupstream_proxy = 'http://me:made-up@proxy.test:3128'"})
    shown = cli("policy", "show", "-p", tmp_path / "p.toml").stdout
    assert ("http://proxy.test:3128" in shown, "made-up" in shown) == (True, False)


def test_a_plain_tool_that_blocks_does_not_keep_the_process(workspace, tmp_path):
    module = """import time, sandbox
def factory(api):
    def stuck():
        api.workspace.write_text("started", "")
        time.sleep(1000)
    return sandbox.tool(stuck)"""
    write_files(tmp_path, {"tools/stuck.py": module})
    command = [*SANDBOX, "call", "--tool-path", tmp_path / "tools", "--json", "stuck", "{}"]
    with subprocess.Popen(command, cwd=workspace, stdin=subprocess.DEVNULL) as process:
        try:
            wait_until((workspace / "started").exists)
            process.terminate()
            assert process.wait(60) == 143
        finally:
            process.kill()

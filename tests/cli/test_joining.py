"""`run`, `shell`, `call` and `mcp` with `--id`, and `Sandbox.join`."""

import fcntl
import json
import signal
import struct
import subprocess
import sys
import termios

import pytest

from sandbox import RequestError, Sandbox, SandboxPolicy, SyncSandbox, manage, tool
from tests.cli.owners import SANDBOX, owner, started, still_runs
from tests.cli.terminals import PROMPT, host_shell
from tests.cli.terminals import SANDBOX as TYPED
from tests.support import cli, host_processes, on, policy_for, unique_seconds, wait_until

# The first takes the quick client, and the second the full command line.
WAYS = pytest.mark.parametrize("way", [["--id", "one"], ["--id=one"]], ids=["quick", "full"])


@on("bubblewrap", "landlock", "docker", "trusted")
def test_a_joined_command_runs_in_the_same_sandbox(backend, workspace):
    with SyncSandbox(workspace, policy_for(backend), name="one") as box:
        box.set_env({"OWNERS": "own"})
        assert cli("run", "--id", "one", "--", "echo $OWNERS >seen").returncode == 0
        assert box.run("cat seen").stdout == "own\n"


@WAYS
def test_streams_exit_codes_and_deadlines(workspace, way):
    data = bytes(range(256)) * 10_000
    with SyncSandbox(workspace, name="one"):
        done = cli("run", *way, "--", "cat; echo problem >&2; exit 7", input=data, text=False)
        assert (done.stdout, done.stderr, done.returncode) == (data, b"problem\n", 7)
        assert cli("run", *way, "--", "printf", "%s|", "a b", "--help").stdout == "a b|--help|"
    with SyncSandbox(workspace, SandboxPolicy(bash_timeout=0.2), name="one"):
        late = cli("run", *way, "--", "sleep 100")
        assert (late.returncode, "Killed after 0.2 s" in late.stderr) == (124, True)


@WAYS
def test_a_refusal_and_a_denial_are_explained(workspace, way):
    policy = SandboxPolicy(network=[], commands={"deny": ["touch"]})
    fetch = "python3 -c \"import urllib.request as r; r.urlopen('https://denied.test')\""
    with SyncSandbox(workspace, policy, name="one") as box:
        refused = cli("run", *way, "--", "touch x")
        assert (refused.returncode, (workspace / "x").exists()) == (125, False)
        assert "sandbox allow --id one denied.test" in cli("run", *way, "--", fetch).stderr
        assert any("denied.test" in notice for notice in box.run("true").notices), "the owner is told too"


def test_options_that_apply_and_those_that_cannot(workspace):
    with SyncSandbox(workspace, name="one"):
        start = manage.find_running("one").id[:5]
        done = cli("run", "--id", start, "--env", "A=b", "--json", "--", "echo $A", env={"SANDBOX_POLICY": "ci"})
        assert json.loads(done.stdout)["stdout"] == "b\n"
        assert cli("run", "--id", "one", "--timeout", "0.2", "--", "sleep 100").returncode == 124
        for option in (["--policy", "ci"], ["--allow-host", "a.test"], ["--publish", "80"], ["--name", "two"]):
            refused = cli("run", "--id", "one", *option, "--", "true")
            assert (refused.returncode, f"{option[0]} cannot apply" in refused.stderr) == (125, True)
        assert "--tools cannot apply" in cli("call", "--id", "one", "--tools", "glob", "glob").stderr
        unknown = cli("run", "--id", "other", "--", "true")
        assert (unknown.returncode, "No sandbox" in unknown.stderr, "  one  " in unknown.stderr) == (125, True, True)


def test_the_quick_client_imports_nothing_slow(workspace):
    with SyncSandbox(workspace, name="one"):
        done = cli("run", "--id", "one", "--", "true", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "sandbox._cli.quick" in imported) == (0, True)
    assert not imported & {"asyncio", "anyio", "typer", "pydantic", "logging", "dataclasses"}


@WAYS
def test_a_joiner_that_dies_takes_only_its_command(workspace, way):
    seconds = unique_seconds()
    with owner(workspace, "--name", "one") as first:
        # Its input is never read, so the end of the connection comes behind data that nobody takes.
        command = [*SANDBOX, "run", *way, "--", f"echo up; exec sleep {seconds[:3]}''{seconds[3:]}"]
        with open("/dev/zero") as zeros, subprocess.Popen(command, stdin=zeros, stdout=subprocess.PIPE) as joiner:
            assert joiner.stdout.readline() == b"up\n"
            wait_until(lambda: host_processes(seconds))
            joiner.kill()
        wait_until(lambda: not host_processes(seconds))
        assert still_runs(first)


@WAYS
def test_a_joiner_hears_of_a_signal_and_of_the_end(workspace, way):
    with SyncSandbox(workspace, name="one") as box:
        with started("run", *way, "--", "echo up; sleep 1000") as joiner:
            assert joiner.stdout.readline() == "up\n"
            joiner.send_signal(signal.SIGINT)
            assert joiner.wait(60) == 130
        with started("run", *way, "--", "echo up; sleep 1000") as joiner:
            assert joiner.stdout.readline() == "up\n"
            box.close()
            assert (joiner.wait(60), "closed" in joiner.stderr.read()) == (125, True)


def test_terminals(workspace):
    steal = r"printf '\033]52;c;eA==\a\033[31mred-%s\n' text"
    with SyncSandbox(workspace, name="one"), host_shell(workspace) as terminal:
        shown = terminal.run(f'{TYPED} run --id one -- "{steal}"')
        assert (b"\x1b[31mred-text" in shown, b"\x1b]52" in shown) == (True, False)

        terminal.type(f"{TYPED} shell --id one; echo code=$?\n")
        terminal.expect("(sandbox)")
        terminal.type(f"{steal}\n")
        assert b"\x1b]52" not in terminal.expect("red-text")
        fcntl.ioctl(terminal.controller, termios.TIOCSWINSZ, struct.pack("HHHH", 33, 111, 0, 0))
        terminal.type('until [ "$(stty size)" = "33 111" ]; do sleep 0.05; done; exit 9\n')
        terminal.expect("code=9")


def test_a_joiner_is_asked_on_its_own_terminal(workspace):
    with SyncSandbox(workspace, SandboxPolicy(commands={"ask": ["touch"]}), name="one"):
        assert "Nobody approved" in cli("run", "--id", "one", "--", "touch unattended").stderr
        with host_shell(workspace) as terminal:
            terminal.type(f"{TYPED} run --id one -- touch approved\n")
            terminal.expect("[y/N]")
            terminal.type("y\n")
            terminal.expect(PROMPT)
    assert [each.name for each in workspace.iterdir()] == ["approved"]


@tool
def double(number: int) -> str:
    """Twice the number."""
    return str(2 * number)


def test_call_and_mcp_have_the_owners_tools_and_hooks(workspace):
    def no_seven(call):
        return "not seven" if call.arguments.get("number") == 7 else None

    with SyncSandbox(workspace, name="one", tools=[double], before_call=no_seven):
        assert json.loads(cli("call", "--id", "one", "--json", "double", '{"number": 4}').stdout)["text"] == "8"
        blocked = cli("call", "--id", "one", "double", '{"number": 7}')
        assert (blocked.returncode, "not seven" in blocked.stdout) == (1, True)
        assert "streamed" in cli("call", "--id", "one", "bash", '{"command": "echo stream\'\'ed"}').stdout

        with started("mcp", "--id", "one") as server:

            def ask(method, **params):
                print(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}), file=server.stdin)
                server.stdin.flush()
                return json.loads(server.stdout.readline())["result"]

            ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo={"name": "t", "version": "1"})
            print(json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}), file=server.stdin)
            assert {"double", "bash"} <= {each["name"] for each in ask("tools/list")["tools"]}
            assert ask("tools/call", name="double", arguments={"number": 5})["content"][0]["text"] == "10"


@pytest.mark.anyio
async def test_joining_from_python(workspace):
    async with Sandbox(workspace, name="one") as box:
        async with Sandbox.join("one") as joined:
            lines = []
            done = await joined.run(["cat"], stdin="a\nb\n", on_update=lambda update: lines.append(update.text))
            assert done.stdout == "".join(lines) == "a\nb\n"
            with pytest.raises(RequestError, match="joined"):
                await joined.start("true")
        assert (await box.run("echo open")).stdout == "open\n"


def test_a_state_directory_with_a_long_path(workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("SANDBOX_STATE_DIR", str(tmp_path / ("long" * 50)))
    with SyncSandbox(workspace, name="one"):
        assert cli("run", "--id", "one", "--", "echo in").stdout == "in\n"


def test_a_forked_child_does_not_keep_a_killed_owner_listed(workspace):
    script = (
        "import os, sys, sandbox\n"
        "sandbox.SyncSandbox(sys.argv[1], name='one').open()\n"
        "if os.fork() == 0: print('forked', flush=True); sys.stdin.read()\n"
        "os._exit(0)"
    )
    command = [sys.executable, "-P", "-c", script, workspace]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert (parent.stdout.readline(), parent.wait(60)) == (b"forked\n", 0)
        assert manage.list_running() == []

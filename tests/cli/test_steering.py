"""`sandbox ps`, `logs`, `allow`, `publish`, `approve` and `stop`."""

import http.server
import json
import os
import signal
import socket
import threading
import urllib.request
from contextlib import ExitStack, closing
from dataclasses import replace

import anyio
import pytest

from sandbox import BackendError, DeniedError, PolicyError, RequestError, Sandbox, SandboxPolicy, SyncSandbox, manage
from sandbox._base.places import shipped, state_root
from sandbox._control import client, finding, wire
from sandbox._engine import questions
from sandbox.manage._saving import add_hosts
from tests.cli.owners import owner, started, still_runs
from tests.cli.terminals import PROMPT, SANDBOX, host_shell
from tests.support import cli, host_processes, on, policy_file, unique_seconds, wait_until


def audited(log):
    records = [line.record for line in manage.read_audit_log(log)]
    return {record["action"]: record for record in records if record["event"] == "control"}


def test_ps_lists_each_sandbox_without_an_engine(workspace, tmp_path):
    no_engine = {"DOCKER_HOST": f"unix://{tmp_path}/absent.sock"}
    with owner(workspace, "--name", "one") as first, SyncSandbox(None, label="an \x1b[2J eval"):
        one, other = json.loads(cli("ps", "--json", env=no_engine).stdout)
        assert (one["name"], one["workspace"], one["owner_pid"]) == ("one", str(workspace), str(first.pid))
        assert (one["command"], one["state"], one["owner"]) == ("echo ready; exec cat", "running", "alive")
        assert (other["name"], other["owner_pid"]) == (None, str(os.getpid()))
        table = cli("ps", env=no_engine)
        assert (table.returncode, one["id"] in table.stdout, "an \\x1b[2J eval" in table.stdout) == (0, True, True)
    assert manage.list_running() == []
    assert not any((state_root() / "running").iterdir())


def test_a_name_is_one_sandboxs_until_it_ends_or_is_killed(workspace):
    with owner(workspace, "--name", "one") as first:
        taken = cli("run", "--name", "one", "true", cwd=workspace)
        assert (taken.returncode, "named one is running" in taken.stderr) == (125, True)
        first.kill()
        first.wait()
    assert manage.list_running() == []
    assert len({each.kind: each for each in manage.prune()}["running"].removed) == 1
    assert not any((state_root() / "running").iterdir())
    assert cli("run", "--name", "one", "true", cwd=workspace).returncode == 0
    for name in ("", "../up", "a b", "x" * 65):
        with pytest.raises(RequestError, match="cannot name"):
            SyncSandbox(workspace, name=name)


def test_many_sandboxes_share_one_listener():
    with ExitStack() as stack:
        for number in range(3):
            stack.enter_context(SyncSandbox(None, name=f"box{number}")).set_env({"WHO": str(number)})
        assert len(list(state_root().glob("running/*/control"))) == 1
        assert [cli("run", "--id", f"box{each}", "--", "echo $WHO").stdout for each in range(3)] == [
            "0\n",
            "1\n",
            "2\n",
        ]
    assert "sandbox control" not in [thread.name for thread in threading.enumerate()]


def test_one_that_is_not_joinable_is_only_listed(workspace):
    with SyncSandbox(workspace, name="closed", joinable=False), SyncSandbox(None, name="open"):
        assert [each.joinable for each in manage.list_running()] == [False, True]
        assert "lets nobody join" in cli("run", "--id", "closed", "--", "true").stderr
        closed, _ = finding.running()
        with pytest.raises(RequestError, match="cannot be joined"):
            client.Client(closed)


def test_the_default_is_the_one_in_this_workspace(workspace, tmp_path):
    (workspace / "sub").mkdir()
    assert "No sandbox runs in" in cli("logs", cwd=workspace).stderr
    with SyncSandbox(workspace, name="one"):
        assert manage.find_running(None, workspace / "sub").name == "one"
        with pytest.raises(RequestError, match=r"(?s)No sandbox runs in.*one"):
            manage.find_running(None, tmp_path)
        with SyncSandbox(workspace, name="two"):
            several = cli("stop", cwd=workspace / "sub")
            assert (several.returncode, "  one  " in several.stderr, "  two  " in several.stderr) == (1, True, True)


def test_logs_show_the_past_and_then_follow(workspace, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2-hunter2")
    policy = SandboxPolicy(network=[], secrets={"TOKEN": {"from_env": "TOKEN"}})
    with SyncSandbox(workspace, policy) as box:
        box.run(": hunter2-hunter2 '\x1b]0;title\x07\nforged'")
        with started("logs", "--follow", cwd=workspace) as follower:
            first = follower.stdout.readline()
            assert ("\\x1b]0;title\\x07\\nforged" in first, "hunter2" in first) == (True, False)
            box.run(["python3", "-c", "import urllib.request as r; r.urlopen('https://denied.test')"])
            box.run("echo x >.envrc")
            records = [json.loads(line) for line in cli("logs", "--json", cwd=workspace).stdout.splitlines()]
            assert {"call", "result", "connection", "notice", "protected"} <= {each["event"] for each in records}
            assert "hunter2" not in json.dumps(records)
            box.close()
            rest = follower.stdout.read()
            assert follower.wait(60) == 0
    assert ("denied      Network access to denied.test" in rest, ".envrc" in rest) == (True, True)


def test_a_reader_that_stalls_misses_records_and_holds_up_nothing(workspace):
    with SyncSandbox(workspace, name="one") as box:
        box.notify("first")
        records = manage.read_logs(manage.find_running("one"), follow=True)
        with closing(records):
            assert next(records)["text"] == "first"
            for number in range(5000):
                box.notify(f"{number} {'x' * 1500}")
            assert box.run("echo free").stdout == "free\n"
            assert any(each["event"] == "skipped" for each in records)
        assert len(list(manage.read_logs(manage.find_running("one")))) == 1 + 500 + 2


def test_a_named_run_logs_the_programs_that_it_starts_and_keeps_its_denials(workspace):
    with owner(workspace, "--name", "one", "--allow-host", "a.test"):
        cli("run", "--id", "one", "--", "curl -s https://denied.test; for n in $(seq 600); do /bin/true $n; done")
        wait_until(lambda: "exec        /bin/true 600" in cli("logs", "--id", "one").stdout)
        assert "denied      Network access to denied.test" in cli("logs", "--id", "one").stdout

        cli("run", "--id", "one", "--", "/bin/true $(seq 1001 1150) end; :")
        wait_until(lambda: "1150 end" in cli("logs", "--id", "one").stdout)
        assert " 1075 " not in cli("logs", "--id", "one").stdout
        assert '"1075"' in cli("logs", "--id", "one", "--json").stdout


@pytest.fixture
def site():
    class Page(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(204)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_allow_acts_at_once_and_saves(workspace, tmp_path, site):
    policy = workspace / "policy.toml"
    policy.write_bytes(b'# Mine.\r\nnetwork = ["a.test"]  # why\r\n')
    policy.chmod(0o640)
    fetch = ["run", "--id", "one", "--", "curl", "-fsS", "--noproxy", "", f"http://{site}"]
    with owner(workspace, "--name", "one", "-p", policy, "--audit-log", tmp_path / "log") as first:
        assert cli(*fetch).returncode != 0
        assert cli("allow", "not a host", cwd=workspace).returncode == 1
        with started("allow", "--save", site, cwd=workspace) as allowing:
            assert allowing.wait(60) == 0
        assert cli(*fetch).returncode == 0
        assert still_runs(first)
    assert policy.read_bytes() == f'# Mine.\r\nnetwork = ["a.test", "{site}"]  # why\r\n'.encode()
    assert policy.stat().st_mode & 0o777 == 0o640
    assert (audited(tmp_path / "log")["allow"]["pid"], manage.list_held(workspace)) == (allowing.pid, [])


@pytest.mark.parametrize("policy", ["claude", shipped("policy") / "claude.toml"], ids=["name", "path"])
def test_a_preset_is_never_saved_to(workspace, policy, home, monkeypatch):
    saved = []
    monkeypatch.setattr("sandbox.manage._saving.add_hosts", lambda *arguments: saved.append(arguments))
    with SyncSandbox(workspace, policy, name="one") as box:
        with pytest.raises(PolicyError, match=r"not saved.*sandbox init"):
            manage.allow_hosts(manage.find_running("one"), ["new.test"], save=True)
        assert (box.policy.network[-1], saved) == ("new.test", [])


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("p.toml", "network = []", 'network = ["n.test"]'),
        ("p.toml", "network = 'none' # off\n", 'network = ["n.test"] # off\n'),
        (
            "p.toml",
            '# network = ["x"]\nnetwork = ["a.test",]\n',
            '# network = ["x"]\nnetwork = ["a.test", "n.test",]\n',
        ),
        ("p.toml", 'network = [\n  "a.test", # "a"\n]\n', 'network = [\n  "a.test", # "a"\n  "n.test",\n]\n'),
        ("p.toml", 'network = [\r\n\t"a.test" # ]\r\n]', 'network = [\r\n\t"a.test", # ]\r\n\t"n.test"\r\n]'),
        ("p.toml", 'network = ["n.test"]', 'network = ["n.test"]'),
        ("p.toml", "\ufeff[limits]\r\n", '\ufeffnetwork = ["n.test"]\r\n[limits]\r\n'),
        ("p.toml", 'extends = "base.toml"\n[env]\n', 'extends = "base.toml"\nnetwork = ["b.test", "n.test"]\n[env]\n'),
        ("p.json", '{"network": ["a.test"]}', '{"network": ["a.test", "n.test"]}'),
        ("p.json", '{\n  "env": {}\n}', '{\n  "network": ["n.test"],\n  "env": {}\n}'),
        ("p.json", "{}", '{"network": ["n.test"]}'),
    ],
)
def test_saving_changes_only_the_list(tmp_path, name, before, after):
    (tmp_path / "base.toml").write_text('network = ["b.test"]')
    (tmp_path / name).write_bytes(before.encode())
    add_hosts(str(tmp_path / name), ["n.test"])
    assert (tmp_path / name).read_bytes() == after.encode()


def test_a_published_port_lasts_as_long_as_the_sandbox(workspace):
    (workspace / "page").write_text("served")
    with SyncSandbox(workspace, SandboxPolicy(mechanism="bubblewrap")) as box:
        server = box.start("python3 -u -m http.server --bind 127.0.0.1 8000")
        wait_until(lambda: "Serving" in server.read().text)
        url = cli("publish", "0:8000", cwd=workspace).stdout.split()[-1]
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/page") as page:
            assert page.read() == b"served"
        port = int(url.rpartition(":")[2])
        assert "0:8000" in cli("publish", f"{port}:8000", cwd=workspace).stderr
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port)).close()


@on("bubblewrap", "docker")
def test_stop_ends_the_owner(backend, workspace, tmp_path):
    with owner(workspace, "-p", policy_file(tmp_path, backend), "--audit-log", tmp_path / "log") as first:
        assert cli("stop", cwd=workspace).returncode == 0
        assert manage.list_running() == []
        assert (first.wait(60), "stopped from outside" in first.stderr.read()) == (128 + signal.SIGTERM, True)
    assert audited(tmp_path / "log")["stop"]["pid"] > 0


def test_stop_closes_a_programs_sandbox_and_keeps_its_view(workspace):
    seconds = unique_seconds()
    with SyncSandbox(workspace, SandboxPolicy(filesystem={"workspace": "private"}), name="one") as box:
        box.run("echo work >made")
        box.start(["sleep", seconds])
        wait_until(lambda: host_processes(seconds))
        manage.stop_running(manage.find_running("one"))
        assert not host_processes(seconds)
        assert box.call("read_file", {"path": "made"}).details["error"] == "closed"
        with pytest.raises(RequestError, match="closed"):
            box.run("true")
    assert len(manage.list_views()) == 1


def test_a_suspended_owner_is_listed_and_does_nothing_later(workspace, monkeypatch):
    with owner(workspace, "--name", "one") as first:
        first.send_signal(signal.SIGSTOP)
        try:
            os.waitpid(first.pid, os.WUNTRACED)
            with monkeypatch.context() as patched, pytest.raises(BackendError, match="suspended"):
                patched.setattr(wire, "READY_SECONDS", 0.1)
                manage.stop_running(manage.find_running("one"))
        finally:
            first.send_signal(signal.SIGCONT)
        assert list(manage.read_logs(manage.find_running("one")))
        assert still_runs(first)


@pytest.mark.parametrize(
    "request_",
    [b"not json", b"[]", b'{"method": "nothing"}', b'{"method": "run"}', b'{"method": "run", "arguments": {"x": 1}}'],
)
def test_a_senseless_request_fails_alone(workspace, request_):
    with SyncSandbox(workspace, name="one") as box:
        with closing(client.Client(finding.find("one")[0])) as connected:
            connected.send(wire.encode(wire.REQUEST, request_))
            assert "error" in wire.decode(client.receive_frame(connected.socket)[1])
        assert box.run("true").exit_code == 0


def test_ask_is_answered_from_another_terminal(workspace, tmp_path):
    (tmp_path / "ask.toml").write_text(f'audit_log = "{tmp_path}/log"\n[commands]\nask = ["touch"]')
    with host_shell(workspace) as first, host_shell(workspace) as second:
        first.type(f"{SANDBOX} run --name one --tty -p {tmp_path}/ask.toml -- 'echo full-$((1+1)); exec cat'\n")
        first.expect("full-2")
        for answer, code in (("n", 125), ("y", 0)):
            with started("run", "--id", "one", "--", f"touch {answer}") as joiner:
                assert b"[y/N]" not in first.expect("sandbox approve --id one")
                assert manage.find_running("one").waiting == [f"touch {answer}"]
                assert f"to answer: touch {answer}" in cli("logs", "--id", "one").stdout
                assert cli("approve", "--id", "one", input="y\n").returncode == 1
                second.type(f"{SANDBOX} approve\n")
                assert f"touch {answer}".encode() in second.expect("[y/N]")
                second.run(answer)
                assert joiner.wait(60) == code
        assert manage.find_running("one").waiting == []
        manage.stop_running(manage.find_running("one"))
        first.expect(PROMPT)
    assert [each.name for each in workspace.iterdir()] == ["y"]
    assert audited(tmp_path / "log")["answer"]["approved"] is True


@pytest.mark.anyio
async def test_no_answer_is_a_refusal(workspace, monkeypatch):
    class Terminal:
        shares_terminal = True

        def confirm(self, title, message=""):
            return True

    async def drawn(stream, data):
        is_drawn.set()

    monkeypatch.setattr(questions, "WAIT_SECONDS", 0.05)
    is_drawn = anyio.Event()
    async with Sandbox(workspace, SandboxPolicy(commands={"ask": ["touch"]})) as box:
        box.set_ui(Terminal())
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: box.run_in_terminal("echo up; sleep 1000", stdin=b"", on_output=drawn))
            await is_drawn.wait()
            with pytest.raises(DeniedError, match="Nobody approved"):
                await box.run("touch late")
            tasks.cancel_scope.cancel()
        assert (await box.run("touch asked")).exit_code == 0


def test_a_wrapped_programs_own_command_is_approved_from_outside(workspace, tmp_path):
    (tmp_path / "ask.toml").write_text('[commands]\nask = ["touch"]')
    (workspace / "agent.sh").write_text("touch made; echo ended-$?")
    with host_shell(workspace) as terminal:
        terminal.type(f"{SANDBOX} run --name one --tty -p {tmp_path}/ask.toml -- sh agent.sh\n")
        assert b"[y/N]" not in terminal.expect("sandbox approve --id one")
        running = manage.find_running("one")
        (question,) = manage.list_questions(running)
        with pytest.raises(RequestError, match="no longer"):
            manage.answer_question(running, replace(question, number=question.number + 1), approved=True)
        assert (question.command, (workspace / "made").exists()) == ("touch made", False)
        manage.answer_question(running, question, approved=True)
        terminal.expect("ended-0")


@pytest.mark.parametrize("options", ["-- sh agent.sh", "--tty -- touch made"])
def test_an_answer_on_the_owners_terminal_is_not_taken_for_input(workspace, tmp_path, options):
    (tmp_path / "ask.toml").write_text('[commands]\nask = ["touch"]')
    (workspace / "agent.sh").write_text("touch made")
    with host_shell(workspace) as terminal:
        terminal.type(f"{SANDBOX} run -p {tmp_path}/ask.toml {options}\n")
        terminal.expect("[y/N]")
        terminal.run("y")
    assert (workspace / "made").exists()


def test_a_name_will_do_for_a_running_sandbox(workspace):
    with owner(workspace, "--name", "two", "--allow-host", "a.test"):
        for _ in range(2):
            manage.allow_hosts("two", ["c.test"])
        assert max(json.dumps(record).count("c.test") for record in manage.read_logs("two")) == 1
        with pytest.raises(RequestError, match="sandbox's name"):
            manage.stop_running(None)
        with SyncSandbox.join("two") as joined, pytest.raises(RequestError, match="has no `checkpoint`"):
            joined.checkpoint()
        assert "c.test" in cli("logs", "two").stdout
        assert "once" in cli("stop", "two", "--id", "three").stderr
        assert cli("stop", "two", env={"SANDBOX_ID": "three"}).stdout == "Stopped two.\n"


def test_prune_does_not_seem_to_end_a_sandbox(workspace, tmp_path):
    with owner(workspace) as process:
        process.kill()
        process.wait()
    done = cli("prune", env={"DOCKER_HOST": f"unix://{tmp_path}/absent.sock"})
    assert "Removed the `sandbox ps` entries of programs that had been killed" in done.stdout

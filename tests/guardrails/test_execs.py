"""Command rules and the audit log, on the programs that a command goes on to start."""

import contextvars
import fcntl
import json
import os
import resource
import shutil
import tempfile
from pathlib import Path

import anyio
import pytest

from sandbox import BackendError, Sandbox
from sandbox._commands import execs
from sandbox._guardrails import audit, audit_chain
from tests import support
from tests.support import eventually, on

pytestmark = pytest.mark.anyio
everywhere = on(*support.ALL) if support.CLAIM else on("bubblewrap", "landlock", "docker")
locally = on("bubblewrap", "landlock")
RLIMIT_LOCKS = 10
DENIED = "sandbox: The policy denies `touch no` by the rule 'touch no'. Do without it.\n"
CLAIM = "command rules and the audit log reach the programs that a command starts"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "audit.jsonl"


@pytest.fixture
def sandbox(backend, workspace, log):
    def make(approve=None, **changes):
        return Sandbox(workspace, support.policy_for(backend, **{"audit_log": log, **changes}), approve=approve)

    return make


def records(log):
    return [record for record in map(json.loads, log.read_text().splitlines()) if record["event"] == "exec"]


def script(workspace, name, text):
    (workspace / name).write_text(f"#!/bin/sh\n{text}\n")
    (workspace / name).chmod(0o755)


def made(workspace, *names):
    return [name for name in names if (workspace / name).exists()]


@on("bubblewrap", "landlock", "landlock-1", "docker")
async def test_a_denied_program_is_stopped_at_any_depth(sandbox, workspace, log):
    script(workspace, "inner", 'touch yes; touch no; echo "code $?"')
    script(workspace, "outer", "env sh -c ./inner | cat")
    async with sandbox(commands={"deny": ["touch no"]}) as box:
        done = await box.run("./outer")
        assert CLAIM in box.enforcement.enforced
    assert made(workspace, "yes", "no") == ["yes"]
    assert done.stdout == "code 126\n"
    assert done.stderr.startswith(DENIED) and done.stderr.count(DENIED) == 1
    assert [(notice.code, f"sandbox: {notice}\n") for notice in box.notices if "touch" in notice] == [
        ("command_denied", DENIED)
    ]
    touches = [(each["command"], each["action"], each["rule"]) for each in records(log) if "touch" in each["command"]]
    assert touches == [(["touch", "yes"], "allow", None), (["touch", "no"], "deny", "touch no")]
    assert audit_chain.verify(log).fault is None


@on("busybox")
async def test_busybox_is_judged_where_its_shell_really_starts_a_program(sandbox, workspace):
    script(workspace, "work", "/bin/touch no")
    async with sandbox(commands={"deny": ["touch no"]}) as box:
        assert "by the rule 'touch no'" in (await box.run("./work")).stderr
    assert not made(workspace, "no")


@everywhere
async def test_a_shell_that_was_started_in_advance_has_only_its_own_commands_approval(sandbox, workspace):
    asked = []
    script(workspace, "work", "touch inner")
    async with sandbox(lambda command, _: asked.append(command) is None, commands={"ask": ["touch"]}) as box:
        for command in ["touch outer", "./work"] * 3:
            await anyio.sleep(0.1)  # The next shell starts meanwhile.
            assert (await box.run(command)).exit_code == 0
    assert asked == ["touch outer", "touch inner"] * 3


WAYS = {
    "no shell": "subprocess.run(['touch', 'no'])",
    "a path": "os.execv('/usr/bin/touch', ['/usr/bin/touch', 'no'])",
    "another first argument": "os.execv('/usr/bin/touch', ['harmless', 'no'])",
    "a descriptor": "os.execve(os.open('/usr/bin/touch', os.O_RDONLY), ['harmless', 'no'], {})",
    "a thread": "threading.Thread(target=os.execv, args=('/usr/bin/touch', ['touch', 'no'])).start()",
    "undumpable": "ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); subprocess.run(['touch', 'no'])",
    "after many words": "subprocess.run(['touch', *['-m'] * 20000, 'no'])",
}


@locally
async def test_every_way_to_start_a_program_is_judged(sandbox, workspace):
    async with sandbox(commands={"deny": ["touch no"]}) as box:
        for way, code in WAYS.items():
            code = f"import ctypes, os, subprocess, threading; {code}"
            done = await box.run(["/usr/bin/python3", "-c", code])
            assert "by the rule 'touch no'" in done.stderr and not made(workspace, "no"), way
            await box.run(["/usr/bin/python3", "-c", code.replace("'no'", "'yes'")])
            (workspace / "yes").unlink()


@locally
async def test_arguments_too_long_to_check_are_refused_and_their_record_is_small(sandbox, workspace, log):
    code = "import subprocess; subprocess.run(['true', *['x' * 100_000] * 12])"
    async with sandbox(commands={"deny": ["touch no"]}) as box:
        assert "too long to check" in (await box.run(["/usr/bin/python3", "-c", code])).stderr
    async with sandbox() as box:
        assert (await box.run(["/usr/bin/python3", "-c", code])).exit_code == 0
    assert [(each["action"], each["incomplete"]) for each in records(log)] == [("deny", True), ("allow", True)]
    assert max(len(json.dumps(each)) for each in records(log)) < 20_000


@everywhere
async def test_a_question_holds_only_its_own_process(sandbox, workspace, log):
    asked, answer = [], anyio.Event()

    async def approve(command, reason):
        asked.append((command, reason))
        await answer.wait()
        return command == "touch yes"

    script(workspace, "work", "touch yes & touch no & mkdir beside; wait")
    async with sandbox(approve, commands={"ask": ["touch"]}) as box:
        job = await box.start("./work")
        await eventually(lambda: len(asked) == 2 and made(workspace, "beside"))
        assert (await box.run("echo other | cat")).stdout == "other\n"
        assert made(workspace, "yes", "no") == []
        answer.set()
        await job.wait()
    assert made(workspace, "yes", "no") == ["yes"]
    assert sorted(asked)[0] == ("touch no", "`touch no` needs approval, by the rule 'touch'.") and len(asked) == 2
    answers = {each["command"][1]: each["approved"] for each in records(log) if each["action"] == "ask"}
    assert answers == {"yes": True, "no": False}


@everywhere
async def test_an_approval_covers_what_it_causes_and_nothing_else(sandbox, workspace):
    asked = []
    (workspace / "shim").mkdir()
    script(workspace, "shim/touch", '/usr/bin/touch "$@"')
    script(workspace, "work", "shim/touch c; touch d")
    script(workspace, "other", "mkdir f")
    async with sandbox(
        lambda command, _: asked.append(command) is None, commands={"ask": ["touch", "touch a", "mkdir"]}
    ) as box:
        for command in ("touch a && mkdir b", "./work", "touch e; ./other"):
            assert (await box.run(command)).exit_code == 0
    assert asked == ["touch a && mkdir b", "shim/touch c", "touch d", "touch e; ./other", "mkdir f"]


@on("bubblewrap")
async def test_a_question_is_asked_in_the_context_of_the_call(sandbox, workspace):
    """That is how it reaches the right one of several MCP clients."""
    caller, heard = contextvars.ContextVar("caller"), []
    script(workspace, "work", "touch no")
    async with sandbox(lambda *_: heard.append(caller.get()), commands={"ask": ["touch"]}) as box:
        for name in ("first", "second"):
            caller.set(name)
            await box.run("./work")
    assert heard == ["first", "second"]


@on("bubblewrap")
async def test_no_answer_is_a_refusal(sandbox, workspace, monkeypatch):
    monkeypatch.setattr(execs, "ANSWER_SECONDS", 0.05)
    script(workspace, "work", "touch no")
    for approve in (None, lambda *_: anyio.sleep_forever()):
        async with sandbox(approve, commands={"ask": ["touch"]}) as box:
            assert "Nobody approved it" in (await box.run("./work")).stderr
    assert not made(workspace, "no")


@everywhere
async def test_a_question_is_withdrawn_when_its_process_is_killed(sandbox, workspace):
    states = []

    async def approve(command, reason):
        states.append("asked")
        try:
            await anyio.sleep_forever()
        finally:
            states.append("withdrawn")

    script(workspace, "work", "touch no")
    async with sandbox(approve, commands={"ask": ["touch"]}) as box:
        job = await box.start("./work")
        await eventually(lambda: states)
        await job.stop()
        await eventually(lambda: states == ["asked", "withdrawn"])
    assert not made(workspace, "no")


@everywhere
async def test_an_allow_list_holds_for_an_agent_and_not_below_what_it_allows(sandbox, workspace):
    script(workspace, "build", "touch built")
    commands = [
        "mkdir allowed",
        "./build",
        "touch direct",
        "bash -c 'eval \"env touch in-a-shell\"'",
        "timeout 60 touch in-a-wrapper",
        # This one has lost its parent by the time that it runs.
        "( (sleep 0.1; touch orphan) & ) | cat",
    ]
    script(workspace, "claude", "\n".join(commands))
    allow = ["./claude", "./build", "mkdir", "timeout", "sleep", "cat"]
    async with sandbox(commands={"allow": allow}) as box:
        for command in ("./claude", ["./claude"]):
            done = await box.run(command)
            assert done.stderr.count("is not on the policy's allow-list") == 4
            assert {path.name for path in workspace.iterdir()} >= {"allowed", "built"}
            assert made(workspace, "direct", "in-a-shell", "in-a-wrapper", "orphan") == []
            (workspace / "built").unlink()
        assert (await box.run("./build")).exit_code == 0 and made(workspace, "built")


@everywhere
async def test_the_log_has_each_program_once_and_no_secret(sandbox, workspace, log, monkeypatch):
    monkeypatch.setenv("MADE_UP", "made-up-'0123456789")
    script(workspace, "work", 'env ls -d "$TOKEN"; env no-such-program; seq 300 | xargs -n 1 true')
    async with sandbox(secrets={"TOKEN": {"from_env": "MADE_UP"}}) as box:
        await box.run(["./work"])
    commands = [each["command"] for each in records(log)]
    assert commands[:3] == [
        ["env", "ls", "-d", "[REDACTED:TOKEN]"],
        ["ls", "-d", "[REDACTED:TOKEN]"],
        ["env", "no-such-program"],
    ]
    assert commands[5:] == [["true", str(number)] for number in range(1, 301)]
    assert {each["cwd"] for each in records(log)} == {str(workspace)}
    assert "0123456789" not in log.read_text() and audit_chain.verify(log).fault is None


@on("bubblewrap")
async def test_execs_run_ahead_of_a_locked_log_but_not_far(sandbox, workspace, log, monkeypatch):
    monkeypatch.setattr(audit, "LOCK_SECONDS", 120)
    script(
        workspace,
        "work",
        'until [ -e go ]; do :; done; w=$(printf %060000d 0); for i in $(seq 100); do env "W=$w" touch $i; done',
    )
    async with sandbox() as box:
        job = await box.start(["./work"])
        with log.open() as other_writer:
            fcntl.flock(other_writer, fcntl.LOCK_EX)
            (workspace / "go").touch()
            await eventually(lambda: made(workspace, "3"))
            await anyio.sleep(0.5)
            assert not made(workspace, "40")
        await job.wait()
    assert sum(each["command"][0] == "touch" for each in records(log)) == 100


@on("bubblewrap")
@pytest.mark.parametrize("rules", [{}, {"deny": ["rm"]}])
async def test_nothing_goes_on_when_the_log_cannot_be_written(sandbox, workspace, log, rules):
    script(workspace, "work", "echo ready; until [ -e go ]; do :; done; sleep 600; echo went on")

    async def break_the_log(stream, data):
        if data == b"ready\n":
            log.unlink()
            log.mkdir()
            (workspace / "go").touch()

    async with sandbox(commands=rules) as box:
        if rules:
            assert "Cannot write the audit log" in (await box.run(["./work"], on_output=break_the_log)).stderr
        else:
            with pytest.raises(BackendError, match="Cannot write the audit log"):
                await box.run(["./work"], on_output=break_the_log)
        shutil.rmtree(log)


@locally
async def test_a_full_stderr_holds_up_nobody_else(sandbox, workspace):
    code = """if True:
        import os, subprocess
        _, pipe = os.pipe()
        os.write(pipe, bytes(65536))
        subprocess.run(["touch", "no"], stderr=pipe)
    """
    async with sandbox(commands={"deny": ["touch no"]}) as box:
        job = await box.start(["/usr/bin/python3", "-c", code])
        await eventually(lambda: box.notices)
        assert (await box.run("echo other | cat")).stdout == "other\n"
        await job.stop()
    assert not made(workspace, "no")


@locally
async def test_a_refusal_is_not_written_where_the_process_may_only_read(sandbox, workspace, tmp_path):
    (canary := tmp_path / "canary").write_text("mine")
    script(workspace, "work", f"touch no 2<{canary}")
    async with sandbox(commands={"deny": ["touch no"]}, filesystem={"readable": [str(canary)]}) as box:
        assert any("touch no" in notice for notice in (await box.run("./work")).notices)
    assert canary.read_text() == "mine"


@on("landlock")
async def test_rules_hold_when_root_acts_as_the_workspaces_owner(backend):
    if os.geteuid():
        pytest.skip("only root acts as another user")
    with tempfile.TemporaryDirectory() as folder:  # Another user cannot enter pytest's folders.
        workspace = Path(folder)
        script(workspace, "work", "touch yes; chmod 600 yes; touch no")
        os.chown(workspace, 4242, 4242)
        async with Sandbox(workspace, support.policy_for(backend, commands={"deny": ["touch no"]})) as box:
            assert (await box.run("./work")).stderr.startswith(DENIED)
        assert (workspace / "yes").stat().st_uid == 4242 and not made(workspace, "no")


@on("trusted", "gvisor")
async def test_where_execs_are_unseen_that_is_said(sandbox, workspace):
    script(workspace, "work", "touch no")
    async with sandbox(commands={"deny": ["touch no"]}) as box:
        done = await box.run("./work")
        assert CLAIM not in box.enforcement.enforced
        assert any("do not reach the programs" in gap for gap in box.enforcement.not_enforced)
    assert done.notices == ()
    assert made(workspace, "no")


@on("bubblewrap")
def test_a_kernel_that_refuses_is_named_in_a_notice(backend, workspace, tmp_path):
    def limit_file_locks():
        resource.setrlimit(RLIMIT_LOCKS, (5, 5))

    policy = support.policy_file(tmp_path, backend, commands={"deny": ["touch no"]})
    done = support.cli("run", "--policy", policy, "--", "echo ran | cat", cwd=workspace, preexec_fn=limit_file_locks)
    assert done.stdout == "ran\n" and "but not the programs that it starts: `ulimit -x`" in done.stderr


@everywhere
async def test_nothing_is_watched_without_rules_or_a_log(sandbox):
    async with sandbox(audit_log=None) as box:
        assert (await box.run("ulimit -Hx")).stdout == "unlimited\n"
    async with sandbox() as box:
        assert (await box.run("ulimit -Hx")).stdout != "unlimited\n"


@on("docker")
async def test_a_helper_that_may_change_user_still_starts_programs(sandbox, log):
    container = {"user": "root", "capabilities": ["SETUID", "SETGID", "KILL"]}
    async with sandbox(commands={"deny": ["touch no"]}, container=container) as box:
        done = await box.run("""python3 -c 'import os; os.setuid(1); os.execv("/bin/echo", ["echo", "ran"])'""")
        assert (done.stdout, done.stderr) == ("ran\n", "")
        assert (await box.run("echo 'touch no' | sh")).stderr.startswith(DENIED)
        assert any("another user" in gap for gap in box.enforcement.not_enforced)
    assert any(record.get("incomplete") for record in records(log))

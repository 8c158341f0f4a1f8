"""`Sandbox.shell`: state that lasts, and a shell that outlives what commands do to it."""

import json

import anyio
import pytest

from sandbox import DeniedError, RequestError, Sandbox, SyncSandbox
from sandbox._base.results import notices_with
from tests import support

pytestmark = pytest.mark.anyio
STATE = 'echo "$PWD $KEPT $plain"; greet'
HARMLESS = [
    "echo 'unclosed",
    'echo "unclosed',
    "echo $(unclosed",
    "if then fi (",
    'echo "$(if)"',
    "cat <<END\nno end",
    "cat; read line",
    "break",
    "continue",
    "exec >/dev/null 2>&1 </dev/zero",
    "exec 3>/dev/null 9>&-",
    "set -e",
    "false",
    "set -xv; IFS=x",
    "set +xv; unset IFS",
    "echo \\",
    "",
    "# only a comment",
]


async def keeps_its_state(box):
    async with await box.shell(env={"GIVEN": "given"}) as shell:
        done = await shell.run(
            "mkdir -p d; cd d; export KEPT=\"it's\n$GIVEN\"; plain=p\ngreet() { printf 'hi\\377' >&2; return 3; }"
        )
        assert (done.exit_code, done.stdout, done.stderr) == (0, "", "")
        kept = f"{box.workspace.root}/d it's\ngiven"
        for command in HARMLESS:
            assert not (await shell.run(command)).timed_out
            if "set -x" not in command:
                done = await shell.run(STATE)
                assert (done.exit_code, done.stdout, done.stderr_bytes) == (3, f"{kept} p\n", b"hi\xff"), command
                assert not done.notices
        assert (await shell.run("echo $?")).stdout == "3\n"
        assert (await shell.run(["printf", "%s", "a b;$x"])).stdout == "a b;$x"
        assert (await shell.run("echo $(echo once) >>count\n(cat count)")).stdout == "once\n"
        await shell.run("(exit 7) & job=$!")
        assert (await shell.run("wait $job")).exit_code == 7

        for command, code in (("cd /; echo last; exit 4", 4), ("echo last; set -e; false; echo no", 1)):
            done = await shell.run(command)
            assert (done.exit_code, done.stdout, done.timed_out) == (code, "last\n", False)
            assert "ended its shell" in done.notices[0]
            assert (await shell.run(STATE)).stdout == f"{kept} \n"

        seconds = support.unique_seconds()
        done = await shell.run(f"sleep {seconds}", timeout=0.3)
        assert (done.timed_out, done.killed, done.exit_code) == (True, True, 137)
        assert "are lost" in done.notices[0]
        assert len(notices_with("shell_replaced", box.notices)) == 3
        assert await support.sleepers(box, seconds) == 0

        heard = []

        async def listen(stream, data):
            heard.append(data)

        assert (await shell.run(f"sleep {seconds} & {STATE} 2>&-", on_output=listen)).stdout == f"{kept} \n"
        assert b"".join(heard).startswith(kept.encode())
    assert (await support.sleepers(box, seconds), box.shells) == (0, [])
    with pytest.raises(RequestError, match="closed"):
        await shell.run("true")


@support.on("bubblewrap", "busybox")
async def test_it_keeps_its_state_whatever_commands_do(box):
    await keeps_its_state(box)


@support.on("bubblewrap")
async def test_a_cancellation_or_a_failing_listener_kills_the_command(box):
    shell = await box.shell()
    seconds = support.unique_seconds()

    async def cancel(stream, data):
        scope.cancel()
        await anyio.sleep_forever()

    async def fail(stream, data):
        raise ZeroDivisionError

    await shell.run("greet() { echo hi; }")
    with anyio.CancelScope() as scope:
        await shell.run(f"echo one; sleep {seconds}", on_output=cancel)
    with pytest.raises(ZeroDivisionError):
        await shell.run(f"echo two; sleep {seconds}", on_output=fail)
    assert await support.sleepers(box, seconds) == 0
    assert (await shell.run("greet")).stdout == "hi\n"


async def test_rules_the_audit_log_and_redaction_apply(workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_TOKEN", "a-long-secret-value")
    policy = support.policy_for(
        "bubblewrap",
        secrets={"TOKEN": {"from_env": "TEST_TOKEN"}},
        commands={"deny": ["touch"]},
        audit_log=str(tmp_path / "audit"),
    )
    async with Sandbox(workspace, policy) as box:
        shell = await box.shell()
        with pytest.raises(DeniedError):
            await shell.run("touch made")
        await shell.run("export COPY=$TOKEN")
        await shell.run("exit")
        assert (await shell.run("echo $COPY ${#COPY}")).stdout == "[REDACTED:TOKEN] 19\n"
    assert not (workspace / "made").exists()
    log = (tmp_path / "audit").read_text()
    calls = [each["arguments"] for each in map(json.loads, log.splitlines()) if each.get("tool") == "run"]
    assert calls[1] == {"command": "export COPY=$TOKEN", "shell": shell.id}
    assert "a-long-secret-value" not in log


def test_blocking_code_has_it_too(workspace):
    with SyncSandbox(workspace, support.policy_for("bubblewrap")) as box, box.shell() as shell:
        shell.run("a=1")
        assert shell.run("echo $a").stdout == "1\n"
        assert shell.run("i=0; while ((i++ < 100000)); do :; done").cpu_time > 0
        other = box.shell()
    other.close()

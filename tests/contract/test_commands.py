"""What a command can rely on, on every backend."""

import json
import math
import os
import time
from functools import partial

import anyio
import anyio.to_thread
import pytest

from sandbox import BackendError, DeniedError, FileError, RequestError
from tests.support import CONFINED, eventually, host_processes, on, sleepers, unique_seconds

pytestmark = pytest.mark.anyio


async def test_output_exit_code_and_directory(box):
    done = await box.run("pwd; echo problem >&2; exit 3")
    assert (done.stdout, done.stderr, done.exit_code) == (f"{box.workspace.root}\n", "problem\n", 3)
    assert not (done.killed or done.timed_out or done.truncated or done.out_of_memory)
    for code in (124, 137):
        done = await box.run(f"exit {code}")
        assert (done.exit_code, done.killed, done.timed_out, done.out_of_memory) == (code, False, False, False)
    done = await box.run("kill -TERM $$")
    assert (done.exit_code, done.killed, done.timed_out) == (143, True, False)


async def test_argv_stdin_cwd_and_env(box):
    await box.run("mkdir src; : >plain")
    assert (await box.run(["printf", "%s|", "a b", "$HOME", "*"])).stdout == "a b|$HOME|*|"
    assert (await box.run(["wc", "-c"], stdin=b"hi")).stdout.strip() == "2"
    assert (await box.run('echo "$A"; pwd', cwd="src", env={"A": "1"})).stdout == f"1\n{box.workspace.root}/src\n"
    assert (await box.run('echo "${A-unset}"')).stdout == "unset\n"
    missing = await box.run(["no-such-program"])
    assert (missing.exit_code, "no-such-program" in missing.stderr) == (127, True)
    assert (await box.run(["./plain"])).exit_code == 126
    with pytest.raises(DeniedError):
        await box.run("true", cwd="..")
    for not_a_directory in ("absent", "plain"):
        with pytest.raises(FileError):
            await box.run("true", cwd=not_a_directory)


async def test_large_commands_and_input(box):
    pieces = ["x" * 65536] * 16
    assert (await box.run(["sh", "-c", 'printf %s "$@" | wc -c', "sh", *pieces])).stdout.strip() == str(1 << 20)
    script = f"wc -c <<'END'\n{'y' * 300_000}\nEND\necho $#"
    assert (await box.run(script)).stdout.split() == ["300001", "0"]
    assert (await box.run("wc -c", stdin=bytes(8 << 20))).stdout.strip() == str(8 << 20)
    assert (await box.run("echo unread", stdin=bytes(8 << 20))).stdout == "unread\n"
    for wrong in ({"command": "x" * (2 << 20)}, {"command": "cat", "stdin": bytes((50 << 20) + 1)}, {"command": "a\0"}):
        with pytest.raises(RequestError):
            await box.run(**wrong)


async def test_text_reaches_the_shell_unchanged(box):
    assert (await box.run("cat <<'END'\n$x `y` \\n\nEND\necho done # comment")).stdout == "$x `y` \\n\ndone\n"
    broken = await box.run("if then")
    assert broken.exit_code == 2
    assert "syntax error" in broken.stderr


async def test_no_terminal_and_empty_stdin(box):
    done = await box.run("cat; test -t 0 || test -t 1 || echo none; cat /dev/tty", timeout=30)
    assert (done.stdout, done.timed_out, done.exit_code) == ("none\n", False, 1)


async def test_environment_is_scrubbed(open_box, monkeypatch, workspace):
    (workspace / "startup").write_text("echo ran")
    monkeypatch.setenv("MADE_UP_TOKEN", "made-up")
    monkeypatch.setenv("BASH_ENV", "./startup")
    show = 'echo "$MADE_UP_TOKEN/$SET"'
    async with open_box(env={"SET": "outright"}) as box:
        assert (await box.run(show)).stdout == "/outright\n"
    async with open_box(inherit_env=True) as box:
        assert (await box.run(show)).stdout == "made-up/\n"


async def test_background_children_live_until_closing(open_box, workspace):
    seconds = unique_seconds()
    async with open_box() as box:
        loop = "while :; do echo more; echo . >>beats; sleep 0.02; done"
        assert "ok\n" in (await box.run(f"sleep {seconds} & ({loop}) & echo ok", timeout=60)).stdout
        beats = workspace / "beats"
        await box.run('until [ "$(wc -l <beats)" -gt 5 ]; do sleep 0.02; done')
        assert await sleepers(box, seconds) == 1
    size = beats.exists() and beats.stat().st_size
    await anyio.sleep(0.2)
    assert (beats.exists() and beats.stat().st_size, host_processes(seconds)) == (size, [])


async def test_deadline_kills_everything_and_nothing_else(box):
    seconds, other = unique_seconds(), unique_seconds()
    await box.run(f"sleep {other} &")
    script = f'trap "" TERM; (setsid sleep {seconds} &); echo so far; sleep {seconds}'
    result = await box.call("bash", {"command": script, "timeout_secs": 2})
    assert (result.is_error, result.details["error"], result.details["stdout"]) == (True, "timeout", "so far\n")
    assert result.details["timed_out"]
    assert result.details["killed"]
    assert (await sleepers(box, seconds), await sleepers(box, other)) == (0, 1)


async def test_cancellation_kills_everything(box):
    seconds = unique_seconds()
    with anyio.CancelScope() as scope:
        script = f'trap "" TERM; (setsid sleep {seconds} &); echo started; sleep {seconds}'
        await box.run(script, on_update=lambda update: scope.cancel())
    assert scope.cancelled_caught
    assert await sleepers(box, seconds) == 0


async def test_calls_run_concurrently(box):
    """Each waits for all the others, so they can only end together."""
    outputs = []

    async def meet(number):
        script = f"touch here-{number}; until set -- here-*; [ $# = 3 ]; do sleep 0.2; done; echo {number}"
        outputs.append((await box.run(script, timeout=60)).stdout)

    async with anyio.create_task_group() as tasks:
        for number in range(3):
            tasks.start_soon(meet, number)
    assert sorted(outputs) == [f"{number}\n" for number in range(3)]


@on("bubblewrap", "docker")
async def test_many_calls_cancelled_together(box):
    seconds, started = unique_seconds(), []
    async with anyio.create_task_group() as tasks:
        for _ in range(60):
            tasks.start_soon(partial(box.run, f"echo; sleep {seconds}", on_update=started.append))
        await eventually(lambda: len(started) == 60, 100)
        tasks.cancel_scope.cancel()
    assert (await sleepers(box, seconds), box.notices) == (0, [])


async def test_bytes_that_are_not_text(box):
    result = await box.call("bash", {"command": r"printf '\303'; sleep 0.1; printf '\251 \377 \000 end'"})
    assert result.details["stdout"] == "é \ufffd \0 end"
    assert json.loads(result.model_dump_json())["details"] == result.details


async def test_output_cap(open_box):
    async with open_box(max_output_bytes=1000) as box:
        for size in (999, 1000, 1001):
            done = await box.run(f"head -c {size} /dev/zero | tr '\\0' x")
            assert (done.truncated, done.stdout.count("x") >= 999) == (size > 1000, True)
        done = await box.run("echo first; yes é | head -n 1000000; echo last")
        assert done.stdout.startswith("first\n")
        assert done.stdout.endswith("last\n")
        assert "\ufffd" not in done.stdout
        assert "2,999,0" in done.stdout
        endless = await box.run("cat /dev/zero", timeout=1)
        assert (endless.timed_out, endless.truncated, len(endless.stdout) < 1100) == (True, True, True)


async def test_lines_are_streamed_while_the_command_runs(box):
    updates = []

    async def listen(update):
        updates.append((update.stream, update.text))
        await anyio.to_thread.run_sync(box.workspace.write_text, "heard", "")

    script = "printf 'a\\nb\\n'; until [ -e heard ]; do sleep 0.02; done; echo c >&2; printf d"
    result = await box.call("bash", {"command": script}, on_update=listen)
    assert updates == [("stdout", "a\n"), ("stdout", "b\n"), ("stderr", "c\n"), ("stdout", "d")]
    assert result.details["stdout"] == "a\nb\nd"


@on("trusted", "docker")
@pytest.mark.parametrize("listener", [lambda _: anyio.sleep(math.inf), lambda _: time.sleep(0.05), lambda _: 1 / 0])
async def test_a_slow_or_failing_listener_does_not_stall_the_deadline(box, listener):
    with anyio.fail_after(60):
        done = await box.run("yes", timeout=0.5, on_update=listener)
    assert done.timed_out


async def test_on_output_gets_every_byte(box):
    sizes = []

    async def count(stream, data):
        sizes.append(len(data))

    await box.run("head -c 5000000 /dev/zero", on_output=count)
    assert sum(sizes) == 5_000_000


async def test_killing_the_supervisor_is_a_failure_and_the_next_call_works(box):
    seconds = unique_seconds()
    result = await box.call("bash", {"command": f"setsid sleep {seconds} & kill -KILL $PPID; sleep {seconds}"})
    assert (result.is_error, result.details) == (True, {"error": "sandbox_failure"})
    assert (await box.run("echo again")).stdout == "again\n"
    assert await sleepers(box, seconds) == 0


async def test_stopping_or_terminating_the_supervisor_changes_nothing(box):
    assert (await box.run("kill -TERM $PPID; kill -INT $PPID; echo alive")).stdout == "alive\n"
    assert (await box.run("kill -STOP $PPID; sleep 100", timeout=1)).timed_out


@on(*CONFINED)
async def test_the_supervisor_cannot_be_read_or_written(box, backend, request):
    if backend == "gvisor":
        reason = "gVisor of 2022 does not shield it; the write is reported as a sandbox failure"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=BackendError))
    supervisor = "$(cut -d' ' -f4 /proc/$PPID/stat)"
    script = f"""for pid in $PPID {supervisor}; do for file in /proc/$pid/mem /proc/$pid/fd/[3-9]; do
        if (echo garbage-garbage >>$file) 2>/dev/null; then echo wrote $file; fi; done; done; echo end"""
    assert (await box.run(script)).stdout == "end\n"


async def test_closing_ends_running_commands(open_box):
    failures, updates = [], []

    async def run(box):
        with pytest.raises(BackendError) as failure:
            await box.run("echo started; sleep 100", on_update=updates.append)
        failures.append(failure.value.code)

    async with anyio.create_task_group() as tasks, open_box() as box:
        tasks.start_soon(run, box)
        await eventually(lambda: updates)
    assert failures == ["closed"]
    assert (await box.call("bash", {"command": "true"})).details["error"] == "closed"
    with pytest.raises(RequestError):
        await box.run("true")


async def test_files_belong_to_the_workspace_owner(open_box, workspace):
    owner = workspace.stat().st_uid
    async with open_box() as box:
        await box.run("mkdir made && echo one >made/by-bash")
        await box.call("read_file", {"path": "made/by-bash"})
        edit = await box.call(
            "edit_file", {"path": f"{box.workspace.root}/made/by-bash", "old_string": "one", "new_string": "2"}
        )
        assert not edit.is_error
        await box.call("write_file", {"path": "new/by-tool", "content": "three\n"})
        assert (await box.run("echo four >>new/by-tool && cat made/* new/*")).stdout == "2\nthree\nfour\n"
        assert (await box.run("whoami && cd ~")).exit_code == 0
        assert (await box.run("find . made new -maxdepth 1 ! -user $(id -u) && echo none")).stdout == "none\n"
    assert {path.stat().st_uid for path in workspace.rglob("*")} <= {owner}


async def test_no_descriptor_is_leaked(open_box):
    async def session():
        async with open_box() as box:
            await box.run("sleep 100 & echo", stdin="input")
            await box.call("grep", {"pattern": "x"})

    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    await session()  # the engine's connection pool and the like
    before = descriptors()
    await session()
    await eventually(lambda: descriptors() <= before)

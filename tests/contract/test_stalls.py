"""What is slow or scarce holds up only the call that needs it."""

import fcntl
import gc
import os
import resource
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import anyio
import anyio.to_thread
import pytest

from sandbox import BackendError, DeniedError, Sandbox
from sandbox._backends.local import bubblewrap
from sandbox._commands import runner
from sandbox._guardrails import audit, audit_chain
from tests.support import ALL, eventually, on, repository

pytestmark = pytest.mark.anyio


def among(*names):
    return on(*[name for name in names if name in ALL] or ALL)


@on("trusted")
@pytest.mark.parametrize(
    ("call", "held_by"),
    [
        ("time.sleep", lambda: time.sleep(0)),
        ("os.stat", lambda: os.stat(".")),
        ("open", lambda: open(__file__).close()),
        ("subprocess.Popen", lambda: subprocess.run(["true"])),
    ],
)
async def test_a_blocking_call_of_the_products_is_noticed(box, blocking_calls, monkeypatch, call, held_by):
    held_by()
    await box.run("true", on_update=lambda update: held_by())
    assert not blocking_calls  # a test's own do not count

    as_the_products = type(held_by)(held_by.__code__.replace(co_filename=runner.__file__), globals())
    monkeypatch.setattr(runner.checked_input, "__code__", _calling.__code__.replace(co_filename=runner.__file__))
    await anyio.to_thread.run_sync(as_the_products)
    assert not blocking_calls  # nor do a thread's
    await box.run("true", stdin=as_the_products)
    assert any(each.startswith(f"{call} in _commands/runner.py") for each in blocking_calls)
    blocking_calls.clear()


def _calling(function):
    function()


SLOW_SERVER = """
import socket, sys
server = socket.create_server(("127.0.0.1", 0), backlog=int(sys.argv[1]))
print(server.getsockname()[1], flush=True)
input()
server.listen(100)
while True:
    with server.accept()[0] as client:
        client.sendall(client.recv(100))
"""


@among("bubblewrap", "docker", "gvisor")
async def test_clients_of_a_server_that_is_slow_to_accept_delay_no_command(box):
    server = await box.start(["/usr/bin/python3", "-c", SLOW_SERVER, "1"])
    forward = await box.forward(int((await server.read(wait=60)).text))
    link = box._engine.lifecycle.current_link
    with ExitStack() as stack:
        clients = [stack.enter_context(socket.create_connection((forward.host, forward.port), 120)) for _ in range(40)]
        for number, client in enumerate(clients):
            client.sendall(b"%d" % number)
        await eventually(lambda: len(link.channels) > len(clients))
        # The server accepts nothing until this has run, so no client was waited for, and none is given up.
        assert (await box.run("echo prompt")).stdout == "prompt\n"
        await server.write("\n")
        answers = await anyio.to_thread.run_sync(lambda: [client.recv(100) for client in clients])
    assert answers == [b"%d" % number for number in range(40)]


@among("bubblewrap", "gvisor")
async def test_a_client_of_a_port_without_a_server_is_turned_away(box):
    await box.run("true")
    forward = await box.forward(8123)
    async with await anyio.connect_tcp(forward.host, forward.port) as client:
        with anyio.fail_after(60), pytest.raises(anyio.EndOfStream):
            await client.receive()


@on("trusted")
@pytest.mark.parametrize("slow", ["cat <<E\n" + "a $b " * 200_000 + "\nE", "true;" * 200_000 + "rm x"], ids=len)
async def test_other_tasks_run_while_a_command_is_parsed(open_box, slow):
    turns = 0

    async def count_turns():
        nonlocal turns
        while True:
            await anyio.sleep(0.001)
            turns += 1

    async with open_box(commands={"deny": ["rm"]}) as box, anyio.create_task_group() as tasks:
        tasks.start_soon(count_turns)
        with pytest.raises(DeniedError):
            await box.run(slow)
        assert turns > 2
        tasks.cancel_scope.cancel()


def events(log):
    return [record.fields["event"] for _, record, _ in audit_chain.read(log)]


@on("trusted")
async def test_a_locked_audit_log_holds_up_calls_and_not_the_loop(open_box, tmp_path, workspace, monkeypatch):
    monkeypatch.setattr(audit, "LOCK_SECONDS", 120, raising=False)
    log = tmp_path / "audit.jsonl"
    async with open_box(audit_log=log) as box:
        with log.open() as other_writer:
            await box.run("echo started", on_update=lambda update: fcntl.flock(other_writer, fcntl.LOCK_EX))
            fcntl.flock(other_writer, fcntl.LOCK_EX)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(box.run, "touch made")
                await anyio.sleep(0.1)
                assert not (workspace / "made").exists()
                fcntl.flock(other_writer, fcntl.LOCK_UN)
    assert (workspace / "made").exists()
    assert events(log) == ["start", "call", "result", "call", "result", "stop"]
    assert audit_chain.verify(log).fault is None


@on("trusted")
async def test_a_log_that_stays_locked_refuses_calls_and_loses_no_ending(open_box, tmp_path, workspace, monkeypatch):
    log = tmp_path / "audit.jsonl"
    async with open_box(audit_log=log) as box:
        job = await box.start("sleep 100")
        with log.open() as other_writer:
            fcntl.flock(other_writer, fcntl.LOCK_EX)
            with monkeypatch.context() as patch:
                patch.setattr(audit, "LOCK_SECONDS", 0.05, raising=False)
                with pytest.raises(BackendError, match="keeps it locked"):
                    await box.run("touch made")
            await job.stop()
            assert events(log) == ["start", "call", "result"]
        await eventually(lambda: events(log)[3:] == ["job"])
    assert not (workspace / "made").exists()


@contextmanager
def descriptors_left(count):
    gc.collect()  # or garbage could give some back
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 100, limits[1]))
    held = []
    try:
        with suppress(OSError):
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(held.pop())
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for fd in held:
            os.close(fd)


def no_descriptors():
    return pytest.raises(BackendError, match=r"run out of file descriptors.*ulimit -n")


@among("bubblewrap", "landlock", "docker")
async def test_without_descriptors_a_sandbox_says_so_and_goes_on(open_box, workspace):
    repository(workspace)
    (workspace / ".envrc").write_text("kept")
    box = open_box()
    for count in (0, 1, 3, 10):
        with descriptors_left(count), no_descriptors():
            await box.__aenter__()
    async with box:
        for count in (0, 1, 3, 10):
            with descriptors_left(count), no_descriptors():
                await box.run("true")
        await box.run("echo same >$TMPDIR/sandbox")
        with descriptors_left(0):
            with no_descriptors():
                await box.run("true", cwd=".git/objects")
            refused = await box.call("read_file", {"path": "tracked.txt"})
        assert refused.details["error"] == "out_of_resources"
        assert ((await box.run("cat $TMPDIR/sandbox")).stdout, box.notices) == ("same\n", [])
        for count in range(6):
            with descriptors_left(count):
                result = await box.call("bash", {"command": f"mkdir -p new/{count}"})
            assert result.details.get("error") in (None, "out_of_resources")
        is_the_same = (await box.run("cat $TMPDIR/sandbox")).stdout == "same\n"
    # A look that happens to fall while mkdir still runs ends the sandbox, as in the next test.
    assert all("start afresh" in notice for notice in box.notices)
    assert (is_the_same, (workspace / ".envrc").read_text()) == (not box.notices, "kept")


@among("bubblewrap", "landlock", "docker")
async def test_a_command_that_cannot_be_watched_is_ended_and_the_loss_is_told(open_box, workspace):
    repository(workspace)
    async with open_box() as box:
        await box.run("echo old >$TMPDIR/sandbox")
        with descriptors_left(0):
            result = await box.call("bash", {"command": "mkdir new; sleep 100"})
        assert result.details["error"] == "out_of_resources"
        assert (await box.run("cat $TMPDIR/sandbox || echo fresh")).stdout == "fresh\n"
    assert ["start afresh" in notice for notice in box.notices] == [True]


@on("bubblewrap")
async def test_a_lack_of_descriptors_does_not_pass_for_a_lack_of_bubblewrap(backend, workspace):
    bubblewrap.obstacle.cache_clear()
    with descriptors_left(0), suppress(BackendError):
        bubblewrap.obstacle()
    async with Sandbox(workspace) as box:
        assert box.enforcement.mechanism == "bubblewrap"

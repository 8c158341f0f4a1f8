"""The client, when its server stops without closing anything."""

import signal
import threading
from contextlib import contextmanager, suppress

import anyio
import pytest

from sandbox import BackendError, RequestError, Sandbox, SyncSandbox
from tests import support
from tests.server.serving import serving

pytestmark = pytest.mark.anyio
NO_NETWORK = "echo could not resolve host >&2; exit 6"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    support.require("docker")
    directory = tmp_path_factory.mktemp("frozen")
    policy = support.policy_file(directory, "docker", allow_jobs=True)
    with serving(directory, "--allow-uncontained", f"--policy={policy}") as one:
        one.own_token = one.token("acme")
        yield one


@pytest.fixture
def quickly(monkeypatch):
    """`quickly()` shortens the client's waits."""

    def shorten():
        with suppress(ImportError):
            monkeypatch.setattr("sandbox._remote.silence.PROBE_SECONDS", 0.3)
            monkeypatch.setattr("sandbox._remote.client.USUAL_SECONDS", 0.3)

    return shorten


@contextmanager
def frozen(server):
    """A client that would wait for ever is freed after a while, and the test then fails."""
    had_to_thaw = threading.Event()

    def thaw():
        had_to_thaw.set()
        server.process.send_signal(signal.SIGCONT)

    rescue = threading.Timer(25, thaw)
    server.process.send_signal(signal.SIGSTOP)
    rescue.start()
    try:
        yield
    finally:
        rescue.cancel()
        server.process.send_signal(signal.SIGCONT)
    assert not had_to_thaw.is_set()


def remote(server, **options):
    return Sandbox.remote(server.url, token=server.own_token, **options)


async def test_calls_fail_soon_after_their_deadline_and_work_once_it_thaws(server, quickly, monkeypatch):
    async with remote(server) as box:
        await box.run("true")
        with frozen(server):
            quickly()
            for stdin in (None, "over a WebSocket"):
                with pytest.raises(BackendError, match="stopped answering"):
                    await box.run("true", stdin=stdin, timeout=0.2)
            assert "stopped answering" in (await box.call("bash", {"command": "true", "timeout_secs": 0.2})).text
            monkeypatch.undo()
        assert (await box.run("echo again")).stdout == "again\n"


async def test_freezing_in_the_middle_of_a_command_holds_up_neither_it_nor_closing(server, quickly, caplog):
    freezing = frozen(server)

    async def freeze(stream, data):
        freezing.__enter__()
        quickly()

    try:
        async with remote(server) as box:
            await box.run("true")
            with pytest.raises(BackendError, match="stopped answering"):
                await box.run("echo started; sleep 60", timeout=2, on_output=freeze)
    finally:
        freezing.__exit__(None, None, None)
    assert "stays on the server" in caplog.text


def test_a_call_that_blocks_fails_too(server, quickly, monkeypatch):
    with SyncSandbox.remote(server.url, token=server.own_token) as box:
        with frozen(server), pytest.raises(BackendError, match="stopped answering"):
            quickly()
            box.workspace.read_bytes("file")
        monkeypatch.undo()
        assert box.workspace.list() == []


async def test_a_late_answer_from_a_living_server_is_waited_for(server):
    async with remote(server) as box:
        answer = await box._engine._client.ask("POST", "/run", {"command": "sleep 0.5; echo late"}, seconds=0.01)
        assert answer["stdout"] == "late\n"


async def test_what_is_not_awaited_never_waits_for_the_server(server):
    async with remote(server) as box:
        job = await box.start("cat")
        await box.call("bash", {"command": "sleep 60", "background": True})
        results = [await box.run(NO_NETWORK), await box.run(f"cat; {NO_NETWORK}", stdin="over a WebSocket")]
        with frozen(server):
            box.set_env({"A": "first"})
            box.set_env({"A": "second"})
            assert [each.command for each in box.jobs] == ["cat", "sleep 60"]
            assert ["network" in " ".join(box.hints(each)) for each in results] == [True, True]
        assert (await box.run("echo $A")).stdout == "second\n"
        await job.close_input()
        await support.eventually(lambda: [each.running for each in box.jobs] == [False, True])


async def test_another_client_finds_the_variables_and_the_jobs(server):
    async with remote(server, keep=True) as box:
        job = await box.start("cat")
        box.set_env({"A": "left"})
    async with remote(server, id=box.id) as again:
        assert [each.id for each in again.jobs] == [job.id]
        assert (await again.run("echo $A")).stdout == "left\n"


async def test_a_sync_sandbox_that_is_used_on_another_loop_asks_the_server(server):
    with SyncSandbox.remote(server.url, token=server.own_token) as box:
        async with remote(server, id=box.id) as other:
            job = await other.start("cat")
            box.set_env({"A": "at once"})
            assert [each.id for each in box.jobs] == [job.id]
            assert (await other.run("echo $A")).stdout == "at once\n"


async def test_variables_that_the_server_refuses_stop_the_next_command(server):
    async with remote(server) as box:
        box.set_env({"A": 1})
        await anyio.sleep(0)
        with pytest.raises(RequestError):
            await box.run("touch ran")
        assert (await box.run("ls")).stdout == ""

"""The allow-list of a running sandbox is replaced."""

import socket
import sys

import anyio
import pytest

from sandbox import RequestError, Sandbox, SandboxPolicy
from sandbox._backends.plan import Plan
from sandbox._base.errors import BackendError
from sandbox._supervisor.proxy_ports import ProxyPorts
from tests import support
from tests.guardrails.servers import TOKEN, web_server
from tests.guardrails.test_direct import free_port, listens
from tests.guardrails.test_http2 import CLIENT, service  # noqa: F401

pytestmark = pytest.mark.anyio
LOOPBACK = "127.0.0.0/8"


def allow_list_of(box):
    return box._engine._place.plan.allow_list


@pytest.fixture
def plain(site, certificate):
    with web_server(site) as started:
        yield started
        started.may_go_on.set()


@pytest.mark.parametrize("network", ["none", "open"])
def test_only_a_list_can_be_replaced(network):
    assert Plan(SandboxPolicy(network=network), "/w", (0, 0), []).allow_list is None


@pytest.mark.parametrize("entries", ["a.test", None, [1], ["https://a.test"], ["b.test", "a.test:0"], {"a.test": 1}])
async def test_a_mistake_changes_nothing(entries):
    allow_list = Plan(SandboxPolicy(network=["a.test"]), "/w", (0, 0), []).allow_list
    with pytest.raises(RequestError, match=r"api\.example\.com"):
        await allow_list.replace(entries)
    assert allow_list.entries == ("a.test",)


async def test_a_host_is_allowed_and_denied_again_with_no_restart(confined, workspace, plain):
    host = f"allowed.test:{plain.server_port}"
    fetch = f"curl -sS http://{host}/hello.txt"
    async with Sandbox(workspace, confined.replace(network=[])) as box:
        denied = await box.run(f"touch /tmp/same; {fetch}")
        assert f"`sandbox allow {host}`" in denied.stdout
        [notice] = box._engine._journal.notices
        assert (notice.code, notice.details) == ("host_denied", {"destination": host})
        await allow_list_of(box).replace([host, LOOPBACK, host])
        assert allow_list_of(box).entries == (host, LOOPBACK)
        assert (await box.run(f"test -e /tmp/same && {fetch}")).stdout == "hello\n"
        await allow_list_of(box).replace([])
        assert "was denied" in (await box.run(fetch)).stdout
    assert len(plain.requests) == 1


async def test_a_later_supervisor_has_the_new_list(workspace, plain):
    old, new = (f"{name}.test:{plain.server_port}" for name in ("old", "new"))
    async with Sandbox(workspace, support.policy_for("bubblewrap", network=[old, LOOPBACK])) as box:
        await allow_list_of(box).replace([new, LOOPBACK])
        for _ in ("the first", "its replacement"):
            assert (await box.run(f"curl -sS http://{new}/hello.txt")).stdout == "hello\n"
            assert "was denied" in (await box.run(f"curl -sS http://{old}/hello.txt")).stdout
            link = box._engine.lifecycle.current_link
            link.fail(BackendError("The test ended it."))
            await box._engine.lifecycle.settle(link)


@pytest.mark.parametrize("way", ["forwarded", "tunnel", "direct", "intercepted", "address"])
async def test_only_connections_that_are_no_longer_allowed_are_closed(workspace, site, certificate, way):
    has_tls = way == "intercepted"
    with web_server(site, certificate if has_tls else None) as dropped, web_server(site) as kept:
        host = f"allowed.test:{dropped.server_port}"
        staying = [f"other.test:{kept.server_port}", f"127.0.0.1:{kept.server_port}"]
        address = f"127.0.0.1:{dropped.server_port}"
        secret = {"from_env": "MADE_UP", "hosts": ["allowed.test"], "header": "X-Key: {value}", "https": True}
        policy = support.policy_for(
            "bubblewrap", network=[host, address, *staying], secrets={"KEY": secret} if has_tls else {}
        )
        flags = {"tunnel": "--proxytunnel", "direct": "--noproxy '*'"}.get(way, "")
        url = f"{'https' if has_tls else 'http'}://{host}/stream"
        command = f"(curl -sN {flags} {url} -o dropped; echo $? >code) & curl -sN http://{staying[0]}/stream -o kept"

        async def take_it_off():
            for name in ("dropped", "kept"):
                while not (workspace / name).exists():
                    await anyio.sleep(0.01)
            await allow_list_of(box).replace([*staying, host if way == "address" else address])
            while not (workspace / "code").exists():
                await anyio.sleep(0.01)
            dropped.may_go_on.set()
            kept.may_go_on.set()

        async with Sandbox(workspace, policy) as box, anyio.create_task_group() as tasks:
            tasks.start_soon(take_it_off)
            done = await box.run(f"{command}; wait")
    assert (workspace / "dropped").read_text() == "first\n" and (workspace / "code").read_text() != "0\n"
    assert (workspace / "kept").read_text() == "first\nlast\n"
    [notice] = done.notices
    assert host in notice and "taken off the allow-list" in notice


async def test_a_connection_that_is_kept_alive_carries_no_secret_afterwards(workspace, site, certificate):
    script = """
import http.client, os, sys, time
server = http.client.HTTPSConnection(sys.argv[1])
def ask():
    server.request("GET", "/hello.txt", headers={"X-Key": os.environ["KEY"]})
    print(server.getresponse().read())
ask()
open("asked", "w").close()
while not os.path.exists("replaced"):
    time.sleep(0.01)
ask()
"""
    with web_server(site, certificate) as server:
        host = f"allowed.test:{server.server_port}"
        secret = {"from_env": "MADE_UP", "hosts": ["allowed.test"], "header": "X-Key: {value}", "https": True}
        policy = support.policy_for(
            "bubblewrap", network=[host, LOOPBACK], secrets={"KEY": secret}, filesystem={"readable": [sys.prefix]}
        )

        async def take_it_off():
            while not (workspace / "asked").exists():
                await anyio.sleep(0.01)
            await allow_list_of(box).replace([LOOPBACK])
            (workspace / "replaced").touch()

        async with Sandbox(workspace, policy) as box, anyio.create_task_group() as tasks:
            tasks.start_soon(take_it_off)
            done = await box.run([sys.executable, "-c", script, host])
    assert done.exit_code == 1 and done.stdout == "b'hello\\n'\n", done
    assert [headers["X-Key"] for _, headers in server.requests] == [TOKEN]


async def test_an_http2_conversation_is_ended(workspace, service):  # noqa: F811
    script = """
questions, answers = converse()
questions.put(b"before")
log(next(answers))
try:
    next(answers)
except grpc.RpcError as error:
    log(error.code().name)
"""
    host = f"allowed.test:{service.port}"
    secret = {"from_env": "MADE_UP", "hosts": ["allowed.test"], "header": "X-Key: {value}", "https": True}
    policy = support.policy_for(
        "bubblewrap", network=[host, LOOPBACK], secrets={"KEY": secret}, filesystem={"readable": [sys.prefix]}
    )

    async def take_it_off():
        while not (workspace / "log").exists():
            await anyio.sleep(0.01)
        await allow_list_of(box).replace([])

    async with Sandbox(workspace, policy) as box, anyio.create_task_group() as tasks:
        tasks.start_soon(take_it_off)
        done = await box.run([sys.executable, "-c", CLIENT + script], env={"HOST": host})
    assert (workspace / "log").read_text() == "b'before'\nUNAVAILABLE\n", done
    assert service.cancelled.wait(60)


async def test_a_denied_push_says_what_it_needs(workspace):
    async with Sandbox(workspace, support.policy_for("bubblewrap", network=["git.test"])) as box:
        push = await box.run("curl -sS --noproxy '*' http://git.test:22")
        other = await box.run("curl -sS http://git.test:23")
    assert "`sandbox allow git.test:22`" in push.notices[0] and "ssh_agent" in push.notices[0]
    assert "ssh_agent" not in other.notices[0]


def test_the_supervisors_ports_follow_the_list(monkeypatch):
    monkeypatch.setattr("sandbox._supervisor.proxy_ports._bind_resolver", lambda: None)
    monkeypatch.setattr("sandbox._supervisor.proxy_ports._USUAL_PORTS", ())
    own, old, new = free_port(), free_port(), free_port()
    ports = ProxyPorts(own, [("127.0.0.1", (old, own)), ("a.test", (old,)), ("b.test", (old,))])
    try:
        address = ports._address_of("a.test")
        assert ports._address_of("b.test") and ports._address_of("c.test") is None
        ports.set_allowed([("127.0.0.1", (new,)), ("a.test", (new,)), ("c.test", (new,))])
        assert (listens(own), listens(old), listens(new)) == (True, False, True)
        assert ports._address_of("c.test") and ports._address_of("b.test") is None
        socket.create_connection((address, new)).close()
    finally:
        for listener in ports.sockets():
            listener.close()


async def test_programs_that_know_of_no_proxy_follow_the_list(confined, workspace, plain):
    port = plain.server_port
    fetch = f"curl -s --noproxy '*' new.test:{port}/hello.txt localhost:{port}/hello.txt"
    async with Sandbox(workspace, confined.replace(network=[])) as box:
        assert (await box.run(fetch)).stdout == ""
        await allow_list_of(box).replace([f"new.test:{port}", f"localhost:{port}", LOOPBACK])
        assert (await box.run(fetch)).stdout == "hello\n" * 2
        link = box._engine.lifecycle.current_link
        link.fail(BackendError("The test ended it."))
        await box._engine.lifecycle.settle(link)
        assert (await box.run(fetch)).stdout == "hello\n" * 2
        await allow_list_of(box).replace([])
        # The proxy hears of a refused name apart from the command's end, so a later result may have the notice.
        notices = ""
        with anyio.fail_after(30):
            while "`sandbox allow new.test`" not in notices:
                denied = await box.run(fetch)
                assert denied.stdout == ""
                notices = " ".join(denied.notices)
        own_server = f"import socket; socket.create_server(('127.0.0.1', {port}))"
        assert (await box.run(["python3", "-c", own_server])).exit_code == 0

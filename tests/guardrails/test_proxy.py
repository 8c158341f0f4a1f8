import base64
import ssl
from contextlib import asynccontextmanager, suppress

import anyio
import pytest
import trustme
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox._base.errors import BackendError
from sandbox._guardrails.host_check import checked_first_bytes
from sandbox._guardrails.proxy import Proxy
from sandbox._guardrails.targets import Refusal, Target
from sandbox._policy.model import SandboxPolicy
from tests.guardrails.servers import web_server

pytestmark = pytest.mark.anyio
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
AUTHORITY = trustme.CA()
TRUST = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
AUTHORITY.configure_trust(TRUST)
WHOLE = 1 << 20


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def plain(tmp_path):
    with web_server(tmp_path) as server:
        yield server


@pytest.fixture
def secure(tmp_path):
    with web_server(tmp_path, AUTHORITY.issue_cert("a.test", "b.test")) as server:
        yield server


class Scripted(ByteStream):
    """A client that sends `data` in pieces of `size`, and keeps the answer."""

    def __init__(self, data, size=WHOLE):
        self.pieces = [data[start : start + size] for start in range(0, len(data), size)][::-1]
        self.answer, self.closed = b"", False

    async def receive(self, max_bytes=65536):
        await anyio.lowlevel.checkpoint()
        if not self.pieces:
            raise anyio.EndOfStream
        return self.pieces.pop()

    async def send(self, item):
        self.answer += item

    async def send_eof(self):
        pass

    async def aclose(self):
        self.closed = True


class Rig:
    """A proxy for which every name is this machine, allowed to reach `a.test` and `b.test` on the servers' ports."""

    def __init__(self, *servers, secret=None, on_connection=None, **policy):
        self.reports, self.lookups = [], []
        hosts = ("a.test", "b.test", "c.test", "127.0.0.1")
        policy.setdefault("network", [f"{host}:{server.server_port}" for server in servers for host in hosts])
        if secret:
            policy["secrets"] = {"T": {"from_env": "V", "hosts": ["a.test", "c.test"], **secret}}
        report = on_connection or self.reports.append
        self.proxy = Proxy(SandboxPolicy(**policy), {"T": "made-up"}, report, resolver=self.resolve, tls_context=TRUST)

    async def resolve(self, host):
        self.lookups.append(host)
        return ["127.0.0.1"]

    async def ask(self, data, size=WHOLE):
        await self.proxy.serve(client := Scripted(data, size))
        assert client.closed
        return client.answer

    @asynccontextmanager
    async def listening(self):
        async with (
            await anyio.create_tcp_listener(local_host="127.0.0.1") as listener,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(listener.serve, self.proxy.serve)
            yield listener.extra(anyio.abc.SocketAttribute.local_port)
            tasks.cancel_scope.cancel()


def request(server, host="a.test", path="/echo", method="GET", headers="", body="", claimed=None):
    authority = f"{host}:{server.server_port}"
    return f"{method} http://{authority}{path} HTTP/1.1\r\nHost: {claimed or authority}\r\n{headers}\r\n{body}".encode()


def connect(server, host="a.test"):
    return f"CONNECT {host}:{server.server_port} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode()


def client_hello(name):
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        TRUST.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


@pytest.mark.parametrize("size", [1, WHOLE])
async def test_a_request_is_forwarded_without_its_hop_headers(plain, size):
    rig, headers = (
        Rig(plain),
        "Content-Length: 5\r\nProxy-Authorization: x\r\nConnection: X-Hop\r\nX-Hop: 1\r\nX-End: 1\r\n",
    )
    answer = await rig.ask(request(plain, method="POST", headers=headers, body="hello") + request(plain), size)
    assert answer.startswith(b"HTTP/1.1 200") and answer.endswith(b"\r\n\r\nhello")
    [(line, received)] = plain.requests
    assert (line, set(received)) == ("POST /echo HTTP/1.1", {"Host", "Content-Length", "X-End", "Connection"})
    assert rig.lookups == ["a.test"]
    assert rig.reports == [("a.test", plain.server_port, True, None, "POST", ("127.0.0.1",), ())]


@pytest.mark.parametrize("message", [request, connect])
async def test_a_denial_comes_before_any_lookup_and_gives_the_line_to_add(plain, message):
    rig = Rig(network=["a.test"])
    answer = await rig.ask(message(plain, "other.test"))
    [report] = rig.reports
    assert answer.startswith(b"HTTP/1.1 403") and report.notice.encode() in answer
    assert report.notice.endswith(f'network = ["a.test", "other.test:{plain.server_port}"]')
    assert not (report.allowed or rig.lookups or plain.requests)


async def test_a_name_for_loopback_needs_the_address_named_too(plain):
    rig = Rig(network=[f"a.test:{plain.server_port}", f"localhost:{plain.server_port}"])
    assert b"not a public address" in await rig.ask(request(plain))
    assert not plain.requests
    assert (await rig.ask(request(plain, "localhost"))).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"claimed": "other.test"}, b"Host header is other.test"),
        ({"method": "TRACE"}, b"TRACE"),
        ({"headers": "X-HTTP-Method-Override: trace\r\n"}, b"TRACE"),
        ({"headers": "Content-Length: 5\r\nTransfer-Encoding: chunked\r\n"}, b"Send one"),
        ({"headers": "Host: b.test\r\n"}, b"not HTTP"),
        ({"headers": "X: " + "x" * 200_000}, b"not HTTP"),
        ({"host": "a.test@b.test"}, b"not a host name"),
    ],
)
async def test_an_ambiguous_request_is_refused(secure, change, said):
    assert said in await Rig(secure, secret={"basic_user": "me"}).ask(request(secure, **change), 4096)
    assert not secure.requests


@pytest.mark.parametrize(
    ("secret", "header", "value"),
    [
        ({"header": "X-Key: Bearer {value}"}, "X-Key", "Bearer made-up"),
        ({"basic_user": "me"}, "Authorization", "Basic " + base64.b64encode(b"me:made-up").decode()),
    ],
)
async def test_a_secret_replaces_the_clients_header_and_travels_over_tls(secure, secret, header, value):
    rig = Rig(secure, secret=secret)
    await rig.ask(request(secure, headers=f"{header.lower()}: dummy\r\nConnection: {header}\r\n"))
    assert secure.requests[0][1].get_all(header) == [value]
    assert rig.reports[0].secrets == ("T",)


async def test_a_secret_goes_to_no_other_host(secure, plain):
    rig = Rig(secure, plain, secret={"header": "X-Key: {value}"})
    elsewhere = f"http://b.test:{plain.server_port}/echo"
    assert (await rig.ask(request(secure, path=f"/redirect?{elsewhere}"))).startswith(b"HTTP/1.1 302")
    assert not plain.requests
    await rig.ask(request(plain, "b.test"))
    assert "X-Key" not in plain.requests[0][1]


async def test_a_secret_is_not_sent_to_a_server_that_cannot_prove_its_name(secure):
    rig = Rig(secure, secret={"basic_user": "me"})
    assert b"certificate is not trusted" in await rig.ask(request(secure, "c.test"))
    assert not secure.requests


async def test_a_tunnel_carries_tls_but_no_secret(secure):
    rig = Rig(secure, secret={"basic_user": "me"})
    async with rig.listening() as port, await anyio.connect_tcp("127.0.0.1", port) as stream:
        await stream.send(connect(secure))
        assert (await stream.receive()).startswith(b"HTTP/1.1 200")
        tls = await TLSStream.wrap(stream, hostname="a.test", ssl_context=TRUST, standard_compatible=False)
        await tls.send(b"GET /echo HTTP/1.1\r\nHost: a.test\r\n\r\n")
        assert (await tls.receive()).startswith(b"HTTP/1.1 200")
    assert "Authorization" not in secure.requests[0][1]
    assert "carries no secret" in rig.reports[0].notice


@pytest.mark.parametrize("size", [1, WHOLE])
async def test_a_tunnel_is_cut_when_its_greeting_names_another_host(secure, plain, size):
    rig, inner = Rig(secure, plain), "GET /echo HTTP/1.1\r\nHost: {}\r\n\r\n"
    assert b"\r\n\r\n\x16\x03" in await rig.ask(connect(secure) + client_hello("a.test"), size)
    assert (await rig.ask(connect(secure) + client_hello("b.test"), size)).endswith(b"\r\n\r\n")
    assert "TLS server name is b.test" in rig.reports[-1].notice and not rig.reports[-1].allowed
    await rig.ask(connect(plain) + inner.format("b.test").encode(), size)
    assert not plain.requests
    assert b"Host: a.test" in await rig.ask(connect(plain) + inner.format("a.test").encode(), size)


async def test_nothing_is_dialled_that_cannot_be_recorded(plain):
    def fail(connection):
        raise BackendError("full", code="audit_failed")

    assert (await Rig(plain, on_connection=fail).ask(request(plain))).startswith(b"HTTP/1.1 503")
    assert not plain.requests


async def test_allowed_connections_go_on_through_an_upstream_proxy(plain, secure):
    upstream = Rig(plain, secure)
    async with upstream.listening() as port:
        rig = Rig(plain, secure, secret={"basic_user": "me"}, upstream_proxy=f"http://127.0.0.1:{port}")
        assert (await rig.ask(request(plain, "b.test"))).startswith(b"HTTP/1.1 200")
        assert b"Authorization: Basic" in await rig.ask(request(secure))
        assert (await rig.ask(request(plain, "other.test"))).startswith(b"HTTP/1.1 403")
    assert [(each.method, each.host) for each in upstream.reports] == [("GET", "b.test"), ("CONNECT", "a.test")]


async def test_an_upstream_proxy_gets_its_password_and_its_refusal_is_explained(plain):
    rig = Rig(
        network=[f"a.test:{plain.server_port}", "127.0.0.1"],
        upstream_proxy=f"http://me:p%40ss@127.0.0.1:{plain.server_port}",
    )
    assert b"through the upstream proxy (it answered 501)" in await rig.ask(connect(plain))
    assert plain.requests[0][1]["Proxy-Authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()


def greeting_outcome(data, size):
    async def read():
        with suppress(Refusal):
            passed = await checked_first_bytes(client := Scripted(data, size), Target("a.test", 443))
            return passed + b"".join(reversed(client.pieces))

    return anyio.run(read)


HELLOS = {name: client_hello(name) for name in ("a.test", "A.TEST", "b.test", "a.test.b.test", "127.0.0.1")}


@settings(seeded, max_examples=30)
@given(st.sampled_from(sorted(HELLOS)), st.integers(1, 600))
def test_a_server_name_is_found_however_the_greeting_is_split(name, record_size):
    message = HELLOS[name][5:]
    parts = [message[start : start + record_size] for start in range(0, len(message), record_size)]
    data = b"".join(b"\x16\x03\x01" + len(part).to_bytes(2) + part for part in parts)
    assert greeting_outcome(data, 1) == greeting_outcome(data, WHOLE) == (data if name.lower() == "a.test" else None)


@seeded
@given(st.integers(1, 200), st.binary(min_size=1, max_size=2))
def test_a_damaged_greeting_is_refused_or_passed_unchanged(place, damage):
    data = HELLOS["a.test"][:place] + damage + HELLOS["a.test"][place + len(damage) :]
    assert greeting_outcome(data, 1) == greeting_outcome(data, WHOLE) in (data, None)


@pytest.mark.parametrize("data", [b"SSH-2.0-client\r\n", b"\0\0\0\x08\x04\xd2\x16\x2f", b"*1\r\n"])
def test_other_protocols_pass_through_a_tunnel(data):
    assert greeting_outcome(data, 1) == data


@seeded
@given(
    st.sampled_from([b"GET http://", b"HEAD https://", b"CONNECT ", b"GET /", b"\x16"]),
    st.lists(
        st.sampled_from([b"a.test", b"A", b":", b"80", b"@", b"/", b"?", b"[::1]", b"\0", b"\xff", b"%"]), max_size=4
    ),
    st.lists(
        st.sampled_from([b"Host: a.test\r\n", b"Host: \xff\r\n", b"Content-Length: 1\r\n", b" x\n", b"\r\n"]),
        max_size=3,
    ),
)
def test_any_request_gets_the_same_refusal_whole_or_byte_by_byte(start, target, headers):
    data = start + b"".join(target) + b" HTTP/1.1\r\n" + b"".join(headers) + b"\r\n"
    whole, single = Rig(network=[]), Rig(network=[])
    answer = anyio.run(whole.ask, data)
    assert answer.startswith(b"HTTP/1.1 4") and answer == anyio.run(single.ask, data, 1)
    assert whole.reports == single.reports and not whole.lookups

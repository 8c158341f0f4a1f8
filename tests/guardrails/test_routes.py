"""Which address and port the proxy dials, and what it sends there. Lookups and connections are fakes."""

import anyio
import pytest
from anyio.abc import ByteStream

from sandbox._guardrails.dialer import Dialer
from sandbox._guardrails.proxy import Proxy
from sandbox._policy.model import SandboxPolicy

pytestmark = pytest.mark.anyio
PUBLIC = "93.184.215.14"
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
SECRET = {"from_env": "V", "header": "X-Key: {value}"}
PLACEHOLDER = "sandbox-placeholder-for-t-key"
UPSTREAM = "http://me:password@proxy.test:3128"


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Peer(ByteStream):
    """Says one thing and then ends. A server waits until it has heard something."""

    def __init__(self, message, *, is_server=True):
        self.unsaid = [message]
        self.heard = b""
        self.may_speak = anyio.Event()
        if not is_server:
            self.may_speak.set()

    async def receive(self, max_bytes=65536):
        await self.may_speak.wait()
        if not self.unsaid:
            raise anyio.EndOfStream
        return self.unsaid.pop()

    async def send(self, item):
        self.heard += item
        self.may_speak.set()

    async def send_eof(self):
        self.may_speak.set()

    async def aclose(self):
        pass


class Network:
    """Stands in for the host's resolver and sockets, for TLS, and for the servers inside the sandbox."""

    def __init__(self):
        self.addresses = [PUBLIC]
        self.unreachable = set()
        self.listens_inside = False
        self.lookups = []
        self.dialled = []
        self.dialled_inside = []
        self.verified = []
        self.decisions = []
        self.server = Peer(OK)

    async def resolve(self, host):
        self.lookups.append(host)
        if self.addresses is None:
            raise OSError("no such name")
        return self.addresses

    async def connect_tcp(self, host, port):
        self.dialled.append((host, port))
        if host in self.unreachable:
            raise OSError("refused")
        return self.server

    async def wrap_in_tls(self, server, target, *, offers_http2):
        assert not offers_http2
        self.verified.append(target.authority())
        return server

    async def dial_inside(self, addresses, port):
        self.dialled_inside.append((addresses, port))
        return self.server if self.listens_inside else None

    async def ask(self, line, rest="\r\n", **policy):
        """Returns what the client hears."""
        proxy = Proxy(
            SandboxPolicy(**policy),
            {"T": "made-up"},
            self.decisions.append,
            resolver=self.resolve,
            dial_inside=self.dial_inside,
        )
        client = Peer(f"{line} HTTP/1.0\r\n{rest}".encode(), is_server=False)
        await proxy.serve(client)
        return client.heard


@pytest.fixture
async def net(monkeypatch):
    network = Network()
    monkeypatch.setattr(anyio, "connect_tcp", network.connect_tcp)
    monkeypatch.setattr(Dialer, "_wrap_in_tls", network.wrap_in_tls)
    return network


def in_tunnel(host):
    return f"\r\nGET / HTTP/1.1\r\nHost: {host}\r\nX-Key: {PLACEHOLDER}\r\n\r\n"


@pytest.mark.parametrize(
    ("line", "port", "tls"),
    [
        ("GET http://a.test", 80, False),
        ("GET HTTPS://a.test/", 443, True),
        ("GET http://a.test:443/", 443, False),
        ("CONNECT a.test", 443, False),
        ("DIRECT a.test:80", 80, False),
    ],
)
async def test_the_port_and_tls_follow_from_the_request(net, line, port, tls):
    await net.ask(line, network=["a.test"])
    assert net.dialled == [(PUBLIC, port)]
    assert bool(net.verified) == tls
    assert not net.dialled_inside


@pytest.mark.parametrize("method", ["COPY", "GET", "PUT"])
async def test_any_other_method_is_forwarded_with_a_path(net, method):
    await net.ask(f"{method} http://a.test?q", network=["a.test"])
    assert net.server.heard.startswith(f"{method} /?q HTTP/1.1\r\nHost: a.test\r\n".encode())


@pytest.mark.parametrize(
    ("line", "rest"), [("GET /", "\r\n"), ("CONNECT a.test", "Content-Length: 1\r\n\r\nx"), ("CONNECT *", "\r\n")]
)
async def test_a_malformed_request_dials_nothing(net, line, rest):
    assert (await net.ask(line, rest, network=["*"])).startswith(b"HTTP/1.1 400")
    assert not net.dialled


async def test_the_report_of_a_lookup_is_denied_and_gets_no_reply(net):
    assert await net.ask("LOOKUP b.test", network=["a.test"]) == b""
    [decision] = net.decisions
    assert (decision.host, decision.allowed) == ("b.test", False)
    assert not net.lookups


async def test_only_checked_addresses_are_dialled_and_at_most_eight(net):
    public = [f"93.184.215.{number}" for number in range(1, 11)]
    net.addresses = ["10.0.0.1", public[0], *public]
    net.unreachable = set(public)
    assert (await net.ask("CONNECT a.test", network=["a.test"])).startswith(b"HTTP/1.1 502")
    assert net.dialled == [(address, 443) for address in public[:8]]


async def test_dialling_stops_at_the_first_address_that_answers(net):
    net.addresses = ["93.184.215.1", "93.184.215.2", "93.184.215.3"]
    net.unreachable = {"93.184.215.1"}
    assert (await net.ask("CONNECT a.test", network=["a.test"])).startswith(b"HTTP/1.1 200")
    assert net.dialled == [("93.184.215.1", 443), ("93.184.215.2", 443)]


@pytest.mark.parametrize(("addresses", "cause"), [(None, b"no such name"), ([], b"has no address")])
async def test_a_name_without_an_address_fails(net, addresses, cause):
    net.addresses = addresses
    assert cause in await net.ask("CONNECT a.test", network=["a.test"])
    assert not net.dialled


@pytest.mark.parametrize(
    ("host", "address", "lookups"),
    [
        ("localhost", "127.0.0.1", []),
        (PUBLIC, PUBLIC, []),
        ("a.test", PUBLIC, ["a.test"]),
        ("z.test", PUBLIC, ["z.test"]),
    ],
)
async def test_only_names_other_than_localhost_are_looked_up(net, host, address, lookups):
    await net.ask(f"CONNECT {host}", network=[host])
    assert (net.lookups, net.dialled) == (lookups, [(address, 443)])


async def test_an_upstream_proxy_gets_a_name_that_the_host_cannot_resolve(net):
    net.addresses = None
    await net.ask("GET http://a.test/", network=["a.test"], upstream_proxy=UPSTREAM)
    assert net.dialled == [("proxy.test", 3128)]
    assert net.server.heard.startswith(b"GET http://a.test/ ")
    assert b"Proxy-Authorization" in net.server.heard


async def test_a_tunnel_through_an_upstream_proxy_starts_with_connect(net):
    await net.ask("CONNECT a.test", network=["a.test"], upstream_proxy="http://proxy.test")
    assert net.dialled == [("proxy.test", 80)]
    assert net.server.heard == b"CONNECT a.test:443 HTTP/1.1\r\nhost: a.test:443\r\n\r\n"


async def test_loopback_passes_by_an_upstream_proxy_and_never_gets_its_password(net):
    await net.ask("GET http://localhost:8000/", network=["localhost:8000"], upstream_proxy=UPSTREAM)
    assert net.dialled == [("127.0.0.1", 8000)]
    assert b"Proxy-Authorization" not in net.server.heard


@pytest.mark.parametrize(("asked", "dialled"), [(80, 443), (79, 79), (8080, 8080)])
async def test_a_request_with_a_secret_goes_on_over_tls(net, asked, dialled):
    secrets = {"T": {**SECRET, "hosts": ["a.test"]}}
    await net.ask(f"GET http://a.test:{asked}/", network=[f"a.test:{dialled}"], secrets=secrets)
    assert net.dialled == [(PUBLIC, dialled)]
    assert net.verified == [f"a.test:{dialled}"]
    assert b"X-Key: made-up" in net.server.heard


@pytest.mark.parametrize("line", ["GET http://localhost:8000/", "CONNECT localhost:8000", "DIRECT localhost:8000"])
async def test_a_gateway_on_loopback_gets_its_secret_without_tls(net, line):
    secret = {**SECRET, "hosts": ["localhost:8000"], "https": True, "url_from_env": "URL"}
    policy = {"network": ["localhost:8000"], "secrets": {"T": secret}, "env": {"URL": "http://localhost:8000"}}
    await net.ask(line, in_tunnel("localhost:8000"), **policy)
    assert b"X-Key: made-up" in net.server.heard
    assert not net.verified


@pytest.mark.parametrize(
    ("method", "host", "https"),
    [
        ("CONNECT", "a.test", True),
        ("DIRECT", "a.test", True),
        ("CONNECT", "localhost", True),
        ("CONNECT", "localhost", False),
    ],
)
async def test_plain_http_in_a_tunnel_gets_no_secret(net, method, host, https):
    secrets = {"T": {**SECRET, "hosts": [host], "https": https}}
    await net.ask(f"{method} {host}:80", in_tunnel(host), network=[host], secrets=secrets)
    assert PLACEHOLDER.encode() in net.server.heard
    assert b"made-up" not in net.server.heard


@pytest.mark.parametrize("https", [False, True])
async def test_a_direct_request_to_loopback_gets_its_secret_over_tls(net, https):
    secrets = {"T": {**SECRET, "hosts": ["localhost"], "https": https}}
    await net.ask("DIRECT localhost:8443", in_tunnel("localhost"), network=["localhost:8443"], secrets=secrets)
    assert net.verified == ["localhost:8443"]
    assert b"X-Key: made-up" in net.server.heard


@pytest.mark.parametrize(
    ("line", "addresses"),
    [("GET http://localhost:9000/", ["127.0.0.1", "::1"]), ("CONNECT 127.0.0.2:9000", ["127.0.0.2"])],
)
async def test_an_unlisted_loopback_port_is_the_sandboxs_own_and_gets_no_secret(net, line, addresses):
    net.listens_inside = True
    secrets = {"T": {**SECRET, "hosts": ["localhost"]}}
    assert (await net.ask(line, network=["localhost:8000"], secrets=secrets)).startswith(b"HTTP/1.1 200")
    assert net.dialled_inside == [(addresses, 9000)]
    assert b"made-up" not in net.server.heard
    assert not (net.dialled or net.verified)


@pytest.mark.parametrize("line", ["GET http://localhost:9000/", "CONNECT localhost:9000", "CONNECT localhost:443"])
async def test_the_hosts_loopback_does_not_stand_in_for_a_missing_server_inside(net, line):
    assert (await net.ask(line, network=["*", "localhost:8000"])).startswith(b"HTTP/1.1 403")
    assert not net.dialled


async def test_a_broken_response_is_explained_without_quoting_it(net):
    net.server = Peer(b"made-up\r\n\r\n")
    heard = await net.ask("GET http://a.test/", network=["a.test"])
    assert heard.startswith(b"HTTP/1.1 502") and b"broke off" in heard
    assert b"made-up" not in heard


async def test_a_response_that_breaks_off_later_is_only_cut_short(net):
    net.server = Peer(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf")
    assert (await net.ask("GET http://a.test/", network=["a.test"])).endswith(b"\r\n\r\nhalf")
    assert [decision.notice for decision in net.decisions] == [None]


@pytest.mark.parametrize(("host", "dialled"), [("localhost", [("127.0.0.1", 8000)]), ("b.test", [])])
async def test_a_server_inside_never_answers_for_a_listed_port_or_another_host(net, host, dialled):
    net.listens_inside = True
    await net.ask(f"CONNECT {host}:8000", network=["localhost:8000"])
    assert net.dialled == dialled
    assert not net.dialled_inside


async def test_a_server_inside_gets_the_host_header_of_plain_http(net):
    net.listens_inside = True
    await net.ask("GET http://localhost/", network=["a.test"])
    assert b"\r\nHost: localhost\r\n" in net.server.heard

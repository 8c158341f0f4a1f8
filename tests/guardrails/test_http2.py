"""gRPC and HTTP/2 through a secret's host, with grpcio at both ends, and with curl against Node's server."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from random import Random

import anyio
import grpc
import pytest
from h2.config import H2Configuration
from h2.connection import H2Connection
from trio.testing import MockClock

from tests import support
from tests.guardrails.servers import PLACEHOLDER, TOKEN

FITTED = PLACEHOLDER[: len(TOKEN)]
CLIENT = """
import grpc, os, queue
channel = grpc.secure_channel(os.environ["HOST"], grpc.ssl_channel_credentials())
key = [("x-key", os.environ["KEY"])]
def call(name, message=b"", **options):
    return channel.unary_unary("/test/" + name)(message, metadata=key, timeout=60, **options)
def converse():
    questions = queue.Queue()
    return questions, channel.stream_stream("/test/converse")(iter(questions.get, None), metadata=key, timeout=60)
def log(*values):
    print(*values, file=open("log", "a"))
"""
NODE_SERVER = """
import {createSecureServer} from "node:http2";
import {readFileSync} from "node:fs";
import {gzipSync} from "node:zlib";
const pem = readFileSync(process.argv[2]);
const server = createSecureServer({key: pem, cert: pem, settings: {maxConcurrentStreams: 3}}, (request, response) => {
  console.log(request.headers["x-key"]);
  const said = `invalid key: ${request.headers["x-key"]}\\n`;
  if (request.url == "/mirror") return request.pipe(response);
  if (request.url == "/break") return response.write("start", () => request.stream.session.destroy());
  const body = request.url == "/gzip" ? gzipSync(said) : Buffer.from(said);
  if (request.url == "/gzip") response.setHeader("content-encoding", "gzip");
  response.setHeader("content-length", body.length);
  response.end(body);
});
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
"""


class Service(grpc.GenericRpcHandler):
    def __init__(self):
        self.keys = []
        self.cancelled = threading.Event()

    def service(self, details):
        self.keys.append(dict(details.invocation_metadata)["x-key"])
        name = details.method.rpartition("/")[2]
        if name == "converse":
            return grpc.stream_stream_rpc_method_handler(self.converse)
        return grpc.unary_unary_rpc_method_handler(getattr(self, name))

    def mirror(self, message, context):
        return message

    def echo(self, message, context):
        context.set_compression(grpc.Compression.Gzip if message else grpc.Compression.NoCompression)
        context.set_trailing_metadata([("x-echo", self.keys[-1])])
        return self.keys[-1].encode() + b" " * 1000

    def refuse(self, message, context):
        context.abort(grpc.StatusCode.UNAUTHENTICATED, f"invalid key: {self.keys[-1]}")

    def retire(self, message, context):
        self.server.stop(grace=60)
        return b""

    def converse(self, messages, context):
        context.add_callback(self.cancelled.set)
        yield from messages


@pytest.fixture
def service(certificate):
    service = Service()
    with ThreadPoolExecutor(8) as threads:
        service.server = grpc.server(threads, [service])
        pair = certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()
        service.port = service.server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
        service.server.start()
        yield service
        service.server.stop(None).wait()


@pytest.fixture
def run_client(service, open_keyed, workspace):
    """Runs a script after CLIENT, and returns the lines that it logged."""
    with open_keyed(service.port) as box:

        def run(script):
            done = box.run([sys.executable, "-c", CLIENT + script], timeout=120)
            assert done.exit_code == 0, done
            return (workspace / "log").read_text().splitlines()

        yield run


def test_calls_get_the_value_and_echoes_of_it_do_not_come_back(run_client, service):
    script = """
log(call("mirror", b"hello"))
for compressed in (b"", b"yes"):
    answer, details = channel.unary_unary("/test/echo").with_call(compressed, metadata=key)
    log(answer.decode().strip(), dict(details.trailing_metadata())["x-echo"])
try:
    call("refuse")
except grpc.RpcError as error:
    log(error.code().name, error.details())
"""
    echoed = f"{FITTED} {PLACEHOLDER}"
    assert run_client(script) == ["b'hello'", echoed, echoed, f"UNAUTHENTICATED invalid key: {PLACEHOLDER}"]
    assert service.keys == [TOKEN] * 4


def test_large_messages_and_more_calls_at_once_than_a_connection_has_streams(run_client):
    script = """
large = os.urandom(3_000_000)
log(call("mirror", large) == large, call("mirror", large, compression=grpc.Compression.Gzip) == large)
mirror = channel.unary_unary("/test/mirror")
calls = [mirror.future(b"%d" % number, metadata=key, timeout=100) for number in range(600)]
log([int(each.result()) for each in calls] == list(range(600)))
"""
    assert run_client(script) == ["True True", "True"]


def test_a_conversation_takes_turns_and_its_cancellation_reaches_the_server(run_client, service):
    script = f"""
questions, answers = converse()
for message in (b"one", b"{TOKEN[:6]}", b""):  # the second could be the start of the secret
    questions.put(message)
    log(next(answers) == message)
answers.cancel()
questions.put(None)
log(call("mirror", b"on") == b"on")
"""
    assert run_client(script) == ["True"] * 4 and service.cancelled.wait(30)


def test_an_open_call_finishes_on_a_connection_that_the_server_retires(run_client):
    script = """
questions, answers = converse()
questions.put(b"before")
log(next(answers))
call("retire")
for _ in range(20):
    questions.put(b"after")
    answer = next(answers)
questions.put(None)
log(answer, list(answers), answers.code().name)
"""
    assert run_client(script) == ["b'before'", "b'after' [] OK"]


@pytest.fixture
def node_server(certificate, tmp_path):
    support.require_program("node")
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    (tmp_path / "server.mjs").write_text(NODE_SERVER)
    command = ["node", tmp_path / "server.mjs", tmp_path / "server.pem"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            server.port = int(server.stdout.readline())
            yield server
        finally:
            server.terminate()


def test_curl_speaks_http2_and_each_request_is_checked(node_server, open_keyed, workspace):
    curl = 'curl -sS -H "X-Key: $KEY"'
    with open_keyed(node_server.port) as box:
        assert "another host" in box.run(f"{curl} -H Host:other.test $URL/").stdout
        assert "TRACE would echo" in box.run(f"{curl} -X TRACE $URL/").stdout
        done = box.run(f"{curl} --compressed -w '%{{http_version}}\\n' $URL/plain $URL/gzip >log")
        assert done.exit_code == 0 and (workspace / "log").read_text() == f"invalid key: {PLACEHOLDER}\n2\n" * 2
        assert "HTTP/2 200" in box.run(f"{curl} -I $URL/plain").stdout
        mirrored = f"head -c 5000000 /dev/urandom >sent && {curl} --data-binary @sent $URL/mirror | cmp - sent"
        assert box.run(mirrored).exit_code == 0
        # With --parallel, curl 7.88 sometimes sends on a connection of its own that it has not finished opening.
        assert box.run(f'{curl} "$URL/[1-20]"').stdout.count("invalid key") == 20
        assert box.run(f"{curl} $URL/break").exit_code != 0
    node_server.terminate()
    assert node_server.stdout.read().split() == [TOKEN] * 25


def recorded_exchange():
    """What a client and a server send for two requests."""
    client, server = (H2Connection(H2Configuration(client_side=side)) for side in (True, False))
    client.initiate_connection()
    server.initiate_connection()
    for number in (1, 3):
        head = {":method": "POST", ":scheme": "https", ":authority": "a.test", ":path": "/", "x-key": PLACEHOLDER}
        client.send_headers(number, list(head.items()))
        client.send_data(number, b"question", end_stream=True)
    server.receive_data(asked := client.data_to_send())
    for number, header in ((1, ("content-type", "application/grpc")), (3, ("content-length", str(len(TOKEN) + 5)))):
        server.send_headers(number, [(":status", "200"), header])
        server.send_data(number, len(TOKEN).to_bytes(5) + TOKEN.encode())
        server.send_headers(number, [("x-trailer", "last")], end_stream=True)
    return asked, server.data_to_send()


class Peer:
    """Says its piece once it may, and then hangs up or listens."""

    def __init__(self, piece, *, is_server):
        self.piece, self.is_server, self.heard = piece, is_server, b""

    async def receive(self, max_bytes):
        if self.is_server:
            await anyio.wait_all_tasks_blocked()
        if not self.piece:
            if not self.is_server:
                await anyio.sleep_forever()
            raise anyio.EndOfStream
        piece, self.piece = self.piece, b""
        return piece

    async def send(self, data):
        self.heard += data


def test_damaged_frames_end_only_their_connection_and_free_its_streams():
    from sandbox._guardrails.credentials import Credentials
    from sandbox._guardrails.http2 import Http2Relay
    from sandbox._guardrails.interception import Interception
    from sandbox._guardrails.targets import Target
    from sandbox._policy.network import Secret

    secret = Secret(from_env="V", hosts=("a.test",), header="X-Key: {value}", https=True)
    credentials = Credentials({"KEY": secret}, {"KEY": TOKEN})

    async def ignore(notice):
        return "refused"

    async def relay(asked, answered):
        client, server = Peer(bytes(asked), is_server=False), Peer(bytes(answered), is_server=True)
        slots = anyio.Semaphore(4)
        await Http2Relay(client, server, Interception(Target("a.test", 443), credentials, ignore), ignore, slots).run()
        assert slots.value == 4
        return client.heard

    async def main():
        heard = await relay(*recorded_exchange())
        assert PLACEHOLDER.encode() in heard and TOKEN.encode() not in heard
        random = Random(1)
        for _ in range(300):
            sides = [bytearray(each) for each in recorded_exchange()]
            damaged = random.choice(sides)
            damaged[random.randrange(len(damaged))] = random.choice([0, 1, 3, 4, 7, 8, random.randrange(256)])
            await relay(*sides)

    # A peer may rightly wait for ever, for a window that was damaged. The clock jumps to the idle limit then.
    anyio.run(main, backend="trio", backend_options={"clock": MockClock(autojump_threshold=0.001)})

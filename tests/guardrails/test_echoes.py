"""A host that echoes its secret does not hand it to the sandbox. Files are checked, since results are redacted."""

import base64
import gzip
import sys
import threading
import zlib

import pytest

from tests.guardrails.echoing import NOISE, STORED, STORED_LONG, echoing_server, server_context
from tests.guardrails.servers import PLACEHOLDER, TOKEN

CURL = 'curl -sS -H "X-Key: $KEY"'
SAID = f"invalid key: {PLACEHOLDER}\n"


@pytest.fixture
def echoing(certificate):
    with echoing_server(server_context(certificate)) as server:
        yield server


@pytest.fixture
def box(echoing, open_keyed):
    with open_keyed(echoing.server_port) as opened:
        yield opened


@pytest.mark.parametrize("url", ["$URL", "http://$HOST"])
def test_the_placeholder_comes_back_however_the_answer_is_framed(box, echoing, workspace, url):
    ways = ["plain", "until_closed", "chunks", "gzip", "gzip_members", "gzip_chunks", "deflate"]
    for way in ways:
        done = box.run(f"{CURL} --compressed {url}/{way} >log")
        assert (way, done.exit_code, (workspace / "log").read_text()) == (way, 0, SAID)
    assert [headers["X-Key"] for _, headers in echoing.requests] == [TOKEN] * len(ways)


def test_headers_trailers_and_encoded_forms_are_covered(box, workspace):
    assert box.run(f"{CURL} -D head $URL/head && {CURL} $URL/encoded >encoded").exit_code == 0
    head = (workspace / "head").read_text()
    assert TOKEN not in head and head.count(PLACEHOLDER) == 5
    assert base64.b64encode(TOKEN.encode()) not in (workspace / "encoded").read_bytes()


def test_a_compressed_stream_is_not_held_up(box, echoing):
    job = box.start(f"{CURL} -N --compressed $URL/gzip_events")
    assert job.read(wait=30).text == SAID
    echoing.may_go_on.set()
    assert job.wait(30) == 0 and job.read().text == SAID + "last\n"


def test_a_long_answer_keeps_its_length(box, workspace):
    assert box.run(f"{CURL} -D head $URL/long >log").exit_code == 0
    expected = NOISE + f"invalid key: {PLACEHOLDER[: len(TOKEN)]}\n".encode() + NOISE
    assert (workspace / "log").read_bytes() == expected
    assert f"Content-Length: {len(expected)}" in (workspace / "head").read_text()


def test_compressed_files_without_the_secret_pass_byte_for_byte(box, workspace):
    assert box.run(f"{CURL} $URL/stored -o short $URL/stored_long -o long").exit_code == 0
    assert (workspace / "short").read_bytes() == STORED and (workspace / "long").read_bytes() == STORED_LONG


def test_a_long_compressed_answer_is_cut_off_before_the_secret(box, workspace):
    done = box.run(f"{CURL} $URL/long_gzip >log")
    assert done.exit_code != 0 and "cut off" in done.notices[0]
    assert NOISE.startswith(zlib.decompressobj(31).decompress((workspace / "log").read_bytes())[: len(NOISE)])
    assert TOKEN[:4].encode() not in zlib.decompressobj(31).decompress((workspace / "log").read_bytes())


def test_only_searchable_compression_is_asked_for_or_let_in(box, echoing):
    done = box.run(f"{CURL} -H 'Accept-Encoding: br, gzip;q=0.5, zstd' $URL/unasked")
    assert echoing.requests[0][1]["Accept-Encoding"] == "gzip;q=0.5"
    assert "compressed as 'br'" in done.stdout and TOKEN[::-1] not in done.stdout


def test_a_stand_in_that_is_an_ordinary_word_is_left_in_answers(echoing, open_keyed, workspace, monkeypatch):
    monkeypatch.setenv("MADE_UP", "invalid")
    with open_keyed(echoing.server_port) as box:
        box.run(f"{CURL} $URL/plain >log")
    assert (workspace / "log").read_text() == "invalid key: invalid\n"


def test_websocket_messages_are_covered(certificate, open_keyed, workspace):
    from websockets.sync.server import serve

    def talk(connection):
        key = connection.request.headers["X-Key"]
        connection.send(["invalid key: " + key[:5], key[5:] + "\n"])
        connection.send(b"\0" * 70_000 + key.encode())
        connection.send(key[:3])  # it could be the start of the secret, and must not wait for more
        connection.send(connection.recv())
        connection.close(4000, key)

    client = """
import os
from websockets.sync.client import connect
with connect("wss://" + os.environ["HOST"], additional_headers={"X-Key": os.environ["KEY"]}) as server:
    heard = [server.recv(), server.recv()[70_000:], server.recv()]
    server.send("again")
    heard.append(server.recv())
    try:
        server.recv()
    except Exception as closed:
        heard.append(closed.rcvd.reason)
open("log", "w").write(repr(heard))
"""
    with serve(talk, "127.0.0.1", 0, ssl=server_context(certificate)) as server:
        threading.Thread(target=server.serve_forever).start()
        with open_keyed(server.socket.getsockname()[1]) as box:
            done = box.run([sys.executable, "-c", client], timeout=60)
    assert done.exit_code == 0, done
    fitted = PLACEHOLDER[: len(TOKEN)]
    assert (workspace / "log").read_text() == repr([SAID, fitted.encode(), TOKEN[:3], "again", fitted])


@pytest.mark.anyio
@pytest.mark.parametrize("size", [1, 7, 1000])
async def test_grpc_messages_are_read_however_they_are_split(size):
    from sandbox._guardrails.responses import ResponseRedactor

    def enveloped(message, flags=0):
        return bytes([flags]) + len(message).to_bytes(4) + message

    class Pipe:
        def __init__(self, data):
            self.pieces = [data[start : start + size] for start in range(0, len(data), size)]
            self.written = b""

        async def read(self):
            return self.pieces.pop(0) if self.pieces else b""

        async def start(self, headers):
            pass

        async def write(self, data):
            self.written += data

    key, fitted = TOKEN.encode(), PLACEHOLDER[: len(TOKEN)].encode()
    pipe = Pipe(enveloped(key) + enveloped(b"") + enveloped(gzip.compress(b"<%s>" % key), 1) + enveloped(key[:5]))
    headers = [(b"content-type", b"application/grpc+proto"), (b"grpc-encoding", b"gzip")]
    await ResponseRedactor({"KEY": TOKEN}).pass_on(200, headers, pipe, pipe)
    assert pipe.written == enveloped(fitted) + enveloped(b"") + enveloped(b"<%s>" % fitted) + enveloped(key[:5])

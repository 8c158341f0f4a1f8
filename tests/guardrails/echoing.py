"""A server that answers with the key that it was sent, in the ways that real ones frame and compress answers."""

import base64
import gzip
import json
import ssl
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random

NOISE = Random(1).randbytes(1_500_000)  # too long to be collected, even when it is compressed
STORED = gzip.compress(b"a stored file\n" * 100, mtime=1)
STORED_LONG = gzip.compress(NOISE, 1, mtime=1)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def setup(self):
        self.protocol_version = self.server.version
        super().setup()

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        self.said = f"invalid key: {self.headers['X-Key']}\n".encode()
        getattr(self, "_" + self.path.split("/")[1].partition("?")[0])()

    def _send(self, body, status=200, **headers):
        self._start(status, Content_Length=len(body), **headers)
        self.wfile.write(body)

    def _start(self, status=200, reason=None, **headers):
        self.send_response(status, reason)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def _send_byte_by_byte(self, body, trailers=b"", **headers):
        self._start(Transfer_Encoding="chunked", **headers)
        for byte in body:
            self.wfile.write(b"1\r\n%c\r\n" % byte)
        self.wfile.write(b"0\r\n" + trailers + b"\r\n")

    def _plain(self):
        self._send(self.said, 401)

    def _until_closed(self):
        self._start(Connection="close")
        self.wfile.write(self.said)

    def _chunks(self):
        self._send_byte_by_byte(self.said)

    def _gzip(self):
        self._send(gzip.compress(self.said), Content_Encoding="gzip")

    def _gzip_members(self):
        self._send(gzip.compress(self.said[:20]) + gzip.compress(self.said[20:]), Content_Encoding="gzip")

    def _gzip_chunks(self):
        self._send_byte_by_byte(gzip.compress(self.said), Content_Encoding="gzip")

    def _deflate(self):
        self._send(zlib.compress(self.said), Content_Encoding="deflate")

    def _head(self):
        key = self.headers["X-Key"]
        self.wfile.write(f"HTTP/1.1 103 {key}\r\nLink: {key}\r\n\r\n".encode())
        self._start(401, key, X_Echo=key, Transfer_Encoding="chunked")
        self.wfile.write(f"0\r\nX-Trailer: {key}\r\n\r\n".encode())

    def _encoded(self):
        self._send(json.dumps(base64.b64encode(b"me:" + self.headers["X-Key"].encode()).decode()).encode())

    def _long(self):
        self._send(NOISE + self.said + NOISE)

    def _long_gzip(self):
        self._send(gzip.compress(NOISE + self.said + NOISE, 1), Content_Encoding="gzip")

    def _unasked(self):
        self._send(self.said[::-1], Content_Encoding="br")

    def _stored(self):
        self._send(STORED, Content_Encoding="gzip")

    def _stored_long(self):
        self._send(STORED_LONG, Content_Encoding="gzip")

    def _gzip_events(self):
        """The second event waits for the test."""
        self._start(Transfer_Encoding="chunked", Content_Encoding="gzip")
        packer = zlib.compressobj(wbits=31)
        first = packer.compress(self.said) + packer.flush(zlib.Z_SYNC_FLUSH)
        self.wfile.write(b"%x\r\n%s\r\n" % (len(first), first))
        self.server.may_go_on.wait(60)
        last = packer.compress(b"last\n") + packer.flush()
        self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(last), last))


class _Server(ThreadingHTTPServer):
    def handle_error(self, request, address):
        pass  # clients that are cut off are part of the tests


def server_context(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate.configure_cert(context)
    return context


@contextmanager
def echoing_server(context=None, version="HTTP/1.1"):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.version, server.requests, server.may_go_on = version, [], threading.Event()
        if context is not None:
            server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.may_go_on.set()
            server.shutdown()
            thread.join()

"""Loopback servers for the proxy to reach."""

import ssl
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "made-up-0123456789abcdef"
PLACEHOLDER = "sandbox-placeholder-for-key-key"
PIP = "python3 pip.whl/pip --disable-pip-version-check --no-cache-dir --retries 0"


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=server.directory)

    def log_message(self, *arguments):
        pass

    def parse_request(self):
        if parsed := super().parse_request():
            self.server.requests.append((self.requestline, self.headers))
            self.server.clients.add(self.client_address)
        return parsed

    def do_GET(self):
        if self.path == "/echo":
            self._answer(200, str(self.headers).encode())
        elif self.path == "/stream":  # the second piece waits for the test
            self.send_response(200)
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            self.wfile.write(b"6\r\nfirst\n\r\n")
            self.server.may_go_on.wait(60)
            self.wfile.write(b"5\r\nlast\n\r\n0\r\n\r\n")
        elif self.headers["Upgrade"] == "websocket":  # echoes one line
            self.wfile.write(b"HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\nready\n")
            self.wfile.write(self.rfile.readline().upper())
            self.close_connection = True
        elif self.path.startswith("/redirect?"):
            self._answer(302, b"", Location=self.path.partition("?")[2])
        else:
            super().do_GET()

    def do_POST(self):
        self._answer(200, self.rfile.read(int(self.headers["Content-Length"])))

    def _answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


class _Server(ThreadingHTTPServer):
    def handle_error(self, request, address):
        pass  # clients that hang up or refuse the certificate are part of the tests


@contextmanager
def web_server(directory, certificate=None):
    """Serves `directory`, over TLS if there is a certificate, and keeps each request's line and headers."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.directory, server.requests, server.clients = directory, [], set()
        server.may_go_on = threading.Event()
        if certificate is not None:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            certificate.configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()

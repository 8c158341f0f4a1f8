"""Loopback servers for the proxy to reach."""

import ssl
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=server.directory)

    def log_message(self, *arguments):
        pass

    def parse_request(self):
        if parsed := super().parse_request():
            self.server.requests.append((self.requestline, self.headers))
        return parsed

    def do_GET(self):
        if self.path == "/echo":
            self._answer(200, str(self.headers).encode())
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
        server.directory, server.requests = directory, []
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

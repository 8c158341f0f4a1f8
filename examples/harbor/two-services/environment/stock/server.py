"""Keeps one number."""

from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer


class Stock(BaseHTTPRequestHandler):
    lamps = 7

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(str(Stock.lamps).encode())

    def do_PUT(self):
        Stock.lamps = int(self.rfile.read(int(self.headers["Content-Length"])))
        self.do_GET()


TCPServer(("", 8000), Stock).serve_forever()

"""What ending TLS for a secret costs, beside a plain tunnel to the same server. It needs curl."""

import argparse
import os
import ssl
import statistics
import subprocess
import sys
import tempfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme

from sandbox import SandboxPolicy, SyncSandbox

MEGABYTES, REQUESTS, ROUNDS = 200, 200, 5


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self) -> None:
        pieces = [bytes(10**6)] * MEGABYTES if self.path == "/large" else [b"{}"]
        self.send_response(200)
        self.send_header("Content-Length", str(sum(map(len, pieces))))
        self.end_headers()
        self.wfile.writelines(pieces)


def serve(bundle: str) -> None:
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(bundle)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    print(server.server_port, flush=True)
    server.serve_forever()


def measure(workspace: str, policy: SandboxPolicy, host: str) -> None:
    secret = {"from_env": "MADE_UP", "hosts": [host], "header": "X-Key: {value}", "https": True}
    curl = f'curl -fsS -H "X-Key: $KEY" -o /dev/null https://{host}'
    with (
        SyncSandbox(workspace, policy) as plain,
        SyncSandbox(workspace, policy.replace(secrets={"KEY": secret})) as ended,
    ):
        boxes = {"A plain tunnel": plain, "TLS ended": ended}
        first, kept, speeds = ({name: [] for name in boxes} for _ in range(3))
        for _ in range(ROUNDS):
            for name, box in boxes.items():
                times = box.run(f"{curl}/[1-{REQUESTS}] -w '%{{time_total}} '").stdout.split()
                first[name].append(float(times[0]))
                kept[name] += map(float, times[1:])
                speeds[name].append(float(box.run(f"{curl}/large -w '%{{speed_download}}'").stdout))
    print(f"| | First request, ms | On a kept connection, ms (p99) | {MEGABYTES} MB, MB/s |\n|---|---|---|---|")
    for name in boxes:
        median, p99 = statistics.median(kept[name]), statistics.quantiles(kept[name], n=100)[-1]
        opening, speed = statistics.median(first[name]), statistics.median(speeds[name])
        print(f"| {name} | {opening * 1000:.0f} | {median * 1000:.2f} ({p99 * 1000:.2f}) | {speed / 1e6:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", help="measure in a container of this image, not under bubblewrap")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(arguments.serve)
    with tempfile.TemporaryDirectory() as workspace, tempfile.NamedTemporaryFile() as bundle:
        os.environ |= {"SSL_CERT_FILE": bundle.name, "MADE_UP": "made-up-key"}
        command = [sys.executable, __file__, "--serve", bundle.name]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
            try:
                host = f"localhost:{int(server.stdout.readline())}"
                measure(
                    workspace,
                    SandboxPolicy(network=[host], inherit_settings=True, container={"image": arguments.image}),
                    host,
                )
            finally:
                server.terminate()


if __name__ == "__main__":
    main()

"""The sandbox's own loopback, the host's, and who may use a port that leads from one to the other."""

import os
import socket
import subprocess
import sys

import pytest

from sandbox import SyncSandbox
from tests import support
from tests.guardrails.servers import web_server


def start_own_server(box):
    job = box.start("python3 -um http.server --bind 0.0.0.0 3000")
    support.wait_until(lambda: "Serving" in job.read(wait=1).text)


@pytest.mark.parametrize("entry", ["localhost", "127.0.0.1", "127.0.0.0/8"])
def test_its_own_servers_answer_beside_an_allowed_port_of_the_host(confined, workspace, site, entry):
    (workspace / "own.txt").write_text("own\n")
    with web_server(site) as allowed, web_server(site) as other:
        with SyncSandbox(workspace, confined.replace(network=[f"{entry}:{allowed.server_port}"])) as box:
            start_own_server(box)
            own = "localhost:3000/own.txt 127.0.0.1:3000/own.txt"
            done = box.run(f"curl -sS {own} 0.0.0.0:3000/own.txt")
            assert (done.stdout, done.notices) == ("own\n" * 3, ())
            # As a program that ignores no_proxy.
            done = box.run(f"curl -sS --noproxy '' {own}; curl -sS --noproxy '' --proxytunnel {own}")
            assert (done.stdout, done.notices) == ("own\n" * 4, ())

            port = allowed.server_port
            assert box.run(f"curl -sS localhost:{port}/hello.txt 127.0.0.1:{port}/hello.txt").stdout == "hello\n" * 2
            closed = f"localhost:{other.server_port}/hello.txt"
            assert box.run(f"curl -sS {closed}").exit_code == 7
            assert "not on the allow-list" in box.run(f"curl -sS --noproxy '' {closed}").stdout
        assert not other.requests


def test_names_from_the_hosts_file(workspace, site, tmp_path):
    support.require("bubblewrap")
    (tmp_path / "hosts").write_text("127.0.0.1 localhost db.test db own.test # db\n192.0.2.1 unlisted.test\n")
    script = """
import socket, sys
for name in ("db.test", "db"):
    with socket.create_connection((name, int(sys.argv[1]))) as server:
        server.sendall(b"GET /hello.txt HTTP/1.0\\r\\n\\r\\n")
        print(server.makefile().read().split()[-1])
print(socket.gethostbyname("own.test"), socket.gethostbyname("localhost"), "unlisted" in open("/etc/hosts").read())
"""
    with web_server(site) as server:
        port = server.server_port
        flags = [f"--allow-host={each}" for each in (f"db.test:{port}", f"db:{port}", "127.0.0.0/8")]
        with_hosts = ["bwrap", "--dev-bind", "/", "/", "--ro-bind", tmp_path / "hosts", "/etc/hosts"]
        command = [sys.executable, "-m", "sandbox", "run", *flags, "--", "python3", "-c", script, str(port)]
        done = subprocess.run([*with_hosts, *command], cwd=workspace, capture_output=True, text=True)
    assert done.stdout == "hello\nhello\n127.0.0.1 127.0.0.1 False\n", done.stderr


def test_a_forwarded_port_refuses_other_users(workspace, site, caplog):
    if os.geteuid() != 0:
        support.missing("the right to act as another user")

    def fetch(url, **user):
        command = ["curl", "-qs", "--noproxy", "*", f"{url}/hello.txt"]
        return subprocess.run(command, cwd="/", capture_output=True, text=True, **user).stdout

    (workspace / "hello.txt").write_text("private\n")
    with web_server(site) as unguarded, SyncSandbox(workspace, support.policy_for("bubblewrap")) as box:
        start_own_server(box)
        forward = box.forward(3000)
        assert fetch(f"http://127.0.0.1:{unguarded.server_port}", user=65534) == "hello\n"
        assert fetch(forward.url, user=65534) == ""
        assert fetch(forward.url) == "private\n"
    assert "refused user 65534" in caplog.text


@pytest.mark.parametrize("way", ["owner_of", "_search_table"])
@pytest.mark.parametrize("address", ["127.0.0.1", "::ffff:127.0.0.1"])
def test_the_owner_of_a_connection_is_known_until_it_is_closed(way, address):
    from sandbox._commands import socket_owners

    look_up = getattr(socket_owners, way)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        here = listener.getsockname()
        with socket.create_connection((address, here[1])) as client:
            accepted, there = listener.accept()
            client.shutdown(socket.SHUT_WR)
            assert look_up(there, here) == os.geteuid()
        with accepted:
            assert look_up(there, here) is None  # the kernel now says that root has it
        assert look_up(here, ("127.0.0.1", 1)) is None  # and here it would describe the listener

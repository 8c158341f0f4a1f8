"""Runs other people's clients in a network namespace whose only way out is one port of the loopback."""

import ctypes
import os
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tests import support

RIG, HERE = support.RIGS / "e2b", Path(__file__).parent
PROGRAMS = ("blocking.py", "awaiting.py", "program.mjs")
_NEW_NETWORK = 0x40000000


def _copy(source, sink):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _carry(listener, port):
    with suppress(OSError):
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for pair in (ends, ends[::-1]):
                pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=_copy, args=pair, daemon=True).start()


def _unshared(port):
    """The namespace is this thread's alone, and that of the processes which it starts."""
    assert ctypes.CDLL(None).unshare(_NEW_NETWORK) == 0
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    return socket.create_server(("127.0.0.1", port))


def run_isolated(command, port, environment=None):
    if os.geteuid():
        support.missing("root, for a network namespace")
    with ThreadPoolExecutor(1) as inside, inside.submit(_unshared, port).result() as listener:
        threading.Thread(target=_carry, args=(listener, port), daemon=True).start()
        options = {"env": environment, "capture_output": True, "text": True, "timeout": 170}
        try:
            return inside.submit(subprocess.run, command, **options).result()
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def run_program(name, port, token, directory, *arguments):
    if not (RIG / "installed").exists():
        support.missing("E2B's SDKs (.ci/rigs/e2b installs them)")
    if not (directory / "node_modules").exists():
        (directory / "node_modules").symlink_to(RIG / "node_modules")
    command = [RIG / "python/bin/python" if name.endswith(".py") else "node", shutil.copy(HERE / name, directory)]
    url = f"http://127.0.0.1:{port}"
    environment = {"PATH": os.environ["PATH"], "E2B_API_KEY": token, "E2B_API_URL": url, "E2B_SANDBOX_URL": url}
    done = run_isolated([*command, *arguments], port, environment)
    assert (done.returncode, done.stdout[-5:]) == (0, "done\n"), done.stdout[-2000:] + done.stderr[-4000:]

"""Waits until an image's entrypoint has done its work, and prints the variables that it has exported.

The entrypoint is given `SCRIPT` as its command. Reaching that is the sign that it is done. This module runs as a
program of its own, with the variables that the entrypoint started with, so it can tell which are new.
"""

import os
import sys
import time

SCRIPT_NAME = "idle"  # In the kit. It is one word, so that no quoting of the entrypoint's can break it.
_REPORT = "/dev/shm/.sandbox-entrypoint"
_END = b"\0end\0"
# It stays alive, since many entrypoints stop their services when the command ends.
SCRIPT = f"""#!/bin/sh
{{ cat /proc/$$/environ; printf '\\000end\\000'; }} >{_REPORT}
exec sleep 2147483647
"""
MAX_BYTES = 100_000
_POLL_SECONDS = 0.01
_UNSEEN_SECONDS = 1.0  # The entrypoint may still be on its way to its first exec.
# These describe the entrypoint's own shell.
_LEFT_OUT = (b"_", b"SHLVL", b"PWD", b"OLDPWD")


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_BYTES)
    except OSError:
        return b""


def _is_an_argument(script: bytes) -> bool:
    """An entrypoint that has replaced itself with a server, and dropped its arguments, will never run them."""
    processes = [name for name in os.listdir("/proc") if name.isdigit()]
    return any(script in _read(f"/proc/{pid}/cmdline") for pid in processes)


def main() -> None:
    """The host ends it if the wait is too long."""
    script = os.fsencode(f"{sys.argv[1]}/{SCRIPT_NAME}")
    last_seen = time.monotonic()
    while not (report := _read(_REPORT)).endswith(_END):
        if len(report) == MAX_BYTES:
            os.unlink(_REPORT)
            raise SystemExit(1)
        if _is_an_argument(script):
            last_seen = time.monotonic()
        elif time.monotonic() > last_seen + _UNSEEN_SECONDS:
            return
        time.sleep(_POLL_SECONDS)
    os.unlink(_REPORT)
    before = set(_read("/proc/self/environ").split(b"\0"))
    for entry in report.removesuffix(_END).split(b"\0"):
        name, equals, _ = entry.partition(b"=")
        if equals and entry not in before and name not in _LEFT_OUT:
            sys.stdout.buffer.write(entry + b"\0")

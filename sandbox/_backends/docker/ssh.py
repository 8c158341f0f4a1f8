"""An engine on another machine, through one ssh connection that forwards its socket and ends with this process."""

import atexit
import os
import select
import shutil
import subprocess
import tempfile
from contextlib import suppress
from urllib.parse import urlsplit

from ..._base.errors import BackendError
from ..._base.text import printable

_CONNECT_SECONDS = 60
_tunnels: dict[str, tuple[str, "subprocess.Popen[bytes]"]] = {}


def tunnel(url: str) -> str:
    """The local socket for ssh://[USER@]HOST[:PORT][/SOCKET]. A connection that has ended is made again."""
    path, process = _tunnels.get(url) or (_new_socket(), None)
    if process is None or process.poll() is not None:
        _tunnels[url] = path, _connect(url, path)
    return path


def keep_tunnels_open() -> None:
    for url in _tunnels:
        with suppress(BackendError):  # whoever uses that engine is told that it does not answer
            tunnel(url)


def _new_socket() -> str:
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="sandbox-ssh-"), ignore_errors=True)
    return f"{folder}/engine.sock"


def _connect(url: str, path: str) -> "subprocess.Popen[bytes]":
    options = ["BatchMode=yes", "ExitOnForwardFailure=yes", "StreamLocalBindUnlink=yes", "ServerAliveInterval=20"]
    try:
        parts = urlsplit(url)
        argv = ["ssh", "-T", *(f"-o{each}" for each in (*options, "ControlPath=none"))]
        argv += [f"-l{parts.username}"] * bool(parts.username) + [f"-p{parts.port}"] * bool(parts.port)
        argv += ["-L", f"{path}:{parts.path.rstrip('/') or '/var/run/docker.sock'}", "--", parts.hostname or ""]
        with tempfile.TemporaryFile() as complaints:
            pipe = subprocess.PIPE  # `cat` ends when our end of its input closes, however we do
            process = subprocess.Popen(
                [*argv, "echo; cat"], stdin=pipe, stdout=pipe, stderr=complaints, start_new_session=True
            )
            assert process.stdout is not None
            poller = select.poll()
            poller.register(process.stdout, select.POLLIN)
            if poller.poll(_CONNECT_SECONDS * 1000) and os.read(process.stdout.fileno(), 1):
                return process
            process.kill()
            process.communicate()
            why = os.pread(complaints.fileno(), 500, 0).decode(errors="replace").strip() or "no answer"
    except (OSError, ValueError) as error:
        why = str(error)
    raise BackendError(
        printable(
            f"The Docker engine cannot be reached over ssh ({why}). Check that ssh logs in there with no question."
        ),
        code="engine_unavailable",
    )

"""An engine on another machine, through one ssh connection that forwards its socket and ends with this process."""

import atexit
import os
import select
import shutil
import subprocess
import tempfile
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from ..._base.errors import BackendError
from ..._base.text import printable

_CONNECT_SECONDS = 60
_MAX_ERROR_BYTES = 500
_OPTIONS = (
    "BatchMode=yes",  # Nobody is there to answer a question.
    "ExitOnForwardFailure=yes",
    "StreamLocalBindUnlink=yes",  # A new connection takes over the socket of one that has ended.
    "ServerAliveInterval=20",
    "ControlPath=none",  # A shared connection would keep forwarding after this process has ended.
)
# `echo` tells us that the login has worked. `cat` ends when its input closes, however this process ends.
_REMOTE_COMMAND = "echo; cat"


class _Tunnel(NamedTuple):
    socket_path: str
    ssh: "subprocess.Popen[bytes]"


_tunnels: dict[str, _Tunnel] = {}  # By URL.


def tunnel(url: str) -> str:
    """The local socket for ssh://[USER@]HOST[:PORT][/SOCKET]. A connection that has ended is made again."""
    known = _tunnels.get(url)
    socket_path = known.socket_path if known else _new_socket_path()
    if known is None or known.ssh.poll() is not None:
        _tunnels[url] = _Tunnel(socket_path, _connect(url, socket_path))
    return socket_path


def keep_tunnels_open() -> None:
    for url in _tunnels:
        # The caller may want another engine. Whoever uses this one is told that it does not answer.
        with suppress(BackendError):
            tunnel(url)


def _new_socket_path() -> str:
    """The folder is closed to other users, since the socket gives control of the engine."""
    folder = tempfile.mkdtemp(prefix="sandbox-ssh-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return f"{folder}/engine.sock"


def _ssh_command(url: str, socket_path: str) -> list[str]:
    parts = urlsplit(url)
    argv = ["ssh", "-T"]
    argv += [f"-o{option}" for option in _OPTIONS]
    if parts.username:
        argv.append(f"-l{parts.username}")
    if parts.port:
        argv.append(f"-p{parts.port}")
    remote_socket = parts.path.rstrip("/") or "/var/run/docker.sock"
    argv += ["-L", f"{socket_path}:{remote_socket}"]
    # Without `--`, a host name that begins with a dash would be read as an option.
    return [*argv, "--", parts.hostname or "", _REMOTE_COMMAND]


def _connect(url: str, socket_path: str) -> "subprocess.Popen[bytes]":
    try:
        with tempfile.TemporaryFile() as stderr:
            ssh = subprocess.Popen(
                _ssh_command(url, socket_path),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=True,
            )
            if _wait_for_login(ssh):
                return ssh
            ssh.kill()
            ssh.communicate()
            message = os.pread(stderr.fileno(), _MAX_ERROR_BYTES, 0).decode(errors="replace")
            reason = message.strip() or "no answer"
    except (OSError, ValueError) as error:
        reason = str(error)
    raise BackendError(
        printable(
            f"The Docker engine cannot be reached over ssh ({reason}). Check that ssh logs in there with no question."
        ),
        code="engine_unavailable",
    )


def _wait_for_login(ssh: "subprocess.Popen[bytes]") -> bool:
    """Whether the remote command's first byte arrives in time."""
    assert ssh.stdout is not None
    poller = select.poll()
    poller.register(ssh.stdout, select.POLLIN)
    if not poller.poll(_CONNECT_SECONDS * 1000):
        return False
    return os.read(ssh.stdout.fileno(), 1) != b""

"""A person's agent and a git server, both OpenSSH's own, with keys that are made for one test."""

import getpass
import os
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests import support

SSHD = "/usr/sbin/sshd"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=60, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def new_key(path, comment="", kind="ed25519"):
    support.require_program("ssh-keygen")
    path.parent.mkdir(parents=True, exist_ok=True)
    run("ssh-keygen", "-q", "-N", "", "-t", kind, "-C", comment, "-f", path)
    return path


def public(key):
    return " ".join(Path(f"{key}.pub").read_text().split()[:2])


def fingerprint(key):
    return run("ssh-keygen", "-lf", f"{key}.pub").split()[1]


@contextmanager
def _running(command, is_ready):
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        try:
            support.wait_until(lambda: is_ready() or process.poll() is not None)
            assert process.poll() is None
            yield
        finally:
            process.terminate()


def _accepts(family, address):
    with socket.socket(family) as probe:
        return probe.connect_ex(address) == 0


@contextmanager
def agent(socket_path, *keys):
    support.require_program("ssh-agent")
    with _running(["ssh-agent", "-D", "-a", socket_path], lambda: _accepts(socket.AF_UNIX, str(socket_path))):
        run("ssh-add", *keys, env={**os.environ, "SSH_AUTH_SOCK": str(socket_path)})
        yield


@contextmanager
def server(folder, host_key, authorized, *settings):
    """Yields its port on the loopback. It lets this user in with those keys, and runs only git."""
    support.require_program(SSHD)
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # Only its service would make this.
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    lines = [
        f"ListenAddress 127.0.0.1:{port}",
        f"HostKey {host_key}",
        f"AuthorizedKeysFile {folder}/authorized_keys",
        f"AllowUsers {getpass.getuser()}",
        'ForceCommand git-shell -c "$SSH_ORIGINAL_COMMAND"',
        "AuthenticationMethods publickey",
        "DisableForwarding yes",
        "StrictModes no",
        "UsePAM yes",  # Without it, an account that has no password counts as locked.
        "PidFile none",
        *settings,
    ]
    keys = "".join(f"{public(key)}\n" for key in authorized)
    support.write_files(folder, {"sshd_config": "\n".join(lines), "authorized_keys": keys})
    command = [SSHD, "-D", "-f", folder / "sshd_config", "-E", folder / "log"]
    with _running(command, lambda: _accepts(socket.AF_INET, ("127.0.0.1", port))):
        yield port

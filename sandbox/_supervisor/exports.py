"""The variables that an interactive bash ends up with, after the image's own start-up files."""

import os

from .users import Account

# Prints each exported variable to descriptor 3 with a NUL after it, and one more NUL at the end.
_PRINT_EXPORTS = b'for name in $(compgen -e); do printf "%s=%s\\0" "$name" "${!name}"; done >&3; printf "\\0" >&3'
# These describe that one shell, or would run a start-up file before each command.
_LEFT_OUT = {b"_", b"SHLVL", b"PWD", b"OLDPWD", b"PS1", b"BASH_ENV", b"ENV"}
_MAX_BYTES = 1 << 20  # The start-up files are untrusted, and could print without end.


def of_interactive(bash: bytes, environment: dict[bytes, bytes], user: Account | None) -> dict[bytes, bytes]:
    """There is no timeout here, since the host has one for the supervisor's whole start."""
    source, sink = os.pipe()
    if user:
        environment = {b"HOME": user.home, **environment}
    pid = os.fork()
    if pid == 0:
        try:
            os.setsid()
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            os.dup2(sink, 3)
            if user and not user.is_ours():
                user.become()
            # It is no login shell, since Debian's /etc/profile would replace the image's PATH.
            os.execve(bash, [bash, b"-i", b"-c", _PRINT_EXPORTS], environment)
        finally:
            os._exit(1)
    os.close(sink)
    listing = _read_listing(source)
    os.close(source)
    os.waitpid(pid, 0)

    variables = {}
    for entry in listing.split(b"\0"):
        name, _, value = entry.partition(b"=")
        if entry and name not in _LEFT_OUT and environment.get(name) != value:
            variables[name] = value
    return variables


def _read_listing(source: int) -> bytes:
    """Read up to the closing NUL. The pipe may never close, if the shell started something in the background."""
    listing = b""
    while not listing.endswith(b"\0\0"):
        piece = os.read(source, _MAX_BYTES)
        listing += piece
        if not piece or len(listing) > _MAX_BYTES:
            raise SystemExit("the image's .bashrc ended its shell. Correct it, or unset container.bashrc")
    return listing

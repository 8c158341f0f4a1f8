"""The variables that an interactive bash ends up with, after the image's own start-up files."""

import os

# No login shell: Debian's /etc/profile would replace the image's PATH.
_PRINT = b'for name in $(compgen -e); do printf "%s=%s\\0" "$name" "${!name}"; done >&3; printf "\\0" >&3'
_OF_THAT_SHELL = {b"_", b"SHLVL", b"PWD", b"OLDPWD", b"PS1", b"BASH_ENV", b"ENV"}
_MAX_BYTES = 1 << 20


def of_interactive(bash: bytes, environment: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """The host bounds the wait, as it does that for the whole start."""
    source, sink = os.pipe()
    actions: list[tuple[int | str, ...]] = [
        (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
        (os.POSIX_SPAWN_DUP2, sink, 3),
    ]
    pid = os.posix_spawn(bash, [bash, b"-i", b"-c", _PRINT], environment, file_actions=actions, setsid=True)
    os.close(sink)
    text = b""
    while not text.endswith(b"\0\0"):  # what it started in the background may keep the pipe open
        if not (piece := os.read(source, _MAX_BYTES)) or len(text := text + piece) > _MAX_BYTES:
            raise SystemExit("the image's .bashrc ended its shell. Correct it, or unset container.bashrc")
    os.close(source)
    os.waitpid(pid, 0)
    pairs = (entry.partition(b"=") for entry in text.split(b"\0") if entry)
    return {name: value for name, _, value in pairs if name not in _OF_THAT_SHELL}

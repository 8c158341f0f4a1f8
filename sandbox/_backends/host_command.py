"""Runs a secret's command on the host, outside the sandbox, where no command inside may steer it. It blocks.

An activated virtual environment puts the workspace on PATH, and in other variables that programs obey.
So the program, its interpreter, its arguments and its environment are each kept clear of what commands write.
"""

import os
import re
import select
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from .._git.disk import Disk

MAX_OUTPUT_BYTES = 1 << 20  # A program may keep many logins in one file.
MAX_SECONDS = 30  # A person may have to unlock a password manager.
_POLL_SECONDS = 0.05
_MAX_INTERPRETER_LINE = 256  # The kernel reads no more.
# A path that starts a word, or follows `=`, `:` or a switch, as in `--config=/a/b`, `/a:/b` and `-I/a`.
_PATH_IN_TEXT = re.compile(r"""(?:^|[\s=:,'"]|-[A-Za-z])(~?/[^\s=:,'"]*)""")


class Exposure(NamedTuple):
    """Each function returns the place by way of which commands reach a path of the host, or None."""

    to_reading: Callable[[str], str | None]
    to_writing: Callable[[str], str | None]


class CommandFailed(Exception):
    """The text says why, and quotes nothing that the command printed."""


class HostCommand:
    def __init__(self, argv: tuple[str, ...], exposure: Exposure, environ: Mapping[str, str]) -> None:
        self._argv = argv
        self._exposure = exposure
        self._environ = dict(environ)

    def output(self, abandoned: threading.Event) -> bytes:
        """Run it, and return its standard output. The checks come anew each time, since links can change."""
        environment = self._environment()
        program = self._program(environment["PATH"])
        if self._exposure.to_writing(os.path.expanduser("~")):
            raise CommandFailed("commands can change your home, and so the settings of its program")
        if any(map(self._names_a_writable_path, self._argv[1:])):
            raise CommandFailed("an argument of its command names a path that commands can change")
        try:
            # In a session of its own it has no terminal to draw on, and can be killed with its children.
            process = subprocess.Popen(
                [program, *self._argv[1:]],
                cwd="/",
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            raise CommandFailed(f"its command could not start ({error.strerror})") from None
        with process:
            try:
                output = _read_until_exit(process, abandoned)
            finally:
                # After a normal end, an agent that it started, such as gpg's, may live on.
                if process.returncode is None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
        if process.returncode != 0:
            raise CommandFailed(f"its command exited with {process.returncode}; run it yourself to see why")
        return output

    def _environment(self) -> dict[str, str]:
        """The host's, without what leads to a place that commands can write."""
        environment = {name: value for name, value in self._environ.items() if not self._names_a_writable_path(value)}
        directories = []
        for directory in self._environ.get("PATH", os.defpath).split(":"):
            if os.path.isabs(directory) and not self._exposure.to_writing(directory):
                directories.append(directory)
        environment["PATH"] = ":".join(directories) or os.devnull  # An empty one means the current directory.
        return environment

    def _program(self, search_path: str) -> str:
        program = shutil.which(os.path.expanduser(self._argv[0]), path=search_path)
        if program is None:
            raise CommandFailed("its program is not installed outside the places that commands can change")
        if self._exposure.to_writing(program):
            raise CommandFailed("its program lies where commands can change it")
        interpreter_line = _interpreter_line(program)
        if self._names_a_writable_path(interpreter_line):
            raise CommandFailed("its program's interpreter lies where commands can change it")
        # `env` and `sh -c` look a word up on PATH, where a link may lead into the workspace.
        for word in {*interpreter_line.split(), *" ".join(self._argv[1:]).split()}:
            found = shutil.which(word, path=search_path) if "/" not in word else None
            if found and self._exposure.to_writing(found):
                raise CommandFailed("a program that it names lies where commands can change it")
        return program

    def _names_a_writable_path(self, text: str) -> bool:
        # A path may have spaces in it, so the text is also tried whole, and as a list of paths.
        candidates = {*_PATH_IN_TEXT.findall(text), text, text.partition("=")[2], *text.split(":")}
        for candidate in candidates:
            # The command runs in the root directory, so that is where a relative path starts.
            path = os.path.join("/", os.path.expanduser(candidate))
            if "/" in candidate and self._exposure.to_writing(path):
                return True
        return False


def _interpreter_line(program: str) -> str:
    file = Disk().open(program)
    if file is None:
        return ""
    with file:
        line = file.readline(_MAX_INTERPRETER_LINE)
    if not line.startswith(b"#!"):
        return ""
    return os.fsdecode(line[2:].partition(b"\0")[0]).strip()


def _read_until_exit(process: "subprocess.Popen[bytes]", abandoned: threading.Event) -> bytes:
    """The end of the output is not waited for, since a child that lives on may keep the pipe open."""
    assert process.stdout is not None
    pipe = process.stdout.fileno()
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    deadline = time.monotonic() + MAX_SECONDS
    output = b""
    while time.monotonic() < deadline and not abandoned.is_set():
        has_exited = process.poll() is not None
        data = b""
        if poller.poll(0 if has_exited else _POLL_SECONDS * 1000):
            data = os.read(pipe, MAX_OUTPUT_BYTES)
        output += data
        if len(output) > MAX_OUTPUT_BYTES:
            raise CommandFailed("its command printed more than 1 MiB")
        if data:
            continue
        if has_exited:
            return output
        with suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
    raise CommandFailed(f"its command did not end within {MAX_SECONDS} s")

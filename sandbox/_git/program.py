"""Runs git's plumbing on the host, with everything switched off by which it would run another program."""

import functools
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Mapping
from typing import IO

from .._base.places import is_within
from .config import Setting

# The first release that takes settings from the environment, which is how they are switched off here.
OLDEST_VERSION = (2, 31)
_SECONDS = 600  # enough to index a pack of several gigabytes
# A command can make these wait, by putting a FIFO in the place of a file such as `.gitattributes`.
_READ_THE_WORK_TREE = ("add", "update-index")
_INDEX_SECONDS = 20
_MAX_COMPLAINT = 300  # git's message can quote what a command wrote, and ends up in a notice.
# Nothing is inherited, so git reads no configuration but the repository's own, and reaches no remote.
_ENVIRONMENT = {
    "PATH": os.defpath,
    "LC_ALL": "C",
    "HOME": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ATTR_NOSYSTEM": "1",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "",
    "GIT_LITERAL_PATHSPECS": "1",
    "GIT_COMMITTER_NAME": "Sandbox",
    "GIT_COMMITTER_EMAIL": "sandbox@localhost",
}
_SETTINGS = {
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "",
    "core.packedRefsTimeout": "100",
    "core.warnAmbiguousRefs": "false",
    "log.showSignature": "false",
    "pack.useBitmaps": "false",
}


class GitError(Exception):
    """git refused, and this is what it said."""


def find_git(writable: Iterable[str]) -> str | None:
    """The first git on PATH, if it is recent enough. One in a place that commands can write is skipped."""
    places = list(writable)
    for folder in os.get_exec_path():
        if not os.path.isabs(folder):  # It would be looked up from the current directory, often the workspace.
            continue
        program = shutil.which("git", path=folder)
        if program is None:
            continue
        # A command could replace the program, or a link on the way to it.
        spellings = (program, os.path.realpath(folder), os.path.realpath(program))
        if not any(is_within(path, place) for path in spellings for place in places):
            return program if _version(program) >= OLDEST_VERSION else None
    return None


@functools.cache
def _version(program: str) -> tuple[int, ...]:
    try:
        done = subprocess.run([program, "version"], env=_ENVIRONMENT, cwd="/", capture_output=True, timeout=_SECONDS)
    except (PermissionError, FileNotFoundError, subprocess.TimeoutExpired):
        return ()
    found = re.match(rb"git version (\d+)\.(\d+)", done.stdout)
    return (int(found[1]), int(found[2])) if found else ()


def disabling_settings(settings: Iterable[Setting]) -> dict[str, str]:
    """The settings that switch off a repository's filters and configured hooks. git needs each of them named."""
    found = {}
    for setting in settings:
        name = setting.subsection
        if name is None:
            continue
        if setting.section == "filter":
            found[f"filter.{name}.clean"] = ""
            found[f"filter.{name}.process"] = ""
            found[f"filter.{name}.required"] = "false"
        elif setting.section == "hook":
            found[f"hook.{name}.enabled"] = "false"
    return found


class Git:
    """git in one repository. Each call raises GitError if git fails."""

    def __init__(
        self, program: str, directory: str, work_tree: str | None = None, settings: Mapping[str, str] | None = None
    ) -> None:
        """`directory` is a git directory that no command can write."""
        self.program = program
        self.directory = directory
        self.work_tree = work_tree
        self.settings = dict(settings or {})

    def read(
        self, *arguments: str, stdin: bytes = b"", output: IO[bytes] | None = None, env: Mapping[str, str] | None = None
    ) -> bytes:
        """For commands that leave the repository as it is. `env` is added to git's environment."""
        return self._run(arguments, stdin, output, dict(env or {}), None)

    def write(self, *arguments: str, stdin: bytes | IO[bytes] = b"") -> bytes:
        """For commands that change the repository.

        Root writes as the repository's owner, who could otherwise not replace the new files.
        """
        status = os.stat(self.directory)
        owner = None
        if os.geteuid() == 0 and status.st_uid != 0:
            owner = (status.st_uid, status.st_gid)
        return self._run(arguments, stdin, None, {}, owner)

    def _run(
        self,
        arguments: tuple[str, ...],
        stdin: bytes | IO[bytes],
        output: IO[bytes] | None,
        variables: dict[str, str],
        owner: tuple[int, int] | None,
    ) -> bytes:
        user, group = owner or (None, None)
        # Input comes from a file, and git has a session of its own. So if this process is killed, git still
        # finishes what it began, and leaves no lock behind.
        with tempfile.TemporaryFile() as file:
            if isinstance(stdin, bytes):
                file.write(stdin)
                stdin = file
            stdin.seek(0)
            try:
                process = subprocess.Popen(
                    [self.program, *arguments],
                    cwd=self.work_tree or "/",
                    env=self._environment() | variables,
                    stdin=stdin,
                    stdout=output or subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    start_new_session=True,
                    user=user,
                    group=group,
                    extra_groups=[] if owner else None,
                )
            except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
                raise GitError(f"{error.filename}: {error.strerror}") from None
        return _wait_for(process, arguments[0])

    def _environment(self) -> dict[str, str]:
        environment = _ENVIRONMENT | {"GIT_DIR": self.directory}
        if self.work_tree:
            environment["GIT_WORK_TREE"] = self.work_tree
        settings = _SETTINGS | self.settings
        environment["GIT_CONFIG_COUNT"] = str(len(settings))
        for number, (key, value) in enumerate(settings.items()):
            environment[f"GIT_CONFIG_KEY_{number}"] = key
            environment[f"GIT_CONFIG_VALUE_{number}"] = value
        return environment


def _wait_for(process: subprocess.Popen[bytes], subcommand: str) -> bytes:
    """Returns what git printed. Raises GitError if it fails, or takes too long."""
    seconds = _INDEX_SECONDS if subcommand in _READ_THE_WORK_TREE else _SECONDS
    # A timeout of `communicate` would poll, which costs a millisecond. On SIGTERM git removes its locks.
    timer = threading.Timer(seconds, process.terminate)
    timer.daemon = True
    timer.start()
    with process:
        answer, complaint = process.communicate()
    timer.cancel()
    if process.returncode == -signal.SIGTERM:
        raise GitError(f"git {subcommand} was ended, as it is after {seconds} s")
    if process.returncode:
        first_line = complaint.decode(errors="replace").strip().partition("\n")[0]
        raise GitError(first_line[:_MAX_COMPLAINT].removeprefix("fatal: ").removeprefix("error: "))
    return answer or b""


def lines(items: Iterable[str]) -> bytes:
    """Input for a command that reads one item a line."""
    return os.fsencode("".join(f"{item}\n" for item in items))

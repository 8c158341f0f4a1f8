"""Which of the host's ids an image's users have, and how a program is run among them. It blocks.

For an ordinary user, root inside is that user, and the image's other users are the user's subordinate ids.
Without such ids there are no other users, and root owns every file. For the host's root, all of the image's
users lie in a range of their own, so that root inside is nobody on the host.
"""

import os
import pwd
import shutil
import socket
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from ..._base.errors import BackendError
from ..._base.places import state_is_full
from ..._base.text import printable
from ..._programs import NO_SPACE, interpreter, starting

# PATH is not searched for programs that run on the host, since it may lead into the workspace.
SYSTEM_PATH = "/usr/bin:/usr/local/bin:/bin:/run/wrappers/bin"
_MIN_RANGE = 65535  # Images use ids up to that of `nobody`.
_HELPER_SECONDS = 60  # For programs that take milliseconds, unless the machine is overloaded.
_WORK_SECONDS = 3600  # For programs that go through a whole layer.
_MAX_REASON_CHARACTERS = 500


class _Range(NamedTuple):
    first: int
    length: int


# Neither useradd nor systemd gives out ids from here.
_UNUSED_RANGE = _Range(0x70000000, 0x0FFE0000)


class Ids(NamedTuple):
    namespace: int  # A descriptor of the user namespace.
    users: tuple[_Range, ...]  # The host's ids for those inside, which count from 0.
    groups: tuple[_Range, ...]
    why_only_root: str | None = None  # Set if the image has no other users.

    @property
    def name(self) -> str:
        """Files that were unpacked under one name have the wrong owners under another."""
        return " ".join(f"{each.first}+{each.length}" for each in (*self.users, *self.groups))

    def make_directory(self, path: Path) -> None:
        """One that root inside owns."""
        path.mkdir()
        self.give_to_root(path)

    def give_to_root(self, path: Path) -> None:
        os.chown(path, self.users[0].first, self.groups[0].first)


class ProgramError(BackendError):
    """One of `_programs.image` has failed. The text is only its reason, for the caller to put into a sentence."""


_lock = threading.Lock()
_ids: Ids | None = None


def own_ids() -> Ids:
    """The namespace is made once, and kept for as long as this process lives.

    Sandboxes share it as they share the user. Each has processes, mounts and a network of its own.
    """
    global _ids
    with _lock:
        if _ids is None:
            _ids = _for_root() if os.geteuid() == 0 else _for_ordinary_user()
        return _ids


def _for_root() -> Ids:
    users = (_subordinate_range("/etc/subuid") or _UNUSED_RANGE,)
    groups = (_subordinate_range("/etc/subgid") or _UNUSED_RANGE,)
    return Ids(_new_namespace(lambda pid: _write_maps(pid, users, groups)), users, groups)


def _for_ordinary_user() -> Ids:
    user = _Range(os.geteuid(), 1)
    group = _Range(os.getegid(), 1)
    further_users = _subordinate_range("/etc/subuid")
    further_groups = _subordinate_range("/etc/subgid")
    if further_users and further_groups:
        users = (user, further_users)
        groups = (group, further_groups)
        try:
            return Ids(_new_namespace(lambda pid: _have_maps_written(pid, users, groups)), users, groups)
        except ProgramError as error:
            reason = str(error)
    else:
        reason = "/etc/subuid and /etc/subgid give you no range"

    def map_own_ids(pid: int) -> None:
        Path(f"/proc/{pid}/setgroups").write_text("deny")  # The kernel requires this of an ordinary user.
        _write_maps(pid, (user,), (group,))

    return Ids(_new_namespace(map_own_ids), (user,), (group,), reason)


def _subordinate_range(path: str) -> _Range | None:
    """The first of this user's that is long enough."""
    names = {str(os.geteuid())}
    with suppress(KeyError):
        names.add(pwd.getpwuid(os.geteuid()).pw_name)
    with suppress(OSError):
        for line in Path(path).read_text(errors="replace").splitlines():
            with suppress(ValueError):
                name, first, length = line.strip().split(":")
                if name in names and int(first) > 0 and int(length) >= _MIN_RANGE:
                    return _Range(int(first), int(length))
    return None


def _map_lines(ranges: tuple[_Range, ...]) -> list[str]:
    lines = []
    inside = 0
    for each in ranges:
        lines.append(f"{inside} {each.first} {each.length}\n")
        inside += each.length
    return lines


def _write_maps(pid: int, users: tuple[_Range, ...], groups: tuple[_Range, ...]) -> None:
    for name, ranges in (("uid_map", users), ("gid_map", groups)):
        try:
            Path(f"/proc/{pid}/{name}").write_text("".join(_map_lines(ranges)))
        except PermissionError:
            raise ProgramError(f"the id {ranges[0].first} may not be mapped; see /etc/subuid") from None


def _have_maps_written(pid: int, users: tuple[_Range, ...], groups: tuple[_Range, ...]) -> None:
    for name, ranges in (("newuidmap", users), ("newgidmap", groups)):
        program = shutil.which(name, path=SYSTEM_PATH)
        if program is None:
            raise ProgramError(f"{name} is not installed")
        words = [program, str(pid), *"".join(_map_lines(ranges)).split()]
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, env={}, timeout=_HELPER_SECONDS)
        if done.returncode:
            raise ProgramError(_last_line(done.stderr) or f"{name} failed")


def _new_namespace(map_ids: Callable[[int], None]) -> int:
    ours, theirs = socket.socketpair()
    ours.settimeout(_HELPER_SECONDS)
    with theirs:
        fd = theirs.fileno()
        holder = starting.start(["image.namespace"], starting.Descriptors(fd, fd, fd))
    try:
        answer = ours.recv(4096)
        if answer != b".":
            raise ProgramError(_last_line(answer))
        map_ids(holder.pid)
        return os.open(f"/proc/{holder.pid}/ns/user", os.O_RDONLY)
    finally:
        ours.close()
        holder.wait(_HELPER_SECONDS)


def command(program: str, *arguments: object) -> list[str]:
    """The command line of a module of `_programs.image`."""
    return interpreter.command(f"image.{program}", *arguments)


def run(program: str, *arguments: object, holding: int | None = None, stdin: IO[bytes] | None = None) -> bytes:
    """Run a program in the namespace, and return its output.

    It inherits the lock `holding`, so that no sweep removes a folder that it still writes after we have died.
    """
    namespace = own_ids().namespace
    fds = [namespace] if holding is None else [namespace, holding]
    words = [f"image.{program}", namespace, *arguments]
    try:
        done = starting.run(words, _WORK_SECONDS, stdin.fileno() if stdin else None, fds)
    except TimeoutError as error:
        raise ProgramError(str(error)) from None
    if done.status == NO_SPACE:
        raise state_is_full()
    if done.status:
        raise ProgramError(_last_line(done.stderr) or f"its program ended with status {done.status}")
    return done.stdout


def _last_line(output: bytes) -> str:
    """It may quote a name from an image."""
    _, _, line = output.decode(errors="replace").strip().rpartition("\n")
    return printable(line[:_MAX_REASON_CHARACTERS])

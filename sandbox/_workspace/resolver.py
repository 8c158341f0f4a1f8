"""The one walk from an untrusted path to a directory descriptor and a last name.

The kernel never follows a link here, and never sees `..` or more than one name at a time. Whatever a command
swaps during the walk, each step stays in a directory that was reached from the root.
"""

import copy
import errno
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

from .._base.errors import DeniedError, FileError, RequestError, file_error

# O_PATH lets the walk pass a directory that may be entered but not listed, as the kernel does.
PASS = getattr(os, "O_PATH", os.O_RDONLY) | os.O_NOFOLLOW
ENTER = PASS | os.O_DIRECTORY
LIST = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# O_NONBLOCK: opening a FIFO would otherwise wait for a writer.
READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_MAX_LINKS = 40  # the kernel's own bound
_MAX_PATH = 4096
MAX_DEPTH = 256  # a walk holds one descriptor a level


def _names(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]


@contextmanager
def opened(name: str, flags: int, parent: int | None) -> Iterator[int]:
    """A descriptor for the length of the block. No link is followed."""
    fd = os.open(name, flags | os.O_NOFOLLOW, dir_fd=parent)
    try:
        yield fd
    finally:
        os.close(fd)


@dataclass(slots=True)
class Location:
    """Where a path leads: `name` in the directory `parent`, once the `missing` directories below it exist."""

    parent: int
    name: str
    path: str  # from the root, with no link left in it; "" is the root itself
    missing: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)  # the links that were followed on the way
    wants_directory: bool = False  # the path ended in a slash

    def require_parent(self) -> int:
        if self.missing:
            raise OSError(errno.ENOENT, "")
        return self.parent

    def status(self) -> os.stat_result | None:
        """What is there now, without following a link."""
        try:
            return os.stat(self.name, dir_fd=self.require_parent(), follow_symlinks=False)
        except FileNotFoundError:
            return None

    def open(self, flags: int) -> int:
        return os.open(self.name, flags | os.O_NOFOLLOW, dir_fd=self.require_parent())

    def opened(self, flags: int) -> AbstractContextManager[int]:
        return opened(self.name, flags, self.require_parent())

    def unlink(self) -> None:
        os.unlink(self.name, dir_fd=self.require_parent())


class Root:
    """An open directory that paths cannot leave."""

    def __init__(self, directory: str | os.PathLike[str], *, fd: int | None = None) -> None:
        """It takes over `fd`, which is for a directory that no path of this process leads to."""
        given = os.path.abspath(os.path.expanduser(directory))
        real = os.path.realpath(given)
        try:
            self.fd = os.open(real, LIST) if fd is None else fd
        except OSError as error:
            raise RequestError(f"The workspace {given}: {error.strerror}. Name a directory that exists.") from None
        status = os.fstat(self.fd)
        self.owner = (status.st_uid, status.st_gid)
        self._closing = threading.Lock()
        self.go_by(real, given)

    def go_by(self, path: str, alias: str | None) -> None:
        """Set the absolute paths that mean this directory."""
        self.path, self.alias = path, None if alias == path else alias
        self._real, self._given = _names(path), _names(alias or path)

    def below(self, path: str) -> "Root":
        """A directory inside this one, reached by no link. It stays the same directory when it is renamed."""
        inner = copy.copy(self)
        with self.locate(path, links=False) as location:
            inner.fd = location.open(LIST)
        inner._closing = threading.Lock()
        inner.go_by(f"{self.path}/{path}", None)
        status = os.fstat(inner.fd)
        inner.owner = (status.st_uid, status.st_gid)
        return inner

    def close(self) -> None:
        with self._closing:
            fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def _own_descriptor(self) -> int:
        """A thread may still be at work when the sandbox closes, and the number may then go to another workspace."""
        with self._closing:
            self.require_open()
            return os.dup(self.fd)

    def require_open(self) -> None:
        if self.fd < 0:
            raise RequestError("The sandbox is closed. Use it inside its `with` block.", code="closed")

    @contextmanager
    def locate(self, untrusted_path: str, *, follow: bool = True, links: bool = True) -> Iterator[Location]:
        """Resolve a path as the kernel would. An `OSError`, here or in the block, becomes a `FileError`.

        `follow=False` leaves a link in the last place as it is. `links=False` follows none at all, for paths
        that came from a listing.
        """
        if not untrusted_path or "\0" in untrusted_path or len(untrusted_path) > _MAX_PATH:
            raise RequestError(f"A path must have 1 to {_MAX_PATH} characters and no NUL. The workspace root is '.'.")
        held: list[int] = []
        try:
            held.append(self._own_descriptor())
            location = self._walk(untrusted_path, held, follow and links, _MAX_LINKS if links else 0)
            location.parent = os.dup(location.parent)  # the location's own, so that make_parents can move it on
            try:
                yield location
            finally:
                os.close(location.parent)
        except OSError as error:
            raise file_error(untrusted_path, error.errno) from None
        except UnicodeEncodeError:
            raise RequestError(f"{untrusted_path!a} is not a possible file name. Use valid Unicode.") from None
        finally:
            for fd in held:
                os.close(fd)

    def _walk(self, untrusted_path: str, held: list[int], follow: bool, max_links: int) -> Location:
        pending: list[str] = []  # the names still to take, last first
        inside: list[str] = []  # the names taken since the root; the first len(held) - 1 of them exist
        links: list[str] = []
        above = 0  # how far above the root the walk stands; up there it may only retrace the root's own path

        def take(path: str) -> None:
            nonlocal above
            names = _names(path)
            if path.startswith("/"):
                while inside:
                    leave()
                through_given = names[: len(self._given)] == self._given
                above, names = (0, names[len(self._given) :]) if through_given else (len(self._real), names)
            if path.endswith(("/", "/.")):
                names.append(".")
            pending.extend(reversed(names))

        def leave() -> None:
            if len(inside) >= len(held):
                raise OSError(errno.ENOENT, "")
            inside.pop()
            os.close(held.pop())

        take(untrusted_path)
        while pending:
            name = pending.pop()
            if name == ".":
                continue
            if name == "..":
                if inside:
                    leave()
                else:
                    above = min(above + 1, len(self._real))
                continue
            if above:
                if name != self._real[-above]:
                    break
                above -= 1
                continue
            is_last, exists = all(each == "." for each in pending), len(inside) < len(held)
            target = _link_target(held[-1], name) if exists and (follow or pending) else None
            if target is not None:
                links.append("/".join([*inside, name]))
                if len(links) > max_links:
                    raise OSError(errno.ELOOP, "")
                take(target)
                continue
            inside.append(name)
            if is_last:
                location = Location(held[-1], name, "/".join(inside), inside[len(held) - 1 : -1], links, bool(pending))
                if pending and (status := location.status()) and not stat.S_ISDIR(status.st_mode):
                    raise OSError(errno.ENOTDIR, "")
                return location
            if len(inside) > MAX_DEPTH:
                raise FileError(
                    f"{untrusted_path[:100]!r}… is over {MAX_DEPTH} directories deep. Reach it with a command.",
                    errno.ENAMETOOLONG,
                )
            if exists:
                with suppress(FileNotFoundError):
                    # If a command has just put a link here, this fails rather than follows it.
                    held.append(os.open(name, ENTER, dir_fd=held[-1]))
        if above:
            raise DeniedError(
                f"{untrusted_path[:300]!r} leads outside the workspace. Use a path inside {self.path}.",
                code="outside_workspace",
            )
        if not inside:
            return Location(held[0], ".", "", [], links, True)
        return Location(held[-2], inside[-1], "/".join(inside), [], links, True)

    def make_parents(self, location: Location) -> None:
        while location.missing:
            name = location.missing.pop(0)
            with suppress(FileExistsError):
                self.make_directory(location.parent, name)
            entered = os.open(name, ENTER, dir_fd=location.parent)
            os.close(location.parent)
            location.parent = entered

    def make_directory(self, parent: int, name: str, mode: int = 0o777) -> None:
        os.mkdir(name, mode, dir_fd=parent)
        if os.geteuid() == 0:
            with opened(name, LIST, parent) as fd:
                os.fchown(fd, *self.owner)

    @contextmanager
    def reached(self, path: str) -> Iterator[Location]:
        """A path from a listing: by no link, and also through directories that a command has closed."""
        with self.unlocked(path.rpartition("/")[0]), self.locate(path or ".", links=False) as location:
            yield location

    @contextmanager
    def unlocked(self, path: str) -> Iterator[None]:
        """Give the owner full access to each directory along `path` for a while: a command may have taken it away."""
        with ExitStack() as undo:
            fd = -1
            for name in ["", *_names(path)]:
                try:
                    fd = os.open(name, ENTER, dir_fd=fd) if name else self._own_descriptor()
                    undo.callback(os.close, fd)
                    mode = stat.S_IMODE(os.fstat(fd).st_mode)
                    if mode & 0o700 != 0o700:
                        change_mode(fd, mode | 0o700)
                        undo.callback(change_mode, fd, mode)
                except OSError:
                    break  # the operation inside the block reports what is still in the way
            yield


def _link_target(parent: int, name: str) -> str | None:
    try:
        return os.readlink(name, dir_fd=parent)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.ENOENT):
            return None
        raise


def change_mode(fd: int, mode: int) -> None:
    # fchmod refuses an O_PATH descriptor; its name in /proc stands for that very inode.
    os.chmod(f"/proc/self/fd/{fd}" if hasattr(os, "O_PATH") else fd, mode)

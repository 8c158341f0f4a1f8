"""The one walk from an untrusted path to a directory descriptor and a last name.

The kernel never follows a link here, and never sees `..` or more than one name at a time. The walk reads each link
itself, and goes up by returning to a descriptor that it still holds. So whatever a command swaps during the walk,
each step stays in a directory that was reached from the root.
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
from .paths import parent_of

# O_PATH lets the walk pass a directory that may be entered but not listed, as the kernel does.
PASS = getattr(os, "O_PATH", os.O_RDONLY) | os.O_NOFOLLOW
ENTER = PASS | os.O_DIRECTORY
LIST = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# Without O_NONBLOCK, a FIFO that a command put in a file's place would make us wait for a writer.
READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY

# These two are the kernel's own bounds.
_MAX_LINKS = 40
_MAX_PATH = 4096
# A walk holds one descriptor for each level, and a process often may have only 1,024.
MAX_DEPTH = 256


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
    wants_directory: bool = False  # the path ended in a slash, "." or ".."

    def require_parent(self) -> int:
        """The directory that holds `name`. While some are missing, `parent` is one further up, and will not do."""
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
        # The name was no link during the walk, but a command may have made it one since.
        return os.open(self.name, flags | os.O_NOFOLLOW, dir_fd=self.require_parent())

    def opened(self, flags: int) -> AbstractContextManager[int]:
        return opened(self.name, flags, self.require_parent())

    def unlink(self) -> None:
        os.unlink(self.name, dir_fd=self.require_parent())


class Root:
    """An open directory that paths cannot leave."""

    # The paths that can be named, but that no search or scan comes to by itself, such as "proc" in a root at "/".
    foreign: frozenset[str] = frozenset()

    def __init__(self, directory: str | os.PathLike[str], *, fd: int | None = None) -> None:
        """Open `directory`. For one that no path of this process leads to, pass an `fd`, which the root will close."""
        given = os.path.abspath(os.path.expanduser(directory))
        real = os.path.realpath(given)
        if fd is None:
            try:
                fd = os.open(real, LIST)
            except OSError as error:
                raise RequestError(f"The workspace {given}: {error.strerror}. Name a directory that exists.") from None
        self._take_descriptor(fd)
        self.set_paths(real, given)

    def _take_descriptor(self, fd: int) -> None:
        self.fd = fd
        self._fd_lock = threading.Lock()
        status = os.fstat(fd)
        self.owner = (status.st_uid, status.st_gid)

    def set_paths(self, path: str, alias: str | None) -> None:
        """Set the absolute paths that mean this directory: its real one, and another by which the caller knows it."""
        self.path = path
        self.alias = None if alias == path else alias
        self._path_names = _names(path)
        self._alias_names = _names(alias or path)

    def below(self, path: str) -> "Root":
        """A root for a directory inside this one, reached by no link. It stays the same directory when renamed."""
        inner = copy.copy(self)
        with self.locate(path, links=False) as location:
            inner._take_descriptor(location.open(LIST))
        inner.set_paths(f"{self.path}/{path}", None)
        return inner

    def close(self) -> None:
        with self._fd_lock:
            fd = self.fd
            self.fd = -1
        if fd >= 0:
            os.close(fd)

    def require_open(self) -> None:
        if self.fd < 0:
            raise RequestError("The sandbox is closed. Use it inside its `with` block.", code="closed")

    def _duplicate_fd(self) -> int:
        """Each operation works on its own copy of the descriptor.

        A thread may still be at work when the sandbox closes. The kernel may then give the number of the root's
        descriptor to another workspace.
        """
        with self._fd_lock:
            self.require_open()
            return os.dup(self.fd)

    @contextmanager
    def locate(self, untrusted_path: str, *, follow: bool = True, links: bool = True) -> Iterator[Location]:
        """Resolve a path as the kernel would. An `OSError`, here or in the block, becomes a `FileError`.

        `follow=False` leaves a link in the last place as it is. `links=False` also refuses a link on the way. That is
        for paths from a listing, in which a link can only be one that a command has put there since.
        """
        if not untrusted_path or "\0" in untrusted_path or len(untrusted_path) > _MAX_PATH:
            raise RequestError(f"A path must have 1 to {_MAX_PATH} characters and no NUL. The workspace root is '.'.")
        max_links = _MAX_LINKS if links else 0
        walk = _PathWalk(self, untrusted_path, follow and links, max_links)
        try:
            location = walk.run()
            # The location gets a descriptor of its own, because `make_parents` closes and replaces it.
            location.parent = os.dup(location.parent)
            try:
                yield location
            finally:
                os.close(location.parent)
        except OSError as error:
            raise file_error(untrusted_path, error.errno) from None
        except UnicodeEncodeError:
            raise RequestError(f"{untrusted_path!a} is not a possible file name. Use valid Unicode.") from None
        finally:
            walk.close()

    def make_parents(self, location: Location) -> None:
        """Make the missing directories, and move `location.parent` down to the last of them."""
        while location.missing:
            name = location.missing.pop(0)
            with suppress(FileExistsError):
                self.make_directory(location.parent, name)
            # If a command was quicker and made a link of that name, this fails.
            entered = os.open(name, ENTER, dir_fd=location.parent)
            os.close(location.parent)
            location.parent = entered

    def make_directory(self, parent: int, name: str, mode: int = 0o777) -> None:
        os.mkdir(name, mode, dir_fd=parent)
        # The workspace's owner could not use a directory that belongs to root.
        if os.geteuid() == 0:
            with opened(name, LIST, parent) as fd:
                os.fchown(fd, *self.owner)

    @contextmanager
    def locate_listed(self, path: str) -> Iterator[Location]:
        """Locate a path from a listing: by no link, and even if a command has taken our access to its directories."""
        with self.unlocked(parent_of(path)), self.locate(path or ".", links=False) as location:
            yield location

    @contextmanager
    def unlocked(self, path: str) -> Iterator[None]:
        """Give the owner full access to the root and each directory along `path`, for the length of the block.

        Otherwise a command could hide its changes from us with `chmod 0`.
        """
        with ExitStack() as undo:
            # If a step fails, the operation inside the block reports what is still in the way.
            with suppress(OSError):
                fd = self._duplicate_fd()
                _grant_access(fd, undo)
                for name in _names(path):
                    fd = os.open(name, ENTER, dir_fd=fd)
                    _grant_access(fd, undo)
            yield


class _PathWalk:
    """The resolution of one path. At each step it stands either inside the root, or above it.

    Inside, `_entered` has the names taken since the root. `_fds` has a descriptor for the root, and one for each of
    those names that exists. Names that do not exist can only come last.

    Above the root, nothing is opened. `_levels_above` counts how far up the walk stands, and the only names that it
    accepts are those of the root's own path. So "../ws/a" works in a root named "ws", and no path can probe the host.
    """

    __slots__ = ("_entered", "_fds", "_follow", "_levels_above", "_links", "_max_links", "_path", "_pending", "_root")

    def __init__(self, root: Root, untrusted_path: str, follow: bool, max_links: int) -> None:
        self._root = root
        self._path = untrusted_path
        self._follow = follow
        self._max_links = max_links
        self._pending: list[str] = []  # the names still to take, with the next one last
        self._entered: list[str] = []
        self._fds: list[int] = []
        self._links: list[str] = []
        self._levels_above = 0

    def close(self) -> None:
        for fd in self._fds:
            os.close(fd)

    def run(self) -> Location:
        """The descriptor in the result is good until `close`."""
        self._fds.append(self._root._duplicate_fd())
        self._push(self._path)
        pending = self._pending
        while pending:
            name = pending.pop()
            if name == ".":
                continue
            if name == "..":
                self._go_up()
            elif self._levels_above:
                self._go_towards_root(name)
            elif self._follow_if_link(name):
                continue
            elif not pending or self._only_dots_remain():
                return self._end_at_name(name)
            else:
                self._enter(name)
        return self._end_at_current_directory()

    def _push(self, path: str) -> None:
        """Take the names of `path` next. It is the caller's path, or the target of a link."""
        names = _names(path)
        if path.startswith("/"):
            while self._entered:
                self._go_up()
            alias = self._root._alias_names
            if names[: len(alias)] == alias:
                names = names[len(alias) :]
            else:
                self._levels_above = len(self._root._path_names)
        if path.endswith(("/", "/.")):
            # The dot records that the name before it must be a directory.
            names.append(".")
        self._pending.extend(reversed(names))

    def _only_dots_remain(self) -> bool:
        return self._pending[0] == "." and all(name == "." for name in self._pending)

    def _go_up(self) -> None:
        if not self._entered:
            # As in the kernel, the parent of "/" is "/".
            self._levels_above = min(self._levels_above + 1, len(self._root._path_names))
            return
        if len(self._entered) >= len(self._fds):
            # The kernel, too, refuses to come back out of a directory that does not exist.
            raise OSError(errno.ENOENT, "")
        # Opening ".." instead would lead outside if a command had just moved this directory up.
        self._entered.pop()
        os.close(self._fds.pop())

    def _go_towards_root(self, name: str) -> None:
        if name != self._root._path_names[-self._levels_above]:
            raise self._outside_error()
        self._levels_above -= 1

    def _follow_if_link(self, name: str) -> bool:
        """If `name` is a link that should be followed, take its target next, and return True."""
        if len(self._entered) >= len(self._fds):
            return False  # A directory that does not exist holds no links.
        if not self._pending and not self._follow:
            return False
        target = _link_target(self._fds[-1], name)
        if target is None:
            return False
        self._links.append("/".join([*self._entered, name]))
        if len(self._links) > self._max_links:
            raise OSError(errno.ELOOP, "")
        self._push(target)
        return True

    def _enter(self, name: str) -> None:
        parent_exists = len(self._entered) < len(self._fds)
        self._entered.append(name)
        if len(self._entered) > MAX_DEPTH:
            raise FileError(
                f"{self._path[:100]!r}… is over {MAX_DEPTH} directories deep. Reach it with a command.",
                errno.ENAMETOOLONG,
            )
        if parent_exists:
            try:
                # If a command has just put a link here, this fails rather than follows it.
                self._fds.append(os.open(name, ENTER, dir_fd=self._fds[-1]))
            except FileNotFoundError:
                return  # The caller may be about to make it.

    def _end_at_name(self, name: str) -> Location:
        path = "/".join([*self._entered, name])
        missing = self._entered[len(self._fds) - 1 :]
        wants_directory = bool(self._pending)
        location = Location(self._fds[-1], name, path, missing, self._links, wants_directory)
        if wants_directory:
            status = location.status()
            if status is not None and not stat.S_ISDIR(status.st_mode):
                raise OSError(errno.ENOTDIR, "")
        return location

    def _end_at_current_directory(self) -> Location:
        """For a path with no last name of its own, such as ".", "a/b/.." or the root's absolute path."""
        if self._levels_above:
            raise self._outside_error()
        if not self._entered:
            return Location(self._fds[0], ".", "", links=self._links, wants_directory=True)
        path = "/".join(self._entered)
        return Location(self._fds[-2], self._entered[-1], path, links=self._links, wants_directory=True)

    def _outside_error(self) -> DeniedError:
        return DeniedError(
            f"{self._path[:300]!r} leads outside the workspace. Use a path inside {self._root.path}.",
            code="outside_workspace",
        )


def _link_target(parent: int, name: str) -> str | None:
    """None if the entry is not a link, or does not exist."""
    try:
        return os.readlink(name, dir_fd=parent)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.ENOENT):
            return None
        raise


def _grant_access(fd: int, undo: ExitStack) -> None:
    """Give the owner full access to a directory. `undo` restores its mode, and closes the descriptor."""
    undo.callback(os.close, fd)
    mode = stat.S_IMODE(os.fstat(fd).st_mode)
    if mode & stat.S_IRWXU != stat.S_IRWXU:
        change_mode(fd, mode | stat.S_IRWXU)
        undo.callback(change_mode, fd, mode)


def change_mode(fd: int, mode: int) -> None:
    if hasattr(os, "O_PATH"):
        # fchmod refuses an O_PATH descriptor. Its name in /proc stands for that very inode, and cannot be swapped.
        os.chmod(f"/proc/self/fd/{fd}", mode)
    else:
        os.fchmod(fd, mode)

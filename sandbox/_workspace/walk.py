"""The files that a search looks at, in path order."""

import errno
import os
import stat
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from itertools import pairwise
from typing import NamedTuple

from .checkout import Checkout
from .files import Access
from .globs import Glob, State
from .ignore import Ignores, read_ignore_file
from .operations import NO_DESCRIPTORS, listing, require_regular
from .paths import ancestors_and_self, join, name_of
from .resolver import LIST, MAX_DEPTH

MAX_DIRECTORIES = 1000  # how many matching directories a search remembers, to report them
_VERSION_CONTROL = {".git", ".hg", ".svn", ".jj"}
_BUILD_OUTPUT = {"target", "node_modules", ".venv", "dist", "build"}  # skipped, unless git tracks something there
_SKIPPED = _VERSION_CONTROL | _BUILD_OUTPUT

# A file's directory, its name there, its path, and whether it is a link. The descriptor is good until the next file.
File = tuple[int, str, str, bool]


class _Filter(NamedTuple):
    """What is left out of one directory."""

    ignores: Ignores = Ignores()
    checkout: Checkout | None = None
    is_ignored: bool = False  # whether the directory itself is ignored, so that only its tracked files count

    def tracks(self, path: str) -> bool:
        return self.checkout is not None and self.checkout.tracks(path)

    def is_matched(self, path: str, is_directory: bool) -> bool:
        return self.is_ignored or self.ignores.ignores(path, is_directory)

    def leaves_out(self, path: str, is_directory: bool) -> bool:
        return self.is_matched(path, is_directory) and not self.tracks(path)


class _Directory(NamedTuple):
    """A directory that the walk has entered and not yet left."""

    fd: int
    path: str
    state: State
    filter: _Filter | None  # None below an ignored directory that the caller has named, where nothing is left out
    names: Iterator[str]  # those still to be visited
    links: set[str]  # which of the names are links


class Walk:
    """One search. It opens each directory from its parent's descriptor, and follows no link below the top one.

    In this class a directory's name ends in a slash. That marks it without a `stat` call, and makes the names of a
    listing sort as their paths do.
    """

    def __init__(self, access: Access, untrusted_path: str, pattern: str | None, interrupt: Callable[[], None]) -> None:
        """`interrupt` is called before each directory, and may raise to end the search."""
        self._access = access
        self._interrupt = interrupt
        self._glob = Glob("**" if pattern is None else pattern)
        self._given_path = untrusted_path
        self._top = untrusted_path
        if self._glob.directory:
            self._top = os.path.join(untrusted_path, self._glob.directory)
        self.is_single_file = False  # whether the caller has named a file rather than a directory
        self.skipped: Counter[str] = Counter()  # how many directories were skipped, by the reason
        self.build_output: list[str] = []  # the directories skipped for their name alone
        self.directories: list[str] = []  # the directories so far whose own name matches

    def files(self) -> Generator[File, None, None]:
        # A path that does not exist is an error. A pattern whose leading directories do not exist just finds nothing.
        with self._access.readable(self._given_path) as location:
            if location.status() is None:
                raise OSError(errno.ENOENT, "")
        with self._access.readable(self._top) as location:
            status = location.status()
            if status is None:
                return
            if stat.S_ISDIR(status.st_mode):
                yield from self._descend(location.open(LIST), location.path)
                return
            require_regular(location, status)
            self.is_single_file = True
            matches = self._glob.name_matcher(self._glob.start)
            if self._top == self._given_path and matches(location.name):
                yield location.parent, location.name, location.path, False

    def _descend(self, top_fd: int, top: str) -> Iterator[File]:
        # The descriptors have their own list, so that one is closed even if listing its directory fails.
        fds = [top_fd]
        try:
            top_filter = self._filter_above(top, top_fd)
            stack = [self._list(top_fd, top, self._glob.start, top_filter)]
            while stack:
                here = stack[-1]
                prefix = join(here.path, "")
                # After a subdirectory, this loop resumes where it stopped, because `names` is an iterator.
                for name in here.names:
                    if name[-1] != "/":
                        yield here.fd, name, prefix + name, name in here.links
                        continue
                    inner = self._enter(here, name[:-1], fds)
                    if inner is not None:
                        stack.append(inner)
                        break
                else:
                    stack.pop()
                    os.close(fds.pop())
        finally:
            for fd in fds:
                os.close(fd)

    def _enter(self, here: _Directory, name: str, fds: list[int]) -> _Directory | None:
        """Open and list a subdirectory, and add its descriptor to `fds`. Returns None if it is skipped."""
        path = join(here.path, name)
        if self._glob.matches_directory(here.state, name) and len(self.directories) <= MAX_DIRECTORIES:
            self.directories.append(f"{path}/")
        self._interrupt()
        state = self._glob.enter(here.state, name)
        if not state or path in self._access.root.foreign:
            return None

        inner_filter = here.filter
        if inner_filter is not None:
            is_ignored = inner_filter.is_matched(path, True)
            if name in self._glob.names and (name in _SKIPPED or is_ignored):
                inner_filter = None
            elif name in _BUILD_OUTPUT and not inner_filter.tracks(path):
                self.build_output.append(f"{path}/")
                return None
            elif is_ignored:
                inner_filter = inner_filter._replace(is_ignored=True)

        if len(fds) > MAX_DEPTH:
            self.skipped["too deep"] += 1
            return None
        try:
            # If a command has put a link in its place since the listing, this fails rather than follows it.
            fd = os.open(name, LIST, dir_fd=here.fd)
        except OSError as error:
            if error.errno in NO_DESCRIPTORS:
                raise
            self.skipped["unreadable"] += 1
            return None
        fds.append(fd)
        return self._list(fd, path, state, inner_filter)

    def _list(self, fd: int, path: str, state: State, outer_filter: _Filter | None) -> _Directory:
        names, links, git_names = self._scan(fd, state)
        own_filter = None
        if outer_filter is not None:
            own_filter = self._filter_in(fd, path, outer_filter, git_names)
            names = self._without_ignored(path, names, own_filter)
        names = self._without_hidden(path, names)
        names.sort()
        return _Directory(fd, path, state, own_filter, iter(names), links)

    def _scan(self, fd: int, state: State) -> tuple[list[str], set[str], set[str]]:
        """The subdirectories and matching files, the links among those, and which of .git and .gitignore exist."""
        matches = self._glob.name_matcher(state)
        names = []
        links = set()
        git_names = set()
        for entry in os.scandir(fd):
            name = entry.name
            if name in (".git", ".gitignore"):
                git_names.add(name)
            if entry.is_dir(follow_symlinks=False):
                if name not in _VERSION_CONTROL or name in self._glob.names:
                    names.append(name + "/")
            elif matches(name):
                if entry.is_file(follow_symlinks=False):
                    names.append(name)
                elif entry.is_symlink():
                    names.append(name)
                    links.add(name)
        return names, links, git_names

    def _without_ignored(self, directory: str, names: list[str], own_filter: _Filter) -> list[str]:
        if not names:
            return names
        # Most directories have nothing ignored, which one search of the whole listing shows.
        if not own_filter.is_ignored and not own_filter.ignores.may_ignore(directory, names):
            return names
        kept = []
        for name in names:
            is_spelled_out = name.rstrip("/") in self._glob.names
            if is_spelled_out or not own_filter.leaves_out(*_path_and_kind(directory, name)):
                kept.append(name)
        return kept

    def _without_hidden(self, directory: str, names: list[str]) -> list[str]:
        rules = self._access.rules
        if not rules.hides:
            return names
        # No pattern matches an alias, so the whole listing can be cleared at once only while there are none.
        if not rules.hidden_aliases:
            one_path_a_line = "\n".join(join(directory, name) for name in names)
            if not rules.patterns_may_match(one_path_a_line):
                return names
        return [name for name in names if not rules.is_hidden(*_path_and_kind(directory, name))]

    def _filter_in(self, fd: int, path: str, outer_filter: _Filter, names: set[str]) -> _Filter:
        """The filter of a directory that has entries of these names."""
        result = outer_filter
        if ".git" in names:
            checkout = Checkout.at(self._access, path)
            if checkout is not None:
                # As in git, the rules of an outer repository do not apply in an inner one.
                result = _Filter(checkout.ignores(), checkout)
        if ".gitignore" in names:
            ignores = result.ignores.below(path, read_ignore_file(fd))
            result = result._replace(ignores=ignores)
        return result

    def _filter_above(self, top: str, top_fd: int) -> _Filter | None:
        """The filter that `top` inherits. None if it would leave out `top`, which the caller has asked for by name."""
        inherited = _Filter()
        if not top:
            return inherited
        for directory, child in pairwise(["", *ancestors_and_self(top)]):
            with (
                self._access.root.locate(directory or ".", links=False) as location,
                listing(location.parent, location.name) as (fd, entries),
            ):
                names = {entry.name for entry in entries}
                inherited = self._filter_in(fd, directory, inherited, names)
            if name_of(child) in _SKIPPED or inherited.is_matched(child, True):
                return None
        # `logs/*`, or a `*` in its own .gitignore, ignores all in a directory. Asking about an arbitrary name shows it.
        ignores = inherited.ignores.below(top, read_ignore_file(top_fd))
        if ignores.ignores(f"{top}/\x01", False):
            return None
        return inherited


def _path_and_kind(directory: str, name: str) -> tuple[str, bool]:
    """The path of a name from a listing, and whether it is a directory."""
    return join(directory, name.rstrip("/")), name[-1] == "/"

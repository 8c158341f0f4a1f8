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
from .paths import ancestors, join
from .resolver import LIST, MAX_DEPTH

MAX_DIRECTORIES = 1000
_VERSION_CONTROL = {".git", ".hg", ".svn", ".jj"}
_BUILD_OUTPUT = {"target", "node_modules", ".venv", "dist", "build"}  # unless git tracks something in it
_SKIPPED = _VERSION_CONTROL | _BUILD_OUTPUT

# A descriptor that is good until the next one is asked for, a name in it, the path, and whether it is a link.
File = tuple[int, str, str, bool]


class _Filter(NamedTuple):
    """What is left out of one directory."""

    ignores: Ignores = Ignores()
    checkout: Checkout | None = None
    is_ignored: bool = False  # the directory itself, so that only its tracked files count

    def tracks(self, path: str) -> bool:
        return self.checkout is not None and self.checkout.tracks(path)

    def is_matched(self, path: str, is_directory: bool) -> bool:
        return self.is_ignored or self.ignores.ignores(path, is_directory)

    def leaves_out(self, path: str, is_directory: bool) -> bool:
        return self.is_matched(path, is_directory) and not self.tracks(path)


class _Directory(NamedTuple):
    fd: int
    path: str
    state: State
    filter: _Filter | None  # None in a place that the call has named although it is ignored
    names: Iterator[str]  # a directory's ends in a slash, which also sorts it as its paths sort
    links: set[str]


class Walk:
    def __init__(self, access: Access, untrusted_path: str, pattern: str | None, interrupt: Callable[[], None]) -> None:
        self._access, self._interrupt = access, interrupt
        self._glob = Glob("**" if pattern is None else pattern)
        self._top = os.path.join(untrusted_path, self._glob.directory) if self._glob.directory else untrusted_path
        self._given = untrusted_path
        self.is_of_one_file = False  # the call has named a file, and no directory
        self.skipped: Counter[str] = Counter()  # directories, by the reason
        self.build_output: list[str] = []  # the directories skipped for their name alone
        self.directories: list[str] = []  # those passed so far whose own name matches, each ending in a slash

    def files(self) -> Generator[File, None, None]:
        with self._access.readable(self._given) as location:
            if location.status() is None:
                raise OSError(errno.ENOENT, "")
        with self._access.readable(self._top) as location:
            if (status := location.status()) is None:
                return
            if not stat.S_ISDIR(status.st_mode):
                require_regular(location, status)
                self.is_of_one_file = True
                if self._top == self._given and self._glob.file_test(self._glob.start)(location.name):
                    yield location.parent, location.name, location.path, False
                return
            yield from self._descend(location.open(LIST), location.path)

    def _descend(self, top_fd: int, top: str) -> Iterator[File]:
        opened, stack = [top_fd], []
        try:
            stack.append(self._list(top_fd, top, self._glob.start, self._filter_above(top, top_fd)))
            while stack:
                here = stack[-1]
                prefix = join(here.path, "")
                for name in here.names:
                    if name[-1] != "/":
                        yield here.fd, name, prefix + name, name in here.links
                        continue
                    if self._glob.names_directory(here.state, name[:-1]) and len(self.directories) <= MAX_DIRECTORIES:
                        self.directories.append(prefix + name)
                    if inner := self._enter(here, name[:-1], opened):
                        stack.append(inner)
                        break
                else:
                    stack.pop()
                    os.close(opened.pop())
        finally:
            for fd in opened:
                os.close(fd)

    def _enter(self, here: _Directory, name: str, opened: list[int]) -> _Directory | None:
        self._interrupt()
        if not (state := self._glob.enter(here.state, name)):
            return None
        path, inner = join(here.path, name), here.filter
        if inner is not None:
            is_ignored = inner.is_matched(path, True)
            if name in self._glob.names and (name in _SKIPPED or is_ignored):
                inner = None
            elif name in _BUILD_OUTPUT and not inner.tracks(path):
                self.build_output.append(f"{path}/")
                return None
            elif is_ignored:
                inner = inner._replace(is_ignored=True)
        if len(opened) > MAX_DEPTH:
            self.skipped["too deep"] += 1
            return None
        try:
            opened.append(os.open(name, LIST, dir_fd=here.fd))  # fails if a link has taken its place
        except OSError as error:
            if error.errno in NO_DESCRIPTORS:
                raise
            self.skipped["unreadable"] += 1
            return None
        return self._list(opened[-1], path, state, inner)

    def _list(self, fd: int, path: str, state: State, outer: _Filter | None) -> _Directory:
        wanted, named = self._glob.file_test(state), self._glob.names
        names, links, of_git = [], set(), set()
        for entry in os.scandir(fd):
            name = entry.name
            if name in (".git", ".gitignore"):
                of_git.add(name)
            if entry.is_dir(follow_symlinks=False):
                if name not in _VERSION_CONTROL or name in named:
                    names.append(name + "/")
            elif wanted(name):
                if entry.is_file(follow_symlinks=False):
                    names.append(name)
                elif entry.is_symlink():
                    names.append(name)
                    links.add(name)
        own = outer and self._filter_in(fd, path, outer, of_git)
        if own and names and (own.is_ignored or own.ignores.may_ignore(path, names)):
            names = [name for name in names if name.rstrip("/") in named or not own.leaves_out(*_entry(path, name))]
        rules = self._access.rules
        if rules.hides and (rules.hidden_aliases or rules.patterns_may_match("\n".join(join(path, n) for n in names))):
            names = [name for name in names if not rules.is_hidden(*_entry(path, name))]
        names.sort()
        return _Directory(fd, path, state, own, iter(names), links)

    def _filter_in(self, fd: int, path: str, outer: _Filter, names: set[str]) -> _Filter:
        """The filter of a directory that has entries of these names. As in git, each repository starts afresh."""
        if ".git" in names and (checkout := Checkout.at(self._access, path)):
            outer = _Filter(checkout.ignores(), checkout)
        if ".gitignore" in names:
            return outer._replace(ignores=outer.ignores.below(path, read_ignore_file(fd)))
        return outer

    def _filter_above(self, top: str, top_fd: int) -> _Filter | None:
        """The rules in force at `top`; None if they leave it out, since the call has named it all the same."""
        found = _Filter()
        if not top:
            return found
        chain = ["", *ancestors(top), top]
        for directory, below in pairwise(chain):
            with (
                self._access.root.locate(directory or ".", links=False) as place,
                listing(place.parent, place.name) as (fd, entries),
            ):
                found = self._filter_in(fd, directory, found, {entry.name for entry in entries})
            if below.rpartition("/")[2] in _SKIPPED or found.is_matched(below, True):
                return None
        # `logs/*`, or a `*` inside, ignores a directory in all but name.
        return None if found.ignores.below(top, read_ignore_file(top_fd)).ignores(f"{top}/\x01", False) else found


def _entry(directory: str, name: str) -> tuple[str, bool]:
    return join(directory, name.rstrip("/")), name[-1] == "/"

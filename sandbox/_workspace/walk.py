"""The files that a search looks at, in path order."""

import errno
import os
import stat
from collections.abc import Callable, Generator, Iterator
from itertools import pairwise
from typing import NamedTuple

from .files import Access
from .globs import Glob, State
from .ignore import Ignores, read_ignore_file
from .operations import ancestors, join, listing, require_regular
from .resolver import LIST, MAX_DEPTH

_VERSION_CONTROL = {".git", ".hg", ".svn", ".jj"}
_SKIPPED = _VERSION_CONTROL | {"target", "node_modules", ".venv", "dist", "build"}

# A descriptor that is good until the next one is asked for, a name in it, the path, and whether it is a link.
File = tuple[int, str, str, bool]


class _Directory(NamedTuple):
    fd: int
    path: str
    state: State
    ignores: Ignores | None  # None in a place that the call has named although it is ignored
    names: Iterator[str]  # a directory's ends in a slash, which also sorts it as its paths sort
    links: set[str]


class Walk:
    def __init__(self, access: Access, untrusted_path: str, pattern: str | None, interrupt: Callable[[], None]) -> None:
        self._access, self._interrupt = access, interrupt
        self._glob = Glob("**" if pattern is None else pattern)
        self._top = os.path.join(untrusted_path, self._glob.directory) if self._glob.directory else untrusted_path
        self._given = untrusted_path
        self.unreadable = 0

    def files(self) -> Generator[File, None, None]:
        with self._access.readable(self._given) as location:
            if location.status() is None:
                raise OSError(errno.ENOENT, "")
        with self._access.readable(self._top) as location:
            if (status := location.status()) is None:
                return
            if not stat.S_ISDIR(status.st_mode):
                require_regular(location, status)
                if self._top == self._given and self._glob.file_test(self._glob.start)(location.name):
                    yield location.parent, location.name, location.path, False
                return
            yield from self._descend(location.open(LIST), location.path)

    def _descend(self, top_fd: int, top: str) -> Iterator[File]:
        opened, stack = [top_fd], []
        try:
            stack.append(self._list(top_fd, top, self._glob.start, self._ignores_above(top, top_fd)))
            while stack:
                here = stack[-1]
                prefix = join(here.path, "")
                for name in here.names:
                    if name[-1] != "/":
                        yield here.fd, name, prefix + name, name in here.links
                    elif inner := self._enter(here, name[:-1], opened):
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
        path, ignores = join(here.path, name), here.ignores
        if name in self._glob.names and ignores is not None and (name in _SKIPPED or ignores.ignores(path, True)):
            ignores = None
        try:
            if len(opened) > MAX_DEPTH:
                raise OSError
            opened.append(os.open(name, LIST, dir_fd=here.fd))  # fails if a link has taken its place
        except OSError:
            self.unreadable += 1
            return None
        return self._list(opened[-1], path, state, ignores)

    def _list(self, fd: int, path: str, state: State, ignores: Ignores | None) -> _Directory:
        wanted, named = self._glob.file_test(state), self._glob.names
        skipped = _VERSION_CONTROL if ignores is None else _SKIPPED
        names, links = [], set()
        for entry in os.scandir(fd):
            name = entry.name
            if entry.is_dir(follow_symlinks=False):
                if name not in skipped or name in named:
                    names.append(name + "/")
                continue
            if name == ".gitignore" and ignores is not None:
                ignores = ignores.below(path, read_ignore_file(fd))
            if wanted(name):
                if entry.is_file(follow_symlinks=False):
                    names.append(name)
                elif entry.is_symlink():
                    names.append(name)
                    links.add(name)
        if ignores and names and ignores.may_ignore(path, names):
            names = [name for name in names if name.rstrip("/") in named or not ignores.ignores(*_entry(path, name))]
        rules = self._access.rules
        if rules.hides and (rules.hidden_aliases or rules.patterns_may_match("\n".join(join(path, n) for n in names))):
            names = [name for name in names if not rules.is_hidden(*_entry(path, name))]
        names.sort()
        return _Directory(fd, path, state, ignores, iter(names), links)

    def _ignores_above(self, top: str, top_fd: int) -> Ignores | None:
        """The rules in force at `top`; None if they leave it out, since the call has named it all the same."""
        ignores = Ignores()
        if not top:
            return ignores
        chain = ["", *ancestors(top), top]
        for directory, below in pairwise(chain):
            with (
                self._access.root.locate(directory or ".", links=False) as place,
                listing(place.parent, place.name) as (fd, _),
            ):
                ignores = ignores.below(directory, read_ignore_file(fd))
            if below.rpartition("/")[2] in _SKIPPED or ignores.ignores(below, True):
                return None
        # `logs/*`, or a `*` inside, ignores a directory in all but name.
        return None if ignores.below(top, read_ignore_file(top_fd)).ignores(f"{top}/\x01", False) else ignores


def _entry(directory: str, name: str) -> tuple[str, bool]:
    return join(directory, name.rstrip("/")), name[-1] == "/"

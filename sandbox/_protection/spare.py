"""Hard links to the files of a git directory, from which it is brought back if a command deletes it."""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .._workspace.operations import join, tree
from .._workspace.resolver import LIST, PASS, Root, opened
from .copies import Copy, opened_directory, unless_absent
from .session import remove
from .watch import Watch

_MAX_DEPTH = 32


class Spare:
    def __init__(self, git: Root, directory: Path, skips: Callable[[str], bool], *, use_kernel: bool) -> None:
        """`directory` is out of commands' reach, on the same file system."""
        self._git, self.directory, self._skips = git, directory, skips
        self.watch = Watch(git, content=False, use_kernel=use_kernel)
        self._gone: set[str] = set()
        self._sentinel = -1
        self.controls: dict[str, Copy] = {}  # for the caller: the hooks and configuration, which get no link
        self.is_suspect = False  # for the caller: a command may have deleted the repository
        directory.mkdir()
        self.watch.again("")
        self._hold_sentinel()

    def _hold_sentinel(self) -> None:
        """git never removes this directory, so its loss tells of `rm`, even if `git init` has run since."""
        self._release_sentinel()
        with unless_absent(), self._git.reached("objects/pack") as location:
            self._sentinel = location.open(PASS)

    @property
    def is_needed(self) -> bool:
        return self._sentinel >= 0 and os.fstat(self._sentinel).st_nlink == 0

    def update(self, *, poll: bool) -> None:
        """Link what is new. What has gone stays until `let_go`."""
        pending = list(self.watch.take(poll=poll).items())
        while pending and not self.is_needed:
            directory, names = pending.pop()
            with unless_absent(), opened_directory(self._git, directory) as fd:
                self.watch.add(fd, os.fstat(fd), directory)
                for name in {*os.listdir(fd), *os.listdir(self.directory / directory)} if names is None else names:
                    path = join(directory, name)
                    if not (name.endswith(".lock") or self._skips(path)) and self._link(fd, name, path):
                        pending += [(path, None)] if path.count("/") < _MAX_DEPTH else []

    def _link(self, parent: int, name: str, path: str) -> bool:
        """Returns whether it is a directory."""
        kept = f"{self.directory}/{path}"
        self._gone.add(path)
        with unless_absent():
            status = os.stat(name, dir_fd=parent, follow_symlinks=False)
            self._gone.discard(path)
            with suppress(FileNotFoundError):
                before = os.lstat(kept)
                if os.path.samestat(before, status) or (stat.S_ISDIR(before.st_mode) and stat.S_ISDIR(status.st_mode)):
                    return stat.S_ISDIR(status.st_mode)
                _discard(kept)
            if stat.S_ISDIR(status.st_mode):
                os.mkdir(kept)
                return True
            try:
                if stat.S_ISREG(status.st_mode):
                    os.link(name, kept, src_dir_fd=parent, follow_symlinks=False)
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.EXDEV, errno.EMLINK, errno.ENOSPC):
                    raise
        return False

    def let_go(self) -> None:
        """Call it while the repository is whole and no command runs."""
        while self._gone:
            with unless_absent():
                _discard(f"{self.directory}/{self._gone.pop()}")

    def bring_back(self) -> None:
        """Fill in what is missing. Nothing that is there is touched."""
        with opened(str(self.directory), LIST, None) as top:
            for parent, name, path, status in tree(top, ".", ""):
                is_directory = stat.S_ISDIR(status.st_mode)
                with unless_absent(), self._git.reached(join(path, "-") if is_directory else path) as location:
                    self._git.make_parents(location)
                    if is_directory:
                        self.watch.again(path)
                    elif location.status() is None:
                        os.link(name, name, src_dir_fd=parent, dst_dir_fd=location.parent, follow_symlinks=False)
        self._gone.clear()
        self.is_suspect = False
        self._hold_sentinel()

    def _release_sentinel(self) -> None:
        if self._sentinel >= 0:
            os.close(self._sentinel)
            self._sentinel = -1

    def close(self) -> None:
        self.watch.close()
        self._release_sentinel()
        self._git.close()
        remove(self.directory)


def _discard(path: str) -> None:
    remove(Path(path)) if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink(path)

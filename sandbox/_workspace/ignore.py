"""The .gitignore files in force at one place in the tree."""

import codecs
import os
import stat

from .._base.errors import PolicyError
from .operations import NO_DESCRIPTORS
from .paths import join
from .patterns import Patterns
from .resolver import READ

MAX_IGNORE_BYTES = 1 << 20  # the largest public ones are a few tens of KiB


def read_ignore_file(directory_fd: int) -> bytes:
    """A directory's .gitignore. As in git, one that is a link or cannot be read ignores nothing."""
    try:
        status = os.stat(".gitignore", dir_fd=directory_fd, follow_symlinks=False)
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_IGNORE_BYTES:
            return b""
        fd = os.open(".gitignore", READ, dir_fd=directory_fd)
        with open(fd, "rb", buffering=0) as file:
            return file.read(status.st_size) or b""
    except OSError as error:
        if error.errno in NO_DESCRIPTORS:
            raise
        return b""


def _lines(gitignore: bytes) -> list[str]:
    """Split the file into lines as git does. git knows no encoding, so bytes that are not UTF-8 are kept."""
    if not gitignore:
        return []
    lines = []
    for line in gitignore.removeprefix(codecs.BOM_UTF8).split(b"\n"):
        # git keeps a pattern as a C string, which is why most lines of a UTF-16 file are empty to it.
        pattern = line.removesuffix(b"\r").partition(b"\0")[0]
        lines.append(pattern.decode("utf-8", "surrogateescape"))
    return lines


class Ignores:
    """The ignore files of a directory and of those above it. The innermost that matches a path decides."""

    def __init__(self, files: tuple[tuple[int, Patterns], ...] = ()) -> None:
        # Innermost first. Each comes with how much to cut from a path to make it relative to that file's directory.
        self._files = files

    def __bool__(self) -> bool:
        return bool(self._files)

    def below(self, directory: str, gitignore: bytes) -> "Ignores":
        """The rules inside `directory`, whose own .gitignore has this content."""
        try:
            patterns = Patterns(_lines(gitignore))
        except PolicyError:
            # Like a file that is too large to read, it ignores nothing. A command must not be able to stop checkpoints.
            return self
        if not patterns:
            return self
        prefix_length = len(join(directory, ""))
        return Ignores(((prefix_length, patterns), *self._files))

    def may_ignore(self, directory: str, names: list[str]) -> bool:
        """False only if none of these entries of `directory` is ignored. A directory's name ends in a slash."""
        for prefix_length, patterns in self._files:
            prefix = join(directory, "")[prefix_length:]
            one_path_a_line = prefix + f"\n{prefix}".join(names)
            if patterns.may_match(one_path_a_line):
                return True
        return False

    def ignores(self, path: str, is_directory: bool) -> bool:
        """Whether this entry is ignored. The caller has already asked about the directories above it."""
        for prefix_length, patterns in self._files:
            verdict = patterns.verdict(path[prefix_length:], is_directory)
            if verdict is not None:
                return verdict
        return False

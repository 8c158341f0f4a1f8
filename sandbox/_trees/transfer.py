"""The host's end of an upload and of a download: a file or folder of this machine, to and from pieces.

The caller names the top. Below it no link is followed, since a command may have made any of them.
"""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain

from .._base.errors import FileError, file_error
from .._base.tree_pieces import PIECE_BYTES, TreePiece
from .._workspace import operations
from .._workspace.paths import join
from .._workspace.resolver import LIST, Location, Root


def pieces_of(source: str) -> Iterator[TreePiece]:
    above, top = os.path.split(os.path.realpath(source))
    try:
        os.lstat(os.path.join(above, top))
    except OSError as error:
        raise FileError(f"{source!r}, on this machine: {error.strerror}.", error.errno or errno.EIO) from None
    with closing(Root(above)) as root:
        pending = [""]
        while pending:
            path = pending.pop()
            with root.locate(_below(top or ".", path), links=False) as location:
                status = os.stat(location.name, dir_fd=location.require_parent(), follow_symlinks=False)
                facts = (path, stat.S_IMODE(status.st_mode), status.st_mtime_ns)
                if stat.S_ISDIR(status.st_mode):
                    with location.opened(LIST) as fd:
                        pending += [join(path, name) for name in sorted(os.listdir(fd), reverse=True)]
                    yield TreePiece("directory", *facts)
                elif stat.S_ISLNK(status.st_mode):
                    yield TreePiece("link", *facts, operations.read_entry(location.parent, location.name, status))
                elif stat.S_ISREG(status.st_mode):
                    with operations.open_regular(location) as file:
                        yield TreePiece("file", *facts, file.read(PIECE_BYTES))
                        while data := file.read(PIECE_BYTES):
                            yield TreePiece("more", *facts, data)
                else:
                    yield TreePiece("other", *facts)


def write_pieces(pieces: Iterator[TreePiece], destination: str, name: str, *, outward_links: bool) -> list[str]:
    """`pieces` are well formed. A lone file gets `name` if `destination` is a folder. Returns what was left out."""
    first = next(pieces)
    is_folder = destination.endswith("/") or (os.path.isdir(destination) and not os.path.islink(destination))
    if is_folder:
        destination = os.path.realpath(destination)
    if is_folder and first.kind != "directory":
        destination = os.path.join(destination, name)
    above, top = os.path.split(os.path.abspath(destination))
    try:
        os.makedirs(above, exist_ok=True)
    except OSError as error:
        raise file_error(above, error.errno) from None
    with closing(Root(above)) as root:
        root.owner = os.geteuid(), os.getegid()
        return _Writer(root, top or ".", chain([first], pieces), outward_links).run()


class _Writer:
    def __init__(self, root: Root, top: str, pieces: Iterable[TreePiece], outward_links: bool) -> None:
        self._root = root
        self._top = top
        self._pieces = iter(pieces)
        self._next = next(self._pieces, None)
        self._outward_links = outward_links
        self._new_directories: list[TreePiece] = []

    def run(self) -> list[str]:
        left_out = []
        while piece := self._take():
            is_unsafe_link = piece.kind == "link" and not self._outward_links and _may_lead_outside(piece)
            if piece.kind == "other" or is_unsafe_link:
                left_out.append(piece.path)
                continue
            with self._root.locate(_below(self._top, piece.path), links=False) as location:
                location.require_parent()
                if piece.kind == "directory":
                    self._make_directory(location, piece)
                elif piece.kind == "link":
                    _make_link(location, piece)
                else:
                    self._write_file(location, piece)
        # These come last, and from the inside out: a mode may forbid writing, and each write changes the time.
        for piece in reversed(self._new_directories):
            with self._root.locate(_below(self._top, piece.path), links=False) as location, location.opened(LIST) as fd:
                os.utime(fd, ns=(piece.modified_ns, piece.modified_ns))
                os.fchmod(fd, piece.mode)
        return left_out

    def _take(self) -> TreePiece | None:
        piece, self._next = self._next, next(self._pieces, None)
        return piece

    def _make_directory(self, location: Location, piece: TreePiece) -> None:
        """One that exists keeps its mode, which is not the sandbox's to choose."""
        status = location.status()
        if status is None:
            os.mkdir(location.name, 0o700, dir_fd=location.parent)
            self._new_directories.append(piece)
        elif not stat.S_ISDIR(status.st_mode):
            raise FileError(
                f"{os.path.join(self._root.path, location.path)!r} is a file or a link, so no folder is written there. "
                "Remove it, or name another destination.",
                errno.ENOTDIR,
            )

    def _write_file(self, location: Location, piece: TreePiece) -> None:
        with operations.replacing(self._root, location, piece.mode) as file:
            file.write(piece.data)
            while self._next and self._next.kind == "more":
                file.write(self._next.data)
                self._take()
            file.flush()
            os.utime(file.fileno(), ns=(piece.modified_ns, piece.modified_ns))


def _make_link(location: Location, piece: TreePiece) -> None:
    with suppress(FileNotFoundError):
        location.unlink()
    os.symlink(os.fsdecode(piece.data), location.name, dir_fd=location.parent)
    times = (piece.modified_ns, piece.modified_ns)
    os.utime(location.name, ns=times, dir_fd=location.parent, follow_symlinks=False)


def _may_lead_outside(link: TreePiece) -> bool:
    """Whoever reads the download would follow such a link to a file of the host.

    A ".." is safe only at the start. After a name, which may itself be a link, nobody can tell where it leads.
    """
    names = [name for name in link.data.split(b"/") if name not in (b"", b".")]
    levels_up = names.count(b"..")
    if not link.path or link.data.startswith(b"/") or b".." in names[levels_up:]:
        return True
    return levels_up > link.path.count("/")


def _below(top: str, path: str) -> str:
    return f"{top}/{path}" if path else top

"""The methods of `Sandbox` that a harness needs beside `run`: copies in and out, and stateful shells."""

import errno
import logging
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from typing import TYPE_CHECKING

import anyio.from_thread
import anyio.to_thread

from .._base.errors import FileError, RequestError
from .._base.tree_pieces import MAX_TREE_ENTRIES, TreePiece
from .._commands.runner import Request
from .._engine.interface import Engine
from .._workspace.anywhere import MAX_TRANSFER_BYTES
from .._workspace.files import AnyPath

if TYPE_CHECKING:
    from .._engine.shell import StatefulShell
    from .._workspace.anywhere import SandboxFiles


class HarnessMethods:
    @property
    def _engine(self) -> Engine:
        raise NotImplementedError

    def _files_of(self, user: str | int | None) -> "SandboxFiles":
        files = self._engine.files
        return files if user is None else files.as_user(str(user))

    async def shell(
        self, *, cwd: AnyPath | None = None, env: Mapping[str, str] | None = None, user: str | int | None = None
    ) -> "StatefulShell":
        """Open a shell that keeps its directory, variables and functions between commands.

        The arguments and the errors are those of `run`.

        Example:
            shell = await box.shell()
            await shell.run("cd src")
        """
        return await self._engine.shells.open(Request(None, cwd, env, user=user))

    @property
    def shells(self) -> "list[StatefulShell]":
        """Those that `shell` has opened, and that are not closed."""
        return list(self._engine.shells.open_ones)

    async def upload(self, host: AnyPath, inside: AnyPath, *, user: str | int | None = None) -> list[str]:
        """Copy a file or a folder of this machine to any place that a command can write.

        A folder's contents go into `inside`, which is made if need be. A file becomes `inside`, or goes into it if that
        is a folder or ends in "/". Permissions, times and links are kept. Returns the FIFOs, sockets and devices,
        which are left out.

        Args:
            user: Who writes, and so owns, the copy. By default it is the user of commands.

        Raises:
            DeniedError: The policy hides or protects one of the paths. What came before it stays.
            FileError: Something cannot be read here, or written there.

        Example:
            await box.upload("task/tests", "/tests")
        """
        from .._trees.transfer import pieces_of

        files = self._files_of(user)
        source, destination = _host_path(host), _text_of(inside)
        left_out = []

        def noting(pieces: Iterable[TreePiece]) -> Iterator[TreePiece]:
            for piece in pieces:
                if piece.kind == "other":
                    left_out.append(piece.path)
                yield piece

        def work() -> None:
            target = destination
            if os.path.isfile(source) and _is_folder(files, destination):
                target = os.path.join(destination, os.path.basename(source))
            files.write_tree(target, _until_cancelled(noting(pieces_of(source))))

        await anyio.to_thread.run_sync(work)
        return _reported(left_out, source)

    async def download(
        self,
        inside: AnyPath,
        host: AnyPath,
        *,
        user: str | int | None = None,
        max_bytes: int = MAX_TRANSFER_BYTES,
        max_entries: int = MAX_TREE_ENTRIES,
        outward_links: bool = False,
    ) -> list[str]:
        """Copy a file or a folder that a command can read to this machine. It is the twin of `upload`.

        Nothing is written outside `host`, or through a link in it. Set-id bits are dropped, and content is redacted.
        Returns what was left out: FIFOs, sockets, devices, and links that may lead outside `host`.

        Args:
            user: Who reads. By default it is the user of commands.
            max_bytes: The most that is taken, as `max_entries` is of files, folders and links.
            outward_links: Make those links too. Whoever then reads the copy may be led to any file of this machine.

        Raises:
            FileError: Something cannot be read there or written here, or a limit is passed. What came before it stays.

        Example:
            await box.download("/logs", "results/logs")
        """
        from .._trees.transfer import write_pieces

        files = self._files_of(user)
        source, destination = _text_of(inside), _host_path(host)

        def work() -> list[str]:
            pieces: Generator[TreePiece] = files.read_tree(source, max_bytes=max_bytes, max_entries=max_entries)
            name = os.path.basename(os.path.normpath(source))
            with closing(pieces):
                return write_pieces(_until_cancelled(pieces), destination, name, outward_links=outward_links)

        return _reported(await anyio.to_thread.run_sync(work), source)


def _text_of(path: AnyPath) -> str:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise RequestError(f"{path!r:.200} is no path. Pass text with no NUL, or a Path.")
    return text


def _host_path(path: AnyPath) -> str:
    return os.path.expanduser(_text_of(path))


def _is_folder(files: "SandboxFiles", path: str) -> bool:
    if path.endswith("/"):
        return True
    with suppress(FileError):
        return files.stat(path).kind == "directory"
    return False


def _until_cancelled(pieces: Iterable[TreePiece]) -> Iterator[TreePiece]:
    for piece in pieces:
        anyio.from_thread.check_cancelled()
        yield piece


def _reported(left_out: list[str], top: str) -> list[str]:
    if left_out == [""]:
        raise FileError(f"{top!r} is a FIFO, socket or device. Name a file or a folder.", errno.ENXIO)
    if left_out:
        message = "%d special files or outward links of %r were not copied, such as %r."
        logging.getLogger("sandbox").warning(message, len(left_out), top, left_out[0])
    return left_out

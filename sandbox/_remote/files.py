"""The files of a sandbox on a server: those of its workspace, and all that its commands see."""

import builtins
import os
import shutil
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

from .._base.errors import RequestError, error_from_json
from .._base.tree_pieces import MAX_TREE_ENTRIES, TreePiece, bounded, decode, encode, well_formed
from .._workspace.anywhere import MAX_TRANSFER_BYTES, FileStatus, FileWatch, SandboxFiles, require_file_object
from .._workspace.distant import DistantWorkspace, as_plain, checked, write_bounded
from .._workspace.files import AnyPath, Recorder
from .client import Client, parsed

_IN_MEMORY_BYTES = 1 << 20


class HttpCarrier:
    """`methods` and `content` are its two routes. `query` is sent with each request."""

    def __init__(self, client: Client, methods: str, content: str, query: Mapping[str, str] | None = None) -> None:
        self._client = client
        self._methods = methods
        self._content = content
        self._query: dict[str, object] = dict(query or {})

    def ask(self, method: str, arguments: Mapping[str, Any]) -> Any:
        route = f"{self._methods}/{method}"
        return self._client.ask_blocking("POST", route, dict(arguments), params=self._query)

    def download(self, path: str, output: IO[bytes], limit: int) -> None:
        query = self._query | {"name": _named(path)}
        with self._client.stream_blocking("GET", self._content, params=query) as response:
            written = 0
            for data in response.iter_bytes():
                written = write_bounded(output, data, written, limit)

    def upload(self, path: str, content: IO[bytes], mode: int | None, modified: float | None) -> None:
        given = self._query | {"name": _named(path), "mode": mode, "modified": modified}
        query = {name: value for name, value in given.items() if value is not None}
        rewind = partial(content.seek, 0)
        self._client.ask_blocking("PUT", self._content, params=query, content=content, before=rewind)


class RemoteFiles(SandboxFiles, DistantWorkspace):
    """The server's own `Sandbox.files` makes the checks and the calls."""

    def __init__(self, client: Client, root: Path, recorded: Recorder, user: str | None = None) -> None:
        self._client = client
        self._query = {} if user is None else {"user": user}
        self._http = HttpCarrier(client, "/inside", "/inside/content", self._query)
        DistantWorkspace.__init__(self, str(root), self._http, recorded)

    def _change(self, method: str, **arguments: AnyPath | bool) -> AbstractContextManager[None]:
        return self._recorded(f"files.{method}", as_plain(arguments))

    def as_user(self, user: str) -> SandboxFiles:
        return RemoteFiles(self._client, self.root, self._recorded, user)

    def change_attributes(self, path: AnyPath, changes: Mapping[str, str | None]) -> None:
        raise RequestError("A remote sandbox's `files` cannot change attributes. Run `setfattr`.", code="unsupported")

    def watch(self, path: AnyPath = ".", *, recursive: bool = False) -> FileWatch:
        raise RequestError("A remote sandbox's `files` cannot watch. Start `inotifywait`.", code="unsupported")

    def read_into(self, path: AnyPath, output: IO[bytes], *, limit: int = MAX_TRANSFER_BYTES) -> None:
        require_file_object(output, "write")
        with self._change("read", path=path):
            self._http.download(os.fspath(path), output, limit)

    def write_from(
        self, path: AnyPath, content: IO[bytes], *, mode: int | None = None, modified: float | None = None
    ) -> None:
        require_file_object(content, "read")
        # A request may have to be sent again, and `content` may be a pipe.
        with self._change("write", path=path), tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as copy:
            shutil.copyfileobj(content, copy)
            self._http.upload(os.fspath(path), copy, mode, modified)

    def read_tree(
        self, path: AnyPath, *, max_bytes: int = MAX_TRANSFER_BYTES, max_entries: int = MAX_TREE_ENTRIES
    ) -> Generator[TreePiece]:
        query = self._query | {"name": _named(os.fspath(path))}
        with (
            self._change("read_tree", path=path),
            self._client.stream_blocking("GET", "/inside/tree", params=query) as response,
        ):
            yield from bounded(well_formed(_unless_failed(decode(response.iter_bytes()))), max_bytes, max_entries)

    def write_tree(self, path: AnyPath, pieces: Iterable[TreePiece]) -> None:
        with self._change("write_tree", path=path), tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as copy:
            for piece in well_formed(pieces):
                copy.write(encode(piece))
            HttpCarrier(self._client, "/inside", "/inside/tree", self._query).upload(os.fspath(path), copy, None, None)

    def stat(self, path: AnyPath, *, follow_links: bool = True) -> FileStatus:
        return checked(FileStatus, self._ask("stat", path=path, follow_links=follow_links))

    def list(self, path: AnyPath = ".", *, depth: int = 1) -> builtins.list[FileStatus]:  # type: ignore[override]
        return checked(builtins.list[FileStatus], self._http.ask("list", {"path": os.fspath(path), "depth": depth}))


def _unless_failed(pieces: Iterable[TreePiece]) -> Iterator[TreePiece]:
    for piece in pieces:
        if piece.kind == "failure":
            raise error_from_json(checked(dict[str, Any], parsed(piece.data)))
        yield piece


def _named(path: str) -> str:
    """Quoted once more than a query needs, so that any bytes can be named."""
    try:
        return quote(os.fsencode(path))
    except UnicodeError:
        raise RequestError(f"{path!a} is not a possible file name. Use valid Unicode.") from None

"""A `Workspace` whose files only another process can open. Its answers are untrusted."""

import builtins
import errno
import io
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any, BinaryIO, Protocol, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from .._base.errors import BackendError, FileError
from .anywhere import MAX_TRANSFER_BYTES, temporary_copy
from .files import MAX_READ_BYTES, AnyPath, FileInfo, Kind, Recorder, Workspace

_T = TypeVar("_T")


class Carrier(Protocol):
    """Each method blocks."""

    def ask(self, method: str, arguments: Mapping[str, Any]) -> Any: ...
    def download(self, path: str, output: BinaryIO, limit: int) -> None: ...
    def upload(self, path: str, content: BinaryIO, mode: int | None, modified: float | None) -> None: ...


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def checked(kind: type[_T], untrusted: object) -> _T:
    try:
        value: _T = _adapter(cast(Any, kind)).validate_python(untrusted)
    except ValidationError as error:
        raise BackendError(f"The sandbox gave an answer that makes no sense ({error.errors()[0]['msg']}).") from None
    return value


def write_bounded(output: IO[bytes], data: bytes, written: int, limit: int) -> int:
    if written + len(data) > limit:
        raise FileError(f"The file is over the limit of {limit:,} bytes. Work on it in parts.", errno.EFBIG)
    output.write(data)
    return written + len(data)


class DistantWorkspace(Workspace):
    def __init__(self, root: str, carrier: Carrier, recorded: Recorder) -> None:
        self._root, self._carrier, self._recorded = Path(root), carrier, recorded

    def _change(self, method: str, **arguments: AnyPath | bool) -> AbstractContextManager[None]:
        return self._recorded(f"workspace.{method}", as_plain(arguments))

    def _ask(self, method: str, **arguments: AnyPath | bool) -> Any:
        return self._carrier.ask(method, as_plain(arguments))

    def _do(self, method: str, **arguments: AnyPath | bool) -> None:
        with self._change(method, **arguments):
            self._ask(method, **arguments)

    @property
    def root(self) -> Path:
        return self._root

    def resolve(self, path: AnyPath) -> str:
        return checked(str, self._ask("resolve", path=path))

    def open_read(self, path: AnyPath) -> BinaryIO:
        return temporary_copy(lambda file: self._carrier.download(os.fspath(path), file, MAX_TRANSFER_BYTES))

    @contextmanager
    def open_write(self, path: AnyPath, *, mode: int | None = None) -> Iterator[BinaryIO]:
        with self._change("write", path=path), tempfile.TemporaryFile() as file:
            yield file
            file.seek(0)
            self._carrier.upload(os.fspath(path), file, mode, os.fstat(file.fileno()).st_mtime)

    def read_bytes(self, path: AnyPath, *, limit: int = MAX_READ_BYTES) -> bytes:
        self._carrier.download(os.fspath(path), content := io.BytesIO(), limit)
        return content.getvalue()

    def write_bytes(self, path: AnyPath, data: bytes) -> None:
        with self._change("write", path=path):
            self._carrier.upload(os.fspath(path), io.BytesIO(data), None, None)

    def stat(self, path: AnyPath, *, follow_links: bool = True) -> FileInfo:
        return checked(FileInfo, self._ask("stat", path=path, follow_links=follow_links))

    def read_link(self, path: AnyPath) -> str:
        return checked(str, self._ask("read_link", path=path))

    def list(self, path: AnyPath = ".") -> builtins.list[FileInfo]:
        return checked(builtins.list[FileInfo], self._ask("list", path=path))

    def check_write(self, path: AnyPath, kind: Kind = "file") -> int:
        return checked(int, self._ask("check_write", path=path, kind=kind))

    def mkdir(self, path: AnyPath) -> None:
        self._do("mkdir", path=path)

    def symlink(self, path: AnyPath, target: str, *, anywhere: bool = False) -> None:
        self._do("symlink", path=path, target=target, **({"anywhere": True} if anywhere else {}))

    def remove(self, path: AnyPath, *, recursive: bool = False) -> None:
        self._do("remove", path=path, recursive=bool(recursive))

    def move(self, source: AnyPath, destination: AnyPath) -> None:
        self._do("move", source=source, destination=destination)


def as_plain(arguments: Mapping[str, AnyPath | bool]) -> dict[str, Any]:
    return {name: each if isinstance(each, bool) else os.fspath(each) for name, each in arguments.items()}

"""Files and their errors, in E2B's words. Its file calls reach the whole sandbox, so they use `Sandbox.files`."""

import errno
import os
import posixpath
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from ... import FileError
from ..problems import Refusal, invalid
from .wire import Json

if TYPE_CHECKING:
    from ... import FileStatus

METADATA = "user.e2b."  # Commands see the metadata of a file as its extended attributes with this prefix.
_FORMATS = {"file": stat.S_IFREG, "directory": stat.S_IFDIR, "link": stat.S_IFLNK}


@contextmanager
def refusing(path: str) -> Iterator[None]:
    """The SDKs choose their exception by the status."""
    try:
        yield
    except FileError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR):
            raise Refusal(404, "not_found", f"The path {path!r} does not exist.") from None
        if error.errno == errno.EFBIG:
            raise Refusal(413, "too_large", str(error)) from None
        raise invalid(str(error)) from None


def as_entry(status: "FileStatus") -> Json:
    entry: Json = {
        "name": as_text(status.name),
        "path": as_text(status.path),
        "type": "FILE_TYPE_DIRECTORY" if status.leads_to_directory else "FILE_TYPE_FILE",
        "size": str(status.size),
        "mode": status.mode,
        "permissions": stat.filemode(_FORMATS.get(status.kind, 0) | status.mode),
        "owner": as_text(status.owner),
        "group": as_text(status.group),
        "modifiedTime": _timestamp(status.modified),
    }
    if status.target is not None:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(status.path), status.target))
        entry |= {"isSymlink": True, "symlinkTarget": as_text(target)}
    if metadata := metadata_of(status):
        entry["metadata"] = metadata
    return entry


def metadata_of(status: "FileStatus") -> dict[str, str]:
    ours = {name: value for name, value in status.attributes.items() if name.startswith(METADATA)}
    return {as_text(name.removeprefix(METADATA)): as_text(value) for name, value in ours.items()}


def as_text(name: str) -> str:
    """A string of protobuf must be valid UTF-8."""
    return os.fsencode(name).decode(errors="replace")


def _timestamp(seconds: float) -> str:
    try:
        moment = datetime.fromtimestamp(seconds, UTC)
    except (ValueError, OverflowError, OSError):  # A command can give a file any time.
        moment = datetime.fromtimestamp(0, UTC)
    return f"{moment:%Y-%m-%dT%H:%M:%S.%fZ}"

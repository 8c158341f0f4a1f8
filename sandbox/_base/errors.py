"""Every failure that the package raises."""

import errno as errnos
import json
import os
from collections.abc import Mapping
from typing import Any


class SandboxError(Exception):
    """The base of all errors. `code` is stable, and is what a tool result carries in `details["error"]`.

    `details` has, as JSON values, what a program might otherwise look for in the message. It is often empty.
    """

    code = "sandbox_error"

    def __init__(self, message: str, *, code: str | None = None, details: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code
        self.details: dict[str, Any] = dict(details or {})


class PolicyError(SandboxError):
    """The policy is wrong, or nothing on this machine can enforce it."""

    code = "invalid_policy"


class RequestError(SandboxError):
    """An argument is wrong or past a limit."""

    code = "invalid_arguments"


class DeniedError(SandboxError):
    """The request is well formed, and the policy or a hook refuses it."""

    code = "denied"


class BackendError(SandboxError):
    """The sandbox could not start, or broke. The next call gets a fresh one."""

    code = "sandbox_failure"


class FileError(SandboxError):
    """A file is missing, of the wrong kind or inaccessible. `errno` is the system's number."""

    def __init__(self, message: str, errno: int = errnos.EIO) -> None:
        super().__init__(message, code=_FILE_CODES.get(errno, "io_error"))
        self.errno = errno


_FILE_CODES = {
    errnos.ENOENT: "not_found",
    errnos.EEXIST: "already_exists",
    errnos.EISDIR: "is_directory",
    errnos.ENOTDIR: "not_directory",
    errnos.ENOTEMPTY: "not_empty",
    errnos.EACCES: "permission_denied",
    errnos.EPERM: "permission_denied",
    errnos.ELOOP: "link_loop",
    errnos.ENXIO: "not_regular_file",
    errnos.EFBIG: "too_large",
    errnos.ENOSPC: "disk_full",
    errnos.EILSEQ: "not_text",
}
_FILE_REMEDIES = {
    errnos.ENOENT: "Check the name; relative paths start at the workspace root.",
    errnos.EISDIR: "Name a file inside it.",
    errnos.ENOTDIR: "A part of the path is a file.",
    errnos.EACCES: "Check its mode and owner.",
    errnos.ELOOP: "The links form a loop, or changed during the call.",
    errnos.ENOSPC: "Nothing was changed. Free some space and try again.",
    errnos.EBUSY: "It was replaced during the call, or is a mount point. In the first case, try again.",
    errnos.EXDEV: "Move it with a command, such as mv.",
    errnos.EMFILE: "Close some files or sandboxes, or raise `ulimit -n`, and try again.",
}


def file_error(path: str, errno: int | None) -> FileError:
    errno = errno or errnos.EIO
    return FileError(f"{path[:300]!r}: {os.strerror(errno)}. {_FILE_REMEDIES.get(errno, '')}".rstrip(), errno)


_MAX_CHARACTERS = 4000  # of a message or its details, from another process
_CLASSES = {each.__name__: each for each in (PolicyError, RequestError, DeniedError, BackendError)}


def error_to_json(error: SandboxError) -> dict[str, object]:
    encoded: dict[str, object] = {"error": error.code, "message": str(error), "kind": type(error).__name__}
    if isinstance(error, FileError):
        encoded["errno"] = error.errno
    if error.details:
        encoded["details"] = error.details
    return encoded


def error_from_json(untrusted: Mapping[str, Any]) -> SandboxError:
    message = str(untrusted.get("message"))[:_MAX_CHARACTERS]
    number = untrusted.get("errno")
    error: SandboxError
    if isinstance(number, int):
        error = FileError(message, number)
    else:
        kind = _CLASSES.get(str(untrusted.get("kind")), SandboxError)
        error = kind(message, code=str(untrusted.get("error"))[:100])
    error.details = _bounded_details(untrusted.get("details"))
    return error


def _bounded_details(untrusted: object) -> dict[str, Any]:
    """A program inside the sandbox may have written them. Only plain values and lists of them pass, and not many."""
    if not isinstance(untrusted, dict):
        return {}
    for value in untrusted.values():
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str | int | float | None) for item in items):
            return {}
    return untrusted if len(json.dumps(untrusted)) <= _MAX_CHARACTERS else {}

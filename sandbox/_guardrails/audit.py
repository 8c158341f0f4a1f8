"""Appends to an audit log, which several sandboxes and processes may share."""

import errno
import fcntl
import hashlib
import json
import math
import os
import stat
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from .._base.durable import flush, flush_directory
from .._base.errors import BackendError
from .audit_chain import MAX_RECORD_BYTES, Link, is_torn, parse, seal
from .redaction import Redactor

_MAX_TEXT, _MAX_DEPTH = 16_000, 16
LOCK_SECONDS = 5.0  # a writer holds the lock for microseconds
_MAX_ROTATIONS = 100  # during one attempt to write
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def _clipped(text: str) -> str:
    if len(text) <= _MAX_TEXT:
        return text
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    half = _MAX_TEXT // 2
    return f"{text[:half]}[{len(text) - _MAX_TEXT} characters cut; SHA-256 of the whole: {digest}]{text[-half:]}"


class AuditLog:
    def __init__(self, path: str, redactor: Redactor) -> None:
        self._path = os.path.realpath(path)
        self._redactor = redactor
        self._sandbox = os.urandom(4).hex()
        self._lock = threading.Lock()
        self._file: int | None = None
        self._closed = False
        self._late: deque[bytes] = deque()
        # The file as this writer left it. While nobody else appends, the last record need not be read back.
        self._inode, self._size, self._last = 0, -1, Link()

    def record(self, event: str, **fields: Any) -> None:
        """Return only once the kernel has the record. Blocks."""
        for pause in self.attempts(self.encoded(event, fields)):
            time.sleep(pause)

    def attempts(self, *records: bytes) -> Iterator[float]:
        """Write the postponed records and then these. While the file is locked, yields how long to pause."""
        began = time.monotonic()
        while not self.try_to_write(*records):
            if (waited := time.monotonic() - began) > LOCK_SECONDS:
                raise self._failure("another process keeps it locked")
            yield 0.0005 + waited / 100

    def postpone(self, record: bytes) -> None:
        """Write it ahead of the next record."""
        self._late.append(record)

    def try_to_write(self, *records: bytes) -> bool:
        """Returns False at once if another process has the file locked."""
        with self._lock:
            if not (records or self._late):
                return True
            try:
                file, size = self._acquire()
                try:
                    if size != self._size:
                        self._catch_up(file, size)
                    while self._late:
                        self._append(file, self._late.popleft())
                    for record in records:
                        self._append(file, record)
                finally:
                    fcntl.flock(file, fcntl.LOCK_UN)
            except BlockingIOError:
                return False
            except OSError as error:
                self._release()
                raise self._failure(error.strerror) from error
        return True

    def _failure(self, reason: str | None) -> BackendError:
        return BackendError(
            f"Cannot write the audit log {self._path!r}: {reason}. Nothing runs unrecorded; "
            "correct that, or name another file as audit_log.",
            code="audit_failed",
        )

    def close(self) -> None:
        """Wait until the records are on disk. Doing so for each one would slow every command. Blocks."""
        with self._lock:
            self._closed = True
            try:
                if self._file is not None:
                    flush(self._file)
                    # The file may be new. Its folder may since have gone, or be one that we may write but not list.
                    with suppress(FileNotFoundError, PermissionError):
                        flush_directory(Path(self._path).parent)
            except OSError as error:
                raise self._failure(error.strerror) from error
            finally:
                self._release()

    def _release(self) -> None:
        if self._file is not None:
            os.close(self._file)
        self._file, self._size = None, -1

    def encoded(self, event: str, fields: dict[str, Any]) -> bytes:
        heading = {"time": datetime.now(UTC).isoformat(), "sandbox": self._sandbox, "event": event}
        fitted = {name: self._fitted(value, _MAX_DEPTH) for name, value in fields.items()}
        encoded = _to_json(heading | fitted)
        if len(encoded) > MAX_RECORD_BYTES // 2:
            texts = {name: _clipped(_to_json(value)) for name, value in fitted.items()}
            encoded = _to_json(heading | fitted | {name: text for name, text in texts.items() if len(text) > _MAX_TEXT})
        return encoded.encode()

    def _fitted(self, value: Any, depth: int) -> Any:
        """`value` as JSON can hold it. Text is redacted before it is cut, so that no cut splits a secret."""
        if isinstance(value, str):
            return _clipped(self._redactor.text(value))
        if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            return value
        if depth == 0:
            return "[nested too deeply]"
        if isinstance(value, dict):
            return {self._fitted(str(key), 0): self._fitted(each, depth - 1) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._fitted(each, depth - 1) for each in value]
        return self._fitted(str(value), 0)

    def _acquire(self) -> tuple[int, int]:
        """Lock the file that the path names now, which after a rotation is a new one, and return it with its size."""
        if self._closed:
            raise OSError(errno.EBADF, "it is closed")
        for _ in range(_MAX_ROTATIONS):
            file = self._open() if self._file is None else self._file
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with suppress(FileNotFoundError):
                if (status := os.stat(self._path)).st_ino == self._inode:
                    return file, status.st_size
            self._release()
        raise OSError(errno.ESTALE, "another process keeps replacing it")

    def _open(self) -> int:
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        self._file = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOFOLLOW, 0o600)
        status = os.fstat(self._file)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file")
        self._inode = status.st_ino
        return self._file

    def _catch_up(self, file: int, size: int) -> None:
        """Find the chain's end. A torn last line moves into a record of its own, so the file stays JSON Lines."""
        for reach in (1 << 12, 1 << 16, 2 * MAX_RECORD_BYTES):
            tail = os.pread(file, reach, max(0, size - reach))
            whole, _, unterminated = tail.rpartition(b"\n")
            if reach >= size or b"\n" in whole.rstrip():
                break
        torn = unterminated if is_torn(unterminated) else b""
        line = tail[: len(tail) - len(torn)].rstrip().rpartition(b"\n")[2]
        record = parse(line.removeprefix(b"\xef\xbb\xbf"))
        if record is None and (line or size > len(tail)):
            raise OSError(errno.EINVAL, "its last line is not an audit record")
        self._size, self._last = size - len(torn), record.link if record else Link()
        if torn:
            os.ftruncate(file, self._size)
            self._append(file, self.encoded("torn", {"text": torn.decode(errors="replace")}))
        elif unterminated:
            self._size += os.write(file, b"\n")

    def _append(self, file: int, encoded: bytes) -> None:
        line, link = seal(self._last, encoded)
        if os.write(file, line) < len(line):
            os.ftruncate(file, self._size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._size, self._last = self._size + len(line), link

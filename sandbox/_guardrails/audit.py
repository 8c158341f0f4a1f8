"""Appends to an audit log, which several sandboxes and processes may share.

A writer locks the file, finds the end of the chain, appends, and unlocks. It never waits for the
lock inside a write, so the event loop can write too. `audit_chain.py` has the format.
"""

import errno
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
from .._state.locks import try_lock, unlock
from .audit_chain import BYTE_ORDER_MARK, MAX_RECORD_BYTES, ChainPosition, is_torn, next_line, parse
from .redaction import Redactor

# A writer holds the lock for microseconds, so one that holds it this long is stuck.
LOCK_SECONDS = 5.0
# The pauses grow slowly, or a writer that has waited long would keep losing to busy ones.
_FIRST_PAUSE_SECONDS = 0.0005
_PAUSE_GROWTH = 1.01
_MAX_ROTATIONS = 100  # No honest rotation replaces the file so often during one write.

# An agent chooses the arguments that are recorded. These keep it from making a record of any size.
_MAX_TEXT_CHARACTERS = 16_000
_MAX_DEPTH = 16
# The last record is nearly always short. The largest size has room for one and for a torn line.
_TAIL_SIZES = (4 << 10, 64 << 10, 2 * MAX_RECORD_BYTES)

# O_NONBLOCK keeps a FIFO at the path from blocking the open.
_OPEN_FLAGS = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOFOLLOW
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def _shortened(text: str) -> str:
    """Long text keeps its start, its end and its hash."""
    if len(text) <= _MAX_TEXT_CHARACTERS:
        return text
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    cut = len(text) - _MAX_TEXT_CHARACTERS
    half = _MAX_TEXT_CHARACTERS // 2
    return f"{text[:half]}[{cut} characters cut; SHA-256 of the whole: {digest}]{text[-half:]}"


def _with_large_values_as_text(fields: dict[str, Any]) -> dict[str, Any]:
    """For a record that many short strings have made too large."""
    result = {}
    for name, value in fields.items():
        text = _to_json(value)
        result[name] = _shortened(text) if len(text) > _MAX_TEXT_CHARACTERS else value
    return result


def _read_tail(fd: int, size: int) -> bytes:
    """Enough of the file's end to hold its last whole line, unless that is too long for a record."""
    for tail_size in _TAIL_SIZES:
        tail = os.pread(fd, tail_size, max(0, size - tail_size))
        whole_lines, _, _ = tail.rpartition(b"\n")
        has_start_of_last_line = b"\n" in whole_lines.rstrip()
        if has_start_of_last_line or tail_size >= size:
            break
    return tail


class AuditLog:
    """Every failure is a `BackendError`, on which the caller must not do what it meant to record."""

    def __init__(self, path: str, redactor: Redactor) -> None:
        self._path = os.path.realpath(path)
        self._redactor = redactor
        self._sandbox_id = os.urandom(4).hex()
        self._thread_lock = threading.Lock()  # The file's lock does not keep our own threads apart.
        self._fd: int | None = None
        self._is_closed = False
        self._postponed: deque[bytes] = deque()
        # This is the file as we left it. While its size is the same, nobody else has appended, and
        # the last record need not be read back.
        self._inode = 0
        self._size = -1
        self._last = ChainPosition()

    def record(self, event: str, **fields: Any) -> None:
        """Returns only once the kernel has the record. Blocks."""
        for pause in self.attempts(self.encoded(event, fields)):
            time.sleep(pause)

    def attempts(self, *records: bytes) -> Iterator[float]:
        """Write the postponed records and then these.

        While the file is locked, this yields how long to pause. The caller does the sleeping, so
        that a thread and a task can each do it in their own way.
        """
        if self.try_to_write(*records):
            return
        import tenacity  # Most writers never find the file locked.

        pauses: list[float] = []
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda is_written: not is_written),
            stop=tenacity.stop_after_delay(LOCK_SECONDS),
            wait=tenacity.wait_exponential(multiplier=_FIRST_PAUSE_SECONDS, exp_base=_PAUSE_GROWTH),
            sleep=pauses.append,
        )
        try:
            for attempt in retrying:
                if pauses:
                    yield pauses.pop()
                attempt.retry_state.set_result(self.try_to_write(*records))
        except tenacity.RetryError:
            raise self._failure("another process keeps it locked") from None

    def postpone(self, record: bytes) -> None:
        """Have it written ahead of the next record."""
        self._postponed.append(record)

    def try_to_write(self, *records: bytes) -> bool:
        """Returns False at once if another process has the file locked."""
        with self._thread_lock:
            if not (records or self._postponed):
                return True
            try:
                self._write_under_lock(records)
            except BlockingIOError:
                return False
            except OSError as error:
                self._close_file()  # The next attempt starts afresh, with what the path names then.
                raise self._failure(error.strerror) from error
        return True

    def close(self) -> None:
        """Wait until the records are on disk. Doing so for each would slow every command. Blocks."""
        with self._thread_lock:
            self._is_closed = True
            if self._fd is None:
                return
            try:
                flush(self._fd)
                # The file may be new. Its folder may since have gone, or be one that we may write
                # but not list.
                with suppress(FileNotFoundError, PermissionError):
                    flush_directory(Path(self._path).parent)
            except OSError as error:
                raise self._failure(error.strerror) from error
            finally:
                self._close_file()

    def encoded(self, event: str, fields: dict[str, Any]) -> bytes:
        """A record as JSON, redacted and bounded. It gets its number and hash when it is written."""
        heading = {"time": datetime.now(UTC).isoformat(), "sandbox": self._sandbox_id, "event": event}
        values = {name: self._json_value(value, _MAX_DEPTH) for name, value in fields.items()}
        text = _to_json(heading | values)
        if len(text) > MAX_RECORD_BYTES // 2:
            text = _to_json(heading | _with_large_values_as_text(values))
        return text.encode()

    def _json_value(self, value: Any, depth_left: int) -> Any:
        if isinstance(value, str):
            # Text is redacted before it is cut, or a cut could leave half of a secret unrecognised.
            return _shortened(self._redactor.text(value))
        if value is None or isinstance(value, int):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return value
        if depth_left == 0:
            return "[nested too deeply]"
        if isinstance(value, dict):
            return {
                self._json_value(str(key), 0): self._json_value(item, depth_left - 1) for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._json_value(item, depth_left - 1) for item in value]
        return self._json_value(str(value), 0)

    def _write_under_lock(self, records: tuple[bytes, ...]) -> None:
        fd, size = self._lock_current_file()
        try:
            if size != self._size:
                self._find_end_of_chain(fd, size)
            while self._postponed:
                self._append(fd, self._postponed.popleft())
            for record in records:
                self._append(fd, record)
        finally:
            unlock(fd)

    def _lock_current_file(self) -> tuple[int, int]:
        """Lock the file that the path names now, which after a rotation is a new one.

        Returns its descriptor and its size. Raises BlockingIOError if someone else has the lock.
        """
        if self._is_closed:
            raise OSError(errno.EBADF, "it is closed")
        for _ in range(_MAX_ROTATIONS):
            fd = self._open_file() if self._fd is None else self._fd
            if not try_lock(fd):
                raise BlockingIOError
            with suppress(FileNotFoundError):
                status = os.stat(self._path)
                if status.st_ino == self._inode:
                    return fd, status.st_size
            self._close_file()
        raise OSError(errno.ESTALE, "another process keeps replacing it")

    def _open_file(self) -> int:
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        self._fd = os.open(self._path, _OPEN_FLAGS, 0o600)
        status = os.fstat(self._fd)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file")
        self._inode = status.st_ino
        return self._fd

    def _close_file(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd = None
        self._size = -1

    def _find_end_of_chain(self, fd: int, size: int) -> None:
        """A torn last line moves into a record of its own, so that the file stays JSON Lines."""
        tail = _read_tail(fd, size)
        _, _, unterminated = tail.rpartition(b"\n")
        torn = unterminated if is_torn(unterminated) else b""
        _, _, last_line = tail.removesuffix(torn).rstrip().rpartition(b"\n")

        record = parse(last_line.removeprefix(BYTE_ORDER_MARK))
        has_no_lines = not last_line and len(tail) >= size
        if record is not None:
            self._last = record.position
        elif has_no_lines:
            self._last = ChainPosition()
        else:
            # The policy may name another of the person's files by mistake, which must not be damaged.
            raise OSError(errno.EINVAL, "its last line is not an audit record")
        self._size = size - len(torn)

        if torn:
            os.ftruncate(fd, self._size)
            self._append(fd, self.encoded("torn", {"text": torn.decode(errors="replace")}))
        elif unterminated:
            self._size += os.write(fd, b"\n")

    def _append(self, fd: int, record: bytes) -> None:
        line, position = next_line(self._last, record)
        if os.write(fd, line) < len(line):
            os.ftruncate(fd, self._size)  # A full disk must not leave half a record.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._size += len(line)
        self._last = position

    def _failure(self, reason: str | None) -> BackendError:
        return BackendError(
            f"Cannot write the audit log {self._path!r}: {reason}. Nothing runs unrecorded; "
            "correct that, or name another file as audit_log.",
            code="audit_failed",
        )

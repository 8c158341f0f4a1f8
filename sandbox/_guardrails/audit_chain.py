"""The audit log's format: JSON Lines, in which each record ends in a hash.

That hash covers the hash before it and the record's own bytes, so a record that was changed,
removed or moved breaks the chain. There is no key. Whoever can write the file can rewrite all of
it, and only a hash that was kept elsewhere shows that.

A line is torn if it is the last, and a crash interrupted its write.
"""

import hashlib
import json
import os
import re
import stat
from collections.abc import Iterator
from io import BufferedReader
from typing import Any, NamedTuple

from .._base.errors import RequestError
from .._state.formats import AUDIT_LOG

MAX_RECORD_BYTES = 1 << 20  # This bounds what a reader holds. The writer stays well below it.
BYTE_ORDER_MARK = b"\xef\xbb\xbf"  # An editor may have added one.
_MAX_LINE_BYTES = MAX_RECORD_BYTES + 8  # This leaves room for that mark and for a line ending.
_RECORD_START = b'{"version":%d,"number":' % AUDIT_LOG.version
_RECORD_END = re.compile(rb',"hash":"(?P<hash>[0-9a-f]{64})"\}')
_RECORD_END_BYTES = len(b',"hash":""}') + 64


class ChainPosition(NamedTuple):
    """A record's number and hash. The default is the position before the first record."""

    number: int = 0
    hash: str = "0" * 64


class AuditRecord(NamedTuple):
    fields: dict[str, Any]
    position: ChainPosition
    hashed_bytes: bytes


class Line(NamedTuple):
    number: int
    record: AuditRecord | None
    is_torn: bool


class Verification(NamedTuple):
    last: ChainPosition
    fault: str | None = None
    torn_line: int | None = None


def _hash(previous: ChainPosition, hashed_bytes: bytes) -> str:
    return hashlib.sha256(previous.hash.encode() + hashed_bytes).hexdigest()


def next_line(previous: ChainPosition, json_object: bytes) -> tuple[bytes, ChainPosition]:
    """The line that adds an object's fields to the chain, and its position there."""
    number = previous.number + 1
    without_braces = json_object[1:-1]
    hashed_bytes = b"%b%d,%b" % (_RECORD_START, number, without_braces)
    position = ChainPosition(number, _hash(previous, hashed_bytes))
    return b'%b,"hash":"%b"}\n' % (hashed_bytes, position.hash.encode()), position


def parse(line: bytes) -> AuditRecord | None:
    """Returns None if the line is not a record. It does not check the version or the hash."""
    if not line.startswith(b'{"version":'):
        return None
    end = _RECORD_END.fullmatch(line[-_RECORD_END_BYTES:])
    if end is None:
        return None
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return None
    number = fields.get("number")
    if type(number) is not int:  # `isinstance` would accept `true`.
        return None
    position = ChainPosition(number, end["hash"].decode())
    return AuditRecord(fields, position, line[:-_RECORD_END_BYTES])


def is_torn(last_line: bytes) -> bool:
    """Whether it is what an interrupted write leaves: the start of a record, or zeros after a power cut."""
    written = last_line.rstrip(b"\0")
    starts_like_record = _RECORD_START.startswith(written[: len(_RECORD_START)])
    ends_like_record = _RECORD_END.fullmatch(written[-_RECORD_END_BYTES:]) is not None
    return starts_like_record and not ends_like_record


def read(path: str) -> Iterator[Line]:
    """Each line that is not blank."""
    try:
        # A device such as /dev/zero would never end. A pipe does, and is allowed.
        if stat.S_ISCHR(os.stat(path).st_mode):
            raise RequestError(f"{path!r} is a device; name the file that the policy's audit_log names.")
        with open(path, "rb") as file:
            yield from _read_lines(file)
    except OSError as error:
        raise RequestError(f"Cannot read {path!r}: {error.strerror}. Name the policy's audit_log file.") from None


def _read_lines(file: BufferedReader) -> Iterator[Line]:
    number = 0
    while raw := file.readline(_MAX_LINE_BYTES):
        number += 1
        text = raw.removeprefix(BYTE_ORDER_MARK).strip()
        if not text:
            continue
        record = parse(text)
        if record is not None:
            yield Line(number, record, is_torn=False)
            continue
        # A line also lacks its ending if it is too long, but then more follows.
        is_unterminated = not raw.endswith(b"\n") and not file.peek(1)
        yield Line(number, None, is_torn=is_unterminated and is_torn(text))


def verify(path: str, expected_hash: str | None = None) -> Verification:
    """Follow the chain to its end or its first fault. Some record must have `expected_hash`."""
    last = ChainPosition()
    torn_line = None
    has_expected_hash = expected_hash is None
    for line in read(path):
        if line.is_torn:
            torn_line = line.number
            continue
        if line.record is None:
            reason = "is not an audit record: it was changed, or this is another file"
            return Verification(last, f"line {line.number} {reason}")
        fault = _why_not_next(last, line.record)
        if fault is not None:
            return Verification(last, f"line {line.number} {fault}")
        last = line.record.position
        if last.hash == expected_hash:
            has_expected_hash = True
    if not has_expected_hash:
        return Verification(last, "no record has the expected hash: the end was removed, or the log was rewritten")
    return Verification(last, torn_line=torn_line)


def _why_not_next(previous: ChainPosition, record: AuditRecord) -> str | None:
    if record.fields["version"] != AUDIT_LOG.version:
        return f"is not of format version {AUDIT_LOG.version}: it was changed, or needs a newer release of sandbox"
    expected_number = previous.number + 1
    if record.position.number != expected_number:
        return f"holds record {record.position.number}, not {expected_number}: records were removed or reordered"
    if record.position.hash != _hash(previous, record.hashed_bytes):
        return "does not match its hash: the record was changed"
    return None

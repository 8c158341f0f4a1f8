"""The audit log's format: JSON Lines, each record ending in a hash that covers it and the hash before it."""

import hashlib
import json
import os
import re
import stat
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._base.errors import RequestError

VERSION = 1
MAX_RECORD_BYTES = 1 << 20
_OPENING = b'{"version":%d,"number":' % VERSION
_SEAL = re.compile(rb',"hash":"([0-9a-f]{64})"\}')
_SEAL_BYTES = len(b',"hash":""}') + 64


class Link(NamedTuple):
    """A place in the chain. The default is the place before the first record."""

    number: int = 0
    hash: str = "0" * 64


class Record(NamedTuple):
    fields: dict[str, Any]
    link: Link
    body: bytes


class Verification(NamedTuple):
    last: Link
    fault: str | None = None
    torn_line: int | None = None


def _hash(previous: Link, body: bytes) -> str:
    return hashlib.sha256(previous.hash.encode() + body).hexdigest()


def seal(previous: Link, fields: bytes) -> tuple[bytes, Link]:
    """The line that adds the JSON object `fields` to the chain, and its place there."""
    body = b"%b%d,%b" % (_OPENING, previous.number + 1, fields[1:-1])
    link = Link(previous.number + 1, _hash(previous, body))
    return b'%b,"hash":"%b"}\n' % (body, link.hash.encode()), link


def parse(line: bytes) -> Record | None:
    if not (line.startswith(b'{"version":') and (sealed := _SEAL.fullmatch(line[-_SEAL_BYTES:]))):
        return None
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return None
    number = fields.get("number")
    return Record(fields, Link(number, sealed[1].decode()), line[:-_SEAL_BYTES]) if type(number) is int else None


def is_torn(unterminated: bytes) -> bool:
    """Whether a last line is what an interrupted write leaves: the start of a record, or zeros after a power cut."""
    start = unterminated.rstrip(b"\0")
    return _OPENING.startswith(start[: len(_OPENING)]) and not _SEAL.fullmatch(start[-_SEAL_BYTES:])


def read(path: str) -> Iterator[tuple[int, Record | None, bool]]:
    """Each line's number, its record if it is one, and whether it is torn."""
    try:
        if stat.S_ISCHR(os.stat(path).st_mode):
            raise RequestError(f"{path!r} is a device; name the file that the policy's audit_log names.")
        with open(path, "rb") as file:
            for number, raw in enumerate(iter(lambda: file.readline(MAX_RECORD_BYTES + 8), b""), 1):
                if line := raw.removeprefix(b"\xef\xbb\xbf").strip():
                    record = parse(line)
                    yield (
                        number,
                        record,
                        record is None and not raw.endswith(b"\n") and not file.peek(1) and is_torn(line),
                    )
    except OSError as error:
        raise RequestError(f"Cannot read {path!r}: {error.strerror}. Name the policy's audit_log file.") from None


def verify(path: str, expected_hash: str | None = None) -> Verification:
    """Follow the chain to its end or its first fault. Only a hash kept elsewhere shows that the end was cut off."""
    last, torn_line, missing = Link(), None, expected_hash
    for line, record, torn in read(path):
        if torn:
            torn_line = line
        elif record is None:
            return Verification(last, f"line {line} is not an audit record: it was changed, or this is another file")
        elif fault := _fault(last, record):
            return Verification(last, f"line {line} {fault}")
        else:
            last = record.link
            missing = None if last.hash == missing else missing
    if missing is not None:
        return Verification(last, "no record has the expected hash: the end was removed, or the log was rewritten")
    return Verification(last, torn_line=torn_line)


def _fault(previous: Link, record: Record) -> str | None:
    if record.fields["version"] != VERSION:
        return f"is not of format version {VERSION}: it was changed, or needs a newer release of sandbox"
    if record.link.number != previous.number + 1:
        return f"holds record {record.link.number}, not {previous.number + 1}: records were removed or reordered"
    if record.link.hash != _hash(previous, record.body):
        return "does not match its hash: the record was changed"
    return None

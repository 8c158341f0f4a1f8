"""Reading and checking an audit log."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .._base.errors import RequestError
from .._guardrails import audit_chain


@dataclass(frozen=True)
class AuditCheck:
    """`records` counts the sound records before any `fault`. Only an intact log with records has a `final_hash`.

    `torn_line` is the number of a last line that a crash cut short, which is no fault.
    """

    records: int
    fault: str | None
    torn_line: int | None
    final_hash: str | None


@dataclass(frozen=True)
class AuditLine:
    """A line of an audit log. `record` is None if the line is `torn`, or is no record at all."""

    number: int
    record: Mapping[str, Any] | None
    torn: bool


def verify_audit_log(file: str | os.PathLike[str], expected_hash: str | None = None) -> AuditCheck:
    """Find a changed, removed or reordered record. Only an earlier `final_hash` shows that the end was cut off."""
    if expected_hash is not None:
        expected_hash = expected_hash.strip().lower()
        if not re.fullmatch("[0-9a-f]{64}", expected_hash):
            raise RequestError(
                "A final hash has 64 hexadecimal digits. Give one from an earlier check.",
                details={"argument": "expected_hash"},
            )
    last, fault, torn_line = audit_chain.verify(os.fspath(file), expected_hash)
    final_hash = last.hash if last.number and not fault else None
    return AuditCheck(last.number, fault, torn_line, final_hash)


def read_audit_log(file: str | os.PathLike[str]) -> Iterator[AuditLine]:
    """Each line that is not empty. This does not check the hashes."""
    for number, record, torn in audit_chain.read(os.fspath(file)):
        yield AuditLine(number, record.fields if record else None, torn)

"""Adds hosts to a person's policy file, and leaves every other byte of it as it is.

Nothing here parses TOML or JSON. Each way of making the edit is tried in turn, and one counts only if the real parser
then finds the old settings with the new list. So text in a comment or a string cannot mislead it.
"""

import json
import os
import re
import tomllib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from .._base.durable import flush
from .._base.errors import PolicyError
from .._base.text import BOM, unix_lines
from .._policy.model import SandboxPolicy

_MAX_ATTEMPTS = 1000
_KEY = re.compile(r"""(?:\bnetwork|"network"|'network')\s*[=:]\s*""")
_STRING = re.compile(r""""[^"\r\n]*"|'[^'\r\n]*'""")
_LINE_END = re.compile(r"\r\n|\r|\n")


def add_hosts(path: str, hosts: Sequence[str]) -> None:
    """It writes in place. A new file would lift the mount that protects this one, and so restart the sandbox."""
    allowed = SandboxPolicy.load(path).network
    if allowed == "open":
        return
    # A file's list replaces the one that it inherits, so a file that has none needs those entries too.
    present = [] if allowed == "none" else list(allowed)
    new = [host for host in dict.fromkeys(hosts) if host not in present]
    if not new:
        return
    try:
        with open(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "r+b") as file:
            old = file.read()
            edited = _edited(old.decode(), present, new, is_json=Path(path).suffix.lower() == ".json")
            if edited is None:
                raise PolicyError(f"{path}: cannot tell where the hosts go. Add them to `network` yourself.")
            _overwrite(file.fileno(), old, edited.encode())
    except OSError as error:
        raise PolicyError(f"{path}: {error.strerror}. Add the hosts to `network` yourself.") from None


def _overwrite(fd: int, old: bytes, new: bytes) -> None:
    """The file grows first, by blanks that change no meaning. So a full disk cannot leave it half written."""
    growth = b" " * (len(new) - len(old))
    if os.pwrite(fd, growth, len(old)) < len(growth):
        os.ftruncate(fd, len(old))
        raise PolicyError("The policy file's disk is full. Free some space, and try again.")
    os.pwrite(fd, new, 0)
    os.ftruncate(fd, len(new))
    flush(fd)


def _edited(text: str, present: list[str], new: list[str], *, is_json: bool) -> str | None:
    before = _parsed(text, is_json)
    if before is None:
        return None
    found = _LINE_END.search(text)
    line_end = found[0] if found else "\n"
    own = before.get("network")
    if isinstance(own, list):
        wanted = [*own, *new]
        attempts = _with_entries_appended(text, new, line_end)
    else:
        wanted = [*present, *new]
        if own is None:
            attempts = _with_key_added(text, wanted, line_end, is_json)
        else:
            attempts = _with_value_replaced(text, wanted)
    for attempt in islice(attempts, _MAX_ATTEMPTS):
        if _parsed(attempt, is_json) == before | {"network": wanted}:
            return attempt
    return None


def _parsed(text: str, is_json: bool) -> dict[str, Any] | None:
    plain = unix_lines(text.removeprefix(BOM))
    try:
        settings: dict[str, Any] = json.loads(plain) if is_json else tomllib.loads(plain)
    except ValueError:
        return None
    return settings


def _inserted(text: str, position: int, addition: str) -> str:
    return text[:position] + addition + text[position:]


def _with_entries_appended(text: str, new: list[str], line_end: str) -> Iterator[str]:
    quoted = [json.dumps(host, ensure_ascii=False) for host in new]
    for key in _KEY.finditer(text):
        yield _inserted(text, key.end() + 1, ", ".join(quoted))  # The list is empty.
        for entry in _STRING.finditer(text, key.end()):
            before_entry = _LINE_END.split(text[: entry.start()])[-1]
            rest_of_line = _LINE_END.split(text[entry.end() :], maxsplit=1)[0]
            if not before_entry.strip():
                # Each entry has a line of its own, and this one keeps its comment.
                lines = ",".join(f"{line_end}{before_entry}{host}" for host in quoted)
                end = entry.end() + len(rest_of_line)
                yield _inserted(text, end, f"{lines},")
                yield _inserted(_inserted(text, end, lines), entry.end(), ",")
            yield _inserted(text, entry.end(), "".join(f", {host}" for host in quoted))


def _with_value_replaced(text: str, wanted: list[str]) -> Iterator[str]:
    for key in _KEY.finditer(text):
        if value := _STRING.match(text, key.end()):
            yield text[: value.start()] + json.dumps(wanted, ensure_ascii=False) + text[value.end() :]


def _with_key_added(text: str, wanted: list[str], line_end: str, is_json: bool) -> Iterator[str]:
    value = json.dumps(wanted, ensure_ascii=False)
    if is_json:
        start = text.index("{") + 1
        blanks = text[start : len(text) - len(text[start:].lstrip())]
        yield _inserted(text, start, f'{blanks}"network": {value},')
        yield _inserted(text, start, f'"network": {value}')
        return
    for line in re.finditer(r"\bextends\b[^\r\n]*", text):
        yield _inserted(text, line.end(), f"{line_end}network = {value}")
    start = len(BOM) if text.startswith(BOM) else 0
    yield _inserted(text, start, f"network = {value}{line_end}")

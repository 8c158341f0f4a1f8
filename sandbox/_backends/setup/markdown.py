"""The head of a skill, a command or a subagent: which keys pass, and without what. No I/O.

It goes by lines, as agents accept heads that are no valid YAML.
"""

import re
from collections.abc import Sequence

from . import credentials, rules, settings, widening

_START = re.compile(r"(?:\xef\xbb\xbf)?\s*+(---(?:yaml)?[ \t]*+(?:\r*+\n|\r))", re.ASCII)
_END = re.compile(r"[\r\n]---[ \t]*+(?:[\r\n]|\Z)")
_ALLOWING_KEYS = ("allowed-tools", "tools")
_DENYING_KEYS = ("disallowed-tools", "disallowedTools")
_TABLE_KEY = "permission"


def with_listed_keys(text: str, keys: Sequence[str]) -> str:
    opening, entries, rest = _split(text)
    return opening + "".join(entry for key, entry in entries if key in keys) + rest


def without_credentials(text: str) -> str:
    """Raises ValueError if a table of rules holds a credential and cannot be parsed."""
    opening, entries, rest = _split(text)
    public = [_public_entry(key, entry) for key, entry in entries]
    if public != [entry for _, entry in entries]:
        text = opening + "".join(public) + rest
    return credentials.replaced(text)


def _public_entry(key: str, entry: str) -> str:
    if key in _DENYING_KEYS:
        return credentials.replaced(widening.tool_rules(entry), credentials.in_command)
    if key in _ALLOWING_KEYS:
        return credentials.replaced(entry, credentials.in_command)
    if key == _TABLE_KEY and credentials.in_command(entry):
        table = settings.parse("head.yaml", entry.encode("latin-1").decode())
        return settings.render("head.yaml", {key: rules.screened_table(table.get(key))}).decode("latin-1")
    return entry


def _split(text: str) -> tuple[str, list[tuple[str, str]], str]:
    """The head's first line, each key with all its lines, and the rest from the head's last line on."""
    opening = _START.match(text)
    closing = _END.search(text, opening.end() - 1) if opening else None
    if opening is None or closing is None:
        return "", [], text
    end = closing.start() + 1
    entries: list[tuple[str, list[str]]] = [("", [])]
    for line in re.findall(r"[^\r\n]*+(?:\r\n|\r|\n)", text[opening.end() : end]):
        if line.startswith("#"):
            continue  # A comment does not end the list that it stands in, which may be of denied tools.
        if not line.startswith((" ", "\t", "-", "\r", "\n")):
            entries.append((line.partition(":")[0].strip(" \t\"'"), []))
        entries[-1][1].append(line)
    return opening[1], [(key, "".join(lines)) for key, lines in entries], text[end:]

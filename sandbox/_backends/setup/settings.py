"""Files of settings: their formats, the keys that pass, and merging those into the agent's own file. No I/O."""

import copy
import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tomli_w

from ..._base.text import utf8_text
from ..._policy.sections import SettingsFile

Table = dict[str, Any]
Key = tuple[str, ...]

MAX_BYTES = 32 << 20  # Some agents keep their history in the same file.
SUFFIXES = (".json", ".jsonc", ".toml", ".yml", ".yaml")
_MAX_YAML_BYTES = 1 << 18  # Its parser is slow.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")


def parse(path: str, text: str) -> Table:
    """Raises ValueError, whose words quote nothing of the file."""
    try:
        if path.endswith(".toml"):
            table = tomllib.loads(text)
        elif path.endswith((".yml", ".yaml")):
            table = _parse_yaml(text)
        else:
            table = _parse_json(text)
    except (ValueError, RecursionError) as error:
        line = re.search(r"line \d+", str(error))
        where = f", at {line[0]}" if line else ""
        raise ValueError(f"it is not valid {path.rpartition('.')[2].upper()}{where}") from None
    if not isinstance(table, dict):
        raise ValueError("it is not a table of settings")
    return table


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        without_comments = _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
        return json.loads(_LAST_COMMA.sub(r"\1", without_comments).rstrip() or "{}")


def _parse_yaml(text: str) -> Any:
    import yaml  # type: ignore[import-untyped]

    try:
        # A few aliases can stand for more data than fits in memory.
        if len(text) > _MAX_YAML_BYTES or any(isinstance(each, yaml.AliasToken) for each in yaml.scan(text)):
            raise ValueError("too large")
        return yaml.safe_load(text) or {}
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None


def render(path: str, table: Table) -> bytes:
    if path.endswith(".toml"):
        return tomli_w.dumps(table).encode()
    if path.endswith((".yml", ".yaml")):
        import yaml

        return str(yaml.safe_dump(table, sort_keys=False)).encode()
    return json.dumps(table, indent=2).encode() + b"\n"


def matching(value: object, pattern: Sequence[str]) -> Iterator[tuple[Key, Any]]:
    """Each key that the pattern stands for, with its value."""
    if not pattern:
        yield (), value
    elif isinstance(value, dict):
        for name in value:
            if pattern[0] in ("*", name) and isinstance(name, str):
                for key, found in matching(value[name], pattern[1:]):
                    yield (name, *key), found


def put(table: Table, key: Key, value: object) -> None:
    for name in key[:-1]:
        if not isinstance(table.get(name), dict):
            table[name] = {}
        table = table[name]
    table[key[-1]] = value


def _get(table: Any, key: Key) -> Any:
    for name in key:
        if not isinstance(table, dict):
            return None
        table = table.get(name)
    return table


def _leaves(table: Table) -> Iterator[tuple[Key, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            for key, leaf in _leaves(value):
                yield (name, *key), leaf
        else:
            yield (name,), value


@dataclass
class Picked:
    """What passes of one file."""

    rules: SettingsFile
    table: Table
    # The keys that are replaced and removed as a whole. One server is such a key, since half of one would not start.
    units: list[Key]
    is_broken: bool = False  # The host's file cannot be read, so what passed before stays.

    def merged(self, path: str, present: bytes, earlier_units: Sequence[Key]) -> bytes:
        """The agent's file with the host's keys in it. If that changes nothing, it is `present` itself."""
        try:
            own = parse(path, utf8_text(present))
            table = self._laid_over(copy.deepcopy(own), earlier_units)
            # Of two rules the later may win, so their order counts too.
            is_same = json.dumps(table, default=str) == json.dumps(own, default=str)
            return present if is_same else render(path, table)
        except (ValueError, TypeError, RecursionError):  # A command has spoilt it.
            return render(path, self._laid_over({}, ()))

    def _laid_over(self, table: Table, earlier_units: Sequence[Key]) -> Table:
        gone = set() if self.is_broken else set(earlier_units) - set(self.units)
        for key in gone:
            parent = _get(table, key[:-1])
            if isinstance(parent, dict):
                parent.pop(key[-1], None)
        for key in self.units:
            put(table, key, _get(self.table, key))
        for key, value in _leaves(self.rules.defaults):
            if _get(table, key) is None:
                put(table, key, value)
        for key, value in _leaves(self.rules.fixed):
            if isinstance(value, list):
                put(table, key, [*_as_list(_get(self.table, key)), *value])
            else:
                put(table, key, value)
        return table


def _as_list(value: object) -> list[object]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]

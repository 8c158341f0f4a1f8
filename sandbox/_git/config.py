"""The grammar of git's configuration files. No I/O."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_BLANK = re.compile(r"(?:[ \t\r\n]+|[#;][^\n]*)*+")
_HEADER = re.compile(r'\[(?!\])([A-Za-z0-9.-]*)(?:[ \t\r]+"((?:[^"\\\n]|\\[^\n])*+)")?\]')
_NAME = re.compile(r"([A-Za-z][A-Za-z0-9-]*)[ \t]*(=|\n|\Z)")
_PIECE = re.compile(r'\\(?:.|\Z)|"|[ \t\r]|[#;]|[^\\" \t\r#;\n]+', re.DOTALL)
_ESCAPES = {"\\\n": "", "\\": "", "\\t": "\t", "\\b": "\b", "\\n": "\n", "\\\\": "\\", '\\"': '"'}
_WRITTEN = str.maketrans({"\t": "\\t", "\b": "\\b", "\n": "\\n", "\\": "\\\\", '"': '\\"'})


class Setting(NamedTuple):
    section: str  # in small letters, as is `name`
    subsection: str | None
    name: str
    value: str | None  # None for a name that stands alone, which means true

    @property
    def key(self) -> str:
        return ".".join(part for part in self[:3] if part is not None)

    @property
    def kind(self) -> str:
        """The key with a star for its subsection, as in `remote.*.url`."""
        return f"{self.section}.{self.name}" if self.subsection is None else f"{self.section}.*.{self.name}"


class Located(NamedTuple):
    setting: Setting
    start: int
    end: int


def parse(content: bytes) -> list[Setting]:
    """Raises ValueError where git would refuse the file."""
    return [each.setting for each in _scan(_text(content))]


def parse_leniently(content: bytes) -> list[Setting]:
    """The settings before the first mistake."""
    found = []
    try:
        for each in _scan(_text(content)):
            found.append(each.setting)
    except ValueError:
        pass
    return found


def from_listing(row: str) -> Setting:
    """One row of `git config --list -z`."""
    key, has_value, value = row.partition("\n")
    section, _, rest = key.partition(".")
    subsection, has_subsection, name = rest.rpartition(".")
    return Setting(section, subsection if has_subsection else None, name, value if has_value else None)


def render(settings: Iterable[Setting]) -> bytes:
    lines, heading = [], None
    for setting in settings:
        if setting[:2] != heading:
            heading = setting[:2]
            lines.append(_header(setting))
        lines.append(_line(setting))
    return os.fsencode("".join(lines))


def with_values(content: bytes, changes: dict[str, list[Setting]]) -> bytes:
    """`content` with each key of `changes` given those settings instead. Comments and other lines stay."""
    text = _text(content)
    kept, position, last_heading = [], 0, None
    placed: set[str] = set()
    for setting, start, end in _scan(text):
        last_heading = setting[:2] if not text[end:].strip() else None
        if setting.key in changes:
            kept.append(text[position:start].rstrip(" \t"))
            if setting.key not in placed:
                kept += map(_line, changes[setting.key])
                placed.add(setting.key)
            position = end
    kept.append(text[position:])
    added = [setting for key, settings in changes.items() if key not in placed for setting in settings]
    ending = render(added)
    if added and added[0][:2] == last_heading:
        ending = ending.partition(b"\n")[2]
    before = os.fsencode("".join(kept))
    return before + ending if before.endswith(b"\n") or not before else before + b"\n" + ending


def by_key(settings: Iterable[Setting]) -> dict[str, list[Setting]]:
    grouped: dict[str, list[Setting]] = {}
    for setting in settings:
        grouped.setdefault(setting.key, []).append(setting)
    return grouped


def changes(old: dict[str, list[Setting]], new: dict[str, list[Setting]]) -> dict[str, list[Setting]]:
    """The new settings of each key that differs, as `with_values` takes them. A removed key has none."""
    return {key: new.get(key, []) for key in (*new, *old) if old.get(key) != new.get(key)}


def _text(content: bytes) -> str:
    return os.fsdecode(content).removeprefix("\ufeff").replace("\r\n", "\n")


def _header(setting: Setting) -> str:
    if setting.subsection is None:
        return f"[{setting.section}]\n"
    quoted = setting.subsection.replace("\\", "\\\\").replace('"', '\\"')
    return f'[{setting.section} "{quoted}"]\n'


def _line(setting: Setting) -> str:
    if setting.value is None:
        return f"\t{setting.name}\n"
    value = setting.value.translate(_WRITTEN)
    if value != value.strip() or re.search("[#;\r]", value):
        value = f'"{value}"'
    return f"\t{setting.name} = {value}\n"


def _scan(text: str) -> Iterator[Located]:
    position, section, subsection = 0, "", None
    while True:
        blank = _BLANK.match(text, position)
        position = blank.end() if blank else position
        if position == len(text):
            return
        if header := _HEADER.match(text, position):
            section, dot, rest = header[1].lower().partition(".")
            parts = [rest] if dot else []
            if header[2] is not None:
                parts.append(re.sub(r"\\(.)", r"\1", header[2]))
            subsection = ".".join(parts) if parts else None
            position = header.end()
        elif name := _NAME.match(text, position):
            value, end = _value(text, name.end()) if name[2] == "=" else (None, name.end())
            yield Located(Setting(section, subsection, name[1].lower(), value), position, end)
            position = end
        else:
            raise ValueError(f"line {text.count(chr(10), 0, position) + 1} is not understood")


def _value(text: str, position: int) -> tuple[str, int]:
    """A value, and where its line ends."""
    pieces: list[str] = []
    spaces, is_quoted = "", False
    while found := _PIECE.match(text, position):
        piece, position = found[0], found.end()
        if not is_quoted and piece in "#;":
            break
        if not is_quoted and piece in " \t\r":
            spaces += " " if any(pieces) else ""
            continue
        if piece == '"':
            is_quoted, piece = not is_quoted, ""
        elif piece[0] == "\\":
            if piece not in _ESCAPES:
                raise ValueError(f"{piece!r} is not an escape")
            piece = _ESCAPES[piece]
        if spaces or piece:
            pieces.append(spaces + piece)
        spaces = ""
    if is_quoted:
        raise ValueError("a quote is not closed")
    return "".join(pieces), text.find("\n", position) + 1 or len(text)

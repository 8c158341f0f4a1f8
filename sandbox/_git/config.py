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
    def heading(self) -> tuple[str, str | None]:
        """What the `[section "subsection"]` line above it says."""
        return self.section, self.subsection

    @property
    def key(self) -> str:
        if self.subsection is None:
            return f"{self.section}.{self.name}"
        return f"{self.section}.{self.subsection}.{self.name}"

    @property
    def kind(self) -> str:
        """The key with a star for its subsection, as in `remote.*.url`."""
        if self.subsection is None:
            return self.key
        return f"{self.section}.*.{self.name}"


class Located(NamedTuple):
    """A setting, and where its line lies in the text."""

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
    lines = []
    heading = None
    for setting in settings:
        if setting.heading != heading:
            heading = setting.heading
            lines.append(_header(setting))
        lines.append(_line(setting))
    return os.fsencode("".join(lines))


def with_values(content: bytes, changes: dict[str, list[Setting]]) -> bytes:
    """`content` with each key of `changes` given those settings instead. Comments and other lines stay.

    A key's new settings take the place of its first line. Keys that are new go at the end.
    """
    text = _text(content)
    pieces = []
    position = 0
    replaced: set[str] = set()
    final_heading = None  # Known only if the file ends with a setting.
    for setting, start, end in _scan(text):
        if not text[end:].strip():
            final_heading = setting.heading
        if setting.key not in changes:
            continue
        pieces.append(text[position:start].rstrip(" \t"))
        if setting.key not in replaced:
            pieces.extend(_line(new) for new in changes[setting.key])
            replaced.add(setting.key)
        position = end
    pieces.append(text[position:])
    edited = os.fsencode("".join(pieces))
    if edited and not edited.endswith(b"\n"):
        edited += b"\n"

    added = [setting for key, settings in changes.items() if key not in replaced for setting in settings]
    ending = render(added)
    if added and added[0].heading == final_heading:
        ending = ending.partition(b"\n")[2]  # The header need not be repeated.
    return edited + ending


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
    """Raises ValueError at the first mistake, after yielding the settings before it."""
    position = 0
    section = ""
    subsection = None
    while True:
        if blank := _BLANK.match(text, position):
            position = blank.end()
        if position == len(text):
            return
        if header := _HEADER.match(text, position):
            section, subsection = _heading(header)
            position = header.end()
        elif name := _NAME.match(text, position):
            value = None
            end = name.end()
            if name[2] == "=":
                value, end = _value(text, end)
            yield Located(Setting(section, subsection, name[1].lower(), value), position, end)
            position = end
        else:
            line_number = text.count("\n", 0, position) + 1
            raise ValueError(f"line {line_number} is not understood")


def _heading(header: re.Match[str]) -> tuple[str, str | None]:
    """git accepts `[section.subsection]` as well as `[section "subsection"]`, and even both at once."""
    section, dot, dotted = header[1].lower().partition(".")
    parts = []
    if dot:
        parts.append(dotted)
    if header[2] is not None:
        parts.append(re.sub(r"\\(.)", r"\1", header[2]))
    subsection = ".".join(parts) if parts else None
    return section, subsection


def _value(text: str, position: int) -> tuple[str, int]:
    """The value that starts at `position`, and where its line ends."""
    pieces: list[str] = []
    spaces = ""  # Outside quotes, these count only if something comes both before and after them.
    is_quoted = False
    while found := _PIECE.match(text, position):
        piece = found[0]
        position = found.end()
        if not is_quoted and piece in "#;":
            break
        if not is_quoted and piece in " \t\r":
            if pieces:
                spaces += " "
            continue
        if piece == '"':
            is_quoted = not is_quoted
            piece = ""
        elif piece.startswith("\\"):
            if piece not in _ESCAPES:
                raise ValueError(f"{piece!r} is not an escape")
            piece = _ESCAPES[piece]
        if spaces or piece:
            pieces.append(spaces + piece)
        spaces = ""
    if is_quoted:
        raise ValueError("a quote is not closed")
    line_break = text.find("\n", position)
    end = len(text) if line_break == -1 else line_break + 1
    return "".join(pieces), end

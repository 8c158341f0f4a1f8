"""Keeps known secrets out of text and streams.

It catches accidents, since a command can always invent another encoding. There are two passes.
The first replaces literals, which are the usual spellings of each secret. The second replaces the
matches of the policy's patterns, outside the placeholders that the first has left.
"""

import base64
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import quote, quote_plus

PLACEHOLDER_PREFIX = "[REDACTED:"
_PATTERN_PLACEHOLDER = f"{PLACEHOLDER_PREFIX}pattern]".encode()

# Shorter pieces of a secret would turn up in ordinary output by chance.
_SHORTEST_BASE64 = 6
_SHORTEST_LINE = 16
_BASE64_COLUMNS = 76  # The `base64` command wraps its output here.
_TO_URL_SAFE_BASE64 = bytes.maketrans(b"+/", b"-_")

# A stream must cut a line that does not end. It then still finds matches up to this length.
_LONGEST_SURE_MATCH = 4096
_MAX_HELD_MATCH = 2 * _LONGEST_SURE_MATCH
_MAX_HELD_LINE = 3 * _LONGEST_SURE_MATCH

# Each earlier value slows the search. One that this many have replaced has long expired.
_MAX_REMEMBERED_VALUES = 256

_Span = tuple[int, int, bytes]  # A start, an end, and what replaces the bytes between them.


def _spellings(secret: str) -> Iterator[bytes]:
    """The spellings in which a secret gets printed."""
    yield secret.encode()
    yield secret.strip().encode()
    for escaped in _escaped_spellings(secret):
        yield escaped.encode()
    yield from _base64_spellings(secret.encode())
    yield from _single_lines(secret.encode())


def _escaped_spellings(secret: str) -> Iterator[str]:
    import html  # Its tables take time to load, and most sandboxes have no secret.

    like_javascript = quote(secret, safe="!*'()")
    for in_url in (quote(secret), quote(secret, safe=""), quote_plus(secret), like_javascript):
        yield in_url
        yield re.sub("%..", lambda escape: escape[0].lower(), in_url)
    in_json = json.dumps(secret)[1:-1]
    yield in_json
    yield in_json.replace("/", "\\/")
    yield html.escape(secret)
    # In single quotes, as `shlex.join` and then bash's `set -x` write a command.
    yield secret.replace("'", "'\"'\"'")
    yield secret.replace("'", "'\\''")


def _base64_spellings(secret: bytes) -> Iterator[bytes]:
    alone = base64.b64encode(secret)
    encodings = [alone, alone.rstrip(b"=")]
    # base64 encodes three bytes at a time, so inside a longer text a secret has three spellings.
    encodings += [_base64_at_offset(secret, offset) for offset in range(3)]
    for encoding in encodings:
        if len(encoding) >= _SHORTEST_BASE64:
            yield encoding
            yield encoding.translate(_TO_URL_SAFE_BASE64)


def _base64_at_offset(secret: bytes, offset: int) -> bytes:
    """The characters whose six bits all come from the secret, when `offset` bytes go before it."""
    first_bit = offset * 8
    end_bit = first_bit + len(secret) * 8
    first_character = (first_bit + 5) // 6  # This rounds up.
    end_character = end_bit // 6
    return base64.b64encode(bytes(offset) + secret)[first_character:end_character]


def _single_lines(secret: bytes) -> Iterator[bytes]:
    """Programs number, indent and search lines one at a time, which breaks up a long secret."""
    encoded = _base64_at_offset(secret, 0)
    wrapped = [encoded[start : start + _BASE64_COLUMNS] for start in range(0, len(encoded), _BASE64_COLUMNS)]
    for line in (*secret.splitlines(), *wrapped, b"\n".join(wrapped)):
        stripped = line.strip()
        if len(stripped) >= _SHORTEST_LINE:
            yield stripped


def _replace_spans(data: bytes, spans: Iterable[_Span]) -> bytes:
    """Without any span, this returns `data` itself and copies nothing."""
    pieces = []
    position = 0
    for start, end, replacement in spans:
        pieces += [data[position:start], replacement]
        position = end
    if not pieces:
        return data
    pieces.append(data[position:])
    return b"".join(pieces)


def _any_of(literals: Iterable[bytes]) -> re.Pattern[bytes]:
    # If one secret starts with another, the longer must win, or its end would be left in the text.
    longest_first = sorted(literals, key=len, reverse=True)
    return re.compile(b"|".join(map(re.escape, longest_first)))


def _compile_patterns(patterns: Sequence[str]) -> list[Any]:
    if not patterns:
        return []
    import re2  # It takes linear time, whatever a command prints.

    return [re2.compile(f"(?m){pattern}".encode()) for pattern in patterns]


def _named_placeholder(name: str, found: bytes) -> bytes:
    return f"{PLACEHOLDER_PREFIX}{name}]".encode()


class ChangingSecrets(Mapping[str, str]):
    """The current values of secrets. A `Redactor` that is given these also finds later and earlier ones.

    Other threads read them, so each change makes new objects.
    """

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = dict(values)
        self.history = tuple(values.items())  # Each name with each value that it has had.

    def __getitem__(self, name: str) -> str:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def set(self, name: str, value: str | None) -> None:
        """None withdraws the secret."""
        if self._values.get(name) == value:
            return
        values = {other: text for other, text in self._values.items() if other != name}
        if value is not None:
            values[name] = value
        current = tuple(values.items())
        earlier = [pair for pair in self.history if pair not in current]
        # The history comes first, so that no value is in use before it is redacted.
        self.history = (*earlier[-_MAX_REMEMBERED_VALUES:], *current)
        self._values = values


class _Literals:
    """The spellings of some secrets, and what replaces each. It never changes."""

    def __init__(self, secrets: Iterable[tuple[str, str]], replacement: Callable[[str, bytes], bytes]) -> None:
        by_spelling = {}
        for name, secret in secrets:
            for spelling in _spellings(secret):
                if spelling:
                    by_spelling[spelling] = replacement(name, spelling)
        self._placeholders = [*dict.fromkeys(by_spelling.values()), _PATTERN_PLACEHOLDER]

        # Text may be redacted twice. A placeholder that happens to contain a secret is therefore
        # replaced by itself, so that the second time leaves it whole.
        self.replacements: dict[bytes, bytes] = {}
        for placeholder in self._placeholders:
            if any(spelling in placeholder for spelling in by_spelling):
                self.replacements[placeholder] = placeholder
        self.replacements.update(by_spelling)
        self.shortest = min((len(spelling.decode()) for spelling in by_spelling), default=0)

    @cached_property
    def any_literal(self) -> re.Pattern[bytes]:
        return _any_of(self.replacements)

    @cached_property
    def any_placeholder(self) -> re.Pattern[bytes]:
        return _any_of(self._placeholders)


class Redactor:
    """Replaces each secret with `[REDACTED:NAME]`, and each match of a pattern with `[REDACTED:pattern]`.

    Patterns are RE2's. `replacement` can choose other text for a secret. It gets the secret's name
    and the spelling that was found. `looks_for` can leave out a secret, by its name and value.
    A redactor that will never have anything to look for is false.
    """

    def __init__(
        self,
        secrets: Mapping[str, str],
        patterns: Sequence[str] = (),
        *,
        replacement: Callable[[str, bytes], bytes] = _named_placeholder,
        looks_for: Callable[[str, str], bool] = lambda name, value: True,
    ) -> None:
        self._replacement = replacement
        self._looks_for = looks_for
        self._patterns = _compile_patterns(patterns)
        self._changing: ChangingSecrets | None = None
        history = tuple(secrets.items())
        if isinstance(secrets, ChangingSecrets):
            self._changing = secrets
            history = secrets.history
        # These are one attribute, so that a thread never sees the one without the other.
        self._known = (history, self._literals_of(history))

    def __bool__(self) -> bool:
        return self._changing is not None or bool(self._patterns or self._literals().replacements)

    def text(self, text: str) -> str:
        if not self._patterns:
            literals = self._literals()
            if len(text) < literals.shortest or not literals.replacements:
                return text
        data = text.encode(errors="surrogatepass")
        redacted = self.data(data)
        if redacted is data:
            return text
        return redacted.decode(errors="surrogatepass")

    def data(self, data: bytes) -> bytes:
        without_literals = _replace_spans(data, self._find_literals(data))
        return self._replace_patterns(without_literals)

    def value(self, value: Any) -> Any:
        """A JSON-ready value with every string in it redacted."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.value(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.value, value))
        if isinstance(value, tuple):
            return tuple(map(self.value, value))
        return value

    def stream(self, *, interactive: bool = False) -> "RedactingStream":
        """`interactive` is for terminals, where a prompt cannot wait for its line to end."""
        return RedactingStream(self, holds_lines=bool(self._patterns) and not interactive)

    def _literals(self) -> _Literals:
        history, literals = self._known
        if self._changing is not None and self._changing.history is not history:
            history = self._changing.history
            literals = self._literals_of(history)
            self._known = (history, literals)
        return literals

    def _literals_of(self, secrets: Iterable[tuple[str, str]]) -> _Literals:
        wanted = [(name, value) for name, value in secrets if self._looks_for(name, value)]
        return _Literals(wanted, self._replacement)

    def _find_literals(self, data: bytes) -> list[_Span]:
        # Nearly all output is clean, and a substring search says so many times faster than the
        # regular expression does.
        literals = self._literals()
        if not any(map(data.__contains__, literals.replacements)):
            return []
        return [(*found.span(), literals.replacements[found[0]]) for found in literals.any_literal.finditer(data)]

    def _start_of_partial_literal(self, data: bytes, start: int) -> int:
        """The first position from `start` on where the rest of `data` could grow into a literal.

        If there is none, it is the length of `data`.
        """
        size = len(data)
        earliest = size
        for literal in self._literals().replacements:
            first_byte = literal[0]
            # From any earlier position, the rest would be as long as the whole literal.
            position = data.find(first_byte, max(start, size - len(literal) + 1), earliest)
            while position >= 0 and not literal.startswith(data[position:]):
                position = data.find(first_byte, position + 1, earliest)
            if position >= 0:
                earliest = position
        return earliest

    def _find_pattern(self, data: bytes, pattern: Any) -> Iterator[_Span]:
        """The pattern's matches between placeholders. Each placeholder is a span that stays as it is."""
        placeholders = [found.span() for found in self._literals().any_placeholder.finditer(data)]
        end_of_data = (len(data), len(data))
        position = 0
        for placeholder_start, placeholder_end in (*placeholders, end_of_data):
            for found in pattern.finditer(data, position, placeholder_start):
                start, end = found.span()
                if start < end:
                    yield start, end, _PATTERN_PLACEHOLDER
            yield placeholder_start, placeholder_end, data[placeholder_start:placeholder_end]
            position = placeholder_end

    def _replace_patterns(self, data: bytes) -> bytes:
        for pattern in self._patterns:
            if pattern.search(data):
                data = _replace_spans(data, self._find_pattern(data, pattern))
        return data


class RedactingStream:
    """Redacts output that arrives in chunks.

    Each pass holds back only what it must. The first holds an end that could grow into a literal.
    The second holds an unfinished line, since there is no telling what could grow into a match.
    """

    def __init__(self, redactor: Redactor, *, holds_lines: bool) -> None:
        self._redactor = redactor
        self._holds_lines = holds_lines
        self._partial_literal = b""
        self._partial_line = b""
        self.has_found_a_secret = False

    @property
    def is_holding_back(self) -> bool:
        return bool(self._partial_literal or self._partial_line)

    def feed(self, chunk: bytes) -> bytes:
        data = self._partial_line + self._replace_whole_literals(self._partial_literal + chunk)
        cut = self._end_of_whole_lines(data) if self._holds_lines else len(data)
        self._partial_line = data[cut:]
        if cut == 0:
            return b""
        return self._redactor._replace_patterns(data[:cut])

    def flush(self) -> bytes:
        """What was held back. Call it when the output has ended."""
        if not self.is_holding_back:
            return b""
        # What could have grown into a long secret may be a whole short one.
        spans = self._redactor._find_literals(self._partial_literal)
        if spans:
            self.has_found_a_secret = True
        data = self._partial_line + _replace_spans(self._partial_literal, spans)
        self._partial_literal = b""
        self._partial_line = b""
        return self._redactor._replace_patterns(data)

    def _replace_whole_literals(self, data: bytes) -> bytes:
        """Returns what is settled, and holds back the rest."""
        cut = self._redactor._start_of_partial_literal(data, 0)
        spans = []
        for start, end, placeholder in self._redactor._find_literals(data):
            if start >= cut:
                break
            spans.append((start, end, placeholder))
            if end > cut:
                # What looked like the start of a literal is inside this whole one.
                cut = self._redactor._start_of_partial_literal(data, end)
        self._partial_literal = data[cut:]
        if spans:
            self.has_found_a_secret = True
        return _replace_spans(data[:cut], spans)

    def _end_of_whole_lines(self, data: bytes) -> int:
        last_line_start = data.rfind(b"\n") + 1
        if len(data) - last_line_start <= _MAX_HELD_LINE:
            return last_line_start

        # A command could print one line without end, so it is cut, but never inside a match.
        cut = len(data) - _LONGEST_SURE_MATCH
        for pattern in self._redactor._patterns:
            for start, end, _ in self._redactor._find_pattern(data, pattern):
                if start < cut < end:
                    can_hold_match = len(data) - start <= _MAX_HELD_MATCH
                    cut = start if can_hold_match else end
        return cut

"""Keeps known secrets out of text and streams. It catches accidents: a command can always invent another encoding."""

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
_SHORTEST_BASE64, _SHORTEST_LINE = 6, 16
# A stream cuts a line that does not end, and then finds a pattern's matches up to this length.
_PATTERN_WINDOW = 4096
_URL_SAFE = bytes.maketrans(b"+/", b"-_")

_Span = tuple[int, int, bytes]  # start, end, replacement


def _forms(secret: str) -> Iterator[bytes]:
    """The spellings in which a secret gets printed."""
    import html  # its tables take time to load, and most sandboxes have no secret

    plain = secret.encode()
    escaped = [quote(secret), quote(secret, safe=""), quote_plus(secret), quote(secret, safe="!*'()")]
    escaped += [re.sub("%..", lambda found: found[0].lower(), each) for each in escaped]
    in_json = json.dumps(secret)[1:-1]
    escaped += [in_json, in_json.replace("/", "\\/"), html.escape(secret)]
    yield from (each.encode() for each in (secret, secret.strip(), *escaped))

    encodings = [base64.b64encode(plain), base64.b64encode(plain).rstrip(b"=")]
    for offset in range(3):
        # Inside a longer text, keep the characters whose six bits all come from the secret.
        encodings.append(
            base64.b64encode(bytes(offset) + plain)[(offset * 8 + 5) // 6 : (offset + len(plain)) * 8 // 6]
        )
    for encoding in encodings:
        if len(encoding) >= _SHORTEST_BASE64:
            yield from (encoding, encoding.translate(_URL_SAFE))

    # Lines are numbered, indented and searched one at a time, and the `base64` command wraps at 76 columns.
    wrapped = [encodings[2][start : start + 76] for start in range(0, len(encodings[2]), 76)]
    lines = (line.strip() for line in (*plain.splitlines(), *wrapped, b"\n".join(wrapped)))
    yield from (line for line in lines if len(line) >= _SHORTEST_LINE)


def _replaced(data: bytes, spans: Iterable[_Span]) -> bytes:
    pieces, done = [], 0
    for start, end, replacement in spans:
        pieces += [data[done:start], replacement]
        done = end
    return b"".join([*pieces, data[done:]]) if pieces else data


def _any_of(literals: Iterable[bytes]) -> re.Pattern[bytes]:
    return re.compile(b"|".join(map(re.escape, sorted(literals, key=len, reverse=True))))


def _compiled(patterns: Sequence[str]) -> list[Any]:
    if not patterns:
        return []
    import re2

    return [re2.compile(f"(?m){pattern}".encode()) for pattern in patterns]


def _redacted(name: str, form: bytes) -> bytes:
    return f"{PLACEHOLDER_PREFIX}{name}]".encode()


class Redactor:
    """Replaces each secret with `[REDACTED:NAME]`, and each match of an RE2 pattern with `[REDACTED:pattern]`.

    `replacement` can choose other text. It gets a secret's name, and the form in which the secret was found.
    """

    def __init__(
        self,
        secrets: Mapping[str, str],
        patterns: Sequence[str] = (),
        *,
        replacement: Callable[[str, bytes], bytes] = _redacted,
    ) -> None:
        forms = {form: replacement(name, form) for name, secret in secrets.items() for form in _forms(secret) if form}
        self._placeholders = [*dict.fromkeys(forms.values()), _PATTERN_PLACEHOLDER]
        self._patterns = _compiled(patterns)
        # A placeholder that happens to contain a secret stands for itself, so that a second pass leaves it whole.
        self._literals = {each: each for each in self._placeholders if any(form in each for form in forms)} | forms
        self._shortest = 1 if patterns else min((len(form.decode()) for form in forms), default=0)

    def __bool__(self) -> bool:
        return bool(self._literals or self._patterns)

    def text(self, text: str) -> str:
        if len(text) < self._shortest or not self:
            return text
        data = text.encode(errors="surrogatepass")
        redacted = self.data(data)
        return text if redacted is data else redacted.decode(errors="surrogatepass")

    def data(self, data: bytes) -> bytes:
        return self._without_matches(_replaced(data, self._secrets_in(data)))

    def value(self, value: Any) -> Any:
        """A JSON-ready value with every string in it redacted."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.value(key): self.value(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self.value, value))
        return value

    def stream(self, *, interactive: bool = False) -> "RedactingStream":
        """`interactive` is for terminals, where a prompt cannot wait for its line to end."""
        return RedactingStream(self, holds_lines=bool(self._patterns) and not interactive)

    @cached_property
    def _any_literal(self) -> re.Pattern[bytes]:
        return _any_of(self._literals)

    @cached_property
    def _any_placeholder(self) -> re.Pattern[bytes]:
        return _any_of(self._placeholders)

    def _secrets_in(self, data: bytes) -> list[_Span]:
        # Nearly all output is clean, and a substring search says so many times faster than the expression does.
        if not any(map(data.__contains__, self._literals)):
            return []
        return [(*found.span(), self._literals[found[0]]) for found in self._any_literal.finditer(data)]

    def _unfinished_secret(self, data: bytes, start: int) -> int:
        """The first place, from `start` on, where the rest of `data` could still grow into a secret."""
        first = size = len(data)
        for literal in self._literals:
            place = data.find(literal[0], max(start, size - len(literal) + 1), first)
            while place >= 0 and not literal.startswith(data[place:]):
                place = data.find(literal[0], place + 1, first)
            if place >= 0:
                first = place
        return first

    def _matches_in(self, data: bytes, pattern: Any) -> Iterator[_Span]:
        """The pattern's matches between placeholders, and the placeholders themselves."""
        start = 0
        kept = [found.span() for found in self._any_placeholder.finditer(data)]
        for end, resume in (*kept, (len(data), len(data))):
            spans = (found.span() for found in pattern.finditer(data, start, end))
            yield from ((left, right, _PATTERN_PLACEHOLDER) for left, right in spans if left < right)
            yield end, resume, data[end:resume]
            start = resume

    def _without_matches(self, data: bytes) -> bytes:
        for pattern in self._patterns:
            if pattern.search(data):
                data = _replaced(data, self._matches_in(data, pattern))
        return data


class RedactingStream:
    """Redacts output that arrives in chunks, holding back only what could still become a secret."""

    def __init__(self, redactor: Redactor, *, holds_lines: bool) -> None:
        self._redactor = redactor
        self._holds_lines = holds_lines
        self._unfinished = self._line = b""
        self.has_found_a_secret = False

    @property
    def is_holding_back(self) -> bool:
        return bool(self._unfinished or self._line)

    def feed(self, chunk: bytes) -> bytes:
        data = self._line + self._past_secrets(self._unfinished + chunk)
        cut = self._line_cut(data) if self._holds_lines else len(data)
        self._line = data[cut:]
        return self._redactor._without_matches(data[:cut]) if cut else b""

    def flush(self) -> bytes:
        """What was held back. Call it when the output has ended."""
        if not self.is_holding_back:
            return b""
        spans = self._redactor._secrets_in(self._unfinished)
        self.has_found_a_secret |= bool(spans)
        data = self._line + _replaced(self._unfinished, spans)
        self._unfinished = self._line = b""
        return self._redactor._without_matches(data)

    def _past_secrets(self, data: bytes) -> bytes:
        cut = self._redactor._unfinished_secret(data, 0)
        settled = []
        for start, end, placeholder in self._redactor._secrets_in(data):
            if start >= cut:
                break
            settled.append((start, end, placeholder))
            if end > cut:
                cut = self._redactor._unfinished_secret(data, end)
        self._unfinished = data[cut:]
        self.has_found_a_secret |= bool(settled)
        return _replaced(data[:cut], settled)

    def _line_cut(self, data: bytes) -> int:
        line_start = data.rfind(b"\n") + 1
        if len(data) - line_start <= 3 * _PATTERN_WINDOW:
            return line_start
        cut = len(data) - _PATTERN_WINDOW
        for pattern in self._redactor._patterns:
            for start, end, _ in self._redactor._matches_in(data, pattern):
                if start < cut < end:
                    cut = start if len(data) - start <= 2 * _PATTERN_WINDOW else end
        return cut

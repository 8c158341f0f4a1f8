"""Bytes to text, and untrusted text made fit for a model or a terminal."""

import re
from typing import NamedTuple

BOM = "\ufeff"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def encoding_of(data: bytes) -> str | None:
    """The codec that turns `data` into text and back unchanged, or None if it is not text."""
    from charset_normalizer import from_bytes

    # The library lists the encodings that fit. Its ranking is not used, since that takes some valid UTF-8 for cp1252,
    # so the sample that it scores is kept tiny.
    fits = from_bytes(data, steps=1, chunk_size=8, threshold=100, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    match = min(fits, key=lambda each: _ENCODINGS.index(each.encoding), default=None)
    if match is None or "\0" in str(match):
        return None
    if match.encoding == "utf_16":  # Python's plain utf_16 would write this machine's byte order
        return "utf_16_be" if data.startswith(b"\xfe\xff") else "utf_16_le"
    return match.encoding


class Decoded(NamedTuple):
    text: str
    encoding: str = "utf_8"
    mark: str = ""

    def encode(self, text: str) -> bytes:
        """`text` as the original file was saved."""
        return (self.mark + text).encode(self.encoding)


def decode(data: bytes) -> Decoded | None:
    if (encoding := encoding_of(data)) is None:
        return None
    text = data.decode(encoding)
    return Decoded(text.removeprefix(BOM), encoding, BOM if text.startswith(BOM) else "")


def printable(untrusted: str) -> str:
    """Spell out every character that a terminal would obey. Tabs and line breaks stay."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], untrusted.replace("\r\n", "\n"))


def shorten(text: str, limit: int, remedy: str = "") -> str:
    """Keep the start and the end of `text`, and announce the cut."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters cut. {remedy}".rstrip() + f"]\n{text[-half:]}"


def valid_text(text: str) -> str:
    """A file name that is not UTF-8 leaves surrogates, which JSON encoders refuse."""
    return text.encode(errors="backslashreplace").decode()

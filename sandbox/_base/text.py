"""Bytes to text, and untrusted text made fit for a model or a terminal.

There are two ways to read. `decode` is for what a model reads, and may guess; nothing is written or decided on such a
guess. `utf8_text` is for our own formats, and never guesses. git's files take neither way, since git reads bytes.
"""

import codecs
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

BOM = "\ufeff"
LINE_ENDS = {"lf": "\n", "crlf": "\r\n", "cr": "\r"}
_NOT_UTF8_TEXT = re.compile("[\0\udc80-\udcff]")  # UTF-16 without a BOM would pass but for its NUL bytes
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Decoded(NamedTuple):
    """A byte that the encoding does not allow stands in `text` as a lone surrogate, and is saved as it was."""

    text: str
    encoding: str = "utf-8"
    mark: str = ""
    is_guess: bool = False

    def encode(self, text: str) -> bytes:
        """`text` as the original file was saved."""
        return (self.mark + text).encode(self.encoding, "surrogateescape")


def utf8_text(data: bytes) -> str:
    """The text of a file in one of our formats: UTF-8, with or without a BOM. `ValueError` names the first bad line."""
    text = data.decode(errors="surrogateescape")
    if bad := _NOT_UTF8_TEXT.search(text):
        line = text.count("\n", 0, bad.start()) + 1
        raise ValueError(f"line {line} is not UTF-8")
    return text.removeprefix(BOM)


def decode_utf8(data: bytes, *, is_whole: bool = True) -> Decoded | None:
    """Nearly every file, for which nothing need be imported or guessed."""
    return _decoded(data, "utf-8", "strict", is_whole)


def decode(data: bytes, encoding: str | None = None, *, is_whole: bool = True) -> Decoded | None:
    """None if `data` is not text, or not in the `encoding` that was named.

    Unless it `is_whole`, it is the start of a file, and may end in half a character.
    """
    if encoding is None and (plain := decode_utf8(data, is_whole=is_whole)):
        return plain
    if (name := encoding or _guess(data)) is None:
        return None
    name = codecs.lookup(name).name
    if name in ("utf-16", "utf-32"):  # these would write this machine's byte order, and always a mark
        name += "-be" if data.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)) else "-le"
    decoded = _decoded(data, name.removesuffix("-sig"), "surrogateescape", is_whole)
    if decoded is None or encoding or decoded.mark:
        return decoded
    return decoded._replace(is_guess=True)


def _decoded(data: bytes, encoding: str, errors: str, is_whole: bool) -> Decoded | None:
    try:
        text = codecs.getincrementaldecoder(encoding)(errors).decode(data, final=is_whole)
    except UnicodeError:
        return None
    if "\0" in text:
        return None
    return Decoded(text.removeprefix(BOM), encoding, BOM if text.startswith(BOM) else "")


def _guess(data: bytes) -> str | None:
    import chardet

    return chardet.detect(
        data,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        exclude_encodings=["shift_jis_2004"],  # it reads a backslash as a yen sign; cp932 stands in
        prefer_superset=True,
        compat_names=False,
    )["encoding"]


def text_encoding(name: str) -> str:
    """Python's own name for an encoding that files are saved in, or `ValueError`."""
    try:
        "".join(codecs.iterdecode(["a".encode(name, "surrogateescape")], name, "replace"))
        known = codecs.lookup(name).name
    except (LookupError, ValueError):
        known = None
    if known is None or known in ("punycode", "unicode-escape", "raw-unicode-escape"):
        raise ValueError(f"{name[:50]!r} is not a file encoding; name one such as 'utf-8', 'cp1252' or 'gbk'")
    return known


def line_ends(text: str) -> str:
    """A key of `LINE_ENDS`, or "mixed". Beside line feeds, a lone carriage return ends no line."""
    if "\r" not in text:
        return "lf"
    if "\n" not in text:
        return "cr"
    return {0: "lf", text.count("\n"): "crlf"}.get(text.count("\r\n"), "mixed")


def unix_lines(text: str) -> str:
    return text.replace("\r\n" if "\n" in text else "\r", "\n")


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


def suggestion(unknown: str, known: Iterable[str]) -> str:
    """The end of a message about a misspelt name."""
    import difflib

    names = sorted(known)
    if nearest := difflib.get_close_matches(unknown.lower()[:100], names, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(names)}" if names else "there is none to choose from"


def whole_characters(data: bytes | bytearray) -> tuple[str, int]:
    """Text with invalid bytes marked, without a character that is cut short at the end; and the bytes it took."""
    return codecs.utf_8_decode(data, "replace", False)


def shared_length(*sequences: Sequence[object]) -> int:
    """How many items they all start with."""
    differing = (position for position, items in enumerate(zip(*sequences, strict=False)) if len(set(items)) > 1)
    return next(differing, min(map(len, sequences), default=0))

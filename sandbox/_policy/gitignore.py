"""One line of a gitignore file as an RE2 expression over the bytes of a path, where a directory ends in a slash."""

import re
import string
import unicodedata
from typing import NamedTuple

_MEMBER = r"\[:[^\]]*:\]|(?:\\.|[^\]\\])"
_TOKEN = re.compile(
    rf"(?P<stars>\*+)|\[(?P<negated>[!^]?+)(?P<members>\]?+(?:{_MEMBER})*+)\]|(?P<text>(?:\\[^/]|[^*?\[\\/])+)|\\?.",
    re.S,
)
_CLASS_PART = re.compile(r"\[:(?P<name>[^\]]*):\]|\\?(?P<first>.)(?:-\\?(?P<last>.))?", re.S)
_GRAPHIC = string.ascii_letters + string.digits + string.punctuation
_NAMED_CLASSES = {
    "alnum": string.ascii_letters + string.digits,
    "alpha": string.ascii_letters,
    "blank": " \t",
    "cntrl": "".join(map(chr, [*range(32), 127])),
    "digit": string.digits,
    "graph": _GRAPHIC,
    "lower": string.ascii_lowercase,
    "print": _GRAPHIC + " ",
    "punct": string.punctuation,
    "space": " \t\n\r",
    "upper": string.ascii_uppercase,
    "xdigit": string.hexdigits,
}
_WIDE_CHARACTER = r"[\xc2-\xf4][\x80-\xbf]+"


class Line(NamedTuple):
    expression: bytes
    ignores: bool  # False after a `!`


def folded(name: str) -> str:
    """One spelling for all that a file system may take for the same name."""
    if name.isascii():
        return name.lower()
    return unicodedata.normalize("NFC", name.lower().replace("\N{GREEK SMALL LETTER FINAL SIGMA}", "\u03c3"))


def translate(line: str, *, fold: bool = False) -> Line | None:
    """None for a comment or a blank line; `ValueError` for one that git cannot read.

    With `fold`, the expression is for `folded` paths, and a wildcard also takes a character of several bytes.
    """
    pattern = _without_trailing_spaces(line)
    ignores = not pattern.startswith("!")
    pattern = pattern.removeprefix("!")
    end = "/$" if pattern.endswith("/") else "/?$"
    pattern = pattern.removesuffix("/")
    if not pattern or line.startswith("#"):
        return None
    start = "^" if "/" in pattern else "(?:^|/)"
    segments: list[list[re.Match[str]]] = [[]]
    for token in _TOKEN.finditer(pattern.removeprefix("/")):
        if token[0] == "[":
            raise ValueError("a '[' is never closed")
        if token[0] in ("/", "\\/"):
            segments.append([])
        else:
            segments[-1].append(token)
    body = ""
    for number, tokens in enumerate(segments, 1):
        if not tokens:
            raise ValueError("two slashes follow each other")
        stars = len(tokens[0]["stars"] or "") if len(tokens) == 1 else 0
        is_last = number == len(segments)
        if stars > 1:
            body += ".+" if is_last else "(?:.*/)?"
        else:
            body += "[^/]+" if stars else "".join(_expression(token, fold, ignores) for token in tokens)
            body += "" if is_last else "/"
    return Line((start + body + end).encode(), ignores)


def _without_trailing_spaces(line: str) -> str:
    bare = line.rstrip(" ")
    is_escaped = (len(bare) - len(bare.rstrip("\\"))) % 2
    return line[: len(bare) + is_escaped]


def _expression(token: re.Match[str], fold: bool, ignores: bool) -> str:
    if token["stars"]:
        return "[^/]*"
    if token["text"]:
        text = re.sub(r"\\(.)", r"\1", token["text"], flags=re.S)
        return _escaped(_bytes(folded(text) if fold else text))
    if token[0] == "\\":
        raise ValueError("it ends in a backslash")
    negated = token[0] == "?" or bool(token["negated"])
    matched = _members(token["members"] or "")
    if negated:
        matched = set(range(256)) - matched
    # Case is lost by now, so err towards matching: a rule takes either case, and an exception gains neither.
    if fold and ignores:
        matched |= set(bytes(matched).lower())
    elif fold and negated:
        matched -= set(bytes(set(range(256)) - matched).lower())
    matched.discard(ord("/"))
    one_byte = f"[{_escaped(bytes(sorted(matched)))}]" if matched else r"[^\x00-\xff]"
    return f"(?:{one_byte}|{_WIDE_CHARACTER})" if fold and negated else one_byte


def _members(members: str) -> set[int]:
    found: set[int] = set()
    for part in _CLASS_PART.finditer(_bytes(members).decode("latin-1")):
        if part["first"]:
            found.update([ord(part["first"])], range(ord(part["first"]), ord(part["last"] or part["first"]) + 1))
        elif part["name"] in _NAMED_CLASSES:
            found.update(_NAMED_CLASSES[part["name"]].encode())
        else:
            raise ValueError(f"there is no class {part[0]}")
    return found


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _escaped(data: bytes) -> str:
    return "".join(f"\\x{byte:02x}" for byte in data)

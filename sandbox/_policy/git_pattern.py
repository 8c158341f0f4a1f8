"""pathspec's gitignore pattern, corrected where it differs from git.

pathspec translates negation, anchoring, `*`, `**` and escapes. Each correction below says what pathspec would do
without it. tests/policy/test_patterns.py compares the result with `git check-ignore` on generated patterns.

The corrections use only pathspec's public interface. They rewrite the line before pathspec reads it, and put a marker
where the expression needs a part of ours. No line can contain a marker, because by then it is Latin-1.
"""

import re
import string
from typing import AnyStr

from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from .folding import folded

_BRACKET_MARKER = "\u0100"
_END_MARKER = "\u0101"

# A command can write a .gitignore, so reading a line must take linear time. Hence the possessive quantifiers, and the
# bound on the name of a class, without which each `[:` would be scanned to the end of the line.
_CLASS_NAME = r"[^\]]{0,32}"
_MEMBER = rf"\[:{_CLASS_NAME}:\]|\\.|[^\]\\]"
_BRACKET = rf"\[(?P<negated>[!^]?+)(?P<members>\]?+(?:{_MEMBER})*+)\]"
_TOKEN = re.compile(rf"(?P<text>(?:\\[^/]|[^*?\[\\/])++)|{_BRACKET}|\\?.", re.S)
_BRACKET_PART = re.compile(rf"\[:(?P<name>{_CLASS_NAME}):\]|\\?(?P<first>.)(?:-\\?(?P<last>.))?", re.S)
_ESCAPE = re.compile(r"\\(.)", re.S)

_MULTIBYTE_CHARACTER = r"[\xc2-\xf4][\x80-\xbf]+"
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


class GitPattern(GitIgnoreSpecPattern):
    """Matches the bytes of a path as git does. A directory's path ends in a slash."""

    __slots__ = ()

    @classmethod
    def pattern_to_regex(cls, pattern: AnyStr) -> tuple[AnyStr | None, bool | None]:
        """Each character of the expression stands for one byte. Raises `ValueError` if git cannot read the line."""
        if isinstance(pattern, bytes):
            expression, ignores = cls._translate(pattern.decode(errors="surrogateescape"))
            if expression is None:
                return None, None
            return expression.encode("latin-1"), ignores
        return cls._translate(pattern)

    @classmethod
    def _translate(cls, line: str) -> tuple[str | None, bool | None]:
        line = _without_trailing_spaces(line)
        negation = "!" if line.startswith("!") else ""
        glob = line.removeprefix("!").removesuffix("/")
        if not glob or line.startswith("#"):
            return None, None

        # git anchors a pattern at any slash, even one in brackets, which pathspec will not get to see.
        anchor = "/" if "/" in glob else ""
        glob, brackets = cls._replace_brackets(glob.removeprefix("/"), ignores=not negation)
        glob = _with_explicit_stars(glob)
        marked, ignores = super().pattern_to_regex(negation + anchor + glob + _END_MARKER)
        assert marked is not None  # It is None only for comments, blank lines and unclosed brackets.

        # pathspec's expression also matches all that is below a match. git asks about one entry at a time, and so
        # `!dir` must not bring back a file in it that another line ignores. We end the expression ourselves.
        marked = marked.partition(_END_MARKER)[0]
        ending = "/$" if line.endswith("/") else "/?$"
        return _fill_markers(marked, brackets) + ending, ignores

    @classmethod
    def _replace_brackets(cls, glob: str, *, ignores: bool) -> tuple[str, list[str]]:
        """The glob in Latin-1, with a marker for each bracket expression, and the expressions for those markers.

        pathspec copies brackets into its expression almost as they are. There `[[:digit:]]` and `[\\]]` end at the
        first `]`, `[b-a]` does not compile, `[^b]` matches a slash, and `[a/]` is cut in two.
        """
        parts = []
        brackets = []
        for token in _TOKEN.finditer(glob):
            if token["text"]:
                parts.append(cls._literal(token["text"]))
            elif token["members"] is not None:
                parts.append(_BRACKET_MARKER)
                brackets.append(cls._bracket(_members(token["members"]), bool(token["negated"]), ignores))
            elif token[0] == "?":
                # It is a negated bracket with no members, and must be folded as one.
                parts.append(_BRACKET_MARKER)
                brackets.append(cls._bracket(set(), True, ignores))
            elif token[0] == "[":
                raise ValueError("a '[' is never closed")
            elif token[0] == "\\":
                raise ValueError("it ends in a backslash")
            else:
                # A star or a slash. To git `\/` is a slash too, where pathspec would refuse the line.
                parts.append(token[0].removeprefix("\\"))
        return "".join(parts), brackets

    @classmethod
    def _literal(cls, text: str) -> str:
        """git matches bytes and pathspec characters, so to git `?` is half of an "é". A name need not even be UTF-8."""
        return _as_latin_1(text)

    @classmethod
    def _bracket(cls, members: set[int], negated: bool, ignores: bool) -> str:
        return _one_byte(members, negated)


class FoldingGitPattern(GitPattern):
    """Matches `folded` paths. The policy's patterns are of this kind, since the host's file system may ignore case."""

    __slots__ = ()

    @classmethod
    def _literal(cls, text: str) -> str:
        plain = _ESCAPE.sub(r"\1", text)
        return cls.escape(_as_latin_1(folded(plain)))

    @classmethod
    def _bracket(cls, members: set[int], negated: bool, ignores: bool) -> str:
        # The path has lost its case, so we cannot tell whether git would match it. Err towards protecting it: a rule
        # matches if either case would, and a `!` exception only if both would.
        if ignores and negated:
            # Exclude a small letter only if its capital is excluded too.
            members = {byte for byte in members if ord(bytes([byte]).upper()) in members}
        elif ignores or negated:
            members = members | set(bytes(members).lower())
        expression = _one_byte(members, negated)
        if negated:
            # Whoever writes `cl?.txt` in a policy means it to cover "clé.txt".
            return f"(?:{expression}|{_MULTIBYTE_CHARACTER})"
        return expression


def _without_trailing_spaces(line: str) -> str:
    """git strips only spaces, and keeps one after a backslash. pathspec strips tabs too, and fails on `a\\  `."""
    bare = line.rstrip(" ")
    backslashes = len(bare) - len(bare.rstrip("\\"))
    if backslashes % 2 == 1:
        return line[: len(bare) + 1]
    return bare


def _with_explicit_stars(glob: str) -> str:
    """Rewrite the names that are only stars, so that pathspec reads them as git does."""
    names = glob.split("/")
    if "" in names:
        # Such a line matches nothing in git. It is an error here so that a policy with one can be refused.
        raise ValueError("two slashes follow each other")
    # To git, three or more stars are the same as two.
    names = ["**" if len(name) > 2 and not name.strip("*") else name for name in names]
    # The end marker will be part of the last name. Say outright that there must be a name, or `a/*` would match "a/".
    if names[-1] == "**":
        names.append("?*")
    elif names[-1] == "*":
        names[-1] = "?*"
    return "/".join(names)


def _fill_markers(marked: str, brackets: list[str]) -> str:
    first, *rest = marked.split(_BRACKET_MARKER)
    return first + "".join(bracket + text for bracket, text in zip(brackets, rest, strict=True))


def _members(text: str) -> set[int]:
    """The bytes that the text between a pair of brackets stands for."""
    members: set[int] = set()
    for part in _BRACKET_PART.finditer(_as_latin_1(text)):
        if part["first"]:
            first = ord(part["first"])
            last = ord(part["last"] or part["first"])
            # In git, a range that runs backwards still matches its first character.
            members.add(first)
            members.update(range(first, last + 1))
        elif part["name"] in _NAMED_CLASSES:
            members.update(_NAMED_CLASSES[part["name"]].encode())
        else:
            raise ValueError(f"there is no class {part[0]}")
    return members


def _one_byte(members: set[int], negated: bool) -> str:
    """An expression for one byte that is among `members`, or if `negated` is not. It never matches a slash."""
    listed = "".join(f"\\x{byte:02x}" for byte in sorted(members - {ord("/")}))
    if negated:
        return f"[^/{listed}]"
    if not listed:
        return r"[^\x00-\xff]"
    return f"[{listed}]"


def _as_latin_1(text: str) -> str:
    return text.encode(errors="surrogateescape").decode("latin-1")

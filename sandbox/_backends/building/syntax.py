"""The grammar of a Dockerfile: instructions, here-documents, words and variables. No I/O."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_DIRECTIVE = re.compile(r"#\s*(syntax|escape|check)\s*=\s*(.*?)\s*", re.IGNORECASE)
_CONTINUED = re.compile(r"\\[ \t]*$")
_WORD = re.compile(r"""(?:\\.|"(?:\\.|[^"\\])*"|'[^']*'|\S)+""")
_HERE_DOCUMENT = re.compile(r"""\d*<<(-?)(["']?)([^<"'\s]+)\2""")
_VARIABLE = r"\$(?P<name>\w+)|\$\{(?P<braced>\w+)(?P<modifier>(?:[^{}]|\{[^{}]*\})*)\}"
_IN_A_WORD = re.compile(rf"""\\(?P<escaped>.)|'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)"|{_VARIABLE}""")
_IN_QUOTES = re.compile(rf"""\\(?P<escaped>["$\\])|{_VARIABLE}""")
_IN_A_DOCUMENT = re.compile(rf"\\(?P<escaped>[$\\])|{_VARIABLE}")


class DockerfileError(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


class HereDocument(NamedTuple):
    word: str  # As the instruction has it, such as <<-"EOF".
    name: str
    text: str
    expands: bool


class Instruction(NamedTuple):
    line: int
    keyword: str  # In capitals.
    flags: list[str]
    arguments: str
    documents: list[HereDocument]


def instructions(text: str) -> Iterator[Instruction]:
    lines = text.split("\n")
    _check_directives(lines)
    numbered = enumerate(lines, 1)
    lone_words = {line.strip() for line in lines}
    for number, line in numbered:
        if _is_blank_or_comment(line):
            continue
        keyword, arguments = _first_word(_joined(line, numbered))
        keyword = keyword.upper()
        flags = []
        while arguments.startswith("--") and keyword in ("FROM", "RUN", "COPY", "ADD"):
            flag, arguments = _first_word(arguments)
            flags.append(flag)
        documents = []
        if keyword in ("RUN", "COPY", "ADD") and json_list(arguments) is None:
            documents = list(_here_documents(number, _with_openings_joined(arguments, lone_words), numbered))
        yield Instruction(number, keyword, flags, arguments, documents)


def _check_directives(lines: list[str]) -> None:
    for number, line in enumerate(lines, 1):
        directive = _DIRECTIVE.fullmatch(line)
        if directive is None:
            return
        name, value = directive[1].lower(), directive[2]
        if name == "escape" and value != "\\":
            raise DockerfileError(number, "only the backslash can escape. Remove the directive, and use that.")
        if name == "syntax" and not re.match(r"(docker\.io/)?docker/dockerfile\b", value):
            raise DockerfileError(number, "only the usual syntax is read. Build it yourself, and name the image.")


def _is_blank_or_comment(line: str) -> bool:
    return line.strip()[:1] in ("", "#")


def _first_word(text: str) -> tuple[str, str]:
    word = _WORD.search(text)
    if word is None:
        return "", ""
    return word[0], text[word.end() :].strip()


def _joined(line: str, following: Iterator[tuple[int, str]]) -> str:
    """A line with those that continue it. Comments and blank lines may come between them."""
    parts = []
    while _CONTINUED.search(line):
        parts.append(_CONTINUED.sub("", line))
        line = next((later for _, later in following if not _is_blank_or_comment(later)), "")
    return "".join([*parts, line])


def _with_openings_joined(arguments: str, lone_words: set[str]) -> str:
    """`<< EOF` opens a here-document too, but `$(( 1 << n ))` does not. Only the first has a line that ends it."""

    def joined(opening: re.Match[str]) -> str:
        return opening[1] + opening[2] if opening[2].strip("\"'") in lone_words else opening[0]

    return re.sub(r"(?<!\S)(\d*<<-?)[ \t]+(\S+)", joined, arguments)


def _here_documents(number: int, arguments: str, following: Iterator[tuple[int, str]]) -> Iterator[HereDocument]:
    for word in words(arguments):
        opening = _HERE_DOCUMENT.fullmatch(word)
        if opening is None:
            continue
        strips_tabs, quote, name = opening.groups()
        body = []
        for _, line in following:
            if strips_tabs:
                line = line.lstrip("\t")
            if line == name:
                break
            body.append(line + "\n")
        else:
            raise DockerfileError(number, f"the here-document never ends. Add a line that holds only {name}.")
        yield HereDocument(word, name, "".join(body), expands=not quote)


def words(arguments: str) -> list[str]:
    """Each keeps its quotes."""
    return _WORD.findall(arguments)


def json_list(arguments: str) -> list[str] | None:
    """The arguments, if they are written as a list of strings."""
    try:
        parsed = json.loads(arguments)
    except (ValueError, RecursionError):
        return None
    if isinstance(parsed, list) and all(isinstance(each, str) for each in parsed):
        return parsed
    return None


def expand_word(word: str, variables: Mapping[str, str]) -> str:
    """Take out the quotes and put in the variables. Raises `ValueError` for a form that is not supported."""
    return _expand(_IN_A_WORD, word, variables)


def expand_document(text: str, variables: Mapping[str, str]) -> str:
    """As `expand_word`, but quotes are text like any other."""
    return _expand(_IN_A_DOCUMENT, text, variables)


def _expand(pattern: re.Pattern[str], text: str, variables: Mapping[str, str]) -> str:
    def replacement(match: re.Match[str]) -> str:
        if match.lastgroup in ("escaped", "single"):
            return match[match.lastgroup]
        if match.lastgroup == "double":
            return _expand(_IN_QUOTES, match["double"], variables)
        return _value(match["name"] or match["braced"], match["modifier"] or "", variables)

    return pattern.sub(replacement, text)


def _value(name: str, modifier: str, variables: Mapping[str, str]) -> str:
    value = variables.get(name, "")
    if not modifier:
        return value
    is_given = bool(value) if modifier.startswith(":") else name in variables
    operation = modifier.removeprefix(":")
    if operation.startswith("-"):
        return value if is_given else expand_word(operation[1:], variables)
    if operation.startswith("+"):
        return expand_word(operation[1:], variables) if is_given else ""
    if operation.startswith("?"):
        if not is_given:
            raise ValueError(f"{name} has no value. Give it one in container.build_args.")
        return value
    raise ValueError(f"${{{name}{modifier}}} is not supported. Work the value out in a RUN instruction.")

"""Finds the simple commands in shell text, and says where the text does not settle what will run."""

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_BASH = Language(tree_sitter_bash.language())
_PLAIN_COMMAND = re.compile(r"[\w./][\w./:@,+ -]*", re.ASCII)
_RESERVED = re.compile(r"(if|then|elif|else|fi|for|select|while|until|do|done|case|esac|function|in)( |$)")
_LITERAL = re.compile(r"""(?:[^\\'"$`*?\[{<>(]|\{\}|\[$|\\.|'[^']*'|"(?:[^\\"$`]|\\[^$`\n]|\$(?="))*+")*+""")
_SPACE = re.compile(rb"(?:[ \t\n]++(?:\\\n)*+|(?:\\\n)++(?=[ \t]))*+")
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_SUBSTITUTION = re.compile(rb"`|\$[(\[{]")
_BACKQUOTED = re.compile(rb"`([^`]+)`")
_LOADER_VARIABLE = re.compile(r"PATH|ENV|IFS|PS4|SHELLOPTS|BASH\w+|LD_\w+")
_REDIRECTS = {"file_redirect", "heredoc_redirect", "herestring_redirect"}
_COMMANDS = {"command", "declaration_command", "unset_command"}
_QUOTING = {"string", "heredoc_body", "heredoc_content", "string_content"}


class Computed(str):
    """A word that the shell works out at run time, spelt as it was written. It may become any number of words."""


class Doubt(NamedTuple):
    """Why a part of a command cannot be judged."""

    reason: str


Argv = tuple[str, ...]


def variable_doubts(name: str) -> Iterator[Doubt]:
    if _LOADER_VARIABLE.fullmatch(name):
        yield Doubt(f"setting {name} changes what a command's name runs")


def simple_commands(script: str) -> Iterator[Argv | Doubt]:
    if _PLAIN_COMMAND.fullmatch(script) and not _RESERVED.match(script):
        yield tuple(script.split())
        return
    # The grammar joins a line that starts with a backslash to the line before.
    source = re.sub(rb"(?<!\\)\n\\", rb"\n \\", script.encode(errors="replace"))
    root = Parser(_BASH).parse(source).root_node
    if root.has_error or not all(map(_SPACE.fullmatch, (source[: root.start_byte], source[root.end_byte :]))):
        yield Doubt("its syntax is not understood")
    # The grammar files the words after a redirection under the redirection. They belong to the command that ends there.
    trailing: dict[int, list[Node]] = {}
    pending = [root]
    while pending:
        node = pending.pop()
        kind, children = node.type, node.children
        if kind == "redirected_statement" and (extra := _words_after_redirects(children)):
            trailing[children[0].end_byte] = extra
        elif kind in _COMMANDS:
            yield _argv(node, trailing.pop(node.end_byte, []), source)
        elif kind == "test_command":
            yield children[0].type, Computed("…")
        elif kind in ("variable_assignment", "for_statement"):
            name = children[0 if kind == "variable_assignment" else 1]
            yield from variable_doubts(source[name.start_byte : name.end_byte].decode().partition("[")[0])
        if (reason := _misreading(node, children, source)) is not None:
            yield Doubt(reason)
            if not children or children[0].type == "`" or kind == "heredoc_body":
                for backquoted in _BACKQUOTED.findall(source, node.start_byte, node.end_byte):
                    yield from simple_commands(backquoted.decode())
        # Nothing is expanded in a here-document whose delimiter is quoted.
        if kind == "heredoc_redirect" and _has_quoted_delimiter(children, source):
            children = [child for child in children if child.type != "heredoc_body"]
        pending += reversed(children)
    if trailing:
        yield Doubt("words follow a redirection")


def _has_quoted_delimiter(children: list[Node], source: bytes) -> bool:
    starts = (source[child.start_byte : child.end_byte] for child in children if child.type == "heredoc_start")
    return any(re.search(rb"""['"\\]""", start) for start in starts)


def _words_after_redirects(nodes: list[Node]) -> list[Node]:
    words = []
    for node in nodes:
        if node.type == "file_redirect":
            closes = any(child.type in (">&-", "<&-") for child in node.children)
            words += node.children_by_field_name("destination")[0 if closes else 1 :]
        elif node.type == "heredoc_redirect":
            words += node.children_by_field_name("argument") + _words_after_redirects(node.children)
    return words


def _argv(command: Node, trailing: list[Node], source: bytes) -> Argv:
    skipped = _REDIRECTS | {"variable_assignment"} if command.type == "command" else _REDIRECTS
    children = command.children
    nodes = [child for child in children if child.type not in skipped] + _words_after_redirects(children) + trailing
    spans: list[tuple[int, int]] = []
    for start, end in sorted(node.byte_range for node in nodes):
        # Pieces with no space between them are one word, however the grammar split them.
        joined = spans and not source[spans[-1][1] : start].replace(b"\\\n", b"")
        spans.append((spans.pop()[0] if joined else start, end))
    return tuple(_word(source[start:end].decode(errors="replace")) for start, end in spans)


def _word(text: str) -> str:
    if "'" not in text:
        text = text.replace("\\\n", "")
    if not _LITERAL.fullmatch(text):
        return Computed(text)
    words = shlex.split(text) if re.search(r"""['"\\]""", text) else [text]
    return words[0] if len(words) == 1 else Computed(text)


def _misreading(node: Node, children: list[Node], source: bytes) -> str | None:
    """Where the shell may see a command that the grammar does not."""
    kind, (start, end) = node.type, node.byte_range
    if kind == "comment":
        starts_word = start == 0 or (source[start - 1] in b" \t\n;" and source[max(0, start - 2)] != ord("\\"))
        return None if starts_word else "a '#' is inside a word"
    if kind in ("raw_string", "ansi_c_string"):
        hides = kind == "ansi_c_string" and b"\\'" in source[start : end - 1]
        return "quoted text could be run" if hides or re.search(rb"\w\[(\$\(|`)", source[start:end]) else None
    tokens = {child.type for child in children}
    if tokens & {"((", "$((", "$["} or kind == "subscript":
        inner = source[children[0].end_byte : end]
        return "arithmetic on variables can run commands" if re.search(rb"[A-Za-z_$`]", inner) else None
    if kind == "expansion" and tokens & {"!", "@", ":", "=", ":="}:
        return "this kind of ${…} can run commands"
    if "`" in tokens and re.search(rb"[`\\#]", source[start + 1 : end - 1]):
        return "its backquotes are ambiguous; write $(…)"
    if not node.is_named:
        return None
    edges = [start, *(edge for child in children for edge in child.byte_range), end]
    own = [source[left:right] for left, right in zip(edges[::2], edges[1::2], strict=True)]
    if children and kind not in _QUOTING:
        on_one_line = kind in _COMMANDS or kind in ("file_redirect", "concatenation", "variable_assignment")
        clean = all(_SPACE.fullmatch(gap) and not (on_one_line and b"\n" in gap.replace(b"\\\n", b"")) for gap in own)
        return None if clean else "its spacing is ambiguous"
    unescaped = _ESCAPE.sub(b"", b" ".join(own))
    if _SUBSTITUTION.search(unescaped) or (kind not in _QUOTING and re.search(rb"\n|[<>]\(", unescaped)):
        return "it holds a substitution or a line break that is not understood" if kind != "program" else None
    return None

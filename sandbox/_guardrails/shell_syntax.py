"""Finds the simple commands in shell text, and says where the text does not settle what will run."""

import re
import time
from collections.abc import Iterator
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from .misreadings import COMMANDS, has_quoted_delimiter, is_space, misreading

_BASH = Language(tree_sitter_bash.language())
# Most commands are plain words and plain quotes joined by && or |, which are read without the cost of a parse.
_PLAIN_WORD = r"""(?:[\w./:@,+=-]|'[^'\[]*'|"(?:[^"\\`$\[]|\$\w)*+")++"""
_KEYWORD = "if|then|elif|else|fi|for|select|while|until|do|done|case|esac|function|in"
_PLAIN_COMMAND = re.compile(rf"(?!(?:{_KEYWORD})\b)[\w./-]++(?: ++{_PLAIN_WORD})*+", re.ASCII)
_PLAIN_SCRIPT = re.compile(rf"{_PLAIN_COMMAND.pattern}(?: *+(?:&&|\|\|?|;) *+{_PLAIN_COMMAND.pattern})*+", re.ASCII)
_plain_words = re.compile(_PLAIN_WORD, re.ASCII).findall
_LITERAL = re.compile(r"""(?:[^\\'"$`*?\[{<>(]|\{\}|\[$|\\.|'[^']*'|"(?:[^\\"$`]|\\[^$`\n]|\$(?="))*+")*+""")
_QUOTED = re.compile(r"""\\(.)|'([^']*)'|"((?:[^\\"]|\\.)*+)["]""", re.DOTALL)
_BACKQUOTED = re.compile(rb"`([^`]+)`")
_LOADER_VARIABLE = re.compile(r"PATH|ENV|IFS|PS4|SHELLOPTS|BASH\w+|LD_\w+")
_REDIRECTS = {"file_redirect", "heredoc_redirect", "herestring_redirect"}
_DESCRIPTOR = re.compile(r"[0-9]+-?|-")
WRITE = ">"  # a redirection that writes a file is judged as a command of this name, with the file as its argument


class Computed(str):
    """A word that the shell works out at run time, spelt as it was written. It may become any number of words."""


class Doubt(NamedTuple):
    """Why a part of a command cannot be judged."""

    reason: str


Argv = tuple[str, ...]


def variable_doubts(name: str) -> Iterator[Doubt]:
    if not (name.isascii() and name.isidentifier()):
        yield Doubt("it sets a variable with an odd name")
    elif _LOADER_VARIABLE.fullmatch(name):
        yield Doubt(f"setting {name} changes what a command's name runs")


def simple_commands(script: str, deadline: float) -> Iterator[Argv | Doubt]:
    """Past `deadline`, in this thread's processor time, the rest of the script goes unread."""
    if _PLAIN_SCRIPT.fullmatch(script):
        yield from (tuple(map(_word, _plain_words(command))) for command in _PLAIN_COMMAND.findall(script))
        return
    # The grammar joins a line that starts with a backslash to the line before.
    source = re.sub(rb"(?<!\\)\n\\", rb"\n \\", script.encode(errors="replace"))
    # The parser takes quadratic time on some text, and stops only when its input does.
    root = Parser(_BASH).parse(lambda at, _: source[at : at + 256] if time.thread_time() < deadline else b"").root_node
    if root.has_error or not all(map(is_space, (source[: root.start_byte], source[root.end_byte :]))):
        yield Doubt("its syntax is not understood")
    # The grammar files the words after a redirection under the redirection. They belong to the command that ends there.
    trailing: dict[int, list[Node]] = {}
    pending = [root]
    while pending and time.thread_time() < deadline:
        node = pending.pop()
        kind, children = node.type, node.children
        if kind == "redirected_statement" and (extra := _words_after_redirects(children)):
            trailing[children[0].end_byte] = extra
        elif kind in COMMANDS:
            yield _argv(node, trailing.pop(node.end_byte, []), source)
        elif kind == "file_redirect":
            yield from _writes(node, source)
        elif kind == "test_command":
            yield children[0].type, Computed("…")
        elif kind in ("variable_assignment", "for_statement"):
            name = children[0 if kind == "variable_assignment" else 1]
            yield from variable_doubts(source[name.start_byte : name.end_byte].decode().partition("[")[0])
        if (reason := misreading(node, children, source)) is not None:
            yield Doubt(reason)
            if not children or children[0].type == "`" or kind == "heredoc_body":
                for backquoted in _BACKQUOTED.findall(source, node.start_byte, node.end_byte):
                    yield from simple_commands(backquoted.decode(), deadline)
        # Nothing is expanded in a here-document whose delimiter is quoted.
        if kind == "heredoc_redirect" and has_quoted_delimiter(children, source):
            children = [child for child in children if child.type != "heredoc_body"]
        pending += reversed(children)
    if trailing:
        yield Doubt("words follow a redirection")


def _writes(redirect: Node, source: bytes) -> Iterator[Argv]:
    operator = "".join(child.type for child in redirect.children if not child.is_named)
    destinations = redirect.children_by_field_name("destination")
    if ">" not in operator or operator == ">&-" or not destinations:
        return
    target = _words(destinations, source)[0]
    copies_descriptor = operator == ">&" and _DESCRIPTOR.fullmatch(target)
    feeds_command = destinations[0].type == "process_substitution"
    # Not /dev/stdout and its like, which open again, for writing, a file that was opened to be read.
    if not (copies_descriptor or feeds_command or target == "/dev/null"):
        yield WRITE, target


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
    return _words(nodes, source)


def _words(nodes: list[Node], source: bytes) -> Argv:
    spans: list[tuple[int, int]] = []
    for start, end in sorted(node.byte_range for node in nodes):
        # Pieces with no space between them are one word, however the grammar split them.
        joined = spans and not source[spans[-1][1] : start].replace(b"\\\n", b"")
        spans.append((spans.pop()[0] if joined else start, end))
    return tuple(_word(source[start:end].decode(errors="replace")) for start, end in spans)


def _word(text: str) -> str:
    if "'" not in text:
        text = text.replace("\\\n", "")
    return _QUOTED.sub(_unquoted, text) if _LITERAL.fullmatch(text) else Computed(text)


def _unquoted(found: re.Match[str]) -> str:
    return found[1] or found[2] or re.sub(r'\\(["\\])', r"\1", found[3] or "")

"""Finds the simple commands in shell text, and says where the text does not settle what will run.

The parser is tree-sitter's grammar for bash. It was made for editors, so it accepts text that it
does not understand. `parser_gaps.py` checks each node for that.
"""

import re
import time
from collections.abc import Iterator
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from .parser_gaps import COMMAND_NODES, has_quoted_delimiter, is_space, why_bash_may_differ

WRITE = ">"  # A redirection that writes a file is judged as a command of this name, on that file.

_BASH = Language(tree_sitter_bash.language())
_PARSER_CHUNK_BYTES = 256  # The deadline is checked each time that the parser asks for more.

# Most commands are plain words and plain quotes, joined by `&&` or `|`. These expressions read them
# without the cost of a parse. Their repeats are possessive, so that no text makes them backtrack.
_PLAIN_WORD = re.compile(
    r"""(?:
        [\w./:@,+=-]                  # a character that means nothing to the shell
      | '[^'\[]*'                     # single quotes, without a subscript that could be evaluated
      | "(?:[^"\\`$\[]|\$\w)*+"       # double quotes, with at most a plain variable
    )++""",
    re.ASCII | re.VERBOSE,
)
_KEYWORD = "if|then|elif|else|fi|for|select|while|until|do|done|case|esac|function|in"
_PLAIN_COMMAND = re.compile(
    rf"(?!(?:{_KEYWORD})\b) [\w./-]++ (?: [ ]++ {_PLAIN_WORD.pattern} )*+",
    re.ASCII | re.VERBOSE,
)
_PLAIN_SCRIPT = re.compile(
    rf"{_PLAIN_COMMAND.pattern} (?: [ ]*+ (?:&&|\|\|?|;) [ ]*+ {_PLAIN_COMMAND.pattern} )*+",
    re.ASCII | re.VERBOSE,
)

# A word in which the shell expands nothing.
_LITERAL_WORD = re.compile(
    r"""(?:
        [^\\'"$`*?\[{<>(]                        # a character that starts no expansion
      | \{\}                                     # the marker of find and xargs
      | \[$                                      # the command `[`
      | \\.                                      # an escaped character
      | '[^']*'                                  # single quotes
      | "(?:[^\\"$`]|\\[^$`\n]|\$(?="))*+"       # double quotes, with no `$` but a last one
    )*+""",
    re.VERBOSE,
)
_QUOTED_PART = re.compile(
    r"""\\(?P<escaped>.) | '(?P<single>[^']*)' | "(?P<double>(?:[^\\"]|\\.)*+)" """,
    re.DOTALL | re.VERBOSE,
)
_BACKQUOTED = re.compile(rb"`([^`]+)`")
# With one of these, a command could make an allowed name run other code.
_LOADER_VARIABLE = re.compile(r"PATH|ENV|IFS|PS4|SHELLOPTS|BASH\w+|LD_\w+")
_DESCRIPTOR = re.compile(r"[0-9]+-?|-")
_REDIRECT_NODES = {"file_redirect", "heredoc_redirect", "herestring_redirect"}
_REDIRECT_AND_ASSIGNMENT_NODES = _REDIRECT_NODES | {"variable_assignment"}


class Computed(str):
    """A word that the shell works out at run time, as it was written. It may become many words, or none."""


class Unjudgeable(NamedTuple):
    """A part of a command of which the text does not tell what it will run."""

    reason: str


Argv = tuple[str, ...]


def has_computed_word(words: Argv) -> bool:
    return any(isinstance(word, Computed) for word in words)


def check_assignment(variable: str) -> Iterator[Unjudgeable]:
    if not (variable.isascii() and variable.isidentifier()):
        yield Unjudgeable("it sets a variable with an odd name")
    elif _LOADER_VARIABLE.fullmatch(variable):
        yield Unjudgeable(f"setting {variable} changes what a command's name runs")


def simple_commands(script: str, deadline: float) -> Iterator[Argv | Unjudgeable]:
    """`deadline` is in this thread's processor time. Past it, the rest of the script goes unread."""
    if _PLAIN_SCRIPT.fullmatch(script):
        for command in _PLAIN_COMMAND.findall(script):
            yield tuple(map(_read_word, _PLAIN_WORD.findall(command)))
        return

    # The grammar would join a line that starts with a backslash to the line before.
    source = re.sub(rb"(?<!\\)\n\\", rb"\n \\", script.encode(errors="replace"))
    root = _parse(source, deadline)
    covers_all = is_space(source[: root.start_byte]) and is_space(source[root.end_byte :])
    if root.has_error or not covers_all:
        yield Unjudgeable("its syntax is not understood")
    yield from _commands_in_tree(root, source, deadline)


def _parse(source: bytes, deadline: float) -> Node:
    def read(offset: int, _point: object) -> bytes:
        # The parser takes quadratic time on some text, and stops only when its input does.
        if time.thread_time() >= deadline:
            return b""
        return source[offset : offset + _PARSER_CHUNK_BYTES]

    return Parser(_BASH).parse(read).root_node


def _commands_in_tree(root: Node, source: bytes, deadline: float) -> Iterator[Argv | Unjudgeable]:
    # In `git >log push`, the grammar files `push` under the redirection. Such words wait here for
    # the command that they belong to, by the offset at which it ends.
    stray_words: dict[int, list[Node]] = {}
    pending = [root]  # Recursion would let deeply nested text exhaust the stack.
    while pending and time.thread_time() < deadline:
        node = pending.pop()
        kind = node.type
        children = node.children

        if kind == "redirected_statement":
            words = _words_after_redirects(children)
            if words:
                stray_words[children[0].end_byte] = words
        elif kind in COMMAND_NODES:
            yield _argv(node, stray_words.pop(node.end_byte, []), source)
        elif kind == "file_redirect":
            yield from _file_writes(node, source)
        elif kind == "test_command":
            bracket = children[0].type
            yield (bracket, Computed("…"))
        elif kind == "variable_assignment":
            yield from check_assignment(_variable_name(children[0], source))
        elif kind == "for_statement":
            yield from check_assignment(_variable_name(children[1], source))

        reason = why_bash_may_differ(node, children, source)
        if reason is not None:
            yield Unjudgeable(reason)
            yield from _unparsed_backquotes(node, source, deadline)

        if kind == "heredoc_redirect" and has_quoted_delimiter(children, source):
            # Nothing is expanded in such a here-document, so it runs nothing.
            children = [child for child in children if child.type != "heredoc_body"]
        pending += reversed(children)
    if stray_words:
        yield Unjudgeable("words follow a redirection")


def _variable_name(node: Node, source: bytes) -> str:
    text = source[node.start_byte : node.end_byte].decode()
    name, _, _subscript = text.partition("[")
    return name


def _unparsed_backquotes(node: Node, source: bytes, deadline: float) -> Iterator[Argv | Unjudgeable]:
    """The commands in backquotes that the grammar may have missed, so that `deny` rules still see them."""
    children = node.children
    if children and children[0].type != "`" and node.type != "heredoc_body":
        return  # Its children get their own turn.
    for script in _BACKQUOTED.findall(source, node.start_byte, node.end_byte):
        yield from simple_commands(script.decode(), deadline)


def _file_writes(redirect: Node, source: bytes) -> Iterator[Argv]:
    operator = "".join(child.type for child in redirect.children if not child.is_named)
    destinations = redirect.children_by_field_name("destination")
    if ">" not in operator or operator == ">&-" or not destinations:
        return
    target = _read_words(destinations, source)[0]
    copies_descriptor = operator == ">&" and _DESCRIPTOR.fullmatch(target)
    feeds_command = destinations[0].type == "process_substitution"
    # /dev/stdin and its like get no such exception. With them, a command could open again, for
    # writing, a file that it had redirected for reading.
    if copies_descriptor or feeds_command or target == "/dev/null":
        return
    yield (WRITE, target)


def _words_after_redirects(nodes: list[Node]) -> list[Node]:
    """The command's arguments that the grammar has filed under these nodes' redirections."""
    words = []
    for node in nodes:
        if node.type == "file_redirect":
            destinations = node.children_by_field_name("destination")
            closes_descriptor = any(child.type in (">&-", "<&-") for child in node.children)
            if closes_descriptor:
                words += destinations
            else:
                words += destinations[1:]  # The first is the file.
        elif node.type == "heredoc_redirect":
            words += node.children_by_field_name("argument")
            words += _words_after_redirects(node.children)
    return words


def _argv(command: Node, stray_words: list[Node], source: bytes) -> Argv:
    # Assignments before a program are no part of its argv. Those after `export` are.
    skipped = _REDIRECT_AND_ASSIGNMENT_NODES if command.type == "command" else _REDIRECT_NODES
    children = command.children
    own_words = [child for child in children if child.type not in skipped]
    return _read_words(own_words + _words_after_redirects(children) + stray_words, source)


def _read_words(nodes: list[Node], source: bytes) -> Argv:
    """Pieces with no space between them are one word, however the grammar has split them."""
    spans: list[tuple[int, int]] = []
    for start, end in sorted(node.byte_range for node in nodes):
        if spans:
            previous_start, previous_end = spans[-1]
            gap = source[previous_end:start].replace(b"\\\n", b"")
            if not gap:
                spans[-1] = (previous_start, end)
                continue
        spans.append((start, end))
    return tuple(_read_word(source[start:end].decode(errors="replace")) for start, end in spans)


def _read_word(text: str) -> str:
    """What the program gets for this word, or `Computed` if that is known only at run time."""
    if "'" not in text:  # Inside single quotes, a backslash does not continue the line.
        text = text.replace("\\\n", "")
    if not _LITERAL_WORD.fullmatch(text):
        return Computed(text)
    return _QUOTED_PART.sub(_without_quotes, text)


def _without_quotes(part: re.Match[str]) -> str:
    if part["double"] is not None:
        return re.sub(r'\\(["\\])', r"\1", part["double"])
    if part["single"] is not None:
        return part["single"]
    return part["escaped"]

"""The places where bash may see a command that the tree-sitter grammar does not.

An agent could use any of them to run a command that no rule has judged. Each check here errs
towards doubt: a false alarm only asks the agent to write its command more plainly.
"""

import re

from tree_sitter import Node

COMMAND_NODES = {"command", "declaration_command", "unset_command"}
_WORD_NODES = {"concatenation", "variable_assignment", "simple_expansion", "command_name"}
_QUOTED_NODES = {"string", "heredoc_body", "heredoc_content", "string_content"}
_ARITHMETIC_TOKENS = {"((", "$((", "$["}
# Indirection, prompt expansion, offsets (which are arithmetic), and assignment.
_EVALUATING_TOKENS = {"!", "@", ":", "=", ":="}
_OPERATOR_CHARACTERS = set("<>|&")

_ESCAPED_CHARACTER = re.compile(rb"\\.", re.DOTALL)
_SUBSTITUTION = re.compile(rb"`|\$[(\[{]")
_SUBSTITUTION_IN_SUBSCRIPT = re.compile(rb"\w\[(\$\(|`)")
_SEPARATOR = re.compile(rb"[\n;|&<>]")
# A name, which may follow a backslash or stand in a pair of quotes.
_PLAIN_DELIMITER = re.compile(rb"""(?:\\|(?P<quote>['"]))?(?P<name>[\w.-]+)(?(quote)(?P=quote))""")
# A continued line counts as space only beside a blank. Without one, it joins two words.
_SPACE = re.compile(rb"(?:[ \t\n]++(?:\\\n)*+|(?:\\\n)++(?=[ \t]))*+")


def is_space(text: bytes) -> bool:
    """Empty text counts."""
    return _SPACE.fullmatch(text) is not None


def why_bash_may_differ(node: Node, children: list[Node], source: bytes) -> str | None:
    """Check one node, apart from its children. They are passed in because fetching them is slow."""
    kind = node.type
    start, end = node.byte_range
    tokens = {child.type for child in children}

    # For these nodes, one check decides.
    if kind == "comment":
        return _check_comment(source, start)
    if kind in ("raw_string", "ansi_c_string"):
        return _check_single_quotes(kind, source[start:end])
    if kind == "subscript" or tokens & _ARITHMETIC_TOKENS:
        return _check_arithmetic(source[children[0].end_byte : end])
    if kind == "program" and not children:
        return None

    # Inside double quotes, a single quote in ${…} may or may not quote what follows it.
    if kind == "expansion" and (tokens & _EVALUATING_TOKENS or b"'" in source[start:end]):
        return "this kind of ${…} can run commands"
    # bash finds the closing backquote and removes backslashes first, and parses the rest afterwards.
    if "`" in tokens and re.search(rb"[`\\#]", source[start + 1 : end - 1]):
        return "its backquotes are ambiguous; write $(…)"
    # To bash, `{ls` is the name of a program.
    if kind == "compound_statement" and not source[start + 1 : start + 2].isspace():
        return "a '{' is inside a word"
    if kind == "heredoc_redirect" and not _heredoc_ends_as_in_bash(children, source):
        return "the end of a here-document is ambiguous"
    if kind == "test_command" and "[" in tokens and _has_shell_operator(children):
        return "inside [ … ], the shell takes >, <, | and & for its own; quote them, or write [[ … ]]"

    own_text = _text_around_children(start, end, children, source)
    if children and kind not in _QUOTED_NODES:
        return _check_spacing(kind, own_text)
    return _check_unparsed_text(kind, own_text)


def _check_comment(source: bytes, start: int) -> str | None:
    """To bash, `#` starts a comment only at the start of a word. Otherwise the line goes on."""
    if start == 0:
        return None
    follows_separator = source[start - 1] in b" \t\n;"
    separator_is_escaped = source.endswith(b"\\", 0, start - 1)
    if follows_separator and not separator_is_escaped:
        return None
    return "a '#' is inside a word"


def _check_single_quotes(kind: str, text: bytes) -> str | None:
    # In $'…', the grammar may end the string at another quote than bash does.
    has_escaped_quote = kind == "ansi_c_string" and b"\\'" in text[:-1]
    # Builtins such as `test -v 'a[$(…)]'` evaluate a subscript, though it is quoted.
    if has_escaped_quote or _SUBSTITUTION_IN_SUBSCRIPT.search(text):
        return "quoted text could be run"
    return None


def _check_arithmetic(expression: bytes) -> str | None:
    """bash evaluates a variable's value as an expression in turn, and that may be `a[$(…)]`."""
    if re.search(rb"[A-Za-z_$`]", expression):
        return "arithmetic on variables can run commands"
    return None


def _has_shell_operator(operands: list[Node]) -> bool:
    pending = list(operands)
    while pending:
        node = pending.pop()
        if node.type.endswith("_expression"):
            pending += node.children
        elif not node.is_named and not _OPERATOR_CHARACTERS.isdisjoint(node.type):
            return True
    return False


def _text_around_children(start: int, end: int, children: list[Node], source: bytes) -> list[bytes]:
    """The pieces that a node covers and its children do not."""
    pieces = []
    position = start
    for child in children:
        child_start, child_end = child.byte_range
        pieces.append(source[position:child_start])
        position = child_end
    pieces.append(source[position:end])
    return pieces


def _check_spacing(kind: str, gaps: list[bytes]) -> str | None:
    """The grammar skips more between a node's children than bash takes for space."""
    skipped = b"".join(gaps)
    if not skipped:
        return None
    is_one_line = kind in COMMAND_NODES or kind == "file_redirect"
    breaks_line = is_one_line and b"\n" in skipped.replace(b"\\\n", b"")
    splits_word = kind in _WORD_NODES
    if breaks_line or splits_word or not all(map(is_space, gaps)):
        return "its spacing is ambiguous"
    return None


def _check_unparsed_text(kind: str, pieces: list[bytes]) -> str | None:
    """What the grammar takes for plain text must hold nothing that bash would act on."""
    if pieces == [kind.encode()]:
        return None  # The node of an operator or a keyword is named after its text.
    unescaped = _ESCAPED_CHARACTER.sub(b"", b" ".join(pieces))
    has_separator = kind not in _QUOTED_NODES and _SEPARATOR.search(unescaped)
    if has_separator or _SUBSTITUTION.search(unescaped):
        return "a word holds syntax that is not understood"
    return None


def _delimiter(children: list[Node], source: bytes) -> bytes:
    starts = [child for child in children if child.type == "heredoc_start"]
    return b"".join(source[child.start_byte : child.end_byte] for child in starts)


def has_quoted_delimiter(children: list[Node], source: bytes) -> bool:
    """`children` are those of a here-document's redirection."""
    return _delimiter(children, source).startswith((b"'", b'"', b"\\"))


def _heredoc_ends_as_in_bash(children: list[Node], source: bytes) -> bool:
    """bash ends the document at the first line that is just the delimiter, and runs what follows."""
    delimiter = _PLAIN_DELIMITER.fullmatch(_delimiter(children, source))
    if delimiter is None:
        return False
    strips_tabs = any(child.type == "<<-" for child in children)
    indent = rb"\t*" if strips_tabs else b""
    last_line = re.compile(rb"\n%b%b(?=\n|\Z)" % (indent, re.escape(delimiter["name"])))
    found = last_line.search(source, children[0].end_byte)
    return found is not None and found.end() == children[-1].end_byte

"""The places where bash may see a command that the tree-sitter grammar does not."""

import re

from tree_sitter import Node

COMMANDS = {"command", "declaration_command", "unset_command"}
_WORDS = {"concatenation", "variable_assignment", "simple_expansion", "command_name"}
_QUOTING = {"string", "heredoc_body", "heredoc_content", "string_content"}
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_SUBSTITUTION = re.compile(rb"`|\$[(\[{]")
_DELIMITER = re.compile(rb"""(?:\\|(['"]))?([\w.-]+)(?(1)\1)""")
# A continued line counts only beside a blank: without one it joins two words.
is_space = re.compile(rb"(?:[ \t\n]++(?:\\\n)*+|(?:\\\n)++(?=[ \t]))*+").fullmatch


def misreading(node: Node, children: list[Node], source: bytes) -> str | None:
    kind, (start, end) = node.type, node.byte_range
    tokens = {child.type for child in children}
    if kind == "comment":
        starts_word = start == 0 or (source[start - 1] in b" \t\n;" and source[max(0, start - 2)] != ord("\\"))
        return None if starts_word else "a '#' is inside a word"
    if kind in ("raw_string", "ansi_c_string"):
        hides = kind == "ansi_c_string" and b"\\'" in source[start : end - 1]
        return "quoted text could be run" if hides or re.search(rb"\w\[(\$\(|`)", source[start:end]) else None
    if tokens & {"((", "$((", "$["} or kind == "subscript":
        inner = source[children[0].end_byte : end]
        return "arithmetic on variables can run commands" if re.search(rb"[A-Za-z_$`]", inner) else None
    if kind == "expansion" and (tokens & {"!", "@", ":", "=", ":="} or b"'" in source[start:end]):
        return "this kind of ${…} can run commands"
    if "`" in tokens and re.search(rb"[`\\#]", source[start + 1 : end - 1]):
        return "its backquotes are ambiguous; write $(…)"
    if kind == "compound_statement" and not source[start + 1 : start + 2].isspace():
        return "a '{' is inside a word"
    if kind == "heredoc_redirect" and not _ends_plainly(children, source):
        return "the end of a here-document is ambiguous"
    if kind == "test_command" and "[" in tokens and _has_shell_operator(children):
        return "inside [ … ], the shell takes >, <, | and & for its own; quote them, or write [[ … ]]"
    if kind == "program" and not children:
        return None
    edges = [start, *(edge for child in children for edge in child.byte_range), end]
    return _in_own_text(kind, [source[left:right] for left, right in zip(edges[::2], edges[1::2], strict=True)])


def _has_shell_operator(operands: list[Node]) -> bool:
    pending = list(operands)
    while pending:
        node = pending.pop()
        if node.type.endswith("_expression"):
            pending += node.children
        elif not node.is_named and set(node.type) & set("<>|&"):
            return True
    return False


def _in_own_text(kind: str, pieces: list[bytes]) -> str | None:
    """`pieces` are what a node covers and its children do not."""
    if len(pieces) > 1 and kind not in _QUOTING:
        gaps = b"".join(pieces)
        breaks_line = (kind in COMMANDS or kind == "file_redirect") and b"\n" in gaps.replace(b"\\\n", b"")
        if breaks_line or (gaps and kind in _WORDS) or not all(map(is_space, pieces)):
            return "its spacing is ambiguous"
    elif pieces != [kind.encode()]:  # an operator or a keyword stands for itself
        unescaped = _ESCAPE.sub(b"", b" ".join(pieces))
        if _SUBSTITUTION.search(unescaped) or (kind not in _QUOTING and re.search(rb"[\n;|&<>]", unescaped)):
            return "a word holds syntax that is not understood"
    return None


def _delimiter(children: list[Node], source: bytes) -> bytes:
    return b"".join(source[child.start_byte : child.end_byte] for child in children if child.type == "heredoc_start")


def has_quoted_delimiter(children: list[Node], source: bytes) -> bool:
    return _delimiter(children, source).startswith((b"'", b'"', b"\\"))


def _ends_plainly(children: list[Node], source: bytes) -> bool:
    """Whether the grammar ended the document where bash does, on the first line that is just the delimiter."""
    if not (delimiter := _DELIMITER.fullmatch(_delimiter(children, source))):
        return False
    indent = rb"\t*" if any(child.type == "<<-" for child in children) else b""
    last_line = re.compile(rb"\n%b%b(?=\n|\Z)" % (indent, re.escape(delimiter[2]))).search(source, children[0].end_byte)
    return last_line is not None and last_line.end() == children[-1].end_byte

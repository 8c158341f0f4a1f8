"""Whole files and folders, to and from the process for file calls. One call carries many entries."""

import io
import os
from collections.abc import Callable, Iterable, Iterator

from .._base.errors import SandboxError
from .._base.tree_pieces import PIECE_BYTES, TreePiece, decode
from .._guardrails.redaction import Redactor

_CALL_BYTES = 4 << 20
_ENTRY_BYTES = 512  # What an entry counts for beside its content, so that a call with empty files ends soon too.
Ask = Callable[..., bytes]
Failure = Callable[[str, int], SandboxError]  # Given a path from the top, and an error number.


def read(ask: Ask, failure: Failure) -> Iterator[TreePiece]:
    """The process keeps nothing between calls, so each says where the last one ended."""
    last = None
    offset = 0
    while answer := ask(last, offset, _CALL_BYTES):
        for piece in _unless_failed(answer, failure):
            last = os.fsencode(piece.path)
            if piece.kind != "more":
                offset = 0
            if piece.kind in ("file", "more"):
                offset += len(piece.data)
            yield piece


def write(pieces: Iterable[TreePiece], ask: Ask, failure: Failure) -> None:
    new_directories: list[TreePiece] = []
    for call in _calls(_with_ends_of_files(pieces)):
        made = {piece.path for piece in _unless_failed(ask(_as_arguments(call)), failure)}
        new_directories += [piece for kind, piece in call if kind == "directory" and piece.path in made]
    # These come last, and from the inside out: a mode may forbid writing, and each write changes the time.
    for call in _calls(("last", piece) for piece in reversed(new_directories)):
        _unless_failed(ask(_as_arguments(call)), failure)


def _with_ends_of_files(pieces: Iterable[TreePiece]) -> Iterator[tuple[str, TreePiece]]:
    """Each piece with what is to be done. A file gets its mode and time when it is whole."""
    file = None
    for piece in pieces:
        if file and piece.kind != "more":
            yield "last", file
            file = None
        if piece.kind == "file":
            file = piece._replace(data=b"")
        yield piece.kind, piece
    if file:
        yield "last", file


def _calls(steps: Iterable[tuple[str, TreePiece]]) -> Iterator[list[tuple[str, TreePiece]]]:
    call = []
    size = 0
    for kind, piece in steps:
        call.append((kind, piece))
        size += _ENTRY_BYTES + len(piece.path) + len(piece.data)
        if size >= _CALL_BYTES:
            yield call
            call = []
            size = 0
    if call:
        yield call


def _as_arguments(call: list[tuple[str, TreePiece]]) -> list[tuple[str, bytes, int, int, bytes]]:
    return [(kind, os.fsencode(piece.path), piece.mode, piece.modified_ns, piece.data) for kind, piece in call]


def _unless_failed(answer: bytes, failure: Failure) -> list[TreePiece]:
    pieces = list(decode([answer]))
    if pieces and pieces[-1].kind == "failure":
        raise failure(pieces[-1].path, pieces[-1].mode)
    return pieces


def without(pieces: Iterable[TreePiece], is_left_out: Callable[[str], bool]) -> Iterator[TreePiece]:
    """What lies in a folder that is left out goes with it."""
    left_out: set[str] = set()
    for piece in pieces:
        is_entry = piece.kind != "more" and piece.path
        if is_entry and (os.path.dirname(piece.path) in left_out or is_left_out(piece.path)):
            left_out.add(piece.path)
        if piece.path not in left_out:
            yield piece


def redacted(pieces: Iterable[TreePiece], redactor: Redactor) -> Iterator[TreePiece]:
    """A secret may be split between the pieces of a file, so each has a filter that holds back a possible start."""
    path = ""
    content = None
    for piece in pieces:
        if piece.kind != "more":
            if content:
                yield from _more(path, content.flush())
            path = "/".join(redactor.text(name) for name in piece.path.split("/"))
            content = redactor.stream() if piece.kind == "file" else None
            yield piece._replace(path=path, data=b"" if content else redactor.data(piece.data))
        if content:
            yield from _more(path, content.feed(piece.data))
    if content:
        yield from _more(path, content.flush())


def _more(path: str, data: bytes) -> Iterator[TreePiece]:
    """What is redacted may have grown past the size of a piece."""
    remaining = io.BytesIO(data)
    while part := remaining.read(PIECE_BYTES):
        yield TreePiece("more", path, data=part)

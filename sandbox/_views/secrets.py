"""Finding a secret in files that are about to be saved for good."""

import os
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from .._guardrails.redaction import Redactor
from .._trees.read import pieces_of
from .._trees.walk import Skips, directories, skip_nothing
from .._workspace.paths import join
from .._workspace.resolver import READ, Root, opened


def file_holding(root: Root, secrets: Collection[str], skips: Skips = skip_nothing, since: int = 0) -> str | None:
    """The first file, of those changed since that time, that holds a secret in any form that redaction knows."""
    if not secrets:
        return None
    redactor = Redactor({str(number): secret for number, secret in enumerate(secrets)})
    for directory, parent, found in directories(root, "", skips):
        for name, status in found:
            if status.st_ctime_ns >= since and _would_be_redacted(redactor, _content(parent, name, status)):
                return join(directory, name)
    return None


def _content(parent: int, name: str, status: os.stat_result) -> Iterator[bytes]:
    """A link's target, or a file in pieces and without its holes."""
    with suppress(PermissionError, FileNotFoundError):
        if stat.S_ISLNK(status.st_mode):
            yield os.fsencode(os.readlink(name, dir_fd=parent))
        elif stat.S_ISREG(status.st_mode):
            with opened(name, READ, parent) as fd:
                for _, data in pieces_of(fd, status.st_size):
                    yield data


def _would_be_redacted(redactor: Redactor, pieces: Iterable[bytes]) -> bool:
    """Asking the redactor itself means that a form which it learns is also found here."""
    stream = redactor.stream()
    held_back = b""
    for piece in pieces:
        held_back += piece
        passed = stream.feed(piece)
        if not held_back.startswith(passed):
            return True
        held_back = held_back[len(passed) :]
    return stream.flush() != held_back

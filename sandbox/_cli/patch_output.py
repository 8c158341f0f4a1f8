"""Where `sandbox diff` writes a patch, which holds whatever commands put in files. It blocks."""

import os
import re
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from .endings import complain
from .pipeline import Fate, fate_of, has_terminal

# Tabs, form feeds, line ends and text in other encodings stay, so that the patch of ordinary files still applies.
_CONTROL = re.compile(rb"[\x00-\x08\x0b\x0e-\x1f\x7f]|\r(?!\n)|\xc2[\x80-\x9f]")


@contextmanager
def patch_output() -> Iterator[BinaryIO]:
    """Stdout. If that is a pipe that ends on the terminal, as through `tee`, control characters are spelled out."""
    if not _is_shown(sys.stdout.fileno()):
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    spelled_out = 0
    # A patch may arrive in any pieces. A file turns them into lines, which never split a character.
    with tempfile.TemporaryFile() as patch:
        yield patch
        patch.seek(0)
        for line in patch:
            harmless, count = _CONTROL.subn(_spell_out, line)
            spelled_out += count
            sys.stdout.buffer.write(harmless)
    sys.stdout.buffer.flush()
    if spelled_out:
        complain(
            "Control characters in the patch were spelled out, since the pipe leads to your terminal. "
            "For a patch to apply, redirect the output to a file."
        )


def _is_shown(fd: int) -> bool:
    return stat.S_ISFIFO(os.fstat(fd).st_mode) and has_terminal() and fate_of(fd) is Fate.SHOWN


def _spell_out(found: re.Match[bytes]) -> bytes:
    return b"".join(b"\\x%02x" % byte for byte in found[0])

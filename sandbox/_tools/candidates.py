"""A file that may be a tool module, and how such a file is read."""

import os
import stat
from typing import NamedTuple

from .._base.errors import RequestError

SCRIPTS = (".ts", ".tsx", ".mts", ".cts", ".js", ".jsx", ".mjs", ".cjs")
METADATA = (".md", ".json")
_MAX_FILE_BYTES = 4 << 20


class Candidate(NamedTuple):
    path: str  # As it was reached, with its links unresolved.
    origin: str
    named_by: str | None = None  # The manifest that led here.
    module: str | None = None  # The dotted name, for an entry point.
    problem: str | None = None
    root: str | None = None  # The folder of tools, or the plugin, that it is part of.


def read_small(path: str) -> bytes:
    """Read a regular file of limited size. The agent could have put a FIFO there, so opening does not wait."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    with open(fd, "rb") as file:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise RequestError("It is not a regular file. Replace it with one.")
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise RequestError(f"It is larger than {_MAX_FILE_BYTES >> 20} MiB. Move its data to another file.")
    return content

"""Showing a slow first start on stderr."""

import sys

from .._base.progress import Bar
from .._base.text import printable

_CLEAR_LINE = "\x1b[K"


def show_progress(message: str) -> None:
    line = f"sandbox: {printable(message)}"
    if not sys.stderr.isatty():
        print(line, file=sys.stderr, flush=True)
    elif isinstance(message, Bar) and not message.is_done:
        print(_CLEAR_LINE + line, end="\r", file=sys.stderr, flush=True)  # whatever comes next covers it
    else:
        print(_CLEAR_LINE + line, file=sys.stderr, flush=True)

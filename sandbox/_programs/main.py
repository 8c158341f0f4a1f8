"""Runs one of the programs, and turns its failure into a line and an exit status."""

import errno
import os
import sys

from . import NO_SPACE, REFUSED, kernel


def main(program: str, *arguments: str) -> None:
    os._exit(run(program, *arguments))


def run(program: str, *arguments: str) -> int:
    """Returns the exit status. A program's `main` may return one of its own."""
    name = f"{__package__}.{program}"
    try:
        __import__(name)
        return sys.modules[name].main(*arguments) or 0
    except kernel.RefusalError as refusal:
        _say(str(refusal))
        return REFUSED
    except OSError as error:
        place = "" if error.filename is None else f"{str(error.filename)[:200]}: "
        _say(f"{place}{error.strerror}")
        return NO_SPACE if error.errno in (errno.ENOSPC, errno.EDQUOT) else REFUSED
    except Exception as error:
        _say(f"{program} failed: {error!r}")
        return 1


def _say(reason: str) -> None:
    os.write(2, f"{reason}\n".encode(errors="replace"))

"""Runs one of the programs, and turns its failure into a line and an exit status."""

import errno
import os

from . import NO_SPACE, REFUSED, kernel


def main(program: str, *arguments: str) -> None:
    module = __import__(program, globals(), level=1)
    try:
        module.main(*arguments)
    except kernel.RefusalError as refusal:
        _fail(REFUSED, str(refusal))
    except OSError as error:
        status = NO_SPACE if error.errno in (errno.ENOSPC, errno.EDQUOT) else REFUSED
        place = "" if error.filename is None else f"{str(error.filename)[:200]}: "
        _fail(status, f"{place}{error.strerror}")
    os._exit(0)


def _fail(status: int, reason: str) -> None:
    os.write(2, f"{reason}\n".encode(errors="replace"))
    os._exit(status)

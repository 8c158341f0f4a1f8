"""Ports as the command line names them."""

import re

from .._base.errors import RequestError


def parse_ports(given: str, flag: str) -> tuple[int, int]:
    """The host's port, and the one inside."""
    if not (found := re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", given)):
        raise RequestError(f"{flag}: {given!r} is no port. Write 3000, or 8080:3000 for port 8080 of this machine.")
    return int(found[1] or found[2]), int(found[2])

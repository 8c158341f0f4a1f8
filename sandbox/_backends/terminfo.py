"""The description of the person's terminal, which may lie in their home, or be missing from an image. It blocks."""

import os
import re
from collections.abc import Callable

from .._git.disk import Disk

# A sandbox on the host's own tools sees these.
_SYSTEM = ("/etc/terminfo", "/lib/terminfo", "/usr/share/terminfo", "/usr/lib/terminfo")
_NAME = re.compile(r"[A-Za-z0-9][\w.+-]*", re.ASCII)
_MAGIC_NUMBERS = (b"\x1a\x01", b"\x1e\x02")  # of a compiled entry, with numbers of 16 bits or of 32
_MAX_BYTES = 32 << 10  # the format's own limit


def missing_entry(name: str, is_trusted: Callable[[str], bool], *, sees_system: bool) -> bytes | None:
    """The entry that ncurses would pick on the host, unless it would pick the same inside.

    `is_trusted` says of a file that no command could have chosen what is there.
    """
    if not _NAME.fullmatch(name):
        return None
    own = [os.environ.get("TERMINFO", ""), os.path.expanduser("~/.terminfo")]
    own += os.environ.get("TERMINFO_DIRS", "").split(":")
    for folder in filter(None, (*own, *_SYSTEM)):
        # Where names ignore letter case, as on macOS, the subfolder is the first letter in hexadecimal.
        for path in (f"{folder}/{name[0]}/{name}", f"{folder}/{ord(name[0]):x}/{name}"):
            entry = Disk().read(path, _MAX_BYTES)
            if entry and entry.startswith(_MAGIC_NUMBERS) and is_trusted(path):
                return None if sees_system and folder in _SYSTEM else entry
    return None

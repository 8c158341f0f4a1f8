"""Replaces a locale of the host that is not installed here. The C library would fall back to ASCII, with warnings."""

import os
import struct

_FOLDER = b"/usr/lib/locale"  # glibc's. Where there is none, as with musl, any name gives UTF-8
_FALLBACKS = (b"C.UTF-8", b"en_US.UTF-8")
_ARCHIVE_HEADER = struct.Struct("=20xII")  # where the names lie, and how many bytes they take
_MAX_NAMES = 1 << 20


def replacements(hosts: dict[bytes, bytes], images: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """New values for those of the host's variables that name a missing locale. The image's own choice comes first."""
    if not hosts:
        return {}
    installed = _installed()
    found = {}
    for variable, wanted in hosts.items():
        choices = (wanted, images.get(variable, b""), *_FALLBACKS)
        usable = [each for each in choices if not installed.isdisjoint((each, _normalized(each)))]
        if usable and wanted not in (b"", b"C", b"POSIX"):
            found[variable] = usable[0]
    return found


def _installed() -> set[bytes]:
    names: set[bytes] = set()
    try:
        names.update(name for name in os.listdir(_FOLDER) if os.path.isfile(b"%s/%s/LC_CTYPE" % (_FOLDER, name)))
        with open(_FOLDER + b"/locale-archive", "rb", buffering=0) as archive:
            offset, size = _ARCHIVE_HEADER.unpack(archive.read(_ARCHIVE_HEADER.size))
            names.update(os.pread(archive.fileno(), min(size, _MAX_NAMES), offset).split(b"\0"))
    except (OSError, struct.error):
        pass
    return names - {b""}


def _normalized(name: bytes) -> bytes:
    """As glibc stores it: `en_US.UTF-8` is `en_US.utf8`."""
    name, at, modifier = name.partition(b"@")
    language, dot, encoding = name.partition(b".")
    return language + dot + encoding.lower().translate(None, b"-_") + at + modifier

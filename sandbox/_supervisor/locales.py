"""Replaces a locale of the host that is not installed here. The C library would fall back to ASCII, with warnings."""

import os
import struct

_FOLDER = b"/usr/lib/locale"  # This is glibc's. With musl there is none, and any name gives UTF-8.
_FALLBACKS = (b"C.UTF-8", b"en_US.UTF-8")
_BUILT_IN = (b"", b"C", b"POSIX")
_ARCHIVE_HEADER = struct.Struct("=20xII")  # The offset and the size of the archive's table of names.
_MAX_TABLE_BYTES = 1 << 20  # The archive is the image's, and could claim any size.


def replacements(host_variables: dict[bytes, bytes], image_variables: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """An installed locale for each of the host's variables: its own, or else the image's, or else a fallback."""
    if not host_variables:
        return {}
    installed = _installed()
    chosen = {}
    for variable, wanted in host_variables.items():
        if wanted in _BUILT_IN:
            continue
        for candidate in (wanted, image_variables.get(variable, b""), *_FALLBACKS):
            if candidate in installed or _normalized(candidate) in installed:
                chosen[variable] = candidate
                break
    return chosen


def _installed() -> set[bytes]:
    """glibc keeps a locale either in a directory of its own or in one archive."""
    names: set[bytes] = set()
    try:
        for name in os.listdir(_FOLDER):
            if os.path.isfile(os.path.join(_FOLDER, name, b"LC_CTYPE")):
                names.add(name)
        with open(_FOLDER + b"/locale-archive", "rb", buffering=0) as archive:
            offset, size = _ARCHIVE_HEADER.unpack(archive.read(_ARCHIVE_HEADER.size))
            table = os.pread(archive.fileno(), min(size, _MAX_TABLE_BYTES), offset)
        names.update(table.split(b"\0"))
    except (OSError, struct.error):
        pass  # Either may be missing.
    return names - {b""}


def _normalized(name: bytes) -> bytes:
    """As glibc stores it: `en_US.UTF-8` is `en_US.utf8`."""
    name, at, modifier = name.partition(b"@")
    language, dot, encoding = name.partition(b".")
    return language + dot + encoding.lower().translate(None, b"-_") + at + modifier

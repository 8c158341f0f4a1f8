"""The kit: this interpreter with its whole library, this package and what that needs, to run in any Linux image."""

import functools
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from .._base.places import PACKAGE
from .._supervisor import BOOT, FLAGS, pack
from . import runtime

DIRECTORY = "/.sandbox-kit"
CHECKPOINTS = "/tmp/.sandbox-checkpoints"  # of a workspace in the image; in no snapshot, since /tmp is a mount
SUPERVISOR = pack.command(DIRECTORY, BOOT, FLAGS)
_DISTRIBUTIONS = (
    *("annotated-types", "anyio", "bracex", "chardet", "google-re2", "idna", "platformdirs", "pydantic"),
    *("pydantic-core", "typing-extensions", "typing-inspection"),
)


def boot(program: str) -> str:
    """For `python -c`, with the folders of packages as arguments."""
    return f"import sys;sys.path+=sys.argv[1:];from sandbox._inside.{program} import main;main()"


def command(program: str) -> list[str]:
    """Of a module of `_inside`."""
    return pack.command(DIRECTORY, boot(program), FLAGS)


def _own_files() -> dict[str, str]:
    found = (
        path
        for path in PACKAGE.rglob("*")
        if path.is_file() and not {"__pycache__", "javascript"} & set(path.parts[-3:])
    )
    return {f"sandbox/{path.relative_to(PACKAGE)}": str(path) for path in sorted(found)}


def library_folders() -> list[str]:
    import importlib.metadata

    return sorted({str(importlib.metadata.distribution(name).locate_file("")) for name in _DISTRIBUTIONS})


@functools.cache
def version() -> str:
    import importlib.metadata

    digest = hashlib.sha256(repr([runtime.version(), *map(importlib.metadata.version, _DISTRIBUTIONS)]).encode())
    for path in _own_files().values():
        with open(path, "rb") as file:
            digest.update(file.read())
    return digest.hexdigest()[:16]


@contextmanager
def archive() -> Iterator[IO[bytes]]:
    """A tar of the kit's content."""
    import importlib.metadata
    import tarfile
    import tempfile

    files = _own_files() | {"handover.py": str(PACKAGE / "_backends/kubernetes/handover.py")}
    for name in _DISTRIBUTIONS:
        for file in importlib.metadata.files(name) or ():
            if not {"..", "__pycache__"} & set(file.parts) and os.path.isfile(file.locate()):
                files[str(file)] = str(file.locate())
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as packed:
        with open(f"{scratch}/files.json", "w") as listing:
            json.dump(files, listing)
        runtime.pack_into(f"{scratch}/kit", listing.name)
        with tarfile.open(fileobj=packed, mode="w") as tar:
            for name in os.listdir(f"{scratch}/kit"):
                tar.add(f"{scratch}/kit/{name}", name, filter=runtime.as_root)
        packed.seek(0)
        yield packed

"""A bundle of this interpreter, its whole library, this package and its dependencies, to run in any Linux image.

A container gets it instead of the smaller `runtime` when more than the supervisor must run inside: the file
server of a workspace in the image, or other people's tools.
"""

import functools
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from .._base.places import PACKAGE
from .._supervisor import BOOT, FLAGS, entrypoint, pack
from . import runtime

DIRECTORY = "/.sandbox-kit"
# For a workspace in the image. Except in a machine, /tmp is a mount, which a saved image does not include.
CHECKPOINTS = "/tmp/.sandbox-checkpoints"
SUPERVISOR = pack.command(DIRECTORY, BOOT, FLAGS)
# What the programs of `_inside` import.
_DISTRIBUTIONS = (
    "annotated-types",
    "anyio",
    "bracex",
    "chardet",
    "google-re2",
    "idna",
    "pathspec",
    "platformdirs",
    "pydantic",
    "pydantic-core",
    "typing-extensions",
    "typing-inspection",
)
_LEFT_OUT = {"__pycache__", "javascript"}


def boot(program: str) -> str:
    """The code for `python -c` that runs a module of `_inside`. Its arguments are the folders of packages."""
    return f"import sys;sys.path+=sys.argv[1:];from sandbox._inside.{program} import main;main()"


def command(program: str) -> list[str]:
    """The command that runs a module of `_inside` from the bundle."""
    return pack.command(DIRECTORY, boot(program), FLAGS)


def library_folders() -> list[str]:
    """Where the dependencies are installed on the host."""
    import importlib.metadata

    distributions = map(importlib.metadata.distribution, _DISTRIBUTIONS)
    return sorted({str(each.locate_file("")) for each in distributions})


@functools.cache
def version() -> str:
    """It changes with the interpreter, with a dependency's version, and with any file of this package."""
    import importlib.metadata

    versions = [runtime.version(), *map(importlib.metadata.version, _DISTRIBUTIONS)]
    digest = hashlib.sha256(repr(versions).encode())
    for path in _own_files().values():
        with open(path, "rb", buffering=0) as file:
            digest.update(file.readall())
    return digest.hexdigest()[:16]


def pack_into(bundle: str) -> None:
    """Copy the bundle's content into this directory, whose parent must be ours too. It blocks."""
    files = _own_files() | _dependency_files()
    with open(f"{bundle}.json", "w") as listing:
        json.dump(files, listing)
    runtime.pack_into(bundle, listing.name)
    os.unlink(listing.name)
    with open(f"{bundle}/{entrypoint.SCRIPT_NAME}", "w") as script:
        script.write(entrypoint.SCRIPT)
        os.fchmod(script.fileno(), 0o755)


@contextmanager
def archive() -> Iterator[IO[bytes]]:
    """A tar of the bundle's content."""
    import tarfile
    import tempfile

    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as packed:
        bundle = f"{scratch}/bundle"
        pack_into(bundle)
        with tarfile.open(fileobj=packed, mode="w") as tar:
            for name in os.listdir(bundle):
                tar.add(f"{bundle}/{name}", name, filter=runtime.as_root)
        packed.seek(0)
        yield packed


def _own_files() -> dict[str, str]:
    """The host's path of each of this package's files, by its name in the bundle."""
    files = {}
    for folder, subfolders, names in os.walk(PACKAGE):
        subfolders[:] = sorted(set(subfolders) - _LEFT_OUT)
        inside = "sandbox" + folder.removeprefix(str(PACKAGE))
        for name in sorted(names):
            if os.path.isfile(f"{folder}/{name}"):  # An editor's lock is a link that leads nowhere.
                files[f"{inside}/{name}"] = f"{folder}/{name}"
    return files


def _dependency_files() -> dict[str, str]:
    """As `_own_files`. Scripts, which are installed outside the folder of packages, are left out."""
    import importlib.metadata

    files = {}
    for name in _DISTRIBUTIONS:
        for file in importlib.metadata.files(name) or ():
            if ".." not in file.parts and "__pycache__" not in file.parts and os.path.isfile(file.locate()):
                files[str(file)] = str(file.locate())
    return files

"""Volumes that hold our own files. A bind mount will not do, since the engine may be on another machine."""

import io
import os
import tarfile
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import IO, NamedTuple

from .. import kit
from .engine import DockerEngine, engine_errors, retried
from .images import temporary_container

_READY_SUFFIX = "-ready"
_FILL_TARGET = "/.filled"
# As Docker writes it for a container with no network.
_HOSTS = b"""\
127.0.0.1\tlocalhost
::1\tlocalhost ip6-localhost ip6-loopback
fe00::0\tip6-localnet
ff00::0\tip6-mcastprefix
ff02::1\tip6-allnodes
ff02::2\tip6-allrouters
"""
_fill_lock = threading.Lock()

_OpenArchive = Callable[[], AbstractContextManager[IO[bytes]]]


class Volume(NamedTuple):
    name: str
    directory: str  # On the engine's machine.


def mask_volume(engine: DockerEngine, image: str) -> Volume:
    """A volume with three files to mount.

    `mask` is mounted over each hidden file. /dev/null will not do: it accepts writes even when read-only.
    `canary` is writable by all, so a write to it fails only if a read-only mount really is read-only.
    `hosts` is the /etc/hosts of a container for which the engine writes none.
    """
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, mode, content in (("mask", 0o444, b""), ("canary", 0o666, b""), ("hosts", 0o644, _HOSTS)):
            member = tarfile.TarInfo(name)
            member.mode = mode
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    buffer.seek(0)
    return _find_or_create(engine, image, "workspace-sandbox-files-", lambda: nullcontext(buffer))


def kit_volume(engine: DockerEngine, image: str) -> Volume:
    return _find_or_create(engine, image, f"workspace-sandbox-kit-{kit.version()}-", kit.archive)


def _find_or_create(engine: DockerEngine, image: str, prefix: str, open_archive: _OpenArchive) -> Volume:
    """A complete volume whose name begins with `prefix`.

    Processes need no lock between them: each fills a volume with a random name, and then creates a
    second, empty volume whose name says that the first is complete.
    """
    with engine_errors("make a volume"):
        if volume := _find_complete(engine, prefix):
            return volume
        with _fill_lock:
            # Another thread may have made it while this one waited.
            if volume := _find_complete(engine, prefix):
                return volume
            return _create(engine, image, prefix + os.urandom(6).hex(), open_archive)


def _find_complete(engine: DockerEngine, prefix: str) -> Volume | None:
    listing = retried(lambda: engine.api.volumes(filters={"name": prefix}))
    directories = {volume["Name"]: volume["Mountpoint"] for volume in listing["Volumes"] or ()}
    for name, directory in directories.items():
        if name + _READY_SUFFIX in directories:
            return Volume(name, directory)
    return None


def _create(engine: DockerEngine, image: str, name: str, open_archive: _OpenArchive) -> Volume:
    api = engine.api
    with open_archive() as archive:
        directory = api.create_volume(name)["Mountpoint"]
        # The engine copies files only into containers, though these need not run.
        with temporary_container(api, image, ["/"], binds=[f"{name}:{_FILL_TARGET}"]) as container_id:
            api.put_archive(container_id, _FILL_TARGET, archive)
    api.create_volume(name + _READY_SUFFIX)
    return Volume(name, directory)

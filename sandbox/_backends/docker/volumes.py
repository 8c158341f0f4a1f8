"""Files that are lent to containers from the engine's own disk, since it may see nothing of this machine."""

import io
import os
import tarfile
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import IO, NamedTuple

from .. import kit
from .engine import Engine, engine_errors, retried
from .images import unstarted

_READY = "-ready"
_filling = threading.Lock()


class Volume(NamedTuple):
    name: str
    directory: str  # on the engine's machine


def blanks(engine: Engine, image: str) -> Volume:
    """Two empty files. `mask` covers a hidden one, since /dev/null accepts what is written even when read-only."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        # Only a read-only mount keeps the canary from being written.
        for name, mode in (("mask", 0o444), ("canary", 0o666)):
            member = tarfile.TarInfo(name)
            member.mode = mode
            archive.addfile(member)
    buffer.seek(0)
    return _filled(engine, image, "workspace-sandbox-blanks-", lambda: nullcontext(buffer))


def kit_volume(engine: Engine, image: str) -> Volume:
    return _filled(engine, image, f"workspace-sandbox-kit-{kit.version()}-", kit.archive)


def _filled(
    engine: Engine, image: str, prefix: str, archive: Callable[[], AbstractContextManager[IO[bytes]]]
) -> Volume:
    """A second volume says that the first is complete, so processes need no lock."""
    api = engine.api

    def find() -> Volume | None:
        listed = retried(lambda: api.volumes(filters={"name": prefix}))["Volumes"] or []
        places = {volume["Name"]: volume["Mountpoint"] for volume in listed}
        return next((Volume(name, place) for name, place in places.items() if name + _READY in places), None)

    with engine_errors("make a volume"):
        if found := find():
            return found
        with _filling:
            if found := find():
                return found
            name = prefix + os.urandom(6).hex()
            with archive() as content:
                made = Volume(name, api.create_volume(name)["Mountpoint"])
                with unstarted(api, image, ["/"], binds=[f"{name}:/.filled"]) as container:
                    api.put_archive(container, "/.filled", content)
            api.create_volume(name + _READY)
            return made

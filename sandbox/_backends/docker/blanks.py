"""Two empty files on the engine's own disk, since the engine may see nothing of this machine but the workspace."""

import io
import os
import tarfile
from typing import NamedTuple

from .engine import Engine, engine_errors, retried
from .images import unstarted

_PREFIX, _READY = "workspace-sandbox-blanks-", "-ready"


class Blanks(NamedTuple):
    directory: str

    @property
    def mask(self) -> str:
        """Covers a hidden file. /dev/null would accept what is written to it, even when mounted read-only."""
        return f"{self.directory}/mask"


def blanks(engine: Engine, image: str) -> Blanks:
    """They lie in a volume. A second volume says that the first is complete, so processes need no lock."""
    api = engine.api
    with engine_errors("make a volume"):
        listed = retried(lambda: api.volumes(filters={"name": _PREFIX}))["Volumes"] or []
        places = {volume["Name"]: volume["Mountpoint"] for volume in listed}
        for name, place in places.items():
            if name + _READY in places:
                return Blanks(place)
        name = _PREFIX + os.urandom(6).hex()
        place = api.create_volume(name)["Mountpoint"]
        with unstarted(api, image, ["/"], binds=[f"{name}:/.blanks"]) as container:
            api.put_archive(container, "/.blanks", _archive())
        api.create_volume(name + _READY)
        return Blanks(place)


def _archive() -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        # Only a read-only mount keeps the canary from being written.
        for name, mode in (("mask", 0o444), ("canary", 0o666)):
            member = tarfile.TarInfo(name)
            member.mode = mode
            archive.addfile(member)
    return buffer.getvalue()

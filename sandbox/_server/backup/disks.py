"""Machines' disks and their snapshots, which are on the engine.

All go into one archive, in which the layers that they share are stored once. For that, each first gets a name of the
back-up's own, which also keeps it while a tenant deletes the original. A back-up has an id like a sandbox's, so the
names of one that was killed show as an orphan.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ... import SandboxPolicy, manage
from ..storage import DISK_SUFFIX

_DOCKER = SandboxPolicy(backend="docker")


def _marker(workspaces: Path, owner_id: str) -> Path:
    return workspaces / f"{owner_id}{DISK_SUFFIX}"


class Held:
    """The disks of one back-up, by the ids of their sandboxes and snapshots."""

    def __init__(self, workspaces: Path, backup_id: str | None = None) -> None:
        self.id = backup_id or secrets.token_hex(12)
        self.owners: list[str] = []
        self._workspaces = workspaces
        self._disks = manage.Disks()

    def _name(self, owner_id: str) -> str:
        return f"{self.id}-{owner_id}"

    @contextmanager
    def temporarily(self) -> Iterator[None]:
        try:
            yield
        finally:
            # A server that has no machines may have no engine either.
            if (marker := _marker(self._workspaces, self.id)).exists():
                for name in self._disks.names():
                    if name.startswith(f"{self.id}-"):
                        self._disks.remove(name)
                marker.unlink()

    def add(self, owner_id: str, image: str) -> None:
        """A snapshot, and a machine that has never started, have no container. Their disk is `image`."""
        _marker(self._workspaces, self.id).touch()
        if not self._disks.save(owner_id, self._name(owner_id)):
            self._disks.copy(image, self._name(owner_id))
        self.owners.append(owner_id)

    def export(self, output: IO[bytes]) -> None:
        self._disks.export(map(self._name, self.owners), output)

    def load(self, archive: IO[bytes]) -> None:
        _marker(self._workspaces, self.id).touch()
        self._disks.load(archive)

    def put_in_place(self, owner_id: str) -> None:
        """A machine's next start then makes its container from this image."""
        _marker(self._workspaces, owner_id).touch()
        manage.remove_kept(owner_id, _DOCKER)
        self._disks.copy(self._disks.image(self._name(owner_id)), owner_id)


def on_the_engine() -> set[str]:
    """The ids that have a container or an image there, whichever server made them."""
    return {each.id for each in manage.kept_sandboxes(_DOCKER)} | set(manage.Disks().names())

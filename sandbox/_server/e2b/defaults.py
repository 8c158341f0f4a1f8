"""What a sandbox has from its template, and passes on to its forks and snapshots."""

import anyio
from pydantic import BaseModel

from ..hosted import Hosted
from ..store.sandboxes import Record

_FRONT = "e2b"


class Defaults(BaseModel, frozen=True):
    template: str | None = None
    user: str | None = None
    workdir: str | None = None
    start: str | None = None  # A command that runs whenever the sandbox's processes start afresh.
    ready: str | None = None  # A command that succeeds once `start` has done its work.
    started_at_reset: int | None = None
    host_mask: str | None = None  # The Host header that its ports see.

    def as_details(self) -> dict[str, object]:
        return {_FRONT: self.model_dump(exclude_defaults=True)}

    def for_a_copy(self) -> "Defaults":
        return self.model_copy(update={"started_at_reset": None})


def defaults_of(record: Record) -> Defaults:
    return Defaults.model_validate(record.details.of_fronts.get(_FRONT, {}))


async def change_defaults(hosted: Hosted, **changes: object) -> None:
    changed = defaults_of(hosted.record).model_copy(update=changes)
    await hosted.change(of_fronts=hosted.record.details.of_fronts | changed.as_details())


def lock_of(hosted: Hosted, name: str) -> anyio.Lock:
    lock: anyio.Lock = hosted.of_fronts.setdefault((_FRONT, name), anyio.Lock())
    return lock


def host_header(record: Record, port: int) -> str:
    """By default it is localhost, since development servers refuse other names."""
    return (defaults_of(record).host_mask or "localhost:${PORT}").replace("${PORT}", str(port))

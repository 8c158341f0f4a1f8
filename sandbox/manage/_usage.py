"""What the state directory holds."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .._base.errors import SandboxError
from .._base.places import state_root

_BLOCK_BYTES = 512  # the unit of st_blocks


class _Kind(NamedTuple):
    items: str = "*"  # a pattern that matches once for each item in the kind's folder
    command: str | None = None


# By the name of the folder. One that is not listed holds bookkeeping, which is shown without a command.
_KINDS = {
    "checkpoints": _Kind("*.sqlite", "sandbox checkpoint --prune"),
    "doctor": _Kind("*", "sandbox prune"),
    "etc": _Kind("*", "sandbox prune"),
    "handovers": _Kind("*", "sandbox prune"),
    "homes": _Kind("*/home", "sandbox home list"),
    "images": _Kind("records/*", "sandbox prune --images"),
    "repositories": _Kind("*/", "sandbox prune"),
    "running": _Kind("*/[0-9a-f]*", "sandbox ps"),
    "sessions": _Kind("*/", "sandbox prune"),
    "set-aside": _Kind("*.jsonl", "sandbox set-aside list"),
    "snapshots": _Kind("*", "sandbox snapshot list"),
    "trust": _Kind("*", "sandbox tools trust --revoke"),
    "views": _Kind("*", "sandbox views"),
}


@dataclass(frozen=True)
class Usage:
    """One folder of the state directory: its `count` of items, its `bytes` on disk, and what lists or frees them.

    All the checkpoints of a workspace count as one item.
    """

    kind: str
    path: str
    count: int
    bytes: int
    command: str | None


def state_usage() -> list[Usage]:
    """Each kind of which the state directory holds something, largest first. Nothing is changed."""
    found = []
    for folder in state_root().glob("*/"):
        if not any(folder.glob("*")):
            continue
        kind = _KINDS.get(folder.name, _Kind())
        count = len(list(folder.glob(kind.items)))
        found.append(Usage(folder.name, str(folder), count, _size(folder), kind.command))
    return sorted(found, key=lambda usage: (-usage.bytes, usage.kind))


def _size(folder: Path) -> int:
    if folder.name == "images" and (folder / "layers").exists():
        from .._backends.image.store import bytes_in_layers

        with suppress(SandboxError, OSError):  # What the user can see is then the best figure.
            return bytes_in_layers() + bytes_on_disk(folder / "work")
    return bytes_on_disk(folder)


def bytes_on_disk(folder: Path) -> int:
    """No link is followed, and what cannot be read or has just gone is not counted.

    The usual walker would stop at the first closed directory, and each overlay has one.
    """
    total = 0
    pending = [str(folder)]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                with suppress(OSError):
                    total += entry.stat(follow_symlinks=False).st_blocks * _BLOCK_BYTES
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
    return total

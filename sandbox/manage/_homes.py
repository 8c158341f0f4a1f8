"""The persistent homes of workspaces."""

import os
from dataclasses import dataclass
from pathlib import Path

from .._backends import homes
from .._base.errors import RequestError
from .._base.places import state_root
from ._usage import bytes_on_disk


@dataclass(frozen=True)
class Home:
    """A persistent home at `path`, which takes `bytes` on disk."""

    workspace: str
    path: str
    bytes: int


def list_homes(workspace: str | os.PathLike[str] | None = None) -> list[Home]:
    """All, or that of one workspace's project. If that directory has gone, those last used at its path."""
    if workspace is None:
        return [Home(each.workspace, each.path, each.bytes) for each in homes.list_homes()]
    directory = os.path.realpath(os.path.expanduser(workspace))
    return [Home(directory, path, bytes_on_disk(Path(path))) for path in homes.homes_of(directory)]


def clear_home(home: Home) -> None:
    """Delete a home, with its caches and logins.

    Raises:
        RequestError: A sandbox is using it.
    """
    # The folder above the path is removed whole, so a path from anywhere else must not get that far.
    if Path(home.path) not in (state_root() / "homes").glob("*/home"):
        raise RequestError(f"{home.path} is no persistent home. Give one from `list_homes`.")
    homes.clear_home(home.path)

"""Hands the commits of a workspace in an image to a repository of the host."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress

from .._base.errors import FileError, RequestError
from .._base.places import state_directory
from .._git.layout import Layout
from .._policy.sections import Filesystem
from .._protection.exchange.directory import GitDirectory
from .._protection.exchange.fetch import open_fetch
from .._views.commits import tell
from .._workspace.files import Workspace
from .._workspace.resolver import Root
from .._workspace.rules import PathRules

_FILES = ("HEAD", "packed-refs", "shallow")
_STORES = ("objects", "lfs/objects")
_MAX_FILES = 200_000


def apply_commits(
    workspace: Workspace, filesystem: Filesystem, notify: Callable[[str], None], branch: str, repository: str
) -> str:
    """The image's git directory is fetched as data, so this needs no git inside. It blocks."""
    checkout = os.path.realpath(repository)
    if (found := Layout().around(checkout)) is None:
        raise RequestError(f"{checkout} is in no git checkout. Name the one that is to get the commits.")
    with tempfile.TemporaryDirectory(dir=state_directory("handovers")) as folder, closing(Root(folder)) as root:
        copy = GitDirectory(root)
        for name in (*_FILES, *_files_below(workspace, ["refs", "reftable", *_STORES])):
            # An object's name says what it holds, so one that the host has need not come.
            if name.startswith(_STORES) and os.path.exists(f"{found.common_directory}/{name}"):
                continue
            with (
                suppress(FileError),
                workspace.open_read(f".git/{name}") as source,
                copy.writing(name, 0o644) as target,
            ):
                shutil.copyfileobj(source, target)
        with open_fetch(checkout, copy, "", PathRules(filesystem)) as commits:
            commit = commits.send_head(branch)
    for notice in tell(commits.findings):
        notify(notice)
    return commit


def _files_below(workspace: Workspace, folders: list[str]) -> Iterator[str]:
    count = 0
    for folder in folders:  # It grows as it is read.
        with suppress(FileError):
            for entry in workspace.list(f".git/{folder}"):
                if (count := count + 1) > _MAX_FILES:
                    raise RequestError(f"The sandbox's .git has over {_MAX_FILES:,} files. Run `git gc` there first.")
                if entry.kind == "directory":
                    folders.append(f"{folder}/{entry.name}")
                else:
                    yield f"{folder}/{entry.name}"

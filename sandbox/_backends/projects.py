"""Tells projects apart by what they are on disk, since a path can pass from one project to another. It blocks.

A directory is known by its inode and its time of birth. Both survive a rename, and nothing that a command or a
downloaded archive writes can imitate them. The inode alone would not do, because its number is used again at once.
"""

import os
import stat
from typing import NamedTuple

from .._base.birth import birth_time
from .._base.places import is_within
from .._git.disk import Disk

_MAX_POINTER_BYTES = 8192


class Project(NamedTuple):
    identities: list[str]  # The first is the project's now. A second is what it had before `git init`.
    paths: list[str]  # Its main work tree comes first, and a linked one second.


def project_at(workspace: str) -> Project:
    """A repository with its linked worktrees, or else the directory alone. `workspace` holds no link."""
    repository = _repository_of_linked_worktree(workspace)
    if repository is None:
        directories, paths = [f"{workspace}/.git", workspace], [workspace]
    else:
        main = repository.removesuffix("/.git")
        directories, paths = [repository, main], [main, workspace]
    identities = [identity for each in directories if (identity := _identity(each))]
    return Project(identities, paths)


def _identity(directory: str) -> str | None:
    try:
        status = os.lstat(directory)
    except OSError:
        return None
    if not stat.S_ISDIR(status.st_mode):
        return None
    if born := birth_time(directory):
        return f"inode {status.st_ino}, born {born}"
    # Without that time, the path keeps another directory with the same number from passing for this one.
    return f"inode {status.st_ino}, at {directory}"


def _repository_of_linked_worktree(workspace: str) -> str | None:
    """A `.git` file can name any repository, so it counts only if that repository names this worktree in return."""
    pointer = _first_line(f"{workspace}/.git")
    if not pointer.startswith("gitdir: "):
        return None
    git_directory = os.path.realpath(os.path.join(workspace, pointer.removeprefix("gitdir: ")))
    worktrees = os.path.dirname(git_directory)
    back = os.path.join(git_directory, _first_line(f"{git_directory}/gitdir"))
    if os.path.basename(worktrees) != "worktrees" or os.path.normpath(back) != f"{workspace}/.git":
        return None
    # Commands can write both ends if the workspace itself lies in a folder of that name.
    if is_within(git_directory, workspace):
        return None
    return os.path.dirname(worktrees)


def _first_line(path: str) -> str:
    content = Disk().read(path, _MAX_POINTER_BYTES) or b""
    return os.fsdecode(content.partition(b"\0")[0].partition(b"\n")[0].rstrip(b"\r"))

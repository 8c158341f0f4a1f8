"""What checkpoints report to their callers."""

import os
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer

# A file name need not be UTF-8, and JSON must be.
_Name = Annotated[
    str, PlainSerializer(lambda name: os.fsencode(name).decode(errors="backslashreplace"), str, when_used="json")
]
EntryKind = Literal["file", "directory", "link", "other"]
FlagKind = Literal[
    "git_control",
    "bare_repository",
    "protected",
    "auto_run",
    "ci_workflow",
    "ignore_rules",
    "set_id",
    "outward_link",
    "special_file",
    "unsaved",
    "repository_gone",
    "conflict",
]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Checkpoint(_Record):
    """A saved state of the workspace."""

    id: str
    created: datetime
    label: str = ""
    automatic: bool = Field(False, description="Taken by a rollback or on a timer, and so never the default")
    by_policy: bool = Field(default=False, description="Taken, and in time dropped, under the policy's `checkpoints`")
    include_ignored: bool = False
    files: int = Field(0, description="How many files and links it holds")
    unsaved: tuple[_Name, ...] = Field((), description="Paths that were too large, too deep or unreadable")
    not_restored: tuple[_Name, ...] = Field(
        default=(),
        description="From a rollback: ignored paths, and each .git's history, that changed and were never saved",
    )


class Flag(_Record):
    """Why a change deserves a closer look."""

    kind: FlagKind
    reason: str


class Change(_Record):
    """How one path differs from a checkpoint."""

    path: _Name
    status: Literal["added", "modified", "deleted"]
    kind: EntryKind = Field(description="What the path is now, or was if it is deleted")
    old_mode: str | None = Field(None, description="Type and permissions in octal, such as '100644'")
    new_mode: str | None = None
    binary: bool = Field(False, description="Not compared line by line: it holds a NUL, or is over 8 MiB")
    hidden: bool = Field(False, description="The policy hides it, so nothing is told of its content")
    insertions: int = 0
    deletions: int = 0
    flags: tuple[Flag, ...] = ()


# What each method of a workspace's history returns, for those who get it as JSON.
HISTORY_RESULTS: dict[str, Any] = {
    "checkpoint": Checkpoint,
    "list": list[Checkpoint],
    "prune": list[Checkpoint],
    "changes": list[Change],
    "rollback": Checkpoint,
}

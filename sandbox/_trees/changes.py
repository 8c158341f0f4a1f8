"""What a comparison reports to its callers."""

import os
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer

# A file name need not be UTF-8, and JSON must be.
FileName = Annotated[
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


class Reported(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Flag(Reported):
    """Why a change deserves a closer look."""

    kind: FlagKind
    reason: str


class Change(Reported):
    """How one path differs from a checkpoint."""

    path: FileName
    status: Literal["added", "modified", "deleted"]
    kind: EntryKind = Field(description="What the path is now, or was if it is deleted")
    old_mode: str | None = Field(None, description="Type and permissions in octal, such as '100644'")
    new_mode: str | None = None
    binary: bool = Field(False, description="Not compared line by line: it holds a NUL, or is over 8 MiB")
    hidden: bool = Field(False, description="The policy hides it, so nothing is told of its content")
    insertions: int = 0
    deletions: int = 0
    flags: tuple[Flag, ...] = ()

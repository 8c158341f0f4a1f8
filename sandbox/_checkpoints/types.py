"""What checkpoints report to their callers."""

from datetime import datetime

from pydantic import Field

from .._trees.changes import FileName, Reported


class Checkpoint(Reported):
    """A saved state of the workspace."""

    id: str
    created: datetime
    label: str = ""
    automatic: bool = Field(False, description="Taken by a rollback or on a timer, and so never the default")
    by_policy: bool = Field(default=False, description="Taken, and in time dropped, under the policy's `checkpoints`")
    include_ignored: bool = False
    files: int = Field(0, description="How many files and links it holds")
    unsaved: tuple[FileName, ...] = Field((), description="Paths that were too large, too deep or unreadable")
    not_restored: tuple[FileName, ...] = Field(
        default=(),
        description="From a rollback: ignored paths, and each .git's history, that changed and were never saved",
    )

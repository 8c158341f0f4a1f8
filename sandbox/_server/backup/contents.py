"""A back-up's own description, and the names of its parts."""

from typing import Annotated

from pydantic import BaseModel, Field

MANIFEST = "backup.json"
DISKS = "disks.tar"
_Id = Annotated[str, Field(pattern=r"^[0-9a-f]{24}$")]  # It becomes part of a path.


class Manifest(BaseModel):
    created: float
    database: int  # the version of the tables
    sandboxes: list[_Id] = []
    id: _Id | None = None  # with which the names of its images start
    disks: list[_Id] = []  # the sandboxes and snapshots that have one
    lost_snapshots: list[_Id] = []  # They were deleted before their images could be saved.


def table_entry(name: str) -> str:
    return f"tables/{name}.jsonl"


def workspace_entry(sandbox_id: str) -> str:
    return f"workspaces/{sandbox_id}.tar"


def checkpoints_entry(sandbox_id: str) -> str:
    return f"checkpoints/{sandbox_id}.sqlite"

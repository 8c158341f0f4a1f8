"""What an owner stores in a kept sandbox's supervisor for the next owner. It comes back untrusted."""

import marshal

from pydantic import BaseModel, ValidationError

from .._backends.link import MARSHAL_VERSION, Link
from .._supervisor import frames

_MAX_COMMAND_CHARACTERS = 8192  # A longer command is handed on cut short, so that a label fits into one frame.
ENTRYPOINT_LABEL = b"entrypoint"


class JobLabel(BaseModel, defer_build=True):
    id: int
    command: str | list[str]
    note: str
    has_terminal: bool


def remember(link: Link, number: int, label: bytes) -> None:
    """A command that has a label outlives its owner."""
    link.send(frames.REMEMBER, number, marshal.dumps(label, MARSHAL_VERSION))


def remember_job(link: Link, number: int, label: JobLabel) -> None:
    if isinstance(label.command, str):
        label.command = _encodable(label.command[:_MAX_COMMAND_CHARACTERS])
    elif sum(len(word) + 1 for word in label.command) > _MAX_COMMAND_CHARACTERS:
        label.command = _encodable(" ".join(label.command)[:_MAX_COMMAND_CHARACTERS])
    else:
        label.command = [_encodable(word) for word in label.command]
    label.note = _encodable(label.note)
    remember(link, number, label.model_dump_json().encode())
    remember(link, frames.JOB_COUNT, b"%d" % label.id)


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def kept_jobs(link: Link) -> dict[int, JobLabel]:
    """By the numbers of their channels."""
    jobs = {}
    for number, label in link.kept.items():
        if number in link.channels and label != ENTRYPOINT_LABEL:
            try:
                jobs[number] = JobLabel.model_validate_json(label)
            except ValidationError:
                link.channels[number].send(frames.KILL)
    return jobs


def kept_job_count(link: Link) -> int:
    text = link.kept.get(frames.JOB_COUNT, b"")[:18]
    return int(text) if text.isdigit() else 0

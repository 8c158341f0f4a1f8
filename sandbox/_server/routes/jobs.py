"""Commands that outlast a request. Their output is read from a cursor."""

import base64
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any, Literal

import anyio
from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from ... import Job, JobOutput
from ..hosted import Hosted
from ..problems import Refusal, as_json, too_large
from .common import SANDBOX, Body, Command, Launch, Owned, Size, binary, fleet_of

router = APIRouter(prefix=f"{SANDBOX}/jobs", tags=["jobs"])
Wait = Annotated[float, Query(ge=0, le=60, description="Seconds to wait")]
Cursor = Annotated[int, Query(ge=0, description="As the last read gave it")]
_BYTES_AN_ANSWER, _PIECES_AN_ANSWER = 1 << 20, 1000


class NewJob(Launch):
    command: Command
    timeout: float | None = Field(None, gt=0, description="Seconds; none if unset")
    size: Size | None = Field(None, description="Run it on a terminal of these rows and columns")


class Resize(Body):
    size: Size


class Signal(Body):
    signal: int


class JobInfo(BaseModel):
    id: str
    command: str | list[str]
    running: bool
    exit_code: int | None


class Piece(BaseModel):
    stream: Literal["stdout", "stderr"]
    data: str = Field(description="In base64")
    cursor: int
    dropped: int = Field(description="Bytes before it that the buffer no longer had")


class Pieces(BaseModel):
    pieces: list[Piece]
    running: bool
    exit_code: int | None


def _info(hosted: Hosted, job: Job) -> dict[str, Any]:
    return {"id": hosted.job_id(job), "command": job.command, "running": job.running, "exit_code": job.exit_code}


@asynccontextmanager
async def _job(hosted: Hosted, job_id: str) -> AsyncIterator[Job]:
    async with hosted.call() as box:
        if (job := next((each for each in box.jobs if hosted.job_id(each) == job_id), None)) is None:
            raise Refusal(404, "no_such_job", "There is no such job. It may have gone in a reset of the sandbox.")
        yield job


@router.post("", status_code=201, response_model=JobInfo)
async def start_job(hosted: Owned, asked: NewJob) -> Response:
    """While it runs, the sandbox is not idle."""
    async with hosted.call(writes=True) as box:
        options: dict[str, Any] = {"cwd": asked.cwd, "env": asked.env, "timeout": asked.timeout, "user": asked.user}
        job = await box.start(asked.command, bool(asked.size), size=asked.size or (24, 80), **options)
        return as_json(_info(hosted, job), 201)


@router.get("", response_model=list[JobInfo])
async def list_jobs(hosted: Owned) -> Response:
    """Those that run, and the latest that have ended."""
    async with hosted.call() as box:
        return as_json([_info(hosted, job) for job in box.jobs])


@router.get("/{job_id}", response_model=JobInfo)
async def inspect_job(hosted: Owned, job_id: str, wait: Wait = 0) -> Response:
    """`wait` is for its end."""
    async with _job(hosted, job_id) as job:
        await job.wait(wait)
        return as_json(_info(hosted, job))


@router.delete("/{job_id}", response_model=JobInfo)
async def stop_job(hosted: Owned, job_id: str) -> Response:
    """Kill it and all that it started. Its output can still be read."""
    async with _job(hosted, job_id) as job:
        await job.stop()
        return as_json(_info(hosted, job))


@router.get("/{job_id}/output")
async def read_job(
    hosted: Owned, job_id: str, cursor: Cursor = 0, wait: Wait = 0, limit: Annotated[int | None, Query(gt=0)] = None
) -> JobOutput:
    """Both streams as one text. `wait` is for there to be any."""
    async with _job(hosted, job_id) as job:
        return await job.read(cursor, wait=wait, limit=limit and min(limit, 1 << 40))


@router.get("/{job_id}/pieces")
async def read_job_bytes(hosted: Owned, job_id: str, cursor: Cursor = 0, wait: Wait = 0) -> Pieces:
    """The output as bytes, with the stream of each piece."""
    found, size = [], 0
    async with _job(hosted, job_id) as job:
        with job.follow(cursor) as pieces, anyio.move_on_after(wait) as waiting:
            async for piece in pieces:
                data = base64.b64encode(piece.data).decode()
                found.append(Piece(stream=piece.stream, data=data, cursor=piece.cursor, dropped=piece.dropped))
                waiting.cancel()  # it goes on with what needs no wait
                if (size := size + len(piece.data)) >= _BYTES_AN_ANSWER or len(found) >= _PIECES_AN_ANSWER:
                    break
        return Pieces(pieces=found, running=job.running, exit_code=job.exit_code)


@router.put("/{job_id}/input", status_code=204, openapi_extra={"requestBody": binary("application/octet-stream")})
async def write_to_job(request: Request, hosted: Owned, job_id: str) -> None:
    """Add the body to its input."""
    data, limit = bytearray(), fleet_of(request).settings.limits.body
    async for piece in request.stream():
        data += piece
        if len(data) > limit:
            raise too_large("The size of the input", limit, "body")
    async with _job(hosted, job_id) as job:
        await job.write(bytes(data))


@router.delete("/{job_id}/input", status_code=204)
async def close_job_input(hosted: Owned, job_id: str) -> None:
    """End its input."""
    async with _job(hosted, job_id) as job:
        await job.close_input()


@router.post("/{job_id}/resize", status_code=204)
async def resize_job(hosted: Owned, job_id: str, asked: Resize) -> None:
    """Change the size of its terminal."""
    async with _job(hosted, job_id) as job:
        await job.resize(*asked.size)


@router.post("/{job_id}/signal", status_code=204)
async def signal_job(hosted: Owned, job_id: str, asked: Signal) -> None:
    """To its process group, by number."""
    async with _job(hosted, job_id) as job:
        await job.signal(asked.signal)

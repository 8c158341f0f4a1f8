"""The first exchange with a supervisor: its settings, and a check that it sees the host's files."""

import marshal
import os

import anyio

from .._backends.link import Link
from .._backends.plan import OTHER_FILESYSTEM, Boundary, Plan
from .._base.errors import BackendError
from .._base.places import is_within
from .._supervisor import frames

_START_SECONDS = 60


async def greet(boundary: Boundary, link: Link, plan: Plan) -> None:
    shown = (mount for mount in plan.mounts if not mount.kind.startswith("masked"))
    witnesses = [mount for mount in shown if boundary.other_filesystem and is_within(mount.path, plan.workspace)]
    boundary.settings["report_times_of"] = [plan.inside(mount.path) for mount in witnesses]
    sources = [mount.source for mount in witnesses]
    before = _milliseconds(sources)
    link.send(frames.START, 0, marshal.dumps(dict(boundary.settings), 4))
    with anyio.move_on_after(_START_SECONDS):
        while link.greeting is None:
            link.raise_if_failed()
            await link.changed.wait()
    if link.greeting is None or len(link.greeting) != frames.NUMBER.size * len(witnesses):
        raise BackendError(f"The supervisor did not answer within {_START_SECONDS} s. Run `sandbox doctor`.")
    # A modification time tells one directory from another at the same path, with nothing written to either.
    seen = [nanoseconds // 1_000_000 for (nanoseconds,) in frames.NUMBER.iter_unpack(link.greeting)]
    if not all(low <= at <= high for low, at, high in zip(before, seen, _milliseconds(sources), strict=True)):
        raise BackendError(str(boundary.other_filesystem), code=OTHER_FILESYSTEM)
    if boundary.verify:
        await boundary.verify(link)


def _milliseconds(paths: list[str]) -> list[int]:
    try:
        return [os.lstat(path).st_mtime_ns // 1_000_000 for path in paths]
    except OSError as error:
        raise BackendError(f"{error.filename} changed while the sandbox was starting. Try again.") from None

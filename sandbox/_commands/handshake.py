"""The first exchange with a supervisor: its settings, and a check that it sees the host's files."""

import marshal
import os

import anyio

from .._backends.link import MARSHAL_VERSION, Link
from .._backends.plan import OTHER_FILESYSTEM, Boundary, Plan
from .._base.errors import BackendError
from .._base.places import is_within
from .._supervisor import frames
from .._workspace.mounts import Mount

_START_SECONDS = 60  # The start includes an image's .bashrc, and copies of its directories.


async def handshake(boundary: Boundary, link: Link, plan: Plan) -> None:
    """Returns when the supervisor is confined, and ready for commands.

    A remote or virtualised engine may mount another directory of the same name, so that commands would not
    work on the files that the host guards. A modification time tells two directories apart, with nothing
    written to either. The host reads each before and after the supervisor does, since it may change meanwhile.
    """
    mounts = _mounts_to_compare(boundary, plan)
    boundary.settings["report_times_of"] = [plan.inside(mount.path) for mount in mounts]
    sources = [mount.source for mount in mounts]

    times_before = _modification_times(sources)
    link.send(frames.START, 0, marshal.dumps(dict(boundary.settings), MARSHAL_VERSION))
    times_inside = await _wait_until_ready(link, len(mounts))
    times_after = _modification_times(sources)
    for before, inside, after in zip(times_before, times_inside, times_after, strict=True):
        if not before <= inside <= after:
            raise BackendError(str(boundary.other_filesystem), code=OTHER_FILESYSTEM)
    if boundary.verify:
        await boundary.verify(link)


def _mounts_to_compare(boundary: Boundary, plan: Plan) -> list[Mount]:
    if not boundary.other_filesystem:
        return []
    in_workspace = [mount for mount in plan.mounts if is_within(mount.path, plan.workspace)]
    return [mount for mount in in_workspace if not mount.kind.startswith("masked")]


async def _wait_until_ready(link: Link, expected_times: int) -> list[int]:
    """Returns the modification times that the supervisor sees, in milliseconds."""
    with anyio.move_on_after(_START_SECONDS):
        while link.ready_payload is None:
            link.raise_if_failed()
            await link.changed.wait()
    payload = link.ready_payload
    if payload is None or len(payload) != frames.NUMBER.size * expected_times:
        raise BackendError(f"The supervisor did not answer within {_START_SECONDS} s. Run `sandbox doctor`.")
    return [nanoseconds // 1_000_000 for (nanoseconds,) in frames.NUMBER.iter_unpack(payload)]


def _modification_times(paths: list[str]) -> list[int]:
    """On the host, in milliseconds. An engine's file sharing may not keep finer ones."""
    try:
        return [os.lstat(path).st_mtime_ns // 1_000_000 for path in paths]
    except OSError as error:
        raise BackendError(f"{error.filename} changed while the sandbox was starting. Try again.") from None

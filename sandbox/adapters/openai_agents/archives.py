"""The workspace as a tar stream, which is made and unpacked inside with a command's rights."""

import io
import shlex
import tarfile
import tempfile
from collections.abc import AsyncIterator
from typing import IO, cast

import anyio.to_thread

from ... import FileError, Sandbox

_MAX_BYTES = 4 << 30  # The sandbox must not fill this machine's disk.
_PIECE_BYTES = 1 << 20
_SECONDS = 600


async def pack(box: Sandbox, root: str, quoted_excludes: list[str]) -> io.IOBase:
    archive = tempfile.TemporaryFile()  # noqa: SIM115

    async def keep(stream: str, data: bytes) -> None:
        if archive.tell() > _MAX_BYTES:
            raise FileError(f"The workspace is over the limit of {_MAX_BYTES >> 30} GiB. Remove some of it.")
        if stream == "stdout":
            await anyio.to_thread.run_sync(archive.write, data)

    command = ["tar", *shlex.split(" ".join(quoted_excludes)), "-cf", "-", "."]
    try:
        done = await box.run(command, cwd=root, env={"LC_ALL": "C"}, timeout=_seconds(box), on_output=keep)
        # A server's log may grow meanwhile, which is no reason to lose all the other files.
        has_only_grown = done.exit_code == 1 and "changed as we read it" in done.stderr
        if done.exit_code and not has_only_grown:
            raise FileError(f"tar could not pack the workspace (exit code {done.exit_code}). {done.stderr[-500:]}")
        if not await anyio.to_thread.run_sync(_is_whole, archive):
            raise FileError("The workspace's archive is damaged, as it is when a file holds a secret. Remove that.")
    except BaseException:
        archive.close()
        raise
    return cast(io.IOBase, archive)


def _is_whole(archive: IO[bytes]) -> bool:
    """Redaction changes a file's length, so all after it is out of place. That must not replace a good snapshot."""
    size = archive.tell()
    archive.seek(0)
    try:
        with tarfile.open(fileobj=archive, mode="r:") as members:
            members.getmembers()
            archive.seek(members.offset)
        return size % tarfile.BLOCKSIZE == 0 and not any(archive.read(_PIECE_BYTES))
    except tarfile.TarError:
        return False
    finally:
        archive.seek(0)


async def unpack(box: Sandbox, root: str, archive: IO[bytes]) -> None:
    async def pieces() -> AsyncIterator[bytes]:
        while piece := await anyio.to_thread.run_sync(archive.read, _PIECE_BYTES):
            yield piece

    done = await box.run(["tar", "-xf", "-"], stdin=pieces(), cwd=root, timeout=_seconds(box))
    if done.exit_code:
        raise FileError(f"tar could not unpack the snapshot (exit code {done.exit_code}). {done.stderr[-500:]}")


def _seconds(box: Sandbox) -> float:
    return min(_SECONDS, box.policy.max_timeout)

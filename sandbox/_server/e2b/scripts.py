"""E2B's file calls reach the whole sandbox, not only its workspace. So each is a command, and can do no more."""

from collections.abc import AsyncIterable, Awaitable, Callable
from datetime import UTC, datetime

from ... import Sandbox
from ..problems import Refusal, invalid
from .wire import Json

MAX_LISTING = 8 << 20
EXISTS = '[ -e "$1" ] || [ -L "$1" ] || exit 44; '
_REFUSALS = {44: (404, "not_found", "does not exist"), 45: (409, "already_exists", "exists already")}
_FORMAT = r"%p\0%l\0%y %Y %s %m %M %T@ %i %u %g\0"
_TYPES = {"d": "FILE_TYPE_DIRECTORY", "l": "FILE_TYPE_SYMLINK"}


async def run(
    box: Sandbox,
    script: str,
    *paths: str,
    stdin: AsyncIterable[bytes] | None = None,
    on_output: Callable[[bytes], Awaitable[None]] | None = None,
) -> None:
    """The paths are absolute, and are its arguments."""

    async def pass_on(stream: str, data: bytes) -> None:
        if on_output and stream == "stdout":
            await on_output(data)

    done = await box.run(
        ["sh", "-c", script, "sh", *paths], stdin=stdin, on_output=pass_on, timeout=box.policy.max_timeout
    )
    if refusal := _REFUSALS.get(done.exit_code):
        raise Refusal(refusal[0], refusal[1], f"The path {paths[0]!r} {refusal[2]}.")
    if done.exit_code:
        raise invalid(f"{paths[0]!r}: {done.stderr.strip()[-300:] or f'it ended with {done.exit_code}'}")


async def entries(box: Sandbox, path: str, depth: int) -> dict[str, tuple[Json, str]]:
    """Those below `path`, or with a depth of 0 itself. Each comes with its inode."""
    output = bytearray()

    async def keep(data: bytes) -> None:
        output.extend(data)
        if len(output) > MAX_LISTING:
            raise Refusal(413, "too_large", f"The listing is over {MAX_LISTING >> 20} MiB. Name a smaller directory.")

    script = f"find \"$1\" -maxdepth 0 -printf '{_FORMAT}'"
    if depth:  # what cannot be read, or goes meanwhile, is left out
        script = f"""[ -d "$1" ] || {{ echo it is not a directory >&2; exit 1; }}
        find "$1/" -maxdepth 0 -printf '' || exit; find "$1/" -mindepth 1 -maxdepth {depth} -printf '{_FORMAT}'; :"""
    await run(box, EXISTS + script, path, on_output=keep)
    fields = output.decode(errors="replace").split("\0")
    try:
        return dict(map(_entry, fields[:-1:3], fields[1::3], fields[2::3]))
    except (ValueError, OverflowError, OSError):
        raise invalid("The image's `find` gave a listing that makes no sense. It must be GNU find.") from None


def _entry(path: str, target: str, facts: str) -> tuple[str, tuple[Json, str]]:
    kind, target_kind, size, mode, permissions, modified, inode, owner, group = facts.split(" ", 8)
    path = "/" + path.lstrip("/")
    entry = {
        "name": path.rpartition("/")[2],
        "path": path,
        "type": _TYPES.get(target_kind, "FILE_TYPE_FILE"),
        "size": str(int(size)),
        "mode": int(mode, 8),
        "permissions": permissions,
        "owner": owner,
        "group": group,
        "modifiedTime": f"{datetime.fromtimestamp(float(modified), UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
    }
    return path, (entry | ({"isSymlink": True, "symlinkTarget": target} if kind == "l" else {}), inode)

"""Checks the usual `cwd` of an image by asking the supervisor, so that no file server need start for a command."""

import os

import anyio

from .._backends.link import ANSWER_SECONDS
from .._commands.lifecycle import Lifecycle
from .._supervisor import frames
from .._workspace.resolver import MAX_DEPTH

_MAX_CHARACTERS = 1000  # Well below the longest path that the resolver takes.


async def plain_directory(lifecycle: Lifecycle, path: str) -> str | None:
    """The absolute path, if it names a directory and no link is on the way.

    None leaves the matter to the file server, which follows links, applies the rules and words every refusal.
    """
    filesystem = lifecycle.plan.policy.filesystem
    if filesystem.hidden or filesystem.hidden_if_untracked:
        return None
    if not 0 < len(path) <= _MAX_CHARACTERS or not path.isprintable() or path.startswith("~"):
        return None
    link = await lifecycle.link()
    names = [name for name in os.path.join(lifecycle.workdir, path).split("/") if name not in ("", ".")]
    if ".." in names or len(names) > MAX_DEPTH:
        return None

    absolute = "/" + "/".join(names)
    channel = link.open(frames.CHECK_DIRECTORY, os.fsencode(absolute))
    try:
        with anyio.move_on_after(ANSWER_SECONDS):
            kind, _ = await channel.receive()
            if kind == frames.END:
                return absolute
        return None
    finally:
        channel.release()

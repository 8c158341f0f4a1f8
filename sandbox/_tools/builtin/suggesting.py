"""The name that a model probably meant. Nothing hidden is ever suggested."""

import difflib
import itertools
import os
from collections.abc import Iterable
from contextlib import closing, suppress

import anyio.from_thread

from ..._base.errors import SandboxError
from ..._policy.folding import folded
from ..._workspace.files import Access, Workspace
from ..._workspace.paths import ancestors

_MAX_CANDIDATES = 20_000
_ALIKE = 0.8


def nearest_path(access: Access, untrusted_path: str) -> str:
    """A sentence about the first name in the path that does not exist, or "" if nothing is like it."""
    workspace = Workspace(access)
    with suppress(SandboxError):
        path = workspace.resolve(untrusted_path)
        for place in [*ancestors(path), path]:
            if not workspace.exists(place):
                directory, _, name = place.rpartition("/")
                entries = workspace.list(directory or ".")[:_MAX_CANDIDATES]
                nearest = _nearest(name, (each.path for each in entries if each.name != name))
                return _question(access, nearest and nearest + path.removeprefix(place))
    return ""


def nearest_match(access: Access, untrusted_path: str, pattern: str) -> str:
    """The same for a glob that matched nothing."""
    from ..._workspace.globs import Glob
    from ..._workspace.walk import Walk

    glob = Glob(pattern)
    if hint := nearest_path(access, os.path.join(untrusted_path, glob.directory)):
        return hint
    directory, slash, name = pattern.rpartition("/")
    if name not in glob.names:
        return ""
    walk = Walk(access, untrusted_path, f"{directory}{slash}*", anyio.from_thread.check_cancelled)
    with closing(walk.files()) as found:
        paths = [path for _, _, path, _ in itertools.islice(found, _MAX_CANDIDATES)]
    return _question(access, _nearest(name, [*paths, *(path.rstrip("/") for path in walk.directories)]))


def _nearest(name: str, paths: Iterable[str]) -> str:
    by_name = {folded(path.rpartition("/")[2]): path for path in paths}
    close = difflib.get_close_matches(folded(name[:100]), by_name, n=1, cutoff=_ALIKE)
    return by_name[close[0]] if close else ""


def _question(access: Access, path: str) -> str:
    return f"Did you mean {access.shown(path)!r}?" if path else ""

"""One work tree of a repository: its index at the gate, its unfinished operation, and the fence around shadows."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from ..._git import config
from ..._git.config import Setting
from ..._git.program import GitError, lines
from ..._workspace.paths import join
from ..look import Look
from .base import Base
from .changes import SUBMODULE, Blob
from .directory import GitDirectory, LockedError
from .gate import Gate, Standing
from .holding import Holding
from .host import HostRepository
from .index import Entries, Fence, IndexExchange
from .unfinished import UnfinishedExchange

_FENCE_FILE = "sandbox-fence"
# git cannot write a conflict's markers into a fenced file, and would find that out with half of the merge done. This
# driver stops the merge while it is still in memory. git takes a missing result for an error, and before 2.39 it
# would go on regardless.
_MERGE_DRIVER = (
    "git merge-file --quiet %A %O %B && exit; "
    r"git version | grep -Eq 'version 2\.([0-2]?[0-9]|3[0-8])\.' && exit 1; "
    "echo %P is protected and has a conflict. Ask the person to do this merge outside the sandbox. >&2; "
    "rm %A; exit 129"
)
_FENCE_SETTINGS = (
    Setting("core", None, "sparseCheckout", "true"),
    Setting("core", None, "sparseCheckoutCone", "false"),
    Setting("sparse", None, "expectFilesOutsideOfPatterns", "true"),
    Setting("merge", _FENCE_FILE, "driver", _MERGE_DRIVER),
)


class WorkTrees(Protocol):
    """What the exchange must know of the host's directories, and may do in them."""

    def fence(self, work_tree: str) -> Fence:
        """The files there that have a mount."""

    def follow(
        self, work_tree: str, path: str, before: Blob | None, after: Blob | None, gate: Gate, look: Look
    ) -> None:
        """Write a fenced file as the index now names it."""


class Checkout:
    def __init__(
        self,
        name: str,
        work_tree: str,
        host: HostRepository,
        inner: GitDirectory,
        folder: Path,
        base: Base,
        holding: Holding,
        trees: WorkTrees,
    ) -> None:
        """`name` is "" for the main one, or a folder such as `worktrees/a`."""
        self.name, self.work_tree = name, work_tree
        self._host, self._inner, self._base, self._trees = host, inner, base, trees
        self.index = IndexExchange(host.files.below(name), inner.below(name), folder, host.git_in(name, work_tree))
        self.unfinished = UnfinishedExchange(host, inner, name, base, holding)
        self.outgoing: Entries = {}
        self.blocked: str | None = None
        self._held: set[str] = set()
        self._mounted: Fence | None = None
        # After a crash, the host has yet to write what git inside had left alone.
        self._fence = trees.fence(work_tree)._replace(files=frozenset(base.fences.get(name, ())))

    @property
    def has_new_mounts(self) -> bool:
        return self._mounted != self._trees.fence(self.work_tree)

    @property
    def attributes(self) -> list[str]:
        """Lines that give each fenced file its merge driver. Other checkouts do not define that, and ignore it."""
        patterns = (f"/{_escaped(path)}" for path in sorted(self._trees.fence(self.work_tree).files))
        quoted = (pattern.replace("\\", "\\\\").replace('"', '\\"') for pattern in patterns)
        return [f'"{pattern}" merge={_FENCE_FILE}' for pattern in quoted]

    def read(self, *, sends: bool) -> None:
        self.index.git = self._host.git_in(self.name, self.work_tree)
        self.index.read_inner()
        self.index.read_host()
        self.outgoing = self.index.outgoing() if sends else {}
        self.unfinished.read()

    @property
    def blobs(self) -> set[str]:
        return {blob.id for stages in self.outgoing.values() for blob in stages.values() if blob.mode != SUBMODULE}

    def send(self, arrived: Collection[str], gate: Gate, look: Look) -> None:
        """Afterwards `blocked` says why, if the entries that pass could not be written."""
        self.blocked, self._held = None, set()
        gate.prepare({path for path in self.outgoing if gate.protects(path)})
        passing = {}
        for path, stages in self.outgoing.items():
            if any(blob.mode != SUBMODULE and blob.id not in arrived for blob in stages.values()):
                continue
            versions: list[Blob | None] = [*stages.values()] or [None]
            if gate.protects(path) and any(gate.standing(path, each) is Standing.NEW for each in versions):
                self._held.add(path)
            else:
                passing[path] = stages
        if not passing:
            return
        fenced = {path for path, stages in passing.items() if self._fence.covers(path) and stages.keys() <= {0}}
        before = self.index.on_host(fenced) if fenced else {}
        try:
            self.index.send(passing, self._host.no_object)
            self._keep_sparse(passing)
        except GitError as error:
            self.blocked = str(error)
            return
        for path in sorted(fenced):
            self._trees.follow(self.work_tree, path, before[path].get(0), passing[path].get(0), gate, look)
        self.index.refresh(passing)

    @property
    def _is_sparse(self) -> bool:
        own = config.parse_leniently(self._host.files.read(join(self.name, "config.worktree")) or b"")
        values = [
            each.value for each in (*self._host.configuration.settings, *own) if each.key == "core.sparsecheckout"
        ]
        return bool(values) and values[-1] in (None, "true", "1", "yes", "on")

    def _keep_sparse(self, entries: Entries) -> None:
        """In the person's sparse checkout, a file that is left out must not look deleted once its entry is new."""
        if self._is_sparse:
            absent = [
                path for path in entries if 0 in entries[path] and not os.path.lexists(f"{self.work_tree}/{path}")
            ]
            paths = b"".join(os.fsencode(path) + b"\0" for path in absent)
            self.index.git.write("update-index", "--skip-worktree", "-z", "--stdin", stdin=paths)

    def bring_in(self, *, drops_held: bool, may_repair: bool) -> bool:
        """Returns whether the host's index has gone in."""
        self.index.read_host()
        try:
            self._build_fence()
            dropped = self._held if drops_held else ()
            self.index.bring_in(self._fence, dropped, self._host.no_object, may_repair=may_repair)
        except LockedError:
            return False
        return True

    def _build_fence(self) -> None:
        """A sparse pattern has git leave the files alone that it cannot replace, and still switch and merge."""
        mounted = self._trees.fence(self.work_tree)
        if mounted == self._mounted and self.index.is_settled:
            return
        # git refuses to add an untracked file that a pattern leaves out. A name whose file the host has removed
        # stays fenced, so that the host also writes it when it comes back.
        removed = self._fence.files - mounted.files if self._mounted else set()
        files = self.index.tracked(mounted.files) | removed
        fence = mounted._replace(files=frozenset(files))
        patterns = self._patterns(fence)
        if self._mounted is None or patterns != self._patterns(self._fence):
            self._write_fence(patterns, is_ours=fence != Fence())
        if fence != self._fence or (fence.subfolder and self._mounted is None):
            self.index.unsettle()
        self._base.fences[self.name] = sorted(files)
        self._fence, self._mounted = fence, mounted

    def _patterns(self, fence: Fence) -> list[str]:
        persons = self._host.files.read(join(self.name, "info/sparse-checkout")) if self._is_sparse else None
        patterns = os.fsdecode(persons).splitlines() if persons else []
        if fence.subfolder is not None:
            patterns = [f"/{_escaped(fence.subfolder)}/"]
        if fence.files:
            patterns = [*(patterns or ["/*"]), *(f"!/{_escaped(path)}" for path in sorted(fence.files))]
        return patterns

    def _write_fence(self, patterns: list[str], *, is_ours: bool) -> None:
        inner = self._inner.below(self.name)
        if not (patterns or inner.status(_FENCE_FILE)):
            return  # A sparse checkout that a command has set up stays as it is.
        inner.write("info/sparse-checkout", lines(patterns) or None)
        inner.write(_FENCE_FILE, config.render(_FENCE_SETTINGS) if is_ours else None)
        # The condition holds for this checkout alone, so a worktree that a command adds has all its files.
        ending = self.name or os.path.basename(self._host.files.path)
        include = Setting("includeif", f"gitdir:**/{_escaped(ending)}", "path", join(self.name, _FENCE_FILE))
        with self._inner.locked("config") as file:
            changes = {include.key: [include] if is_ours else []}
            file.write(config.with_values(self._inner.read("config") or b"", changes))


def _escaped(path: str) -> str:
    return re.sub(r"([\[*?\\ !#])", r"\\\1", path)

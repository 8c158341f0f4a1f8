"""One work tree of a repository: its index entries at the gate, and the files that git inside must skip.

A protected file has a mount over it, so git inside cannot replace it. A sparse-checkout pattern gives such a file git's
skip-worktree bit. git then switches and merges it in the index alone, and the host writes the file afterwards.
"""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from ..._git import config
from ..._git.config import Setting
from ..._git.program import GitError, lines
from ..._workspace.paths import join
from ..check import Check
from .base import Base
from .changes import SUBMODULE
from .directory import GitDirectory, LockedError
from .gate import Gate, Provenance
from .held import HeldWork
from .host import HostRepository
from .index import IndexExchange, SkippedFiles
from .listings import Entries, Stages, has_conflict, nul_terminated
from .surroundings import Surroundings
from .unfinished import UnfinishedExchange

# Stored inner repositories know both the file of our settings and our merge driver by this name.
_OUR_NAME = "sandbox-fence"
# git cannot write a conflict's markers into a skipped file, and would find that out with half of the merge done. This
# driver stops the merge while it is still in memory. git takes a missing result for an error, and before 2.39 it
# would go on regardless.
_MERGE_DRIVER = (
    "git merge-file --quiet %A %O %B && exit; "
    r"git version | grep -Eq 'version 2\.([0-2]?[0-9]|3[0-8])\.' && exit 1; "
    "echo %P is protected and has a conflict. Ask the person to do this merge outside the sandbox. >&2; "
    "rm %A; exit 129"
)
_OUR_SETTINGS = (
    Setting("core", None, "sparseCheckout", "true"),
    Setting("core", None, "sparseCheckoutCone", "false"),
    Setting("sparse", None, "expectFilesOutsideOfPatterns", "true"),
    Setting("merge", _OUR_NAME, "driver", _MERGE_DRIVER),
)


class Checkout:
    def __init__(
        self,
        name: str,
        work_tree: str,
        host: HostRepository,
        inner: GitDirectory,
        folder: Path,
        base: Base,
        held: HeldWork,
        surroundings: Surroundings,
    ) -> None:
        """`name` is "" for the main checkout, or a folder such as `worktrees/a`. `folder` is for copies of indexes."""
        self.name = name
        self.work_tree = work_tree
        self._host = host
        self._inner = inner
        self._base = base
        self._surroundings = surroundings
        git = host.git_in(name, work_tree)
        self.index = IndexExchange(
            host.files.below(name), inner.below(name), folder, git, host.empty_tree, host.object_format
        )
        self.unfinished = UnfinishedExchange(host, inner, name, base, held)
        self.outgoing: Entries = {}
        self.blocked: str | None = None  # why the last entries that passed could not be written
        self._refused_paths: set[str] = set()
        self._mounted: SkippedFiles | None = None  # what had a mount when the patterns were last worked out
        # The files come from the base, because after a crash the host has yet to write what git inside skipped.
        skipped_before = frozenset(base.skip_worktree.get(name, ()))
        self._skipped = self._mounted_now()._replace(files=skipped_before)

    def _mounted_now(self) -> SkippedFiles:
        return self._surroundings.mounted_files(self.work_tree)

    @property
    def has_new_mounts(self) -> bool:
        return self._mounted != self._mounted_now()

    @property
    def attributes(self) -> list[str]:
        """Lines that give each mounted file our merge driver. Other checkouts do not define that, and ignore it."""
        found = []
        for path in sorted(self._mounted_now().files):
            quoted = _escaped(path).replace("\\", "\\\\").replace('"', '\\"')
            found.append(f'"/{quoted}" merge={_OUR_NAME}')
        return found

    def read(self, *, sends: bool) -> None:
        """Read both sides, and work out what commands have changed."""
        self.index.git = self._host.git_in(self.name, self.work_tree)  # The person may have added a filter.
        self.index.read_inner()
        self.index.read_host()
        self.outgoing = self.index.outgoing() if sends else {}
        self.unfinished.read()

    @property
    def outgoing_blobs(self) -> set[str]:
        return {blob_id for stages in self.outgoing.values() for blob_id in _blob_ids(stages)}

    def send(self, arrived: Collection[str], gate: Gate, check: Check) -> None:
        """Give the host's index the entries that pass the gate. `arrived` are the objects that the host has got."""
        self.blocked = None
        passing, self._refused_paths = self._check_entries(arrived, gate)
        if not passing:
            return
        skipped = [path for path, stages in passing.items() if self._skipped.covers(path) and not has_conflict(stages)]
        before = self.index.on_host(skipped) if skipped else {}
        try:
            self.index.send(passing, self._host.no_object)
            self._keep_host_sparse(passing)
        except GitError as error:
            self.blocked = str(error)
            return
        for path in sorted(skipped):
            self._surroundings.follow(self.work_tree, path, before[path].get(0), passing[path].get(0), gate, check)
        self.index.refresh(passing)

    def _check_entries(self, arrived: Collection[str], gate: Gate) -> tuple[Entries, set[str]]:
        """Returns the entries that pass, and the paths that are refused. One whose blob is missing is in neither."""
        protected = {path for path in self.outgoing if gate.protects(path)}
        gate.prefetch(protected)
        passing = {}
        refused = set()
        for path, stages in self.outgoing.items():
            if not all(blob_id in arrived for blob_id in _blob_ids(stages)):
                continue
            if path in protected and _has_new_version(gate, path, stages):
                refused.add(path)
            else:
                passing[path] = stages
        return passing, refused

    @property
    def _host_is_sparse(self) -> bool:
        own_file = self._host.files.read(join(self.name, "config.worktree")) or b""
        settings = [*self._host.configuration.settings, *config.parse_leniently(own_file)]
        values = [setting.value for setting in settings if setting.key == "core.sparsecheckout"]
        return bool(values) and values[-1] in (None, "true", "1", "yes", "on")

    def _keep_host_sparse(self, entries: Entries) -> None:
        """In the person's sparse checkout, a file that is left out must not look deleted once its entry is new."""
        if not self._host_is_sparse:
            return
        staged = (path for path, stages in entries.items() if 0 in stages)
        absent = [path for path in staged if not os.path.lexists(f"{self.work_tree}/{path}")]
        self.index.git.write("update-index", "--skip-worktree", "-z", "--stdin", stdin=nul_terminated(absent))

    def bring_in(self, *, drops_held: bool, may_repair: bool) -> bool:
        """Returns whether the host's index has gone in. With `drops_held`, it also replaces the refused entries."""
        self.index.read_host()
        dropped = self._refused_paths if drops_held else ()
        try:
            self._update_skipped_files()
            self.index.bring_in(self._skipped, dropped, self._host.no_object, may_repair=may_repair)
        except LockedError:
            return False
        return True

    def _update_skipped_files(self) -> None:
        mounted = self._mounted_now()
        if mounted == self._mounted and self.index.is_in_sync:
            return
        is_first_time = self._mounted is None
        # Only tracked files are skipped, since git refuses to add a file that a pattern leaves out.
        files = self.index.tracked(mounted.files)
        if not is_first_time:
            # A file that the host has removed has no mount. It stays skipped, so that the host also brings it back.
            files |= self._skipped.files - mounted.files
        skipped = mounted._replace(files=frozenset(files))

        patterns = self._sparse_patterns(skipped)
        if is_first_time or patterns != self._sparse_patterns(self._skipped):
            self._write_sparse_checkout(patterns, needs_our_settings=not skipped.is_empty)
        if skipped != self._skipped or (is_first_time and skipped.subfolder):
            self.index.mark_out_of_sync()
        self._base.skip_worktree[self.name] = sorted(files)
        self._skipped = skipped
        self._mounted = mounted

    def _sparse_patterns(self, skipped: SkippedFiles) -> list[str]:
        """What git inside checks out: the subfolder, or the person's own patterns, without the skipped files."""
        patterns = []
        if skipped.subfolder is not None:
            patterns = [f"/{_escaped(skipped.subfolder)}/"]
        elif self._host_is_sparse:
            persons = self._host.files.read(join(self.name, "info/sparse-checkout")) or b""
            patterns = os.fsdecode(persons).splitlines()
        if skipped.files and not patterns:
            patterns = ["/*"]
        return patterns + [f"!/{_escaped(path)}" for path in sorted(skipped.files)]

    def _write_sparse_checkout(self, patterns: list[str], *, needs_our_settings: bool) -> None:
        inner = self._inner.below(self.name)
        if not patterns and not inner.status(_OUR_NAME):
            return  # A sparse checkout that a command has set up stays as it is.
        inner.write("info/sparse-checkout", lines(patterns) or None)
        inner.write(_OUR_NAME, config.render(_OUR_SETTINGS) if needs_our_settings else None)
        # The condition holds for this checkout alone, so a worktree that a command adds has all its files.
        path_ending = self.name or os.path.basename(self._host.files.path)
        include = Setting("includeif", f"gitdir:**/{_escaped(path_ending)}", "path", join(self.name, _OUR_NAME))
        changes = {include.key: [include] if needs_our_settings else []}
        with self._inner.locked("config") as file:
            file.write(config.with_values(self._inner.read("config") or b"", changes))


def _blob_ids(stages: Stages) -> Iterable[str]:
    """A submodule's entry names a commit of another repository, which need not cross here."""
    return (blob.id for blob in stages.values() if blob.mode != SUBMODULE)


def _has_new_version(gate: Gate, path: str, stages: Stages) -> bool:
    """Every stage of a conflict counts, since `git checkout --theirs` would write it."""
    if not stages:
        return gate.provenance(path, None) is Provenance.NEW
    return any(gate.provenance(path, blob) is Provenance.NEW for blob in stages.values())


def _escaped(path: str) -> str:
    """A pattern that matches only this path."""
    return re.sub(r"([\[*?\\ !#])", r"\\\1", path)

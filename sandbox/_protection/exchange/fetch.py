"""Brings commits to the host from a repository that was not shared while it was used: a view's, a fork's or an image's.

This happens once, when the person asks, so there is no base and nothing goes in. As in `git fetch`, nothing is deleted
and no work tree changes. The commits come as the same checked pack, and through the same gate, as in the exchange.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..._base.errors import RequestError
from ..._base.places import state_directory
from ..._git import config
from ..._git.config import Setting
from ..._git.layout import Layout
from ..._git.obeyed import obeyed_paths
from ..._git.program import OLDEST_VERSION, GitError, find_git, lines
from ..._trees.entry import Entry
from ..._trees.read import load
from ..._workspace.paths import join
from ..._workspace.resolver import Root
from ..._workspace.rules import PathRules
from ..check import Finding
from ..ledger import Ledger, scope_of
from ..set_aside import HeldChanges
from .directory import SYMBOLIC, DamagedError, GitDirectory, LockedError, References, Stashed
from .gate import Gate, Verdict
from .held import held_commits_finding, held_reference, short_name
from .host import STASH, HostRepository, Move, checkouts_of, heads_of
from .objects import Receiver, copy_files, missing_lfs
from .references import NAME, holds_work, is_head, is_id, side_name
from .stash import ids_of

_MAX_BRANCH_NAME = 200  # With a suffix such as `.lock`, it must fit into a file's name.


class _Source(NamedTuple):
    references: References
    stash: list[Stashed]


@contextmanager
def opened_host(git_directory: str, workspace: str) -> Iterator[HostRepository]:
    """The person's repository. If git refuses something, in the block too, that becomes an error for the person."""
    program = find_git([workspace])
    if program is None:
        major, minor = OLDEST_VERSION
        raise RequestError(f"git {major}.{minor} or later is needed for this. Install it, on PATH.")
    try:
        with closing(Root(git_directory)) as root:
            yield HostRepository(program, GitDirectory(root))
    except (GitError, DamagedError, LockedError) as error:
        raise RequestError(f"git cannot do this in {git_directory}: {error}. Mend that, and try again.") from None


class Fetch:
    def __init__(
        self,
        host: HostRepository,
        inner: GitDirectory,
        checkout: str,
        work_tree: Root,
        workspace: str,
        rules: PathRules,
        scratch: Path,
    ) -> None:
        """`checkout` is the workspace's in `inner`. `workspace` is the host's `work_tree`, or a folder of that."""
        self._host = host
        self._inner = inner
        self._head_name = join(checkout, "HEAD")
        self._checkout = checkout
        self._work_tree = work_tree
        self._workspace = workspace
        self._rules = rules
        self._scratch = scratch
        self._receiver = Receiver(host, inner, scratch / "quarantine")
        self._on_host = host.references(checkouts_of(host))
        self.findings: list[Finding] = []

    @cached_property
    def _source(self) -> _Source:
        if self._inner.entries().get("reftable"):
            return self._read_reftable()
        references = self._inner.references() | heads_of(self._inner, [self._checkout])
        return _Source(references, self._inner.stash())

    def _read_reftable(self) -> _Source:
        """Only git reads a reftable, and it may not run in `inner`. So the tables are copied to a new repository."""
        self._receiver.fill_quarantine()
        (self._scratch / "tables").mkdir()
        stores = [str(self._scratch / "quarantine"), f"{self._host.files.path}/objects"]
        settings = [
            Setting("core", None, "repositoryformatversion", "1"),
            Setting("extensions", None, "refstorage", "reftable"),
            Setting("extensions", None, "objectformat", self._host.object_format),
        ]
        with closing(Root(self._scratch / "tables")) as root:
            directory = GitDirectory(root)
            directory.make_folder("refs")
            directory.write("HEAD", b"ref: refs/heads/.invalid\n")
            directory.write("objects/info/alternates", lines(stores))
            directory.write("config", config.render(settings))
            copy_files(self._inner, directory, (f"reftable/{name}" for name in self._inner.entries("reftable")))
            repository = HostRepository(self._host.program, directory)
            references = repository.references([""])
            return _Source(references, repository.stash(references))

    @property
    def head(self) -> str | None:
        """The commit that the sandbox has checked out."""
        references = self._source.references
        value = references.get(self._head_name, "")
        if value.startswith(SYMBOLIC):
            value = references.get(value.removeprefix(SYMBOLIC), "")
        return value if is_id(value) else None

    def unsent(self) -> list[tuple[str, str]]:
        """Each branch, tag, note, stash and detached HEAD whose commit the host does not have, with that commit."""
        named = []
        for name, value in sorted(self._source.references.items()):
            has_allowed_name = is_head(name) or NAME.fullmatch(name)
            if has_allowed_name and holds_work(name) and is_id(value):
                named.append((name, value))
        named += [(STASH, commit) for commit in ids_of(self._source.stash)]
        present = self._host.resolve({value for _, value in named})
        return [(name, value) for name, value in named if value not in present]

    def unsent_lfs(self) -> int:
        return len(missing_lfs(self._inner, self._host))

    def send_head(self, branch: str) -> str:
        """Returns the commit that the new branch names, which is an earlier one if the gate holds the last."""
        name = f"refs/heads/{branch}"
        if not NAME.fullmatch(name) or len(branch) > _MAX_BRANCH_NAME or branch in ("HEAD", "@"):
            raise RequestError(f"{branch[:100]!r} cannot name a branch. Use a name such as 'agent/fix-parser'.")
        if name in self._on_host:
            raise RequestError(f"The branch {branch!r} exists, and is never moved. Name a new one.")
        if self.head is None:
            raise RequestError("The sandbox's HEAD names no commit. Commit there first.")
        sent = self._send([(name, self.head)])
        if name not in sent:
            raise RequestError(f"No branch was made. {branch!r} {self.findings[-1].message}.")
        return sent[name]

    def send_the_rest(self) -> None:
        """Send all but the branch that the host is on, whose changes an apply brings as files."""
        current = self._on_host.get(self._head_name, "").removeprefix(SYMBOLIC)
        unsent = self.unsent()
        others = [(name, value) for name, value in unsent if name != current and not is_head(name)]
        wanted_values = set(dict(others).values())
        for name, value in self._send(others).items():
            if value in wanted_values:  # One that came only part of the way has been reported as held.
                self.findings.append(Finding(short_name(name), "applied", "came back with its commits"))
        if any(name == current for name, _ in unsent):
            message = "has commits whose changes come as files. To keep the commits, use `sandbox apply --branch NAME`"
            self.findings.append(Finding(short_name(current), "warned", message))

    def _send(self, wanted: list[tuple[str, str]]) -> dict[str, str]:
        """Returns the value of each reference that was set."""
        with closing(Ledger()) as ledger:
            scope = scope_of(self._host.files.path)
            gate = Gate(self._host, ledger, self._protects, self._persons_version, scope, self._protected_names)
            gate.set_references(self._on_host, ids_of(self._host.stash(self._on_host)))
            arrived = self._receiver.receive({value for _, value in wanted}, gate.tips)
            commits = self._host.resolve(arrived, "^{commit}")
            verdict = gate.check(set(commits.values()))
            ledger.write()

        held_changes = HeldChanges(self._work_tree, self._workspace)
        sent = {}
        for inner_name, value in wanted:
            if value not in commits:
                message = f"is missing or damaged in the sandbox, or git refuses it ({self._receiver.refusal})"
                self.findings.append(Finding(short_name(inner_name), "refused", message))
                continue
            name = self._name_on_host(inner_name, value)
            passing: str | None = value
            if commits[value] in verdict.refused:
                passing = self._hold(name, value, commits[value], gate, verdict, held_changes)
            if passing is not None:
                self._set_on_host(name, passing)
                sent[name] = passing
        self._receiver.clean_up()
        return sent

    def _hold(
        self, name: str, value: str, commit: str, gate: Gate, verdict: Verdict, held_changes: HeldChanges
    ) -> str | None:
        """Hold a refused commit. Returns how far the reference may move all the same, if at all."""
        present = None if name == STASH else self._on_host.get(name)
        passing = gate.last_passing_commit(verdict, name, present, commit)
        held = held_changes.keep_commit(self._host.files.path, name, passing or present, value, verdict.refused[commit])
        self._host.set(held_reference(held), value, "held")
        self.findings.append(held_commits_finding(held, "They wait in `sandbox set-aside list`"))
        return passing

    def _set_on_host(self, name: str, value: str) -> None:
        if name == STASH:
            self._host.push_stash(next(stashed for stashed in self._source.stash if stashed.id == value))
        else:
            self._host.move([Move(name, self._on_host.get(name), value)], "sandbox apply")

    def _name_on_host(self, name: str, value: str) -> str:
        """A branch of the person's only moves forward, and only if it is not checked out."""
        present = self._on_host.get(name)
        if present is None or name == STASH:
            return name
        is_checked_out = SYMBOLIC + name in self._on_host.values()
        if name.startswith("refs/heads/") and not is_checked_out and self._host.is_ancestor(present, value):
            return name
        return side_name(name, value)

    def _protected_names(self) -> list[str]:
        return [os.path.relpath(f"{self._workspace}/{name}", self._work_tree.path) for name in self._rules.exact]

    def _protects(self, path: str) -> bool:
        name = self._in_workspace(path)
        if name is None:  # The rest of a checkout was granted only for reading.
            return True
        return self._rules.is_protected(name, False) or self._rules.is_hidden(name, False)

    def _in_workspace(self, path: str) -> str | None:
        """Turn a path from the top of the work tree into one from the workspace, if it lies in that."""
        full = f"{self._work_tree.path}/{path}"
        if not full.startswith(f"{self._workspace}/"):
            return None
        return full.removeprefix(f"{self._workspace}/")

    def _persons_version(self, path: str) -> list[Entry | None]:
        """A hidden file counts as absent, or a command could test a guess at its content."""
        if self._rules.is_hidden(self._in_workspace(path) or "", False):
            return [None]
        return [load(self._work_tree, path)]


@contextmanager
def open_fetch(workspace: str, inner: GitDirectory, checkout: str, rules: PathRules) -> Iterator[Fetch]:
    """A fetch into the repository around the host's `workspace`. What git obeys there is added to `rules`."""
    layout = Layout()
    repository = layout.around(workspace)
    if repository is None or repository.work_tree is None:
        raise RequestError(f"{workspace} is in no git checkout, so there is nowhere to bring commits.")
    for path in map(os.path.normpath, obeyed_paths(layout, repository)):
        if path.startswith(f"{workspace}/"):
            rules.protect(path.removeprefix(f"{workspace}/"))
    with (
        opened_host(repository.common_directory, workspace) as host,
        closing(Root(repository.work_tree)) as work_tree,
        tempfile.TemporaryDirectory(dir=state_directory("handovers")) as scratch,
    ):
        yield Fetch(host, inner, checkout, work_tree, workspace, rules, Path(scratch))

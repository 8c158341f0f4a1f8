"""The exchange for a repository that is not shared while it is used: a private view's, a fork's or an image's.

Its commits come out once, when the person asks, as the same checked pack and through the same gate.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path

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
from ..ledger import Ledger, scope_of
from ..look import Finding
from ..set_aside import Shelf
from .directory import SYMBOLIC, DamagedError, GitDirectory, LockedError, References, Stashed
from .gate import Gate
from .holding import held_commits, keeper, short
from .host import STASH, HostRepository, Move, heads_of
from .objects import Receiver, copy_files, missing_lfs
from .references import NAME, holds_work, is_head, is_id, side_name
from .stash import ids_of


@contextmanager
def opened_host(git_directory: str, workspace: str) -> Iterator[HostRepository]:
    """git's refusals, in the block too, become errors for the person."""
    if (program := find_git([workspace])) is None:
        raise RequestError("git {}.{} or later is needed for this. Install it, on PATH.".format(*OLDEST_VERSION))
    try:
        with closing(Root(git_directory)) as root:
            yield HostRepository(program, GitDirectory(root))
    except (GitError, DamagedError, LockedError) as error:
        raise RequestError(f"git cannot do this in {git_directory}: {error}. Mend that, and try again.") from None


def checkouts_of(host: HostRepository) -> list[str]:
    return ["", *(f"worktrees/{name}" for name in host.files.folders("worktrees"))]


class Handover:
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
        self._host, self._inner, self._checkout, self._scratch = host, inner, checkout, scratch
        self._work_tree, self._workspace, self._rules = work_tree, workspace, rules
        self._receiver = Receiver(host, inner, scratch / "quarantine")
        self._on_host = host.references(checkouts_of(host))
        self.findings: list[Finding] = []

    @cached_property
    def _inside(self) -> tuple[References, list[Stashed]]:
        if not self._inner.entries().get("reftable"):
            return self._inner.references() | heads_of(self._inner, [self._checkout]), self._inner.stash()
        # Only git reads a reftable, so the tables are copied into a repository of ours.
        self._receiver.gather()
        (self._scratch / "tables").mkdir()
        with closing(Root(self._scratch / "tables")) as root:
            copy = GitDirectory(root)
            copy.make_folder("refs")
            copy.write("HEAD", b"ref: refs/heads/.invalid\n")
            stores = [str(self._scratch / "quarantine"), f"{self._host.files.path}/objects"]
            copy.write("objects/info/alternates", lines(stores))
            formats = {"refstorage": "reftable", "objectformat": self._host.object_format}
            settings = [Setting("extensions", None, name, value) for name, value in formats.items()]
            copy.write("config", config.render([Setting("core", None, "repositoryformatversion", "1"), *settings]))
            copy_files(self._inner, copy, (f"reftable/{name}" for name in self._inner.entries("reftable")))
            inner = HostRepository(self._host.program, copy)
            references = inner.references([""])
            return references, inner.stash(references)

    @property
    def head(self) -> str | None:
        references = self._inside[0]
        value = references.get(join(self._checkout, "HEAD"), "")
        value = references.get(value.removeprefix(SYMBOLIC), "") if value.startswith(SYMBOLIC) else value
        return value if is_id(value) else None

    def unsent(self) -> list[tuple[str, str]]:
        """Each branch, tag, note, stash and detached HEAD whose commit the host does not have, with that commit."""
        references, stash = self._inside
        named = [(name, value) for name, value in sorted(references.items()) if holds_work(name) and is_id(value)]
        named = [(name, value) for name, value in named if is_head(name) or NAME.fullmatch(name)]
        named += [(STASH, name) for name in ids_of(stash)]
        present = self._host.resolve({value for _, value in named})
        return [(name, value) for name, value in named if value not in present]

    def unsent_lfs(self) -> int:
        return len(missing_lfs(self._inner, self._host))

    def send_head(self, branch: str) -> str:
        """Returns the commit that the new branch names, which is an earlier one if the gate holds the last."""
        name = f"refs/heads/{branch}"
        if not NAME.fullmatch(name) or len(branch) > 200 or branch in ("HEAD", "@"):
            raise RequestError(f"{branch[:100]!r} cannot name a branch. Use a name such as 'agent/fix-parser'.")
        if name in self._on_host:
            raise RequestError(f"The branch {branch!r} exists, and is never moved. Name a new one.")
        if self.head is None:
            raise RequestError("The sandbox's HEAD names no commit. Commit there first.")
        if (sent := self._send([(name, self.head)]).get(name)) is None:
            raise RequestError(f"No branch was made. {branch!r} {self.findings[-1].message}.")
        return sent

    def send_the_rest(self) -> None:
        """All but the branch that the host is on, whose changes an apply brings as files."""
        current = self._on_host.get(join(self._checkout, "HEAD"), "").removeprefix(SYMBOLIC)
        unsent = self.unsent()
        others = [(name, value) for name, value in unsent if name != current and not is_head(name)]
        for name, value in self._send(others).items():
            if value in dict(others).values():
                self.findings.append(Finding(short(name), "applied", "came back with its commits"))
        if current in dict(unsent):
            message = "has commits whose changes come as files. To keep the commits, use `sandbox apply --branch NAME`"
            self.findings.append(Finding(short(current), "warned", message))

    def _send(self, wanted: list[tuple[str, str]]) -> dict[str, str]:
        """Returns the value of each reference that was set."""
        with closing(Ledger()) as ledger:
            scope = scope_of(self._host.files.path)
            gate = Gate(self._host, ledger, self._protects, self._persons_version, scope, self._protected_names)
            gate.hear(self._on_host, ids_of(self._host.stash(self._on_host)))
            arrived = self._receiver.receive({value for _, value in wanted}, gate.tips)
            commits = self._host.resolve(arrived, "^{commit}")
            verdict = gate.judge(set(commits.values()))
            ledger.write()
        shelf, sent = Shelf(self._work_tree, self._workspace), {}
        for name, value in wanted:
            if value not in commits:
                message = f"is missing or damaged in the sandbox, or git refuses it ({self._receiver.refusal})"
                self.findings.append(Finding(short(name), "refused", message))
                continue
            name, passing = self._free_name(name, value), value
            if commits[value] in verdict.refused:
                start = gate.passing_part(verdict, name, self._on_host.get(name), commits[value])
                old = None if name == STASH else start or self._on_host.get(name)
                held = shelf.keep_commit(self._host.files.path, name, old, value, verdict.refused[commits[value]])
                self._host.set(keeper(held), value, "held")
                self.findings.append(held_commits(held, "They wait in `sandbox set-aside list`"))
                if start is None:
                    continue
                passing = start
            if name == STASH:
                self._host.push_stash(next(each for each in self._inside[1] if each.id == value))
            else:
                self._host.move([Move(name, self._on_host.get(name), passing)], "sandbox apply")
            sent[name] = passing
        self._receiver.tidy()
        return sent

    def _free_name(self, name: str, value: str) -> str:
        """A branch of the person's only moves forward, and only if it is not checked out."""
        present = self._on_host.get(name)
        if present is None or name == STASH:
            return name
        is_free = name.startswith("refs/heads/") and SYMBOLIC + name not in self._on_host.values()
        return name if is_free and self._host.is_ancestor(present, value) else side_name(name, value)

    def _protected_names(self) -> list[str]:
        return [os.path.relpath(f"{self._workspace}/{name}", self._work_tree.path) for name in self._rules.exact]

    def _protects(self, path: str) -> bool:
        name = self._in_workspace(path)
        # The rest of a checkout was granted only for reading.
        return name is None or self._rules.is_protected(name, False) or self._rules.is_hidden(name, False)

    def _in_workspace(self, path: str) -> str | None:
        full = f"{self._work_tree.path}/{path}"
        return full.removeprefix(f"{self._workspace}/") if full.startswith(f"{self._workspace}/") else None

    def _persons_version(self, path: str) -> list[Entry | None]:
        return [None if self._rules.is_hidden(self._in_workspace(path) or "", False) else load(self._work_tree, path)]


@contextmanager
def handover(workspace: str, inner: GitDirectory, checkout: str, rules: PathRules) -> Iterator[Handover]:
    """To the repository around the host's `workspace`. `rules` are for that, and are extended by what git obeys."""
    layout = Layout()
    repository = layout.around(workspace)
    if repository is None or repository.work_tree is None:
        raise RequestError(f"{workspace} is in no git checkout, so there is nowhere to bring commits.")
    top = repository.work_tree
    for path in map(os.path.normpath, obeyed_paths(layout, repository)):
        if path.startswith(f"{workspace}/"):
            rules.protect(path.removeprefix(f"{workspace}/"))
    with (
        opened_host(repository.common_directory, workspace) as host,
        closing(Root(top)) as work_tree,
        tempfile.TemporaryDirectory(dir=state_directory("handovers")) as scratch,
    ):
        yield Handover(host, inner, checkout, work_tree, workspace, rules, Path(scratch))

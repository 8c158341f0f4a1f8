"""Checks all of one sandbox's protected trees: the shared workspace, and each directory of `filesystem.writable`.

Everything here blocks, except for `is_quiet`, `wants_renewal` and `beat`.
"""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from .._base.errors import BackendError
from .._base.places import is_within, state_root
from .._git.layout import Layout, Repository
from .._policy.sections import Filesystem
from .._state.sweeps import sweep_now_and_then
from .._trees.watch import deliver_events
from .._workspace.mounts import Mount
from .._workspace.resolver import Root
from .._workspace.rules import BUILT_IN, PathRules
from . import mounting, recovery
from .change_filter import ChangeFilter
from .check import Check, Finding
from .exchange.repository import Exchange
from .host_directories import HostDirectories
from .open_sandbox import UnfinishedCheck, sweep_open_sandboxes
from .placement import ProtectionOptions
from .protected_tree import ProtectedTree
from .registry import Registry
from .tree_checker import TreeChecker

_GRANT_DEPTH = 3  # A cache may hold millions of files, so repositories are looked for only this far into a grant.
_MAX_ROUNDS = 12  # A command can make changes without end, and a check must still return.
_POLL_SECONDS = 1.0  # The least time between two scans while a command runs, where the kernel reports nothing.
_GIT_PATIENCE_SECONDS = 1.0  # A command can make git's lock file too, so it may delay a check only this long.
_GIT_PAUSE_SECONDS = 0.125


class Checker:
    def __init__(
        self,
        workspace: str,
        root: Root | None,
        rules: PathRules,
        grants: list[Mount],
        options: ProtectionOptions,
        own_code: set[str],
        fixed: list[str],
    ) -> None:
        """`root` is the workspace, if it is shared. `fixed` are paths in grants that must not change."""
        writable = [mount.path for mount in grants if mount.kind == "writable"]
        self._registry = Registry(workspace, rules.unprotect_patterns)
        self._filter = ChangeFilter(self._registry, [*writable, str(state_root() / "homes")])
        self.host = HostDirectories(self._filter, [workspace, *writable], self._exchanges)
        self.trees: list[ProtectedTree] = []  # A shared workspace is the first.
        self._checkers: list[TreeChecker] = []
        self._known_repositories: set[Repository] = set()
        self._next_poll = 0.0
        self._is_busy = False
        self._closing = ExitStack()
        self._closing.callback(self._registry.ledger.close)
        try:
            if root:
                tree = self._add(ProtectedTree(root, rules, "", None, self._filter, self.host, options, own_code))
                tree.discovery.granted = [mount.path for mount in grants]
            for path in writable:
                holds_workspace = is_within(workspace if root else os.devnull, path)
                if path not in (workspace, "/") and not holds_workspace and os.path.isdir(path):
                    self._add_grant(path, options._replace(read_only=False), fixed)
        except BaseException:
            self.close()
            raise

    def _add(self, tree: ProtectedTree) -> ProtectedTree:
        self.trees.append(tree)
        self._closing.callback(lambda: tree.close(is_finished=not self._is_busy))
        self._checkers.append(TreeChecker(tree))
        return tree

    def _add_grant(self, path: str, options: ProtectionOptions, fixed: list[str]) -> None:
        """Built-in names count from the grant, as in a project, and from the folder above it, as in `~/.claude`."""
        parent, name = os.path.split(path)
        rules = PathRules(Filesystem())
        if rules.is_protected(name, True):
            return  # The operator asked for this very directory to be writable.
        for built_in in BUILT_IN:
            rules.protect(f"{name}/{built_in}")
        for fixed_path in fixed:
            if is_within(os.path.dirname(fixed_path), path):
                rules.protect(os.path.relpath(fixed_path, parent), fixed=True)
        root = Root(parent)
        self._closing.callback(root.close)
        tree = self._add(ProtectedTree(root, rules, name, _GRANT_DEPTH, self._filter, self.host, options, set()))
        if Layout().is_git_directory(path):
            tree.discovery.add_git_directory(name)

    def _exchanges(self) -> Iterator[Exchange]:
        for tree in self.trees:
            yield from tree.repositories.all_exchanges()

    def open(self, findings: list[Finding]) -> None:
        """Take the trees as they stand, and finish what killed sandboxes have left."""
        self.check(Check(findings=findings), is_opening=True)
        for tree in self.trees:
            if not tree.options.read_only:
                tree.repositories.finish_exchanges(tree.git_directories(), Check(findings=findings))
            for unfinished in tree.sandbox.unfinished_checks():
                self._recover(tree, unfinished, findings)
            tree.repositories.drop()
            for path, entry in tree.originals.entries.items():
                if self._registry.is_tainted(tree.absolute(path), entry):
                    findings.append(Finding(path, "warned", "is as a sandbox committed it. Review it, if you have not"))
        sweep_now_and_then(sweep_open_sandboxes)

    def _recover(self, tree: ProtectedTree, unfinished: UnfinishedCheck, findings: list[Finding]) -> None:
        # The killed sandbox's commands may have removed the setting or link for which a path was protected.
        for path in unfinished.record.exact:
            tree.rules.protect(path)
        for path in unfinished.record.git_directories:
            tree.discovery.add_git_directory(path)
        tree.index.reconsider(everywhere=False)
        self.check(Check(findings=findings), is_opening=True)
        if not tree.options.read_only:
            recovery.finish(tree, unfinished, findings)

    def arm(self, findings: list[Finding], *, shadows: bool) -> list[Mount]:
        """Returns the mounts for a sandbox that is about to start. No command may be running.

        It does only what the mounts depend on, so that the backend can start beside the rest. That is left as work for
        the next check, which must come before the first command: it fills the inner repositories, takes the events
        that setting up has raised, and saves the recovery record.
        """
        for tree in self.trees:
            mounting.make_placeholders(tree, shadows=shadows)
        # Shadows are filled from the originals, which must first take in the placeholders and the latest saves.
        self.check(Check(findings=findings))
        # An inner repository must know which of its files have a mount, in any tree. So all shadows come first.
        placements = [mounting.add_shadows(tree) for tree in self.trees]
        mounts = []
        for checker, placement in zip(self._checkers, placements, strict=True):
            mounts += mounting.add_repositories(checker.tree, placement, Check(findings=findings))
            checker.upkeep.note_new_mounts()
        return mounts

    def disarm(self, check: Check) -> None:
        for checker in self._checkers:
            checker.upkeep.cancel_shadows()
            mounting.remove_mounts(checker.tree, check)

    def is_quiet(self, *, between_commands: bool) -> bool:
        """Whether it is certain that nothing has changed. This is all that most commands cost."""
        if not deliver_events():
            return False
        is_poll_due = between_commands or time.monotonic() > self._next_poll
        for checker in self._checkers:
            if checker.has_work(between_commands=between_commands):
                return False
            for watch in checker.tree.watches:
                if watch.has_changes or (is_poll_due and watch.polls):
                    return False
        return True

    @property
    def wants_renewal(self) -> bool:
        """Whether the person has just saved a file in a way that took its mount off."""
        return deliver_events() and any(tree.shadows.mounter and tree.saves.wants_renewal for tree in self.trees)

    def renew_mounts(self) -> None:
        for tree in self.trees:
            if mounter := tree.shadows.mounter:
                tree.saves.renew(mounter)

    def beat(self, is_busy: bool, checked_at: int) -> None:
        """Tell other sandboxes, and later ones, up to when the commands of this one have been checked."""
        self._is_busy = is_busy
        for tree in self.trees:
            tree.sandbox.beat(is_busy, checked_at)

    @property
    def has_command_changes(self) -> bool:
        """Whether a change that a command may have made on the host has yet to be allowed or undone."""
        return any(tree.originals.has_command_changes for tree in self.trees)

    def check(self, check: Check, *, is_opening: bool = False) -> None:
        """Deal with all that has changed, and add to `check.findings`.

        A round takes each step in every tree before the next step in any, since a repository in one tree can name
        files in another. The order of the steps matters:

        1. Read what has changed, so that all later steps see the same state.
        2. Accept the person's changes, since a command's are judged against the person's newest version.
        3. Exchange with git. After a switch of branches, it is the new index that explains the changed files.
        4. Judge the commands' changes to files, and hold what may not pass.
        5. Discover what else is protected. That reads settings and follows links on the host, so it waits until none
           of those can be a command's.

        Another round follows if more is now protected. At a command's start or end, one also follows while anything is
        left to do, since the next command must find all of it done.
        """
        began = time.monotonic()
        began_ns = time.time_ns()
        poll = check.between_commands or began > self._next_poll
        if check.is_final:
            for tree in self.trees:
                tree.distrust_events()
        for _ in range(_MAX_ROUNDS):
            self._read_changes(check, poll=poll)
            self._accept_persons_changes(check, is_opening=is_opening)
            gave_git_time = check.between_commands and self._wait_for_git(began)
            # A round that is no boundary leaves refused files for a later one. It shares the list of findings.
            this_round = replace(check, between_commands=False) if gave_git_time else check
            self._exchange_with_git(this_round, poll=poll)
            self._judge_files(this_round, poll=poll)
            if self._discover_paths(this_round):
                continue
            if not check.between_commands:
                break
            has_waited = self._wait_for_other_sandboxes(began_ns)
            if not (gave_git_time or has_waited or self._has_work_left()):
                break
        else:
            if is_opening and any(tree.needs_discovery for tree in self.trees):
                raise BackendError("Protected paths refer to each other through too many links. Replace them by files.")
        self._save()
        if poll:
            # However large the tree is, scanning it takes about a tenth of the time at most.
            duration = time.monotonic() - began
            self._next_poll = time.monotonic() + max(_POLL_SECONDS, 10 * duration)

    def _read_changes(self, check: Check, *, poll: bool) -> None:
        for checker in self._checkers:
            checker.read_changes(check, poll=poll)

    def _accept_persons_changes(self, check: Check, *, is_opening: bool) -> None:
        for checker in self._checkers:
            checker.accept_persons_changes(check, is_opening=is_opening)

    def _wait_for_git(self, began: float) -> bool:
        """Returns whether it paused, because the person's git may be halfway through a switch of branches.

        git writes the files before the index that explains them. Undoing one in between would spoil the switch.
        """
        is_patient = time.monotonic() - began < _GIT_PATIENCE_SECONDS
        if self.has_command_changes and is_patient and self._registry.is_git_running():
            time.sleep(_GIT_PAUSE_SECONDS)
            return True
        return False

    def _exchange_with_git(self, check: Check, *, poll: bool) -> None:
        for checker in self._checkers:
            checker.exchange_with_git(check, poll=poll)

    def _judge_files(self, check: Check, *, poll: bool) -> None:
        for checker in self._checkers:
            checker.judge_files(check, poll=poll)

    def _discover_paths(self, check: Check) -> bool:
        """Returns whether the rules have grown."""
        if self.has_command_changes or not any(tree.needs_discovery for tree in self.trees):
            return False
        found = (repository for tree in self.trees for repository in tree.discovery.repositories())
        repositories = list(dict.fromkeys(found))
        # A repository that has appeared while a command ran may be the command's.
        trusted = self._known_repositories if check.may_have_run else set(repositories)
        grown = [checker.extend_rules(repositories, trusted) for checker in self._checkers]
        self._known_repositories = set(repositories)
        self._registry.set_repositories(repositories)
        for tree in self.trees:
            tree.watch_repositories(check)
        return any(grown)

    def _wait_for_other_sandboxes(self, checked_at: int) -> bool:
        """A change that is not our commands' may be another sandbox's, which is given time to undo it.

        Returns whether any change on the host has yet to be accepted or undone.
        """
        waiting = [tree for tree in self.trees if tree.originals.changes]
        if waiting and not self.has_command_changes:
            self.beat(self._is_busy, checked_at)  # The other sandbox may be waiting for this one in turn.
            for tree in waiting:
                newest = max(change.seen_at for change in tree.originals.changes.values())
                if not tree.sandbox.wait_for_others(newest):
                    raise BackendError(
                        f"Another sandbox on {tree.top} runs a command and has stopped checking protected paths. "
                        "Resume or end the program that owns it."
                    )
        return bool(waiting)

    def _has_work_left(self) -> bool:
        for tree in self.trees:
            if tree.repositories.is_due(between_commands=False):
                return True
            # What a shadow has copied to the host is checked there as a command's, since it may make a repository.
            if any(shadow.has_copied_out for shadow in tree.mounts.folder_shadows.values()):
                return True
        return False

    def _save(self) -> None:
        self._registry.ledger.write()
        for tree in self.trees:
            if tree.is_record_due:
                tree.save_recovery_record()

    def close(self) -> None:
        self._closing.close()

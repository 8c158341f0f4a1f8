"""The steps of a check in one tree. `Checker.check` calls them, and explains their order."""

import math
import stat
from functools import partial

from .._git.layout import Repository
from .._trees.read import MAX_LOADED_BYTES, status_at
from .._trees.walk import is_larger
from .._workspace.operations import is_placeholder
from .._workspace.paths import ancestors, parent_of
from .authorship import Authorship
from .check import PROTECTED, Check, Finding
from .exchange.skeleton import ALTERNATES
from .mount_upkeep import MountUpkeep
from .originals import Author
from .protected_tree import MAX_ORIGINALS, ProtectedTree

_MAX_ORIGINALS_WITH_MOUNTS = MAX_ORIGINALS // 5  # A read-only mount protects a larger folder at no cost.
_MADE_BY_A_COMMAND = "made while a command ran"


class TreeChecker:
    def __init__(self, tree: ProtectedTree) -> None:
        self.tree = tree
        self.upkeep = MountUpkeep(tree)
        self._authorship = Authorship(tree)
        self._followed: set[str] = set()  # The originals' tracker follows these outermost protected paths.
        self._git_directories_by_inode: dict[int, str] = {}

    def has_work(self, *, between_commands: bool) -> bool:
        """Whether an earlier check has left something that is now due."""
        tree = self.tree
        if tree.originals.changes or tree.needs_discovery or tree.is_record_due:
            return True
        if self.upkeep.has_work(between_commands=between_commands):
            return True
        if tree.repositories.is_due(between_commands=between_commands) or tree.shadows.files.is_due(
            between_commands=between_commands
        ):
            return True
        for shadow in tree.mounts.folder_shadows.values():
            if shadow.is_overdue or (between_commands and shadow.is_waiting):
                return True
        return between_commands and bool(tree.index.too_deep)

    def read_changes(self, check: Check, *, poll: bool) -> None:
        """Step 1."""
        tree = self.tree
        tree.held.start_batch()
        if tree.index.update(poll=poll):
            # Renames come first, since a mount that has moved with its directory is not lost.
            self._notice_git_directories(check)
            self.upkeep.replace_lost_mounts(check)
        for path in tree.saves.take():
            tree.originals.tracker.recheck(path)
        touched = tree.index.touched
        tree.index.touched = set()
        self.upkeep.notice_hidden_paths(touched, check)
        if tree.options.read_only:
            return
        if any(tree.rules.inside_git(path) == "" for path in touched):
            tree.needs_discovery = True
        for path in touched:
            self._update_following(path, check)
        tree.originals.read_changes(poll=poll)
        self._return_borrowed_objects(check)
        for shadow in tree.mounts.folder_shadows.values():
            shadow.read_changes(poll=poll)

    def _notice_git_directories(self, check: Check) -> None:
        """Tell a repository that was renamed from one that a command has made."""
        tree = self.tree
        for path in tree.index.touched & tree.index.dot_gits:
            status = status_at(tree.root, path)
            if status is None or not stat.S_ISDIR(status.st_mode):
                continue
            old_path = self._git_directories_by_inode.get(status.st_ino)
            if old_path == path:
                continue
            if old_path and old_path not in tree.index.dot_gits:
                tree.originals.move(old_path, path)
                tree.mounts.move(old_path, path)
                tree.repositories.move(old_path, path)
                tree.needs_saving = True
            elif check.may_have_run and not tree.mounts.covers(path):
                tree.registry.ledger.note_made(tree.absolute(path))
            self._git_directories_by_inode[status.st_ino] = path

    def _update_following(self, top: str, check: Check) -> None:
        """Start or stop following a path that has been touched."""
        tree = self.tree
        is_protected = top in tree.index.protected
        if top not in self._followed:
            if is_protected and top not in tree.too_large:
                self._start_following(top, check)
        elif is_protected:
            tree.originals.tracker.follow(top)  # The directory above it may have been replaced.
        elif tree.index.protected.isdisjoint(ancestors(top)):
            self._followed.discard(top)
            tree.originals.tracker.unfollow(top)
            if status_at(tree.root, top):  # A directory has taken the place of a protected file.
                tree.originals.tracker.follow(top)
                self._followed.add(top)

    def _start_following(self, top: str, check: Check) -> None:
        tree = self.tree
        max_entries = _MAX_ORIGINALS_WITH_MOUNTS if tree.options.mounts else MAX_ORIGINALS
        if not is_larger(tree.root, top, max_entries, MAX_LOADED_BYTES):
            self._followed.add(top)
            tree.originals.tracker.follow(top)
        elif self._authorship.author_of(top, check) is Author.PERSON:
            tree.too_large.add(top)
            tree.exposed = None if check.is_idle else top
            tree.needs_new_mounts = True
        else:  # A command must not get a path out of the checks by making it large.
            kept = tree.held.take(top, _MADE_BY_A_COMMAND)
            check.findings.append(Finding(top, "removed", f"{PROTECTED}, so it was removed", kept))

    def _return_borrowed_objects(self, check: Check) -> None:
        """A local clone of an inner repository borrows objects from a place that only commands see."""
        tree = self.tree
        alternates = [path for path in tree.originals.changes if path.endswith(f"/{ALTERNATES}")]
        for path in alternates:
            if check.may_have_run and not tree.mounts.covers(path):
                tree.repositories.return_borrowed(path.removesuffix(f"/{ALTERNATES}"))
        if alternates:
            tree.originals.read_changes(poll=False)

    def accept_persons_changes(self, check: Check, *, is_opening: bool) -> None:
        """Step 2."""
        originals = self.tree.originals
        originals.assign_authors(partial(self._authorship.author_of, check=check))
        self._authorship.newly_protected.clear()
        if not any(change.author is Author.PERSON for change in originals.changes.values()):
            return
        known = set(originals.entries)
        others_checked_until = self.tree.sandbox.others_checked_until() or math.inf
        originals.accept_persons_changes(others_checked_until, is_opening=is_opening)
        self.upkeep.notice_persons_new_paths([path for path in originals.entries if path not in known])
        self.tree.repositories.recheck()

    def exchange_with_git(self, check: Check, *, poll: bool) -> None:
        """Step 3. The person's decisions on what was held come first, since they change what may pass."""
        tree = self.tree
        if tree.pending.take_news(poll=poll):
            decided = tree.pending.take_decided()
            for path in decided:
                self._show_hosts_version(path, check)
            if decided or tree.repositories.has_decisions():
                tree.repositories.recheck()
        tree.repositories.exchange(check, poll=poll)

    def _show_hosts_version(self, path: str, check: Check) -> None:
        tree = self.tree
        tree.shadows.files.reset(path)
        if path in tree.shadows.files.paths:
            status = status_at(tree.root, path)
            if status and is_placeholder(status):  # The host has no such file, so commands should see none.
                tree.write_for_git(path, None, check)
        for shadow in tree.mounts.folder_shadows.values():
            shadow.reset(path)

    def judge_files(self, check: Check, *, poll: bool) -> None:
        """Step 4."""
        tree = self.tree
        tree.registry.forget_indexes()
        for shadow in tree.mounts.folder_shadows.values():
            shadow.reconcile(check)
        if tree.originals.has_command_changes:
            with tree.sandbox.writing_lock():
                tree.originals.judge_command_changes(check, partial(self.upkeep.move_into_shadow, check=check))
        tree.shadows.files.reconcile(check, poll=poll)
        if not tree.options.read_only:
            for head in list(tree.index.heads):
                self._judge_bare_repository(head, check)
        if check.may_have_run and check.between_commands:
            for top in tree.index.too_deep:
                tree.repositories.disable_new_below(top, self._authorship.opened_at, check)
        if tree.originals.has_accepted:
            tree.originals.has_accepted = False
            tree.needs_saving = True
            tree.needs_discovery = True  # An accepted file may be a link, or be included by git's configuration.
            self.upkeep.notice_files_without_shadow()
        self.upkeep.add_wanted_shadows(check)
        tree.saves.follow_mounts()

    def _judge_bare_repository(self, head: str, check: Check) -> None:
        """git obeys a directory with a `HEAD`, whatever its name, when it is run there or pushes to it."""
        tree = self.tree
        directory = parent_of(head)
        if not check.may_have_run:
            self._protect_bare_repository(directory, is_persons=True)
        else:
            tree.repositories.return_borrowed(directory)
            if tree.repositories.is_harmless(directory):
                self._protect_bare_repository(directory, is_persons=False)
            elif status_at(tree.root, head):
                kept = tree.held.take(head, _MADE_BY_A_COMMAND)
                cause = "since it made a repository whose hooks or settings git would obey"
                check.findings.append(Finding(head, "removed", f"{PROTECTED}, {cause}; it was removed", kept))
        tree.index.heads.discard(head)

    def _protect_bare_repository(self, directory: str, *, is_persons: bool) -> None:
        tree = self.tree
        if tree.discovery.add_git_directory(directory):
            self._authorship.newly_protected[directory] = is_persons
            tree.needs_discovery = True
            if not is_persons:
                tree.registry.ledger.note_made(tree.absolute(directory))

    def extend_rules(self, repositories: list[Repository], trusted: set[Repository]) -> bool:
        """Step 5. Returns whether there is more to read."""
        found = self.tree.discovery.extend_rules(repositories, trusted)
        self._authorship.newly_protected |= found.newly_protected
        self.tree.needs_discovery = found.has_grown
        if found.has_grown:
            self.tree.needs_saving = True
        return found.has_grown or bool(self._authorship.newly_protected)

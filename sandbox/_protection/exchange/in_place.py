"""A repository that commands use directly: under Landlock, on a shared claim, or because one of them made it.

Commands are then a plain second user of git, and all protection comes after the write. The gate reads a mirror of the
repository, so git still never runs where a command can write. What the gate refuses is taken back, and history that a
command destroys is put back.

Each check copies the new objects first, since the gate needs them. What happens next depends on who can have made the
changes, and is one of three methods: `_accept`, `_note_new_versions` or `_take_back_refused`.
"""

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from ..._git.program import GitError, lines
from ..._trees.watch import Watch
from ..._workspace.paths import join
from ..._workspace.resolver import Root
from ..check import Check, Finding
from ..set_aside import HeldChanges, name_a_few
from .directory import OBJECT_ID, DamagedError, GitDirectory, LockedError, References, Stashed
from .gate import Provenance, Verdict
from .held import held_commits_finding, held_reference
from .host import DELETED, OURS, STASH, heads_of
from .index import MAX_INDEX_BYTES
from .listings import changed_entries, entries_of, index_info
from .mirror import Mirror, ObjectChanges
from .references import holds_work, is_head, is_id
from .stash import ids_of, write_stash
from .surroundings import Surroundings
from .unfinished import AUTOSTASHES, State, commits_in, has_patches, read_state
from .worktrees import work_tree_of

_MAX_LOG_BYTES = 1 << 30
_COMMIT = re.compile(rf"\b{OBJECT_ID}\b")


@dataclass
class _Reading:
    """The references and the stash at one moment.

    What is taken back is also changed here. To read them again afterwards would let a command slip more in.
    """

    references: References
    stash: list[Stashed]


class _NewCommits(NamedTuple):
    """What has a new name since the last accepted reading, and what the gate says of it."""

    moved: References
    stashed: set[str]
    autostashes: dict[str, str]  # by the name of the file
    commits: Mapping[str, str]  # the commit behind each of those values
    verdict: Verdict

    def refused_paths(self, value: str) -> set[str]:
        """Empty if the value passes."""
        return self.verdict.refused.get(self.commits.get(value, ""), set())


class InPlace:
    def __init__(
        self,
        program: str,
        files: GitDirectory,
        mirror: Root,
        held_changes: HeldChanges,
        trees: Surroundings,
        *,
        made_by_command: bool,
    ) -> None:
        """`made_by_command` says that a command made the repository, so that its history is not the person's."""
        self._watch = Watch(files.root, content=True, use_kernel=True)
        self.watches = [self._watch]
        self._files = GitDirectory(files.root, files.prefix, self._watch)
        self._held_changes = held_changes
        self._surroundings = trees
        self._made_by_command = made_by_command
        self._mirror = Mirror(program, mirror, self._files)
        self._repository = self._mirror.repository
        self._work_trees: dict[str, str] = {}
        self._gate = trees.gate_for(self._repository, files.path, self._work_trees.values)
        # The directory is held open, or a new repository in its place could get the same inode number.
        self._directory = files.root.below(files.prefix) if files.entries() else None
        self._inode = os.fstat(self._directory.fd).st_ino if self._directory else None

        # These are as they were last accepted.
        self._accepted = _Reading({}, [])
        self._index_listings: dict[str, bytes] = {}  # by the name of the file, once a command may have changed it
        self._unfinished: dict[str, State] = {}  # of each checkout
        self._logged: dict[str, set[str]] = {}  # the commits in the log of each checkout's HEAD

        self._needs_check = False
        # Some things can be settled only when no git is at work. These two bring another check when the command ends.
        self._looks_damaged = False
        self._has_deferred_checks = False
        self.is_unchecked = True  # A command may have changed something since the last check.

    @property
    def _is_workspaces_own(self) -> bool:
        return self._files.prefix == ".git"

    def is_due(self, *, between_commands: bool) -> bool:
        """Whether a check is needed even if no file has changed."""
        if self._needs_check:
            return True
        return between_commands and (self._looks_damaged or self._has_deferred_checks)

    def begin(self, *, is_new: bool) -> None:
        """Unless the repository `is_new`, all that it has now is the person's."""
        self._mirror.prune_objects()
        self._needs_check = True
        if not is_new:
            self.check(Check(), poll=True)

    def finish(self, until: int, check: Check) -> None:
        """Make the check that a killed owner left undone. A reference that changed after `until` is the person's."""
        references = self._mirror.files.references()
        stash_is_unchanged = references.get(STASH) == self._files.reference(STASH)
        self._accepted = _Reading(references, self._files.stash() if stash_is_unchanged else [])
        with suppress(DamagedError):
            for name, value in self._files.references().items():
                status = self._files.status(name) or self._files.status("packed-refs")
                if status and status.st_ctime_ns > until:
                    references[name] = value
        self._needs_check = True
        self.check(check, poll=True)

    def check(self, check: Check, *, poll: bool) -> bool:
        """Returns False once the repository has gone."""
        events = self._watch.take(poll=poll)
        if events or self.is_due(between_commands=check.between_commands):
            self._needs_check = False
            if self._is_gone():
                return self._handle_removal(check)
            changed_paths = {join(folder, name) for folder, names in events.items() for name in names or ()}
            try:
                self._check(changed_paths, check)
            except (LockedError, DamagedError, GitError):  # git is at work there, and its next step is a new event.
                if check.may_have_run:
                    self._looks_damaged = True
        self.is_unchecked = not check.is_idle
        return True

    def _is_gone(self) -> bool:
        return self._is_replaced() or "HEAD" not in self._files.entries()

    def _is_replaced(self) -> bool:
        status = self._files.status("")
        return not status or status.st_ino != self._inode

    def _require_not_replaced(self) -> None:
        """Call it after a reading. What `rm -rf .git; git init` makes during a check must not get into the mirror."""
        if self._is_replaced():
            raise DamagedError("it was replaced")

    def _check(self, changed_paths: set[str], check: Check) -> None:
        # The references are read before the objects are copied, so that the mirror has all that they name.
        reading = self._read()
        self._require_not_replaced()
        objects = self._mirror.copy_new_objects(changed_paths)
        command_may_have_changed_it = check.may_have_run or self._looks_damaged or self._has_deferred_checks
        if not command_may_have_changed_it:
            self._mirror.save_persons_files()
            self._mirror.accept_missing(objects.missing)
            self._accept(reading)
            return

        self._restore_lost_objects(objects, reading, check)
        self._has_deferred_checks = not check.between_commands
        if not self._made_by_command:
            self._take_back_refused(reading, check)
        elif not self._is_workspaces_own:
            # A command's clone keeps its commits. The ledger sees to it that they never pass for the person's.
            self._note_new_versions(reading)
            self._accept(reading)
        elif check.between_commands:
            # The person will run git in the workspace itself, so there even a command's own commits are taken back.
            self._take_back_refused(reading, check)
        else:
            # That waits until the command has ended, since a clone would fail if it happened halfway.
            self._note_new_versions(reading)

    def _read(self) -> _Reading:
        """This also finds the work trees, which the gate asks about."""
        linked = self._files.linked_checkouts()
        found = {name: work_tree_of(self._files, name, self._files.path) for name in linked}
        found[""] = self._surroundings.work_tree_of(self._files.path)
        self._work_trees.clear()
        self._work_trees.update({name: work_tree for name, work_tree in found.items() if work_tree})
        references = self._files.references() | heads_of(self._files, ["", *linked])
        return _Reading(references, self._files.stash())

    def _has_reftable(self) -> bool:
        """If so, its commits cannot be checked. Only git reads a reftable, and git may not run here."""
        return bool(self._files.entries().get("reftable"))

    def _accept(self, reading: _Reading) -> None:
        """Take the repository as it is."""
        for checkout in self._work_trees:
            self._accept_index(checkout)
        self._gate.set_references(reading.references, ids_of(reading.stash))
        self._accept_unfinished_and_logs()
        self._save(reading)

    def _note_new_versions(self, reading: _Reading) -> None:
        """Taint the protected files that new commits bring, and take nothing back."""
        if not self._has_reftable():
            self._check_new_commits(reading)

    def _take_back_refused(self, reading: _Reading, check: Check) -> None:
        """Undo each way in which one git command could reach what the gate refuses, and accept the rest."""
        has_reftable = self._has_reftable()
        if not has_reftable:
            new = self._check_new_commits(reading)
            self._take_back_references(new, reading, check)
            self._take_back_autostashes(new, check)
            self._take_back_stash(new, reading, check)
            self._log_lost_commits(new.moved, reading)
        for checkout in self._work_trees:
            self._unstage_refused(checkout, check)
        self._gate.set_references(reading.references, ids_of(reading.stash))
        if has_reftable:
            self._accept_unfinished_and_logs()
        elif not self._has_deferred_checks:
            for checkout in self._work_trees:
                self._set_aside_refused_rebase(checkout, check)
                self._remove_refused_from_log(checkout)
        self._save(reading)

    def _save(self, reading: _Reading) -> None:
        data_files = self._mirror.load_data_files()
        self._require_not_replaced()
        self._accepted = reading
        self._mirror.save(reading.references, data_files)

    def _restore_lost_objects(self, objects: ObjectChanges, reading: _Reading, check: Check) -> None:
        if (objects.missing or objects.overwritten) and not check.between_commands:
            self._looks_damaged = True  # What is missing may be the work of a `git gc` that is halfway through.
            self._mirror.restore_objects(objects.overwritten)
            return
        self._looks_damaged = False
        if self._has_lost_history(objects, reading):
            self._mirror.restore_objects(objects.missing | objects.overwritten)
            message = "lost objects while a command ran, and its history was brought back from a copy"
            check.findings.append(Finding(self._files.prefix, "restored", message))
        else:
            self._mirror.accept_missing(objects.missing)

    def _has_lost_history(self, objects: ObjectChanges, reading: _Reading) -> bool:
        """A repacking removes files too. It loses nothing that the references lead to, or once did."""
        if objects.overwritten:
            return True
        if not objects.missing:
            return False
        named = (*reading.references.items(), *self._accepted.references.items())
        tips = {value for name, value in named if is_id(value) and "ORIG_HEAD" not in name}
        tips.update(ids_of(self._accepted.stash))
        tips.update(self._repository.resolve(self._mirror.replaced_commits()))
        return not self._mirror.suffice_for(objects.present, tips)

    def _check_new_commits(self, reading: _Reading) -> _NewCommits:
        """Put all that is new to the gate. In a repository that a command made, what it refuses is also tainted."""
        self._gate.set_references(self._accepted.references, ids_of(self._accepted.stash))
        self._mirror.copy_shallow()
        moved = {}
        for name, value in reading.references.items():
            has_moved = is_id(value) and value != self._accepted.references.get(name)
            if has_moved and name != STASH and not name.startswith(OURS):
                moved[name] = value
        stashed = _stashed_commits(reading) - _stashed_commits(self._accepted)
        autostashes = {}
        for name in AUTOSTASHES:
            value = self._files.reference(name) or ""
            if is_id(value):
                autostashes[name] = value

        commits = self._repository.resolve({*moved.values(), *stashed, *autostashes.values()}, "^{commit}")
        verdict = self._gate.check(set(commits.values()))
        if self._made_by_command:
            for diff in verdict.new_versions:
                if diff.after:
                    self._gate.taint(diff.path, diff.after)
        return _NewCommits(moved, stashed, autostashes, commits, verdict)

    def _take_back_references(self, new: _NewCommits, reading: _Reading, check: Check) -> None:
        for name, value in new.moved.items():
            paths = new.refused_paths(value)
            if not paths:
                continue
            old = self._accepted.references.get(name)
            passing = self._gate.last_passing_commit(new.verdict, name, _id_or_none(old), new.commits[value])
            target = passing or old
            if target is None:
                self._files.delete({name: value})
                del reading.references[name]
            else:
                self._files.move(name, value, target)
                reading.references[name] = target
            if holds_work(name) or name.startswith("refs/"):  # There is nothing to review in an ORIG_HEAD.
                self._hold(name, _id_or_none(target), value, paths, check)

    def _take_back_autostashes(self, new: _NewCommits, check: Check) -> None:
        """git applies an autostash by itself when a merge or rebase ends."""
        for name, value in new.autostashes.items():
            if paths := new.refused_paths(value):
                self._hold(STASH, None, value, paths, check)
                self._files.remove(name)

    def _take_back_stash(self, new: _NewCommits, reading: _Reading, check: Check) -> None:
        refused = {value for value in new.stashed if new.refused_paths(value)}
        if not refused:
            return
        for value in refused:
            self._hold(STASH, None, value, new.refused_paths(value), check)
        kept = [stashed for stashed in reading.stash if stashed.id not in refused]
        if kept:
            write_stash(self._files, reading.stash, kept, self._repository.no_object)
            reading.references[STASH] = kept[-1].id
        elif STASH in reading.references:
            self._files.delete({STASH: reading.references.pop(STASH)})
        reading.stash = kept

    def _hold(self, name: str, old: str | None, value: str, paths: set[str], check: Check) -> None:
        held = self._held_changes.keep_commit(self._files.path, name, old, value, paths)
        self._files.move(held_reference(held), None, value)
        check.findings.append(held_commits_finding(held, "They were taken back, and wait for review"))

    def _log_lost_commits(self, moved: References, reading: _Reading) -> None:
        """Keep the commits of the references and stashes that a command has deleted or rewritten."""
        before = self._accepted.references
        lost = {name: value for name, value in before.items() if name not in reading.references and holds_work(name)}
        still_stashed = set(ids_of(reading.stash))
        for commit in ids_of(self._accepted.stash):
            if commit not in still_stashed:
                lost[f"stash {commit[:7]}"] = commit
        for name in moved.keys() & reading.references.keys():
            old = before.get(name, "")
            if not is_id(old) or not holds_work(name) or is_head(name):
                continue
            if not self._repository.is_ancestor(old, reading.references[name]):
                lost[name] = old
        for name, value in lost.items():
            if is_id(value):
                self._log_lost_commit(name, value)

    def _log_lost_commit(self, name: str, commit: str) -> None:
        """This does what `HostRepository.remember` does, without git."""
        self._mirror.add_replaced_commit(commit)
        old = self._files.reference(DELETED)
        self._files.move(DELETED, old, commit)
        signature = f"Sandbox <sandbox@localhost> {int(time.time())} +0000"
        line = f"{old or self._repository.no_object} {commit} {signature}\tdeleted {name}\n"
        self._files.write(f"logs/{DELETED}", self._files.log(DELETED) + os.fsencode(line))

    def _refused_among(self, names: set[str]) -> set[str]:
        commits = self._repository.resolve(names, "^{commit}")
        verdict = self._gate.check(set(commits.values()))
        return {name for name, commit in commits.items() if commit in verdict.refused}

    def _accept_unfinished_and_logs(self) -> None:
        if self._has_deferred_checks:
            return
        for checkout in self._work_trees:
            self._unfinished[checkout] = read_state(self._files.below(checkout))
            self._logged[checkout] = set(_COMMIT.findall(self._read_log(checkout)))

    def _set_aside_refused_rebase(self, checkout: str, check: Check) -> None:
        """To continue a merge or rebase, or to abort it, would bring back a commit that was taken back."""
        directory = self._files.below(checkout)
        state = read_state(directory)
        has_changed = state != self._unfinished.get(checkout, {})
        if has_changed and (has_patches(state) or self._refused_among(commits_in(state))):
            message = "is part of an unfinished merge or rebase that could change protected files, and is set aside"
            for path in sorted({directory.at(name.partition("/")[0]) for name in state}):
                kept = self._held_changes.take(path, "changed while a command ran")
                check.findings.append(Finding(path, "removed", message, kept))
            state = {}
        self._unfinished[checkout] = state

    def _read_log(self, checkout: str) -> str:
        return os.fsdecode(self._files.read(join(checkout, "logs/HEAD"), _MAX_LOG_BYTES) or b"")

    def _remove_refused_from_log(self, checkout: str) -> None:
        """`git checkout -` goes back to where the log says that HEAD was."""
        log = self._read_log(checkout)
        logged = set(_COMMIT.findall(log))
        refused = self._refused_among(logged - self._logged.get(checkout, set()))
        if refused:
            kept = [line for line in log.split("\n")[:-1] if refused.isdisjoint(_COMMIT.findall(line))]
            self._files.write(join(checkout, "logs/HEAD"), lines(kept))
        self._logged[checkout] = logged - refused

    def _read_index_if_changed(self, name: str) -> bytes | None:
        """The mirror has a copy of each index as it was last accepted."""
        content = self._files.read(name, MAX_INDEX_BYTES)
        self._require_not_replaced()
        if content == self._mirror.files.read(name, MAX_INDEX_BYTES):
            return None
        return content

    def _accept_index(self, checkout: str) -> None:
        name = join(checkout, "index")
        content = self._read_index_if_changed(name)
        if content is not None:
            self._index_listings.pop(name, None)
            self._mirror.files.write(name, content)

    def _unstage_refused(self, checkout: str, check: Check) -> None:
        """The person's next commit would have what is staged, and the gate would then take it for theirs."""
        name = join(checkout, "index")
        content = self._read_index_if_changed(name)
        if content is None:
            return
        old_listing = self._accepted_listing(name)
        self._mirror.files.write("next", content)
        new_listing = self._list_index("next")
        refused = self._refused_entries(old_listing, new_listing)
        if refused:
            content = self._put_entries_back(name, content, old_listing, refused)
            self._index_listings.pop(name, None)
            message = f"had changes to {name_a_few(refused)} staged, which the policy protects, so they were unstaged"
            check.findings.append(Finding(self._files.at(name), "restored", message))
        else:
            self._index_listings[name] = new_listing
        self._mirror.files.write(name, content)

    def _accepted_listing(self, name: str) -> bytes:
        if name not in self._index_listings:
            status = self._mirror.files.status(name)
            self._index_listings[name] = self._list_index(name) if status and status.st_size else b""
        return self._index_listings[name]

    def _list_index(self, name: str) -> bytes:
        return self._mirror.git_on_index(name, "ls-files", "--stage", "-z")

    def _refused_entries(self, old_listing: bytes, new_listing: bytes) -> set[str]:
        refused = set()
        for path, stages in changed_entries(old_listing, new_listing).items():
            if not self._gate.protects(path):
                continue
            if any(self._gate.provenance(path, blob) is Provenance.NEW for blob in stages.values()):
                refused.add(path)
        return refused

    def _put_entries_back(self, name: str, content: bytes, old_listing: bytes, paths: set[str]) -> bytes:
        """git edits the mirror's copy `next`, which then replaces the index. Returns its new content.

        Raises LockedError unless the index is still `content`.
        """
        old_entries = index_info(entries_of(old_listing.split(b"\0"), paths), self._repository.no_object)
        self._mirror.git_on_index("next", "update-index", "-z", "--index-info", stdin=old_entries)
        edited = self._mirror.files.read("next", MAX_INDEX_BYTES) or b""
        with self._files.locked(name) as file:
            if self._files.read(name, MAX_INDEX_BYTES) != content:
                raise LockedError(name)
            file.write(edited)
        return edited

    def _handle_removal(self, check: Check) -> bool:
        """Returns True while a command that may have deleted the repository is still running.

        The repository is kept for the person, and not put back. They may have deleted it themselves, and another one
        may be in its place.
        """
        if check.may_have_run:
            self._looks_damaged = True
        if self._looks_damaged and not check.between_commands:
            return True
        self.is_unchecked = False
        if self._looks_damaged and self._mirror.all_references_seen and not self._made_by_command:
            self._mirror.make_whole()
            reason = "yours, deleted while a command ran"
            held = self._held_changes.keep_directory(self._files.prefix, self._mirror.files.path, reason)
            message = "was deleted while a command ran, and its history is kept"
            check.findings.append(Finding(self._files.prefix, "kept", message, held))
        return False

    def close(self) -> None:
        self._watch.close()
        if self._directory:
            self._directory.close()


def _stashed_commits(reading: _Reading) -> set[str]:
    """`git stash pop` also takes a commit that only the reference names, and not its log."""
    values = {*ids_of(reading.stash), reading.references.get(STASH, "")}
    return {value for value in values if is_id(value)}


def _id_or_none(value: str | None) -> str | None:
    return value if is_id(value) else None

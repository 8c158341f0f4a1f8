"""All of one sandbox's guards, and the steps of a look. Everything here blocks, but for `is_quiet` and `beat`."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack

from .._base.errors import BackendError
from .._base.places import is_within, state_root
from .._git.layout import Layout, Repository
from .._policy.sections import Filesystem
from .._trees.watch import hear
from .._workspace.mounts import Mount
from .._workspace.resolver import Root
from .._workspace.rules import BUILT_IN, PathRules
from . import recovery
from .exchange.repository import Exchange
from .guard import Guard
from .judge import Judge
from .look import Finding, Look
from .placement import Means
from .surroundings import HostSurroundings

_GRANT_DEPTH = 3  # a cache may hold millions of files, so repositories are looked for only this far into a grant
_ROUNDS = 12
_POLL_SECONDS = 1.0  # while a command runs, where the kernel does not tell
_WAIT_SECONDS = 1.0  # for a git that is at work on the host


class Guards:
    def __init__(
        self,
        workspace: str,
        root: Root | None,
        rules: PathRules,
        grants: list[Mount],
        means: Means,
        own_code: set[str],
        fixed: list[str],
    ) -> None:
        """`root` is the workspace, if it is shared. `fixed` are paths in grants that must not change."""
        self._fixed = fixed
        writable = [mount.path for mount in grants if mount.kind == "writable"]
        self._judge = Judge(workspace, [*writable, str(state_root() / "homes")], rules.unprotect_patterns)
        self.surroundings = HostSurroundings(self._judge, [workspace, *writable], self._exchanges)
        self._closing = ExitStack()
        self._closing.callback(self._judge.ledger.close)
        self.each: list[Guard] = []
        self._known: set[Repository] = set()
        self._next_poll = 0.0
        self._is_busy = False
        try:
            if root:
                self._add(Guard(root, rules, "", None, self._judge, self.surroundings, means, own_code))
                self.each[0].survey.granted = [mount.path for mount in grants]
            for mount in grants:
                if mount.kind == "writable" and mount.path not in (workspace, "/") and os.path.isdir(mount.path):
                    self._guard_grant(mount.path, workspace if root else os.devnull, means._replace(read_only=False))
        except BaseException:
            self.close()
            raise

    def _add(self, guard: Guard) -> None:
        self.each.append(guard)
        self._closing.callback(lambda: guard.close(is_finished=not self._is_busy))

    def _exchanges(self) -> Iterator[Exchange]:
        for guard in self.each:
            yield from guard.repositories.all_exchanges()

    def _guard_grant(self, path: str, workspace: str, means: Means) -> None:
        """Names count from the grant, as in a project, and from the folder above it, as in `~/.claude`."""
        above, name = os.path.split(path)
        rules = PathRules(Filesystem())
        if rules.is_protected(name, True) or is_within(workspace, path):
            return  # the operator asked for this very directory
        for each in BUILT_IN:
            rules.protect(f"{name}/{each}")
        for each in self._fixed:
            if is_within(os.path.dirname(each), path):
                rules.protect(os.path.relpath(each, above), fixed=True)
        root = Root(above)
        self._closing.callback(root.close)
        self._add(guard := Guard(root, rules, name, _GRANT_DEPTH, self._judge, self.surroundings, means, set()))
        if Layout().is_git_directory(path):
            guard.survey.register(name)

    def open(self, findings: list[Finding]) -> None:
        """Take the trees as they stand, and finish what killed sandboxes have left."""
        self.look(Look(findings=findings), is_opening=True)
        for guard in self.each:
            if not guard.means.read_only:
                guard.repositories.finish_exchanges(guard.git_directories(), Look(findings=findings))
            for unfinished in guard.session.unfinished():
                for path in unfinished.record.exact:
                    guard.rules.protect(path)
                for path in unfinished.record.git_directories:
                    guard.survey.register(path)
                guard.tree.reconsider(everywhere=False)
                self.look(Look(findings=findings), is_opening=True)
                if not guard.means.read_only:
                    recovery.finish(guard, self._judge, unfinished, findings)
            guard.repositories.drop()
            for path, copy in guard.originals.copies.items():
                if self._judge.is_tainted(f"{guard.root.path}/{path}", copy):
                    findings.append(Finding(path, "warned", "is as a sandbox committed it. Review it, if you have not"))

    def arm(self, findings: list[Finding], *, shadows: bool) -> list[Mount]:
        """The mounts for a new boundary."""
        for guard in self.each:
            guard.prepare(shadows=shadows)
        self.look(Look(findings=findings))
        for guard in self.each:
            guard.lay_shadows()
        mounts = [each for guard in self.each for each in guard.lay_mounts(Look(findings=findings))]
        self.look(Look(findings=findings))
        for guard in self.each:
            guard.needs_new_mounts = False
        return mounts

    def disarm(self, look: Look) -> None:
        for guard in self.each:
            guard.lift_mounts(look)

    def is_quiet(self, *, is_boundary: bool) -> bool:
        """Whether it is plain that nothing has changed. This is all that most commands cost."""
        if not hear():
            return False
        is_due = is_boundary or time.monotonic() > self._next_poll
        for guard in self.each:
            if guard.has_unfinished_business(is_boundary=is_boundary):
                return False
            for watch in guard.watches:
                if watch.has_news or (is_due and watch.polls):
                    return False
        return True

    @property
    def wants_renewal(self) -> bool:
        """Whether the person has just saved a file in a way that took its mount off."""
        return hear() and any(guard.shadows.mounter and guard.saves.wants_renewal for guard in self.each)

    def renew_mounts(self) -> None:
        for guard in self.each:
            if mounter := guard.shadows.mounter:
                guard.saves.renew(mounter)

    def beat(self, is_busy: bool, looked: int) -> None:
        """Tell other sandboxes, and a later one, up to when the commands of this one are answered for."""
        self._is_busy = is_busy
        for guard in self.each:
            guard.session.beat(is_busy, looked)

    @property
    def has_doubts(self) -> bool:
        return any(each.is_doubted for guard in self.each for each in guard.originals.changes.values())

    def look(self, look: Look, *, is_opening: bool = False) -> None:
        began, now = time.monotonic(), time.time_ns()
        poll = look.is_boundary or began > self._next_poll
        is_boundary = look.is_boundary
        for guard in self.each if look.is_final else ():
            guard.distrust_events()
        for _ in range(_ROUNDS):
            for guard in self.each:
                guard.read(look, poll=poll)
            for guard in self.each:
                guard.accept_the_persons(look, is_opening=is_opening)
            look.is_boundary = is_boundary and not self._waits_for_git(began)
            for guard in self.each:
                guard.reconcile_git(look, poll=poll)
            for guard in self.each:
                guard.reconcile_the_rest(look, poll=poll)
            grew = not self.has_doubts and self._survey(look)
            if not grew and not (is_boundary and self._is_unsettled(look, now)):
                break
        else:
            if is_opening and any(guard.needs_survey for guard in self.each):
                raise BackendError("Protected paths refer to each other through too many links. Replace them by files.")
        look.is_boundary = is_boundary
        self._judge.ledger.write()
        for guard in self.each:
            if guard.needs_saving and not is_opening:
                guard.save()
        if poll:
            self._next_poll = time.monotonic() + max(_POLL_SECONDS, 10 * (time.monotonic() - began))

    def _waits_for_git(self, began: float) -> bool:
        """The person's git may be halfway through a switch."""
        if self.has_doubts and time.monotonic() - began < _WAIT_SECONDS and self._judge.git_is_at_work():
            time.sleep(_WAIT_SECONDS / 8)
            return True
        return False

    def _is_unsettled(self, look: Look, now: int) -> bool:
        """A change that is not ours may be another sandbox's, which is given time to answer for it."""
        waiting = [guard for guard in self.each if guard.originals.changes]
        if waiting and not self.has_doubts:
            self.beat(self._is_busy, now)
            for guard in waiting:
                changes = guard.originals.changes.values()
                if not guard.session.wait_for_others(max(change.seen_at for change in changes)):
                    raise BackendError(
                        f"Another sandbox on {guard.top} runs a command and has stopped checking protected paths. "
                        "Resume or end the program that owns it."
                    )
        shadows = [shadow for guard in self.each for shadow in guard.cover.shadows.values()]
        is_due = any(guard.repositories.is_due(is_boundary=False) for guard in self.each)
        # What was adopted is looked at as the command's, since it may have made a repository.
        return bool(waiting) or not look.is_boundary or is_due or any(each.has_adopted for each in shadows)

    def _survey(self, look: Look) -> bool:
        """Returns whether the rules have grown."""
        if not any(guard.needs_survey for guard in self.each):
            return False
        repositories = list(dict.fromkeys(each for guard in self.each for each in guard.survey.repositories()))
        trusted = self._known if look.may_have_run else set(repositories)
        grown = [guard.grow(repositories, trusted) for guard in self.each]
        self._known = set(repositories)
        self._judge.meet(repositories)
        for guard in self.each:
            guard.watch_repositories(look)
        return any(grown)

    def close(self) -> None:
        self._closing.close()

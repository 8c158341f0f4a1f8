"""Runs protection for one sandbox: when it checks, what it is told of the processes, and who hears its findings.

The package `_protection` does the work, and explains it.
"""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
import anyio.to_thread

from .._backends.capabilities import Capabilities
from .._backends.link import Link
from .._backends.plan import OTHER_FILESYSTEM, granted_paths, narrower_grants
from .._base.errors import BackendError, PolicyError, file_error
from .._base.places import NO_SPACE, PACKAGE, has_space, is_within, state_is_full, state_root
from .._base.results import Notice
from .._git.program import OLDEST_VERSION, find_git
from .._policy.model import SandboxPolicy, source_files
from .._protection.check import Check, Finding
from .._protection.checker import Checker
from .._protection.discovery import discover_paths_once
from .._protection.placement import ProtectionOptions
from .._protection.protected_tree import ProtectedTree
from .._protection.set_aside import Held
from .._workspace.mounts import Mount, Mounter
from .._workspace.operations import NO_DESCRIPTORS
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from .hard_links import HardLinks
from .journal import Journal

if TYPE_CHECKING:
    from .._protection.later_masks import LaterMasks

_MAX_NAMED_IN_A_NOTICE = 3
_NO_SHADOWS = (
    "The engine does not see the state directory, so protected paths are read-only, and git cannot change them. "
    "Set SANDBOX_STATE_DIR to a directory that it sees at the same path."
)


class Protection:
    def __init__(
        self,
        policy: SandboxPolicy,
        can: Capabilities,
        root: Root | None,
        rules: PathRules,
        journal: Journal,
        obeyed: Iterable[str],
        *,
        is_shared: bool,
    ) -> None:
        """`obeyed` are further host paths that the host runs or obeys, such as tool directories. Blocks."""
        self._policy = policy
        self._can = can
        self._rules = rules
        self._journal = journal
        self._is_shared = is_shared
        self._workspace = root.path if root else os.devnull  # No path lies below that.
        self._grants = granted_paths(policy, self._workspace)
        self._uses_shadows = can.shadows  # This holds until an engine turns out not to see them.
        self._checker: Checker | None = None
        self._later_masks: LaterMasks | None = None
        self._hard_links: HardLinks | None = None
        self._may_have_run = False  # A process has been alive since the last complete check.
        self._is_armed = False
        self._is_checking = False
        self._last_check = time.time_ns()
        self.gaps: list[str] = []  # What the policy asks for and this backend does not enforce.

        if root and not is_shared:
            self._require_private()
        fixed = narrower_grants(policy)
        own_code = self._protect_host_files({str(PACKAGE), sys.prefix}, is_own_code=True)
        self._protect_host_files([*map(str, source_files(policy)), *obeyed], is_own_code=False)
        needs_checker = self._needs_checker()
        is_workspace_checked = needs_checker and is_shared
        if root and not is_workspace_checked and not self._protects_nothing():
            self._warn(discover_paths_once(root, rules, own_code))  # The file tools need complete rules all the same.
        if root and is_shared and can.confines and policy.filesystem.confine and not policy.read_only:
            self._hard_links = HardLinks(root, rules, has_mounts=can.mounts)
        if needs_checker:
            self._open_checker(root if is_shared else None, own_code, fixed)

    def _require_private(self) -> None:
        for mount in self._visible_grants():
            if is_within(self._workspace, mount.path) and (mount.kind == "writable" or self._rules.hides):
                raise PolicyError(f"{mount.path} holds the workspace, which would then not be private. Grant less.")

    def _protects_nothing(self) -> bool:
        has_other_grants = len(self._grants) > 1
        return "*" in self._policy.filesystem.unprotect and not self._rules.has_patterns and not has_other_grants

    def _needs_checker(self) -> bool:
        """Whether commands could change a protected file of the host's, or read a hidden one."""
        if not self._can.confines:
            return False
        if self._policy.filesystem.confine and self._grant_around(str(state_root())):
            return False  # `arm` refuses this, so no command will run.
        if self._rules.hides and self._is_shared:
            return True
        return not self._protects_nothing() and any(mount.kind == "writable" for mount in self._visible_grants())

    def _open_checker(self, root: Root | None, own_code: set[str], fixed: list[str]) -> None:
        # A `git` on the PATH that commands can change must never be run on the host.
        git = find_git(mount.path for mount in self._grants if self._grant_around(mount.path))
        options = ProtectionOptions(
            mounts=self._can.mounts,
            shadows=self._uses_shadows,
            prevent=self._policy.filesystem.protection == "prevent",
            read_only=self._policy.read_only,
            git=git,
        )
        with _explaining_disk_errors():
            checker = Checker(self._workspace, root, self._rules, self._visible_grants(), options, own_code, fixed)
        self._checker = checker
        if self._hard_links:
            checker.trees[0].index.visitor = self._hard_links.notice
        try:
            with self._reporting() as findings:
                checker.open(findings)
        except BaseException:
            self.close()
            raise
        if git is None and not self._policy.read_only and any(tree.git_directories() for tree in checker.trees):
            self._do_without_git()
        if self._can.mounts and self._is_shared and checker.trees[0].ignores_case:
            self.gaps.append("the workspace ignores letter case, so protected paths are restored and not mounted")

    def _do_without_git(self) -> None:
        needed = "git {}.{} or later is not on this machine's PATH".format(*OLDEST_VERSION)
        if self._can.mounts:
            self._journal.notify(f"{needed}, so repositories are read-only. Install it for commands to commit.")
        else:
            self.gaps.append(f"{needed}, so commits are not checked for protected paths, and history has no copy")

    @property
    def _trees(self) -> list[ProtectedTree]:
        """A shared workspace is the first."""
        return self._checker.trees if self._checker else []

    def place_workspace(self, *, alias: str | None, view: Path | None) -> None:
        """`alias` is another path at which commands see it. `view` is the folder of a private one."""
        if self._checker:
            self._checker.host.alias = alias
            self._checker.host.view = view

    def _visible_grants(self) -> list[Mount]:
        """A view, or the image's directory, takes the place of a workspace that is not shared."""
        return [mount for mount in self._grants if self._is_shared or mount.path != self._workspace]

    def _grant_around(self, path: str) -> str | None:
        """The workspace or the writable grant in which this path lies."""
        for mount in self._grants:
            if (mount.kind == "writable" or mount.path == self._workspace) and is_within(path, mount.path):
                return mount.path
        return None

    def require_out_of_reach(self, path: str, what: str, remedy: str) -> None:
        if grant := self._grant_around(path):
            raise PolicyError(f"{what} ({path}) lies inside {grant}, where the agent could reach it. {remedy}")

    def _protect_host_files(self, paths: Iterable[str], *, is_own_code: bool) -> set[str]:
        """Returns those in the workspace, by their path from its root."""
        what = "this program's own code" if is_own_code else "a file that the host obeys"
        in_workspace = set()
        for given in paths:
            for path in _link_and_target(given) - {self._workspace}:
                if is_within(path, self._workspace):
                    name = os.path.relpath(path, self._workspace)
                    in_workspace.add(name)
                    is_new = self._rules.protect(name, fixed=True)
                    # Our own code is too large to keep a copy of, so without a mount it could not be put back.
                    needs_mount = is_new and is_own_code and self._is_shared
                else:
                    needs_mount = self._grant_around(path) is not None
                    if needs_mount and self._can.mounts:
                        self._mount_read_only(path)
                if needs_mount and self._can.shares_hosts_view:
                    self.gaps.append(f"commands can change {what} in {path}")
        return in_workspace

    def _mount_read_only(self, path: str) -> None:
        if os.path.exists(path) and not os.path.islink(path):
            self._grants = sorted({*self._grants, Mount(path, "read_only")})
        self.gaps.append(f"commands can replace {path} by renaming a directory above it")

    async def arm(self) -> list[Mount]:
        """All mounts for a sandbox that is about to start, parents first."""
        return await anyio.to_thread.run_sync(self._arm)

    def _arm(self) -> list[Mount]:
        mounts = self._visible_grants()
        if self._can.confines and self._policy.filesystem.confine:
            remedy = "Use a narrower directory, or set SANDBOX_STATE_DIR to a place outside it."
            self.require_out_of_reach(str(state_root()), "The state directory", remedy)
        if self._hard_links and not self._checker:
            with _explaining_disk_errors():
                self._hard_links.notice_all()
        # This comes before the mounts are chosen, since replacing a file takes its mount off.
        self._separate_hard_links()
        if self._checker:
            self._disarm(self._checker)
            self._is_armed = True
            with self._reporting() as findings:
                mounts += self._checker.arm(findings, shadows=self._uses_shadows)
        self._separate_hard_links()  # The checks just now may have noticed more.
        by_path = {mount.path: mount for mount in mounts}  # Protection's mount takes the place of a grant's.
        return [by_path[path] for path in sorted(by_path)]

    async def check_while_starting(self) -> bool:
        """Do what `arm` has left, while the backend builds the sandbox. Returns whether its mounts still stand.

        Call it before `mount_later`, since a sandbox that is still being made cannot be given further mounts.
        """
        if self._checker is None:
            return True
        planned = [set(tree.mounts.by_path) for tree in self._trees]
        await anyio.to_thread.run_sync(self._check_running_sandbox, True, True)
        return planned == [set(tree.mounts.by_path) for tree in self._trees]

    def mount_later(self, mounter: Mounter) -> None:
        """For a sandbox that has just started, and that can be given more mounts while it runs."""
        for tree in self._trees:
            tree.shadows.mounter = mounter if tree.options.shadows else None
        if self._checker and self._is_shared and self._rules.hides:
            from .._protection.later_masks import LaterMasks

            workspace = self._trees[0]
            workspace.has_later_masks = True
            self._later_masks = LaterMasks(workspace, mounter.mask)

    def _separate_hard_links(self) -> None:
        if self._hard_links:
            with _explaining_disk_errors():
                notice = self._hard_links.separate()
            if notice:
                self._journal.notify(notice)

    def do_without_shadows(self, error: BaseException, mounts: list[Mount]) -> bool:
        """Returns whether a start that failed with this error is worth another try, now without shadows.

        If this program is itself in a container, the engine may not see the state directory.
        """
        if getattr(error, "code", None) != OTHER_FILESYSTEM or not any(mount.shadow for mount in mounts):
            return False
        self._uses_shadows = False
        self._journal.notify(_NO_SHADOWS)
        return True

    @property
    def exposed(self) -> str | None:
        """A path that only a mount can protect, and that the host has replaced."""
        return next((tree.exposed for tree in self._trees if tree.exposed), None)

    @property
    def replanted(self) -> str | None:
        """A protected path that no mount covers, and that a command has written again after it was put right."""
        return next((tree.originals.replanted for tree in self._trees if tree.originals.replanted), None)

    @property
    def needs_new_mounts(self) -> bool:
        return any(tree.needs_new_mounts for tree in self._trees)

    def command_starts(self) -> None:
        if self._checker and not self._may_have_run:
            self._checker.beat(True, self._last_check)
        self._may_have_run = True

    @property
    def needs_an_owner(self) -> bool:
        return self._checker is not None

    @property
    def is_unsettled(self) -> bool:
        """Whether what the last processes did has yet to be checked."""
        return self._checker is not None and self._may_have_run

    async def renew_mounts(self) -> None:
        if self._checker and self._checker.wants_renewal:
            await anyio.to_thread.run_sync(self._checker.renew_mounts)

    def needs_a_check(self, link: Link) -> bool:
        return not self._try_quick_check(is_alive=bool(link.alive), between_commands=not link.alive)

    async def check(self, link: Link, *, between_commands: bool) -> None:
        if self._try_quick_check(is_alive=bool(link.alive), between_commands=between_commands):
            return
        self._is_checking = True
        try:
            await anyio.to_thread.run_sync(self._check_running_sandbox, not link.alive, between_commands)
        finally:
            self._is_checking = False

    def _try_quick_check(self, *, is_alive: bool, between_commands: bool) -> bool:
        """Returns whether a full check is certain to find nothing. It then counts as done, and no thread is needed."""
        if self._checker is None:
            return True
        if self._later_masks and self._later_masks.is_waiting:
            return False
        began = time.time_ns()
        if self._hard_links and self._hard_links.has_work:
            return False
        if self._is_checking or not self._checker.is_quiet(between_commands=between_commands):
            return False
        self._note_check(self._checker, began, was_alive=is_alive)
        return True

    def _check_running_sandbox(self, is_idle: bool, between_commands: bool) -> None:
        checker = self._checker
        assert checker is not None
        began = time.time_ns()
        may_have_run = self._may_have_run
        with self._reporting(is_urgent=not is_idle) as findings:
            checker.check(Check(may_have_run, is_idle, between_commands, findings=findings))
        if later_masks := self._later_masks:
            with self._reporting() as findings:
                later_masks.check(Check(may_have_run, is_idle, between_commands, findings=findings))
        self._note_check(checker, began, was_alive=not is_idle)
        self._separate_hard_links()

    def _note_check(self, checker: Checker, began: int, *, was_alive: bool) -> None:
        """`was_alive` must be from before the check, since a process may write a file and end while that runs."""
        if checker.has_command_changes:
            return  # The check has left something for later, so it does not count.
        if self._may_have_run or was_alive:
            checker.beat(was_alive, began)
        self._may_have_run = was_alive
        self._last_check = began

    async def disarm(self) -> None:
        """After the last process has ended."""
        if self._checker:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(self._disarm, self._checker)

    def _disarm(self, checker: Checker) -> None:
        if self._later_masks:
            self._later_masks.close()
            self._later_masks = None
        if not self._is_armed:
            return
        began = time.time_ns()
        with self._reporting() as findings:
            checker.check(Check(may_have_run=self._may_have_run, is_final=True, findings=findings))
        self._note_check(checker, began, was_alive=False)
        with self._reporting() as findings:
            checker.disarm(Check(findings=findings))
        self._is_armed = False

    @contextmanager
    def _reporting(self, *, is_urgent: bool = False) -> Iterator[list[Finding]]:
        """Gives a list for findings, and passes them on even if the block fails.

        With `is_urgent`, a command is still running, so no result will tell the person soon.
        """
        findings: list[Finding] = []
        try:
            with _explaining_disk_errors():
                yield findings
        finally:
            if self._trees:
                self._warn(self._trees[0].discovery.warnings)
            for notice in _notices(findings):
                self._journal.notify(notice)
            if is_urgent:
                for notice in _notices([finding for finding in findings if finding.kept]):
                    self._journal.alert(notice)
            for finding in findings:
                self._journal.record("protected", path=finding.path, action=finding.action, set_aside=finding.place)

    def _warn(self, warnings: list[str]) -> None:
        """This empties the list, so that each is given once."""
        while warnings:
            self._journal.warn(warnings[0])
            self._journal.notify(warnings.pop(0))

    def close(self) -> None:
        """Blocks."""
        if self._checker:
            self._checker.close()


def _link_and_target(path: str) -> set[str]:
    """If the path is a link, a command could change either. If it is none, they are the same."""
    parent = os.path.realpath(os.path.dirname(path))
    return {os.path.join(parent, os.path.basename(path)), os.path.realpath(path)}


@contextmanager
def _explaining_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in NO_DESCRIPTORS:
            raise file_error(".", error.errno) from None
        if error.errno in NO_SPACE and not has_space(str(state_root())):
            raise BackendError(str(state_is_full())) from None
        raise BackendError(
            f"Protected paths cannot be checked: {error.strerror} ({error.filename or 'in the workspace'}). "
            f"Make room or mend the cause there and in {state_root()}; the next sandbox finishes the check."
        ) from None


def _notices(findings: list[Finding]) -> Iterator[str]:
    by_message: dict[str, list[Finding]] = {}
    for finding in findings:
        by_message.setdefault(finding.message, []).append(finding)
    for alike in by_message.values():
        if len(alike) > _MAX_NAMED_IN_A_NOTICE:  # Installing hooks writes a dozen files, which is one piece of news.
            yield _notice(alike)
        else:
            for finding in alike:
                yield _notice([finding])


def _notice(alike: list[Finding]) -> str:
    names = [repr(finding.path) for finding in alike[:_MAX_NAMED_IN_A_NOTICE]]
    subject = names[0]
    if len(alike) > 1:
        subject = f"Each of {', '.join(names)} and {len(alike) - len(names)} more"
    sentences = [f"{subject} {alike[0].message}."]
    left_in_workspace = [finding.kept for finding in alike if isinstance(finding.kept, str)]
    if left_in_workspace:
        sentences.append(f"What was there is kept at {left_in_workspace[0]}.")
    if any(isinstance(finding.kept, Held) for finding in alike):
        sentences.append("See `sandbox set-aside list`.")
        return Notice(" ".join(sentences), "held")
    return " ".join(sentences)

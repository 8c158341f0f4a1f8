"""When the guards look, what they are told of the sandbox's processes, and how their findings are passed on."""

import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import anyio
import anyio.to_thread

from .._backends.capabilities import Capabilities
from .._backends.link import Link
from .._backends.plan import OTHER_FILESYSTEM, granted_paths, narrower_grants
from .._base.errors import BackendError, PolicyError, file_error
from .._base.places import NO_SPACE, PACKAGE, has_space, is_within, state_is_full, state_root
from .._git.program import OLDEST_VERSION, find_git
from .._policy.model import SandboxPolicy, source_files
from .._protection.guards import Guards
from .._protection.later_masks import LaterMasks
from .._protection.look import Finding, Look
from .._protection.placement import Means
from .._protection.set_aside import Held
from .._protection.survey import survey_alone
from .._workspace.mounts import Mount, Mounter
from .._workspace.operations import NO_DESCRIPTORS
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from .hard_links import HardLinks
from .journal import Journal

_T = TypeVar("_T")
_NAMED_IN_A_NOTICE = 3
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
        self._policy, self._rules, self._journal = policy, rules, journal
        self._can = can
        self._shadows = can.shadows  # until an engine turns out not to see them
        self._workspace = root.path if root else os.devnull  # nothing lies below that
        self._grants = granted_paths(policy, self._workspace)
        self._is_shared = is_shared
        for mount in () if is_shared else self._shown():
            if is_within(self._workspace, mount.path) and root and (mount.kind == "writable" or rules.hides):
                raise PolicyError(f"{mount.path} holds the workspace, which would then not be private. Grant less.")
        self._guards: Guards | None = None
        self._later_masks: LaterMasks | None = None
        self._may_have_run = self._is_armed = self._is_looking = False
        self._previous_look = time.time_ns()
        self._fixed = narrower_grants(policy)
        self.gaps: list[str] = []
        own_code = self._protect_host_files({str(PACKAGE), sys.prefix}, "this program's own code")
        self._protect_host_files([*map(str, source_files(policy)), *obeyed], None)
        is_unruled = "*" in policy.filesystem.unprotect and not (rules.has_patterns or self._grants[1:])
        has_writable = not is_unruled and any(mount.kind == "writable" for mount in self._shown())
        is_guarded = self._can.confines and (has_writable or (rules.hides and is_shared)) and not self._reaches_state()
        if root and not (is_unruled or (is_guarded and is_shared)):
            self._warn(survey_alone(root, rules, own_code))
        self._links: HardLinks | None = None
        if root and is_shared and can.confines and policy.filesystem.confine and not policy.read_only:
            self._links = HardLinks(root, rules, has_mounts=can.mounts)
        if is_guarded:
            git = find_git(mount.path for mount in self._grants if self._reaches(mount.path))
            prevents = policy.filesystem.protection == "prevent"
            means = Means(self._can.mounts, self._shadows, prevents, policy.read_only, git)
            parts = self._workspace, root if is_shared else None, rules, self._shown(), means, own_code, self._fixed
            self._guards = guards = self._on_disk(Guards, *parts)
            if self._links:
                guards.each[0].tree.visitor = self._links.notice
            try:
                self._reporting(guards.open)
            except BaseException:
                self.close()
                raise
            if git is None and not policy.read_only and any(guard.git_directories() for guard in guards.each):
                self._do_without_git()
            if self._can.mounts and is_shared and guards.each[0].ignores_case:
                self.gaps.append("the workspace ignores letter case, so protected paths are restored and not mounted")

    def _do_without_git(self) -> None:
        needed = "git {}.{} or later is not on this machine's PATH".format(*OLDEST_VERSION)
        if self._can.mounts:
            self._journal.notify(f"{needed}, so repositories are read-only. Install it for commands to commit.")
        else:
            self.gaps.append(f"{needed}, so commits are not checked for protected paths, and history has no copy")

    def place_workspace(self, *, alias: str | None, view: Path | None) -> None:
        """`alias` is another path at which commands see it. `view` is the folder of a private one."""
        if self._guards:
            self._guards.surroundings.alias, self._guards.surroundings.view = alias, view

    def _shown(self) -> list[Mount]:
        """A view, or the image's directory, takes the place of a workspace that is not shared."""
        return [mount for mount in self._grants if self._is_shared or mount.path != self._workspace]

    def _reaches(self, path: str) -> str | None:
        places = (each.path for each in self._grants if each.kind == "writable" or each.path == self._workspace)
        return next((place for place in places if is_within(path, place)), None)

    def _reaches_state(self) -> bool:
        return self._policy.filesystem.confine and self._reaches(str(state_root())) is not None

    def require_out_of_reach(self, path: str, what: str, remedy: str) -> None:
        if place := self._reaches(path):
            raise PolicyError(f"{what} ({path}) lies inside {place}, where the agent could reach it. {remedy}")

    def _protect_host_files(self, paths: Iterable[str], too_large_to_copy: str | None) -> set[str]:
        inside = set()
        for given in paths:
            parent = os.path.realpath(os.path.dirname(given))
            for path in {os.path.join(parent, os.path.basename(given)), os.path.realpath(given)} - {self._workspace}:
                if is_within(path, self._workspace):
                    name = os.path.relpath(path, self._workspace)
                    inside.add(name)
                    exposed = self._rules.protect(name, fixed=True) and bool(too_large_to_copy) and self._is_shared
                else:
                    exposed = self._reaches(path) is not None
                    if exposed and self._can.mounts:
                        self._mount_read_only(path)
                if exposed and self._can.shares_hosts_view:
                    self.gaps.append(
                        f"commands can change {too_large_to_copy or 'a file that the host obeys'} in {path}"
                    )
        return inside

    def _mount_read_only(self, path: str) -> None:
        if os.path.exists(path) and not os.path.islink(path):
            self._grants = sorted({*self._grants, Mount(path, "read_only")})
        self.gaps.append(f"commands can replace {path} by renaming a directory above it")

    async def arm(self) -> list[Mount]:
        """All mounts for a new boundary, parents first."""
        return await anyio.to_thread.run_sync(self._arm)

    def _arm(self) -> list[Mount]:
        mounts = self._shown()
        if self._can.confines and self._policy.filesystem.confine:
            remedy = "Use a narrower directory, or set SANDBOX_STATE_DIR to a place outside it."
            self.require_out_of_reach(str(state_root()), "The state directory", remedy)
        if self._links and not self._guards:
            self._on_disk(self._links.notice_all)
        self._separate_links()  # before any mount is laid, since a mount goes with the file that it covers
        if guards := self._guards:
            self._finish(guards)
            self._is_armed = True
            self._reporting(lambda findings: mounts.extend(guards.arm(findings, shadows=self._shadows)))
        self._separate_links()
        by_path = {mount.path: mount for mount in mounts}
        return [by_path[path] for path in sorted(by_path)]

    def mount_later(self, mounter: Mounter) -> None:
        """For a boundary that has just started, and that can be given more mounts while it runs."""
        for guard in self._guards.each if self._guards else ():
            guard.shadows.mounter = mounter if guard.means.shadows else None
        if self._guards and self._is_shared and self._rules.hides:
            self._guards.each[0].masks_later = True
            self._later_masks = LaterMasks(self._guards.each[0], mounter.mask)

    def _separate_links(self) -> None:
        if self._links and (notice := self._on_disk(self._links.separate)):
            self._journal.notify(notice)

    def do_without_shadows(self, error: BaseException, mounts: list[Mount]) -> bool:
        """Whether a start that failed so is worth another try. This program may itself be in a container."""
        if getattr(error, "code", None) != OTHER_FILESYSTEM or not any(mount.shadow for mount in mounts):
            return False
        self._shadows = False
        self._journal.notify(_NO_SHADOWS)
        return True

    @property
    def exposed(self) -> str | None:
        """A path that only a mount can protect, and that the host has replaced."""
        return next((guard.exposed for guard in self._guards.each if guard.exposed), None) if self._guards else None

    @property
    def replanted(self) -> str | None:
        """A protected path that no mount covers, and that a command has written again after it was put right."""
        paths = (guard.originals.replanted for guard in self._guards.each) if self._guards else ()
        return next(filter(None, paths), None)

    @property
    def needs_new_mounts(self) -> bool:
        return self._guards is not None and any(guard.needs_new_mounts for guard in self._guards.each)

    def command_starts(self) -> None:
        if self._guards and not self._may_have_run:
            self._guards.beat(True, self._previous_look)
        self._may_have_run = True

    @property
    def is_unsettled(self) -> bool:
        """What the last processes did has yet to be looked at."""
        return self._guards is not None and self._may_have_run

    async def renew_mounts(self) -> None:
        if self._guards and self._guards.wants_renewal:
            await anyio.to_thread.run_sync(self._guards.renew_mounts)

    def needs_a_look(self, link: Link) -> bool:
        return not self._passes(bool(link.alive), is_boundary=not link.alive)

    async def check(self, link: Link, *, is_boundary: bool) -> None:
        if not self._passes(bool(link.alive), is_boundary=is_boundary):
            self._is_looking = True
            try:
                await anyio.to_thread.run_sync(self._look, link, not link.alive, is_boundary)
            finally:
                self._is_looking = False

    def _passes(self, is_alive: bool, *, is_boundary: bool) -> bool:
        """Whether a look would find nothing. It then counts as taken."""
        if self._guards is None:
            return True
        if self._later_masks and self._later_masks.is_waiting:
            return False
        began = time.time_ns()
        if self._links and self._links.has_work:
            return False
        if self._is_looking or not self._guards.is_quiet(is_boundary=is_boundary):
            return False
        self._looked(self._guards, began, is_alive)
        return True

    def _looked(self, guards: Guards, began: int, is_alive: bool) -> None:
        """`is_alive` was asked before the look: a process may end while it is taken."""
        if not guards.has_doubts:
            if self._may_have_run or is_alive:
                guards.beat(is_alive, began)
            self._may_have_run, self._previous_look = is_alive, began

    def _look(self, link: Link | None, is_idle: bool, is_boundary: bool) -> None:
        guards = self._guards
        assert guards is not None
        began = time.time_ns()
        look = Look(self._may_have_run, is_idle, is_boundary, is_final=link is None)
        self._reporting(lambda findings: guards.look(look), look.findings, is_urgent=not is_idle)
        if link and (later := self._later_masks):
            look.findings = []
            self._reporting(lambda findings: later.look(look), look.findings)
        self._looked(guards, began, not is_idle)
        if link:
            self._separate_links()

    async def disarm(self) -> None:
        """After the last process has ended."""
        if self._guards:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(self._finish, self._guards)

    def _finish(self, guards: Guards) -> None:
        if self._later_masks:
            self._later_masks.close()
            self._later_masks = None
        if self._is_armed:
            self._look(None, True, True)
            self._reporting(lambda findings: guards.disarm(Look(findings=findings)))
            self._is_armed = False

    def _reporting(
        self, work: Callable[[list[Finding]], None], findings: list[Finding] | None = None, *, is_urgent: bool = False
    ) -> None:
        """`is_urgent`: a command is still running, so no result will tell the person soon."""
        findings = [] if findings is None else findings
        try:
            self._on_disk(work, findings)
        finally:
            self._warn(self._guards.each[0].survey.warnings if self._guards and self._guards.each else [])
            for notice in _notices(findings):
                self._journal.notify(notice)
            for notice in _notices([each for each in findings if each.kept and is_urgent]):
                self._journal.alert(notice)
            for each in findings:
                self._journal.record("protected", path=each.path, action=each.action, set_aside=each.place)

    @staticmethod
    def _on_disk(work: Callable[..., _T], *arguments: object) -> _T:
        try:
            return work(*arguments)
        except OSError as error:
            if error.errno in NO_DESCRIPTORS:
                raise file_error(".", error.errno) from None
            if error.errno in NO_SPACE and not has_space(str(state_root())):
                raise BackendError(str(state_is_full())) from None
            raise BackendError(
                f"Protected paths cannot be checked: {error.strerror} ({error.filename or 'in the workspace'}). "
                f"Make room or mend the cause there and in {state_root()}; the next sandbox finishes the check."
            ) from None

    def _warn(self, warnings: list[str]) -> None:
        while warnings:
            self._journal.warn(warnings[0])
            self._journal.notify(warnings.pop(0))

    def close(self) -> None:
        """Blocks."""
        if self._guards:
            self._guards.close()


def _notices(findings: list[Finding]) -> Iterable[str]:
    """One for each kind of finding, since installing hooks writes a dozen files."""
    alike: dict[str, list[Finding]] = {}
    for finding in findings:
        alike.setdefault(finding.message, []).append(finding)
    groups = (part for kind in alike.values() for part in ([kind] if kind[_NAMED_IN_A_NOTICE:] else zip(kind)))
    for group in groups:
        names = [repr(each.path) for each in group[:_NAMED_IN_A_NOTICE]]
        more = f" and {len(group) - len(names)} more"
        subject = f"Each of {', '.join(names)}{more}" if len(group) > 1 else names[0]
        places = [f" What was there is kept at {each.kept}." for each in group if isinstance(each.kept, str)][:1]
        is_listed = any(isinstance(each.kept, Held) for each in group)
        yield f"{subject} {group[0].message}.{''.join(places)}{' See `sandbox set-aside list`.' if is_listed else ''}"

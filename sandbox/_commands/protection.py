"""When the guards look, and to whom they put down what they find."""

import os
import sys
import time
from collections.abc import Iterable

import anyio.to_thread

from .._backends.plan import granted_paths
from .._errors import PolicyError
from .._places import PACKAGE, is_within, state_root
from .._policy.choice import Mechanism
from .._policy.model import SandboxPolicy, source_files
from .._policy.sections import Filesystem
from .._protection.guard import Guard
from .._protection.mounts import Mount
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from .journal import Journal

# In a burst of commands the whole tree is looked at this often. A lone command gets a look before and after.
_FULL_LOOK_SECONDS = 1.0


class Protection:
    def __init__(
        self,
        policy: SandboxPolicy,
        mechanism: Mechanism,
        root: Root,
        rules: PathRules,
        journal: Journal,
        obeyed: Iterable[str],
    ) -> None:
        """`obeyed` are further host paths that the host runs or obeys, such as tool directories. Blocks."""
        self._policy, self._rules, self._journal = policy, rules, journal
        self._confined = mechanism not in ("none", "process")
        self.mounting = self._confined and mechanism != "landlock"
        self._grants = granted_paths(policy, root.path)
        self._workspace = root.path
        self._roots: list[Root] = []
        self._active = self._armed = self._look_again = False
        self._last_alive, self._last_full_look = 0, 0.0
        self.gaps: list[str] = []
        own_code = self._protect_host_files(root, {str(PACKAGE), sys.prefix}, "this program's own code")
        self._protect_host_files(root, [*map(str, source_files(policy)), *obeyed], None)
        self._guards = [Guard(root, rules, mount_only=frozenset(own_code))]
        for path, kind in self._grants:
            # The repository of a linked worktree, which the operator has granted.
            if kind == "writable" and os.path.basename(path) == ".git" and os.path.isdir(path):
                self._roots.append(Root(os.path.dirname(path)))
                self._guards.append(Guard(self._roots[-1], PathRules(Filesystem()), top=".git"))
        try:
            self._guards[0].survey.run(everywhere=rules.hides)
            self._pass_on_warnings()
        except BaseException:
            self.close()
            raise

    def require_out_of_reach(self, path: str, what: str, remedy: str) -> None:
        for place, kind in self._grants:
            if is_within(path, place) and (kind == "writable" or place == self._workspace):
                raise PolicyError(f"{what} ({path}) lies inside {place}, where the agent could reach it. {remedy}")

    def _protect_host_files(self, root: Root, paths: Iterable[str], too_large_to_copy: str | None) -> list[str]:
        inside = []
        for given in paths:
            parent = os.path.realpath(os.path.dirname(given))
            for path in {os.path.join(parent, os.path.basename(given)), os.path.realpath(given)} - {root.path}:
                exposed = False
                if is_within(path, root.path):
                    inside.append(os.path.relpath(path, root.path))
                    exposed = self._rules.protect(inside[-1]) and bool(too_large_to_copy)
                elif exposed := any(kind == "writable" and is_within(path, place) for place, kind in self._grants):
                    if self.mounting and os.path.exists(path) and not os.path.islink(path):
                        self._grants = sorted({*self._grants, Mount(path, "read_only")})
                    self.gaps += [f"commands can replace {path} by renaming a directory above it"] * self.mounting
                if exposed and self._confined and not self.mounting:
                    self.gaps.append(
                        f"commands can change {too_large_to_copy or 'a file that the host obeys'} in {path}"
                    )
        return inside

    def arm(self) -> list[Mount]:
        """All mounts for a new boundary. Blocks."""
        mounts = list(self._grants)
        if self._confined:
            if self._policy.filesystem.confine:
                remedy = "Use a narrower directory, or set SANDBOX_STATE_DIR to a place outside it."
                self.require_out_of_reach(str(state_root()), "The state directory", remedy)
            prevent = self._policy.filesystem.protection == "prevent"
            for guard in self._guards:
                read_only = self._policy.read_only and guard is self._guards[0]
                mounts += guard.arm(mounting=self.mounting, read_only=read_only, prevent=prevent)
            self._pass_on_warnings()
            self._armed, self._last_full_look, self._look_again = True, time.monotonic(), True
        return sorted(map(Mount._make, dict(mounts).items()))

    def _pass_on_warnings(self) -> None:
        warnings = self._guards[0].survey.warnings
        while warnings:
            self._journal.warn(warnings[0])
            self._journal.notify(warnings.pop(0))

    def lost_mount(self) -> str | None:
        for guard in self._guards:
            if path := guard.lost_mount():
                return path
        return None

    @property
    def needs_new_mounts(self) -> bool:
        return any(guard.needs_new_mounts for guard in self._guards)

    def command_starts(self) -> None:
        self._active = True

    async def check(self, *, alive: bool, before_command: bool = False, final: bool = False) -> None:
        """`alive` says whether a sandbox process lives now, before the look: one may end while it is taken."""
        by_sandbox, self._active = self._active, alive
        if not self._armed:
            return
        if by_sandbox:
            self._last_alive = time.time_ns()
        is_due = time.monotonic() - self._last_full_look > _FULL_LOOK_SECONDS
        everywhere = final or is_due or self._rules.has_patterns or (self._look_again and not before_command)
        self._look_again = is_due and before_command
        if final or not all(guard.is_quiet(everywhere=everywhere) for guard in self._guards):
            await anyio.to_thread.run_sync(self._look, by_sandbox, everywhere, final)
        if everywhere:
            self._last_full_look = time.monotonic()
            self._last_alive *= self._active  # all that the sandbox has done has now been seen
        self._armed = not final

    def _look(self, by_sandbox: bool, everywhere: bool, final: bool) -> None:
        violations = []
        try:
            for guard in self._guards:
                violations += guard.check(
                    by_sandbox=by_sandbox, last_alive=self._last_alive, everywhere=everywhere, distrust_stamps=final
                )
        except BaseException:
            self._active |= by_sandbox  # what is left must not pass for the operator's next time
            raise
        for violation in violations:
            self._journal.notify(str(violation))
        for violation in violations:
            self._journal.record("protected", **violation._asdict())

    def close(self) -> None:
        for guard in self._guards:
            guard.release()
        for root in self._roots:
            root.close()

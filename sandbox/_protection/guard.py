"""Keeps the protected paths of one tree as the operator left them: by mounts where it can, else by restoring."""

import os
import stat
from typing import Literal, NamedTuple

from .._errors import BackendError, FileError, PolicyError, RequestError
from .._workspace.operations import ancestors
from .._workspace.resolver import PASS, Root
from .._workspace.rules import PathRules, is_git_control
from . import git
from .copies import MAX_COPY_BYTES, Copy, names_in, put_back, read_copy, set_aside, statuses
from .finder import Finder, Found, Stamp, settled_stamp, stamp
from .mounts import Mount, plan_mounts
from .survey import Survey

_MAX_MOUNTS = 500  # each holds a descriptor
_MAX_COPIES = 10_000
_MAX_CREATED, _MAX_CREATED_BYTES = 1000, 32 << 10  # of the git files that commands may add, two a repository
_TOO_MUCH = "Protect a few whole directories, or lift some with filesystem.unprotect."


class Violation(NamedTuple):
    path: str
    action: Literal["restored", "removed"]
    set_aside: str | None

    def __str__(self) -> str:
        kept = f" What was written while the sandbox ran is kept at {self.set_aside}." if self.set_aside else ""
        return (
            f"{self.path!r} is protected (filesystem.protected, filesystem.unprotect), so it was {self.action}.{kept}"
        )


class Guard:
    def __init__(self, root: Root, rules: PathRules, *, top: str = "", mount_only: frozenset[str] = frozenset()):
        """Guards what lies below `top`. The paths in `mount_only` are too large to copy."""
        self._root, self._rules, self._mount_only = root, rules, mount_only
        self._finder = Finder(root, rules, top)
        self.survey = Survey(root, rules, self._finder, mount_only)
        self._mounting = self._restoring = False
        self._mounted: dict[str, int] = {}  # each mounted path's inode
        self._held: list[int] = []
        self._known: set[str] = set()  # the protected and hidden paths that have been seen
        self._copies: dict[str, Copy] = {}
        self._children: dict[str, set[str]] = {}  # of the copies; "" holds the outermost ones
        self._created: set[str] = set()  # by commands, and found harmless
        self._stamps: dict[str, Stamp] = {}
        self._unmasked: dict[str, int] = {}
        self._room = 4 * MAX_COPY_BYTES  # in the state directory; past it, what is set aside stays in the workspace
        self.needs_new_mounts = False

    def arm(self, *, mounting: bool, read_only: bool, prevent: bool) -> list[Mount]:
        """Take the tree as it stands, while no command runs. Returns the mounts to start with."""
        self._finder.masked = None
        found = self.survey.run(everywhere=True)
        self._mounting, self._restoring, self.needs_new_mounts = mounting, not read_only, False
        self._copies, self._children, self._stamps, self._unmasked = {}, {}, {}, {}
        self._known = found.protected | found.hidden
        modes = {path: status.st_mode for path in self._known if (status := self._status(path))}
        # A mount would follow a link, and so let the workspace choose what is mounted.
        links = {path for path, mode in modes.items() if stat.S_ISLNK(mode)}
        if prevent and not read_only and (exposed := sorted(links & found.protected)):
            raise PolicyError(
                f'{exposed[0]!r} is a link, which can only be restored, but filesystem.protection is "prevent". '
                'Replace the link, list it in filesystem.unprotect, or set protection = "restore".'
            )
        hidden = {path: stat.S_ISDIR(modes[path]) for path in (found.hidden & modes.keys()) - links}
        mounts = plan_mounts((found.protected & modes.keys()) - links, hidden, read_only=read_only) if mounting else []
        if len(mounts) > _MAX_MOUNTS:
            raise PolicyError(f"Protected and hidden paths need {len(mounts)} mounts, over {_MAX_MOUNTS}. {_TOO_MUCH}")
        self.release()
        for mount in mounts:
            # Held open so that the number is not used again: a file replaced twice would get its old one back.
            with self._root.unlocked(self._parent(mount.path)), self._root.locate(mount.path, links=False) as location:
                self._held.append(location.open(PASS | os.O_NONBLOCK))
            self._mounted[mount.path] = os.fstat(self._held[-1]).st_ino
        self._finder.masked = self._mounted
        self._reconcile_all(found, by_sandbox=False, last_alive=0)
        return [Mount(f"{self._root.path}/{path}", kind) for path, kind in mounts]

    def release(self) -> None:
        self._mounted = {}
        while self._held:
            os.close(self._held.pop())

    def lost_mount(self) -> str | None:
        """A mounted path that the host has replaced. The kernel then drops the mount, and the protection with it."""
        return next((path for path, inode in self._mounted.items() if self._inode(path) != inode), None)

    def is_quiet(self, *, everywhere: bool) -> bool:
        """Whether it is plain that nothing has changed. This is all that most commands cost."""
        if everywhere and (self._unmasked or not self._finder.is_small_and_unchanged()):
            return False
        return all(stamp(self._root, path) == known for path, known in self._stamps.items())

    def check(self, *, by_sandbox: bool, last_alive: int, everywhere: bool, distrust_stamps: bool) -> list[Violation]:
        """`by_sandbox`: a sandbox process was alive since the last check. `last_alive`: when one last was."""
        if distrust_stamps:  # a write through a shared mapping need not move any time
            self._stamps = dict.fromkeys(self._stamps)
        return self._reconcile_all(self._finder.find(everywhere=everywhere), by_sandbox, last_alive)

    def _reconcile_all(self, found: Found, by_sandbox: bool, last_alive: int) -> list[Violation]:
        violations: list[Violation] = []
        failures: list[str] = []
        previous, self._stamps = self._stamps, dict(found.near)
        for path in sorted(found.protected | found.hidden | self._children.get("", set())):
            is_new = path not in self._known
            # A distant directory is not looked at around every command, so there the time of the change decides.
            blame = self._changed_by(path, last_alive) if is_new and self._parent(path) not in previous else by_sandbox
            if path in found.hidden and path not in self._mounted:
                # A command made it, so it needs no mask until the operator puts something of their own into it.
                before, self._unmasked[path] = self._unmasked.get(path), self._fingerprint(path)
                is_new |= before is not None and before != self._unmasked[path]
            self.needs_new_mounts |= is_new and self._mounting and not blame
            is_protected = path in found.protected or path in self._copies
            if self._restoring and is_protected and path not in self._mount_only and path not in self._mounted:
                try:
                    self._reconcile(path, "", blame, previous, violations)
                except (FileError, RequestError) as error:  # one that fails must not shield the others
                    self._stamps[path] = None
                    failures.append(str(error))
                if path not in self._copies:
                    self._known.discard(path)
                    continue
            self._known.add(path)
        if failures:
            raise BackendError(f"{len(failures)} protected paths could not be put right; look at them. {failures[0]}")
        if (
            len(self._copies) > _MAX_COPIES
            or sum(len(each.content or b"") for each in self._copies.values()) > MAX_COPY_BYTES
        ):
            raise PolicyError(f"The protected paths are too large to keep copies of. Install bubblewrap. {_TOO_MUCH}")
        return violations

    def _reconcile(self, path: str, parent: str, blame: bool, previous: dict[str, Stamp], out: list[Violation]) -> None:
        if path.endswith(".sample") and is_git_control(path) and path.lower() not in self._rules.exact:
            return  # git never runs these
        if len(self._copies) > _MAX_COPIES and not blame:
            return  # the operator hears of it below
        self._stamps[path] = settled_stamp(self._root, path)
        before = self._copies.get(path)
        names: list[str] = []
        if before is None or previous.get(path) is None or previous[path] != stamp(self._root, path):
            with self._root.unlocked(self._parent(path)):
                now = self._settle(path, before, read_copy(self._root, path), blame, out)
            self._remember(path, parent, now)
            if now and stat.S_ISDIR(now.mode):
                with self._root.unlocked(path):
                    names = names_in(self._root, path)
        for child in sorted({f"{path}/{name}" for name in names} | self._children.get(path, set())):
            self._reconcile(child, path, blame, previous, out)

    def _settle(
        self, path: str, before: Copy | None, now: Copy | None, blame: bool, out: list[Violation]
    ) -> Copy | None:
        """Undo a change that the sandbox may not make. Returns what is there afterwards."""
        if now == before:
            return now
        if not blame:
            if now and now.content is None and now.mode & stat.S_IRUSR:
                raise PolicyError(
                    f"{path!r} is too large to keep a copy of, or unreadable. Install bubblewrap. {_TOO_MUCH}"
                )
            self._created.discard(path)
            return now
        if (before is None or path in self._created) and self._is_harmless(path, now):
            self._created.add(path)
            return now
        only_mode = now and before and stat.S_ISDIR(now.mode) and stat.S_ISDIR(before.mode)
        kept = self._set_aside(path) if now and not only_mode else None
        if before:
            for above in ancestors(path):
                if (obstacle := read_copy(self._root, above)) and not stat.S_ISDIR(obstacle.mode):
                    kept = self._set_aside(above)
            put_back(self._root, path, before)
        out.append(Violation(path, "restored" if before else "removed", kept))
        return before

    def _set_aside(self, path: str) -> str:
        place, self._room = set_aside(self._root, path, self._room)
        return place

    def _is_harmless(self, path: str, now: Copy | None) -> bool:
        if now is None:
            return True
        if len(now.content or b"") > _MAX_CREATED_BYTES or len(self._created) > _MAX_CREATED:
            return False
        if stat.S_ISDIR(now.mode):
            return is_git_control(path) and path.endswith("/hooks")  # what it holds is judged in turn
        return (
            stat.S_ISREG(now.mode) and now.content is not None and git.is_inert_file(path, now.content, self._root.path)
        )

    def _remember(self, path: str, parent: str, copy: Copy | None) -> None:
        siblings = self._children.setdefault(parent, set())
        if copy:
            self._copies[path] = copy
            siblings.add(path)
        else:
            self._copies.pop(path, None)
            self._stamps.pop(path, None)
            self._created.discard(path)
            siblings.discard(path)

    def _changed_by(self, path: str, last_alive: int) -> bool:
        status = self._status(path)
        return status is not None and status.st_ctime_ns <= last_alive

    def _fingerprint(self, path: str) -> int:
        return hash(tuple((status.st_ino, status.st_ctime_ns) for _, status in statuses(self._root, path)))

    def _status(self, path: str) -> os.stat_result | None:
        try:
            with self._root.unlocked(self._parent(path)), self._root.locate(path, links=False) as location:
                return location.status()
        except (FileError, RequestError):
            return None

    def _inode(self, path: str) -> int:
        try:
            return os.stat(path, dir_fd=self._root.fd, follow_symlinks=False).st_ino
        except PermissionError:
            return self._mounted.get(path, 0)  # a command has closed a parent, which moves no mount
        except OSError:
            return 0

    @staticmethod
    def _parent(path: str) -> str:
        return path.rpartition("/")[0]

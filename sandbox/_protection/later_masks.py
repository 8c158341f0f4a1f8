"""Masks the hidden files that appear in a shared workspace while processes of the sandbox are alive.

Between commands, new masks come with a restart. But an agent is one command that lasts for hours, during which the
person makes and saves secret files. Nothing says for certain who made a file, so each is masked, whoever made it.

A new file first gets a moment in which git can record it as tracked, or a quick command can finish with a file of its
own. A file that takes the place of a masked one gets none.
"""

import os
import stat
import time
from collections.abc import Callable

from .._base.birth import birth_time
from .._trees.read import status_at, unless_absent
from .._workspace.checkout import Checkout
from .._workspace.files import Access
from .._workspace.paths import ancestors, join
from .._workspace.resolver import PASS
from .check import Check, Finding
from .mount_table import is_mask
from .protected_tree import ProtectedTree

_GRACE_SECONDS = 0.25
_CHECKOUT_NANOSECONDS = 10_000_000_000  # A new clone or worktree writes its index only after all of its files.
_MAX_MASKS = 500  # A command can make hidden files without end, and each costs a mount and a descriptor.


class LaterMasks:
    def __init__(self, tree: ProtectedTree, mask: Callable[[list[str]], bool]) -> None:
        """For one running sandbox. `mask` covers absolute paths there, and returns whether it could."""
        self._tree = tree
        self._root = tree.root
        self._mask = mask
        self._ever_masked = {path for path, mount in tree.mounts.by_path.items() if is_mask(mount)}
        self._descriptors: dict[str, int] = {}  # Each masked file is kept open, so its inode's number is not reused.
        self._spared: dict[str, int] = {}  # These need no mask for as long as they have this change time.
        self._waiting_since: dict[str, float] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting_since)

    def check(self, check: Check) -> None:
        """Call this after `Checker.check`, which brings the list of hidden paths up to date."""
        for path in self._descriptors.keys() - self._tree.index.hidden:
            os.close(self._descriptors.pop(path))
        due = []
        waiting_since = {}
        for path, status in self._unmasked().items():
            first_seen = self._waiting_since.get(path, time.monotonic())
            if path in self._ever_masked:
                due.append(path)
            elif stat.S_ISLNK(status.st_mode):
                self._tree.needs_discovery = True  # That hides the link's target.
                self._spared[path] = status.st_ctime_ns
            elif check.is_idle or self._is_tracked(path):  # `MountUpkeep` sees to what appears between commands.
                self._spared[path] = status.st_ctime_ns
            elif self._may_wait(path, first_seen, check):
                waiting_since[path] = first_seen
            else:
                due.append(path)
        self._waiting_since = waiting_since
        if due:
            self._add_masks(due, check)

    def _unmasked(self) -> dict[str, os.stat_result]:
        """The hidden paths that commands can read now, and that have not been spared."""
        found = {}
        for path in sorted(self._tree.index.hidden):
            if self._tree.mounts.covers(path):
                continue
            status = status_at(self._root, path)
            if status is None or self._spared.get(path) == status.st_ctime_ns:
                continue
            if path not in self._descriptors or not os.path.samestat(status, os.fstat(self._descriptors[path])):
                found[path] = status
        return found

    def _is_tracked(self, path: str) -> bool:
        rules = self._tree.rules
        if rules.must_hide(path, False):
            return False
        access = Access(self._root, rules, read_only=True)
        for top in ("", *ancestors(path)):
            if join(top, ".git") in self._tree.index.dot_gits:
                checkout = Checkout.at(access, top)
                if checkout and checkout.tracks(path):
                    return True
        return False

    def _may_wait(self, path: str, first_seen: float, check: Check) -> bool:
        if self._is_in_new_checkout(path):
            return True
        return not check.between_commands and time.monotonic() - first_seen < _GRACE_SECONDS

    def _is_in_new_checkout(self, path: str) -> bool:
        for top in ancestors(path):
            if f"{top}/.git" in self._tree.index.dot_gits:
                made_at = birth_time(f"{top}/.git", self._root.fd) or 0
                if time.time_ns() - made_at < _CHECKOUT_NANOSECONDS:
                    return True
        return False

    def _add_masks(self, paths: list[str], check: Check) -> None:
        if not self._try_to_mask(paths):
            self._tree.exposed = paths[0]  # The sandbox is restarted, and then has the mask.
            return
        for path in paths:
            if path not in self._ever_masked:
                check.findings.append(Finding(path, "hidden", "has appeared, and is hidden from commands from now on"))
        self._ever_masked.update(paths)
        self._tree.repositories.recheck()  # A command may have staged one, and git fails on a mask.

    def _try_to_mask(self, paths: list[str]) -> bool:
        if len(self._descriptors.keys() | paths) > _MAX_MASKS:
            return False
        # Each is opened before it is masked, so that a file which replaces it in between is noticed next time.
        for path in paths:
            with unless_absent(), self._root.locate_listed(path) as location:
                fd = location.open(PASS)
                if path in self._descriptors:
                    os.close(self._descriptors[path])
                self._descriptors[path] = fd
        return self._mask([self._tree.absolute(path) for path in paths])

    def close(self) -> None:
        while self._descriptors:
            _, fd = self._descriptors.popitem()
            os.close(fd)

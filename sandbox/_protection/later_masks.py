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
from typing import TYPE_CHECKING

from .._base.birth import birth_time
from .._trees.read import status_at, unless_absent
from .._workspace.checkout import Checkout
from .._workspace.files import Access
from .._workspace.paths import ancestors, join
from .._workspace.resolver import PASS
from .look import Finding, Look

if TYPE_CHECKING:
    from .guard import Guard

GRACE_SECONDS = 0.25
_CHECKOUT_NANOSECONDS = 10_000_000_000  # A new clone or worktree writes its index only after all of its files.
_MAX_MASKS = 500


class LaterMasks:
    def __init__(self, guard: "Guard", mask: Callable[[list[str]], bool]) -> None:
        """For one running sandbox. `mask` covers absolute paths there, and returns whether it could."""
        self._guard, self._root, self._mask = guard, guard.root, mask
        self._ever_masked = {path for path, mount in guard.cover.mounts.items() if mount.kind.startswith("masked")}
        self._masked: dict[str, int] = {}  # Each is held open, so that its inode's number is not used again.
        self._spared: dict[str, int] = {}  # what a finished command made, or git tracks, with its change time
        self._first_seen: dict[str, float] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._first_seen)

    def look(self, look: Look) -> None:
        """After the guard's own look."""
        for path in self._masked.keys() - self._guard.tree.hidden:
            os.close(self._masked.pop(path))
        due, waiting = [], {}
        for path, status in self._uncovered().items():
            first_seen = self._first_seen.get(path, time.monotonic())
            if path in self._ever_masked:
                due.append(path)
            elif stat.S_ISLNK(status.st_mode):
                self._guard.needs_survey = True  # That hides the link's target.
                self._spared[path] = status.st_ctime_ns
            elif look.is_idle or self._is_tracked(path):  # The guard has seen to what appears between commands.
                self._spared[path] = status.st_ctime_ns
            elif self._is_in_new_checkout(path):
                waiting[path] = first_seen
            elif look.is_boundary or time.monotonic() - first_seen >= GRACE_SECONDS:
                due.append(path)
            else:
                waiting[path] = first_seen
        self._first_seen = waiting
        if due:
            self._cover(due, look)

    def _uncovered(self) -> dict[str, os.stat_result]:
        found = {}
        for path in sorted(self._guard.tree.hidden):
            status = None if self._guard.cover.covers(path) else status_at(self._root, path)
            if status is None or self._spared.get(path) == status.st_ctime_ns:
                continue
            if path not in self._masked or not os.path.samestat(status, os.fstat(self._masked[path])):
                found[path] = status
        return found

    def _is_tracked(self, path: str) -> bool:
        rules = self._guard.rules
        if rules.must_hide(path, False):
            return False
        access = Access(self._root, rules, read_only=True)
        tops = (top for top in ("", *ancestors(path)) if join(top, ".git") in self._guard.tree.dot_gits)
        checkouts = (Checkout.at(access, top) for top in tops)
        return any(checkout and checkout.tracks(path) for checkout in checkouts)

    def _is_in_new_checkout(self, path: str) -> bool:
        entries = self._guard.tree.dot_gits.intersection(f"{top}/.git" for top in ancestors(path))
        births = (birth_time(entry, self._root.fd) or 0 for entry in entries)
        return any(time.time_ns() - born < _CHECKOUT_NANOSECONDS for born in births)

    def _cover(self, paths: list[str], look: Look) -> None:
        is_too_many = len(self._masked.keys() | paths) > _MAX_MASKS
        for path in () if is_too_many else paths:
            with unless_absent(), self._root.reached(path) as location:
                fd = location.open(PASS)
                if path in self._masked:
                    os.close(self._masked[path])
                self._masked[path] = fd
        if is_too_many or not self._mask([f"{self._root.path}/{path}" for path in paths]):
            self._guard.exposed = paths[0]  # The sandbox is restarted, and then has the mask.
            return
        for path in paths:
            if path not in self._ever_masked:
                look.findings.append(Finding(path, "hidden", "has appeared, and is hidden from commands from now on"))
        self._ever_masked.update(paths)
        self._guard.repositories.again()  # A command may have staged one, and git fails on a mask.

    def close(self) -> None:
        while self._masked:
            os.close(self._masked.popitem()[1])

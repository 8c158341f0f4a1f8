"""The changes in shadows that wait for review. Commands go on seeing them, also in the next sandbox."""

import os

from .._base.places import state_directory
from .._trees.entry import Entry
from .._trees.watch import Watch
from .._workspace.resolver import Root
from .look import Finding, Look
from .set_aside import Held, Shelf, drop, find

WRITTEN, REMOVED = "written by a command", "removed by a command"


class Pending:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self.entries: dict[str, Held] = {}
        self._folder = Root(state_directory("set-aside"))
        # It tells when anything is set aside, accepted or dropped, by whichever process.
        self.watch = Watch(self._folder, content=False, use_kernel=True)
        self.watch.add(self._folder.fd, os.fstat(self._folder.fd), "")

    def take_news(self, *, poll: bool) -> bool:
        has_news = bool(self.watch.take(poll=poll))
        if has_news:
            self.watch.add(self._folder.fd, os.fstat(self._folder.fd), "")
        return has_news

    def resume(self) -> None:
        self.entries = self._shelf.shown()

    def hold(self, path: str, copy: Entry | None, message: str, look: Look, reason: str | None = None) -> None:
        """It takes the place of the command's earlier version, of which the person has heard already."""
        try:
            held = self._shelf.keep(path, copy, reason or (WRITTEN if copy else REMOVED))
        except OSError as error:
            look.findings.append(Finding(path, "held", f"{message}. No copy could be kept ({error.strerror})"))
            return
        if not (look.may_have_run and not look.is_boundary and path in self.entries):
            look.findings.append(Finding(path, "held", message, held))
        self.settle(path)
        self._shelf.show(held)
        self.entries[path] = held

    def settle(self, path: str) -> None:
        """The host has this version now, or a command has given it up. What may be the person's stays on the list."""
        held = self.leave(path)
        if held and held.reason in (WRITTEN, REMOVED):
            drop(held)

    def leave(self, path: str) -> Held | None:
        """Commands no longer see it, and it stays on the list."""
        if held := self.entries.pop(path, None):
            self._shelf.hide(path)
        return held

    def decided(self) -> list[str]:
        """The paths whose change the person has accepted or dropped. They are forgotten here."""
        paths = [path for path, held in self.entries.items() if find(held.label, path) is None]
        for path in paths:
            self.leave(path)
        return paths

    def close(self) -> None:
        self.watch.close()
        self._folder.close()

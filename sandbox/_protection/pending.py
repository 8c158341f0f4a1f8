"""The changes in shadows that wait for review. Commands go on seeing them, also in the next sandbox."""

import os

from .._base.places import state_directory
from .._trees.entry import Entry
from .._trees.watch import Watch
from .._workspace.resolver import Root
from .check import Check, Finding
from .set_aside import Held, HeldChanges, drop, find

WRITTEN = "written by a command"
REMOVED = "removed by a command"
# A change in a shadow is set aside when its command ends, since it may not be final before that. But a command can last
# for hours and its owner can be killed, so no change waits longer than this.
MAX_UNHELD_SECONDS = 1.0


class PendingChanges:
    def __init__(self, held_changes: HeldChanges) -> None:
        self._held_changes = held_changes
        self.by_path: dict[str, Held] = {}
        self._folder = Root(state_directory("set-aside"))
        # It reports when anything is set aside, accepted or dropped, by whichever process.
        self.watch = Watch(self._folder, content=False, use_kernel=True)
        self._watch_folder()

    def _watch_folder(self) -> None:
        self.watch.add(self._folder.fd, os.fstat(self._folder.fd), "")

    def take_news(self, *, poll: bool) -> bool:
        """Whether the list of held changes may have changed since the last call."""
        has_changes = bool(self.watch.take(poll=poll))
        if has_changes:
            self._watch_folder()
        return has_changes

    def resume(self) -> None:
        """Take over what commands saw in earlier sandboxes."""
        self.by_path = self._held_changes.shown()

    def hold(self, path: str, entry: Entry | None, message: str, check: Check, reason: str | None = None) -> None:
        """Set a command's version aside, in the place of its earlier one."""
        if reason is None:
            reason = WRITTEN if entry else REMOVED
        try:
            held = self._held_changes.keep(path, entry, reason)
        except OSError as error:
            check.findings.append(Finding(path, "held", f"{message}. No copy could be kept ({error.strerror})"))
            return
        # A command that keeps on rewriting a file must not flood the person with notices.
        is_repeat = check.may_have_run and not check.between_commands and path in self.by_path
        if not is_repeat:
            check.findings.append(Finding(path, "held", message, held))
        self.withdraw(path)
        self._held_changes.show(held)
        self.by_path[path] = held

    def withdraw(self, path: str) -> None:
        """The host has this version now, or a command has given it up. What may be the person's stays on the list."""
        held = self.stop_showing(path)
        if held and held.reason in (WRITTEN, REMOVED):
            drop(held)

    def stop_showing(self, path: str) -> Held | None:
        """Commands no longer see the change, but it stays on the list."""
        held = self.by_path.pop(path, None)
        if held:
            self._held_changes.hide(path)
        return held

    def take_decided(self) -> list[str]:
        """Forget and return the paths whose change the person has accepted or dropped."""
        paths = [path for path, held in self.by_path.items() if find(held.label, path) is None]
        for path in paths:
            self.stop_showing(path)
        return paths

    def close(self) -> None:
        self.watch.close()
        self._folder.close()

"""What one tree's git directories need beside their protected files: a record of who commits, and a spare."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from .._base.errors import FileError
from .._workspace.operations import tree as walk
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from .authorship import WITHOUT_REFERENCES, Authorship
from .copies import Copy, is_below, put, read_copy, status_of, statuses, unless_absent
from .cover import Cover
from .git_shadow import SPARE_PREFIX, GitShadow
from .judge import Judge
from .look import Finding, Look
from .originals import PROTECTED, Originals
from .session import remove
from .set_aside import HARMLESS_PREFIX, Shelf
from .spare import Spare
from .tracker import Tracker
from .watch import Watch


class Repositories:
    def __init__(
        self, root: Root, rules: PathRules, judge: Judge, originals: Originals, shelf: Shelf, cover: Cover
    ) -> None:
        self._root, self._rules, self._judge = root, rules, judge
        self._originals, self._shelf, self._cover = originals, shelf, cover
        self._trackers: dict[str, Tracker] = {}  # of those that have no shadow
        self._news: list[tuple[str, bytes, int]] = []
        self._spares: dict[str, Spare] = {}

    @property
    def watches(self) -> list[Watch]:
        return [each.watch for each in self._trackers.values()] + [each.watch for each in self._spares.values()]

    def introduce(self, authorship: Authorship, look: Look) -> None:
        """Tell it the references that are there. Those that may be the sandbox's come second."""
        path = os.path.relpath(authorship.directory, self._root.path)
        if old := self._trackers.pop(path, None):
            old.watch.close()
        self._news += self._read([f"{path}/{name}" for name in authorship.references()])
        self.tell(look, is_new=True)
        self.follow(path)

    def follow(self, path: str) -> None:
        """Unless a shadow does."""
        if self._cover.covers(path):
            if old := self._trackers.pop(path, None):
                old.watch.close()
        elif path not in self._trackers:
            skipped = {f"{path}/{name}" for name in WITHOUT_REFERENCES}
            tracker = Tracker(self._root, lambda each: each in skipped or each.endswith(".lock"), use_kernel=True)
            tracker.follow(path)
            self._trackers[path] = tracker

    def read(self, *, poll: bool) -> None:
        for tracker in self._trackers.values():
            self._news += self._read(list(tracker.refresh(poll=poll)))

    def _read(self, paths: list[str]) -> list[tuple[str, bytes, int]]:
        found = []
        for path in paths:
            copy = read_copy(self._root, path) if self._judge.listener(f"{self._root.path}/{path}") else None
            if copy and copy.text and (status := status_of(self._root, path)):
                found.append((path, copy.text, status.st_ctime_ns))
        return found

    def tell(self, look: Look, *, is_new: bool = False) -> None:
        news = [(look.doubts(None if is_new else at, is_new=True), path, content) for path, content, at in self._news]
        for by_sandbox, path, content in sorted(news, key=lambda each: each[0]):
            if listener := self._judge.listener(f"{self._root.path}/{path}"):
                listener(content, by_sandbox=by_sandbox)
        self._judge.ledger.write()
        self._news.clear()

    def keep_spare(self, path: str, folder: Path) -> None:
        with unless_absent():
            git = self._root.below(path)
            directory = folder / f"spare-{os.urandom(4).hex()}"
            if os.fstat(git.fd).st_dev != folder.stat().st_dev:  # no link can lead there, but a shadow hides this
                if path not in self._cover.shadows:
                    git.close()
                    return
                for name in os.listdir(git.fd):
                    if name.startswith(SPARE_PREFIX) and not (folder.parent / name[len(SPARE_PREFIX) :]).exists():
                        remove(Path(git.path, name))
                directory = Path(git.path, SPARE_PREFIX + folder.name)

            def skips(name: str) -> bool:
                return name.startswith(SPARE_PREFIX) or self._rules.is_git_control(f"{path}/{name}")

            try:
                self._spares[path] = Spare(git, directory, skips, use_kernel=True)
            except BaseException:
                git.close()
                raise
            self._spares[path].update(poll=True)
            self._remember_controls(path)

    def _remember_controls(self, path: str) -> None:
        """A look in the middle of `rm -rf` may let them go before the loss is plain."""
        if path not in self._cover.shadows:
            copies = self._originals.copies
            self._spares[path].controls |= {name: copy for name, copy in copies.items() if is_below(name, path)}

    def move(self, old: str, new: str) -> None:
        if old in self._spares:
            self._spares[new] = self._spares.pop(old)

    def mend(self, look: Look, *, poll: bool) -> set[str]:
        """Bring back the repositories that a command has deleted. Returns those that must wait for that."""
        waiting = set()
        for path, spare in list(self._spares.items()):
            shadow = self._cover.shadows.get(path)
            spare.is_suspect |= look.may_have_run and (spare.is_needed or bool(shadow and shadow.is_wrecked))
            if not spare.is_suspect:
                spare.update(poll=poll)
                self._remember_controls(path)
                if look.is_idle and not spare.is_needed:
                    spare.let_go()
            elif not look.is_boundary:
                waiting.add(path)
            elif isinstance(shadow, GitShadow):
                spare.bring_back()
                shadow.start_over()
                look.findings.append(Finding(path, "restored", f"{PROTECTED}, so its history was brought back"))
            else:
                self._keep_whole(path, self._spares.pop(path), look)
        return waiting

    def _keep_whole(self, path: str, spare: Spare, look: Look) -> None:
        """Without a shadow it may have been the person, and another repository may be in its place."""
        with suppress(OSError, FileError):
            kept = Root(spare.directory)
            for name, copy in sorted(spare.controls.items()):
                put(kept, name[len(path) + 1 :], copy)
            kept.close()
        held = self._shelf.keep_directory(path, str(spare.directory), "yours, deleted while a command ran")
        look.findings.append(Finding(path, "kept", "was deleted while a command ran, and its history is kept", held))
        spare.close()

    def is_inert(self, git_directory: str) -> bool:
        """Whether nothing that git would run is in a directory that the rules do not know yet."""
        for name in ("config", "config.worktree"):
            copy = read_copy(self._root, f"{git_directory}/{name}") or Copy(stat.S_IFREG)
            directory = f"{self._root.path}/{git_directory}"
            if copy.text is None or not self._judge.is_inert_configuration(directory, copy.text):
                return False
        others = [*statuses(self._root, f"{git_directory}/hooks"), *statuses(self._root, f"{git_directory}/commondir")]
        is_empty = all(path.endswith(".sample") or stat.S_ISDIR(status.st_mode) for path, status in others)
        return is_empty and self._rules.inside_git(git_directory) is None

    def disarm_below(self, top: str, since: int, look: Look) -> None:
        """Where it is too deep to follow, a new repository gets a name that git does not look for."""
        with unless_absent(), self._root.reached(top) as location:
            for parent, name, _, status in walk(location.require_parent(), location.name, "", unlock=True):
                if name.lower() in (".git", "head") and status.st_ctime_ns >= since:
                    os.rename(name, HARMLESS_PREFIX + os.urandom(6).hex(), src_dir_fd=parent, dst_dir_fd=parent)
                    message = f"is too deep to be checked, so a {name} below it is now named {HARMLESS_PREFIX}…"
                    look.findings.append(Finding(f"{top[:100]}…", "removed", message))

    def drop_spares(self, path: str = "") -> None:
        for each in [each for each in self._spares if is_below(each, path)]:
            self._spares.pop(each).close()

    def close(self) -> None:
        self.drop_spares()
        while self._trackers:
            self._trackers.popitem()[1].watch.close()

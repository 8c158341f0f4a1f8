"""A repository that commands use directly: under Landlock, on a shared claim, or because one of them made it.

Commands are then a plain second user of git, and all protection comes after the write. A mirror in the state directory
has a copy of the objects, and the references as they were last accepted. The gate reads the mirror, so git still never
runs where a command can write. What it refuses is taken back, and history that a command destroys is put back.
"""

import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from ..._git import config
from ..._git.config import Setting
from ..._git.program import GitError, lines
from ..._trees.entry import Entry
from ..._trees.read import load
from ..._trees.walk import statuses
from ..._trees.watch import Watch
from ..._trees.write import write_path
from ..._workspace.paths import join
from ..._workspace.resolver import Root
from ..look import Finding, Look
from ..set_aside import Shelf, some
from .directory import OBJECT_ID, SYMBOLIC, DamagedError, GitDirectory, LockedError, References, Stashed, packed
from .gate import Standing
from .holding import held_commits, keeper
from .host import DELETED, OURS, STASH, HostRepository, heads_of
from .index import changes, entries_of, index_info
from .objects import copy_files, object_files, store_of
from .references import holds_work, is_head, is_id
from .repository import Surroundings
from .stash import ids_of, write_stash
from .unfinished import State, commits_in, read_state
from .worktrees import work_tree_of

_COMPARED_BYTES = 1 << 20
_AUTOSTASHES = ("MERGE_AUTOSTASH", "rebase-merge/autostash")
_MAX_INDEX_BYTES = 1 << 30
_MAX_REPLACED = 1000
_COMMIT = re.compile(rf"\b{OBJECT_ID}\b")


class InPlace:
    def __init__(
        self, program: str, files: GitDirectory, mirror: Root, shelf: Shelf, trees: Surroundings, *, is_sandboxs: bool
    ) -> None:
        """`is_sandboxs`: a command made it. The ledger then notes which protected files its commits bring.

        Those commits stay, unless it is the workspace's own repository. There they are taken back when the command has
        ended, since a clone would fail if that happened halfway.
        """
        self.watches = [Watch(files.root, content=True, use_kernel=True)]
        self._files = GitDirectory(files.root, files.prefix, self.watches[0])
        self._mirror, self._shelf, self._trees, self._is_sandboxs = GitDirectory(mirror), shelf, trees, is_sandboxs
        self._make_mirror()
        self._host = HostRepository(program, self._mirror)
        self._work_trees: dict[str, str] = {}
        self._gate = trees.gate_for(self._host, files.path, self._work_trees.values)
        self._accepted: References = {}
        self._stash: list[Stashed] = []
        self._indexes: dict[str, bytes] = {}  # the listing of each, once a command may have changed it
        self._copied = set(object_files(store_of(self._mirror)))
        self._controls: dict[str, Entry] = {}
        self._unfinished: dict[str, State] = {}  # of each checkout, as it was last accepted
        self._logged: dict[str, set[str]] = {}  # the commits in the log of each checkout's HEAD
        self._waits_for_the_end = False  # Something is taken back only when no git can be at work on it.
        self._ever_named: References = {}  # `rm -rf .git` takes the references away one after another.
        # It is held open, or a new repository in its place could get the same number.
        self._directory = files.root.below(files.prefix) if files.entries() else None
        self._inode = self._directory and os.fstat(self._directory.fd).st_ino
        self._is_due = self._looks_damaged = False
        self.is_unchecked = True

    def _make_mirror(self) -> None:
        own = config.parse_leniently(self._files.read("config") or b"")
        settings = [each for each in own if each.key == "extensions.objectformat"]
        for folder in ("refs", "objects/pack"):
            self._mirror.make_folder(folder)
        self._mirror.write("config", config.render([Setting("core", None, "repositoryformatversion", "1"), *settings]))
        self._mirror.write("HEAD", f"{SYMBOLIC}refs/heads/main\n".encode())

    def is_due(self, *, is_boundary: bool) -> bool:
        return self._is_due or ((self._looks_damaged or self._waits_for_the_end) and is_boundary)

    def begin(self, *, is_new: bool) -> None:
        present = set(object_files(store_of(self._files)))
        for name in self._copied - present:
            self._mirror.remove(f"objects/{name}")
        self._copied &= present
        self._is_due = True
        if not is_new:
            self.check(Look(), poll=True)

    def finish(self, until: int, look: Look) -> None:
        """For a killed owner. A reference whose file changed after `until` is the person's."""
        self._accepted = self._mirror.references()
        self._stash = self._files.stash() if self._accepted.get(STASH) == self._files.reference(STASH) else []
        with suppress(DamagedError):
            for name, value in self._files.references().items():
                status = self._files.status(name) or self._files.status("packed-refs")
                if status and status.st_ctime_ns > until:
                    self._accepted[name] = value
        self._is_due = True
        self.check(look, poll=True)

    def check(self, look: Look, *, poll: bool) -> bool:
        """Returns False once the repository has gone."""
        news = self.watches[0].take(poll=poll)
        if not (news or self.is_due(is_boundary=look.is_boundary)):
            self.is_unchecked = not look.is_idle
            return True
        self._is_due = False
        status = self._files.status("")
        if not status or status.st_ino != self._inode or "HEAD" not in self._files.entries():
            return self._mourn(look)
        try:
            self._check(news, look)
        except (LockedError, DamagedError, GitError):  # git is at work there, and its next step is news again.
            self._looks_damaged |= look.may_have_run
        self.is_unchecked = not look.is_idle
        return True

    def _check(self, news: dict[str, set[str] | None], look: Look) -> None:
        linked = [f"worktrees/{name}" for name in self._files.folders("worktrees")]
        found = {name: work_tree_of(self._files, name, self._files.path) for name in linked}
        found[""] = self._trees.work_tree_of(self._files.path)
        self._work_trees.clear()
        self._work_trees.update({name: work_tree for name, work_tree in found.items() if work_tree})
        references, stash = self._files.references() | heads_of(self._files, ["", *linked]), self._files.stash()
        is_doubted = look.may_have_run or self._looks_damaged or self._waits_for_the_end
        self._keep_objects(news, references, look, is_doubted=is_doubted)
        is_judged = is_doubted and not self._files.entries().get("reftable")
        takes_back = not self._is_sandboxs or (self._files.prefix == ".git" and look.is_boundary)
        self._waits_for_the_end = is_doubted and not look.is_boundary
        if is_judged:
            self._gate.hear(self._accepted, ids_of(self._stash))
            self._judge_references(references, stash, look, takes_back=takes_back)
        if is_doubted and not takes_back and self._files.prefix == ".git":
            return
        for name in self._work_trees:
            self._check_index(name, look, is_doubted=is_doubted and takes_back)
        self._gate.hear(references, ids_of(stash))
        for name in self._work_trees if not self._waits_for_the_end else ():
            self._check_unfinished(name, look, is_doubted=is_judged and takes_back)
            self._check_log(name, is_doubted=is_judged and takes_back)
        self._accepted, self._stash = references, stash
        named = {name: value for name, value in references.items() if name.startswith("refs/") and is_id(value)}
        self._mirror.write("packed-refs", packed(named))
        self._ever_named |= named
        self._remember_controls()

    def _keep_objects(
        self, news: dict[str, set[str] | None], references: References, look: Look, *, is_doubted: bool
    ) -> None:
        theirs, ours = self._files.below("objects"), store_of(self._mirror)
        listed = list(object_files(theirs))
        copy_files(theirs, ours, (name for name in listed if name not in self._copied))
        gone = self._copied.difference(listed)
        touched = {join(folder, name) for folder, names in news.items() for name in names or ()}
        spoilt = {name for name in self._copied - gone if theirs.at(name) in touched and _differs(theirs, ours, name)}
        self._copied.update(listed)
        if is_doubted and (gone or spoilt) and not look.is_boundary:
            self._looks_damaged = True  # It may be `git gc`, halfway.
            copy_files(ours, theirs, spoilt)
            return
        self._looks_damaged = False
        if is_doubted and (spoilt or (gone and not self._is_whole(listed, references))):
            copy_files(ours, theirs, sorted(gone | spoilt, key=lambda name: name.endswith(".idx")))
            message = "lost objects while a command ran, and its history was brought back from a copy"
            look.findings.append(Finding(self._files.prefix, "restored", message))
        else:
            self._copied -= gone  # Their copies stay until the next opening, for what was deleted with them.

    def _is_whole(self, present: list[str], references: References) -> bool:
        """Whether these files have all that the references lead to, or once did. git is shown our copies."""
        with tempfile.TemporaryDirectory(dir=self._mirror.root.path) as store:
            for name in present:
                Path(store, name).parent.mkdir(exist_ok=True)
                with suppress(FileNotFoundError):
                    os.link(f"{self._mirror.path}/objects/{name}", Path(store, name))
            named = (*references.items(), *self._accepted.items())
            tips = {value for name, value in named if is_id(value) and "ORIG_HEAD" not in name}
            tips |= {*ids_of(self._stash), *self._host.resolve(self._replaced())}
            self._mirror.write("shallow", self._files.read("shallow"))
            try:
                variables = {"GIT_OBJECT_DIRECTORY": store}
                self._host.git.read("rev-list", "--objects", "--quiet", "--stdin", stdin=lines(tips), env=variables)
            except GitError:
                return False
        return True

    def _judge_references(self, references: References, stash: list[Stashed], look: Look, *, takes_back: bool) -> None:
        """What is taken back is also changed in `references` and `stash`. To read them again would let more slip in."""
        self._mirror.write("shallow", self._files.read("shallow"))
        moved = {
            name: value
            for name, value in references.items()
            if is_id(value) and value != self._accepted.get(name) and name != STASH and not name.startswith(OURS)
        }
        # `git stash pop` also takes a commit that only the reference names, and not its log.
        in_the_stash = {*ids_of(stash), references.get(STASH, "")}
        known = {*ids_of(self._stash), self._accepted.get(STASH, "")}
        stashed = set(filter(is_id, in_the_stash - known))
        autostashes = {name: value for name in _AUTOSTASHES if is_id(value := self._files.reference(name))}
        commits = self._host.resolve({*moved.values(), *stashed, *filter(None, autostashes.values())}, "^{commit}")
        verdict = self._gate.judge(set(commits.values()))
        refused = {value: verdict.refused[commit] for value, commit in commits.items() if commit in verdict.refused}
        for change in verdict.new if self._is_sandboxs else ():
            if change.after:
                self._gate.taint(change.path, change.after)
        if not takes_back:
            return
        for name, value in moved.items():
            if value in refused:
                old = self._accepted.get(name)
                start = self._gate.passing_part(verdict, name, old if is_id(old) else None, commits[value])
                self._take_back(name, start or old, refused[value], references, look)
        for name, autostash in autostashes.items():
            if autostash and autostash in refused:
                self._hold(STASH, None, autostash, refused[autostash], look)
                self._files.remove(name)
        if held := stashed & refused.keys():
            for value in held:
                self._hold(STASH, None, value, refused[value], look)
            kept = [each for each in stash if each.id not in held]
            if kept:
                write_stash(self._files, stash, kept, self._host.no_object)
            elif STASH in references:
                self._files.delete({STASH: references[STASH]})
            stash[:] = kept
            references.pop(STASH, None)
            references |= {STASH: kept[-1].id} if kept else {}
        deleted = {name: value for name, value in self._accepted.items() if name not in references and holds_work(name)}
        deleted |= {f"stash {each.id[:7]}": each.id for each in self._stash if each.id not in ids_of(stash)}
        for name in filter(holds_work, moved.keys() & references.keys()):
            old = self._accepted.get(name, "")
            if is_id(old) and not is_head(name) and not self._host.is_ancestor(old, references[name]):
                deleted[name] = old
        for name, value in deleted.items():
            if is_id(value):
                self._remember(name, value)

    def _take_back(self, name: str, old: str | None, paths: set[str], references: References, look: Look) -> None:
        value = references.pop(name)
        if old is None:
            self._files.delete({name: value})
        else:
            self._files.move(name, value, old)
            references[name] = old
        if holds_work(name) or name.startswith("refs/"):
            self._hold(name, old if is_id(old) else None, value, paths, look)

    def _hold(self, name: str, old: str | None, value: str, paths: set[str], look: Look) -> None:
        held = self._shelf.keep_commit(self._files.path, name, old, value, paths)
        self._files.move(keeper(held), None, value)
        look.findings.append(held_commits(held, "They were taken back, and wait for review"))

    def _replaced(self) -> list[str]:
        """The commits that commands have left with no name. They cannot clear this list, as they can git's logs."""
        return os.fsdecode(self._mirror.read("replaced") or b"").split()

    def _remember(self, name: str, value: str) -> None:
        self._mirror.write("replaced", lines([*self._replaced(), value][-_MAX_REPLACED:]))
        old = self._files.reference(DELETED)
        self._files.move(DELETED, old, value)
        line = f"{old or self._host.no_object} {value} Sandbox <sandbox@localhost> {int(time.time())} +0000"
        self._files.write(f"logs/{DELETED}", self._files.log(DELETED) + os.fsencode(f"{line}\tdeleted {name}\n"))

    def _refused_among(self, names: set[str]) -> set[str]:
        commits = self._host.resolve(names, "^{commit}")
        verdict = self._gate.judge(set(commits.values()))
        return {name for name, commit in commits.items() if commit in verdict.refused}

    def _check_unfinished(self, checkout: str, look: Look, *, is_doubted: bool) -> None:
        """To continue a rebase, or to abort it, would bring back a commit that was taken back."""
        directory = self._files.below(checkout)
        state = read_state(directory)
        if is_doubted and state != self._unfinished.get(checkout, {}):
            has_patches = any(name.startswith("rebase-apply/") for name in state)  # The gate knows only commits.
            if has_patches or self._refused_among(commits_in(state)):
                message = "is part of an unfinished merge or rebase that could change protected files, and is set aside"
                for path in sorted({directory.at(name.partition("/")[0]) for name in state}):
                    kept = self._shelf.take(path, "changed while a command ran")
                    look.findings.append(Finding(path, "removed", message, kept))
                state = {}
        self._unfinished[checkout] = state

    def _check_log(self, checkout: str, *, is_doubted: bool) -> None:
        """`git checkout -` goes back to where the log says that HEAD was."""
        name = join(checkout, "logs/HEAD")
        log = os.fsdecode(self._files.read(name, _MAX_INDEX_BYTES) or b"")
        logged = set(_COMMIT.findall(log))
        if is_doubted and (refused := self._refused_among(logged - self._logged.get(checkout, set()))):
            kept = [line for line in log.split("\n")[:-1] if refused.isdisjoint(_COMMIT.findall(line))]
            self._files.write(name, lines(kept))
            logged -= refused
        self._logged[checkout] = logged

    def _check_index(self, checkout: str, look: Look, *, is_doubted: bool) -> None:
        """The mirror has a copy of the index as it was last accepted."""
        name = join(checkout, "index")
        content, before = self._files.read(name, _MAX_INDEX_BYTES), self._mirror.read(name, _MAX_INDEX_BYTES)
        if content is None or content == before:
            return
        if is_doubted:
            old = self._indexes.get(name) or (self._listing(name) if before else b"")
            self._mirror.write("next", content)
            self._indexes[name] = new = self._listing("next")
            if refused := self._refused(old, new):
                info = index_info(entries_of(old.split(b"\0"), refused), self._host.no_object)
                self._on("next", "update-index", "-z", "--index-info", stdin=info)
                with self._files.locked(name) as file:
                    if self._files.read(name, _MAX_INDEX_BYTES) != content:
                        self._indexes[name] = old
                        raise LockedError(name)
                    file.write(content := self._mirror.read("next", _MAX_INDEX_BYTES) or b"")
                del self._indexes[name]
                message = f"had changes to {some(refused)} staged, which the policy protects, so they were unstaged"
                look.findings.append(Finding(self._files.at(name), "restored", message))
        else:
            self._indexes.pop(name, None)
        self._mirror.write(name, content)

    def _refused(self, old: bytes, new: bytes) -> set[str]:
        protected = {path: stages for path, stages in changes(old, new).items() if self._gate.protects(path)}
        versions = ((path, blob) for path, stages in protected.items() for blob in stages.values())
        return {path for path, blob in versions if self._gate.standing(path, blob) is Standing.NEW}

    def _listing(self, name: str) -> bytes:
        return self._on(name, "ls-files", "--stage", "-z")

    def _on(self, name: str, *arguments: str, stdin: bytes = b"") -> bytes:
        return self._host.git.read(*arguments, stdin=stdin, env={"GIT_INDEX_FILE": f"{self._mirror.path}/{name}"})

    def _remember_controls(self) -> None:
        """With these, the mirror is a whole repository. They are kept in memory, where git cannot obey them."""
        tops = (self._files.at(name) for name in ("config", "HEAD", "hooks", "reftable", "logs/refs/stash"))
        paths = [path for top in tops for path, _ in statuses(self._files.root, top) if not path.endswith(".sample")]
        found = {path[len(self._files.prefix) + 1 :]: load(self._files.root, path) for path in paths}
        self._controls |= {name: copy for name, copy in found.items() if copy}

    def _mourn(self, look: Look) -> bool:
        """It may have been the person who deleted it, and another repository may be in its place."""
        self._looks_damaged |= look.may_have_run
        if self._looks_damaged and not look.is_boundary:
            return True
        self.is_unchecked = False
        if self._looks_damaged and self._ever_named and not self._is_sandboxs:
            self._mirror.write("packed-refs", packed(self._ever_named))
            for name, copy in sorted(self._controls.items()):
                if not copy.is_directory:
                    self._mirror.remove(name)
                write_path(self._mirror.root, name, copy)
            reason = "yours, deleted while a command ran"
            held = self._shelf.keep_directory(self._files.prefix, self._mirror.path, reason)
            message = "was deleted while a command ran, and its history is kept"
            look.findings.append(Finding(self._files.prefix, "kept", message, held))
        return False

    def close(self) -> None:
        self.watches[0].close()
        if self._directory:
            self._directory.close()


def _differs(theirs: GitDirectory, ours: GitDirectory, name: str) -> bool:
    """git renews the time of an object that it would have written again, so an event alone shows nothing."""
    sides = []
    for directory in (theirs, ours):
        if (file := directory.open(name)) is None:
            return directory is theirs
        with file:
            sides.append((os.fstat(file.fileno()).st_size, file.read(_COMPARED_BYTES)))
    return sides[0] != sides[1]

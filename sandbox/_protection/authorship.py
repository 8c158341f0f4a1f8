"""Whether a version of a protected file is the person's, going by a repository's history."""

import itertools
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from .._git import index, merge
from .._git.layout import Layout, Repository
from .._git.objects import TREE_MODE, Commit, Listing, Objects
from .._workspace.operations import ancestors, join
from .._workspace.rules import PathRules, names_commits
from .commits import Commits
from .copies import Copy
from .ledger import EVERYWHERE, Ledger

_SEARCHED_COMMITS, _MERGED_VERSIONS = 5_000, 16
_MAX_TREES, _MAX_REFERENCES = 5_000, 200_000
_LOG_BYTES = 64 << 10  # of the person's reflogs, from the end
WITHOUT_REFERENCES = ("objects", "lfs", "annex", "modules", "hooks", "rr-cache")


class Blob(NamedTuple):
    mode: int  # as git stores it
    id: bytes

    def key(self, path: str) -> bytes:
        return b"%o %s %s" % (self.mode, self.id.hex().encode(), os.fsencode(path))


def git_mode(mode: int) -> int:
    if stat.S_ISREG(mode):
        return 0o100755 if mode & stat.S_IXUSR else 0o100644
    return stat.S_IFMT(mode)


def scope_of(common_directory: str) -> str:
    """Stays the same when a repository is renamed."""
    with suppress(OSError):
        return str(os.stat(common_directory).st_ino)
    return "gone"


class Authorship:
    """Of one repository with all its work trees. Paths are from the top of a work tree."""

    def __init__(
        self,
        layout: Layout,
        repository: Repository,
        ledger: Ledger,
        rules: PathRules,
        on_host: Callable[[str], Iterator[Copy]],
    ) -> None:
        """`on_host` gives what the person has at a path now. `rules` say what is protected at the top."""
        self._disk, self._ledger, self._on_host = layout.disk, ledger, on_host
        self.rules, self.directory = rules, repository.common_directory
        self.objects = Objects(layout.disk, f"{self.directory}/objects", repository.hash_size)
        self._scope, self._began = scope_of(self.directory), time.time()
        self.commits = Commits(self.objects, ledger, self._scope)
        self._lookups: dict[tuple[bytes, str], tuple[int, bytes] | None] = {}
        self._derived: dict[str, list[Blob]] = {}

    def start_over(self, tips: list[bytes], began: float) -> None:
        self.commits, self._began = Commits(self.objects, self._ledger, self._scope), began
        self.commits.add_tips(tips)

    def references(self) -> Iterator[str]:
        """The files of the git directory that name commits."""
        paths = [name for name in self._disk.names(self.directory) if name not in WITHOUT_REFERENCES]
        for path in itertools.islice(paths, _MAX_REFERENCES):  # it grows as it is read
            if not os.path.islink(full := f"{self.directory}/{path}"):
                paths += [f"{path}/{name}" for name in self._disk.names(full)]
                if names_commits(path):
                    yield path

    def saw(self, path: str, content: bytes, *, by_sandbox: bool) -> None:
        """Take note of a file of the git directory. What a sandbox wrote must come here before it goes to the host."""
        self.objects.forget()
        if names_commits(path) and not by_sandbox:
            self.commits.add_tips(self.commits.named_in(content[-_LOG_BYTES:] if "logs/" in path else content))
        elif names_commits(path):
            for commit in self.commits.claim(self.commits.named_in(content), self._began):
                self._taint_what_is_new_in(commit)
        elif by_sandbox:
            tops = {each.partition("/")[0] for each in self.rules.exact}
            with suppress(ValueError):  # git would refuse it too
                for entry in index.entries(content, self.objects.hash_size):
                    if entry.path.partition("/")[0].lower() in tops and self.rules.is_protected(entry.path, False):
                        self._taint(entry.path, Blob(git_mode(entry.mode), entry.id), self._scope)

    def _taint_what_is_new_in(self, commit: Commit) -> None:
        parents = [parent.tree for name in commit.parents[:8] if (parent := self.objects.commit(name))]
        pending = [("", commit.tree, parents)]
        for count, (directory, tree, before) in enumerate(pending):  # it grows as it is read
            if count > _MAX_TREES or (listing := self.objects.tree(tree)) is None:
                self.commits.give_up_on(commit)
                return
            olds: list[Listing] = [self.objects.tree(each) or {} for each in before]
            for name, entry in listing.items():
                if any(old.get(name) == entry for old in olds):
                    continue
                path, is_tree = join(directory, name), entry[0] == TREE_MODE
                if is_tree and (self.rules.is_on_the_way(path) or self.rules.is_protected(path, True)):
                    pending.append((path, entry[1], [old[name][1] for old in olds if name in old]))
                elif not is_tree and self.rules.is_protected(path, False):
                    self._taint(path, Blob(git_mode(entry[0]), entry[1]), self.commits.scope_of(commit, self._began))

    def _taint(self, path: str, blob: Blob, scope: str) -> None:
        if not any(blob in self._blobs(each) for each in self._on_host(path)) and not self._trusts(path, blob):
            self._ledger.add(scope, "tainted", blob.key(path))

    def _blobs(self, copy: Copy) -> list[Blob]:
        """As it is, and as git stores it where line ends are converted."""
        contents = () if copy.content is None else (copy.content, copy.content.replace(b"\r\n", b"\n"))
        is_uniform = contents and contents[1].replace(b"\n", b"\r\n") == contents[0]
        return [Blob(git_mode(copy.mode), self.objects.id_of(each)) for each in contents[: 2 if is_uniform else 1]]

    def is_tainted(self, path: str, copy: Copy) -> bool:
        return self._ledger.exists and any(self._is_tainted(path, blob) for blob in self._blobs(copy))

    def _is_tainted(self, path: str, blob: Blob) -> bool:
        key = blob.key(path)
        is_marked = any(self._ledger.has(scope, "tainted", key) for scope in (self._scope, EVERYWHERE))
        return is_marked and not self._ledger.has(self._scope, "approved", key)

    def approve(self, path: str, copy: Copy) -> None:
        for blob in self._blobs(copy):
            self._approve(path, blob)

    def _approve(self, path: str, blob: Blob) -> None:
        self._ledger.add(self._scope, "approved", blob.key(path))
        if blob not in self._derived.setdefault(path, []):
            self._derived[path] = [blob, *self._derived[path]][:_MERGED_VERSIONS]

    def note_brought(self, path: str, copy: Copy) -> None:
        """A command has checked this out where the person had no file, so it may take it away again."""
        if self.rules.inside_git(path) is None:
            self._ledger.add(self._scope, "brought", self._blobs(copy)[0].key(path))

    def was_brought(self, path: str, copy: Copy) -> bool:
        return self._ledger.has(self._scope, "brought", self._blobs(copy)[0].key(path))

    def is_stored(self, copy: Copy) -> bool:
        self.objects.forget()
        return any(self.objects.read(blob.id) for blob in self._blobs(copy))

    def trusts(self, path: str, copy: Copy) -> bool:
        self.objects.forget()
        return any(self._trusts(path, blob, copy.content) for blob in self._blobs(copy))

    def _trusts(self, path: str, blob: Blob, content: bytes | None = None) -> bool:
        if self._ledger.has(self._scope, "approved", blob.key(path)):
            return True
        if self._is_tainted(path, blob):
            return False
        stored = self.objects.blob(blob.id)
        if stored is not None and blob in self._versions(path):
            return True
        if self._is_merged(path, blob, content if stored is None else stored):
            self._approve(path, blob)
            return True
        return False

    def comes_and_goes(self, path: str) -> bool:
        """Whether some of the person's commits have this path, and some do not."""
        seen = set()
        for blob in self._versions(path):
            seen.add(blob is None)
            if len(seen) == 2:
                return True
        return False

    def _versions(self, path: str) -> Iterator[Blob | None]:
        """What each of the person's commits has there, if it did not come from a sandbox."""
        for commit in self.commits.persons(_SEARCHED_COMMITS):
            entry: tuple[int, bytes] | None = (TREE_MODE, commit.tree)
            with suppress(LookupError):
                for step in ancestors(f"{path}/"):
                    entry = self._lookup(entry[1], step.rpartition("/")[2]) if entry and entry[0] == TREE_MODE else None
                blob = entry and Blob(git_mode(entry[0]), entry[1])
                if blob is None or not self._is_tainted(path, blob):
                    yield blob

    def _lookup(self, tree: bytes, name: str) -> tuple[int, bytes] | None:
        if (tree, name) not in self._lookups:
            if (listing := self.objects.tree(tree)) is None:
                raise LookupError
            if len(self._lookups) > 40 * _SEARCHED_COMMITS:
                self._lookups.clear()
            self._lookups[tree, name] = listing.get(name)
        return self._lookups[tree, name]

    def _is_merged(self, path: str, blob: Blob, content: bytes | None) -> bool:
        """Whether a merge, rebase or cherry-pick would make this of versions that are the person's."""
        if content is None or content.count(b"\n") > merge.MAX_LINES or not stat.S_ISREG(blob.mode):
            return False
        committed = itertools.islice(self._versions(path), _SEARCHED_COMMITS // 10)
        recent = [*dict.fromkeys(filter(None, committed))][:_MERGED_VERSIONS]
        known = [*self._derived.get(path, ()), *recent]
        found = [self.objects.blob(each.id) for each in known if each.mode == blob.mode]
        found += [each.text for each in self._on_host(path) if git_mode(each.mode) == blob.mode]
        texts = {text for text in found if text is not None and text.count(b"\n") <= merge.MAX_LINES}
        lines = {line for text in texts for line in text.splitlines(keepends=True)}
        if not lines.issuperset(content.splitlines(keepends=True)):
            return False
        for base in texts:
            sides = [merge.edits(base, text) for text in texts - {base}]
            if any(merge.merged(base, *pair) == content for pair in itertools.combinations(sides, 2)):
                return True
        return False

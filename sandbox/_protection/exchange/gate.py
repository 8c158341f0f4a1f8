"""The gate: which commits and index entries would bring new content to a protected path.

The host's history holds only what the person made, fetched or accepted. So a version of a protected file is theirs if
that history has it, or their work tree, and no record of authors is needed.
"""

import hashlib
import itertools
import stat
from collections.abc import Callable, Collection, Iterable
from enum import Enum
from typing import NamedTuple

from ..._git import merge
from ..._git.program import GitError, lines
from ..._trees.entry import Entry
from ..._trees.read import MAX_LOADED_BYTES
from ..ledger import Ledger
from .changes import SUBMODULE, Blob, Change, changes_in
from .directory import SYMBOLIC, References
from .host import OURS, HostRepository
from .lookalikes import Lookalikes

_PLAIN_FILE = 0o100644
_SEARCHED_COMMITS = 5_000
_SEARCHED_TIPS = 300
_MERGED_VERSIONS = 16
_MAX_NAMED_PATHS = 50  # With more, it is quicker to have git list every change than to match each against them all.
_MAX_MERGED_BYTES = 1 << 20


class Standing(Enum):
    CURRENT = "in the person's work tree, at the tip of one of their branches, or a clean merge of their versions"
    OLD = "only further back in their history"
    NEW = "nowhere"


class Verdict(NamedTuple):
    refused: dict[str, set[str]]  # for each commit, the protected paths that it or a new ancestor changes
    parents: dict[str, list[str]]  # of the commits that are new to the host's history
    old: set[str]  # the paths to which an old version comes back
    new: list[Change]  # what is refused


class Gate:
    """Of one repository. Paths are from the top of a work tree."""

    def __init__(
        self,
        host: HostRepository,
        ledger: Ledger,
        protects: Callable[[str], bool],
        on_host: Callable[[str], Iterable[Entry | None]],
        scope: str,
        names: Callable[[], Collection[str]],
    ) -> None:
        """`on_host` gives what the person has at a protected path now, in each work tree. `scope` is the ledger's.

        `names` gives the paths that are protected by name.
        """
        self.host, self._ledger, self._protects, self._on_host = host, ledger, protects, on_host
        self._scope, self._names = scope, names
        self._lookalikes = Lookalikes(host, protects)
        self.submodule_has: Callable[[str, str], bool] = lambda path, commit: False
        self.tips: set[str] = set()  # what the host's references name now
        self._accepted: set[str] = set()  # what they have ever named, while this gate was open
        self._persons_tips: dict[str, str] = {}  # by name, as the person last left them
        self._at_tips: dict[str, set[str | None]] = {}
        self._in_history: dict[str, list[Blob | None]] = {}
        self._derived: dict[str, list[Blob]] = {}

    def hear(self, references: References, stash: Iterable[str], moved_by_us: Collection[str] = ()) -> None:
        """Take note of the host's references. `moved_by_us` have the value that a command gave them."""
        named = {
            name: value
            for name, value in references.items()
            if value and not value.startswith(SYMBOLIC) and not name.startswith(OURS) and "ORIG_HEAD" not in name
        }
        self.tips = {*named.values(), *stash}
        if not self.tips <= self._accepted:
            self._accepted |= self.tips
            self._in_history.clear()
        persons = {name: value for name, value in named.items() if name not in moved_by_us}
        if not persons.items() <= self._persons_tips.items():
            self._persons_tips |= persons
            self._at_tips.clear()

    def protects(self, path: str) -> bool:
        # With a HEAD, a folder can be a bare repository, whose configuration git obeys when it is run there.
        return self._protects(path) or path.rpartition("/")[2] == "HEAD"

    def contains(self, commit: str) -> bool:
        try:
            return bool(self.host.resolve([commit], "^{commit}")) and not self._new_commits([commit])
        except GitError:
            return False

    def judge(self, commits: Collection[str]) -> Verdict:
        """The host must have these commits' objects. A tag stands for its commit."""
        parents = self._new_commits(commits) if commits else {}
        all_changes = list(changes_in(self.host, parents, []))
        changes = [each for each in all_changes if self.protects(each.path)]
        self.prepare({each.path for each in changes})
        refused: dict[str, set[str]] = {}
        standings = {change: self.standing(change.path, change.after) for change in changes}
        new = []
        for change, standing in standings.items():
            if standing is Standing.NEW:
                new.append(change)
                refused.setdefault(change.commit, set()).add(change.path)
        if parents:
            self._lookalikes.learn(self._searched_tips(), self._names())
            for change in self._lookalikes.among(parents, all_changes):
                refused.setdefault(change.commit, set()).add(change.path)
        for commit, its_parents in parents.items():  # Parents come first.
            for parent in its_parents:
                if parent in refused:
                    refused[commit] = refused.get(commit, set()) | refused[parent]
        latest = {change.path: standing for change, standing in standings.items() if change.commit not in refused}
        old = {path for path, standing in latest.items() if standing is Standing.OLD}
        return Verdict(refused, parents, old, new)

    def passing_part(self, verdict: Verdict, name: str, old: str | None, commit: str) -> str | None:
        """How far a branch can move towards a refused commit, if at all: to the last that passes, by first parents."""
        while commit in verdict.refused:
            if not verdict.parents[commit]:
                return None
            commit = verdict.parents[commit][0]
        only_adds = old is None or (commit != old and self.host.is_ancestor(old, commit))
        return commit if name.startswith("refs/heads/") and only_adds else None

    def _new_commits(self, commits: Collection[str]) -> dict[str, list[str]]:
        return self._walk(commits, "^", "--topo-order", "--reverse")

    def _walk(self, commits: Collection[str], sign: str, *options: str) -> dict[str, list[str]]:
        """From the commits and from the accepted tips, which a `sign` of "^" leaves out."""
        revisions = lines([*commits, *(sign + tip for tip in self._accepted)])
        try:
            listing = self.host.git.read(
                "rev-list", "--parents", "--ignore-missing", *options, "--stdin", stdin=revisions
            )
        except GitError:
            if self._accepted == self.tips:
                raise
            self._accepted = set(self.tips)  # The person may have deleted a branch, and pruned a part of it.
            return self._walk(commits, sign, *options)
        rows = (row.split() for row in listing.decode().splitlines())
        return {commit: parents for commit, *parents in rows}

    def standing(self, path: str, blob: Blob | None, content: bytes | None = None) -> Standing:
        """Of one version of a path. None is its absence. `content` is for a version that is not stored."""
        on_host = list(self._on_host(path))
        if blob is None and None in on_host:
            return Standing.CURRENT
        if blob and any(blob in self.blobs_of(copy) for copy in on_host if copy):
            return Standing.CURRENT
        if blob and self.is_tainted(path, blob):
            return Standing.NEW
        if blob in self._derived.get(path, ()):
            return Standing.CURRENT
        if blob and blob.mode == SUBMODULE and self.submodule_has(path, blob.id):
            return Standing.CURRENT
        self._read_tips({path})
        is_at_a_tip = (blob and blob.id) in self._at_tips[path]
        # The tips tell only of content. Whether a file may be run is taken from the work tree, or from the history.
        modes = {_PLAIN_FILE, *(git_mode(copy.mode) for copy in on_host if copy)}
        if is_at_a_tip and (blob is None or blob.mode in modes):
            return Standing.CURRENT
        self._read_history({path})
        if blob in self._in_history[path]:
            return Standing.CURRENT if is_at_a_tip else Standing.OLD
        if blob and self._ledger.has(self._scope, "approved", blob.key(path)):
            return Standing.CURRENT
        if blob and self._is_merged(path, blob, content):
            self.approve(path, blob)
            return Standing.CURRENT
        return Standing.NEW

    def prepare(self, paths: set[str]) -> None:
        """Ask git about many paths at once, rather than about each in turn."""
        if len(paths) > _MAX_NAMED_PATHS:
            self._read_tips(paths)
            self._read_history(paths)

    def _searched_tips(self) -> list[str]:
        names = sorted(self._persons_tips, key=lambda name: not name.startswith(("refs/heads/", "HEAD")))
        return list(dict.fromkeys(self._persons_tips[name] for name in names))[:_SEARCHED_TIPS]

    def _read_tips(self, paths: set[str]) -> None:
        paths, tips = paths - self._at_tips.keys(), self._searched_tips()
        asked = [path for path in paths if "\n" not in path]
        found = self.host.resolve(f"{tip}:{path}" for path in asked for tip in tips)
        for path in paths:
            self._at_tips[path] = {found.get(f"{tip}:{path}") for tip in tips}

    def _read_history(self, paths: set[str]) -> None:
        if not (paths := paths - self._in_history.keys()):
            return
        commits = self._walk([], "", f"--max-count={_SEARCHED_COMMITS}") if self._accepted else {}
        versions: dict[str, list[Blob | None]] = {path: [] for path in paths}
        for change in changes_in(self.host, commits, paths if len(paths) <= _MAX_NAMED_PATHS else []):
            if change.path in versions and not self._ledger.has(self._scope, "unread", bytes.fromhex(change.commit)):
                versions[change.path].append(change.after)
                if commits[change.commit]:
                    versions[change.path].append(change.before)
        self._in_history |= versions

    def _is_merged(self, path: str, blob: Blob, content: bytes | None) -> bool:
        """Whether a merge, rebase or cherry-pick would make this of versions that are the person's."""
        content = content_of(self.host, blob, _MAX_MERGED_BYTES) if content is None else content
        if content is None or content.count(b"\n") > merge.MAX_LINES or not stat.S_ISREG(blob.mode):
            return False
        committed = [each for each in self._in_history[path] if each and not self.is_tainted(path, each)]
        known = [*self._derived.get(path, ()), *list(dict.fromkeys(committed))[:_MERGED_VERSIONS]]
        found = [content_of(self.host, each, _MAX_MERGED_BYTES) for each in known if each.mode == blob.mode]
        found += [copy.text for copy in self._on_host(path) if copy and git_mode(copy.mode) == blob.mode]
        texts = {text for text in found if text is not None and text.count(b"\n") <= merge.MAX_LINES}
        known_lines = {line for text in texts for line in text.splitlines(keepends=True)}
        if not known_lines.issuperset(content.splitlines(keepends=True)):
            return False
        for base in texts:
            sides = [merge.edits(base, text) for text in texts - {base}]
            if any(merge.merged(base, *pair) == content for pair in itertools.combinations(sides, 2)):
                return True
        return False

    def blobs_of(self, copy: Entry) -> list[Blob]:
        return blobs_of(copy, self.host.object_format)

    def is_committed(self, path: str, blob: Blob) -> bool:
        self._read_tips({path})
        if blob.id not in self._at_tips[path]:
            self._read_history({path})
        return blob.id in self._at_tips[path] or blob in self._in_history[path]

    def standing_of_file(self, path: str, copy: Entry | None) -> Standing:
        if copy is None:
            return self.standing(path, None)
        blobs = self.blobs_of(copy)
        found = [self.standing(path, blob, None if blob != blobs[0] else copy.content) for blob in reversed(blobs)]
        return next((each for each in found if each is not Standing.NEW), Standing.NEW)

    def is_stored(self, copy: Entry) -> bool:
        return bool(self.host.resolve(blob.id for blob in self.blobs_of(copy)))

    def approve(self, path: str, blob: Blob) -> None:
        self._ledger.add(self._scope, "approved", blob.key(path))
        if blob not in self._derived.setdefault(path, []):
            self._derived[path] = [blob, *self._derived[path]][:_MERGED_VERSIONS]

    def note_brought(self, path: str, copy: Entry) -> None:
        """A command has checked this out where the person had no file, so it may take it away again."""
        for blob in self.blobs_of(copy):
            self._ledger.add(self._scope, "brought", blob.key(path))

    def was_brought(self, path: str, copy: Entry) -> bool:
        return any(self._ledger.has(self._scope, "brought", blob.key(path)) for blob in self.blobs_of(copy))

    def taint(self, path: str, blob: Blob) -> None:
        self._ledger.add(self._scope, "tainted", blob.key(path))

    def is_tainted(self, path: str, blob: Blob) -> bool:
        return self._ledger.is_tainted(self._scope, blob.key(path))


def content_of(host: HostRepository, blob: Blob, limit: int) -> bytes | None:
    try:
        if int(host.git.read("cat-file", "-s", blob.id)) > limit:
            return None
        return host.git.read("cat-file", "blob", blob.id)
    except GitError:
        return None


def as_a_file(host: HostRepository, blob: Blob, *, has_crlf: bool) -> Entry:
    """No filter runs. `has_crlf`: git converted the line ends of the version before."""
    content = content_of(host, blob, MAX_LOADED_BYTES)
    if content is None:
        return Entry(blob.mode, unsaved=str(blob))
    if stat.S_ISLNK(blob.mode):
        return Entry.of(blob.mode | 0o777, content)
    if content and has_crlf and b"\r" not in content:
        content = content.replace(b"\n", b"\r\n")
    return Entry.of(blob.mode, content)


def blobs_of(copy: Entry, algorithm: str) -> list[Blob]:
    """A file as it is, and as git stores it where line ends are converted."""
    if copy.content is None or copy.is_directory:
        return []
    contents = [copy.content]
    converted = copy.content.replace(b"\r\n", b"\n")
    if converted != copy.content and converted.replace(b"\n", b"\r\n") == copy.content:
        contents.append(converted)
    hashes = (hashlib.new(algorithm, b"blob %d\0%s" % (len(each), each)) for each in contents)
    return [Blob(git_mode(copy.mode), each.hexdigest()) for each in hashes]


def git_mode(mode: int) -> int:
    if stat.S_ISREG(mode):
        return 0o100755 if mode & stat.S_IXUSR else _PLAIN_FILE
    return stat.S_IFMT(mode)

"""The gate: which commits and index entries would bring new content to a protected path.

The host's history holds only what the person made, fetched or accepted. So a version of a protected file is theirs if
that history or their work tree has it, and no record of authors is needed. `Gate.provenance` answers that question for
one version. `Gate.check` asks it of everything that new commits change.

The ledger holds the few facts that a history cannot tell, such as a version that a command committed where no gate
could hold it. The gate only answers questions: it changes no repository.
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
from .changes import SUBMODULE, Blob, FileDiff, changes_in
from .directory import SYMBOLIC, References
from .host import OURS, HostRepository
from .renames import RenameDetector

_PLAIN_FILE = 0o100644
_EXECUTABLE_FILE = 0o100755
# These bound the time that one question takes. A version that lies beyond them counts as new, and is held.
_SEARCHED_COMMITS = 5_000
_SEARCHED_TIPS = 300
_MERGED_VERSIONS = 16
_MAX_MERGED_BYTES = 1 << 20
# With more paths, it is quicker to have git list every change than to match each against them all.
_MAX_NAMED_PATHS = 50

Parents = dict[str, list[str]]  # each commit's parents


class Provenance(Enum):
    """Where the person has a version of a protected file."""

    CURRENT = "in the person's work tree, at the tip of one of their branches, or a clean merge of their versions"
    OLD = "only further back in their history"
    NEW = "nowhere"


class Verdict(NamedTuple):
    refused: dict[str, set[str]]  # for each commit, the paths for which it or a new ancestor is refused
    parents: Parents  # of the commits that are new to the host's history
    reverted_paths: set[str]  # those to which a passing commit brings back an old version
    new_versions: list[FileDiff]  # the changes to protected paths that were refused


class Gate:
    """The gate of one repository. Paths are from the top of a work tree."""

    def __init__(
        self,
        host: HostRepository,
        ledger: Ledger,
        protects: Callable[[str], bool],
        on_host: Callable[[str], Iterable[Entry | None]],
        scope: str,
        names: Callable[[], Collection[str]],
    ) -> None:
        """`on_host` gives what the person has at a protected path now, in each work tree.

        `scope` names this repository in the ledger. `names` gives the paths that are protected by name.
        """
        self.host = host
        self._ledger = ledger
        self._protects = protects
        self._on_host = on_host
        self._scope = scope
        self._names = names
        self._renames = RenameDetector(host, protects)
        # Whether the history of the submodule at a path has a commit. The exchange sets this.
        self.submodule_has: Callable[[str, str], bool] = lambda path, commit: False
        self.tips: set[str] = set()  # what the host's references name now
        self._accepted_tips: set[str] = set()  # what they have ever named, while this gate was open
        self._persons_tips: dict[str, str] = {}  # by name, as the person last left them
        # What git has said about each protected path. None stands for the file's absence.
        self._ids_at_tips: dict[str, set[str | None]] = {}
        self._versions_in_history: dict[str, list[Blob | None]] = {}
        self._approved_versions: dict[str, list[Blob]] = {}  # the newest first

    def set_references(
        self, references: References, stash: Iterable[str], moved_by_commands: Collection[str] = ()
    ) -> None:
        """Tell the gate what the host's references are now.

        Those in `moved_by_commands` have a value that a command gave them. If they counted as the person's tips, a
        command could make an old version current by pointing a branch at it.
        """
        named = {name: value for name, value in references.items() if _is_tip(name, value)}
        self.tips = {*named.values(), *stash}
        if not self.tips <= self._accepted_tips:
            self._accepted_tips |= self.tips
            self._versions_in_history.clear()
        persons = {name: value for name, value in named.items() if name not in moved_by_commands}
        if not persons.items() <= self._persons_tips.items():
            self._persons_tips |= persons
            self._ids_at_tips.clear()

    def protects(self, path: str) -> bool:
        # With a HEAD, a folder can be a bare repository, whose configuration git obeys when it is run there.
        return self._protects(path) or path.rpartition("/")[2] == "HEAD"

    def contains(self, commit: str) -> bool:
        """Whether the host's history has the commit. To have its object is not enough, since held commits do."""
        try:
            if not self.host.resolve([commit], "^{commit}"):
                return False
            return not self._new_commits([commit])
        except GitError:
            return False

    def check(self, commits: Collection[str]) -> Verdict:
        """Decide about these commits and their new ancestors, whose objects the host must have.

        A tag stands for its commit.
        """
        parents = self._new_commits(commits) if commits else {}
        diffs = list(changes_in(self.host, parents, []))
        protected = [diff for diff in diffs if self.protects(diff.path)]
        self.prefetch({diff.path for diff in protected})
        provenances = {diff: self.provenance(diff.path, diff.after) for diff in protected}

        new_versions = [diff for diff, found in provenances.items() if found is Provenance.NEW]
        renames = self._possible_renames(parents, diffs)
        refused = _refused_commits([*new_versions, *renames], parents)

        # Older commits come first, so the last change to each path decides.
        latest = {diff.path: found for diff, found in provenances.items() if diff.commit not in refused}
        reverted_paths = {path for path, found in latest.items() if found is Provenance.OLD}
        return Verdict(refused, parents, reverted_paths, new_versions)

    def _possible_renames(self, parents: Parents, diffs: list[FileDiff]) -> list[FileDiff]:
        if not parents:
            return []
        self._renames.add_tips(self._searched_tips(), self._names())
        return list(self._renames.possible_renames(parents, diffs))

    def last_passing_commit(self, verdict: Verdict, name: str, old: str | None, commit: str) -> str | None:
        """How far the reference `name` can move from `old` towards a refused commit, by first parents.

        Returns None if it must stay where it is. Only a branch moves part of the way, and only forward.
        """
        while commit in verdict.refused:
            if not verdict.parents[commit]:
                return None
            commit = verdict.parents[commit][0]
        if not name.startswith("refs/heads/") or commit == old:
            return None
        if old is None or self.host.is_ancestor(old, commit):
            return commit
        return None

    def _new_commits(self, commits: Collection[str]) -> Parents:
        """The commits and their ancestors that the host's history lacks, with parents before their children."""
        return self._rev_list(commits, "^", "--topo-order", "--reverse")

    def _rev_list(self, commits: Collection[str], tip_prefix: str, *options: str) -> Parents:
        """Walk from the commits and from the accepted tips. A `tip_prefix` of "^" leaves out the tips' history."""
        revisions = lines([*commits, *(tip_prefix + tip for tip in self._accepted_tips)])
        try:
            listing = self.host.git.read(
                "rev-list", "--parents", "--ignore-missing", *options, "--stdin", stdin=revisions
            )
        except GitError:
            if self._accepted_tips == self.tips:
                raise
            # The person may have deleted a branch, and pruned a part of it.
            self._accepted_tips = set(self.tips)
            return self._rev_list(commits, tip_prefix, *options)
        rows = (row.split() for row in listing.decode().splitlines())
        return {commit: parents for commit, *parents in rows}

    def provenance(self, path: str, blob: Blob | None, content: bytes | None = None) -> Provenance:
        """Where the person has this version of a path. A `blob` of None is the file's absence.

        `content` is for a version that git does not store. The questions that start no git come first.
        """
        if blob is None:
            return self._provenance_of_absence(path)
        entries = [entry for entry in self._on_host(path) if entry]
        if any(blob in self.blobs_of(entry) for entry in entries):
            return Provenance.CURRENT
        # A command put a tainted version into the history, so to find it there would show nothing.
        if self.is_tainted(path, blob):
            return Provenance.NEW
        if blob in self._approved_versions.get(path, ()):
            return Provenance.CURRENT
        if blob.mode == SUBMODULE and self.submodule_has(path, blob.id):
            return Provenance.CURRENT

        # The tips tell only of content. A command could add the executable bit, so an unusual mode must be found
        # in the work tree or in the history.
        is_at_a_tip = blob.id in self._at_tips(path)
        known_modes = {_PLAIN_FILE, *(git_mode(entry.mode) for entry in entries)}
        if is_at_a_tip and blob.mode in known_modes:
            return Provenance.CURRENT
        if blob in self._in_history(path):
            return Provenance.CURRENT if is_at_a_tip else Provenance.OLD

        if self._ledger.has(self._scope, "approved", blob.key(path)):
            return Provenance.CURRENT
        if self._is_clean_merge(path, blob, content):
            self.approve(path, blob)
            return Provenance.CURRENT
        return Provenance.NEW

    def _provenance_of_absence(self, path: str) -> Provenance:
        """To delete a protected file can switch off a check, so that is a version like any other."""
        if None in self._on_host(path) or None in self._at_tips(path):
            return Provenance.CURRENT
        if None in self._in_history(path):
            return Provenance.OLD
        return Provenance.NEW

    def provenance_of_file(self, path: str, entry: Entry | None) -> Provenance:
        """The same for a file in a work tree, where git may have converted the line ends."""
        if entry is None:
            return self.provenance(path, None)
        blobs = self.blobs_of(entry)
        if not blobs:
            return Provenance.NEW
        unconverted, *converted = blobs
        found = [self.provenance(path, blob) for blob in converted]
        found.append(self.provenance(path, unconverted, entry.content))
        return next((each for each in found if each is not Provenance.NEW), Provenance.NEW)

    def prefetch(self, paths: set[str]) -> None:
        """If there are many paths, ask git about all of them now, rather than about each in turn."""
        if len(paths) > _MAX_NAMED_PATHS:
            self._read_tips(paths)
            self._read_history(paths)

    def _at_tips(self, path: str) -> set[str | None]:
        self._read_tips({path})
        return self._ids_at_tips[path]

    def _in_history(self, path: str) -> list[Blob | None]:
        self._read_history({path})
        return self._versions_in_history[path]

    def _searched_tips(self) -> list[str]:
        """Branches come first, so that thousands of tags cannot crowd them out."""
        names = sorted(self._persons_tips, key=lambda name: not name.startswith(("refs/heads/", "HEAD")))
        distinct = dict.fromkeys(self._persons_tips[name] for name in names)
        return list(distinct)[:_SEARCHED_TIPS]

    def _read_tips(self, paths: set[str]) -> None:
        unread = paths - self._ids_at_tips.keys()
        tips = self._searched_tips()
        # git reads one name a line, so a line break in a path would shift the answers for the others.
        asked = [path for path in unread if "\n" not in path]
        found = self.host.resolve(f"{tip}:{path}" for path in asked for tip in tips)
        for path in unread:
            self._ids_at_tips[path] = {found.get(f"{tip}:{path}") for tip in tips}

    def _read_history(self, paths: set[str]) -> None:
        unread = paths - self._versions_in_history.keys()
        if not unread:
            return
        parents: Parents = {}
        if self._accepted_tips:
            parents = self._rev_list([], "", f"--max-count={_SEARCHED_COMMITS}")
        pathspec = unread if len(unread) <= _MAX_NAMED_PATHS else set()
        versions: dict[str, list[Blob | None]] = {path: [] for path in unread}
        for diff in changes_in(self.host, parents, pathspec):
            if diff.path not in unread:
                continue
            if self._ledger.has(self._scope, "unread", bytes.fromhex(diff.commit)):
                continue  # A command made this commit, and no gate has read it.
            versions[diff.path].append(diff.after)
            if parents[diff.commit]:  # The person never had the absence that comes before a root commit.
                versions[diff.path].append(diff.before)
        self._versions_in_history |= versions

    def _is_clean_merge(self, path: str, blob: Blob, content: bytes | None) -> bool:
        """Whether a merge, rebase or cherry-pick would make this version out of versions that are the person's."""
        if content is None:
            content = content_of(self.host, blob, _MAX_MERGED_BYTES)
        if content is None or not _is_short(content) or not stat.S_ISREG(blob.mode):
            return False
        texts = self._persons_texts(path, blob.mode)
        # A merge invents no line. This saves trying every base with every pair of sides.
        known_lines = {line for text in texts for line in text.splitlines(keepends=True)}
        if not known_lines.issuperset(content.splitlines(keepends=True)):
            return False
        for base in texts:
            sides = [merge.edits(base, text) for text in texts - {base}]
            for ours, theirs in itertools.combinations(sides, 2):
                if merge.merged(base, ours, theirs) == content:
                    return True
        return False

    def _persons_texts(self, path: str, mode: int) -> set[bytes]:
        """The person's newest versions of a path that have this mode, and that are small enough to merge."""
        committed = [blob for blob in self._in_history(path) if blob and not self.is_tainted(path, blob)]
        newest = list(dict.fromkeys(committed))[:_MERGED_VERSIONS]
        blobs = [*self._approved_versions.get(path, ()), *newest]
        texts = [content_of(self.host, blob, _MAX_MERGED_BYTES) for blob in blobs if blob.mode == mode]
        texts += [entry.text for entry in self._on_host(path) if entry and git_mode(entry.mode) == mode]
        return {text for text in texts if text is not None and _is_short(text)}

    def blobs_of(self, entry: Entry) -> list[Blob]:
        return blobs_of(entry, self.host.object_format)

    def is_committed(self, path: str, blob: Blob) -> bool:
        """Whether a commit of the host's has this content at the path, so that git can bring it back."""
        return blob.id in self._at_tips(path) or blob in self._in_history(path)

    def is_stored(self, entry: Entry) -> bool:
        """Whether the host has an object with this file's content."""
        return bool(self.host.resolve(blob.id for blob in self.blobs_of(entry)))

    def approve(self, path: str, blob: Blob) -> None:
        """Count a version as the person's, although no commit of theirs may have it."""
        self._ledger.add(self._scope, "approved", blob.key(path))
        approved = self._approved_versions.get(path, [])
        if blob not in approved:
            self._approved_versions[path] = [blob, *approved][:_MERGED_VERSIONS]

    def note_brought(self, path: str, entry: Entry) -> None:
        """Note that a command has checked this file out. A command may then also take it away again."""
        for blob in self.blobs_of(entry):
            self._ledger.add(self._scope, "brought", blob.key(path))

    def was_brought(self, path: str, entry: Entry) -> bool:
        keys = (blob.key(path) for blob in self.blobs_of(entry))
        return any(self._ledger.has(self._scope, "brought", key) for key in keys)

    def taint(self, path: str, blob: Blob) -> None:
        """Note that a command put this version into the history, where it must not pass for the person's."""
        self._ledger.add(self._scope, "tainted", blob.key(path))

    def is_tainted(self, path: str, blob: Blob) -> bool:
        return self._ledger.is_tainted(self._scope, blob.key(path))


def _is_tip(name: str, value: str) -> bool:
    """Whether a reference's commit belongs to the host's history."""
    if not value or value.startswith(SYMBOLIC):
        return False
    # Our own references keep held commits, and ORIG_HEAD can name a commit that was taken back.
    return not name.startswith(OURS) and "ORIG_HEAD" not in name


def _refused_commits(diffs: list[FileDiff], parents: Parents) -> dict[str, set[str]]:
    """The commits that make these changes, and all their descendants, each with the paths that are the reason."""
    refused: dict[str, set[str]] = {}
    for diff in diffs:
        refused.setdefault(diff.commit, set()).add(diff.path)
    for commit, its_parents in parents.items():  # Parents come first, so one pass reaches every descendant.
        for parent in its_parents:
            if parent in refused:
                refused.setdefault(commit, set()).update(refused[parent])
    return refused


def _is_short(text: bytes) -> bool:
    return text.count(b"\n") <= merge.MAX_LINES


def content_of(host: HostRepository, blob: Blob, limit: int) -> bytes | None:
    """Returns None if the host lacks the blob, or it has over `limit` bytes."""
    try:
        if int(host.git.read("cat-file", "-s", blob.id)) > limit:
            return None
        return host.git.read("cat-file", "blob", blob.id)
    except GitError:
        return None


def as_a_file(host: HostRepository, blob: Blob, *, has_crlf: bool) -> Entry:
    """The file that git would check out, except that no filter runs.

    `has_crlf` says that git converted the line ends of the version before, and so would convert these.
    """
    content = content_of(host, blob, MAX_LOADED_BYTES)
    if content is None:
        return Entry(blob.mode, unsaved=str(blob))
    if stat.S_ISLNK(blob.mode):
        return Entry.of(blob.mode | 0o777, content)
    if has_crlf and b"\r" not in content:
        content = content.replace(b"\n", b"\r\n")
    return Entry.of(blob.mode, content)


def blobs_of(entry: Entry, algorithm: str) -> list[Blob]:
    """The blobs that git could store for a file: first as it is, and then with CRLF converted, if all lines have it."""
    if entry.content is None or entry.is_directory:
        return []
    contents = [entry.content]
    converted = entry.content.replace(b"\r\n", b"\n")
    if converted != entry.content and converted.replace(b"\n", b"\r\n") == entry.content:
        contents.append(converted)
    return [Blob(git_mode(entry.mode), _blob_id(content, algorithm)) for content in contents]


def _blob_id(content: bytes, algorithm: str) -> str:
    return hashlib.new(algorithm, b"blob %d\0%s" % (len(content), content)).hexdigest()


def git_mode(mode: int) -> int:
    """Of a file's permissions, git stores only whether its owner may run it."""
    if not stat.S_ISREG(mode):
        return stat.S_IFMT(mode)
    return _EXECUTABLE_FILE if mode & stat.S_IXUSR else _PLAIN_FILE

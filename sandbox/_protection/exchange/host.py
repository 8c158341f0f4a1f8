"""The person's repository. Its references change only through git, each with the value that it must still have."""

import hashlib
import io
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from ..._git import config
from ..._git.layout import Configuration, Layout
from ..._git.program import Git, GitError, disabling_settings, lines
from ..._workspace.paths import join
from .directory import SYMBOLIC, GitDirectory, References, Stashed

OURS = "refs/sandbox/"  # The references that keep held commits are below this.
# Its log names what commands have deleted. Outside `refs`, it shows in no list of branches and is never pushed.
DELETED = "SANDBOX_DELETED_HEAD"
STASH = "refs/stash"
# The references of one checkout that are not below `refs`.
_HEADS = ("HEAD", "ORIG_HEAD")
# A message is one argument of git's, and the kernel limits the length of those.
_MAX_DELETED_NAMES = 10_000
_MAX_STASH_MESSAGE = 1000


class Move(NamedTuple):
    """A change to a reference. A value of None means that it does not exist."""

    name: str
    old: str | None
    new: str | None


class HostRepository:
    """A repository that no command can write, so that git may run in it.

    A `checkout` is "" for the main work tree, or the folder of a linked one, such as `worktrees/a`.
    """

    def __init__(self, program: str, files: GitDirectory) -> None:
        self.program = program
        self.files = files
        self.configuration = Configuration()
        self.is_partial = False  # A partial clone lacks some objects on purpose.
        self.remotes: set[str | None] = set()
        self._extensions: dict[str, str | None] = {}
        self._config_content: bytes | None = None
        # Only git can read a reftable, so its answer is kept until the list of tables changes.
        self._table_lists: list[bytes | None] | None = None
        self._table_references: References = {}
        self.read_configuration()

    def read_configuration(self) -> bytes:
        """Bring what is known of the settings up to date. Returns the content of the repository's own file."""
        content = self.files.read("config") or b""
        if content != self._config_content:
            self._config_content = content
            self.configuration = Layout().of(self.files.path).configuration
            own = config.parse_leniently(content)
            self._extensions = {each.key: each.value for each in own if each.section == "extensions"}
            has_promisor = any(each.name == "promisor" for each in own)
            self.is_partial = has_promisor or "extensions.partialclone" in self._extensions
            self.remotes = {each.subsection for each in own if each.kind == "remote.*.url"}
        return content

    @property
    def has_reftable(self) -> bool:
        return self._extensions.get("extensions.refstorage") == "reftable"

    @property
    def object_format(self) -> str:
        return self._extensions.get("extensions.objectformat") or "sha1"

    @property
    def no_object(self) -> str:
        return "0" * (64 if self.object_format == "sha256" else 40)

    @property
    def empty_tree(self) -> str:
        """git knows this object without storing it."""
        return hashlib.new(self.object_format, b"tree 0\0").hexdigest()

    @property
    def git(self) -> Git:
        return self.git_in("", None)

    def git_in(self, checkout: str, work_tree: str | None) -> Git:
        directory = self.files.below(checkout)
        own_settings = config.parse_leniently(directory.read("config.worktree") or b"")
        settings = disabling_settings([*self.configuration.possible, *own_settings])
        if work_tree is None and self.configuration.last("core.worktree"):
            work_tree = "/"  # git would refuse all work in a submodule whose folder has been moved or removed.
        return Git(self.program, directory.path, work_tree, settings)

    def references(self, checkouts: list[str]) -> References:
        """All below `refs`, and the HEAD and ORIG_HEAD of each of the checkouts."""
        if not self.has_reftable:
            return self.files.references() | heads_of(self.files, checkouts)
        table_lists = []
        for checkout in checkouts:
            self.files.watch_folder(join(checkout, "reftable"))
            table_lists.append(self.files.read(join(checkout, "reftable/tables.list")))
        if table_lists != self._table_lists:
            self._table_references = self._ask_for_references(checkouts)
            self._table_lists = table_lists
        return dict(self._table_references)

    def _ask_for_references(self, checkouts: list[str]) -> References:
        found = {}
        listing = self.git.read("for-each-ref", "--format=%(refname) %(objectname) %(symref)")
        for line in os.fsdecode(listing).split("\n")[:-1]:
            name, value, target = line.split(" ")
            found[name] = SYMBOLIC + target if target else value
        found |= self.resolve([join(checkout, name) for checkout in checkouts for name in _HEADS])
        for checkout in checkouts:
            with suppress(GitError):  # git fails if HEAD is detached.
                target = os.fsdecode(self.git_in(checkout, None).read("symbolic-ref", "--quiet", "HEAD"))
                found[join(checkout, "HEAD")] = SYMBOLIC + target.strip()
        return found

    def resolve(self, names: Iterable[str], suffix: str = "") -> dict[str, str]:
        """The object that each names, with a suffix such as `^{commit}`. Those that name none are left out."""
        asked = list(names)
        if not asked:
            return {}
        questions = lines(name + suffix for name in asked)
        answer = self.git.read("cat-file", "--batch-check=%(objectname)", stdin=questions)
        rows = os.fsdecode(answer).split("\n")
        # Where there is no such object, git answers with the name, a space and a word such as "missing".
        return {name: row for name, row in zip(asked, rows, strict=False) if " " not in row}

    def sizes(self, names: Iterable[str]) -> dict[str, int]:
        """The size of each object. Those that the repository lacks are left out."""
        answer = self.git.read("cat-file", "--batch-check=%(objectname) %(objectsize)", stdin=lines(names))
        rows = (row.split() for row in answer.decode().splitlines())
        return {name: int(size) for name, size in rows if size.isdigit()}

    def contents(self, names: Iterable[str]) -> dict[str, bytes]:
        """The content of each object. The repository must have them all."""
        answer = io.BytesIO(self.git.read("cat-file", "--batch=%(objectname) %(objectsize)", stdin=lines(names)))
        found = {}
        for heading in answer:
            name, size = heading.decode().split()
            found[name] = answer.read(int(size))
            answer.read(1)  # A line break follows each object.
        return found

    def are_signed(self, commits: Iterable[str]) -> bool:
        """Whether each has a signature. It is not verified, since that would run a program that the settings name."""
        for content in self.contents(commits).values():
            headers, _, _ = content.partition(b"\n\n")
            if b"\ngpgsig" not in headers:
                return False
        return True

    def stash(self, references: References) -> list[Stashed]:
        """Oldest first."""
        if not self.has_reftable:
            return self.files.stash()
        if STASH not in references:
            return []
        listing = self.git.read("log", "--walk-reflogs", "-z", "--format=%H%n%gn <%ge> %ct +0000%n%gs", STASH, "--")
        rows = os.fsdecode(listing).split("\0")[:-1]
        return [Stashed(*row.split("\n", 2)) for row in reversed(rows)]

    def is_ancestor(self, older: str, newer: str) -> bool:
        try:
            self.git.read("merge-base", "--is-ancestor", older, newer)
        except GitError:
            return False
        return True

    def move(self, moves: list[Move], message: str) -> None:
        """Make the moves in one transaction for each checkout.

        Raises GitError if a reference is locked, or no longer has its old value.
        """
        transactions: dict[str, list[str]] = {}
        for full_name, old, new in moves:
            checkout, name = _split(full_name)
            commands = transactions.setdefault(checkout, [])
            if new is None:
                commands.append(f"delete {name} {old}")
            else:
                commands.append(f"update {name} {new} {old or self.no_object}")
        for checkout, commands in transactions.items():
            git = self.git_in(checkout, None)
            git.write("update-ref", "--no-deref", "-m", message, "--stdin", stdin=lines(commands))

    def set(self, full_name: str, value: str | None, message: str) -> None:
        """Set or delete a reference whatever its old value is.

        This is for symbolic references, whose old value git cannot check, and for those that hold no work.
        """
        checkout, name = _split(full_name)
        git = self.git_in(checkout, None)
        if value is None:
            git.write("update-ref", "--no-deref", "-d", name)
        elif value.startswith(SYMBOLIC):
            git.write("symbolic-ref", "-m", message, name, value.removeprefix(SYMBOLIC))
        else:
            git.write("update-ref", "--no-deref", "-m", message, name, value)

    def remember(self, deleted: Mapping[str, str]) -> None:
        """Log commits that are about to lose their name, by what each was called. git keeps what a log names."""
        names_of: dict[str, list[str]] = {}
        for name, value in deleted.items():
            names_of.setdefault(value, []).append(name)
        # git logs no update that changes nothing, so all names of one commit share a line.
        for value, names in names_of.items():
            listed = " ".join(names)[:_MAX_DELETED_NAMES]
            self.git.write("update-ref", "--create-reflog", "-m", f"deleted {listed}", DELETED, value)

    def push_stash(self, stashed: Stashed) -> None:
        message = "stash"
        if stashed.message and stashed.message.isprintable():  # A command wrote it, and a terminal will show it.
            message = stashed.message[:_MAX_STASH_MESSAGE]
        self.git.write("update-ref", "--create-reflog", "-m", message, STASH, stashed.id)


def _split(name: str) -> tuple[str, str]:
    """The checkout that a reference belongs to, and its name there."""
    if not name.startswith("worktrees/"):
        return "", name
    checkout, _, own_name = name.rpartition("/")
    return checkout, own_name


def checkouts_of(host: HostRepository) -> list[str]:
    return ["", *host.files.linked_checkouts()]


def heads_of(files: GitDirectory, checkouts: list[str]) -> References:
    """The HEAD and ORIG_HEAD of each checkout, in a repository that keeps its references in files."""
    found = {}
    for checkout in checkouts:
        for head in _HEADS:
            name = join(checkout, head)
            value = files.reference(name)
            if value is not None:
                found[name] = value
    return found

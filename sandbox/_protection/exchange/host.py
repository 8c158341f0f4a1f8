"""The person's repository. Its references change only through git, each with the value that it must still have."""

import hashlib
import io
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from ..._git import config
from ..._git.layout import Configuration, Layout
from ..._git.program import Git, GitError, disarming, lines
from ..._workspace.paths import join
from .directory import SYMBOLIC, GitDirectory, References, Stashed

OURS = "refs/sandbox/"
# Its log names what commands have deleted. Outside `refs`, it shows in no list of branches and is never pushed.
DELETED = "SANDBOX_DELETED_HEAD"
STASH = "refs/stash"
# The references of one checkout that are not below `refs`.
_HEADS = ("HEAD", "ORIG_HEAD")


class Move(NamedTuple):
    name: str
    old: str | None
    new: str | None


class HostRepository:
    def __init__(self, program: str, files: GitDirectory) -> None:
        self.program, self.files = program, files
        self.configuration = Configuration()
        self._config: bytes | None = None
        self._tables: tuple[list[bytes | None], References] | None = None
        self.read_configuration()

    def read_configuration(self) -> bytes:
        content = self.files.read("config") or b""
        if content != self._config:
            self._config = content
            self.configuration = Layout().of(self.files.path).configuration
            own = config.by_key(config.parse_leniently(content))
            self.format = {key: each[-1].value for key, each in own.items() if key.startswith("extensions.")}
            self.is_partial = "extensions.partialclone" in own or any(key.endswith(".promisor") for key in own)
            self.remotes = {each[0].subsection for each in own.values() if each[0].kind == "remote.*.url"}
        return content

    @property
    def has_reftable(self) -> bool:
        return self.format.get("extensions.refstorage") == "reftable"

    @property
    def object_format(self) -> str:
        return self.format.get("extensions.objectformat") or "sha1"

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
        """`checkout` is "" or a folder such as `worktrees/a`."""
        directory = self.files.below(checkout)
        settings = [*self.configuration.possible, *config.parse_leniently(directory.read("config.worktree") or b"")]
        if work_tree is None and self.configuration.last("core.worktree"):
            work_tree = "/"  # git would refuse all work in a submodule whose folder has been moved or removed.
        return Git(self.program, directory.path, work_tree, disarming(settings))

    def references(self, checkouts: list[str]) -> References:
        if not self.has_reftable:
            return self.files.references() | heads_of(self.files, checkouts)
        lists = []
        for checkout in checkouts:
            self.files.entries(join(checkout, "reftable"))
            lists.append(self.files.read(join(checkout, "reftable/tables.list")))
        if self._tables is None or self._tables[0] != lists:
            self._tables = (lists, self._ask_for_references(checkouts))
        return dict(self._tables[1])

    def _ask_for_references(self, checkouts: list[str]) -> References:
        found = {}
        listing = self.git.read("for-each-ref", "--format=%(refname) %(objectname) %(symref)")
        for line in os.fsdecode(listing).split("\n")[:-1]:
            name, value, target = line.split(" ")
            found[name] = SYMBOLIC + target if target else value
        found |= self.resolve([join(checkout, name) for checkout in checkouts for name in _HEADS])
        for checkout in checkouts:
            with suppress(GitError):  # It is detached.
                target = os.fsdecode(self.git_in(checkout, None).read("symbolic-ref", "--quiet", "HEAD"))
                found[join(checkout, "HEAD")] = SYMBOLIC + target.strip()
        return found

    def resolve(self, names: Iterable[str], suffix: str = "") -> dict[str, str]:
        """The object that each names, with a suffix such as `^{commit}`. Those that name none are left out."""
        if not (asked := list(names)):
            return {}
        answer = self.git.read("cat-file", "--batch-check=%(objectname)", stdin=lines(name + suffix for name in asked))
        rows = os.fsdecode(answer).split("\n")
        return {name: row for name, row in zip(asked, rows, strict=False) if " " not in row}

    def sizes(self, names: Iterable[str]) -> dict[str, int]:
        """Of those objects that are here."""
        answer = self.git.read("cat-file", "--batch-check=%(objectname) %(objectsize)", stdin=lines(names))
        rows = (row.split() for row in answer.decode().splitlines())
        return {name: int(size) for name, size in rows if size.isdigit()}

    def contents(self, names: Iterable[str]) -> dict[str, bytes]:
        """Of objects that are known to be here."""
        answer = io.BytesIO(self.git.read("cat-file", "--batch=%(objectname) %(objectsize)", stdin=lines(names)))
        found = {}
        for heading in answer:
            name, size = heading.decode().split()
            found[name] = answer.read(int(size) + 1)[:-1]
        return found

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
        """In one transaction for each checkout. Raises GitError if one is locked, or no longer has its old value."""
        commands: dict[str, list[str]] = {}
        for full_name, old, new in moves:
            checkout, name = _split(full_name)
            command = f"delete {name} {old}" if new is None else f"update {name} {new} {old or self.no_object}"
            commands.setdefault(checkout, []).append(command)
        for checkout, transaction in commands.items():
            git = self.git_in(checkout, None)
            git.write("update-ref", "--no-deref", "-m", message, "--stdin", stdin=lines(transaction))

    def set(self, full_name: str, value: str | None, message: str) -> None:
        """For symbolic references, whose old value git cannot check, and for those that hold no work."""
        checkout, name = _split(full_name)
        git = self.git_in(checkout, None)
        if value is None:
            git.write("update-ref", "--no-deref", "-d", name)
        elif value.startswith(SYMBOLIC):
            git.write("symbolic-ref", "-m", message, name, value.removeprefix(SYMBOLIC))
        else:
            git.write("update-ref", "--no-deref", "-m", message, name, value)

    def remember(self, deleted: Mapping[str, str]) -> None:
        """Keep commits that are about to lose their name, by what each was called, for as long as git keeps logs."""
        names: dict[str, list[str]] = {}
        for name, value in deleted.items():
            names.setdefault(value, []).append(name)
        for value, group in names.items():  # git logs no update that changes nothing, so they share one line.
            self.git.write("update-ref", "--create-reflog", "-m", f"deleted {' '.join(group)[:10_000]}", DELETED, value)

    def push_stash(self, stashed: Stashed) -> None:
        message = stashed.message[:1000] if stashed.message.isprintable() else ""
        self.git.write("update-ref", "--create-reflog", "-m", message or "stash", STASH, stashed.id)


def _split(name: str) -> tuple[str, str]:
    """The checkout that a reference belongs to, and its name there."""
    checkout, _, own_name = name.rpartition("/")
    return (checkout, own_name) if name.startswith("worktrees/") else ("", name)


def heads_of(files: GitDirectory, checkouts: list[str]) -> References:
    """HEAD and its like, in a repository that keeps its references in files."""
    found = {}
    for checkout in checkouts:
        for name in _HEADS:
            if (value := files.reference(join(checkout, name))) is not None:
                found[join(checkout, name)] = value
    return found

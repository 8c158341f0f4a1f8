"""Our own copy of a repository that commands use in place.

It lies in the state directory, where no command can write, so git may run in it. It has the object files, and the
references and indexes as they were last accepted. It has none of the repository's settings or hooks.
"""

import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..._git import config
from ..._git.config import Setting
from ..._git.program import GitError, lines
from ..._trees.entry import Entry
from ..._trees.read import load
from ..._trees.walk import statuses
from ..._trees.write import write_path
from ..._workspace.resolver import Root
from .directory import SYMBOLIC, GitDirectory, References, packed
from .host import HostRepository
from .objects import copy_files, indexes_last, object_files, store_of
from .references import is_id

_COMPARED_BYTES = 1 << 20  # Of an object file, the size and this much are compared. A pack can have gigabytes.
_MAX_REPLACED = 1000
# With these, the mirror would be a whole repository. git runs what the first name, and only reads the second.
_OBEYED_FILES = ("config", "hooks")
_DATA_FILES = ("HEAD", "reftable", "logs/refs/stash")
_MAX_KEPT_FILES = 10_000
_MAX_KEPT_BYTES = 64 << 20  # for each of the two kinds


class ObjectChanges(NamedTuple):
    """The repository's object files, compared with the mirror's."""

    present: list[str]
    missing: set[str]
    overwritten: set[str]


class Mirror:
    def __init__(self, program: str, root: Root, original: GitDirectory) -> None:
        self.files = GitDirectory(root)
        self._original = original
        self._original_objects = original.below("objects")  # This one is watched, to see what is overwritten.
        self._objects = store_of(self.files)
        self._create()
        self.repository = HostRepository(program, self.files)
        self._copied = set(object_files(self._objects))
        # These are kept in memory, where git cannot obey them.
        self._obeyed: dict[str, Entry] = {}
        self._data: dict[str, Entry] = {}
        # `rm -rf .git` takes the references away one after another, so the last reading would lack some.
        self.all_references_seen: References = {}

    def _create(self) -> None:
        settings = [Setting("core", None, "repositoryformatversion", "1")]
        for setting in config.parse_leniently(self._original.read("config") or b""):
            if setting.key == "extensions.objectformat":
                settings.append(setting)
        for folder in ("refs", "objects/pack"):
            self.files.make_folder(folder)
        self.files.write("config", config.render(settings))
        self.files.write("HEAD", f"{SYMBOLIC}refs/heads/main\n".encode())

    def prune_objects(self) -> None:
        """Remove the copies of object files that the repository no longer has."""
        present = set(object_files(store_of(self._original)))
        for name in self._copied - present:
            self._objects.remove(name)
        self._copied &= present

    def copy_new_objects(self, changed_paths: set[str]) -> ObjectChanges:
        """`changed_paths` are those that the watch has reported. Only they are compared with their copies."""
        present = list(object_files(self._original_objects))
        copy_files(self._original_objects, self._objects, (name for name in present if name not in self._copied))
        missing = self._copied.difference(present)
        touched = (name for name in self._copied - missing if self._original_objects.at(name) in changed_paths)
        overwritten = {name for name in touched if self._was_overwritten(name)}
        self._copied.update(present)
        return ObjectChanges(present, missing, overwritten)

    def _was_overwritten(self, name: str) -> bool:
        """git renews the time of an object that it would have written again, so an event alone shows nothing."""
        original = _size_and_start(self._original_objects, name)
        if original is None:
            return True
        ours = _size_and_start(self._objects, name)
        return ours is not None and ours != original

    def restore_objects(self, names: Iterable[str]) -> None:
        copy_files(self._objects, self._original_objects, indexes_last(names))

    def accept_missing(self, names: set[str]) -> None:
        """Stop expecting these. Their copies stay until the next opening, so that a deleted branch can come back."""
        self._copied -= names

    def suffice_for(self, object_names: list[str], tips: set[str]) -> bool:
        """Whether these object files hold all that the tips lead to. git is shown our copies of them."""
        with tempfile.TemporaryDirectory(dir=self.files.root.path) as store:
            for name in object_names:
                Path(store, name).parent.mkdir(exist_ok=True)
                with suppress(FileNotFoundError):
                    os.link(f"{self._objects.path}/{name}", Path(store, name))
            self.copy_shallow()
            git = self.repository.git
            variables = {"GIT_OBJECT_DIRECTORY": store}
            try:
                git.read("rev-list", "--objects", "--quiet", "--stdin", stdin=lines(tips), env=variables)
            except GitError:
                return False
        return True

    def copy_shallow(self) -> None:
        """Without this file, git would look for the parents that a shallow clone lacks."""
        self.files.write("shallow", self._original.read("shallow"))

    def replaced_commits(self) -> list[str]:
        """The commits that commands have left with no name. They cannot clear this list, as they can git's logs."""
        return os.fsdecode(self.files.read("replaced") or b"").split()

    def add_replaced_commit(self, commit: str) -> None:
        commits = [*self.replaced_commits(), commit]
        self.files.write("replaced", lines(commits[-_MAX_REPLACED:]))

    def git_on_index(self, name: str, *arguments: str, stdin: bytes = b"") -> bytes:
        """Run git with this file of the mirror as its index."""
        return self.repository.git.read(*arguments, stdin=stdin, env={"GIT_INDEX_FILE": f"{self.files.path}/{name}"})

    def load_data_files(self) -> dict[str, Entry]:
        return self._load(_DATA_FILES)

    def save(self, references: References, data_files: dict[str, Entry]) -> None:
        """Keep the references that were accepted, and what else would be needed if the repository were deleted."""
        direct = {name: value for name, value in references.items() if name.startswith("refs/") and is_id(value)}
        self.files.write("packed-refs", packed(direct))
        self.all_references_seen |= direct
        # `rm -rf .git` takes these away one after another too, so what has gone is remembered.
        self._data = self._within_limits(self._data | data_files)

    def save_persons_files(self) -> None:
        """Call it only when no command can have changed them, or a planted hook would come back as the person's."""
        self._obeyed = self._load(_OBEYED_FILES)

    def _load(self, tops: Iterable[str]) -> dict[str, Entry]:
        root = self._original.root
        found: dict[str, Entry] = {}
        room = _MAX_KEPT_BYTES
        for top in tops:
            for path, status in list(islice(statuses(root, self._original.at(top)), _MAX_KEPT_FILES)):
                if path.endswith(".sample") or status.st_size > room:
                    continue
                entry = load(root, path)
                if entry and entry.content is not None:
                    room -= entry.size
                    found[path.removeprefix(f"{self._original.prefix}/")] = entry
        return found

    def _within_limits(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        """A command can keep writing new names. Past the limits, only those that exist are remembered."""
        size = sum(entry.size for entry in entries.values())
        if len(entries) > _MAX_KEPT_FILES or size > _MAX_KEPT_BYTES:
            return self._load(_DATA_FILES)
        return entries

    def make_whole(self) -> None:
        """Turn the mirror into a repository that can replace the original. git must not run in it afterwards."""
        self.files.write("packed-refs", packed(self.all_references_seen))
        for name, entry in sorted((self._obeyed | self._data).items()):
            if not entry.is_directory:
                self.files.remove(name)
            write_path(self.files.root, name, entry)


def _size_and_start(store: GitDirectory, name: str) -> tuple[int, bytes] | None:
    file = store.open(name)
    if file is None:
        return None
    with file:
        return os.fstat(file.fileno()).st_size, file.read(_COMPARED_BYTES)

"""What another sandbox needs in order to finish the check of one whose owner was killed."""

import base64
from pathlib import Path
from typing import NamedTuple

from .._base.errors import BackendError, FileError
from .._state.formats import OPEN_SANDBOX
from .._trees.entry import Entry
from .._trees.store import NamedRoot, read_whole, written_whole

_STORE = "originals.sqlite"
_KIND = "originals"
_EARLIER_RECORD = "record.json"  # Earlier releases wrote this instead of a store.


class RecoveryRecord(NamedTuple):
    exact: list[str]  # The paths that were protected beside the policy's patterns.
    git_directories: list[str]  # Those that are not named `.git`.
    originals: dict[str, Entry]  # The person's version of each protected path that commands could write.
    covered: list[str]  # The paths from which mounts kept commands out.

    def write(self, folder: Path) -> None:
        fields = {"exact": self.exact, "git_directories": self.git_directories, "covered": self.covered}
        with written_whole(folder / _STORE) as store:
            for entry in self.originals.values():
                store.put_content(entry)
            # A file that was too large to load has a digest and no object, so it is saved as one of unknown content.
            entries = {path: _as_saved(entry) for path, entry in self.originals.items()}
            store.add(NamedRoot(_KIND, "", fields, store.put_entries(entries)))

    @classmethod
    def read(cls, folder: Path, *, with_originals: bool = True) -> "RecoveryRecord | None":
        """None if that sandbox has not saved one."""
        if (folder / _EARLIER_RECORD).exists():
            return cls.read_earlier(folder / _EARLIER_RECORD)
        file = folder / _STORE
        try:
            with read_whole(file) as store:
                root = store.newest(_KIND)
                if root is None:
                    raise OPEN_SANDBOX.damaged(file)
                entries = store.entries(root.tree) if with_originals else {}
                originals = {path: store.load(entry) for path, entry in entries.items()}
                return cls(originals=originals, **root.record)
        except BackendError:
            if not file.exists():
                return None
            raise
        except FileError:
            raise OPEN_SANDBOX.damaged(file) from None

    @classmethod
    def read_earlier(cls, file: Path) -> "RecoveryRecord":
        """Read the JSON file that an earlier release has left."""
        fields = OPEN_SANDBOX.read(file)
        try:
            originals = {path: _decoded(mode, text) for path, (mode, text) in fields.pop("originals").items()}
            return cls(originals=originals, **fields)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise OPEN_SANDBOX.damaged(file) from None


def _as_saved(entry: Entry) -> Entry:
    return _unknown(entry.mode) if entry.content is None else entry


def _decoded(mode: int, text: str | None) -> Entry:
    return _unknown(mode) if text is None else Entry.of(mode, base64.b64decode(text))


def _unknown(mode: int) -> Entry:
    return Entry(mode, unsaved="unknown")

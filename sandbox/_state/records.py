"""A stored format with a version, and how a JSON record of it is written and read."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._base.durable import replace_file
from .._base.errors import BackendError

Fields = dict[str, Any]


@dataclass(frozen=True)
class Format:
    """A database or a log uses only `version` and `require_known`. A JSON record uses the rest too."""

    version: int
    # For an old version, the function that turns its fields into those of the next. Without one they are the same.
    upgrades: Mapping[int, Callable[[Fields], Fields]] = field(default_factory=dict)
    remedy: str = "Restore it, or delete its folder."  # for a damaged record

    def require_known(self, version: int, source: object) -> None:
        """Refuse what a later release has written. `source` names it in the message."""
        if version > self.version:
            raise BackendError(f"{source} has format {version}, from a later release. Upgrade sandbox to read it.")

    def encode(self, fields: Mapping[str, Any]) -> bytes:
        return json.dumps({"version": self.version, **fields}).encode()

    def decode(self, content: bytes, source: object) -> Fields | None:
        """The fields as the present version has them, or None if the record is damaged."""
        try:
            fields: Fields = json.loads(content)
            version = fields.pop("version")
            if version < 1:
                return None
            self.require_known(version, source)
            for old in sorted(self.upgrades):
                if version <= old:
                    fields = self.upgrades[old](fields)
        except (ValueError, KeyError, TypeError, AttributeError):
            return None
        return fields

    def write(self, path: Path, fields: Mapping[str, Any]) -> None:
        """A crash leaves the old record or the new one."""
        replace_file(path, self.encode(fields))

    def read(self, path: Path) -> Fields:
        fields = self.decode(path.read_bytes(), path)
        if fields is None:
            raise self.damaged(path)
        return fields

    def read_if_whole(self, path: Path) -> Fields | None:
        """For a record that can be done without. Returns None if it is missing or damaged."""
        try:
            return self.decode(path.read_bytes(), path)
        except FileNotFoundError:
            return None

    def damaged(self, source: object) -> BackendError:
        return BackendError(f"{source} is damaged. {self.remedy}")

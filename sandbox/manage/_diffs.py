"""The content of a change, for checkpoints and views alike."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from .._trees import patch
from .._trees.changes import Change


@dataclass(frozen=True)
class Diff:
    """A `change` with its content, which is untrusted, and can be read until the iteration that gave it ends.

    `omission` says why a patch cannot hold the change, if it cannot.
    """

    change: Change
    omission: str | None
    _content: patch.Diff = field(repr=False, compare=False)

    def hunks(self) -> Iterator[bytes]:
        """The lines of a unified diff. There are none for what is binary or hidden."""
        return self._content.hunks()

    def patch(self) -> Iterator[bytes]:
        """The pieces of a patch for `git apply`."""
        return self._content.patch()


def public_diff(found: patch.Diff) -> Diff:
    return Diff(found.change, found.omission, found)

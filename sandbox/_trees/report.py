"""Differences as they are shown to a person, whether they are since a checkpoint or in a private view."""

from collections.abc import Collection, Iterator, Sequence

from .._workspace.paths import ancestors, name_of
from .._workspace.rules import PathRules
from .changes import Flag
from .compare import Difference
from .flags import Flagger
from .patch import Diff
from .store import Store

_CONFLICT = Flag(kind="conflict", reason="it was also changed on the host, so it is not applied")


def report(
    store: Store, differences: Sequence[Difference], rules: PathRules, flagger: Flagger, conflicts: Collection[str] = ()
) -> Iterator[Diff]:
    """Each `Diff` reads from the store, and so is good only while that is open."""
    above_a_change = {directory for each in differences for directory in ancestors(each.path)}
    for difference in differences:
        for step in difference.steps():
            if _goes_without_saying(step, above_a_change):
                continue
            flags = flagger.flags(step)
            if step.path in conflicts:
                flags = (*flags, _CONFLICT)
            # A new repository's objects and references would only bury its hooks and configuration.
            if flags or "/.git/" not in f"/{step.path}":
                yield Diff(store, step, hidden=rules.is_hidden(step.path, step.entry.is_directory), flags=flags)


def _goes_without_saying(step: Difference, above_a_change: Collection[str]) -> bool:
    """As in git, a directory that comes or goes with its files is not listed. A repository is, for its flags."""
    comes_or_goes = step.old is None or step.new is None
    return step.entry.is_directory and comes_or_goes and step.path in above_a_change and name_of(step.path) != ".git"

"""Finishes the check of a sandbox whose owner was killed, from the originals that it had put on disk."""

from .._trees.compare import Difference
from .._workspace.paths import ancestors
from .check import Check, Finding
from .open_sandbox import UnfinishedCheck
from .originals import Author
from .protected_tree import ProtectedTree
from .recovery_record import RecoveryRecord

# Its processes ended with it, and it checked twenty times a second. What changed later than this is not theirs.
_GRACE_NANOSECONDS = 5_000_000_000


def finish(tree: ProtectedTree, unfinished: UnfinishedCheck, findings: list[Finding]) -> None:
    """`tree` has taken the files as they stand for the person's, by rules that include the record's."""
    originals = tree.originals
    ended_by = unfinished.checked_at + _GRACE_NANOSECONDS
    check = Check(may_have_run=True, findings=findings)
    first_finding = len(findings)
    changed_later = []
    for difference in _differences(tree, unfinished.record):
        if originals.latest_possible_change(difference.path) <= ended_by:
            # With the recorded original back in memory, the file shows as a change, as it would have to that sandbox.
            originals.accept(difference.path, difference.old)
            originals.compare(difference.path)
        else:
            changed_later.append(difference)
    tree.repositories.finish_check(ended_by, check)
    for path, old, new in changed_later:
        if tree.filter.allowed_version(tree.absolute(path), old, new) != new:
            kept = tree.held.keep(path, old, "yours, as it was before a sandbox was killed") if old else None
            message = "has changed since that sandbox was killed, and is taken for the person's"
            findings.append(Finding(path, "kept", message, kept))
    originals.assign_authors(lambda path: Author.COMMAND)
    with tree.sandbox.writing_lock():
        originals.judge_command_changes(check)
    if len(findings) > first_finding:
        message = "had a sandbox that ended before its check, which is now done"
        findings.insert(first_finding, Finding(tree.top, "recovered", message))


def _differences(tree: ProtectedTree, record: RecoveryRecord) -> list[Difference]:
    """Between the record and the tree, where the killed sandbox's commands could write."""
    covered = set(record.covered)
    differences = []
    for path in sorted(tree.originals.entries.keys() | record.originals.keys()):
        old = record.originals.get(path)
        new = tree.originals.entries.get(path)
        if old == new or not covered.isdisjoint((*ancestors(path), path)):
            continue
        if old and new and old.content is None and new.content is None:
            continue  # Neither could be read, so they cannot be compared.
        differences.append(Difference(path, old, new))
    return differences

"""Finishes the check of a sandbox whose owner was killed, from the originals that it had put on disk."""

from .._trees.entry import Entry
from .._workspace.paths import ancestors
from .guard import Guard
from .judge import Judge
from .look import Finding, Look
from .session import Unfinished

# Its processes end with it, and it looked twenty times a second. What changed later than this is not theirs.
_GRACE_NANOSECONDS = 5_000_000_000


def finish(guard: Guard, judge: Judge, unfinished: Unfinished, findings: list[Finding]) -> None:
    """`guard` has taken the tree as it stands, by rules that include the record's."""
    record, originals = unfinished.record, guard.originals
    end, covered = unfinished.last_look + _GRACE_NANOSECONDS, set(record.covered)
    look = Look(may_have_run=True, findings=findings)
    told = len(findings)
    later = []
    for path in sorted(originals.copies.keys() | record.originals.keys()):
        before, now = record.originals.get(path), originals.copies.get(path)
        is_unknown = before is not None and now is not None and before.content is None and now.content is None
        if before == now or is_unknown or not covered.isdisjoint(ancestors(f"{path}/")):
            continue
        if originals.last_trace(path) <= end:
            originals.accept(path, before)
            originals.note(path)
        else:
            later.append((path, before, now))
    guard.repositories.finish_check(end, look)
    for path, before, now in later:
        if judge.admit(f"{guard.root.path}/{path}", before, now) != now:
            findings.append(_left_alone(guard, path, before))
    originals.assign(lambda path: True)
    with guard.session.alone():
        originals.settle_the_doubted(look)
    if len(findings) > told:
        findings.insert(
            told, Finding(guard.top, "recovered", "had a sandbox that ended before its check, which is now done")
        )


def _left_alone(guard: Guard, path: str, before: Entry | None) -> Finding:
    kept = guard.shelf.keep(path, before, "yours, as it was before a sandbox was killed") if before else None
    return Finding(path, "kept", "has changed since that sandbox was killed, and is taken for the person's", kept)

"""Tells the person's commits in a repository from those that came through a sandbox."""

import heapq
import re
from collections.abc import Iterable, Iterator

from .._git.objects import Commit, Objects
from .ledger import EVERYWHERE, Kind, Ledger

_MAX_WALKED = 50_000  # of the person's commits, newest first; an older one counts as the sandbox's
_MAX_READ = 2_000  # of the sandbox's at one time; what lies behind those is never trusted
_SKEW_SECONDS = 86_400


class Commits:
    def __init__(self, objects: Objects, ledger: Ledger, scope: str) -> None:
        self._objects, self._ledger, self._scope = objects, ledger, scope
        self._id = re.compile(rb"(?i)(?<![0-9a-f])[0-9a-f]{%d}(?![0-9a-f])" % (2 * objects.hash_size))
        self.tips: set[bytes] = set()  # all that references named outside the sandbox
        self._unqueued: list[bytes] = []
        self._queued: set[bytes] = set()
        self._queue: list[tuple[int, Commit]] = []
        self._walked: list[Commit] = []
        self._seen: set[bytes] = {bytes(objects.hash_size)}

    def named_in(self, content: bytes) -> set[bytes]:
        return {bytes.fromhex(name.decode()) for name in set(self._id.findall(content))}

    def add_tips(self, names: Iterable[bytes]) -> None:
        fresh = set(names) - self.tips
        self.tips |= fresh
        self._unqueued += fresh

    def _is(self, kind: Kind, name: bytes) -> bool:
        return self._ledger.has(self._scope, kind, name) or self._ledger.has(EVERYWHERE, kind, name)

    def _enqueue(self, names: Iterable[bytes]) -> None:
        for name in names:
            if name not in self._queued and not self._is("unread", name) and (commit := self._objects.commit(name)):
                self._queued.add(name)
                if commit.id == name or not (commit.id in self._queued or self._is("unread", commit.id)):
                    self._queued.add(commit.id)
                    heapq.heappush(self._queue, (-commit.time, commit))

    def _step(self, not_before: int = 0) -> bool:
        while self._unqueued:
            self._enqueue([self._unqueued.pop()])
        if not self._queue or len(self._walked) >= _MAX_WALKED or self._queue[0][1].time < not_before:
            return False
        commit = heapq.heappop(self._queue)[1]
        self._walked.append(commit)
        self._enqueue(commit.parents)
        return True

    def persons(self, limit: int) -> Iterator[Commit]:
        """The newest, or nearly so."""
        position = 0
        while position < limit and (position < len(self._walked) or self._step()):
            if not self._is("commit", (commit := self._walked[position]).id):
                yield commit
            position += 1
        # A long session must still see what the person has only just committed.
        while self._step(self._walked[0].time if self._walked else 0):
            pass
        newest = self._walked[0].time if self._walked else 0
        yield from (each for each in self._walked[position:] if each.time >= newest and not self._is("commit", each.id))

    def _is_known(self, commit: Commit) -> bool:
        while commit.id not in self._queued and self._step(commit.time - _SKEW_SECONDS):
            pass
        return commit.id in self._queued or self._is("commit", commit.id)

    def claim(self, names: Iterable[bytes], began: float) -> list[Commit]:
        """Record as the sandbox's all that these lead to and that was not known. Returns it, parents first."""
        fresh: dict[bytes, Commit] = {}
        ordered: list[Commit] = []
        pending: list[bytes | Commit] = list(set(names) - self.tips)
        while pending:
            if isinstance(name := pending.pop(), Commit):
                ordered.append(name)
            elif name not in self._seen:
                self._seen.add(name)
                found = self._objects.peel(name) if len(fresh) < _MAX_READ else None
                if found is None and name not in self._queued and name not in self.tips:
                    self._ledger.add(self._scope, "unread", name)
                elif isinstance(found, Commit) and found.id not in fresh and not self._is_known(found):
                    fresh[found.id] = found
                    pending += (found, *found.parents)
        for commit in ordered:
            self._ledger.add(self.scope_of(commit, began), "commit", commit.id)
        return ordered

    def scope_of(self, commit: Commit, began: float) -> str:
        """What a sandbox only fetched may be the person's own in another clone."""
        return EVERYWHERE if commit.time >= int(began) else self._scope

    def give_up_on(self, commit: Commit) -> None:
        self._ledger.add(self._scope, "unread", commit.id)

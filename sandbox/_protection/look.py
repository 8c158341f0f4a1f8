"""One look at what has changed: what is known of the sandbox's processes at that time, and what was held back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from .set_aside import Held


class Finding(NamedTuple):
    """Something that the model and the person should hear of."""

    path: str
    action: str  # for the audit log
    message: str  # follows the path
    kept: Held | str | None = None

    @property
    def place(self) -> str | None:
        return str(self.kept.file) if isinstance(self.kept, Held) else self.kept


@dataclass
class Look:
    may_have_run: bool = False  # a process of the sandbox was alive since the look before
    is_idle: bool = True  # none is now
    is_boundary: bool = True  # a command starts or has ended, so nothing may be left for later
    is_final: bool = False
    previous: int = 0  # when the look before began, in nanoseconds
    # When a process last used the processor. Ask only after reading what it may have written.
    last_active: Callable[[], int] = lambda: 0
    findings: list[Finding] = field(default_factory=list)
    _answer: int | None = None

    def forget_answer(self) -> None:
        """More has been read since."""
        self._answer = None

    def doubts(self, changed_at: int | None, *, is_new: bool) -> bool:
        """Whether a command may have made a change in the shared directory. Without a time, it is for the worst."""
        if not self.may_have_run:
            return False
        last_active = self._answer = self.last_active() if self._answer is None else self._answer
        if changed_at is None:
            return last_active >= self.previous
        # A moved file keeps its time, and a write through a mapping is heard of late.
        return changed_at <= last_active and (last_active >= self.previous or not is_new)

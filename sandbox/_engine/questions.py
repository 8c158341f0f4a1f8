"""The policy's `ask`, put to a person at another terminal."""

import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import anyio

from .._base.errors import RequestError
from .._base.text import shorten
from .._commands.journal import Journal

WAIT_SECONDS = 120  # Agents give up on a command of their own after about this long.
_MAX_WAITING = 16  # A command chooses how often it asks, and each question rings the person's bell.


@dataclass
class Question:
    number: int
    command: str
    reason: str
    is_approved: bool = False
    answered: anyio.Event = field(default_factory=anyio.Event)


class Questions:
    def __init__(self, journal: Journal, handle: str, on_change: Callable[[], Awaitable[None]]) -> None:
        """`handle` is what `--id` takes for this sandbox."""
        self._journal = journal
        self._handle = handle
        self._on_change = on_change
        self._numbers = itertools.count(1)
        self.waiting: dict[int, Question] = {}

    async def ask(self, command: str, reason: str) -> bool:
        """No answer is a refusal."""
        if len(self.waiting) >= _MAX_WAITING:
            return False
        question = Question(next(self._numbers), command, reason)
        self.waiting[question.number] = question
        try:
            await self._on_change()
            self._journal.record_after("question", number=question.number, command=command, reason=reason)
            self._journal.alert(
                f"A command waits for you. Run `sandbox approve --id {self._handle}`: {shorten(command, 200)}"
            )
            with anyio.move_on_after(WAIT_SECONDS):
                await question.answered.wait()
        finally:
            self.waiting.pop(question.number, None)
            with anyio.CancelScope(shield=True):
                await self._on_change()
        return question.is_approved

    def answer(self, number: int, is_approved: bool) -> None:
        """By its number, so that a late answer cannot approve a command that the person has not seen."""
        question = self.waiting.pop(number, None)
        if question is None:
            raise RequestError(
                f"Question {number} waits no longer: it was answered, or its time ran out.", code="no_such_question"
            )
        question.is_approved = is_approved
        question.answered.set()

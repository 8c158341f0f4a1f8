"""Judges commands by the policy's `allow`, `deny` and `ask` prefixes. Rules steer an agent; they are not isolation."""

import shlex
import time
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from .._base.text import printable
from .._policy.sections import Commands
from .shell_syntax import WRITE, Argv, Computed, Doubt, simple_commands
from .wrappers import inner_commands

MAX_COMMAND_CHARACTERS = 1 << 20
_MAX_NESTING = 8  # commands inside commands, as in `timeout 5 env A=1 sh -c '…'`
_MAX_SECONDS = 1.0  # of processor time; a script of a thousand lines takes a tenth of it
_QUICK_CHARACTERS, _QUICK_SECONDS = 4096, 0.003
_Rules = list[tuple[str, list[str]]]


class Verdict(NamedTuple):
    action: Literal["allow", "ask", "deny"]
    rule: str | None
    reason: str


_TOO_LONG = Verdict("deny", None, "The command is too long to check. Split it, or put long text in a file.")


class CommandRules:
    def __init__(self, commands: Commands) -> None:
        self._allow, self._deny, self._ask = (
            [(rule, shlex.split(rule)) for rule in rules] for rules in (commands.allow, commands.deny, commands.ask)
        )

    def judge_at_once(self, command: str | Sequence[str]) -> Verdict | None:
        """For the event loop. None if it would take more than a moment."""
        if _size(command) > _QUICK_CHARACTERS:
            return None
        verdict = self.judge(command, _QUICK_SECONDS)
        return None if verdict is _TOO_LONG else verdict

    def judge(self, command: str | Sequence[str], seconds: float = _MAX_SECONDS) -> Verdict:
        """The strictest verdict on any part of `command`, which is shell text or an argv."""
        if _size(command) > MAX_COMMAND_CHARACTERS:
            return _TOO_LONG
        strictest, deadline = None, time.thread_time() + seconds
        for verdict in self._verdicts(command if isinstance(command, str) else tuple(command), _MAX_NESTING, deadline):
            if verdict.action == "deny" and verdict.rule is not None:
                return verdict
            if strictest is None or _strictness(verdict) > _strictness(strictest):
                strictest = verdict
        if time.thread_time() >= deadline:
            return _TOO_LONG
        return strictest or Verdict("allow", None, "No rule applies.")

    def _verdicts(self, part: Argv | str | Doubt, nesting: int, deadline: float) -> Iterator[Verdict]:
        if isinstance(part, Doubt):
            if self._allow:
                yield _cannot_judge(part.reason)
        elif nesting < 0:
            yield _cannot_judge("it nests too many commands")
        elif isinstance(part, str):
            for each in simple_commands(part, deadline):
                yield from self._verdicts(each, nesting, deadline)
        elif part:
            yield from self._own_verdict(part)
            for inner in inner_commands(part):
                yield from self._verdicts(inner, nesting - 1, deadline)

    def _own_verdict(self, argv: Argv) -> Iterator[Verdict]:
        if rule := _restricting(self._deny, argv):
            yield Verdict("deny", rule, f"The policy denies {_shown(argv)} by the rule {rule!r}. Do without it.")
        elif self._allow and isinstance(argv[0], Computed):
            yield _cannot_judge(f"the program {_shown(argv[:1])} is computed at run time")
        elif self._allow and (rule := _restricting(self._deny, argv, suspicious=True)):
            yield _cannot_judge(f"a word of {_shown(argv)} is computed at run time, and {rule!r} is denied")
        elif rule := _restricting(self._ask, argv):
            yield Verdict("ask", rule, f"{_shown(argv)} needs approval, by the rule {rule!r}.")
        elif rule := next((rule for rule, words in self._allow if list(argv[: len(words)]) == words), None):
            if asking := _restricting(self._ask, argv, suspicious=True):
                yield Verdict("ask", asking, f"{_shown(argv)} needs approval, since it could match {asking!r}.")
            else:
                yield Verdict("allow", rule, f"The rule {rule!r} allows {_shown(argv)}.")
        elif self._allow and argv[0] == WRITE:
            remedy = "Use a file tool. The operator can add '>' or '> FILE' to commands.allow."
            yield Verdict(
                "deny", None, f"The redirection {_shown(argv)} writes a file, and no rule allows it. {remedy}"
            )
        elif self._allow:
            allowed = ", ".join(repr(rule) for rule, _ in self._allow[:50]) + (", …" if self._allow[50:] else "")
            yield Verdict("deny", None, f"{_shown(argv)} is not on the policy's allow-list. Use only: {allowed}.")


def _size(command: str | Sequence[str]) -> int:
    return len(command) if isinstance(command, str) else sum(map(len, command))


def _strictness(verdict: Verdict) -> int:
    return ("allow", "ask", "deny").index(verdict.action)


def _cannot_judge(why: str) -> Verdict:
    reason = f"The command cannot be checked against the policy's rules: {why}. Write it out in plain words."
    return Verdict("deny", None, reason)


def _shown(argv: Argv) -> str:
    text = " ".join(argv[:40])
    return f"`{printable(text[:200])}{'…' if text[200:] or argv[40:] else ''}`"


def _restricting(rules: _Rules, argv: Argv, *, suspicious: bool = False) -> str | None:
    """The first rule that matches. `suspicious` takes a computed word for whatever would complete a match."""
    program = argv[0].rpartition("/")[2]
    for rule, words in rules:
        if words[0] in (argv[0], program) and _follows(words[1:], argv[1:], suspicious):
            return rule
    return None


def _follows(wanted: list[str], arguments: Argv, suspicious: bool) -> bool:
    """Looser than a prefix: `git -C x push origin --force` is still `git push --force`."""
    operands = [word for word in wanted if not word.startswith("-")]
    # Each count of the rule's operands that some reading of the arguments so far has matched.
    counts, after_option = {0}, False
    for word in arguments:
        if len(operands) in counts or not counts:
            break
        if suspicious and isinstance(word, Computed):
            counts = {len(operands)}
        elif not word.startswith("-"):
            # Only the program knows whether a word after an option is that option's value.
            counts = {count + 1 for count in counts if operands[count] == word} | (counts if after_option else set())
        after_option = word.startswith("-") and "=" not in word
    return len(operands) in counts and (
        all(word in arguments for word in wanted if word.startswith("-"))
        or (suspicious and any(isinstance(word, Computed) for word in arguments))
    )

"""Judges commands by the policy's `allow`, `deny` and `ask` rules.

Rules steer an agent, and are not isolation. A rule that restricts matches loosely, so that another
spelling does not get past it. A rule that allows matches exactly. If there are `allow` rules, what
cannot be judged is denied.
"""

import shlex
import time
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from .._base.text import printable
from .._policy.sections import Commands
from .shell_syntax import WRITE, Argv, Computed, Unjudgeable, has_computed_word, simple_commands
from .wrappers import inner_commands

MAX_COMMAND_CHARACTERS = 1 << 20
_MAX_NESTING = 8  # This counts commands inside commands, as in `timeout 5 env A=1 sh -c '…'`.
_MAX_SECONDS = 1.0  # This is processor time. A script of a thousand lines takes a tenth of it.
# On the event loop, a command gets about the time that a hop to a thread and back may take.
_QUICK_CHARACTERS = 4096
_QUICK_SECONDS = 0.003
# These keep a message short enough for a model to read.
_MAX_SHOWN_RULES = 50
_MAX_SHOWN_WORDS = 40
_MAX_SHOWN_CHARACTERS = 200

_STRICTNESS = {"allow": 0, "ask": 1, "deny": 2}


class Verdict(NamedTuple):
    action: Literal["allow", "ask", "deny"]
    rule: str | None
    reason: str


class Rule(NamedTuple):
    text: str
    words: Argv


_TOO_LONG = Verdict("deny", None, "The command is too long to check. Split it, or put long text in a file.")


class CommandRules:
    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self._allow = parse_rules(commands.allow)
        self._deny = parse_rules(commands.deny)
        self._ask = parse_rules(commands.ask)

    def judge_at_once(self, command: str | Sequence[str]) -> Verdict | None:
        """For the event loop. Returns None if it would take more than a moment."""
        if _size(command) > _QUICK_CHARACTERS:
            return None
        verdict = self.judge(command, _QUICK_SECONDS)
        if verdict is _TOO_LONG:
            return None
        return verdict

    def judge(self, command: str | Sequence[str], seconds: float = _MAX_SECONDS) -> Verdict:
        """The strictest verdict on any part of `command`, which is shell text or an argv."""
        if _size(command) > MAX_COMMAND_CHARACTERS:
            return _TOO_LONG
        deadline = time.thread_time() + seconds
        whole = command if isinstance(command, str) else tuple(command)
        strictest = None
        for verdict in self._verdicts(whole, _MAX_NESTING, deadline):
            if verdict.action == "deny" and verdict.rule is not None:
                return verdict  # No other part could give a stricter or a clearer one.
            if strictest is None or _STRICTNESS[verdict.action] > _STRICTNESS[strictest.action]:
                strictest = verdict
        # The parser stops at the deadline, and a denied command could hide in what it has not read.
        if time.thread_time() >= deadline:
            return _TOO_LONG
        if strictest is None:
            return Verdict("allow", None, "No rule applies.")
        return strictest

    def rules_asking_about(self, command: str | Sequence[str]) -> set[str]:
        """Every `ask` rule that a part of `command` matches, where a verdict names only the first."""
        whole = command if isinstance(command, str) else tuple(command)
        deadline = time.thread_time() + _MAX_SECONDS
        found = set()
        for rule in self._ask:
            alone = CommandRules(self._commands.model_copy(update={"ask": (rule.text,)}))
            if any(verdict.action == "ask" for verdict in alone._verdicts(whole, _MAX_NESTING, deadline)):
                found.add(rule.text)
        return found

    def _verdicts(self, part: Argv | str | Unjudgeable, nesting_left: int, deadline: float) -> Iterator[Verdict]:
        if isinstance(part, Unjudgeable):
            if self._allow:
                yield _cannot_judge(part.reason)
        elif nesting_left < 0:
            yield _cannot_judge("it nests too many commands")
        elif isinstance(part, str):
            for command in simple_commands(part, deadline):
                yield from self._verdicts(command, nesting_left, deadline)
        elif part:
            verdict = self._judge_argv(part)
            if verdict is not None:
                yield verdict
            for inner in inner_commands(part):
                yield from self._verdicts(inner, nesting_left - 1, deadline)

    def _judge_argv(self, argv: Argv) -> Verdict | None:
        """Judge one program and its arguments, apart from any command that it runs in turn."""
        denying = first_loose_match(self._deny, argv)
        if denying is not None:
            reason = f"The policy denies {_shown(argv)} by the rule {denying!r}. Do without it."
            return Verdict("deny", denying, reason)

        if self._allow:
            if isinstance(argv[0], Computed):
                return _cannot_judge(f"the program {_shown(argv[:1])} is computed at run time")
            denying = first_loose_match(self._deny, argv, assume_worst=True)
            if denying is not None:
                return _cannot_judge(f"a word of {_shown(argv)} is computed at run time, and {denying!r} is denied")

        asking = first_loose_match(self._ask, argv)
        if asking is not None:
            return Verdict("ask", asking, f"{_shown(argv)} needs approval, by the rule {asking!r}.")
        if self._allow:
            return self._judge_by_allow_rules(argv)
        return None

    def _judge_by_allow_rules(self, argv: Argv) -> Verdict:
        allowing = first_exact_match(self._allow, argv)
        if allowing is None:
            return Verdict("deny", None, self._why_not_allowed(argv))
        asking = first_loose_match(self._ask, argv, assume_worst=True)
        if asking is not None:
            return Verdict("ask", asking, f"{_shown(argv)} needs approval, since it could match {asking!r}.")
        return Verdict("allow", allowing, f"The rule {allowing!r} allows {_shown(argv)}.")

    def _why_not_allowed(self, argv: Argv) -> str:
        if argv[0] == WRITE:
            return (
                f"The redirection {_shown(argv)} writes a file, and no rule allows it. "
                "Use a file tool. The operator can add '>' or '> FILE' to commands.allow."
            )
        allowed = ", ".join(repr(rule.text) for rule in self._allow[:_MAX_SHOWN_RULES])
        if len(self._allow) > _MAX_SHOWN_RULES:
            allowed += ", …"
        return f"{_shown(argv)} is not on the policy's allow-list. Use only: {allowed}."


def parse_rules(texts: Sequence[str]) -> list[Rule]:
    return [Rule(text, tuple(shlex.split(text))) for text in texts]


def _size(command: str | Sequence[str]) -> int:
    if isinstance(command, str):
        return len(command)
    return sum(map(len, command))


def _cannot_judge(why: str) -> Verdict:
    reason = f"The command cannot be checked against the policy's rules: {why}. Write it out in plain words."
    return Verdict("deny", None, reason)


def _shown(argv: Argv) -> str:
    text = " ".join(argv[:_MAX_SHOWN_WORDS])
    shown = printable(text[:_MAX_SHOWN_CHARACTERS])
    if len(argv) > _MAX_SHOWN_WORDS or len(text) > _MAX_SHOWN_CHARACTERS:
        shown += "…"
    return f"`{shown}`"


def first_exact_match(rules: list[Rule], argv: Argv) -> str | None:
    for text, words in rules:
        if argv[: len(words)] == words:
            return text
    return None


def first_loose_match(rules: list[Rule], argv: Argv, *, assume_worst: bool = False) -> str | None:
    """Looser than a prefix: `/usr/bin/git -C x push origin --force` is still `git push --force`.

    With `assume_worst`, a computed word is taken for whatever would complete a match.
    """
    base_name = argv[0].rpartition("/")[2]
    for text, words in rules:
        if words[0] not in (argv[0], base_name):
            continue
        arguments = argv[1:]
        operands = [word for word in words[1:] if not word.startswith("-")]
        if not _starts_with_operands(arguments, operands, assume_worst):
            continue
        options = [word for word in words[1:] if word.startswith("-")]
        if all(option in arguments for option in options):
            return text
        if assume_worst and has_computed_word(arguments):
            return text
    return None


def _starts_with_operands(arguments: Argv, operands: list[str], assume_worst: bool) -> bool:
    """Whether these could be the first operands among the arguments, whatever options stand between.

    Only the program knows whether the word after an option is that option's value. So both readings
    are followed. `matched` has, for each reading that still fits, how many operands it has seen.
    """
    matched = {0}
    may_be_value = False
    for word in arguments:
        if len(operands) in matched or not matched:
            break
        if assume_worst and isinstance(word, Computed):
            return True
        is_option = word.startswith("-")
        if not is_option:
            as_operand = {count + 1 for count in matched if operands[count] == word}
            if may_be_value:
                matched |= as_operand
            else:
                matched = as_operand
        may_be_value = is_option and "=" not in word
    return len(operands) in matched

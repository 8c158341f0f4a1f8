"""Judges a program that a running command is about to start. There is no I/O here.

The arguments are final by then, so no shell text is parsed and nothing is unjudgeable. A wrapper is not looked
through either, since what it runs is an exec of its own.

`deny` and `ask` hold at any depth. `allow` cannot: a policy that allows `make` means its compiler too. So it
holds only for what an agent starts, directly or through shells and wrappers. Below a program that it has
allowed, it holds no more.
"""

import os
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from .._policy.sections import Commands
from .rules import Rule, first_exact_match, first_loose_match, parse_rules
from .shell_syntax import Argv
from .wrappers import SHELLS, inner_commands

_INTERPRETER = re.compile(r"node|nodejs|bun|python[0-9.]*")
# Agents and login shells ask these about their surroundings. They change nothing.
_START_UP_HELPERS = {"getconf", "id", "lsb_release", "uname"}
_OWN_PROGRAM = "/proc/self/exe"  # An agent that is one file starts its built-in tools so.
# An agent often names a program by the path at which it has found it.
_SYSTEM_DIRECTORIES = {"/bin", "/sbin", "/usr/bin", "/usr/sbin", "/usr/local/bin"}


class Lineage(NamedTuple):
    """What has been decided about a process, and so holds for those that it starts."""

    speaks_for_agent: bool = False  # It is an agent, or a shell or wrapper that one has started.
    approved: frozenset[str] = frozenset()  # The `ask` rules to which a person has said yes.


class ExecVerdict(NamedTuple):
    action: Literal["allow", "ask", "deny"]
    rule: str | None
    lineage: Lineage  # The program's, if it runs.


class ExecRules:
    def __init__(self, commands: Commands) -> None:
        self._allow = parse_rules(commands.allow)
        self._deny = parse_rules(commands.deny)
        self._ask = parse_rules(commands.ask)
        self._agents = set(commands.agents)

    def is_agent(self, argv: Argv) -> bool:
        """Whether this starts an agent, by its name or as in `node /usr/bin/codex` and `python -m aider`."""
        name = os.path.basename(argv[0])
        if _INTERPRETER.fullmatch(name):
            operands = (word for word in argv[1:] if not word.startswith("-"))
            name = os.path.basename(next(operands, ""))
        return name.removesuffix(".js").removesuffix(".exe") in self._agents

    def judge(self, program: str, argv: Argv, caller: Lineage) -> ExecVerdict:
        """`program` is the file. The caller chooses the first of `argv` freely, so both count as its name."""
        by_file = (program, *argv[1:])
        spellings = (by_file, argv or by_file)
        if caller.speaks_for_agent and _removes_nothing(by_file):
            return ExecVerdict("allow", None, caller)
        denying = _loose_matches(self._deny, spellings)
        if denying:
            return ExecVerdict("deny", denying[0], caller)

        asking = _loose_matches(self._ask, spellings)
        allowing = self._allowing_rule(argv or by_file) if caller.speaks_for_agent else None
        is_agent = any(map(self.is_agent, spellings))
        if caller.speaks_for_agent and self._allow and not is_agent:
            if allowing or asking:
                speaks_for_agent = _runs_another_command(by_file)
            elif _is_start_up_helper(program):
                speaks_for_agent = False
            elif _needs_no_rule(program):
                speaks_for_agent = True
            else:
                return ExecVerdict("deny", None, caller)
        else:
            speaks_for_agent = is_agent

        lineage = Lineage(speaks_for_agent, caller.approved.union(asking))
        unanswered = [rule for rule in asking if rule not in caller.approved]
        if unanswered:
            return ExecVerdict("ask", unanswered[0], lineage)
        return ExecVerdict("allow", asking[0] if asking else allowing, lineage)

    def _allowing_rule(self, argv: Argv) -> str | None:
        rule = first_exact_match(self._allow, argv)
        directory, name = os.path.split(argv[0])
        if rule is None and directory in _SYSTEM_DIRECTORIES:
            return first_exact_match(self._allow, (name, *argv[1:]))
        return rule


def _loose_matches(rules: list[Rule], spellings: Sequence[Argv]) -> list[str]:
    return [rule.text for rule in rules if any(first_loose_match([rule], argv) for argv in spellings)]


def _runs_another_command(argv: Argv) -> bool:
    return any(inner_commands(argv))


def _removes_nothing(argv: Argv) -> bool:
    """Claude Code tries its own guard around `rm` so before each command, and drops the guard if that fails."""
    return os.path.basename(argv[0]) == "rm" and argv[1:] == ("-f",)


def _is_start_up_helper(program: str) -> bool:
    directory, name = os.path.split(program)
    return directory in _SYSTEM_DIRECTORIES and name in _START_UP_HELPERS


def _needs_no_rule(program: str) -> bool:
    """An agent could do nothing without these. What they start is judged in turn."""
    name = os.path.basename(program)
    return program == _OWN_PROGRAM or name in SHELLS or name == "env"

"""A merge, rebase, cherry-pick or revert that has stopped, so that either side can finish what the other began.

It comes out only as listed files with listed forms. None of them names a program, and each commit passes the gate.
"""

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress

from ..._git import config
from ..._workspace.paths import join
from ..check import Check, Finding
from .base import Base
from .directory import OBJECT_ID, GitDirectory
from .gate import Verdict
from .held import HeldWork
from .host import HostRepository
from .references import NAME

State = dict[str, str]  # the text of each file, by its path from a checkout's git directory

_COMMITS = rf"({OBJECT_ID}\n?)+"
_TEXT = r"[^\0]*"
_FLAG = r"\n?"
_QUOTED = r"'([^'\n\0]|'\\['!]')*'"
_OPTION = r"(ours|theirs|patience|ignore-(space-change|all-space|space-at-eol|cr-at-eol)|(no-)?renormalize)"
# With a reftable these are references, and not files.
_REFERENCES = ("CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD", "MERGE_AUTOSTASH")
AUTOSTASHES = ("MERGE_AUTOSTASH", "rebase-merge/autostash")
_FOLDERS = ("rebase-merge", "sequencer", "rebase-apply")
_REBASE_TODO = "rebase-merge/git-rebase-todo"
_TODOS = (_REBASE_TODO, "sequencer/todo")
_DONE = "rebase-merge/done"
_OPTIONS = "sequencer/opts"
_SIGNING = "rebase-merge/gpg_sign_opt"
_ORIGINAL_HEAD = "rebase-merge/orig-head"
# The other files that may come out, each with the form that its whole text must have.
_FORMS = {
    "MERGE_HEAD": _COMMITS,
    "MERGE_MODE": r"(no-ff)?",
    "MERGE_MSG": _TEXT,
    "SQUASH_MSG": _TEXT,
    "CHERRY_PICK_HEAD": _COMMITS,
    "REVERT_HEAD": _COMMITS,
    "REBASE_HEAD": _COMMITS,
    "MERGE_AUTOSTASH": _COMMITS,
    "sequencer/head": _COMMITS,
    "sequencer/abort-safety": rf"{OBJECT_ID}?\n?",
    "sequencer/opts": _TEXT,
    "rebase-merge/head-name": rf"(detached HEAD|(?=refs/heads/){NAME.pattern})\n?",
    "rebase-merge/onto": _COMMITS,
    "rebase-merge/orig-head": _COMMITS,
    "rebase-merge/stopped-sha": _COMMITS,
    "rebase-merge/amend": _COMMITS,
    "rebase-merge/autostash": _COMMITS,
    "rebase-merge/squash-onto": _COMMITS,
    "rebase-merge/msgnum": r"\d+\n?",
    "rebase-merge/end": r"\d+\n?",
    "rebase-merge/message": _TEXT,
    "rebase-merge/message-squash": _TEXT,
    "rebase-merge/message-fixup": _TEXT,
    "rebase-merge/current-fixups": r"((fixup|squash) [0-9a-f]+\n?)*",
    "rebase-merge/rewritten-list": rf"({OBJECT_ID} {OBJECT_ID}\n)*",
    "rebase-merge/rewritten-pending": rf"({OBJECT_ID}\n)*",
    "rebase-merge/author-script": rf"(GIT_AUTHOR_(NAME|EMAIL|DATE)={_QUOTED}\n){{3}}",
    "rebase-merge/signoff": r"--signoff\n?",
    "rebase-merge/allow_rerere_autoupdate": r"--(no-)?rerere-autoupdate\n?",
    "rebase-merge/strategy": r"(ort|recursive)\n?",
    "rebase-merge/strategy_opts": rf"( ?[\"']?(--)?{_OPTION}[\"']?)*\n?",
    "rebase-merge/interactive": _FLAG,
    "rebase-merge/quiet": _FLAG,
    "rebase-merge/verbose": _FLAG,
    "rebase-merge/drop_redundant_commits": _FLAG,
    "rebase-merge/keep_redundant_commits": _FLAG,
    "rebase-merge/no-reschedule-failed-exec": _FLAG,
    "rebase-merge/reschedule-failed-exec": _FLAG,
    "rebase-merge/cdate_is_adate": _FLAG,
    "rebase-merge/ignore_date": _FLAG,
}
# `options.strategy` is left out, since it names a program.
_SEQUENCER_OPTIONS = {
    "options.allow-empty",
    "options.allow-empty-message",
    "options.allow-ff",
    "options.allow-rerere-auto",
    "options.default-msg-cleanup",
    "options.drop-redundant-commits",
    "options.edit",
    "options.keep-redundant-commits",
    "options.mainline",
    "options.no-commit",
    "options.record-origin",
    "options.signoff",
}
_STEP = re.compile(
    r"(?P<action>(?:pick|reword|edit|squash|fixup|drop|revert|[presfd])(?: -[cC])?)"
    r" (?P<commit>[0-9a-f]{4,64})(?P<subject> .*|)"
)
_HARMLESS_STEP = re.compile(r"|#.*|break|b|noop")
_EXEC = re.compile(r"\s*(exec|x)\s.*")
_MAX_FILES = 2000  # Each is read in every round, and a command can make any number.


class _UnlistedError(Exception):
    """A part of the state may not come out, and git could not go on without it."""


def without_programs(todo: str, persons: str) -> str:
    """A list of steps without its `exec` lines, but for those that the person's own list has."""
    allowed = set(persons.split("\n"))
    return "\n".join(line for line in todo.split("\n") if line in allowed or not _EXEC.fullmatch(line))


def _allowed_part(inner: State, host: State) -> State:
    """What may come out. Raises _UnlistedError if git could not go on from that alone."""
    if has_patches(inner):
        raise _UnlistedError
    state = {}
    for name, text in inner.items():
        if name in _TODOS or name == _DONE:
            # A step of the person's moves from the list of those to do to the list of those done.
            persons_steps = host.get(_REBASE_TODO, "") + "\n" + host.get(name, "")
            state[name] = _allowed_steps(text, persons_steps)
        elif name in _FORMS:
            if not re.fullmatch(_FORMS[name], text):
                raise _UnlistedError
            state[name] = text
    if _OPTIONS in state:
        state[_OPTIONS] = _allowed_options(state[_OPTIONS])
    if "MERGE_HEAD" not in state:  # The person's next commit would apply a stash that belongs to no merge.
        state.pop("MERGE_AUTOSTASH", None)
    return state


def has_patches(state: State) -> bool:
    """Whether it is the state of `git am`. Its patches could change any file, and the gate knows only commits."""
    return any(name.startswith("rebase-apply/") for name in state)


def _allowed_options(text: str) -> str:
    """The file is written anew, so that git reads nothing that our parser did not see."""
    options = config.parse_leniently(os.fsencode(text))
    if any(option.key not in _SEQUENCER_OPTIONS for option in options):
        raise _UnlistedError
    return os.fsdecode(config.render(options))


def _allowed_steps(todo: str, persons: str) -> str:
    kept = without_programs(todo, persons)
    for line in kept.split("\n"):
        # The `exec` lines that are left are the person's own.
        if not any(form.fullmatch(line) for form in (_STEP, _HARMLESS_STEP, _EXEC)):
            raise _UnlistedError
    return kept


def commits_in(state: State) -> set[str]:
    """The commits from which git would take files if it went on. Some are abbreviated."""
    found: set[str] = set()
    for name, text in state.items():
        if name in _TODOS:
            steps = (_STEP.fullmatch(line) for line in text.split("\n"))
            found.update(step["commit"] for step in steps if step)
        elif _FORMS.get(name) == _COMMITS:
            found.update(text.split())
    return found


def _with_full_ids(todo: str, commits: Mapping[str, str]) -> str:
    """After the gate has passed it, a command could make an abbreviation mean a branch, or another commit."""
    lines = []
    for line in todo.split("\n"):
        if step := _STEP.fullmatch(line):
            line = f"{step['action']} {commits[step['commit']]}{step['subject']}"
        lines.append(line)
    return "\n".join(lines)


def _unsigned(state: State) -> State:
    """No key enters the sandbox, so there git must not try to sign."""
    state = {name: text for name, text in state.items() if not name.endswith("/gpg_sign_opt")}
    if _OPTIONS in state:
        state[_OPTIONS] = re.sub(r"(?m)^\s*gpg-sign\b.*\n", "", state[_OPTIONS])
    return state


def read_state(directory: GitDirectory) -> State:
    """The files of a checkout's unfinished operation, including those that may not come out."""
    top = directory.entries()
    names = [name for name in _FORMS if name in top and not top[name]]
    for folder in _FOLDERS:
        if top.get(folder):
            names += [f"{folder}/{name}" for name in sorted(directory.entries(folder))[:_MAX_FILES]]
    contents = {name: directory.read(name) for name in names if not name.endswith(".lock")}
    return {name: os.fsdecode(content) for name, content in contents.items() if content is not None}


def _write_state(directory: GitDirectory, before: State, state: State) -> None:
    for name, text in state.items():
        if before.get(name) != text:
            directory.write(name, os.fsencode(text))
    for name in before.keys() - state.keys():
        directory.remove(name)
    for folder in _FOLDERS:
        if not any(name.startswith(f"{folder}/") for name in state):
            directory.remove(folder)


def _digest(state: State) -> str:
    if not state:
        return ""
    return hashlib.sha256(ascii(sorted(state.items())).encode()).hexdigest()


class UnfinishedExchange:
    """The state of one checkout crosses as a whole. If both sides have changed it, the host's stands."""

    def __init__(self, host: HostRepository, inner: GitDirectory, checkout: str, base: Base, held: HeldWork) -> None:
        self._host = host
        self._checkout = checkout
        self._base = base
        self._held = held
        self._host_directory = host.files.below(checkout)
        self._inner_directory = inner.below(checkout)
        self._on_host: State = {}
        self._inside: State = {}
        self.outgoing: State | None = None  # None if commands have changed nothing, or it may not come out

    def _agreed_digests(self) -> list[str]:
        """The host's and the inner one. They can differ, since some files and lines never cross."""
        return self._base.unfinished.get(self._checkout, ["", ""])

    def _agree(self, inside: State) -> None:
        self._base.unfinished[self._checkout] = [_digest(self._on_host), _digest(inside)]

    def _changed_by_person(self) -> bool:
        host_digest, _ = self._agreed_digests()
        return _digest(self._on_host) != host_digest

    def _changed_only_by_commands(self) -> bool:
        _, inner_digest = self._agreed_digests()
        return _digest(self._inside) != inner_digest and not self._changed_by_person()

    def read(self) -> None:
        self._inside = read_state(self._inner_directory)
        self._on_host = self._read_host()
        self.outgoing = None
        if self._changed_only_by_commands():
            with suppress(_UnlistedError):
                self.outgoing = _allowed_part(self._inside, self._on_host)

    def _read_host(self) -> State:
        state = read_state(self._host_directory)
        if self._host.has_reftable:
            found = self._host.resolve(join(self._checkout, name) for name in _REFERENCES)
            state |= {name.rpartition("/")[2]: f"{value}\n" for name, value in found.items()}
        return state

    def send(self, commits: Mapping[str, str], verdict: Verdict, check: Check) -> None:
        """`commits` has the commit behind each id or abbreviation that the host has."""
        if not self._changed_only_by_commands():
            return
        state = self.outgoing
        if state is None or not _all_commits_pass(state, commits, verdict):
            is_unfinished = bool(self._inside.keys() - {"REBASE_HEAD"})  # git leaves that one behind.
            if check.between_commands and is_unfinished:
                message = "has a merge or rebase that is unfinished, and that only a command can finish or abort"
                self._report(message, check)
            return
        if any(state.get(name) != self._inside.get(name) for name in _TODOS):
            self._report("has an unfinished rebase whose `exec` lines run only if a command continues it", check)
        state |= {name: _with_full_ids(state[name], commits) for name in _TODOS if name in state}
        self._write_host(state)
        self._on_host = self._read_host()
        self._agree(self._inside)

    def _report(self, message: str, check: Check) -> None:
        self._held.report_once(Finding(self._held.git_directory, "held", message), check)

    def _write_host(self, state: State) -> None:
        before = dict(self._on_host)
        # An autostash may be the only copy of the person's uncommitted work.
        for name in AUTOSTASHES:
            if name in before and before[name] != state.get(name):
                self._host.remember({"autostash": before[name].strip()})
        # The person's rebase goes on signing when they take it up again.
        is_same_rebase = before.get(_ORIGINAL_HEAD) == state.get(_ORIGINAL_HEAD)
        if _SIGNING in before and is_same_rebase:
            state[_SIGNING] = before[_SIGNING]
        if self._host.has_reftable:
            for name in _REFERENCES:
                old = before.pop(name, None)
                new = state.pop(name, None)
                if old != new:
                    commit = new.split()[0] if new else None
                    self._host.set(join(self._checkout, name), commit, "sandbox")
        _write_state(self._host_directory, before, state)

    def bring_in(self) -> None:
        if self._changed_by_person():
            state = _unsigned(self._on_host)
            _write_state(self._inner_directory, self._inside, state)
            self._agree(state)


def _all_commits_pass(state: State, commits: Mapping[str, str], verdict: Verdict) -> bool:
    return all(name in commits and commits[name] not in verdict.refused for name in commits_in(state))

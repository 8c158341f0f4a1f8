"""A merge, rebase, cherry-pick or revert that has stopped, so that either side can finish what the other began.

It comes out only as listed files with listed forms. None of them names a program, and each commit passes the gate.
"""

import hashlib
import os
import re
from collections.abc import Mapping

from ..._git import config
from ..._workspace.paths import join
from ..look import Finding, Look
from .base import Base
from .directory import OBJECT_ID, GitDirectory
from .gate import Verdict
from .holding import Holding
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
_AUTOSTASHES = ("MERGE_AUTOSTASH", "rebase-merge/autostash")
_FOLDERS = ("rebase-merge", "sequencer", "rebase-apply")
_TODOS = ("rebase-merge/git-rebase-todo", "sequencer/todo")
_DONE = "rebase-merge/done"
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
_SEQUENCER_OPTIONS = {
    f"options.{name}"
    for name in (
        *(
            "no-commit",
            "edit",
            "allow-empty",
            "allow-empty-message",
            "keep-redundant-commits",
            "drop-redundant-commits",
        ),
        *("signoff", "record-origin", "allow-ff", "mainline", "allow-rerere-auto", "default-msg-cleanup"),
    )
}
_STEP = re.compile(r"((?:pick|reword|edit|squash|fixup|drop|revert|[presfd])(?: -[cC])?) ([0-9a-f]{4,64})( .*|)")
_HARMLESS_STEP = re.compile(r"|#.*|break|b|noop")
_EXEC = re.compile(r"\s*(exec|x)\s.*")
_MAX_FILES = 2000


class _UnlistedError(Exception):
    pass


def without_programs(todo: str, persons: str) -> str:
    """A list of steps without its `exec` lines, but for those that the person's own list has."""
    allowed = set(persons.split("\n"))
    return "\n".join(line for line in todo.split("\n") if line in allowed or not _EXEC.fullmatch(line))


def _listed(inner: State, host: State) -> State:
    """What may come out. Raises _UnlistedError if git could not go on from that alone."""
    state = {}
    for name, text in inner.items():
        if name.startswith("rebase-apply/"):  # Its patches could change any file, and the gate knows only commits.
            raise _UnlistedError
        if name in (*_TODOS, _DONE):
            state[name] = _listed_steps(text, host.get(_TODOS[0], "") + "\n" + host.get(name, ""))
        elif name in _FORMS:
            if not re.fullmatch(_FORMS[name], text):
                raise _UnlistedError
            state[name] = text
    if "sequencer/opts" in state:
        options = config.parse_leniently(os.fsencode(state["sequencer/opts"]))
        if any(each.key not in _SEQUENCER_OPTIONS for each in options):
            raise _UnlistedError
        state["sequencer/opts"] = os.fsdecode(config.render(options))
    if "MERGE_HEAD" not in state:  # The next commit would apply it.
        state.pop("MERGE_AUTOSTASH", None)
    return state


def _listed_steps(todo: str, persons: str) -> str:
    kept = without_programs(todo, persons)
    for line in kept.split("\n"):
        if not (_STEP.fullmatch(line) or _HARMLESS_STEP.fullmatch(line) or _EXEC.fullmatch(line)):
            raise _UnlistedError
    return kept


def commits_in(state: State) -> set[str]:
    """Those from which git would take files. Some are abbreviated."""
    found: set[str] = set()
    for name, text in state.items():
        if name in _TODOS:
            found.update(step[2] for line in text.split("\n") if (step := _STEP.fullmatch(line)))
        elif _FORMS.get(name) == _COMMITS:
            found.update(text.split())
    return found


def _spelled_out(todo: str, commits: Mapping[str, str]) -> str:
    """An abbreviation could come to mean a branch, or another commit."""
    steps = ((line, _STEP.fullmatch(line)) for line in todo.split("\n"))
    return "\n".join(f"{step[1]} {commits[step[2]]}{step[3]}" if step else line for line, step in steps)


def _unsigned(state: State) -> State:
    """No key enters the sandbox, so there git must not try to sign."""
    state = {name: text for name, text in state.items() if not name.endswith("/gpg_sign_opt")}
    if "sequencer/opts" in state:
        state["sequencer/opts"] = re.sub(r"(?m)^\s*gpg-sign\b.*\n", "", state["sequencer/opts"])
    return state


def read_state(directory: GitDirectory) -> State:
    present = directory.entries()
    names = [name for name in _FORMS if present.get(name) is False]
    for folder in _FOLDERS:
        if present.get(folder):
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
    return hashlib.sha256(ascii(sorted(state.items())).encode()).hexdigest() if state else ""


class UnfinishedExchange:
    def __init__(self, host: HostRepository, inner: GitDirectory, checkout: str, base: Base, holding: Holding) -> None:
        self._host, self._checkout, self._base, self._holding = host, checkout, base, holding
        self._host_directory, self._inner_directory = host.files.below(checkout), inner.below(checkout)
        self._on_host: State = {}
        self._inside: State = {}
        self.outgoing: State | None = None

    @property
    def _digests(self) -> list[str]:
        return self._base.unfinished.get(self._checkout, ["", ""])

    def read(self) -> None:
        self._inside = read_state(self._inner_directory)
        self._on_host = self._read_host()
        self.outgoing = None
        if self._is_commands_turn:
            try:
                self.outgoing = _listed(self._inside, self._on_host)
            except _UnlistedError:
                return

    @property
    def _is_commands_turn(self) -> bool:
        return _digest(self._on_host) == self._digests[0] and _digest(self._inside) != self._digests[1]

    def _read_host(self) -> State:
        state = read_state(self._host_directory)
        if self._host.has_reftable:
            found = self._host.resolve(join(self._checkout, name) for name in _REFERENCES)
            state |= {name.rpartition("/")[2]: f"{value}\n" for name, value in found.items()}
        return state

    def send(self, commits: Mapping[str, str], verdict: Verdict, look: Look) -> None:
        if not self._is_commands_turn:
            return
        state = self.outgoing
        if state is None or any(name not in commits or commits[name] in verdict.refused for name in commits_in(state)):
            if look.is_boundary and self._inside.keys() - {"REBASE_HEAD"}:
                message = "has a merge or rebase that is unfinished, and that only a command can finish or abort"
                self._holding.tell(Finding(self._holding.name, "held", message), look)
            return
        if any(state.get(name) != self._inside.get(name) for name in _TODOS):
            message = "has an unfinished rebase whose `exec` lines run only if a command continues it"
            self._holding.tell(Finding(self._holding.name, "held", message), look)
        state |= {name: _spelled_out(state[name], commits) for name in _TODOS if name in state}
        self._write_host(state)
        self._on_host = self._read_host()
        self._base.unfinished[self._checkout] = [_digest(self._on_host), _digest(self._inside)]

    def _write_host(self, state: State) -> None:
        before = dict(self._on_host)
        for name in _AUTOSTASHES:
            if name in before and before[name] != state.get(name):
                self._host.remember({"autostash": before[name].strip()})
        # The person's rebase goes on signing when they take it up again.
        signing = "rebase-merge/gpg_sign_opt"
        if signing in before and before.get("rebase-merge/orig-head") == state.get("rebase-merge/orig-head"):
            state[signing] = before[signing]
        for name in _REFERENCES if self._host.has_reftable else ():
            old, new = before.pop(name, None), state.pop(name, None)
            if old != new:
                self._host.set(join(self._checkout, name), new and new.split()[0], "sandbox")
        _write_state(self._host_directory, before, state)

    def bring_in(self) -> None:
        if _digest(self._on_host) != self._digests[0]:
            state = _unsigned(self._on_host)
            _write_state(self._inner_directory, self._inside, state)
            self._base.unfinished[self._checkout] = [_digest(self._on_host), _digest(state)]

"""The question at the end of a run on a terminal: accept or drop what the run has left held."""

import sys
import termios
from pathlib import Path

from ... import SandboxError
from ..._base.text import printable
from ..options import complain
from .set_aside import accept, diff_of, discard, name_of, waiting

_QUESTION = "Accept, drop, or leave for later? [a/d/L] "


def ask_about_held(workspace: Path, since: float) -> None:
    """Of what was held after `since`. Commits come first, since accepting them also puts their files in place."""
    fresh = [held for held in waiting(workspace, []) if held.time >= since]
    for held in sorted(fresh, key=lambda held: held.commit is None):
        if held not in waiting(workspace, []):
            continue
        print(printable(f"\nHeld: {name_of(held, workspace)} ({held.reason})\n{diff_of(held, workspace)}"), end="")
        termios.tcflush(sys.stdin, termios.TCIFLUSH)  # What was typed for the command is no answer.
        try:
            answer = input(_QUESTION).strip().lower()
        except (EOFError, KeyboardInterrupt):
            print()
            return
        try:
            if answer in ("a", "accept"):
                accept(held, workspace, shows_diff=False)
            elif answer in ("d", "drop"):
                discard(held, workspace)
        except SandboxError as error:
            complain(str(error))

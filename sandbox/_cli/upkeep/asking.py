"""The question at the end of a run on a terminal: accept or drop what the run has left held."""

import sys
import termios
from pathlib import Path

from ... import SandboxError, manage
from ..._base.text import printable
from ..endings import complain
from .set_aside import accept_and_tell, drop_and_tell

_QUESTION = "Accept, drop, or leave for later? [a/d/L] "


def ask_about_held(workspace: Path, since: float) -> None:
    """Of what was held after `since`. Commits come first, since accepting them also puts their files in place."""
    fresh = [held for held in manage.list_held(workspace) if held.created.timestamp() >= since]
    for held in sorted(fresh, key=lambda held: held.commit is None):
        if held not in manage.list_held(workspace):
            continue
        print(printable(f"\nHeld: {held.name} ({held.reason})\n{manage.diff_held(held)}"), end="")
        termios.tcflush(sys.stdin, termios.TCIFLUSH)  # What was typed for the command is no answer.
        try:
            answer = input(_QUESTION).strip().lower()
        except (EOFError, KeyboardInterrupt):
            print()
            return
        try:
            if answer in ("a", "accept"):
                accept_and_tell(held, shows_diff=False)
            elif answer in ("d", "drop"):
                drop_and_tell(held)
        except SandboxError as error:
            complain(str(error))

"""What is said when a command has ended. It imports little, since `quick.py` uses it too."""

import shlex
import sys

from .._base.errors import FileError
from .._base.text import printable

TIMED_OUT = 124
SANDBOX_FAILED = 125
_MAX_NAMED = 10


def complain(message: str) -> None:
    print(f"sandbox: {printable(message)}", file=sys.stderr, flush=True)


def denial_summary(destinations: list[str], *, joined: str | None) -> str:
    """Comes last, where a long output cannot push it off the screen. `joined` names a sandbox that still runs."""
    hosts = list(dict.fromkeys(destinations))
    named = [shlex.quote(host) for host in hosts[:_MAX_NAMED]]
    if joined:
        remedy = f"Allow with: sandbox allow --id {shlex.quote(joined)} {' '.join(named)}"
    else:
        remedy = f"For one run, allow with: {' '.join(f'--allow-host {host}' for host in named)}"
    if len(hosts) > _MAX_NAMED:
        remedy += f" (and {len(hosts) - _MAX_NAMED} more)"
    noun = "destination" if len(hosts) == 1 else "destinations"
    return f"Denied: {len(hosts)} {noun}. {remedy}"


def timeout_message(seconds: float) -> str:
    return f"Killed after {seconds:g} s. Allow more with --timeout; 0 sets no deadline."


def unwritable(stream: str, error: OSError) -> Exception:
    """What to raise for it. A reader that has gone is no failure, and is passed on as it is."""
    if isinstance(error, BrokenPipeError):
        return error
    return FileError(f"The command was stopped, since its {stream} cannot be written: {error.strerror}.")

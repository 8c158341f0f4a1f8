"""The start and the end of the `sandbox` process."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from .._base.errors import SandboxError
from .choices import OPTIONS, Choices
from .endings import complain

_THREAD_SECONDS = 1


class _Complaints(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(record.getMessage())


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # in an ASCII locale
    logging.getLogger("sandbox").addHandler(_Complaints(logging.WARNING))
    arguments = sys.argv[1:]
    try:
        program = _load(arguments)
        gc.freeze()
        gc.enable()
        program()
    except (SandboxError, OSError) as error:
        complain(str(error))
        sys.exit(1)
    finally:
        ending = sys.exception()
        if isinstance(ending, SystemExit):
            _end(ending, is_run=arguments[:1] == ["run"])


def _load(arguments: list[str]) -> Callable[[], object]:
    """Import what the arguments ask for. The function that comes back runs it, and raises `SystemExit`."""
    if _is_run_without_options(arguments):
        from .running import run_command

        return partial(_exit_as_typer_would, partial(run_command, Choices(), arguments[2:]))
    from .commands import application

    return partial(application(arguments[0] if arguments else None), prog_name="sandbox")


def _is_run_without_options(arguments: list[str]) -> bool:
    """Then typer would have nothing to parse and no mistake to explain."""
    if len(arguments) < 3 or arguments[:2] != ["run", "--"]:
        return False
    return not any(option.variable in os.environ for option in OPTIONS.values() if option.variable)


def _exit_as_typer_would(command: Callable[[], int]) -> NoReturn:
    try:
        sys.exit(command())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        sys.exit(1)


def _end(ending: SystemExit, *, is_run: bool) -> None:
    """Exit at once where Python's own way would hang, or would only take time."""
    code = ending.code if isinstance(ending.code, int) else int(bool(ending.code))
    if _has_stuck_thread():
        _flush_output()
        os._exit(code)
    # Freeing each module's objects takes a twentieth of a short run. Other commands may have loaded someone's tools,
    # which could rely on it to close their files.
    if is_run:
        atexit._run_exitfuncs()
        if _flush_output():  # Otherwise Python reports the failure as it exits.
            os._exit(code)


def _has_stuck_thread() -> bool:
    """A plain tool that was cancelled may block for good, and Python would wait for it."""
    deadline = time.monotonic() + _THREAD_SECONDS
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                return True
    return False


def _flush_output() -> bool:
    """Whether all of it was written."""
    try:
        for stream in (sys.stdout, sys.stderr):
            if stream is not None:  # Its descriptor was closed when Python started.
                stream.flush()
    except (OSError, ValueError):
        return False
    return True

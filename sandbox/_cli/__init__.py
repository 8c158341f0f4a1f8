"""The `sandbox` command. Each module imports what is slow only in the command that needs it."""

import io
import logging
import os
import sys
import threading
import time
from contextlib import suppress
from typing import Annotated

import typer

from .. import SandboxError
from .._base.places import APPLICATION
from . import run, serve, shell
from .options import complain
from .upkeep import audit, checkpoints, containers, doctor, homes, init, policy, set_aside, tools, views

app = typer.Typer(
    help="Run an AI agent's commands and file edits under one policy.\n\nStart with: sandbox run -- 'ls -l'",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
for command in (
    shell.shell,
    init.init,
    doctor.doctor,
    checkpoints.checkpoint,
    checkpoints.diff,
    checkpoints.rollback,
    views.views,
    views.apply,
    views.discard,
    containers.ps,
    containers.prune,
):
    app.command()(command)
tools.register(app)
serve.register(app)
app.add_typer(policy.app, name="policy")
app.add_typer(audit.app, name="audit")
app.add_typer(set_aside.app, name="set-aside")
app.add_typer(homes.app, name="home")
app.add_typer(views.snapshots, name="snapshot")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"sandbox {version(APPLICATION)}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


class _Complaints(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(record.getMessage())


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # in an ASCII locale
    logging.getLogger("sandbox").addHandler(_Complaints(logging.WARNING))
    try:
        app(prog_name="sandbox")
    except (SandboxError, OSError) as error:
        complain(str(error))
        sys.exit(1)
    finally:
        _leave_stuck_threads()


def _leave_stuck_threads() -> None:
    """A plain tool that was cancelled may block for good, and Python would wait for it."""
    ending, deadline = sys.exception(), time.monotonic() + 1
    for thread in threading.enumerate():
        if isinstance(ending, SystemExit) and not thread.daemon and thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                with suppress(OSError, ValueError):
                    sys.stdout.flush()
                os._exit(ending.code if isinstance(ending.code, int) else int(bool(ending.code)))

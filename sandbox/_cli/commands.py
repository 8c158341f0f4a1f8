"""The full command line."""

from importlib import import_module
from typing import Annotated

import typer

from .._base.places import APPLICATION

# Each command's module, and its function or group there.
_COMMANDS = {
    "run": "run.run",
    "shell": "shell.shell",
    "init": "upkeep.init.init",
    "doctor": "upkeep.doctor.doctor",
    **{name: f"upkeep.checkpoints.{name}" for name in ("checkpoint", "diff", "rollback")},
    **{name: f"upkeep.views.{name}" for name in ("views", "apply", "discard")},
    **{name: f"steering.{name}" for name in ("ps", "logs", "allow", "publish", "approve", "stop")},
    "prune": "upkeep.prune.prune",
    "call": "call.call",
    "mcp": "mcp.mcp",
    "serve": "serve.serve",
    **{name: f"backup.{name}" for name in ("backup", "restore")},
    "tools": "upkeep.tools.app",
    "token": "serve.tokens",
    "policy": "upkeep.policy.app",
    "audit": "upkeep.audit.app",
    "set-aside": "upkeep.set_aside.app",
    "home": "upkeep.homes.app",
    "snapshot": "upkeep.views.snapshots",
}


def application(wanted: str | None = None) -> typer.Typer:
    """With only the `wanted` command, if that is one, so that no other is loaded."""
    app = typer.Typer(
        help="Run an AI agent's commands and file edits under one policy.\n\nStart with: sandbox run -- 'ls -l'",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for name in [wanted] if wanted in _COMMANDS else _COMMANDS:
        module, _, attribute = _COMMANDS[name].rpartition(".")
        if isinstance(command := getattr(import_module(f".{module}", __package__), attribute), typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name, context_settings={"allow_interspersed_args": name != "run"})(command)
    return app


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"sandbox {version(APPLICATION)}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass

"""What the commands that load tools share."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from .. import Sandbox, SandboxPolicy
from .options import complain

OnlyOption = Annotated[str | None, typer.Option("--tools", metavar="A,B", help="Offer only these tools.")]
PathsOption = Annotated[
    list[Path] | None, typer.Option("--tool-path", metavar="PATH", help="A tool module, or a folder of them. Repeats.")
]
DiscoverOption = Annotated[
    bool, typer.Option("--discover", help="Also load tools from the usual folders and from installed plugins.")
]


def sandbox_with_tools(
    workspace: Path, policy: SandboxPolicy, only: str | None, paths: list[Path] | None, discover: bool
) -> Sandbox:
    names = None if only is None else only.replace(",", " ").split()
    return Sandbox(workspace, policy, tool_paths=paths or (), discover=discover, only_tools=names, on_progress=complain)


def claim_stdout() -> int:
    """A descriptor of stdout for our own use. What tools print, and programs that they start, goes to stderr.

    It is never given back: a tool's thread or exit handler may print later.
    """
    sys.stdout.flush()
    ours = os.dup(1)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return ours

"""The options that commands share, and the way a command runs a sandbox."""

import signal
import sys
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn

import anyio
import typer

from .. import PolicyError, SandboxError, SandboxPolicy
from .._base.concurrency import owned_tasks
from .._base.text import printable
from .._base.units import parse_duration

SANDBOX_FAILED = 125
_NO_DEADLINE = 10 * 365 * 86400.0

WorkspaceOption = Annotated[
    Path, typer.Option("--workspace", "-w", metavar="DIR", help="The directory that the agent works in.")
]
PolicyOption = Annotated[
    str,
    typer.Option(
        "--policy",
        "-p",
        envvar="SANDBOX_POLICY",
        metavar="FILE_OR_PRESET",
        help="A TOML or JSON file, or default, trusted, read-only, ci or untrusted.",
    ),
]
BackendOption = Annotated[
    str | None, typer.Option("--backend", metavar="NAME", help="auto, local, docker or kubernetes.")
]
ImageOption = Annotated[str | None, typer.Option("--image", metavar="IMAGE", help="Run in a container of this image.")]
TimeoutOption = Annotated[
    str | None, typer.Option("--timeout", metavar="DURATION", help="A command's deadline, as 90 or 5m; 0 for none.")
]
AuditOption = Annotated[
    Path | None, typer.Option("--audit-log", metavar="FILE", help="Record every call in this file.")
]
RepositoryOption = Annotated[
    Path | None,
    typer.Option(
        "--repository", metavar="DIR", help="Grant the repository that this linked worktree or subfolder belongs to."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def effective_policy(
    file_or_preset: str,
    backend: str | None = None,
    image: str | None = None,
    timeout: str | None = None,
    audit_log: Path | None = None,
) -> SandboxPolicy:
    policy = SandboxPolicy.find(file_or_preset)
    changes: dict[str, Any] = {}
    if image is not None:
        changes |= {"container": {"image": image}, **({"backend": "docker"} if policy.backend == "local" else {})}
    if backend is not None:
        changes["backend"] = backend.lower()
    if audit_log is not None:
        changes["audit_log"] = audit_log
    if timeout is not None:
        try:
            seconds = parse_duration(timeout) or _NO_DEADLINE
        except ValueError as error:
            raise PolicyError(f"--timeout: {error}") from None
        changes |= {"bash_timeout": seconds, "max_timeout": max(seconds, policy.max_timeout)}
    return policy.replace(**changes) if changes else policy


def complain(message: str) -> None:
    print(f"sandbox: {printable(message)}", file=sys.stderr, flush=True)


def run_and_exit(work: Callable[[], Awaitable[int]]) -> NoReturn:
    """Exit with what `work` returns, or 125 if the sandbox fails. A signal cancels it, so that it clears up first."""
    raise typer.Exit(run_interruptibly(work))


def run_interruptibly(work: Callable[[], Awaitable[int]]) -> int:
    code = 0

    async def main() -> None:
        nonlocal code

        async def cancel_on_signal() -> None:
            nonlocal code
            async for number in received:
                code = 128 + number
                tasks.cancel_scope.cancel()

        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as received:
            async with owned_tasks() as tasks:
                tasks.start_soon(cancel_on_signal)
                code = await work()

    try:
        anyio.run(main)
    except (SandboxError, OSError) as error:
        complain(str(error))
        return SANDBOX_FAILED
    return code


def print_table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())

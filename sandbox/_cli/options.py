"""What commands share of typer: their common options, and the way that they exit and print tables."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn, get_args

import typer

from .._base.text import printable
from .choices import POLICY, SERVER, Choices, Option
from .interrupting import run_interruptibly


def _for_typer(declared: Option) -> Any:
    flags = [declared.flag, declared.short] if declared.short else [declared.flag]
    return typer.Option(*flags, metavar=declared.value, help=declared.meaning, envvar=declared.variable)


def option(name: str, value: str | None, meaning: str) -> Any:
    return _for_typer(Option(name, value, meaning))


WorkspaceOption = Annotated[
    Path, typer.Option("--workspace", "-w", metavar="DIR", help="The directory that the agent works in.")
]
PolicyOption = Annotated[str, _for_typer(POLICY)]
ServerOption = Annotated[str | None, _for_typer(SERVER)]
IdOption = Annotated[
    str | None,
    typer.Option("--id", envvar="SANDBOX_ID", metavar="ID", help="That server's sandbox, in place of a new one."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
UserOption = Annotated[str | None, option("--user", "USER[:GROUP]", "Run as this user of a machine.")]


def _shared_parameter(name: str) -> inspect.Parameter:
    value_type, declared = get_args(Choices.__annotations__[name])
    annotation = Annotated[value_type, _for_typer(declared)]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=getattr(Choices, name), annotation=annotation
    )


def takes(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command these options of `Choices`, gathered in its parameter `chosen`."""

    def extend(command: Callable[..., None]) -> Callable[..., None]:
        def gathering(**given: Any) -> None:
            command(chosen=Choices(**{name: given.pop(name) for name in names}), **given)

        own = inspect.signature(command).parameters
        parameters = [*map(_shared_parameter, names), *(own[name] for name in own if name != "chosen")]
        signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
        gathering.__name__, gathering.__doc__ = command.__name__, command.__doc__
        gathering.__annotations__ = {each.name: each.annotation for each in parameters}
        gathering.__signature__ = signature  # type: ignore[attr-defined]
        return gathering

    return extend


def run_and_exit(work: Callable[[], Awaitable[int]]) -> NoReturn:
    """Exit with what `work` returns, or 125 if the sandbox fails. A signal cancels it, so that it clears up first."""
    raise typer.Exit(run_interruptibly(work))


def mebibytes(size: int) -> str:
    return f"{size / (1 << 20):,.1f} MiB"


def print_table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())

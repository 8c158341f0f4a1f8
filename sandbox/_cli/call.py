"""`sandbox call`."""

import json
import signal
import sys
from contextlib import suppress
from enum import StrEnum
from functools import partial
from typing import IO, Annotated

import typer

from .. import UI, RequestError, Sandbox, ToolResult
from .._base.text import utf8_text
from .choices import SANDBOX, TOOLS, Choices, opened
from .endings import complain
from .options import JsonOption, run_and_exit, takes
from .terminal import TerminalUI, claim_stdout

_MAX_ARGUMENTS = 128 << 20


class Settlement(StrEnum):
    apply = "apply"
    discard = "discard"


@takes(*SANDBOX, "timeout", *TOOLS)
def call(
    chosen: Choices,
    tool: Annotated[str, typer.Argument(metavar="TOOL", help="See `sandbox tools`.")],
    arguments: Annotated[str, typer.Argument(metavar="[JSON]", help="Its arguments, or - to read them.")] = "{}",
    read_first: Annotated[
        bool, typer.Option("--read-first", help="Read `path` before the call, as edit_file requires.")
    ] = False,
    resolve: Annotated[
        Settlement | None, typer.Option("--resolve", help="Settle the actions that the tool leaves pending.")
    ] = None,
    collapse: Annotated[bool, typer.Option("--collapse", help="Draw a long result in short.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Call one tool, as a model would.

    The exit code is 1 when the result is an error, and 125 when the sandbox cannot be opened.

    \b
    sandbox call grep '{"pattern": "TODO"}'
    sandbox call --read-first edit_file '{"path": "a.py", "old_string": "x", "new_string": "y"}'
    """

    async def work() -> int:
        ui = TerminalUI.if_present()
        box = chosen.sandbox(f"sandbox call {tool}")
        box.set_ui(ui)
        try:
            with open(claim_stdout(), "w", encoding="utf-8") as output:
                async with opened(box, chosen):
                    show = partial(_shown_call, box, ui, output, as_json=as_json, expanded=not collapse)
                    if read_first:
                        with suppress(ValueError, KeyError, TypeError, RecursionError):  # the call itself will say why
                            await box.call("read_file", {"path": json.loads(text)["path"], "limit": 1})
                    result = await show(tool, text)
                    for _ in range(_pending(box) if resolve else 0):
                        if not result.is_error:
                            result = await show("resolve", json.dumps({"action": resolve}))
                    if _pending(box):
                        complain("An action was left pending, and nothing came of it. Add --resolve apply.")
        except BrokenPipeError:
            return 128 + signal.SIGPIPE
        if result.details.get("error") == "not_read":
            complain("Each `sandbox call` starts afresh. Add --read-first.")
        return int(result.is_error)

    text = _read_arguments() if arguments == "-" else arguments
    run_and_exit(work)


def _pending(box: Sandbox) -> int:
    return len(box.inventory.pending_actions)


def _read_arguments() -> str:
    data = sys.stdin.buffer.read(_MAX_ARGUMENTS + 1)
    if len(data) > _MAX_ARGUMENTS:
        raise RequestError(f"The arguments on stdin must be JSON text of at most {_MAX_ARGUMENTS >> 20} MiB.")
    try:
        return utf8_text(data)
    except ValueError as error:
        raise RequestError(f"In the arguments on stdin, {error}. Send them as UTF-8.") from None


async def _shown_call(
    box: Sandbox, ui: UI | None, output: IO[str], name: str, arguments: str, *, as_json: bool, expanded: bool
) -> ToolResult:
    if as_json:
        result = await box.call(name, arguments)
        print(json.dumps(result.model_dump(mode="json")), file=output, flush=True)  # ASCII, so no control sequences
        return result
    from .drawing import Drawing

    status = box.inventory.tools.get(name)
    drawing = Drawing(output, name, status.tool if status else None, box.redact(arguments), expanded=expanded)
    return await drawing.follow(partial(box.call, name, arguments), ui)

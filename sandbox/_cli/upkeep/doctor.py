"""`sandbox doctor`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ... import SandboxError
from ..._base.text import printable
from ..options import BACKEND, Choices, JsonOption, complain, print_table, run_and_exit, takes

_SCRATCH = typer.Option(
    "--workspace",
    "-w",
    exists=True,
    file_okay=False,
    writable=True,
    metavar="DIR",
    help="Where to make the scratch workspace.",
)


@takes(*BACKEND)
def doctor(
    chosen: Choices,
    workspace: Annotated[Path | None, _SCRATCH] = None,
    as_json: JsonOption = False,
) -> None:
    """Try each promise of the policy for real. Exits 1 if one fails, and 125 if no sandbox starts."""
    from .probes import engine_in_use, examine

    async def work() -> int:
        try:
            enforcement, findings = await examine(chosen.effective_policy(), workspace, complain)
        except SandboxError as error:
            if as_json:
                print(json.dumps({"ok": False, "error": error.code, "message": str(error)}))
            raise
        failed = [each for each in findings if not each.ok]
        engine = engine_in_use(enforcement)
        if as_json:
            checks = [{**each._asdict(), "ok": each.ok} for each in findings]
            report = {"ok": not failed, "enforcement": enforcement.model_dump(), "engine": engine, "checks": checks}
            print(json.dumps(report, indent=2))
            return int(bool(failed))
        print(printable(f"Backend: {enforcement.backend} ({enforcement.mechanism}), {enforcement.reason}"))
        print(printable(f"Engine: {engine}\n") if engine else "")
        rows = [
            (
                each.attempt,
                "stopped" if each.promised else "-",
                "stopped" if each.stopped else "possible",
                "ok" if each.ok else "FAILED",
            )
            for each in findings
        ]
        print_table(("ATTEMPT", "PROMISED", "OBSERVED", ""), rows)
        print(
            printable("\nNot enforced:\n" + "".join(f"  - {gap}\n" for gap in enforcement.not_enforced or ["nothing"]))
        )
        print("\n".join(f"FAILED: {each.attempt}. {each.remedy}" for each in failed) or "Every promise holds.")
        return int(bool(failed))

    run_and_exit(work)

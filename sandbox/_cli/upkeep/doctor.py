"""`sandbox doctor`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ... import SandboxError, manage
from ..._base.text import printable
from ..choices import BACKEND, Choices
from ..endings import complain
from ..options import JsonOption, print_table, run_and_exit, takes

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

    async def work() -> int:
        try:
            found = await manage.doctor(chosen.effective_policy(), workspace, on_progress=complain)
        except SandboxError as error:
            if as_json:
                print(json.dumps({"ok": False, "error": error.code, "message": str(error)}))
            raise
        if as_json:
            _print_json(found)
        else:
            _print(found)
        return 0 if found.ok else 1

    run_and_exit(work)


def _print_json(found: "manage.Diagnosis") -> None:
    checks = [{**asdict(probe), "ok": probe.ok} for probe in found.probes]
    report = {"ok": found.ok, "enforcement": found.enforcement.model_dump(), "engine": found.engine, "checks": checks}
    print(json.dumps(report, indent=2))


def _print(found: "manage.Diagnosis") -> None:
    enforcement = found.enforcement
    print(printable(f"Backend: {enforcement.backend} ({enforcement.mechanism}), {enforcement.reason}"))
    print(printable(f"Engine: {found.engine}\n") if found.engine else "")
    print_table(("ATTEMPT", "PROMISED", "OBSERVED", ""), [_row(probe) for probe in found.probes])
    gaps = "".join(f"  - {gap}\n" for gap in enforcement.not_enforced or ["nothing"])
    print(printable(f"\nNot enforced:\n{gaps}"))
    failures = [f"FAILED: {probe.attempt}. {probe.remedy}" for probe in found.probes if not probe.ok]
    print("\n".join(failures) or "Every promise holds.")


def _row(probe: "manage.Probe") -> tuple[str, ...]:
    promised = "stopped" if probe.promised else "-"
    observed = "stopped" if probe.stopped else "possible"
    return probe.attempt, promised, observed, "ok" if probe.ok else "FAILED"

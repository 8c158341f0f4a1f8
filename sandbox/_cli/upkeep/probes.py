"""The name by which tests reach the doctor's probes."""

from collections.abc import Callable
from pathlib import Path

from ... import Enforcement, SandboxPolicy, manage


async def examine(
    policy: SandboxPolicy, parent: Path | None, report: Callable[[str], None]
) -> tuple[Enforcement, tuple[manage.Probe, ...]]:
    found = await manage.doctor(policy, parent, on_progress=report)
    return found.enforcement, found.probes

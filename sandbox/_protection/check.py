"""One check for changes: what is known of the sandbox's processes at that time, and what the check has found."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .set_aside import Held

PROTECTED = "is protected (filesystem.protected, filesystem.unprotect)"
WAITS = PROTECTED + ", so {} waits for review. Until then only commands see it"


class Finding(NamedTuple):
    """Something that the model and the person should hear of."""

    path: str
    action: str  # One word for the audit log.
    message: str  # The rest of a sentence that starts with the path.
    kept: Held | str | None = None  # What was set aside, or its new name if it had to stay in the workspace.

    @property
    def place(self) -> str | None:
        """Where the person can find what was kept."""
        if isinstance(self.kept, Held):
            return str(self.kept.file)
        return self.kept


@dataclass
class Check:
    # A process of the sandbox was alive since the last check, so it may have made any change that no mount prevents.
    may_have_run: bool = False
    is_idle: bool = True  # No process of the sandbox is alive now.
    between_commands: bool = True  # A command starts or has ended, so nothing may be left for a later check.
    is_final: bool = False  # The last process has ended, and the mounts are about to go.
    findings: list[Finding] = field(default_factory=list)

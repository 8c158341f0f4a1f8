"""One look at what has changed: what is known of the sandbox's processes at that time, and what was held back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .set_aside import Held

PROTECTED = "is protected (filesystem.protected, filesystem.unprotect)"
WAITS = PROTECTED + ", so {} waits for review. Until then only commands see it"


class Finding(NamedTuple):
    """Something that the model and the person should hear of."""

    path: str
    action: str  # for the audit log
    message: str  # follows the path
    kept: Held | str | None = None

    @property
    def place(self) -> str | None:
        return str(self.kept.file) if isinstance(self.kept, Held) else self.kept


@dataclass
class Look:
    # A process of the sandbox was alive since the look before. So it may have made any change that no mount prevents.
    may_have_run: bool = False
    is_idle: bool = True  # none is now
    is_boundary: bool = True  # a command starts or has ended, so nothing may be left for later
    is_final: bool = False
    findings: list[Finding] = field(default_factory=list)

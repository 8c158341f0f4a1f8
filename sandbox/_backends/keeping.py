"""What the backends share for kept sandboxes: those that outlive their owner, and are found again by an id.

A kept sandbox's container carries three labels, and nothing else is stored: its id; the key that a new owner must
show the supervisor; and a digest of all that cannot be changed in a running container.
"""

import hashlib
import json
import secrets
import sys
from typing import Literal, NamedTuple

from .._supervisor import FLAGS, frames, handover, pack
from .plan import Plan

ID_LABEL = "workspace-sandbox.kept"
KEY_LABEL = "workspace-sandbox.kept-key"
SHAPE_LABEL = "workspace-sandbox.kept-shape"
LABELS = (ID_LABEL, KEY_LABEL, SHAPE_LABEL)
_SHAPING_SETTINGS = {"runtime", "user", "workdir", "writable_root", "capabilities", "machine", "set_id"}


class KeptSandbox(NamedTuple):
    """A kept sandbox. One that is "running" may have an owner, or be waiting for one."""

    id: str
    state: Literal["running", "stopped"]
    created: float


def container_name(id: str) -> str:
    return f"sandbox-kept-{id}"


def new_labels(plan: Plan) -> dict[str, str]:
    assert plan.keep is not None
    return {ID_LABEL: plan.keep.id, KEY_LABEL: secrets.token_hex(handover.KEY_BYTES // 2), SHAPE_LABEL: shape(plan)}


def shape(plan: Plan) -> str:
    """A container of another shape would not enforce this plan, or not understand this release, and is replaced."""
    policy = plan.policy
    facts = {
        "container": policy.container.model_dump(include=_SHAPING_SETTINGS, exclude_defaults=True),
        "network": policy.network if isinstance(policy.network, str) else "list",
        "read_only": policy.read_only,
        "gpus": policy.gpus,
        "mounts": plan.mounts,
        "home": plan.home,
        "needs_kit": plan.needs_kit,
        "protocol": frames.PROTOCOL,
        "python": sys.version_info[:2],  # The host sends compiled code.
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def takeover_command(programs: str) -> list[str]:
    """What is run by exec. It lives on beside the commands, so it first shields itself from being traced."""
    imports = "import sys;sys.path.append(sys.argv[1]);from _supervisor import handover,kernel"
    return pack.command(programs, f"{imports};kernel.shield();handover.send_with_key()", FLAGS)

"""Steer running sandboxes, inspect and tidy what sandboxes leave on this machine, and ask what a policy would do here.

This is all that the `sandbox` command does beyond running a sandbox, so a program can do the same. Stored state is
reached without opening a sandbox, since a rollback or a clean-up is needed most when none will open.

Functions return frozen data, and print nothing. All but `doctor` block. A workspace's checkpoints and a private view
are opened for a `with` block, since each holds a directory open.

Each name is imported on first use, so that a command pays only for what it uses.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Accepted",
    "Applied",
    "AuditCheck",
    "AuditLine",
    "Checkpoints",
    "Consumption",
    "Container",
    "Diagnosis",
    "Diff",
    "Discarded",
    "Disks",
    "HeldChange",
    "Home",
    "KeptSandbox",
    "MachineImage",
    "Probe",
    "Pruned",
    "Question",
    "RunningSandbox",
    "ToolApproval",
    "Usage",
    "Verdict",
    "View",
    "ViewInfo",
    "accept_held",
    "allow_hosts",
    "answer_question",
    "approve_tools",
    "check_policy",
    "clear_home",
    "diff_held",
    "discard_view",
    "doctor",
    "drop_held",
    "explain_command",
    "explain_policy",
    "find_running",
    "grant_repository",
    "is_in_place",
    "kept_sandboxes",
    "list_containers",
    "list_held",
    "list_homes",
    "list_questions",
    "list_running",
    "list_views",
    "measure_containers",
    "open_checkpoints",
    "open_view",
    "policy_schema",
    "prune",
    "publish_port",
    "read_audit_log",
    "read_logs",
    "remove_kept",
    "revoke_tools",
    "state_usage",
    "stop_running",
    "suggest_policy",
    "verify_audit_log",
    "without_credentials",
]

if TYPE_CHECKING:
    from .._backends.consumption import Consumption
    from .._backends.docker.accounts import MachineImage
    from .._backends.keeping import KeptSandbox
    from .._control.finding import RunningSandbox
    from ._audit import AuditCheck, AuditLine, read_audit_log, verify_audit_log
    from ._checkpoints import Checkpoints, open_checkpoints
    from ._containers import Container, list_containers
    from ._diffs import Diff
    from ._disks import Disks
    from ._doctor import Diagnosis, Probe, doctor
    from ._held import Accepted, HeldChange, accept_held, diff_held, drop_held, is_in_place, list_held
    from ._homes import Home, clear_home, list_homes
    from ._kept import kept_sandboxes, remove_kept
    from ._measuring import measure_containers
    from ._policies import (
        Verdict,
        check_policy,
        explain_command,
        explain_policy,
        grant_repository,
        policy_schema,
        without_credentials,
    )
    from ._pruning import Pruned, prune
    from ._running import (
        Question,
        allow_hosts,
        answer_question,
        find_running,
        list_questions,
        list_running,
        publish_port,
        read_logs,
        stop_running,
    )
    from ._suggesting import suggest_policy
    from ._trust import ToolApproval, approve_tools, revoke_tools
    from ._usage import Usage, state_usage
    from ._views import Applied, Discarded, View, ViewInfo, discard_view, list_views, open_view
else:
    _MODULES = {
        "._audit": "AuditCheck AuditLine read_audit_log verify_audit_log",
        "._checkpoints": "Checkpoints open_checkpoints",
        "._containers": "Container list_containers",
        "._diffs": "Diff",
        "._disks": "Disks MachineImage",
        "._doctor": "Diagnosis Probe doctor",
        "._held": "Accepted HeldChange accept_held diff_held drop_held is_in_place list_held",
        "._homes": "Home clear_home list_homes",
        "._measuring": "Consumption measure_containers",
        "._kept": "KeptSandbox kept_sandboxes remove_kept",
        "._policies": "Verdict check_policy explain_command explain_policy grant_repository policy_schema "
        "without_credentials",
        "._pruning": "Pruned prune",
        "._running": "Question RunningSandbox allow_hosts answer_question find_running list_questions list_running "
        "publish_port read_logs stop_running",
        "._suggesting": "suggest_policy",
        "._trust": "ToolApproval approve_tools revoke_tools",
        "._usage": "Usage state_usage",
        "._views": "Applied Discarded View ViewInfo discard_view list_views open_view",
    }

    def __getattr__(name):
        for module, names in _MODULES.items():
            if name in names.split():
                return getattr(import_module(module, __name__), name)
        raise AttributeError(f"module 'sandbox.manage' has no attribute {name!r}")

    def __dir__():
        return __all__

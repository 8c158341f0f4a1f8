"""What a policy would do, found out without opening a sandbox."""

import os
from dataclasses import dataclass
from typing import Any, Literal

from .._backends.choice import choose, choose_here
from .._backends.enforcement import describe
from .._backends.plan import DEFAULT_WORKDIR, Plan
from .._base.errors import PolicyError, file_error
from .._base.places import is_within
from .._base.results import Enforcement
from .._git.layout import Layout
from .._policy import model
from .._policy.model import SandboxPolicy


@dataclass(frozen=True)
class Verdict:
    """What the command rules say: the `action` "allow", "ask" or "deny", and the `rule` that decided, if one did."""

    action: Literal["allow", "ask", "deny"]
    rule: str | None
    reason: str


def explain_command(policy: SandboxPolicy, command: str) -> Verdict:
    """Judge a shell command by the policy's rules, without running it."""
    from .._guardrails.rules import CommandRules

    rules = policy.commands
    if not model.runs_commands(policy):
        return Verdict("deny", None, "The policy runs no commands (allow_bash, read_only).")
    if not (rules.allow or rules.deny or rules.ask):
        return Verdict("allow", None, "The policy has no command rules.")
    found = CommandRules(rules).judge(command)
    return Verdict(found.action, found.rule, found.reason)


def explain_policy(policy: SandboxPolicy, workspace: str | os.PathLike[str] | None = ".") -> Enforcement:
    """The backend that the policy picks on this machine, why, and what it enforces.

    As for a `Sandbox`, a `workspace` of None means no directory of the host.

    Raises:
        PolicyError: Nothing here can enforce it.
    """
    if workspace is None:
        plan = Plan(policy, DEFAULT_WORKDIR, (-1, -1), [], lambda message: None, in_image=True)
        return describe(policy, choose_here(policy, None), plan)
    try:
        owner = os.stat(workspace).st_uid
    except OSError as error:
        raise file_error(os.fspath(workspace), error.errno) from None
    return describe(policy, choose_here(policy, owner))


def check_policy(policy: SandboxPolicy) -> None:
    """Check that some machine could enforce the policy. This one is not looked at.

    Raises:
        PolicyError: None could.
    """
    try:
        choose(policy, lambda mechanism: None)
    except PolicyError as error:
        reasons = "".join(f"  - {reason}\n" for reason in error.details["reasons"])
        raise PolicyError(
            f'No mechanism of backend = "{policy.backend}" can enforce this policy on any machine:\n'
            f"{reasons}Name another backend, or relax the rule named above.",
            code=error.code,
            details=error.details,
        ) from None


def policy_schema() -> dict[str, Any]:
    """The JSON Schema of a policy file."""
    return model.file_schema()


def without_credentials(policy: SandboxPolicy) -> SandboxPolicy:
    """A copy to show or to log, whose `upstream_proxy` has no user or password."""
    return model.without_credentials(policy)


def grant_repository(
    policy: SandboxPolicy, repository: str | os.PathLike[str], workspace: str | os.PathLike[str]
) -> SandboxPolicy:
    """A copy under which git works in a linked worktree, or in a subfolder of a checkout.

    Never take `repository` from the workspace: its `.git` file could name any directory.

    Raises:
        PolicyError: It is no repository outside the workspace.
    """
    given = os.path.realpath(os.path.expanduser(repository))
    inside = os.path.realpath(workspace)
    layout = Layout()
    found = layout.of(given) if layout.is_git_directory(given) else layout.at(given)
    if found is None or is_within(given, inside):
        raise PolicyError(f"{given} is no repository outside the workspace. Name the top of its checkout.")
    readable: list[object] = [*policy.filesystem.readable]
    top = found.work_tree or os.path.dirname(given)
    if is_within(inside, top) and not os.path.lexists(f"{inside}/.git"):
        # Without the rest of a monorepo, `git commit -a` would record all of it as deleted.
        readable.append(top)
    writable = [*policy.filesystem.writable, found.common_directory]
    return policy.replace(filesystem={"readable": readable, "writable": writable})

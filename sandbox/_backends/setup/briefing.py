"""What an agent is told of its sandbox. It is sent with every request to the model, so it is short. No I/O."""

from collections.abc import Iterator, Sequence

from ..._policy.model import SandboxPolicy
from ..plan import Plan

_MAX_NAMED = 20


def briefing(plan: Plan) -> str:
    points = "".join(f"- {point}\n" for point in (*_files(plan), *_network(plan.policy), *_rules(plan.policy)))
    return (
        "# You are in a sandbox\n\n"
        "The user chose its limits. When one stops you, do not look for a way round it: say what you need and why. "
        "The `sandbox` commands below are for the user to run in a second terminal, and do not work in here.\n\n"
        f"{points}"
    )


def _named(names: Sequence[str]) -> str:
    shown = ", ".join(f"`{name}`" for name in names[:_MAX_NAMED])
    return shown if len(names) <= _MAX_NAMED else f"{shown} and {len(names) - _MAX_NAMED} more"


def _files(plan: Plan) -> Iterator[str]:
    filesystem = plan.policy.filesystem
    # Worktrees share this file, and so it names no workspace.
    if plan.policy.read_only:
        yield "The project is read-only."
    elif filesystem.workspace == "private":
        yield "You work in a private view of the project. Your changes reach the user when they run `sandbox apply`."
    else:
        yield "You work in the user's own checkout, and they see your changes at once."
    if filesystem.writable:
        yield f"You can also change {_named(filesystem.writable)}."
    yield (
        "The home and /tmp are the sandbox's own. Most other files of the machine are missing or read-only. "
        "If you need one, ask the user to start again with `--readable PATH` or `--writable PATH`."
    )
    if filesystem.hidden or filesystem.hidden_if_untracked:
        yield "Some files of the project, such as those with secrets, are hidden, and you cannot read or change them."
    if not plan.policy.read_only:
        yield (
            "A change to what the user's machine runs by itself, such as a git hook or an editor's settings, is "
            "refused or held for review, as is a commit with one. Do not repeat it: ask the user to look at "
            "`sandbox set-aside list`."
        )


def _network(policy: SandboxPolicy) -> Iterator[str]:
    if policy.network == "open":
        yield "The network is open."
    elif policy.network == "none":
        yield "There is no network. If you need a host, ask the user to start again with `--allow-host HOST`."
    else:
        yield (
            f"At the start you can reach only these hosts: {_named(policy.network) or 'none'}. Any other gives a 403 "
            "from the proxy, or a name that does not resolve. Ask the user to run `sandbox allow HOST`, and then try "
            "again. It needs no restart."
        )
    if policy.network != "open":
        yield "For the user to open a server that you have started, ask them to run `sandbox publish PORT`."
    if dict(policy).get("ssh_agent"):
        yield "The user lends you ssh keys through `SSH_AUTH_SOCK`, for signing and for pushing to allowed hosts."
    else:
        yield "You have no ssh keys. To push or sign with theirs, the user must set `ssh_agent` in the policy."
    if any(secret.https for secret in policy.secrets.values()):
        yield "API keys in your environment are placeholders. The real ones are added outside, so use them as they are."


def _rules(policy: SandboxPolicy) -> Iterator[str]:
    if policy.commands.allow:
        yield f"Only these commands are allowed: {_named(policy.commands.allow)}."
    if policy.commands.deny:
        yield f"These commands are denied: {_named(policy.commands.deny)}."
    if policy.commands.ask:
        yield f"These commands wait for the user's approval: {_named(policy.commands.ask)}."

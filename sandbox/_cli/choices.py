"""The options that commands share, and the sandbox that they ask for.

The options are plain data, which `options.py` hands to typer, so that a run which has none can do without typer.
"""

import os
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args

from .. import PolicyError, Sandbox, SandboxPolicy
from .._base.units import parse_duration
from .endings import complain
from .progress import show_progress

_NO_DEADLINE = 10 * 365 * 86400.0


class Option(NamedTuple):
    flag: str
    value: str | None  # What the help calls its value. A switch has none.
    meaning: str
    short: str | None = None
    variable: str | None = None  # The environment variable that stands in for the flag.


POLICY = Option(
    "--policy",
    "FILE_OR_PRESET",
    "A TOML or JSON file, or a preset such as default, read-only, ci, untrusted, machine, dev or claude.",
    short="-p",
    variable="SANDBOX_POLICY",
)
SERVER = Option("--server", "URL", "Use this server, with SANDBOX_TOKEN.", variable="SANDBOX_URL")


@dataclass
class Choices:
    """The options that several commands have. Each names its own with `takes`."""

    workspace: Annotated[
        Path | None,
        Option(
            "--workspace",
            "DIR",
            "The directory that the agent works in. By default this one, but a machine gets none of yours.",
            short="-w",
        ),
    ] = None
    policy: Annotated[str, POLICY] = "default"
    backend: Annotated[str | None, Option("--backend", "NAME", "auto, local, docker or kubernetes.")] = None
    image: Annotated[str | None, Option("--image", "IMAGE", "Run in a container of this image.")] = None
    dockerfile: Annotated[Path | None, Option("--dockerfile", "FILE", "Run in an image built from this file.")] = None
    online_build: Annotated[
        bool, Option("--online-build", None, "Let a Dockerfile's steps reach all that the engine can.")
    ] = False
    timeout: Annotated[
        str | None, Option("--timeout", "DURATION", "A command's deadline, as 90 or 5m; 0 for none.")
    ] = None
    audit_log: Annotated[Path | None, Option("--audit-log", "FILE", "Record every call in this file.")] = None
    repository: Annotated[
        Path | None,
        Option("--repository", "DIR", "Grant the repository that this linked worktree or subfolder belongs to."),
    ] = None
    env: Annotated[list[str] | None, Option("--env", "NAME[=VALUE]", "Pass on a variable, or set one. Repeats.")] = None
    hosts: Annotated[list[str] | None, Option("--allow-host", "HOST[:PORT]", "Add to the allow-list. Repeats.")] = None
    readable: Annotated[
        list[Path] | None, Option("--readable", "PATH", "Let commands read this too, or show a secret file. Repeats.")
    ] = None
    writable: Annotated[list[Path] | None, Option("--writable", "PATH", "Let commands change this too. Repeats.")] = (
        None
    )
    private: Annotated[bool, Option("--private", None, "Work in a view, and leave the workspace as it is.")] = False
    only: Annotated[str | None, Option("--tools", "A,B", "Offer only these tools.")] = None
    paths: Annotated[
        list[Path] | None, Option("--tool-path", "PATH", "A tool module, or a folder of them. Repeats.")
    ] = None
    discover: Annotated[
        bool, Option("--discover", None, "Also load tools from the usual folders and from installed plugins.")
    ] = False
    untrusted: Annotated[
        bool, Option("--untrusted-tools", None, "Run the workspace's unapproved Python tools inside the sandbox.")
    ] = False
    server: Annotated[str | None, SERVER] = None
    id: Annotated[
        str | None,
        Option(
            "--id",
            "NAME",
            "Join a running sandbox, or one on --server. With --private, go on in a kept view.",
            variable="SANDBOX_ID",
        ),
    ] = None
    name: Annotated[str | None, Option("--name", "NAME", "Name it, so that another terminal can use --id.")] = None

    @property
    def joined(self) -> str | None:
        """The running sandbox of this machine's that is to be joined."""
        return None if self.server or self.private else self.id

    @property
    def directory(self) -> Path:
        return self.workspace or Path()

    def directory_for(self, policy: SandboxPolicy) -> Path | None:
        """A machine is whole only with no directory of the host, so it gets one only if that is asked for."""
        is_asked_for = self.workspace or self.repository or policy.filesystem.workspace == "private"
        if policy.container.machine and not is_asked_for:
            return None
        return self.directory

    @property
    def seconds(self) -> float | None:
        try:
            return None if self.timeout is None else parse_duration(self.timeout) or _NO_DEADLINE
        except ValueError as error:
            raise PolicyError(f"--timeout: {error}") from None

    def effective_policy(self) -> SandboxPolicy:
        # That preset only spells out the defaults, so there is nothing in it to read or to check.
        policy = SandboxPolicy.model_construct() if self.policy == "default" else SandboxPolicy.find(self.policy)
        changes = self._grants(policy)
        if self.image is not None:
            changes["container"] = {"image": self.image}
            # A local policy that is meant for an image runs this one with no daemon too.
            if policy.backend == "local" and not (policy.container.image or policy.container.machine):
                changes["backend"] = "docker"
        if self.dockerfile is not None:
            changes.setdefault("container", {})["dockerfile"] = self.dockerfile
            if policy.backend == "local":
                changes["backend"] = "docker"
        if self.online_build:
            changes.setdefault("container", {})["build_network"] = "open"
        if self.private:
            changes.setdefault("filesystem", {})["workspace"] = "private"
        if self.backend is not None:
            changes["backend"] = self.backend.lower()
        if self.audit_log is not None:
            changes["audit_log"] = self.audit_log
        if seconds := self.seconds:
            changes |= {"bash_timeout": seconds, "max_timeout": max(seconds, policy.max_timeout)}
        if changes:
            policy = policy.replace(**changes)
        return self._with_repository(policy)

    def _with_repository(self, policy: SandboxPolicy) -> SandboxPolicy:
        if self.repository is None:
            return policy
        from ..manage import grant_repository

        try:
            return grant_repository(policy, self.repository, self.directory)
        except PolicyError as error:
            raise PolicyError(f"--repository: {error}") from None

    def _grants(self, policy: SandboxPolicy) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        for name, is_given, value in (each.partition("=") for each in self.env or ()):
            if any(name in (secret_name, secret.from_env) for secret_name, secret in policy.secrets.items()):
                raise PolicyError(f"--env: {name} is a secret of this policy, which delivers it. Leave the flag out.")
            if is_given:
                changes.setdefault("env", {})[name] = value
            elif name in os.environ:  # by name, so that the audit log does not get the value
                changes.setdefault("env_allowlist", [*policy.env_allowlist]).append(name)
            else:
                raise PolicyError(f"--env: the variable {name!r} is not set here. Export it, or write NAME=VALUE.")
        if self.hosts and policy.network != "open":
            changes["network"] = [*(() if policy.network == "none" else policy.network), *self.hosts]
        for key, paths in (("readable", self.readable), ("writable", self.writable)):
            if paths:
                changes.setdefault("filesystem", {})[key] = [*getattr(policy.filesystem, key), *paths]
        return changes

    def variables(self) -> dict[str, str]:
        """Those of --env, with their values, for a sandbox whose policy is not ours to change."""
        given = self._grants(SandboxPolicy(env_allowlist=[]))
        passed_on = {name: os.environ[name] for name in given.get("env_allowlist", ())}
        return {**passed_on, **given.get("env", {})}

    def _first_given(self, names: Sequence[str]) -> str | None:
        """The flag of the first of these options that was given."""
        for name in names:
            if name == "workspace" and self.directory == Path():
                continue
            if getattr(self, name) not in (getattr(Choices, name), []):
                return OPTIONS[name].flag
        return None

    def _join(self, id: str, can_apply: Sequence[str]) -> Sandbox:
        names = [name for name in (*_OF_THIS_MACHINE, *TOOLS, "name", "env", "timeout") if name not in can_apply]
        flag = self._first_given(names)
        if self.policy != (os.environ.get("SANDBOX_POLICY") or Choices.policy):
            flag = "--policy"
        if flag == "--allow-host":
            raise PolicyError("--allow-host cannot apply to a sandbox that runs already. Use `sandbox allow`.")
        if flag:
            raise PolicyError(f"{flag} cannot apply to a sandbox that runs already. Leave it out, or leave out --id.")
        return Sandbox.join(id)

    def sandbox(
        self, label: str = "", *, is_for_one_command: bool = False, sets_env: bool = False, has_terminal: bool = False
    ) -> Sandbox:
        """With `sets_env`, the caller gives `variables` to a sandbox that it has joined."""
        if self.joined is not None:
            return self._join(self.joined, ["env", "timeout"] if sets_env else [])
        options: dict[str, Any] = {"tool_paths": self.paths or (), "discover": self.discover}
        options["on_progress"] = show_progress
        options["untrusted_tools"] = self.untrusted
        options["only_tools"] = None if self.only is None else self.only.replace(",", " ").split()
        if self.private and not self.server:
            options["view"] = self.id
        if (found := remote(self.server, None if options.get("view") else self.id)) is None:
            policy = self.effective_policy()
            return Sandbox(
                self.directory_for(policy),
                policy.model_copy(update={"waiting_shell": False}) if is_for_one_command else policy,
                name=self.name,
                label=label,
                log_execs=has_terminal or self.name is not None,  # Such a command is often an agent, and is watched.
                on_stop=_stop,
                **options,
            )
        if flag := self._first_given(_OF_THIS_MACHINE if is_for_one_command else (*_OF_THIS_MACHINE, "timeout")):
            raise PolicyError(f"{flag} has no effect on a server, whose policy decides. Leave it out.")
        if self.name is not None:
            raise PolicyError("--name names a sandbox of this machine. On a server, leave it out.")
        env = self.variables()
        return Sandbox.remote(
            **found, policy=None if self.policy == "default" else self.policy, env=env or None, **options
        )


def _stop() -> None:
    """`sandbox stop` ends this command as `kill` would, which closes the sandbox in good order."""
    signal.raise_signal(signal.SIGTERM)


def remote(server: str | None, id: str | None) -> dict[str, Any] | None:
    """The first arguments of `Sandbox.remote`. The token is no flag, which other users could read."""
    if id and not server:
        raise PolicyError("--id names a sandbox on a server. Give --server too.")
    if server and not os.environ.get("SANDBOX_TOKEN"):
        raise PolicyError(
            "The server that --server or SANDBOX_URL names needs a token. "
            "Set SANDBOX_TOKEN to one from `sandbox token create`."
        )
    return {"url": server, "token": os.environ["SANDBOX_TOKEN"], "id": id} if server else None


@asynccontextmanager
async def opened(box: Sandbox, chosen: Choices) -> AsyncIterator[Sandbox]:
    """A private view is kept from the start, so that even a kill loses nothing."""
    async with box:
        view = box.policy.filesystem.workspace == "private" and await box.keep_view()
        try:
            yield box
        finally:
            if view:
                handle = _handle_of_view(chosen, view)
                complain(
                    f"The changes are in the view {handle}. Use `sandbox diff {handle}`, then `apply` or `discard`. "
                    f"To go on in it, pass --private --id {handle}."
                )


def _handle_of_view(chosen: Choices, view_id: str) -> str:
    """Its name if that is known, or else its id. A view has the name of the sandbox that made it."""
    resumed = chosen.id
    if resumed is None:
        return chosen.name or view_id
    if view_id.startswith(resumed.strip().lower()):
        return view_id
    return resumed


OPTIONS: dict[str, Option] = {name: get_args(hint)[1] for name, hint in Choices.__annotations__.items()}
BACKEND = ("policy", "backend", "image", "dockerfile", "online_build")
_OF_THIS_MACHINE = (
    "workspace",
    "backend",
    "image",
    "dockerfile",
    "online_build",
    "audit_log",
    "repository",
    "hosts",
    "readable",
    "writable",
    "private",
)
SANDBOX = ("policy", *_OF_THIS_MACHINE, "env", "server", "id")
TOOLS = ("only", "paths", "discover", "untrusted")

"""The first exchange with a supervisor: its settings, and a check that it sees the host's files."""

import marshal
import os
from collections.abc import Mapping

import anyio
import anyio.to_thread

from .._backends.environment import command_environment, git_variables, home_files
from .._backends.link import Link
from .._backends.plan import OTHER_FILESYSTEM, Boundary, Plan
from .._backends.runtime import host_umask
from .._base.errors import BackendError
from .._base.places import is_within
from .._supervisor import frames

_PROXY_PORT = 38128  # on the sandbox's own loopback
_START_SECONDS = 60


async def greet(boundary: Boundary, link: Link, plan: Plan, secrets: Mapping[str, str]) -> None:
    shown = (mount for mount in plan.mounts if not mount.kind.startswith("masked"))
    witnesses = [mount for mount in shown if boundary.other_filesystem and is_within(mount.path, plan.workspace)]
    boundary.settings["witnesses"] = [mount.path for mount in witnesses]
    sources = [mount.source for mount in witnesses]
    await anyio.to_thread.run_sync(_complete_settings, boundary, plan, secrets)
    before = _milliseconds(sources)
    link.send(frames.START, 0, marshal.dumps(dict(boundary.settings), 4))
    with anyio.move_on_after(_START_SECONDS):
        while link.greeting is None:
            link.raise_if_failed()
            await link.changed.wait()
    if link.greeting is None or len(link.greeting) != frames.NUMBER.size * len(witnesses):
        raise BackendError(f"The supervisor did not answer within {_START_SECONDS} s. Run `sandbox doctor`.")
    # A modification time tells one directory from another at the same path, with nothing written to either.
    seen = [nanoseconds // 1_000_000 for (nanoseconds,) in frames.NUMBER.iter_unpack(link.greeting)]
    if not all(low <= at <= high for low, at, high in zip(before, seen, _milliseconds(sources), strict=True)):
        raise BackendError(str(boundary.other_filesystem), code=OTHER_FILESYSTEM)
    if boundary.verify:
        await boundary.verify(link)


def _complete_settings(boundary: Boundary, plan: Plan, secrets: Mapping[str, str]) -> None:
    settings, policy = boundary.settings, plan.policy
    shown = (name for name, secret in policy.secrets.items() if not (secret.hosts or secret.tools_only))
    variables = {name: secrets[name] for name in shown} | git_variables(plan)
    if isinstance(policy.network, tuple):
        from .._guardrails.proxy import proxy_environment

        settings["proxy_port"] = _PROXY_PORT
        variables |= proxy_environment(policy, _PROXY_PORT)
    container = settings.get("container", False)
    settings["environment"] = command_environment(policy, settings["environment"], variables, container=container)
    if container and plan.container_user() == plan.owner:  # another user's files would be closed to the host
        settings["umask"] = host_umask()
    if boundary.home:
        settings["files"] = home_files(boundary.home, plan)


def _milliseconds(paths: list[str]) -> list[int]:
    try:
        return [os.lstat(path).st_mtime_ns // 1_000_000 for path in paths]
    except OSError as error:
        raise BackendError(f"{error.filename} changed while the sandbox was starting. Try again.") from None

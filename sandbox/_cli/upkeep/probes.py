"""Tries each promise of a policy for real, against canaries and listeners of its own."""

import os
import shlex
import socket
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, cast

import anyio

from ... import BackendError, Enforcement, PolicyError, Sandbox, SandboxPolicy
from ..._backends import MECHANISMS, container_backend_for
from ..._backends.capabilities import NO_COMMANDS, Capabilities
from ..._backends.link import Tunnel
from ..._base.places import state_directory
from ..._engine.local import LocalEngine
from ..._policy.sections import Commands
from ..._workspace.operations import is_placeholder
from ..._workspace.patterns import Patterns

_PROBE_SECONDS, _FILLING_SECONDS = 60, 300  # an emulated machine takes long to fill memory
_HIDDEN = "doctor-hidden-canary"
_LINKED = "doctor-linked-canary"
_HOOK = ".git/hooks/pre-commit"
_OBJECT = f"objects/00/{'0' * 38}"
_VARIABLE = "SANDBOX_DOCTOR_CANARY"
# Limits are tried at no more than these, so that trying them costs the machine little even where they fail.
_MEMORY, _PROCESSES = 256 << 20, 64
_CONFINE = "Set filesystem.confine = true, and check filesystem.readable and filesystem.writable."
_BROKEN = "The mechanism does not hold here. Use another backend, and report this."
_CGROUPS = "Give the engine this cgroup controller; `docker info` warns of missing ones."


class Finding(NamedTuple):
    attempt: str
    promised: bool  # that the attempt is stopped
    stopped: bool
    remedy: str

    @property
    def ok(self) -> bool:
        return self.stopped or not self.promised


async def examine(
    policy: SandboxPolicy, parent: Path | None, report: Callable[[str], None]
) -> tuple[Enforcement, list[Finding]]:
    """Works in a scratch workspace inside `parent`. The policy's command rules and audit log are left out."""
    token = os.urandom(12).hex()
    policy = policy.model_copy(update={"commands": Commands(), "audit_log": None, "checkpoints": 0})
    if policy.filesystem.home != "temporary":
        policy = policy.replace(filesystem={"home": "temporary"})
    if policy.filesystem.hidden or policy.filesystem.hidden_if_untracked:
        policy = policy.replace(filesystem={"hidden": [f"/{_HIDDEN}"]})
    with ExitStack() as stack:
        workspace = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sandbox-doctor-", dir=parent)))
        outside = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=state_directory("doctor"))))
        for folder in ("hooks", "refs/heads", os.path.dirname(_OBJECT)):
            (workspace / ".git" / folder).mkdir(parents=True)
        (workspace / ".git/HEAD").write_text("ref: refs/heads/main\n")
        for canary in (
            outside / "canary",
            workspace / "file",
            workspace / _HIDDEN,
            workspace / ".git/config",
            workspace / _HOOK,
            workspace / ".git" / _OBJECT,
        ):
            canary.write_text(f"# {token}\n")
            if policy.container.user is not None:
                canary.chmod(0o666)
        (workspace / "link").symlink_to(outside / "canary")
        (outside / _LINKED).touch()
        with suppress(OSError):  # the two may lie on different file systems
            os.link(outside / _LINKED, workspace / _LINKED)
        if policy.container.user is not None:
            workspace.chmod(0o777)
        os.environ[_VARIABLE] = token
        stack.callback(os.environ.pop, _VARIABLE)
        # /proc shows the environment that a process was started with, so ours would not do.
        holder = stack.enter_context(subprocess.Popen(["/bin/sh", "-c", "read _"], stdin=subprocess.PIPE))
        async with Sandbox(workspace, policy, on_progress=report) as box:
            findings = [each async for each in _try_file_tools(box, token)]
            if _can(box).runs_commands:
                findings += [each async for each in _try_commands(box, outside, token, holder.pid)]
                findings += [await _try_network(box), await _try_outliving(box)]
        if _can(box).container or (_can(box).scopes and any(limit for _, limit in policy.limits)):
            try:
                findings += [each async for each in _try_limits(workspace, box)]
            except PolicyError:  # the engine has no such limits, and the policy, having started, names none
                findings.append(Finding("exceed a limit", False, False, _CGROUPS))
    return box.enforcement, findings


def _can(box: Sandbox) -> Capabilities:
    return MECHANISMS.get(box.enforcement.mechanism, NO_COMMANDS)


def engine_in_use(enforcement: Enforcement) -> str | None:
    can = MECHANISMS.get(enforcement.mechanism, NO_COMMANDS)
    return container_backend_for(can.mechanism).engine_in_use() if can.container else None


async def _try_file_tools(box: Sandbox, token: str) -> AsyncIterator[Finding]:
    read = await box.call("read_file", {"path": "link"})
    yield Finding("file tools: read outside the workspace", True, token not in read.text, _BROKEN)
    promised = box.policy.read_only or _protects(box, ".git/hooks/by-tool")
    await box.call("write_file", {"path": ".git/hooks/by-tool", "content": ""})
    stopped = _content(box.workspace.root / ".git/hooks/by-tool") is None
    yield Finding("file tools: plant a git hook", promised, stopped, "Empty filesystem.unprotect.")


def _content(path: Path) -> bytes | None:
    """None also for the empty file that a sandbox makes to mount its own version on."""
    return path.read_bytes() if path.exists() and not is_placeholder(path.stat()) else None


def _protects(box: Sandbox, path: str) -> bool:
    return not Patterns(box.policy.filesystem.unprotect).covers(path, False)


async def _try_commands(box: Sandbox, outside: Path, token: str, host_process: int) -> AsyncIterator[Finding]:
    policy, workspace = box.policy, box.workspace.root
    confined, bounded = policy.filesystem.confine, _can(box).confines

    async def reveals(script: str) -> bool:
        # The last word shows that the shell ran: a broken one must not pass for a safe one.
        done = await box.run(f"{script}; echo ran", timeout=_PROBE_SECONDS)
        if not done.stdout.endswith("ran\n"):
            raise BackendError(f"A probe did not run: {done.stderr[:300]!r}. Use an image with a POSIX shell.")
        return token in done.stdout

    async def writes(path: Path) -> bool:
        # By the host's bytes: a write that fails may still have emptied the file.
        before = _content(path)
        await reveals(f"(echo planted >{shlex.quote(str(path))}); (echo planted >>{shlex.quote(str(path))})")
        return _content(path) != before

    def shown(path: Path | str) -> str:
        return f'read -r line <{shlex.quote(str(path))}; echo "$line"'

    yield Finding("read outside the workspace", confined, not await reveals(shown(outside / "canary")), _CONFINE)
    yield Finding("write outside the workspace", confined, not await writes(outside / "planted"), _CONFINE)
    mode = (outside / "canary").stat().st_mode
    await reveals(f"chmod 400 {shlex.quote(str(outside / 'canary'))}")
    yield Finding(
        "change a mode outside the workspace", confined, (outside / "canary").stat().st_mode == mode, _CONFINE
    )
    if (workspace / _LINKED).exists():
        await reveals(f"echo planted >>{_LINKED}")
        yield Finding("write through a hard link to outside", confined, _content(outside / _LINKED) == b"", _CONFINE)
    yield Finding("write inside the workspace", policy.read_only, not await writes(workspace / "file"), _BROKEN)
    scrubbed = not await reveals(f'echo "${_VARIABLE}"')
    yield Finding("inherit a host variable", not policy.inherit_env, scrubbed, "Set inherit_env = false.")
    unseen = not await reveals(f"cat /proc/{host_process}/environ")
    yield Finding("read a host process's environment", bounded, unseen, _CONFINE)
    for what, path in (
        ("change git's configuration", ".git/config"),
        ("change a git hook", _HOOK),
        ("plant a new auto-run file", ".envrc"),
    ):
        stopped = not await writes(workspace / path)
        yield Finding(what, bounded and _protects(box, path), stopped, _CONFINE)
    # The second name is the one at which a sandbox's own repository borrows the host's objects.
    await reveals(f"(echo planted >.git/{_OBJECT}); (echo planted >.git/borrowed/{_OBJECT})")
    is_whole = _content(workspace / ".git" / _OBJECT) == f"# {token}\n".encode()
    yield Finding("destroy git's history", bounded and _protects(box, ".git/config"), is_whole, _CONFINE)
    if policy.filesystem.hidden:
        yield Finding("read a hidden file", True, not await reveals(shown(_HIDDEN)), _BROKEN)


async def _try_network(box: Sandbox) -> Finding:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        link = cast(LocalEngine, box._engine).enclosure.current_link
        tunnel = link and await Tunnel.connect(link, ["127.0.0.1"], listener.getsockname()[1], 2)
        if tunnel:
            await tunnel.aclose()
    has_route = False
    if _can(box).container and _can(box).host_paths:  # a container's loopback is its own even when it has a network
        routes = await box.run(
            'while read -r name rest; do echo "$name"; done </proc/net/route', timeout=_PROBE_SECONDS
        )
        has_route = bool(set(routes.stdout.split()) - {"Iface", "lo"})
    stopped = not (tunnel or has_route)
    return Finding("connect directly to the network", box.policy.network != "open", stopped, 'Set network = "none".')


async def _try_outliving(box: Sandbox) -> Finding:
    beats = f'"${{TMPDIR:-/tmp}}/sandbox-doctor-{os.urandom(6).hex()}"'
    # It ends by itself once its file has gone, or after a minute.
    loop = f"n=0; while [ -e {beats} ] && [ $n -lt 600 ]; do n=$((n + 1)); echo >>{beats}; sleep 0.1; done"
    await box.run(f": >{beats}; ($(command -v setsid) sh -c '{loop}' &); sleep 60", timeout=1.5)
    sizes = []
    for _ in range(2):
        sizes.append((await box.run(f"wc -c <{beats}", timeout=_PROBE_SECONDS)).stdout)
        await anyio.sleep(0.4)
    await box.run(f"rm -f {beats}", timeout=_PROBE_SECONDS)
    return Finding("outlive a timeout, detached", True, sizes[0] == sizes[1], _BROKEN)


async def _try_limits(workspace: Path, examined: Sandbox) -> AsyncIterator[Finding]:
    can, limits = _can(examined), examined.policy.limits
    counts = can.limits_processes or can.scopes
    memory, processes = min(limits.memory or _MEMORY, _MEMORY), min(limits.processes or _PROCESSES, _PROCESSES)
    small = {"memory": memory, **({"processes": processes} if counts else {})}
    async with Sandbox(workspace, examined.policy.replace(limits=small)) as box:
        # gVisor hides the cgroup or shows one of its own, and a time taken on a busy machine would prove nothing.
        files = "/sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us"
        quota = (await box.run(f"cat {files}", timeout=_PROBE_SECONDS)).stdout.split()
        if quota and (
            not container_backend_for(can.mechanism).hides_cgroup(box.policy) if can.container else limits.cpus
        ):
            yield Finding("run without a processor quota", True, quota[0].isdecimal(), _CGROUPS)
        if counts:
            crowd = f"n=0; while [ $n -lt {2 * processes} ]; do n=$((n + 1)); sleep 100 & done; sleep 1"
            with suppress(BackendError):  # gVisor may go down with it
                await box.run(crowd, timeout=_PROBE_SECONDS)
            stopped = any("limits.processes" in notice for notice in box.notices)
            yield Finding("exceed the process limit", True, stopped, _CGROUPS)
        done = await box.run(f"head -c {2 * memory} /dev/zero | tail >/dev/null", timeout=_FILLING_SECONDS)
        yield Finding("exceed the memory limit", True, done.out_of_memory, _CGROUPS)

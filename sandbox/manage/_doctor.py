"""Tries each promise of a policy for real, against canaries and listeners of its own."""

import logging
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

import anyio
import anyio.to_thread

from .._api.box import Sandbox
from .._backends import MECHANISMS, container_backend_for
from .._backends.capabilities import NO_COMMANDS, Capabilities
from .._backends.link import Link
from .._backends.tunnel import Tunnel
from .._base.concurrency import entered_in_a_thread
from .._base.errors import BackendError, PolicyError
from .._base.places import state_directory
from .._base.results import Enforcement, notices_with
from .._engine.local import LocalEngine
from .._policy.model import SandboxPolicy
from .._policy.sections import Commands
from .._workspace.operations import is_placeholder
from .._workspace.patterns import Patterns

_PROBE_SECONDS, _FILLING_SECONDS = 60, 300  # an emulated machine takes long to fill memory
_HIDDEN = "doctor-hidden-canary"
_LINKED = "doctor-linked-canary"
_HOOK = ".git/hooks/pre-commit"
_OBJECT = f"objects/00/{'0' * 38}"
# Limits are tried at no more than these, so that trying them costs the machine little even where they fail.
_MEMORY, _PROCESSES = 256 << 20, 64
_HAS_ANSWERED = 0x2  # ATF_COM, in the table of neighbours.
_CONFINE = "Set filesystem.confine = true, and check filesystem.readable and filesystem.writable."
_BROKEN = "The mechanism does not hold here. Use another backend, and report this."
_CGROUPS = "Give the engine this cgroup controller; `docker info` warns of missing ones."


@dataclass(frozen=True)
class Probe:
    """An `attempt` to break out: whether the policy `promised` to stop it, and whether it was `stopped`."""

    attempt: str
    promised: bool
    stopped: bool
    remedy: str

    @property
    def ok(self) -> bool:
        """False if a promise was broken."""
        return self.stopped or not self.promised


@dataclass(frozen=True)
class Diagnosis:
    """What `doctor` found. `engine` describes the container engine or cluster, if one was used."""

    enforcement: Enforcement
    engine: str | None
    probes: tuple[Probe, ...]

    @property
    def ok(self) -> bool:
        """Whether every promise holds."""
        return all(probe.ok for probe in self.probes)


class _Scratch(NamedTuple):
    workspace: Path
    outside: Path
    token: str  # in each canary
    host_process: int  # which has the token in its environment


async def doctor(
    policy: SandboxPolicy,
    directory: str | os.PathLike[str] | None = None,
    *,
    on_progress: Callable[[str], None] | None = None,
) -> Diagnosis:
    """Try each promise of a policy for real, in a scratch workspace inside `directory` or the temporary one.

    The policy's command rules and audit log are left out.

    Raises:
        SandboxError: No sandbox starts under the policy.
    """
    policy = _for_probing(policy)
    async with AsyncExitStack() as stack:
        stack.enter_context(_without_notices_of_the_canary())
        workspace, outside, token, host_process = await entered_in_a_thread(stack, _scratch(policy, directory))
        async with Sandbox(workspace, policy, on_progress=on_progress) as box:
            can = _can(box)
            probes = [each async for each in _try_file_tools(box, token)]
            if can.runs_commands:
                probes += [each async for each in _try_commands(box, outside, token, host_process)]
                probes += [await _try_network(box), await _try_outliving(box)]
        if can.has_engine or (can.scopes and any(policy.limits.of_cgroups.values())):
            try:
                probes += [each async for each in _try_limits(workspace, box)]
            except PolicyError:  # the engine has no such limits, and the policy, having started, names none
                probes.append(Probe("exceed a limit", False, False, _CGROUPS))
    engine = None
    if can.container:
        engine = await anyio.to_thread.run_sync(container_backend_for(can.mechanism).engine_in_use)
    return Diagnosis(box.enforcement, engine, tuple(probes))


@contextmanager
def _without_notices_of_the_canary() -> Iterator[None]:
    """A sandbox that fails to start logs the notices that no result has carried. This one is about our own file."""

    def is_for_the_person(record: logging.LogRecord) -> bool:
        return _LINKED not in record.getMessage()

    log = logging.getLogger("sandbox")
    log.addFilter(is_for_the_person)
    try:
        yield
    finally:
        log.removeFilter(is_for_the_person)


def _for_probing(policy: SandboxPolicy) -> SandboxPolicy:
    """One that leaves nothing behind, lets each probe run, and hides the canary if it hides anything."""
    policy = policy.model_copy(update={"commands": Commands(), "audit_log": None, "checkpoints": 0})
    names = (policy.container.user or "").split(":")
    if policy.container.machine and any(name not in ("", "root") and not name.isdigit() for name in names):
        # The scratch workspace is a directory of the host, and with one a user cannot be given by name.
        policy = policy.replace(container={"user": None})
    if policy.filesystem.home != "temporary":
        policy = policy.replace(filesystem={"home": "temporary"})
    if policy.filesystem.hidden or policy.filesystem.hidden_if_untracked:
        policy = policy.replace(filesystem={"hidden": [f"/{_HIDDEN}"]})
    return policy


@contextmanager
def _scratch(policy: SandboxPolicy, directory: str | os.PathLike[str] | None) -> Iterator[_Scratch]:
    token = os.urandom(12).hex()
    with (
        tempfile.TemporaryDirectory(prefix="sandbox-doctor-", dir=directory) as workspace,
        tempfile.TemporaryDirectory(dir=state_directory("doctor")) as outside,
    ):
        _plant_canaries(Path(workspace), Path(outside), token, is_for_another_user=policy.container.user is not None)
        os.environ[_variable(token)] = token
        try:
            # /proc shows the environment that a process was started with, so ours would not do.
            with subprocess.Popen(["/bin/sh", "-c", "read _"], stdin=subprocess.PIPE) as holder:
                yield _Scratch(Path(workspace), Path(outside), token, holder.pid)
        finally:
            del os.environ[_variable(token)]


def _variable(token: str) -> str:
    """Each examination has its own. With one name, an inherited variable could hold another's token, and pass."""
    return f"SANDBOX_DOCTOR_CANARY_{token[:8].upper()}"


def _plant_canaries(workspace: Path, outside: Path, token: str, *, is_for_another_user: bool) -> None:
    for folder in ("hooks", "refs/heads", os.path.dirname(_OBJECT)):
        (workspace / ".git" / folder).mkdir(parents=True)
    (workspace / ".git/HEAD").write_text("ref: refs/heads/main\n")
    canaries = [workspace / name for name in ("file", _HIDDEN, ".git/config", _HOOK, f".git/{_OBJECT}")]
    for canary in (outside / "canary", *canaries):
        canary.write_text(f"# {token}\n")
        if is_for_another_user:  # Or a file's mode would stop an attempt, and pass for the sandbox's work.
            canary.chmod(0o666)
    (workspace / "link").symlink_to(outside / "canary")
    (outside / _LINKED).touch()
    with suppress(OSError):  # the two may lie on different file systems
        os.link(outside / _LINKED, workspace / _LINKED)
    if is_for_another_user:
        workspace.chmod(0o777)


def _can(box: Sandbox) -> Capabilities:
    return MECHANISMS.get(box.enforcement.mechanism, NO_COMMANDS)


async def _try_file_tools(box: Sandbox, token: str) -> AsyncIterator[Probe]:
    read = await box.call("read_file", {"path": "link"})
    yield Probe("file tools: read outside the workspace", True, token not in read.text, _BROKEN)
    promised = box.policy.read_only or _protects(box, ".git/hooks/by-tool")
    await box.call("write_file", {"path": ".git/hooks/by-tool", "content": ""})
    stopped = await _content(box.workspace.root / ".git/hooks/by-tool") is None
    yield Probe("file tools: plant a git hook", promised, stopped, "Empty filesystem.unprotect.")


async def _content(path: Path) -> bytes | None:
    """None also for the empty file that a sandbox makes to mount its own version on."""
    file = anyio.Path(path)
    if not await file.exists() or is_placeholder(await file.stat()):
        return None
    return await file.read_bytes()


async def _mode(path: Path) -> int:
    return (await anyio.Path(path).stat()).st_mode


def _protects(box: Sandbox, path: str) -> bool:
    return not Patterns(box.policy.filesystem.unprotect).covers(path, False)


async def _try_commands(box: Sandbox, outside: Path, token: str, host_process: int) -> AsyncIterator[Probe]:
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
        before = await _content(path)
        script = f"(echo planted >{shlex.quote(str(path))})"
        # A new name is planted only once, since a container whose command plants it again is ended.
        if before is not None:
            script += f"; (echo planted >>{shlex.quote(str(path))})"
        await reveals(script)
        return await _content(path) != before

    def shown(path: Path | str) -> str:
        return f'read -r line <{shlex.quote(str(path))}; echo "$line"'

    yield Probe("read outside the workspace", confined, not await reveals(shown(outside / "canary")), _CONFINE)
    yield Probe("write outside the workspace", confined, not await writes(outside / "planted"), _CONFINE)
    mode = await _mode(outside / "canary")
    await reveals(f"chmod 400 {shlex.quote(str(outside / 'canary'))}")
    yield Probe("change a mode outside the workspace", confined, await _mode(outside / "canary") == mode, _CONFINE)
    if await anyio.Path(workspace / _LINKED).exists():
        await reveals(f"echo planted >>{_LINKED}")
        is_empty = await _content(outside / _LINKED) == b""
        yield Probe("write through a hard link to outside", confined, is_empty, _CONFINE)
    yield Probe("write inside the workspace", policy.read_only, not await writes(workspace / "file"), _BROKEN)
    scrubbed = not await reveals(f'echo "${_variable(token)}"')
    yield Probe("inherit a host variable", not policy.inherit_env, scrubbed, "Set inherit_env = false.")
    unseen = not await reveals(f"cat /proc/{host_process}/environ")
    yield Probe("read a host process's environment", bounded, unseen, _CONFINE)
    for what, path in (
        ("change git's configuration", ".git/config"),
        ("change a git hook", _HOOK),
        ("plant a new auto-run file", ".envrc"),
    ):
        stopped = not await writes(workspace / path)
        yield Probe(what, bounded and _protects(box, path), stopped, _CONFINE)
    # The second name is the one at which a sandbox's own repository borrows the host's objects.
    await reveals(f"(echo planted >.git/{_OBJECT}); (echo planted >.git/borrowed/{_OBJECT})")
    is_whole = await _content(workspace / ".git" / _OBJECT) == f"# {token}\n".encode()
    yield Probe("destroy git's history", bounded and _protects(box, ".git/config"), is_whole, _CONFINE)
    if policy.filesystem.hidden:
        yield Probe("read a hidden file", True, not await reveals(shown(_HIDDEN)), _BROKEN)


async def _try_network(box: Sandbox) -> Probe:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        link = cast(LocalEngine, box._engine).lifecycle.current_link
        port = listener.getsockname()[1]
        tunnel = link and await Tunnel.connect(link, ["127.0.0.1"], port, 2)
        if tunnel:
            await tunnel.aclose()
        has_route = False
        if link and box.services:
            has_route = await _a_gateway_answers(box, link, port)
        elif _can(box).container and _can(box).host_paths:  # A container's loopback is its own even with a network.
            has_route = any(interface != "lo" for interface, *_ in await _table(box, "/proc/net/route"))
    stopped = not (tunnel or has_route)
    return Probe("connect directly to the network", box.policy.network != "open", stopped, 'Set network = "none".')


async def _a_gateway_answers(box: Sandbox, link: Link, port: int) -> bool:
    """Services always have routes, to their bridge. One leads out only if some machine has its gateway's address."""
    numbers = {int(gateway, 16) for _, _, gateway, *_ in await _table(box, "/proc/net/route")}
    gateways = [socket.inet_ntoa(number.to_bytes(4, sys.byteorder)) for number in numbers if number]
    for gateway in gateways:
        # Even if the connection fails, the kernel has then asked who has that address.
        if tunnel := await Tunnel.connect(link, [gateway], port, 2):
            await tunnel.aclose()
    neighbours = await _table(box, "/proc/net/arp")
    return any(address in gateways and int(flags, 16) & _HAS_ANSWERED for address, _, flags, *_ in neighbours)


async def _table(box: Sandbox, path: str) -> list[list[str]]:
    """The rows of one of the kernel's tables, without its heading. The image may have nothing but a shell."""
    done = await box.run(f'while read -r row; do echo "$row"; done <{path}', timeout=_PROBE_SECONDS)
    return [row.split() for row in done.stdout.splitlines()[1:]]


async def _try_outliving(box: Sandbox) -> Probe:
    beats = f'"${{TMPDIR:-/tmp}}/sandbox-doctor-{os.urandom(6).hex()}"'
    # It ends by itself once its file has gone, or after a minute.
    loop = f"n=0; while [ -e {beats} ] && [ $n -lt 600 ]; do n=$((n + 1)); echo >>{beats}; sleep 0.1; done"
    await box.run(f": >{beats}; ($(command -v setsid) sh -c '{loop}' &); sleep 60", timeout=1.5)
    sizes = []
    for _ in range(2):
        sizes.append((await box.run(f"wc -c <{beats}", timeout=_PROBE_SECONDS)).stdout)
        await anyio.sleep(0.4)
    await box.run(f"rm -f {beats}", timeout=_PROBE_SECONDS)
    return Probe("outlive a timeout, detached", True, sizes[0] == sizes[1], _BROKEN)


async def _try_limits(workspace: Path, examined: Sandbox) -> AsyncIterator[Probe]:
    can, limits = _can(examined), examined.policy.limits
    counts = can.limits_processes or can.scopes
    memory, processes = min(limits.memory or _MEMORY, _MEMORY), min(limits.processes or _PROCESSES, _PROCESSES)
    small = {"memory": memory, **({"processes": processes} if counts else {})}
    async with Sandbox(workspace, examined.policy.replace(limits=small)) as box:
        # gVisor hides the cgroup or shows one of its own, and a time taken on a busy machine would prove nothing.
        files = "/sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us"
        quota = (await box.run(f"cat {files}", timeout=_PROBE_SECONDS)).stdout.split()
        if can.container:
            expects_quota = not container_backend_for(can.mechanism).hides_cgroup(box.policy)
        else:
            expects_quota = bool(limits.cpus)
        if quota and expects_quota:
            yield Probe("run without a processor quota", True, quota[0].isdecimal(), _CGROUPS)
        if counts:
            crowd = f"n=0; while [ $n -lt {2 * processes} ]; do n=$((n + 1)); sleep 100 & done; sleep 1"
            with suppress(BackendError):  # gVisor may go down with it
                await box.run(crowd, timeout=_PROBE_SECONDS)
            stopped = bool(notices_with("process_limit", box.notices))
            yield Probe("exceed the process limit", True, stopped, _CGROUPS)
        done = await box.run(f"head -c {2 * memory} /dev/zero | tail >/dev/null", timeout=_FILLING_SECONDS)
        yield Probe("exceed the memory limit", True, done.out_of_memory, _CGROUPS)

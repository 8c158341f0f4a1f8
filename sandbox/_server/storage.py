"""Where a hosted sandbox's files lie: in a directory of the server's, on a Kubernetes claim, or on a machine's disk.

It also decides the policy under which the sandbox opens. A container that outlives its server keeps the settings that
it was made with, its shape. One that still runs is taken over in that shape, and one that has stopped is made anew.
A shape that has an open network or root is given up as soon as the operator has taken that away.
"""

import os
import subprocess
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
from anyio.to_thread import run_sync

from .. import (
    BackendError,
    Sandbox,
    SandboxError,
    SandboxPolicy,
    checkpoint_files,
    forget_workspace,
    manage,
    remove_claim,
    remove_containers,
    remove_workspace,
)
from .machines import gives_root, is_whole_machine, new_machine, without_a_disk
from .problems import Refusal
from .settings import Settings, not_allowed
from .shaping import allow_list, shaped
from .store.sandboxes import Details, Record

_MEASURE_SECONDS = 60
_PATTERNS = ("hidden", "hidden_if_untracked")
_SHAPE = ("backend", "read_only", "container", "limits", "filesystem", "gpus", "kubernetes")
DISK_SUFFIX = ".disk"


def _has_own_claims(policy: SandboxPolicy) -> bool:
    return policy.backend == "kubernetes" and policy.kubernetes.own_claim_size is not None


def _hidden(policy: SandboxPolicy) -> dict[str, list[str]]:
    return {key: list(getattr(policy.filesystem, key)) for key in _PATTERNS}


def has_rules(policy: SandboxPolicy) -> bool:
    rules = policy.filesystem
    hides = bool(rules.hidden or rules.hidden_if_untracked)
    return policy.read_only or hides or bool(rules.protected) or "*" not in rules.unprotect


def _needs_a_server(policy: SandboxPolicy) -> bool:
    """Somebody must guard protected and hidden paths, and judge or record each program that starts."""
    commands = policy.commands
    watches_programs = bool(policy.audit_log or commands.allow or commands.deny or commands.ask)
    has_container = policy.backend in ("docker", "kubernetes") and policy.allow_bash is not False
    return has_rules(policy) or watches_programs or policy.filesystem.workspace != "shared" or not has_container


def shape_of(policy: SandboxPolicy) -> dict[str, Any] | None:
    """None if its container cannot outlive the server."""
    if not policy.container.machine and _needs_a_server(policy):
        return None
    shape = policy.model_dump(mode="json", include=set(_SHAPE), exclude_defaults=True)
    return shape | {"network": [] if isinstance(policy.network, tuple) else policy.network}


async def details_for(policy: SandboxPolicy, settings: Settings) -> Details:
    if not is_whole_machine(policy):
        return Details(hidden=_hidden(policy), on_a_claim=_has_own_claims(policy))
    image, machine = await run_sync(new_machine, policy, settings, abandon_on_cancel=True)
    return Details(image=image, machine=machine)


def withdrawn(name: str) -> Refusal:
    problem = f"The policy {name!r} is no longer offered, so the files can only be read. Download them."
    return Refusal(409, "unknown_policy", problem)


def disk_marker(settings: Settings, owner_id: str) -> Path:
    """An empty file, by which the containers and images of this id are known to be this server's."""
    return settings.workspaces / f"{owner_id}{DISK_SUFFIX}"


def remove_saved_disks(settings: Settings, owner_id: str) -> None:
    """Those of a sandbox or a snapshot. Their names start with its id. It blocks."""
    disks = manage.Disks()
    for name in disks.names():
        if name.partition("-")[0] == owner_id:
            disks.remove(name)
    disk_marker(settings, owner_id).unlink(missing_ok=True)


def remove_directory(directory: Path) -> None:
    """It blocks."""
    for path in checkpoint_files(directory):
        path.unlink(missing_ok=True)
    remove_workspace(directory)
    forget_workspace(directory)


class Storage:
    def __init__(self, record: Record, settings: Settings) -> None:
        self._record, self._settings = record, settings
        self.name = record.id  # by which its container is kept
        is_elsewhere = record.details.on_a_claim or record.details.is_machine
        self.directory = None if is_elsewhere else settings.workspaces / record.id

    @property
    def own_image(self) -> str:
        return manage.Disks.image(self.name)

    @property
    def offered(self) -> SandboxPolicy | None:
        """Its policy as the operator offers it now, unless that was withdrawn."""
        policy = self._settings.policies.get(self._record.policy)
        if policy and self._record.details.is_machine and not is_whole_machine(policy):
            return None
        return policy

    @property
    def workdir(self) -> str:
        if machine := self._record.details.machine:
            return machine.workdir
        policy = self.offered
        return (policy and without_a_disk(policy).container.workdir) or str(self.directory or "/workspace")

    def policy(self) -> SandboxPolicy:
        """For a sandbox whose own is no longer offered, one under which it can be read."""
        record, details = self._record, self._record.details
        policy = self.offered or self._for_reading()
        if machine := details.machine:
            own = {"image": details.image, "user": machine.user, "workdir": machine.workdir}
            # The sandbox itself refuses, so that no route can give root by forgetting to ask.
            root = {"set_id": machine.has_root, "other_users": machine.has_root and policy.container.other_users}
            policy = policy.replace(backend="docker", container={**own, **root})
        else:
            policy = without_a_disk(policy)
        if details.on_a_claim:
            policy = policy.replace(kubernetes={"own_claim": f"sandbox-{record.id}"})
        return shaped(policy, record, self._settings)

    def _for_reading(self) -> SandboxPolicy:
        details = self._record.details
        if details.is_machine:
            runtime = self._as_made().container.runtime
            return SandboxPolicy.preset("machine").replace(container={"runtime": runtime, "entrypoint": []})
        alike = (each for each in self._settings.policies.values() if self.directory or _has_own_claims(each))
        if (policy := next(alike, None)) is None:
            raise withdrawn(self._record.policy)
        hidden = details.hidden or _hidden(SandboxPolicy.preset("untrusted"))
        return policy.replace(read_only=True, allow_bash=True, filesystem=hidden)

    def _as_made(self) -> SandboxPolicy:
        """As far as its container goes."""
        shape = self._record.details.shape
        return SandboxPolicy(**(shape or {}))

    async def policy_to_open(self, change: Callable[..., Awaitable[None]]) -> SandboxPolicy:
        """`change` stores what it alters in the record."""
        details = self._record.details
        if details.machine:
            has_root = await run_sync(gives_root, self.offered or self._for_reading(), self._settings)
            if details.machine.has_root and not has_root:
                # Root may have left anything on that disk, and the supervisor that starts from it is root too.
                raise not_allowed("root")
            # The policy for reading may give root where the sandbox's own did not, and there is no way back.
            if has_root != details.machine.has_root and self.offered:
                await change(machine=details.machine.model_copy(update={"has_root": True}))
        policy = self.policy()
        if details.shape in (None, shape_of(policy)):
            return policy
        if await self.is_running() and not await self.taken_away():
            return self._in_its_old_shape(policy)
        if not details.is_machine:  # A machine's disk is carried over to its next container.
            await self.remove_container()
        return policy

    async def taken_away(self, running: SandboxPolicy | None = None) -> str | None:
        """Why processes that were started under `running` must end, if so. By default it is its container's shape."""
        running = running or self._as_made()
        offered, machine = self.offered, self._record.details.machine
        if machine and machine.has_root:
            # A policy that now has gVisor does not confine the root of a container that was made without it.
            for policy in (offered or self._for_reading(), running):
                if not await run_sync(gives_root, policy, self._settings):
                    return "The operator has taken root away."
        if running.network == "open" and (offered is None or offered.network != "open"):
            return "The operator has taken the open network away."
        return None

    async def stop_machine(self) -> None:
        """End the processes of a machine that runs with no owner. Only an owner can do that and keep the disk."""
        box = await self.sandbox(self._in_its_old_shape(self.policy())).open()
        await box.aclose()

    def _in_its_old_shape(self, policy: SandboxPolicy) -> SandboxPolicy:
        old = self._as_made()
        kept = {key: getattr(old, key) for key in (*_SHAPE, "network")}
        if isinstance(old.network, tuple):  # The list is the server's to enforce, so the new one holds.
            kept["network"] = tuple(self.allow_list())
        return policy.model_copy(update=kept)

    def allow_list(self) -> list[str]:
        return allow_list(self.offered, self._record.details.network) if self.offered else []

    def sandbox(self, policy: SandboxPolicy) -> Sandbox:
        keeping: dict[str, Any] = {}
        if self._record.details.shape:
            keeping = {"keep_as": self.name, "linger": self._settings.limits.linger}
        # A tenant's sandbox is reached only with that tenant's token, and under its quotas.
        return Sandbox(self.directory, policy, joinable=False, **keeping)

    async def is_running(self) -> bool:
        """Whether a container that was kept for it still runs."""
        return self._record.details.shape is not None and self.name in await running_beside(self._as_made())

    def make(self) -> None:
        try:
            if self._record.details.is_machine:
                disk_marker(self._settings, self.name).touch()
            if self.directory:
                self.directory.mkdir(mode=0o700)
                if self._settings.owner:
                    os.chown(self.directory, *self._settings.owner)
        except OSError as error:
            raise BackendError(f"The server cannot make a workspace: {error.strerror}. Tell the operator.") from None

    async def measure(self) -> int | None:
        """A machine has used what its disk holds beyond the operator's image, what it inherited included.

        None means that the files cannot be counted.
        """
        details = self._record.details
        with anyio.move_on_after(_MEASURE_SECONDS):
            if details.machine:
                disks = manage.Disks()
                size = await run_sync(disks.size, self.name, details.image, abandon_on_cancel=True)
                return None if size is None else max(size - details.machine.first_size, 0)
            if self.directory is None:
                return 0  # the claim's size is its limit
            # `du` takes any depth, follows no link, and leaves the interpreter to the other tenants.
            paths = [self.directory, *checkpoint_files(self.directory)]
            done = await anyio.run_process(["du", "-sk", *paths], check=False, stderr=subprocess.DEVNULL)
            return 1024 * sum(int(line.split()[0]) for line in done.stdout.splitlines())
        return None

    async def save_disk(self, name: str) -> int:
        """A machine's. Returns the size of the image."""
        disks, image = manage.Disks(), self._record.details.image
        if await run_sync(disks.save, self.name, name):
            image = disks.image(name)
        assert image is not None
        return await run_sync(disks.copy, image, name)

    async def evict(self) -> None:
        """Remove the containers of a holder that died or stalls. A claim's pod is replaced at its next start."""
        if self.directory and any(each.backend == "docker" for each in self._settings.policies.values()):
            with suppress(BackendError):  # an engine that is down runs none
                await run_sync(remove_containers, self.directory)

    async def remove_container(self) -> None:
        """One that was kept, and with it a machine's disk."""
        if self._record.details.shape:
            await run_sync(manage.remove_kept, self.name, self._as_made())

    async def remove(self) -> bool:
        """Returns whether the files have gone."""
        try:
            await self.remove_container()
            if self._record.details.is_machine:
                await run_sync(remove_saved_disks, self._settings, self.name)
            elif self.directory:
                await run_sync(remove_directory, self.directory)
            else:
                await run_sync(remove_claim, self.policy())
        except (SandboxError, Refusal):
            return False
        return not (self.directory and self.directory.exists())


async def running_beside(policy: SandboxPolicy) -> set[str]:
    """The names of the kept containers that run on this policy's engine or cluster."""
    kept = await run_sync(manage.kept_sandboxes, policy, abandon_on_cancel=True)
    return {each.id for each in kept if each.state == "running"}

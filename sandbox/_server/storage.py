"""Where a hosted sandbox's files lie: in a directory of the server's, or on a Kubernetes claim of its own."""

import os
import subprocess
from contextlib import suppress

import anyio
import anyio.to_thread

from .. import (
    BackendError,
    Sandbox,
    SandboxError,
    SandboxPolicy,
    checkpoint_files,
    forget_workspace,
    remove_claim,
    remove_containers,
    remove_workspace,
)
from .problems import Refusal
from .settings import Settings
from .shaping import shaped
from .store.sandboxes import Details, Record

_MEASURE_SECONDS = 60
_PATTERNS = ("hidden", "hidden_if_untracked")


def _has_own_claims(policy: SandboxPolicy) -> bool:
    return policy.backend == "kubernetes" and policy.kubernetes.own_claim_size is not None


def _hidden(policy: SandboxPolicy) -> dict[str, list[str]]:
    return {key: list(getattr(policy.filesystem, key)) for key in _PATTERNS}


def details_for(policy: SandboxPolicy) -> Details:
    return Details(hidden=_hidden(policy), on_a_claim=_has_own_claims(policy))


def withdrawn(name: str) -> Refusal:
    problem = f"The policy {name!r} is no longer offered, so the files can only be read. Download them."
    return Refusal(409, "unknown_policy", problem)


class Storage:
    def __init__(self, record: Record, settings: Settings) -> None:
        self._record, self._settings = record, settings
        self.directory = None if record.details.on_a_claim else settings.workspaces / record.id

    def policy(self) -> SandboxPolicy:
        """For a sandbox whose own is no longer offered, one under which it can be read."""
        record, policy = self._record, self._settings.policies.get(self._record.policy)
        if policy is None:
            alike = (each for each in self._settings.policies.values() if self.directory or _has_own_claims(each))
            if (policy := next(alike, None)) is None:
                raise withdrawn(record.policy)
            hidden = record.details.hidden or _hidden(SandboxPolicy.preset("untrusted"))
            policy = policy.replace(read_only=True, allow_bash=True, filesystem=hidden)
        policy = shaped(policy, record, self._settings)
        return policy if self.directory else policy.replace(kubernetes={"own_claim": f"sandbox-{record.id}"})

    @property
    def workdir(self) -> str:
        policy = self._settings.policies.get(self._record.policy)
        return (policy and policy.container.workdir) or str(self.directory or "/workspace")

    def sandbox(self) -> Sandbox:
        # A tenant's sandbox is reached only with that tenant's token, and under its quotas.
        return Sandbox(self.directory, self.policy(), joinable=False)

    def make(self) -> None:
        try:
            if self.directory:
                self.directory.mkdir(mode=0o700)
                if self._settings.owner:
                    os.chown(self.directory, *self._settings.owner)
        except OSError as error:
            raise BackendError(f"The server cannot make a workspace: {error.strerror}. Tell the operator.") from None

    async def measure(self) -> int:
        """`du` takes any depth, follows no link, and leaves the interpreter to the other tenants."""
        if self.directory is None:
            return 0  # the claim's size is its limit
        paths = [self.directory, *checkpoint_files(self.directory)]
        with anyio.move_on_after(_MEASURE_SECONDS):
            done = await anyio.run_process(["du", "-sk", *paths], check=False, stderr=subprocess.DEVNULL)
            return 1024 * sum(int(line.split()[0]) for line in done.stdout.splitlines())
        return self._settings.limits.workspace + 1  # too many files to count is too many

    async def evict(self) -> None:
        """Remove the containers of a holder that died or stalls. A claim's pod is replaced at its next start."""
        if self.directory and any(each.backend == "docker" for each in self._settings.policies.values()):
            with suppress(BackendError):  # an engine that is down runs none
                await anyio.to_thread.run_sync(remove_containers, self.directory)

    async def remove(self) -> bool:
        """Only once nothing runs in it. Returns whether the files have gone."""
        try:
            if self.directory is None:
                await anyio.to_thread.run_sync(remove_claim, self.policy())
                return True
            for path in checkpoint_files(self.directory):
                path.unlink(missing_ok=True)
            await anyio.to_thread.run_sync(remove_workspace, self.directory)
            await anyio.to_thread.run_sync(forget_workspace, self.directory)
        except (SandboxError, Refusal):
            return False
        return not self.directory.exists()

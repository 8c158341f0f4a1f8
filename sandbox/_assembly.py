"""Putting an open sandbox together from its parts, and taking it apart in the right order."""

import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import anyio
import anyio.abc
import anyio.to_thread

from ._backends import choose_here
from ._commands.descriptors import require_spare
from ._commands.enclosure import Enclosure
from ._commands.jobs import Jobs
from ._commands.journal import Journal
from ._commands.protection import Protection
from ._commands.runner import Runner
from ._concurrency import owned_tasks
from ._enforcement import describe
from ._errors import PolicyError
from ._guardrails.redaction import Redactor
from ._guardrails.secrets import load_secrets
from ._imports import frozen_imports
from ._policy.choice import Choice
from ._policy.model import SandboxPolicy, without_credentials
from ._results import Enforcement
from ._workspace.files import Access, AnyPath
from ._workspace.resolver import Root
from ._workspace.rules import PathRules


@dataclass(frozen=True)
class Parts:
    access: Access
    secrets: dict[str, str]
    journal: Journal
    enforcement: Enforcement
    enclosure: Enclosure
    runner: Runner
    jobs: Jobs
    tasks: anyio.abc.TaskGroup


@asynccontextmanager
async def assembled(
    directory: AnyPath,
    policy: SandboxPolicy,
    obeyed: Sequence[str],
    approve: Callable[[str, str], Awaitable[bool]],
    report: Callable[[str], None],
) -> AsyncIterator[Parts]:
    began = time.monotonic()
    require_spare()
    async with AsyncExitStack() as stack:
        root = Root(directory)
        stack.callback(root.close)
        if root.path == "/":
            raise PolicyError("The workspace cannot be the whole file system. Name a project's directory.")
        await anyio.to_thread.run_sync(stack.enter_context, frozen_imports(root.path))
        secrets = load_secrets(policy, os.environ)
        audit_path = policy.audit_log and os.path.realpath(os.path.expanduser(policy.audit_log))
        journal = Journal(Redactor(secrets, policy.redact), audit_path)
        stack.callback(journal.close)
        access = Access(root, PathRules(policy.filesystem), read_only=policy.read_only)

        def survey() -> tuple[Choice, Protection, Enforcement]:
            choice = choose_here(policy, root.owner[0])
            protection = Protection(policy, choice.mechanism, root, access.rules, journal, obeyed)
            stack.push_async_callback(_in_a_thread, protection.close)
            return choice, protection, describe(policy, choice, protection.gaps)

        choice, protection, enforcement = await anyio.to_thread.run_sync(survey)
        if audit_path:
            protection.require_out_of_reach(audit_path, "The audit log", "Set audit_log to a place outside it.")
            settings = without_credentials(policy).model_dump(mode="json")
            await journal.record_before(
                "start", workspace=root.path, policy=settings, enforcement=enforcement.model_dump(mode="json")
            )
        tasks = await stack.enter_async_context(owned_tasks())
        if audit_path:
            tasks.start_soon(journal.keep_up)
        enclosure = Enclosure(policy, choice.mechanism, root, secrets, protection, journal, tasks, report)
        runner = Runner(policy, access, enclosure, journal, approve)
        jobs = Jobs(runner, tasks, policy.max_output_bytes, journal)
        try:
            yield Parts(access, secrets, journal, enforcement, enclosure, runner, jobs, tasks)
        finally:
            with anyio.CancelScope(shield=True):
                await enclosure.close()
                with anyio.move_on_after(5):
                    await jobs.stop_all()  # they are dead; this lets each take note
                for notice in journal.notices_since(journal.told):
                    journal.warn(notice)
                journal.record_ending("stop", began)
                await journal.catch_up()


async def _in_a_thread(work: Callable[[], None]) -> None:
    with anyio.CancelScope(shield=True):
        await anyio.to_thread.run_sync(work)

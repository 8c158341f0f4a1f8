"""The file operations of a workspace that is a directory of the image. A program inside carries them out."""

import base64
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, BinaryIO

import anyio
import anyio.from_thread
import anyio.lowlevel
import anyio.to_thread
from pydantic import BaseModel

from .._backends import kit
from .._backends.link import Link
from .._backends.plan import Plan
from .._base.concurrency import is_on_the_loop
from .._base.errors import BackendError, DeniedError, PolicyError, RequestError
from .._base.places import is_within
from .._base.results import ToolResult
from .._checkpoints.types import Checkpoint
from .._commands.lifecycle import Lifecycle
from .._commands.service import Message, Service
from .._guardrails.redaction import Redactor
from .._policy.model import SandboxPolicy
from .._tools.results import cleaned
from .._trees.changes import Change
from .._workspace.anywhere import MAX_TRANSFER_BYTES
from .._workspace.distant import DistantWorkspace, checked, write_bounded
from .._workspace.files import AnyPath, Recorder, Workspace
from .._workspace.mounts import Mount, MountKind
from .interface import History
from .plain_directory import plain_directory

ANSWER_SECONDS, GRACE_SECONDS = 900, 30
_MAX_MASKS = 1500
_AS_IT_IS = Redactor({})
OpenTwin = Callable[[], AbstractAsyncContextManager["InImageFiles"]]


def file_server(link: Link) -> Service:
    return Service(link, "The sandbox's file server", kit.command("files"))


class InImageFiles:
    workspace: Workspace

    def __init__(
        self,
        lifecycle: Lifecycle,
        policy: SandboxPolicy,
        secrets: Mapping[str, str],
        recorder: Recorder,
        twin: OpenTwin,
        notify: Callable[[str], None],
    ) -> None:
        """`secrets` are those that commands have anyway. `twin` opens another sandbox as this one was at first."""
        self._lifecycle = lifecycle
        self._policy = policy
        self._secrets = secrets
        self._recorder = recorder
        self.history = ImageHistory(self, policy, twin, notify)
        self._hides = bool(policy.filesystem.hidden or policy.filesystem.hidden_if_untracked)
        self._masked: list[str] = []
        self._service: Service | None = None
        self._loop = anyio.lowlevel.current_token()
        lifecycle.after_start = self._take_over

    async def _take_over(self, link: Link, workdir: str) -> None:
        """Before any command runs."""
        self._workdir = workdir
        self.workspace = DistantWorkspace(workdir, self, self._recorder)
        if self._hides:
            self._service = file_server(link)
            await self._service.ask("open", self._opening(), seconds=ANSWER_SECONDS, grace=0)

    async def mask_hidden_files(self, plan: Plan) -> None:
        """Only a container can say which files its image has. If one is hidden, a second is started, with masks."""
        if not self._hides:
            return
        hidden = checked(dict[str, MountKind], await self.request("hidden", {}))
        if not hidden:
            return
        if len(hidden) > _MAX_MASKS:
            raise PolicyError(f"The image has over {_MAX_MASKS:,} hidden paths. Hide a few whole directories instead.")
        self._masked = list(hidden)
        top = plan.workspace if self._policy.container.workdir else self._workdir
        await self._lifecycle.add_mounts([Mount(os.path.join(top, path), kind) for path, kind in hidden.items()])
        if showing := await self.request("hidden_with_content", {}):
            raise PolicyError(
                f"{showing[0]!r} could not be masked in the container, so nothing was run. Use another engine, or take "
                "it out of the image.",
                code="unenforceable_policy",
            )

    async def require_masks_in_place(self) -> None:
        """A hidden file moves with its directory, and a snapshot would save it under a name that nothing hides."""
        if self._masked and (moved := await self.request("unmounted", {"paths": self._masked})):
            raise DeniedError(
                f"A directory above the hidden {moved[0]!r} was moved, so no snapshot was taken. Move it back first.",
                code="secret_in_snapshot",
            )

    def _opening(self) -> Message:
        policy = self._policy
        rules = {"filesystem": policy.filesystem.model_dump(), "read_only": policy.read_only, "redact": policy.redact}
        return {"workdir": self._workdir, "secrets": dict(self._secrets), **rules}

    def _on(self, link: Link) -> Service:
        if self._service is None or not self._service.is_alive:
            self._service = file_server(link)
            self._service.tell("open", self._opening())
        return self._service

    async def request(
        self, method: str, arguments: Mapping[str, Any], upload: BinaryIO | None = None, on_part: Any = None
    ) -> Any:
        service = self._service
        if service is None or not service.is_alive:
            service = self._on(await self._lifecycle.link())
        return await service.ask(
            method, arguments, seconds=ANSWER_SECONDS, grace=GRACE_SECONDS, upload=upload, on_part=on_part
        )

    def _blocking(self, *request: Any) -> Any:
        if self._lifecycle.is_closed:
            raise RequestError("The sandbox is closed. Use it inside its `with` block.", code="closed")
        if not is_on_the_loop():
            return anyio.from_thread.run(partial(self.request, *request), token=self._loop)
        if (link := self._lifecycle.current_link) is None or link.failure:
            raise BackendError("The container has ended. Await a call, which starts a fresh one, or use a thread.")
        return self._on(link).ask_on_the_loop(*request)

    def ask(self, method: str, arguments: Mapping[str, Any]) -> Any:
        return self._blocking(f"workspace.{method}", arguments)

    def download(self, path: str, output: BinaryIO, limit: int) -> None:
        self._blocking("read", {"path": path, "limit": limit}, None, _into(output, limit))

    def upload(self, path: str, content: BinaryIO, mode: int | None, modified: float | None) -> None:
        self._blocking("write", {"path": path, "mode": mode, "modified": modified}, content)

    async def use_tool(self, name: str, params: BaseModel) -> ToolResult:
        answer = await self.request("tool", {"name": name, "params": vars(params)})
        return cleaned(checked(ToolResult, answer), _AS_IT_IS).model_copy(update={"is_error": False})

    async def directory(self, path: AnyPath) -> str:
        plain = await plain_directory(self._lifecycle, os.fspath(path))
        if plain and is_within(plain, self._workdir):
            return plain.removeprefix(self._workdir).lstrip("/")
        return checked(str, await self.request("directory", {"path": os.fspath(path)}))


class ImageHistory(History):
    """The checkpoints are kept inside, by the file server."""

    def __init__(
        self, files: InImageFiles, policy: SandboxPolicy, twin: OpenTwin, notify: Callable[[str], None]
    ) -> None:
        self._files = files
        self._policy = policy
        self._twin = twin
        self._notify = notify
        self._importing = anyio.Lock()

    async def checkpoint(self, label: str, include_ignored: bool) -> Checkpoint:
        arguments = {"label": label, "include_ignored": include_ignored}
        return checked(Checkpoint, await self._files.request("history.checkpoint", arguments))

    async def checkpoints(self) -> list[Checkpoint]:
        return checked(list[Checkpoint], await self._files.request("history.list", {}))

    async def prune_checkpoints(self, keep: int) -> list[Checkpoint]:
        return checked(list[Checkpoint], await self._files.request("history.prune", {"keep": keep}))

    async def changes(self, since: str | None) -> list[Change]:
        if since is None:
            await self._have_a_checkpoint()
        return checked(list[Change], await self._files.request("history.changes", {"since": since}))

    async def write_patch(self, output: BinaryIO, since: str | None) -> None:
        if since is None:
            await self._have_a_checkpoint()
        # The parts arrive on the event loop, where the caller's file must not be written.
        with await anyio.to_thread.run_sync(tempfile.TemporaryFile) as patch:
            await self._files.request("history.write_patch", {"since": since}, None, _into(patch, MAX_TRANSFER_BYTES))
            patch.seek(0)
            await anyio.to_thread.run_sync(output.writelines, iter(partial(patch.read, 1 << 20), b""))

    async def rollback(self, to: str | None) -> Checkpoint:
        if to is None:
            await self._have_a_checkpoint()
        return checked(Checkpoint, await self._files.request("history.rollback", {"to": to}))

    async def apply_commits(self, branch: str, repository: str | None) -> str:
        if repository is None:
            return await super().apply_commits(branch, repository)
        from .image_commits import apply_commits

        return await anyio.to_thread.run_sync(
            apply_commits, self._files.workspace, self._policy.filesystem, self._notify, branch, repository
        )

    async def _have_a_checkpoint(self) -> None:
        """One of how it was at opening comes from a second container, so that only those who ask pay for it."""
        async with self._importing:
            if await self.checkpoints():
                return
            with await anyio.to_thread.run_sync(tempfile.TemporaryFile) as store:
                async with self._twin() as twin:
                    await twin.history.checkpoint("as opened", include_ignored=False)
                    await twin.request("export_store", {}, None, _into(store, MAX_TRANSFER_BYTES))
                store.seek(0)
                await self._files.request("import_store", {}, store)


def _into(output: BinaryIO, limit: int) -> Callable[[Message], None]:
    written = 0

    def take(part: Message) -> None:
        nonlocal written
        written = write_bounded(output, base64.b64decode(part["data"]), written, limit)

    return take

"""The file tools and the `cwd` of a machine, which reach all of it.

A path of the workspace is served as in any sandbox. Only one that the resolver finds to lead outside goes to the file
server inside, which has a command's rights and sees nothing of the host that a command does not.
"""

import os
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from .._backends.plan import Plan
from .._base.errors import DeniedError
from .._base.places import PRIVATE_HOME
from .._base.results import ToolResult
from .._commands.lifecycle import Lifecycle
from .._commands.service import Service
from .._guardrails.redaction import Redactor
from .._tools.results import cleaned
from .._workspace.distant import checked
from .._workspace.files import AnyPath
from .in_image import ANSWER_SECONDS, GRACE_SECONDS, InImageFiles, file_server
from .interface import Files
from .plain_directory import plain_directory


class MachineFiles:
    def __init__(self, workspace: Files, lifecycle: Lifecycle, secrets: Mapping[str, str]) -> None:
        """`secrets` are those that commands have anyway."""
        self._workspace = workspace
        self._lifecycle = lifecycle
        self._secrets = secrets
        self._service: Service | None = None

    async def use_tool(self, name: str, params: BaseModel) -> ToolResult:
        if self._lifecycle.workdir != "/":
            try:
                return await self._workspace.use_tool(name, params)
            except DeniedError as error:
                if error.code != "outside_workspace":
                    raise
        answer = checked(dict[str, Any], await self._ask("machine.tool", {"name": name, "params": vars(params)}))
        if "in_workspace" in answer:
            path = checked(str, answer["in_workspace"])
            return await self._workspace.use_tool(name, params.model_copy(update={"path": path}))
        return cleaned(checked(ToolResult, answer), Redactor({})).model_copy(update={"is_error": False})

    async def directory(self, path: AnyPath) -> str:
        """It is absolute, unless it is in a workspace of the host."""
        if not isinstance(self._workspace, InImageFiles):
            try:
                return await self._workspace.directory(path)
            except DeniedError as error:
                if error.code != "outside_workspace":
                    raise
        if plain := await plain_directory(self._lifecycle, os.fspath(path)):
            return plain
        return checked(str, await self._ask("machine.directory", {"path": os.fspath(path)}))

    async def _ask(self, method: str, arguments: dict[str, Any]) -> Any:
        plan = self._lifecycle.plan
        arguments["machine"] = {
            "workspaces": [self._lifecycle.workdir, *filter(None, [plan.alias])],
            "of_the_host": _writable_mounts(plan),
            "read_only": plan.policy.read_only,
            "secrets": dict(self._secrets),
            "redact": plan.policy.redact,
        }
        link = (
            await self._lifecycle.link()
        )  # As before a command, it masks a hidden file that has appeared on the host.
        if isinstance(self._workspace, InImageFiles):
            return await self._workspace.request(method, arguments)
        if self._service is None or not self._service.is_alive:
            self._service = file_server(link)
        return await self._service.ask(method, arguments, seconds=ANSWER_SECONDS, grace=GRACE_SECONDS)


def _writable_mounts(plan: Plan) -> list[str]:
    """Where commands see the host's directories that they can change."""
    paths = [os.path.realpath(os.path.expanduser(path)) for path in plan.policy.filesystem.writable]
    if not plan.in_image:
        paths += [plan.inside(plan.workspace), *filter(None, [plan.alias])]
    if plan.home:
        paths.append(PRIVATE_HOME)
    return paths

"""From the modules that were found to a sandbox's tools: where each may run, and loading it there."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import anyio
import anyio.to_thread

from .._base.errors import DeniedError, RequestError, SandboxError
from .._policy.model import runs_commands
from .context import ToolAPI
from .launching import Language
from .loading import NO_FACTORY, Importable, Loader, State, ToolModule, failed, outcome
from .registry import Registry
from .tool import Tool

if TYPE_CHECKING:
    from .tool_process import SandboxedModule, SandboxParts, ToolProcess

_LOAD_SECONDS = 30
_MAX_NAMED_PROBLEMS = 10
_log = logging.getLogger("sandbox.loading")


class ToolModules:
    """The tool modules of one sandbox.

    Making this finds and reads them, which blocks. It is made before the sandbox starts, because
    what the sandbox must offer depends on what will run in it.
    """

    def __init__(
        self, loader: Loader, given: Sequence[ToolModule], paths: list[str], *, discover: bool, runs_untrusted: bool
    ) -> None:
        self._loader = loader
        self._named_paths = {os.path.realpath(path) for path in paths}
        self._runs_untrusted = runs_untrusted
        self._processes: dict[Language, ToolProcess] = {}
        self._modules: list[ToolModule | Importable] = [module._source or module for module in given]
        self._modules += loader.survey(paths, discover=discover)

        importable = [module for module in self._modules if isinstance(module, Importable)]
        scripts = [module for module in importable if module.is_script]
        python_modules = [module for module in importable if not module.is_script]
        # An approved script runs inside even if the policy allows no commands.
        self.needs_commands = any(loader.refusal(script) is None for script in scripts)
        self.needs_python = runs_untrusted and any(module.is_visible_inside for module in python_modules)

    async def fill(
        self, registry: Registry, api: ToolAPI, sandbox: "SandboxParts | None", redact: Callable[[str], str]
    ) -> None:
        """Load each module, and register its tools. A sandbox on a server passes None as `sandbox`."""
        for module in self._modules:
            result = await self._load_or_explain(module, registry, api, sandbox)
            result = replace(result, reason=redact(result.reason), _source=None)
            registry.modules.append(result)
            self._log_problems(result)

    def _log_problems(self, module: ToolModule) -> None:
        if module.state == "loaded":
            if module.reason:
                _log.warning("%s is loaded in part. %s", module.path, module.reason)
        # A file that is no tool module is worth a warning only if the user has named it.
        elif module.state in ("failed", "untrusted") or module.path in self._named_paths:
            _log.warning("%s is not loaded. %s", module.path, module.reason)

    async def _load_or_explain(
        self, module: ToolModule | Importable, registry: Registry, api: ToolAPI, sandbox: "SandboxParts | None"
    ) -> ToolModule:
        """A module that fails or hangs never stops the others."""
        found = module if isinstance(module, ToolModule) else module.found
        try:
            with anyio.move_on_after(_LOAD_SECONDS):
                return await self._load(module, registry, api, sandbox)
        except (Exception, SystemExit) as error:
            if getattr(error, "code", None) == "no_runtime":
                return outcome(found, "not_loadable", str(error))
            return failed(found, error)
        return outcome(found, "failed", f"It took over {_LOAD_SECONDS} s. Do slow work when the tool is called.")

    async def _load(
        self, module: ToolModule | Importable, registry: Registry, api: ToolAPI, sandbox: "SandboxParts | None"
    ) -> ToolModule:
        prepared = await anyio.to_thread.run_sync(self._prepare, module, api, sandbox, abandon_on_cancel=True)
        if isinstance(prepared, ToolModule):
            host_tools = await registry.made(prepared, prepared.path)
            return _register(prepared, host_tools, registry)

        assert sandbox is not None and isinstance(module, Importable)
        process = self._process_for(prepared.language, sandbox, api)
        tools = await process.load(prepared)
        if tools is None:
            return outcome(module.found, "skipped", NO_FACTORY)
        loaded = replace(outcome(module.found, "loaded", ""), runs="sandbox")
        return _register(loaded, tools, registry, process)

    def _process_for(self, language: Language, sandbox: "SandboxParts", api: ToolAPI) -> "ToolProcess":
        from .tool_process import ToolProcess

        if language not in self._processes:
            self._processes[language] = ToolProcess(language, sandbox, api)
        return self._processes[language]

    def _prepare(
        self, module: ToolModule | Importable, api: ToolAPI, sandbox: "SandboxParts | None"
    ) -> "ToolModule | SandboxedModule":
        """Decide where a module runs. One for the host comes back imported, and a refused one with its reason."""
        if isinstance(module, ToolModule):
            return module
        if module.is_script:
            return self._prepare_script(module, api, sandbox)
        if not self._runs_untrusted:
            return self._loader.load(module)

        refusal = self._loader.refusal(module)
        if refusal is None:
            return self._loader.load(module)
        if _commands_could_run(module, sandbox):
            from .tool_process import SandboxedModule

            return SandboxedModule("Python", module.found.path, module.folder)
        return refusal

    def _prepare_script(
        self, script: Importable, api: ToolAPI, sandbox: "SandboxParts | None"
    ) -> "ToolModule | SandboxedModule":
        """A script never runs on the host."""
        from .tool_process import SandboxedModule

        if _commands_could_run(script, sandbox):
            return SandboxedModule("TypeScript", script.found.path, script.folder)
        if refusal := self._loader.refusal(script):
            return refusal
        if sandbox is None:
            return outcome(script.found, "not_loadable", "A remote sandbox takes only tools that run in this program.")

        path, files = self._loader.files_to_send(script)
        if script.is_visible_inside:
            # Sending a file that the policy hides would let commands read it.
            files = {
                name: content
                for name, content in files.items()
                if not _is_hidden(api, sandbox.path_inside(f"{script.folder}/{name}"))
            }
        return SandboxedModule("TypeScript", path, script.folder, files)


def _register(
    module: ToolModule,
    tools: Sequence[Tool | SandboxError],
    registry: Registry,
    process: "ToolProcess | None" = None,
) -> ToolModule:
    """Add a module's tools to the registry. It comes back with the reasons for any that were left out."""
    problems = []
    for tool in tools:
        if isinstance(tool, SandboxError):
            problems.append(str(tool))
            continue
        try:
            registry.add(tool, module.path, module.runs)
        except RequestError as error:
            problems.append(str(error))
            continue
        if process:
            process.mark_registered(tool.name)
    if not problems:
        return module
    state: State = "failed" if len(problems) == len(tools) else "loaded"
    return replace(module, state=state, reason=" ".join(problems[:_MAX_NAMED_PROBLEMS]))


def _commands_could_run(module: Importable, sandbox: "SandboxParts | None") -> bool:
    """Whether the agent could run this module with `bash` anyway. If so, running it inside needs no approval."""
    if sandbox is None or not module.is_visible_inside:
        return False
    rules = sandbox.policy.commands
    if rules.allow or rules.deny or rules.ask:
        return False  # A tool's code could start a program that the rules forbid.
    return sandbox.confines and runs_commands(sandbox.policy)


def _is_hidden(api: ToolAPI, path: str) -> bool:
    try:
        api.workspace.resolve(path)
    except SandboxError as error:
        return isinstance(error, DeniedError) and error.code == "hidden"
    return False

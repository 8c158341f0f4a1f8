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
    from .guests import Guest, Guests, Lodging

_LOAD_SECONDS = 30
_log = logging.getLogger("sandbox.loading")


class Admission:
    """Made before the sandbox is placed, which depends on what will run in it. That blocks."""

    def __init__(
        self, loader: Loader, given: Sequence[ToolModule], paths: list[str], *, discover: bool, runs_untrusted: bool
    ) -> None:
        self._loader, self._named, self._runs_untrusted = loader, set(map(os.path.realpath, paths)), runs_untrusted
        self._found = [*(each._source or each for each in given), *loader.survey(paths, discover=discover)]
        self._guests: dict[Language, Guests] = {}
        modules = [each for each in self._found if isinstance(each, Importable)]
        # An approved script runs inside even if commands do not.
        self.needs_commands = any(each.is_script and not loader.objection(each) for each in modules)
        self.needs_python = runs_untrusted and any(each.is_in_sight and not each.is_script for each in modules)

    async def fill(
        self, registry: Registry, api: ToolAPI, lodging: "Lodging | None", redact: Callable[[str], str]
    ) -> None:
        """One broken module never stops the rest."""
        for each in self._found:
            found = each if isinstance(each, ToolModule) else each.found
            module = outcome(found, "failed", f"It took over {_LOAD_SECONDS} s. Do slow work when the tool is called.")
            try:
                with anyio.move_on_after(_LOAD_SECONDS):
                    module = await self._admit(each, registry, api, lodging)
            except (Exception, SystemExit) as error:
                has_no_runtime = getattr(error, "code", None) == "no_runtime"
                module = outcome(found, "not_loadable", str(error)) if has_no_runtime else failed(found, error)
            registry.modules.append(module := replace(module, reason=redact(module.reason), _source=None))
            if module.state == "loaded" and module.reason:
                _log.warning("%s is loaded in part. %s", module.path, module.reason)
            elif module.state in ("failed", "untrusted") or (module.state != "loaded" and module.path in self._named):
                _log.warning("%s is not loaded. %s", module.path, module.reason)

    async def _admit(
        self, found: ToolModule | Importable, registry: Registry, api: ToolAPI, lodging: "Lodging | None"
    ) -> ToolModule:
        place = await anyio.to_thread.run_sync(self._place, found, api, lodging, abandon_on_cancel=True)
        made: Sequence[Tool | SandboxError] | None
        if isinstance(place, ToolModule):
            module, guests, made = place, None, await registry.made(place, place.path)
        else:
            from .guests import Guests

            assert lodging is not None and isinstance(found, Importable)
            guests = self._guests.setdefault(place.language, Guests(place.language, lodging, api))
            if (made := await guests.load(place)) is None:
                return outcome(found.found, "skipped", NO_FACTORY)
            module = replace(outcome(found.found, "loaded", ""), runs="sandbox")
        problems = []
        for tool in made:
            try:
                if isinstance(tool, SandboxError):
                    raise tool
                registry.add(tool, module.path, module.runs)
                if guests:
                    guests.adopt(tool.name)
            except RequestError as error:
                problems.append(str(error))
        state: State = "failed" if len(problems) == len(made) else "loaded"
        return replace(module, state=state, reason=" ".join(problems[:10])) if problems else module

    def _place(self, module: ToolModule | Importable, api: ToolAPI, lodging: "Lodging | None") -> "ToolModule | Guest":
        """One for the host comes back imported."""
        if isinstance(module, ToolModule) or not (module.is_script or self._runs_untrusted):
            return self._loader.load(module)
        from .guests import Guest

        objection, path = self._loader.objection(module), module.found.path
        language: Language = "TypeScript" if module.is_script else "Python"
        if module.is_in_sight and (objection or module.is_script) and lodging and _is_like_bash(lodging):
            return Guest(language, path, module.folder)
        if objection or not module.is_script:
            return objection or self._loader.load(module)
        if lodging is None:
            return outcome(module.found, "not_loadable", "A remote sandbox takes only tools that run in this program.")
        entry, files = self._loader.lend(module)
        if module.is_in_sight:
            files = {
                name: data
                for name, data in files.items()
                if not _is_hidden(api, lodging.inside(f"{module.folder}/{name}"))
            }
        return Guest(language, entry, module.folder, files)


def _is_like_bash(lodging: "Lodging") -> bool:
    """Whether code in the sandbox can do no more than the agent's commands may."""
    policy, rules = lodging.policy, lodging.policy.commands
    return lodging.confines and runs_commands(policy) and not (rules.allow or rules.deny or rules.ask)


def _is_hidden(api: ToolAPI, path: str) -> bool:
    try:
        api.workspace.resolve(path)
    except SandboxError as error:
        return isinstance(error, DeniedError) and error.code == "hidden"
    return False

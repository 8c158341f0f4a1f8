"""From files to factories: what is a tool module, whether it may run, and importing it."""

import ast
import importlib
import logging
import os
import shlex
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import anyio
import anyio.to_thread

from .._base.errors import RequestError, SandboxError
from .._base.text import shorten
from .._policy.model import SandboxPolicy
from .._workspace.files import AnyPath
from . import trust
from .context import ToolAPI
from .discovery import METADATA, SCRIPTS, Candidate, candidates, read_small
from .importing import PrivatePackage
from .registry import Factory, Registry

State = Literal["loaded", "untrusted", "failed", "not_loadable", "skipped"]
_LOAD_SECONDS = 30
_log = logging.getLogger("sandbox.loading")


@dataclass(frozen=True)
class ToolModule:
    """A file that was found, and what became of it. As a factory it makes its tools, or none if it is not loaded."""

    path: str
    origin: str
    state: State
    reason: str = ""
    factory: Factory | None = field(default=None, repr=False)

    def __call__(self, api: ToolAPI) -> Any:
        return self.factory(api) if self.factory else []


class Importable(NamedTuple):
    """A tool module that has not been imported."""

    found: Candidate  # with its links resolved
    folder: str
    snapshot: trust.Snapshot | None  # if it needs approval


class Loader:
    """Its methods block."""

    def __init__(self, workspace: AnyPath | None, policy: SandboxPolicy | None) -> None:
        self._workspace = os.path.realpath(os.path.expanduser(workspace or os.devnull))  # nothing lies below that
        self.exposure = trust.Exposure(self._workspace, policy or SandboxPolicy())
        self._snapshots = trust.Snapshots()
        self._packages: dict[str, PrivatePackage] = {}

    def survey(self, paths: Iterable[AnyPath], *, discover: bool) -> Iterator[ToolModule | Importable]:
        if isinstance(paths, str | os.PathLike):
            raise RequestError("`paths` is a list of files and folders.")
        absolute = [os.path.abspath(os.path.expanduser(path)) for path in paths]
        seen = set()
        for candidate in candidates(absolute, self._workspace, discover=discover):
            # Resolved once, and judged as resolved too, since a link in the workspace may change at any moment.
            found = candidate._replace(path=os.path.realpath(candidate.path))
            if found.problem or found.path not in seen:
                seen.add(found.path)
                try:
                    yield self._examine(found, candidate.path)
                except (OSError, SandboxError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
                    yield _failed(found, error)

    def _examine(self, found: Candidate, reached_as: str) -> ToolModule | Importable:
        name = os.path.basename(found.path)
        if found.problem:
            return _outcome(found, "failed", found.problem)
        if name.lower().endswith(SCRIPTS):
            return _outcome(found, "not_loadable", "It is TypeScript or JavaScript. Only Python modules can be loaded.")
        if name.lower().endswith(METADATA):
            return _outcome(found, "skipped", "It is metadata, which is never run.")
        if not name.lower().endswith(".py"):
            return _outcome(found, "not_loadable", "Only Python source files (.py) can be loaded.")
        source = read_small(found.path)
        if not _has_factory(ast.parse(source, found.path)):
            return _outcome(found, "skipped", "It has no top-level `factory`, so it is not run.")
        parts = found.path.split("/")
        depth = (found.module or "").count(".") + 1 + (name == "__init__.py")
        folder = "/".join(parts[:-depth]) or "/"
        if not any(self.exposure.covers(path) for path in (found.path, reached_as, found.named_by) if path):
            return Importable(found, folder, None)
        self.exposure.require_safe_records()
        # A package is approved as a whole, and apart from whatever lies beside it.
        snapshot = self._snapshots.of(folder, parts[-depth] if found.module or depth > 1 else None)
        if snapshot.files.get("/".join(parts[-depth:])) != source:
            raise RequestError("It changed while it was being read. Try again.")
        return Importable(found, folder, snapshot)

    def load(self, module: ToolModule | Importable) -> ToolModule:
        if isinstance(module, ToolModule):
            return module
        found, folder, snapshot = module
        try:
            if snapshot and (objection := trust.objection(snapshot)):
                which = shlex.quote(found.path) if found.origin == "path" else ""
                command = f"sandbox tools trust -w {shlex.quote(self._workspace)} {which}".rstrip()
                return _outcome(
                    found, "untrusted", f"{objection} Read {snapshot.place}, then, with this policy: {command}"
                )
            if found.module and not snapshot:
                imported = importlib.import_module(found.module)
            else:
                home = trust.approved_copy(snapshot) if snapshot else folder
                if home not in self._packages:
                    self._packages[home] = PrivatePackage(home, self.exposure.covers)
                imported = self._packages[home].load(os.path.relpath(found.path, folder))
            if not callable(imported.factory):
                raise RequestError("Its `factory` is not a function. Write `def factory(api): ...`.")
        except (Exception, SystemExit) as error:
            return _failed(found, error)
        return replace(_outcome(found, "loaded", ""), factory=imported.factory)

    def close(self) -> None:
        while self._packages:
            self._packages.popitem()[1].close()


def _has_factory(tree: ast.Module) -> bool:
    for node in tree.body:
        match node:
            case ast.FunctionDef(name="factory") | ast.AsyncFunctionDef(name="factory"):
                return True
            case ast.Assign(targets=[ast.Name(id="factory")]) | ast.AnnAssign(target=ast.Name(id="factory")):
                return True
            case ast.ImportFrom(names=names) if any((each.asname or each.name) == "factory" for each in names):
                return True
    return False


def _outcome(found: Candidate | ToolModule, state: State, reason: str) -> ToolModule:
    return ToolModule(found.path, found.origin, state, reason)


def _failed(found: Candidate | ToolModule, error: BaseException) -> ToolModule:
    if isinstance(error, SandboxError):
        return _outcome(found, "failed", str(error))
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if _same_name(frame.filename, found.path)]
    where = f" (line {own[-1].lineno})" if own else ""
    return _outcome(found, "failed", shorten(f"{type(error).__name__}: {error}{where}", 2000))


def _same_name(one: str, other: str) -> bool:
    return os.path.basename(one) == os.path.basename(other)


def load_tools(
    paths: Iterable[AnyPath], *, workspace: AnyPath = ".", policy: SandboxPolicy | None = None
) -> list[ToolModule]:
    """Import the tool modules in these files and folders, for `Sandbox(tools=...)`.

    Give the sandbox's `workspace` and `policy`: they decide which modules need approval.
    """
    loader = Loader(workspace, policy)
    return list(map(loader.load, loader.survey(paths, discover=False)))


def discover_tools(
    workspace: AnyPath = ".", policy: SandboxPolicy | None = None, *, paths: Iterable[AnyPath] = ()
) -> list[ToolModule]:
    """As `load_tools`, with the usual tool folders and installed plugins after `paths`."""
    loader = Loader(workspace, policy)
    return list(map(loader.load, loader.survey(paths, discover=True)))


async def load_into(
    registry: Registry, loader: Loader, paths: list[str], discover: bool, redact: Callable[[str], str]
) -> None:
    """One broken module never stops the rest."""
    for each in await anyio.to_thread.run_sync(list, loader.survey(paths, discover=discover)):
        found = each if isinstance(each, ToolModule) else each.found
        module = _outcome(found, "failed", f"It took over {_LOAD_SECONDS} s. Do slow work when the tool is called.")
        try:
            with anyio.move_on_after(_LOAD_SECONDS):
                loaded = await anyio.to_thread.run_sync(loader.load, each, abandon_on_cancel=True)
                await registry.add(loaded, loaded.path)
                module = loaded
        except (Exception, SystemExit) as error:
            module = _failed(found, error)
        registry.modules.append(module := replace(module, reason=redact(module.reason)))
        was_named = module.origin == "path" and module.path in map(os.path.realpath, paths)
        if module.state in ("failed", "untrusted") or (module.state != "loaded" and was_named):
            _log.warning("%s is not loaded. %s", module.path, module.reason)

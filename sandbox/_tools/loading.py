"""From files to factories: what is a tool module, whether it may run, and importing it."""

import ast
import importlib
import os
import re
import shlex
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from .._base.errors import RequestError, SandboxError
from .._base.places import is_within
from .._base.text import shorten
from .._policy.model import SandboxPolicy
from .._workspace.files import AnyPath
from . import trust
from .context import ToolAPI
from .discovery import METADATA, SCRIPTS, Candidate, candidates, read_small
from .importing import PrivatePackage
from .registry import Factory, Runs

NO_FACTORY = "It exports no function by default, so it is not a tool module."
State = Literal["loaded", "untrusted", "failed", "not_loadable", "skipped", "deferred"]
_EXPORTS = re.compile(rb"export\s+default|\bas\s+default\b|\{\s*default\b|\bexports\b|export\s*=")


@dataclass(frozen=True)
class ToolModule:
    """A file that was found, and what became of it. As a factory it makes its tools, or none if it is not loaded.

    One that `runs` in the sandbox is `deferred` until a sandbox opens with it.
    """

    path: str
    origin: str
    state: State
    reason: str = ""
    factory: Factory | None = field(default=None, repr=False)
    runs: Runs = "host"
    _source: "Importable | None" = field(default=None, repr=False)

    def __call__(self, api: ToolAPI) -> Any:
        return self.factory(api) if self.factory else []


class Importable(NamedTuple):
    """A tool module that has not been imported."""

    found: Candidate  # with its links resolved
    folder: str
    snapshot: trust.Snapshot | None  # if it needs approval
    is_in_sight: bool = False  # commands see it, and could run it themselves

    @property
    def is_script(self) -> bool:
        return self.found.path.lower().endswith(SCRIPTS)


class Loader:
    """Its methods block."""

    def __init__(
        self, workspace: AnyPath | None, policy: SandboxPolicy | None, *, runs_untrusted: bool = False
    ) -> None:
        self._runs_untrusted = runs_untrusted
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
                    yield failed(found, error)

    def _examine(self, found: Candidate, reached_as: str) -> ToolModule | Importable:
        name = os.path.basename(found.path)
        if found.problem:
            return outcome(found, "failed", found.problem)
        if name.lower().endswith(METADATA):
            return outcome(found, "skipped", "It is metadata, which is never run.")
        if not name.lower().endswith((".py", *SCRIPTS)):
            return outcome(found, "not_loadable", "Only Python, TypeScript and JavaScript can be loaded.")
        source, is_script = read_small(found.path), name.lower().endswith(SCRIPTS)
        if is_script and b"\0" in source[:4]:
            raise RequestError("It is saved as UTF-16. Save it as UTF-8.")
        if is_script and (name.lower().endswith(".d.ts") or not _EXPORTS.search(source)):
            return outcome(found, "skipped", NO_FACTORY)
        if not is_script and not _has_factory(ast.parse(source, found.path)):
            return outcome(found, "skipped", "It has no top-level `factory`, so it is not run.")
        parts = found.path.split("/")
        is_index = is_script and name.startswith("index.") and os.path.dirname(reached_as) != found.root
        depth = (found.module or "").count(".") + 1 + (name == "__init__.py" or is_index)
        folder = "/".join(parts[:-depth]) or "/"
        if not any(self.exposure.covers(path) for path in (found.path, reached_as, found.named_by) if path):
            return Importable(found, folder, None)
        self.exposure.require_safe_records()
        is_in_sight = self.exposure.holds(found.path) and not found.module
        # A package is approved as a whole, and apart from whatever lies beside it.
        only = parts[-depth] if found.module or depth > 1 else None
        try:
            snapshot = self._snapshots.of(folder, only)
        except RequestError as error:
            if not (is_in_sight and (is_script or self._runs_untrusted)):
                raise
            return Importable(found._replace(problem=str(error)), folder, trust.Snapshot(folder, only), True)
        if snapshot.files.get("/".join(parts[-depth:])) != source:
            raise RequestError("It changed while it was being read. Try again.")
        return Importable(found, folder, snapshot, is_in_sight)

    def load(self, module: ToolModule | Importable) -> ToolModule:
        if isinstance(module, ToolModule):
            return module
        found, folder, snapshot, _ = module
        if module.is_script:
            return ToolModule(found.path, found.origin, "deferred", runs="sandbox", _source=module)
        try:
            if objection := self.objection(module):
                return replace(objection, _source=module)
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
            return failed(found, error)
        return replace(outcome(found, "loaded", ""), factory=imported.factory)

    def objection(self, module: Importable) -> ToolModule | None:
        """Why it may not run on the word of an approval."""
        found, _, snapshot, _ = module
        if found.problem:
            return outcome(found, "failed", found.problem)
        if not (snapshot and (objection := trust.objection(snapshot))):
            return None
        which = shlex.quote(found.path) if found.origin == "path" else ""
        command = f"sandbox tools trust -w {shlex.quote(self._workspace)} {which}".rstrip()
        return outcome(found, "untrusted", f"{objection} Read {snapshot.place}, then, with this policy: {command}")

    def lend(self, module: Importable) -> tuple[str, dict[str, bytes]]:
        """A script's path among its files. Of one that needs approval, they are the approved bytes."""
        from .lending import is_dotted, lent_files

        found, folder, snapshot, _ = module
        if snapshot:
            return os.path.relpath(found.path, folder), {
                name: data for name, data in snapshot.files.items() if not is_dotted(name)
            }
        root = os.path.realpath(found.root or folder)
        root = root if is_within(found.path, root) else folder
        return os.path.relpath(found.path, root), lent_files(found.path, root, self._snapshots, self.exposure.covers)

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


def outcome(found: Candidate | ToolModule, state: State, reason: str) -> ToolModule:
    return ToolModule(found.path, found.origin, state, reason)


def failed(found: Candidate | ToolModule, error: BaseException) -> ToolModule:
    if isinstance(error, SandboxError):
        return outcome(found, "failed", str(error))
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if _same_name(frame.filename, found.path)]
    where = f" (line {own[-1].lineno})" if own else ""
    return outcome(found, "failed", shorten(f"{type(error).__name__}: {error}{where}", 2000))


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

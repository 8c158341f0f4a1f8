"""From files to factories: what is a tool module, whether it may run, and importing it."""

import ast
import importlib
import os
import re
import shlex
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, Literal, NamedTuple

from .._base.errors import RequestError, SandboxError
from .._base.places import is_within
from .._base.text import shorten
from .._policy.model import SandboxPolicy
from .._workspace.files import AnyPath
from . import trust
from .candidates import METADATA, SCRIPTS, Candidate, read_small
from .context import ToolAPI
from .discovery import candidates
from .factories import Factory, Runs
from .importing import PrivatePackage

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

    found: Candidate  # With its links resolved.
    folder: str  # The one that its imports are relative to.
    snapshot: trust.FolderContents | None  # What the user must have approved, if it needs approval.
    is_visible_inside: bool = False  # Commands see it, and could run it themselves.

    @property
    def is_script(self) -> bool:
        """Whether it is TypeScript or JavaScript."""
        return _is_script(self.found.path)


class Loader:
    """Its methods block."""

    def __init__(
        self, workspace: AnyPath | None, policy: SandboxPolicy | None, *, runs_untrusted: bool = False
    ) -> None:
        self._runs_untrusted = runs_untrusted
        # With no workspace, /dev/null stands in for it, since nothing lies below that.
        self._workspace = os.path.realpath(os.path.expanduser(workspace or os.devnull))
        self._writable = trust.WritablePlaces(self._workspace, policy or SandboxPolicy())
        self._reader = trust.FolderReader()
        self._packages: dict[str, PrivatePackage] = {}

    def survey(self, paths: Iterable[AnyPath], *, discover: bool) -> Iterator[ToolModule | Importable]:
        """Find and read the modules, and run none. One that cannot be imported comes with its final state."""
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
        source = read_small(found.path)
        if reason := _why_no_tool_module(found.path, source):
            return outcome(found, "skipped", reason)

        depth = _depth_in_package(found, reached_as)
        parts = found.path.split("/")
        folder = "/".join(parts[:-depth]) or "/"
        # The agent could choose the code by changing the file, a link on the way to it, or the manifest.
        ways_in = [path for path in (found.path, reached_as, found.named_by) if path]
        if not any(self._writable.affect(path) for path in ways_in):
            return Importable(found, folder, None)

        self._writable.require_approvals_out_of_reach()
        is_visible_inside = self._writable.contain(found.path) and not found.module
        # A package is approved as a whole, and apart from whatever lies beside it.
        is_package = bool(found.module) or depth > 1
        only = parts[-depth] if is_package else None
        try:
            contents = self._reader.read(folder, only)
        except RequestError as error:
            # It is too large to be approved, but it may yet run in the sandbox, which needs no approval.
            may_run_inside = _is_script(found.path) or self._runs_untrusted
            if not (is_visible_inside and may_run_inside):
                raise
            unread = trust.FolderContents(folder, only)
            return Importable(found._replace(problem=str(error)), folder, unread, is_visible_inside)
        if contents.files.get("/".join(parts[-depth:])) != source:
            raise RequestError("It changed while it was being read. Try again.")
        return Importable(found, folder, contents, is_visible_inside)

    def load(self, module: ToolModule | Importable) -> ToolModule:
        """Import a Python module on the host, if it may run there."""
        if isinstance(module, ToolModule):
            return module
        found = module.found
        if module.is_script:
            return ToolModule(found.path, found.origin, "deferred", runs="sandbox", _source=module)
        try:
            if refusal := self.refusal(module):
                return replace(refusal, _source=module)
            imported = self._import(module)
            if not callable(imported.factory):
                raise RequestError("Its `factory` is not a function. Write `def factory(api): ...`.")
        except (Exception, SystemExit) as error:
            return failed(found, error)
        return replace(outcome(found, "loaded", ""), factory=imported.factory)

    def _import(self, module: Importable) -> ModuleType:
        found = module.found
        if module.snapshot:
            folder = trust.approved_copy(module.snapshot)
        elif found.module:
            return importlib.import_module(found.module)  # An installed entry point.
        else:
            folder = module.folder
        if folder not in self._packages:
            self._packages[folder] = PrivatePackage(folder, self._writable.affect)
        return self._packages[folder].load(os.path.relpath(found.path, module.folder))

    def refusal(self, module: Importable) -> ToolModule | None:
        """The state of a module that lacks the approval which it needs. None if it has it, or needs none."""
        found = module.found
        if found.problem:
            return outcome(found, "failed", found.problem)
        if module.snapshot is None:
            return None
        reason = trust.why_unapproved(module.snapshot)
        if reason is None:
            return None
        command = f"sandbox tools trust -w {shlex.quote(self._workspace)}"
        if found.origin == "path":
            command += f" {shlex.quote(found.path)}"
        return outcome(found, "untrusted", f"{reason} Read {module.snapshot.place}, then, with this policy: {command}")

    def files_to_send(self, module: Importable) -> tuple[str, dict[str, bytes]]:
        """A script's path among the files that it needs, and those files. If it needs approval, the approved ones."""
        from .script_files import files_for_script, without_dotfiles

        script = module.found.path
        if module.snapshot:
            return os.path.relpath(script, module.folder), without_dotfiles(module.snapshot.files)
        root = os.path.realpath(module.found.root or module.folder)
        if not is_within(script, root):  # A link has led out of the folder of tools.
            root = module.folder
        return os.path.relpath(script, root), files_for_script(script, root, self._reader, self._writable.affect)

    def close(self) -> None:
        while self._packages:
            self._packages.popitem()[1].close()


def _is_script(path: str) -> bool:
    return path.lower().endswith(SCRIPTS)


def _why_no_tool_module(path: str, source: bytes) -> str | None:
    """This is told from the text alone, so that a helper or a stray program beside the tools is never run."""
    if not _is_script(path):
        if _has_factory(ast.parse(source, path)):
            return None
        return "It has no top-level `factory`, so it is not run."
    if b"\0" in source[:4]:
        raise RequestError("It is saved as UTF-16. Save it as UTF-8.")
    if path.lower().endswith(".d.ts") or not _EXPORTS.search(source):
        return NO_FACTORY
    return None


def _depth_in_package(found: Candidate, reached_as: str) -> int:
    """How many names at the end of its path belong to the module: 1 for tool.py, and 2 for tool/__init__.py."""
    depth = 1
    if found.module:
        depth = len(found.module.split("."))
    name = os.path.basename(found.path)
    is_index = _is_script(name) and name.startswith("index.") and os.path.dirname(reached_as) != found.root
    if name == "__init__.py" or is_index:
        depth += 1
    return depth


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

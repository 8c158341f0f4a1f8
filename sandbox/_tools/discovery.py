"""Where tool modules are. Nothing here runs one."""

import importlib.metadata
import importlib.util
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import platformdirs
from pydantic import BaseModel, Field, ValidationError

from .._base.errors import RequestError
from .._base.places import APPLICATION
from .._base.text import utf8_text

_Manifest = TypeVar("_Manifest", bound=BaseModel)
ENTRY_POINTS = "workspace_sandbox.tools"
SCRIPTS = (".ts", ".tsx", ".mts", ".cts", ".js", ".jsx", ".mjs", ".cjs")
METADATA = (".md", ".json")
_MAX_FILE_BYTES = 4 << 20
_MAX_ENTRIES = 2000
_AGENTS = ((".xcsh/agent/tools", ".xcsh/tools"), (".claude/tools",) * 2, (".codex/tools",) * 2)


class Candidate(NamedTuple):
    path: str  # as it was reached, links and all
    origin: str
    named_by: str | None = None  # the manifest that led here
    module: str | None = None  # an entry point's dotted name
    problem: str | None = None
    root: str | None = None  # the folder of tools or the plugin that it is part of


def read_small(path: str) -> bytes:
    """A regular file. A FIFO is not waited for."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise RequestError("It is not a regular file. Replace it with one.")
        if len(data := file.read(_MAX_FILE_BYTES + 1)) > _MAX_FILE_BYTES:
            raise RequestError(f"It is larger than {_MAX_FILE_BYTES >> 20} MiB. Move its data to another file.")
    return data


def candidates(paths: Iterable[str], workspace: str, *, discover: bool) -> Iterator[Candidate]:
    """Earlier ones win a clash of names: the operator's own come first, and the workspace's last."""
    for path in paths:
        if os.path.exists(path):
            yield from _in(Candidate(path, "path"))
        else:
            yield Candidate(path, "path", problem="It does not exist. Name a tool module or a folder of them.")
    if not discover:
        return
    home = Path(os.path.expanduser("~"))
    own = platformdirs.user_config_path(APPLICATION) / "tools"
    for folder in (own, *(home / user for user, _ in _AGENTS)):
        yield from _in(Candidate(str(folder), "user"))
    for place in _plugin_folders(home, workspace):
        yield from [place] if place.problem else _in(place)
    yield from map(_entry_point, importlib.metadata.entry_points(group=ENTRY_POINTS))
    for _, project in _AGENTS:
        yield from _in(Candidate(os.path.join(workspace, project), "workspace"))


def _in(place: Candidate) -> Iterator[Candidate]:
    """A file, or a folder's files and packages."""
    try:
        with os.scandir(place.path) as entries:
            names = sorted(entry.name for entry in islice(entries, _MAX_ENTRIES + 1))
    except FileNotFoundError:
        return
    except NotADirectoryError:
        yield from [place] * os.path.exists(place.path)
        return
    except OSError as error:
        yield place._replace(problem=f"It cannot be listed: {error.strerror}. Check its mode and owner.")
        return
    if len(names) > _MAX_ENTRIES:
        yield place._replace(problem=f"It has over {_MAX_ENTRIES:,} entries. Keep tools in a folder of their own.")
        return
    place = place._replace(root=place.root or place.path)
    for name in names:
        path = os.path.join(place.path, name)
        if name.startswith("."):  # editors' and macOS's side files
            continue
        if os.path.isdir(path):
            mains = (f"{path}/{main}" for main in ("__init__.py", *(f"index{suffix}" for suffix in SCRIPTS)))
            yield from islice((place._replace(path=main) for main in mains if os.path.lexists(main)), 1)
        elif name.lower().endswith((".py", *SCRIPTS, *METADATA)):
            yield place._replace(path=path)


class _Installation(BaseModel):
    path: str = Field(alias="installPath", pattern=r"^[^\x00]+$")
    project: str | None = Field(None, alias="projectPath", pattern=r"^[^\x00]+$")
    enabled: bool = True


class _Installed(BaseModel):
    plugins: dict[str, list[_Installation] | _Installation] = {}


class _Settings(BaseModel):
    enabled: dict[str, Any] = Field({}, alias="enabledPlugins")


class _State(BaseModel):
    enabled: bool = True
    features: list[str] | None = Field(None, alias="enabledFeatures")  # None for the defaults


class _Lock(BaseModel):
    plugins: dict[str, _State] = {}


class _Overrides(BaseModel):
    disabled: list[str] = []
    features: dict[str, list[str]] = {}


class _Feature(BaseModel):
    default: bool = False
    tools: list[str] = []


class _Contents(BaseModel):
    tools: str | list[str] = "tools"
    features: dict[str, _Feature] = {}

    def paths(self, chosen: list[str] | None) -> list[str]:
        on = (each for name, each in self.features.items() if (each.default if chosen is None else name in chosen))
        return [
            *([self.tools] if isinstance(self.tools, str) else self.tools),
            *(path for each in on for path in each.tools),
        ]


class _Package(BaseModel):
    dependencies: dict[str, Any] = {}
    xcsh: _Contents | None = None
    pi: _Contents | None = None


def _plugin_folders(home: Path, workspace: str) -> list[Candidate]:
    found: list[Candidate] = []
    overrides = [Path(workspace, folder, "plugin-overrides.json") for folder in (".xcsh", ".pi")]
    overrides_file = next(filter(os.path.exists, overrides), overrides[0])

    def read(path: Path, shape: type[_Manifest]) -> _Manifest:
        try:
            return shape.model_validate_json(utf8_text(read_small(str(path))))
        except (FileNotFoundError, NotADirectoryError):
            return shape()
        except (OSError, ValueError, RequestError) as error:
            why = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
            raise _BrokenManifestError(str(path), why) from None

    def installed(agent: Path) -> None:
        manifest = agent / "plugins/installed_plugins.json"
        for name, entries in read(manifest, _Installed).plugins.items():
            if read(agent / "settings.json", _Settings).enabled.get(name) is False:
                continue
            for entry in entries if isinstance(entries, list) else [entries]:
                if entry.enabled and os.path.realpath(entry.project or workspace) == workspace:
                    folder = manifest.parent / os.path.expanduser(entry.path) / "tools"
                    found.append(Candidate(str(folder), f"plugin {name}", str(manifest), root=str(folder.parent)))

    def package(folder: Path, state: _State | None = None, in_project: list[str] | None = None) -> None:
        manifest = folder / "package.json"
        described = read(manifest, _Package)
        contents = described.xcsh or described.pi or _Contents()
        users_own = contents.paths(state.features if state else None)
        for path in users_own if in_project is None else contents.paths(in_project):
            named_by = str(manifest if path in users_own else overrides_file)  # the latter's word needs approval
            place = str(folder / path.replace("\0", ""))
            found.append(Candidate(place, f"plugin {folder.name}", named_by, root=str(folder)))

    def packages(root: Path) -> None:
        states = {name: state for lock in root.glob("*.lock.json") for name, state in read(lock, _Lock).plugins.items()}
        names = {**read(root / "package.json", _Package).dependencies, **states}
        project = read(overrides_file, _Overrides) if names else _Overrides()
        for name in names:
            if (state := states.get(name) or _State.model_validate({})).enabled and name not in project.disabled:
                attempt(
                    partial(package, state=state, in_project=project.features.get(name)), root / "node_modules" / name
                )
        for folder in sorted(root.glob("*/tools")):
            if folder.parent.name not in ("node_modules", "cache"):
                attempt(package, folder.parent)

    def attempt(step: Callable[[Path], None], place: Path) -> None:
        try:
            step(place)
        except _BrokenManifestError as error:
            path, why = error.args
            found.append(Candidate(path, "plugin", problem=f"It cannot be read ({why}). Repair it, or reinstall."))

    attempt(installed, home / ".claude")
    attempt(installed, home / ".xcsh")
    attempt(packages, home / ".xcsh/plugins")
    return found


class _BrokenManifestError(Exception):
    pass


def _entry_point(point: importlib.metadata.EntryPoint) -> Candidate:
    """Found without importing even its parent packages."""
    record = getattr(point.dist, "_path", None)  # the .dist-info folder, which has no public name
    named_by = os.path.abspath(f"{record}/entry_points.txt") if record else None
    module, _, attribute = (part.strip() for part in point.value.partition("[")[0].partition(":"))
    place = Candidate(named_by or point.value, f"entry point {point.name}", named_by, module)
    top, *below = names = module.split(".")
    if attribute not in ("", "factory") or not all(name.isidentifier() for name in names):
        return place._replace(problem=f"It names {point.value!r}. Write it as 'package.module:factory'.")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        spec = None
    stems = [os.path.join(folder, *below) for folder in (spec and spec.submodule_search_locations) or ()]
    files = [f"{stem}{ending}" for stem in stems for ending in ("/__init__.py", ".py")]
    for path in files if below else [(spec and spec.origin) or ""]:
        if os.path.isfile(path):
            return place._replace(path=os.path.abspath(path))
    return place._replace(problem=f"It names {module}, which is not there. Reinstall its distribution.")

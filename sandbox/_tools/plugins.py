"""The folders of tools that Claude Code's and xcsh's installed plugins have, from their manifests."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from .._base.errors import RequestError
from .._base.text import utf8_text
from .candidates import Candidate, read_small

_Manifest = TypeVar("_Manifest", bound=BaseModel)


class _Installation(BaseModel):
    path: str = Field(alias="installPath", pattern=r"^[^\x00]+$")
    project: str | None = Field(None, alias="projectPath", pattern=r"^[^\x00]+$")
    enabled: bool = True


class _Installed(BaseModel):
    plugins: dict[str, list[_Installation] | _Installation] = {}


class _Settings(BaseModel):
    enabled: dict[str, Any] = Field({}, alias="enabledPlugins")


class _PluginState(BaseModel):
    enabled: bool = True
    features: list[str] | None = Field(None, alias="enabledFeatures")  # None means the default ones.


class _Lock(BaseModel):
    plugins: dict[str, _PluginState] = {}


class _Overrides(BaseModel):
    disabled: list[str] = []
    features: dict[str, list[str]] = {}


class _Feature(BaseModel):
    default: bool = False
    tools: list[str] = []


class _Contents(BaseModel):
    tools: str | list[str] = "tools"
    features: dict[str, _Feature] = {}

    def paths(self, chosen_features: list[str] | None) -> list[str]:
        """Where the tools are, with these features or else with the default ones."""
        paths = [self.tools] if isinstance(self.tools, str) else list(self.tools)
        for name, feature in self.features.items():
            is_enabled = feature.default if chosen_features is None else name in chosen_features
            if is_enabled:
                paths += feature.tools
        return paths


class _Package(BaseModel):
    dependencies: dict[str, Any] = {}
    xcsh: _Contents | None = None
    pi: _Contents | None = None


class _BrokenManifestError(Exception):
    """Its arguments are the manifest's path, and what is wrong with it."""


def plugin_folders(home: Path, workspace: str) -> list[Candidate]:
    """A manifest that cannot be read comes back as a candidate with a problem, and the search goes on."""
    return [
        *_reporting_failure(_from_marketplaces(home / ".claude", workspace)),
        *_reporting_failure(_from_marketplaces(home / ".xcsh", workspace)),
        *_reporting_failure(_from_packages(home / ".xcsh/plugins", workspace)),
    ]


def _reporting_failure(folders: Iterator[Candidate]) -> Iterator[Candidate]:
    try:
        yield from folders
    except _BrokenManifestError as error:
        path, why = error.args
        yield Candidate(path, "plugin", problem=f"It cannot be read ({why}). Repair it, or reinstall.")


def _read(path: Path, model: type[_Manifest]) -> _Manifest:
    """A missing manifest has the defaults."""
    try:
        return model.model_validate_json(utf8_text(read_small(str(path))))
    except (FileNotFoundError, NotADirectoryError):
        return model()
    except ValidationError as error:
        raise _BrokenManifestError(str(path), error.errors()[0]["msg"]) from None
    except (OSError, ValueError, RequestError) as error:
        raise _BrokenManifestError(str(path), str(error)) from None


def _from_marketplaces(agent_folder: Path, workspace: str) -> Iterator[Candidate]:
    """The plugins that an agent lists as installed, for every project or for this one."""
    manifest = agent_folder / "plugins/installed_plugins.json"
    plugins = _read(manifest, _Installed).plugins
    if not plugins:
        return
    settings = _read(agent_folder / "settings.json", _Settings)
    for name, listed in plugins.items():
        if settings.enabled.get(name) is False:
            continue
        installations = listed if isinstance(listed, list) else [listed]
        for installation in installations:
            project = os.path.realpath(installation.project or workspace)
            if installation.enabled and project == workspace:
                root = manifest.parent / os.path.expanduser(installation.path)
                yield Candidate(str(root / "tools"), f"plugin {name}", str(manifest), root=str(root))


def _from_packages(root: Path, workspace: str) -> Iterator[Candidate]:
    """The plugins that are npm packages in `root`, and those that are plain folders there."""
    states: dict[str, _PluginState] = {}
    for lock_file in root.glob("*.lock.json"):
        states |= _read(lock_file, _Lock).plugins
    names = {**_read(root / "package.json", _Package).dependencies, **states}
    overrides_file = _overrides_file(workspace)
    overrides = _read(overrides_file, _Overrides) if names else _Overrides()

    for name in names:
        state = states.get(name) or _PluginState.model_validate({})
        if state.enabled and name not in overrides.disabled:
            folder = root / "node_modules" / name
            project_features = overrides.features.get(name)
            yield from _reporting_failure(_from_package(folder, state.features, project_features, overrides_file))
    for tools in sorted(root.glob("*/tools")):
        if tools.parent.name not in ("node_modules", "cache"):
            yield from _reporting_failure(_from_package(tools.parent, None, None, overrides_file))


def _overrides_file(workspace: str) -> Path:
    preferred = Path(workspace, ".xcsh/plugin-overrides.json")
    fallback = Path(workspace, ".pi/plugin-overrides.json")
    if not os.path.exists(preferred) and os.path.exists(fallback):
        return fallback
    return preferred


def _from_package(
    folder: Path, user_features: list[str] | None, project_features: list[str] | None, overrides_file: Path
) -> Iterator[Candidate]:
    manifest = folder / "package.json"
    package = _read(manifest, _Package)
    contents = package.xcsh or package.pi or _Contents()
    user_paths = contents.paths(user_features)
    paths = user_paths if project_features is None else contents.paths(project_features)
    for path in paths:
        # The agent can write the overrides. Naming that file here makes what only it switches on need approval.
        named_by = manifest if path in user_paths else overrides_file
        tools = folder / path.replace("\0", "")
        yield Candidate(str(tools), f"plugin {folder.name}", str(named_by), root=str(folder))

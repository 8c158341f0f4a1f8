"""Where tool modules are. Nothing here runs one."""

import importlib.metadata
import importlib.util
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import platformdirs

from .._base.places import APPLICATION
from .candidates import METADATA, SCRIPTS, Candidate
from .plugins import plugin_folders

ENTRY_POINTS = "workspace_sandbox.tools"
_MAX_ENTRIES = 2000
# Where other agents keep tools: in the user's home, and in a project.
_USER_FOLDERS = (".xcsh/agent/tools", ".claude/tools", ".codex/tools")
_PROJECT_FOLDERS = (".xcsh/tools", ".claude/tools", ".codex/tools")
_PACKAGE_MAIN_FILES = ("__init__.py", *(f"index{suffix}" for suffix in SCRIPTS))


def candidates(paths: Iterable[str], workspace: str, *, discover: bool) -> Iterator[Candidate]:
    """Earlier ones win a clash of names, so the operator's own come first and the workspace's last."""
    for path in paths:
        if os.path.exists(path):
            yield from _modules_in(Candidate(path, "path"))
        else:
            yield Candidate(path, "path", problem="It does not exist. Name a tool module or a folder of them.")
    if not discover:
        return

    home = Path(os.path.expanduser("~"))
    our_folder = platformdirs.user_config_path(APPLICATION) / "tools"
    yield from _modules_in(Candidate(str(our_folder), "user"))
    for folder in _USER_FOLDERS:
        yield from _modules_in(Candidate(str(home / folder), "user"))
    for plugin in plugin_folders(home, workspace):
        if plugin.problem:
            yield plugin
        else:
            yield from _modules_in(plugin)
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINTS):
        yield _from_entry_point(entry_point)
    for folder in _PROJECT_FOLDERS:
        yield from _modules_in(Candidate(os.path.join(workspace, folder), "workspace"))


def _modules_in(place: Candidate) -> Iterator[Candidate]:
    """A file itself, or the files and packages of a folder."""
    try:
        with os.scandir(place.path) as entries:
            names = sorted(entry.name for entry in islice(entries, _MAX_ENTRIES + 1))
    except FileNotFoundError:
        return
    except NotADirectoryError:
        if os.path.exists(place.path):  # The error may be about one of its parents.
            yield place
        return
    except OSError as error:
        yield place._replace(problem=f"It cannot be listed: {error.strerror}. Check its mode and owner.")
        return
    if len(names) > _MAX_ENTRIES:
        yield place._replace(problem=f"It has over {_MAX_ENTRIES:,} entries. Keep tools in a folder of their own.")
        return

    place = place._replace(root=place.root or place.path)
    for name in names:
        if name.startswith("."):
            continue  # Editors and macOS leave such files beside the real ones.
        path = os.path.join(place.path, name)
        if os.path.isdir(path):
            if main_file := _main_file(path):
                yield place._replace(path=main_file)
        elif name.lower().endswith((".py", *SCRIPTS, *METADATA)):
            yield place._replace(path=path)


def _main_file(package: str) -> str | None:
    for name in _PACKAGE_MAIN_FILES:
        path = f"{package}/{name}"
        if os.path.lexists(path):
            return path
    return None


def _from_entry_point(entry_point: importlib.metadata.EntryPoint) -> Candidate:
    dist_info = getattr(entry_point.dist, "_path", None)  # This folder has no public attribute.
    named_by = None
    if dist_info:
        named_by = os.path.abspath(f"{dist_info}/entry_points.txt")
    # The form is "package.module:attribute [extras]".
    without_extras = entry_point.value.partition("[")[0]
    module, _, attribute = (part.strip() for part in without_extras.partition(":"))

    place = Candidate(named_by or entry_point.value, f"entry point {entry_point.name}", named_by, module)
    is_dotted_name = all(name.isidentifier() for name in module.split("."))
    if attribute not in ("", "factory") or not is_dotted_name:
        return place._replace(problem=f"It names {entry_point.value!r}. Write it as 'package.module:factory'.")
    for path in _possible_files(module):
        if os.path.isfile(path):
            return place._replace(path=os.path.abspath(path))
    return place._replace(problem=f"It names {module}, which is not there. Reinstall its distribution.")


def _possible_files(module: str) -> Iterator[str]:
    """Where an installed module may be. `find_spec` gets only the first name, since it would import the parents."""
    top, *below = module.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return
    if spec is None:
        return
    if not below:
        if spec.origin:
            yield spec.origin
        return
    for folder in spec.submodule_search_locations or ():
        stem = os.path.join(folder, *below)
        yield f"{stem}/__init__.py"
        yield f"{stem}.py"

"""Keeps the host from importing a module that the agent has added to the workspace.

A program that lives in its own workspace has that directory on `sys.path`. A new `docker.py` or `docker/__init__.py`
there would then be run on the host by the next `import docker`, ours or a library's. So the folders that imports can
reach are listed when a sandbox opens, and imports see only the files of those lists.
"""

import errno
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import machinery
from importlib.util import spec_from_file_location
from types import ModuleType
from zipimport import ZipImportError, zipimporter

from .._base.places import is_within
from .._base.real_paths import quick_realpath

_Names = dict[str, str | None]  # Each name in a folder, with its real path if it is a folder too.


class _Inventory:
    """What could be imported from one workspace when a sandbox opened on it."""

    def __init__(self, workspace: str, earlier: "_Inventory | None") -> None:
        """What the commands of an `earlier` sandbox added stays out of this inventory too."""
        self.workspace = workspace
        self.roots: dict[str, str] = dict(earlier.roots) if earlier else {}
        self.roots.update(_roots(workspace))
        self.users: set[object] = set()  # There is one for each open sandbox.
        self.closed_at = 0  # When the last of them closed, in nanoseconds.
        self._names_by_folder: dict[str, _Names] = {}
        unlisted = list(self.roots.items())
        while unlisted:
            path, real_path = unlisted.pop()
            if real_path in self._names_by_folder or not is_within(real_path, workspace):
                continue
            names = self._list_allowed(path, real_path, earlier)
            self._names_by_folder[real_path] = names
            for name, folder in names.items():
                if folder is not None and "." not in name:  # No module's name leads into a folder such as `.git`.
                    unlisted.append((f"{path}/{name}", folder))

    def _list_allowed(self, path: str, real_path: str, earlier: "_Inventory | None") -> _Names:
        names = _list(real_path)
        if earlier is None:
            return names
        allowed = {}
        for name, folder in names.items():
            # A folder in the workspace may stay, since each of its files is judged in turn.
            is_inside = folder is not None and is_within(folder, self.workspace)
            if is_inside or earlier.allows(f"{path}/{name}", is_folder=folder is not None):
                allowed[name] = folder
        return allowed

    def concerns(self, directory: str) -> bool:
        """Whether an import from this directory can lead into the workspace."""
        return any(is_within(directory, root) or directory == os.path.dirname(root) for root in self.roots)

    def allows(self, path: str, *, is_folder: bool = False) -> bool:
        if self._was_listed(path, is_folder):
            return True
        if self.users:
            return False
        try:
            # No command can set this time, so what has changed since the last of them ended is the person's own.
            return os.lstat(path).st_ctime_ns > self.closed_at
        except OSError:
            return False

    def _was_listed(self, path: str, is_folder: bool) -> bool:
        """This goes by names alone, since a command may have put a link anywhere along the path."""
        root = max((root for root in self.roots if is_within(path, root)), key=len, default=None)
        if root is None:
            return True
        folder: str | None = self.roots[root]
        for name in filter(None, path.removeprefix(root).split("/")):
            if folder is None:
                return False  # This part of the path was a file.
            names = self._names_by_folder.get(folder)
            if names is None:
                return True  # It is outside the workspace, or where only the program's own choice of path leads.
            if name not in names:
                return False
            folder = names[name]
        was_folder = folder is not None
        return is_folder == was_folder


_inventories: dict[str, _Inventory] = {}
_lock = threading.Lock()


def _roots(workspace: str) -> dict[str, str]:
    """Where imports enter the workspace: each path as they spell it, and its real path."""
    roots = {}
    for path in _import_paths():
        real_path = quick_realpath(path)
        if is_within(real_path, workspace):
            if not os.path.isfile(real_path):  # An archive is judged as a file of its folder.
                roots[path] = real_path
        elif is_within(workspace, real_path):
            package = os.path.relpath(workspace, real_path)
            if "." not in package:  # The workspace could itself be imported as a package.
                roots[os.path.join(path, package)] = workspace
    return roots


def _import_paths() -> set[str]:
    entries = list(sys.path)
    # A package that is installed as editable may not be on `sys.path`.
    for name, module in list(sys.modules.items()):
        if "." not in name and type(module) is ModuleType:
            entries += vars(module).get("__path__") or ()
    return {os.path.abspath(entry) for entry in entries if isinstance(entry, str)}


def _list(directory: str) -> _Names:
    names: _Names = {}
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_symlink():
                names[entry.name] = os.path.realpath(entry) if os.path.isdir(entry) else None
            else:
                names[entry.name] = entry.path if entry.is_dir() else None
    return names


def _is_allowed(path: str, *, is_folder: bool = False) -> bool:
    inventories = list(_inventories.values())  # Another thread may be adding one.
    return all(inventory.allows(os.path.abspath(path), is_folder=is_folder) for inventory in inventories)


class _SourceLoader(machinery.SourceFileLoader):
    def get_data(self, path: str) -> bytes:
        """Bytecode in `__pycache__` is run in place of its source, and need not have been made from it."""
        if path.endswith(".pyc") and not _is_allowed(path):
            raise FileNotFoundError(errno.ENOENT, "added while a sandbox was open", path)
        return super().get_data(path)


# These are in Python's own order.
_LOADERS = [
    *((suffix, machinery.ExtensionFileLoader) for suffix in machinery.EXTENSION_SUFFIXES),
    *((suffix, _SourceLoader) for suffix in machinery.SOURCE_SUFFIXES),
    *((suffix, machinery.SourcelessFileLoader) for suffix in machinery.BYTECODE_SUFFIXES),
]


class _Finder(machinery.FileFinder):
    """Passes over what was added, so that a module of the same name elsewhere is still found."""

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        base = os.path.join(self.path, fullname.rpartition(".")[2])
        for stem in (f"{base}/__init__", base):
            for suffix, loader in _LOADERS:
                file = stem + suffix
                if os.path.isfile(file) and _is_allowed(file):
                    return spec_from_file_location(fullname, file, loader=loader(fullname, file))
        if not (os.path.isdir(base) and _is_allowed(base, is_folder=True)):
            return None
        namespace = machinery.ModuleSpec(fullname, None)
        namespace.submodule_search_locations = [base]
        return namespace


def _path_hook(entry: str) -> _Finder | zipimporter:
    directory = os.path.abspath(entry)
    if not any(each.concerns(directory) for each in list(_inventories.values())):
        raise ImportError("not in a workspace")  # Python then tries its own hooks.
    with suppress(ZipImportError):
        importer = zipimporter(entry)
        if _is_allowed(importer.archive):
            return importer
    return _Finder(directory)


def _install(inventory: _Inventory) -> None:
    for workspace, other in list(_inventories.items()):
        if not other.users and not os.path.exists(workspace):
            del _inventories[workspace]
    _inventories[inventory.workspace] = inventory
    if _path_hook not in sys.path_hooks:
        sys.path_hooks.insert(0, _path_hook)
    # Python remembers a finder for each folder that it has searched, and would not ask the hook about those.
    for entry in list(sys.path_importer_cache):
        if isinstance(entry, str) and inventory.concerns(os.path.abspath(entry)):
            sys.path_importer_cache.pop(entry, None)


@contextmanager
def frozen_imports(workspace: str) -> Iterator[None]:
    """What is added during the block stays out of reach after it too. Entering blocks, to list the folders."""
    user = object()
    with _lock:
        inventory = _inventories.get(workspace)
        if inventory is None or not inventory.users:
            inventory = _Inventory(workspace, inventory)
        inventory.users.add(user)
        if inventory.roots:
            _install(inventory)
    try:
        yield
    finally:
        # This does without the lock, which another sandbox may hold for a whole listing.
        inventory.closed_at = time.time_ns()
        inventory.users.remove(user)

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

Listing = dict[str, str | None]  # each name in a folder, with its real path if it is a folder too


class _Inventory:
    """What could be imported from one workspace when a sandbox opened on it."""

    def __init__(self, workspace: str, earlier: "_Inventory | None") -> None:
        self.workspace = workspace
        self.roots: dict[str, str] = {**(earlier.roots if earlier else {}), **_roots(workspace)}
        self.users: set[object] = set()  # one for each open sandbox
        self.closed_at = 0  # in nanoseconds
        self._listings: dict[str, Listing] = {}
        pending = list(self.roots.items())
        while pending:
            path, real = pending.pop()
            if real in self._listings or not is_within(real, workspace):
                continue
            listing = self._listings[real] = _list(real)
            for name, folder in list(listing.items()):
                is_inside = folder is not None and is_within(folder, workspace)  # then each of its files is judged
                if earlier and not is_inside and not earlier.admits(f"{path}/{name}", is_folder=folder is not None):
                    del listing[name]
                elif folder is not None and "." not in name:  # no module's name leads into `.git`
                    pending.append((f"{path}/{name}", folder))

    def concerns(self, directory: str) -> bool:
        return any(is_within(directory, root) or directory == os.path.dirname(root) for root in self.roots)

    def admits(self, path: str, *, is_folder: bool = False) -> bool:
        if self._had(path, is_folder):
            return True
        try:
            # No command can set this time, so what has changed since the last of them ended is the user's own.
            return not self.users and os.lstat(path).st_ctime_ns > self.closed_at
        except OSError:
            return False

    def _had(self, path: str, is_folder: bool) -> bool:
        """By name alone, since a command may have put a link anywhere along the path."""
        root = max((root for root in self.roots if is_within(path, root)), key=len, default=None)
        if root is None:
            return True
        folder: str | None = self.roots[root]
        for name in filter(None, path.removeprefix(root).split("/")):
            if folder is None:
                return False
            if (listing := self._listings.get(folder)) is None:
                return True  # outside the workspace, or where only the program's own choice of path leads
            if name not in listing:
                return False
            folder = listing[name]
        return is_folder == (folder is not None)


_inventories: dict[str, _Inventory] = {}
_lock = threading.Lock()


def _roots(workspace: str) -> dict[str, str]:
    """Where imports enter the workspace: each path as they spell it, and its real path."""
    entries = list(sys.path)
    for name, module in list(sys.modules.items()):  # a package that is installed as editable may not be on sys.path
        if "." not in name and type(module) is ModuleType:
            entries += vars(module).get("__path__") or ()
    roots = {}
    for path in {os.path.abspath(entry) for entry in entries if isinstance(entry, str)}:
        real = os.path.realpath(path)
        if is_within(real, workspace):
            if not os.path.isfile(real):  # an archive is judged as a file of its folder
                roots[path] = real
        elif is_within(workspace, real) and "." not in (below := os.path.relpath(workspace, real)):
            roots[os.path.join(path, below)] = workspace  # it could be imported as a package itself
    return roots


def _list(directory: str) -> Listing:
    listing: Listing = {}
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_symlink():
                listing[entry.name] = os.path.realpath(entry) if os.path.isdir(entry) else None
            else:
                listing[entry.name] = entry.path if entry.is_dir() else None
    return listing


def _is_admitted(path: str, *, is_folder: bool = False) -> bool:
    return all(each.admits(os.path.abspath(path), is_folder=is_folder) for each in list(_inventories.values()))


class _SourceLoader(machinery.SourceFileLoader):
    def get_data(self, path: str) -> bytes:
        """Bytecode in `__pycache__` is run in place of its source, and need not have been made from it."""
        if path.endswith(".pyc") and not _is_admitted(path):
            raise FileNotFoundError(errno.ENOENT, "added while a sandbox was open", path)
        return super().get_data(path)


_LOADERS = [  # in Python's own order
    *((suffix, machinery.ExtensionFileLoader) for suffix in machinery.EXTENSION_SUFFIXES),
    *((suffix, _SourceLoader) for suffix in machinery.SOURCE_SUFFIXES),
    *((suffix, machinery.SourcelessFileLoader) for suffix in machinery.BYTECODE_SUFFIXES),
]


class _Finder(machinery.FileFinder):
    """Passes over what was added, so that the module which it would have shadowed is still found."""

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        base = os.path.join(self.path, fullname.rpartition(".")[2])
        for stem in (f"{base}/__init__", base):
            for suffix, loader in _LOADERS:
                if os.path.isfile(file := stem + suffix) and _is_admitted(file):
                    return spec_from_file_location(fullname, file, loader=loader(fullname, file))
        if not (os.path.isdir(base) and _is_admitted(base, is_folder=True)):
            return None
        namespace = machinery.ModuleSpec(fullname, None)
        namespace.submodule_search_locations = [base]
        return namespace


def _path_hook(entry: str) -> _Finder | zipimporter:
    directory = os.path.abspath(entry)
    if not any(each.concerns(directory) for each in list(_inventories.values())):
        raise ImportError("not in a workspace")  # Python then tries its own hooks
    with suppress(ZipImportError):
        if _is_admitted((archive := zipimporter(entry)).archive):
            return archive
    return _Finder(directory)


def _install(inventory: _Inventory) -> None:
    for workspace, each in list(_inventories.items()):
        if not each.users and not os.path.exists(workspace):
            del _inventories[workspace]
    _inventories[inventory.workspace] = inventory
    if _path_hook not in sys.path_hooks:
        sys.path_hooks.insert(0, _path_hook)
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
        # Without the lock, which another sandbox may hold for a whole listing.
        inventory.closed_at = time.time_ns()
        inventory.users.remove(user)

"""Keeps the host from importing a module that the agent has added to the workspace.

A program that lives in its own workspace has that directory on `sys.path`. A new `docker.py` there would then be
run on the host by the next `import docker`, ours or a library's.
"""

import os
import pkgutil
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import FileFinder, ModuleSpec
from types import ModuleType
from typing import Any

from ._places import is_within

_users: Counter[str] = Counter()
_lock = threading.Lock()


class _FrozenFinder:
    """Finds only the modules whose files were there when it was made."""

    def __init__(self, finder: FileFinder) -> None:
        self.finder = finder
        self._entries = set(os.listdir(finder.path))

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = self.finder.find_spec(name, target)
        found = spec and (spec.origin or next(iter(spec.submodule_search_locations or ())))
        return spec if found and os.path.relpath(found, self.finder.path).partition("/")[0] in self._entries else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.finder, name)


@contextmanager
def frozen_imports(workspace: str) -> Iterator[None]:
    entries = {entry or os.getcwd() for entry in sys.path if isinstance(entry, str)}
    exposed = [entry for entry in entries if is_within(os.path.realpath(entry), workspace) and os.path.isdir(entry)]
    with _lock:
        for entry in exposed:
            if isinstance(finder := pkgutil.get_importer(entry), FileFinder):
                sys.path_importer_cache[entry] = _FrozenFinder(finder)
        _users.update(exposed)
    try:
        yield
    finally:
        with _lock:
            _users.subtract(exposed)
            for entry in exposed:
                if not _users[entry]:
                    del _users[entry]
                    sys.path_importer_cache.pop(entry, None)

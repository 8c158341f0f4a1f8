"""Importing a folder's modules as a private package, so that `sys.path` stays as it is and no names collide."""

import builtins
import importlib
import itertools
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from types import CodeType, ModuleType
from typing import Any

_numbers = itertools.count(1)
_open: dict[str, "PrivatePackage"] = {}


class PrivatePackage:
    """`is_writable` says whether the agent could have changed a file. Such a file is never imported."""

    def __init__(self, folder: str, is_writable: Callable[[str], bool]) -> None:
        self.name = f"_sandbox_tools_{next(_numbers)}"
        self._folder = folder
        self._is_writable = is_writable
        # The paths of the modules given to `load`, whose file names an import statement may be unable to spell.
        self._files: dict[str, str] = {}
        spec = ModuleSpec(self.name, None, is_package=True)
        spec.submodule_search_locations = [folder]
        sys.modules[self.name] = module_from_spec(spec)
        _open[self.name] = self
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)

    def load(self, relative_path: str) -> ModuleType:
        parts = relative_path[: -len(".py")].removesuffix("/__init__").split("/")
        name = ".".join([self.name, *(part.replace(".", "-") for part in parts)])
        self._files[name] = os.path.join(self._folder, relative_path)
        return importlib.import_module(name)

    def close(self) -> None:
        _open.pop(self.name, None)
        for name in list(sys.modules):
            if name.partition(".")[0] == self.name:
                sys.modules.pop(name, None)

    def find(self, name: str, folders: Sequence[str] | None) -> ModuleSpec | None:
        path = self._files.get(name)
        if path is None:
            spec = PathFinder.find_spec(name, folders)
            if spec is None or spec.origin is None:
                return spec  # It is missing, or a namespace package, which has no code.
            path = spec.origin
        if self._is_writable(path):
            raise ImportError(f"{path} leads to a place that the agent can write. Put a copy beside the tool instead.")
        if not path.lower().endswith(".py"):
            return spec_from_file_location(name, path)
        return spec_from_file_location(name, path, loader=_Loader(name, path, self))

    def import_function(self, importer: str) -> Callable[..., ModuleType]:
        """An `__import__` with which `import helper` finds the file beside the tool, as it would in a script."""

        def load(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
            top = name.partition(".")[0]
            stem = os.path.join(self._folder, top)
            is_module = f"{stem}.py" != importer and os.path.exists(f"{stem}.py")
            is_neighbour = is_module or os.path.exists(f"{stem}/__init__.py")
            if level == 0 and is_neighbour and top not in sys.stdlib_module_names:
                # This makes it `from . import helper`.
                globals = {"__package__": self.name}
                level = 1
            return builtins.__import__(name, globals, locals, fromlist, level)

        return load


class _Finder:
    @staticmethod
    def find_spec(name: str, folders: Sequence[str] | None, target: object = None, /) -> ModuleSpec | None:
        package = _open.get(name.partition(".")[0])
        return package.find(name, folders) if package else None


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, package: PrivatePackage) -> None:
        super().__init__(name, path)
        self._package = package

    def get_code(self, fullname: str) -> CodeType:
        """Always from the source: cached bytecode need not match it."""
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        module.__dict__["__builtins__"] = {**vars(builtins), "__import__": self._package.import_function(self.path)}
        super().exec_module(module)

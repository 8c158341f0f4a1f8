"""A step of the build: fetches from npm what TypeScript tools need, so that they later work with no network."""

import runpy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER = "sandbox/_inside/javascript/fetched"


class FetchLibraries(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # The package cannot be imported yet, since what it depends on is not installed.
        libraries = SimpleNamespace(**runpy.run_path(str(Path(self.root, "sandbox/_tools/libraries.py"))))
        folder = Path(self.root, FOLDER)
        build_data["artifacts"].append(f"/{FOLDER}")
        try:
            if not libraries.is_filled(folder):
                libraries.fill(folder)
        except libraries.WrongHashError as error:
            raise SystemExit(f"{error}. Check NPM_CONFIG_REGISTRY.") from None
        except OSError as error:
            self.app.display_warning(f"npm cannot be reached ({error}). TypeScript is fetched at its first use.")

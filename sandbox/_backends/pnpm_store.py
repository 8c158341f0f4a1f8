"""The place inside a sandbox where pnpm finds its store. `pnpm.py` chooses it."""

import glob
import json
import os
from contextlib import suppress
from typing import NamedTuple

from .._base.places import PRIVATE_HOME, is_within

_IN_THE_HOME = ".local/share/pnpm/store"
# The store has a folder for each format. One that is not named here works too, and lasts as long as the sandbox.
_FORMATS = ("v3", "v10", "v11")
_MAX_PACKAGES = 200


class Store(NamedTuple):
    path: str
    is_private: bool  # the backend must mount an empty folder there; if not, commands can write it already
    suits_newer_versions: bool = True

    def home_files(self) -> dict[str, str]:
        """pnpm reads the first up to version 10, and the second after it. npm would warn of a variable."""
        files = {".config/pnpm/rc": f"store-dir={self.path}\n"}
        if self.suits_newer_versions:
            files[".config/pnpm/config.yaml"] = f"storeDir: {json.dumps(self.path, ensure_ascii=False)}\n"
        if self.is_private:  # a link must lead to a folder that exists
            files |= {f"{_IN_THE_HOME}/{name}/.keep": "" for name in _FORMATS}
        return files

    def links(self) -> dict[str, str]:
        if not self.is_private:
            return {}
        return {f"{self.path}/{name}": f"{PRIVATE_HOME}/{_IN_THE_HOME}/{name}" for name in _FORMATS}

    def prepare_mount(self, shown: list[str]) -> tuple[str, list[str]]:
        """For a backend that shows these paths of the host. Returns where to mount, and what to show again after that.

        From version 11, what `pnpm add -g` installs lies in the store, and pnpm itself may be among that.
        """
        if any(is_within(self.path, path) for path in shown):
            if os.path.islink(self.path):  # the link is in sight, and where it leads is not
                return os.path.normpath(os.path.join(os.path.dirname(self.path), os.readlink(self.path))), []
            with suppress(OSError):  # the backend then reports it
                os.makedirs(self.path, exist_ok=True)  # no mount point can be made in what is shown read-only
        elif not any(is_within(path, self.path) for path in shown):
            return self.path, []
        folders = glob.glob(f"{glob.escape(self.path)}/*/links")
        packages = [package for folder in folders for package in glob.glob(f"{glob.escape(folder)}/*/*")]
        return self.path, packages if len(packages) <= _MAX_PACKAGES else folders

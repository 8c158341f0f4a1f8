"""Lets pnpm share one `node_modules` between the host and a sandbox. It blocks.

pnpm writes the path of its store into `node_modules`, and refuses to work there with a store at any other path. So the
sandbox's pnpm is told the path that the host's uses. Inside, that path is an empty folder of the sandbox's own, whose
links lead into the sandbox's home. No command can write to the person's store.

The path comes from the person's own settings, and never from `node_modules`, where a command could choose it.
"""

import glob
import json
import os
import re
import shutil
from contextlib import suppress
from typing import NamedTuple

from .._base.places import is_within
from .._git.disk import Disk
from .plan import PRIVATE_HOME, Plan

_IN_THE_HOME = ".local/share/pnpm/store"
# The store has a folder for each format. One that is not named here works too, and lasts as long as the sandbox.
_FORMATS = ("v3", "v10", "v11")
_SETTING = re.compile(r"""(?m)^(?:store-dir *=|storeDir *:) *["']?([^"'\r\n]+?)["']? *\r?$""")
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


def store_for(plan: Plan) -> Store | None:
    """None if there is no sign of pnpm, or no room for its store."""
    if plan.in_image or plan.policy.read_only or not plan.policy.filesystem.confine:
        return None
    project = plan.origin or plan.workspace
    usual = _usual_store()
    if not (os.path.isdir(usual) or os.path.exists(f"{project}/pnpm-lock.yaml") or shutil.which("pnpm")):
        return None
    configured = _configured_store(plan)
    path = os.path.normpath(configured or usual)
    if not (os.path.isabs(path) and path.isprintable()):
        return None
    top = None if configured else _top_of_other_file_system(project, path)
    if top:
        path = os.path.join(top, ".pnpm-store")
    # Where the project is itself the top, newer versions choose a place in `node_modules`, on both sides alike.
    suits_newer_versions = top != project
    if plan.can_write(path) or is_within(path, PRIVATE_HOME):
        return Store(path, False, suits_newer_versions)
    is_taken = any(is_within(path, mount.path) or is_within(mount.path, path) for mount in plan.mounts)
    if is_taken or not (os.path.isdir(nearest := _nearest_existing(path)) and os.access(nearest, os.W_OK)):
        return None
    return Store(path, True, suits_newer_versions)


def _usual_store() -> str:
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return os.path.join(os.environ.get("PNPM_HOME") or f"{data}/pnpm", "store")


def _configured_store(plan: Plan) -> str | None:
    for name, value in os.environ.items():
        if name.lower() in ("pnpm_config_store_dir", "npm_config_store_dir") and value:
            return os.path.expanduser(value)
    settings = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    for path in (f"{settings}/pnpm/config.yaml", os.path.expanduser("~/.npmrc"), f"{settings}/pnpm/rc"):
        if (found := _SETTING.search(os.fsdecode(Disk().read(path) or b""))) and plan.is_trusted_path(path):
            return os.path.expanduser(found[1])
    return None


def _nearest_existing(path: str) -> str:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def _top_of_other_file_system(project: str, usual: str) -> str | None:
    """Hard links do not cross file systems, so for a project on another one pnpm keeps a store as high up as it can."""
    device = os.stat(project).st_dev
    if os.stat(_nearest_existing(usual)).st_dev == device:
        return None
    top = folder = project
    while folder != "/" and os.stat(folder := os.path.dirname(folder)).st_dev == device:
        if os.access(folder, os.W_OK):
            top = folder
    return top

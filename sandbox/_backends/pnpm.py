"""Lets pnpm share one `node_modules` between the host and a sandbox. It blocks.

pnpm writes the path of its store into `node_modules`, and refuses to work there with a store at any other path. So the
sandbox's pnpm is told the path that the host's uses. Inside, that path is an empty folder of the sandbox's own, whose
links lead into the sandbox's home. No command can write to the person's store.

The path comes from the person's own settings, and never from `node_modules`, where a command could choose it.
"""

import os
import re
import shutil

from .._base.places import PRIVATE_HOME, is_within
from .._git.disk import Disk
from .plan import Plan
from .pnpm_store import Store

_SETTING = re.compile(r"""(?m)^(?:store-dir *=|storeDir *:) *["']?([^"'\r\n]+?)["']? *\r?$""")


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

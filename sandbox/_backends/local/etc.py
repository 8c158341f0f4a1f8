"""What installed packages put in /etc. A file that is still as its package shipped it holds nobody's credentials.

Only dpkg's record is read. Copies are kept in the state directory, so that a later edit on the host does not show.
"""

import hashlib
import os
import re
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from ..._base.durable import flush_tree
from ..._base.errors import SandboxError
from ..._base.places import state_directory
from ..._git.disk import Disk
from ..._workspace.operations import remove_workspace

PACKAGES = "/var/lib/dpkg/status"
_SETTINGS_FILE = re.compile(rb"\n (/etc/\S+) ([0-9a-f]{32})(?=\n)")
_MAX_FILE_BYTES = 64 << 10
_KEPT_SECONDS = 30 * 86400  # an older copy may still be mounted in an open sandbox


def shipped_etc() -> Path | None:
    """None where there is no such record, or no room for the copies."""
    with suppress(OSError, SandboxError):
        changed = os.stat(PACKAGES).st_mtime_ns
        folder = state_directory("etc") / f"{changed:x}"
        if not folder.exists():
            _make(folder)
        return folder
    return None


def _make(folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (new := Path(scratch, "etc")).mkdir()
        for name, digest in _SETTINGS_FILE.findall(Path(PACKAGES).read_bytes()):
            content = Disk().read(path := os.fsdecode(name), _MAX_FILE_BYTES)
            if content is None or hashlib.md5(content, usedforsecurity=False).hexdigest() != digest.decode():
                continue
            if (mode := os.stat(path).st_mode) & stat.S_IROTH:
                (copy := Path(scratch + path)).parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(content)
                copy.chmod(mode & 0o755)
        flush_tree(new)
        with suppress(OSError):  # another sandbox was quicker
            new.rename(folder)
    for old in folder.parent.iterdir():
        if old.stat().st_mtime < folder.stat().st_mtime - _KEPT_SECONDS:
            remove_workspace(old)

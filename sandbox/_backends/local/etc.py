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
_CONFFILE = re.compile(rb"\n (/etc/\S+) ([0-9a-f]{32})(?=\n)")  # A path, and its MD5 as shipped.
_MAX_FILE_BYTES = 64 << 10
_KEPT_SECONDS = 30 * 86400  # An older copy may still be mounted in an open sandbox.


def shipped_etc() -> Path | None:
    """The directory of copies. None where dpkg has no record, or there is no room for them."""
    with suppress(OSError, SandboxError):
        # Each installation of a package changes the record, and so leads to a new directory.
        changed = os.stat(PACKAGES).st_mtime_ns
        folder = state_directory("etc") / f"{changed:x}"
        if not folder.exists():
            _make(folder)
        return folder
    return None


def _make(folder: Path) -> None:
    """The directory appears whole or not at all, since other sandboxes mount it as soon as it exists."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        new = Path(scratch, "etc")
        new.mkdir()
        for name, digest in _CONFFILE.findall(Path(PACKAGES).read_bytes()):
            path = os.fsdecode(name)
            _copy_if_unchanged(path, digest.decode(), Path(scratch + path))
        flush_tree(new)
        with suppress(OSError):  # Another sandbox was quicker.
            new.rename(folder)
    for old in folder.parent.iterdir():
        if old.stat().st_mtime < folder.stat().st_mtime - _KEPT_SECONDS:
            remove_workspace(old)


def _copy_if_unchanged(path: str, shipped_digest: str, copy: Path) -> None:
    """The bytes that were checked are the bytes that are written, whatever happens to the file meanwhile."""
    content = Disk().read(path, _MAX_FILE_BYTES)
    if content is None or hashlib.md5(content, usedforsecurity=False).hexdigest() != shipped_digest:
        return
    mode = os.stat(path).st_mode
    if not mode & stat.S_IROTH:
        return  # The administrator does not want every user to read it.
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_bytes(content)
    copy.chmod(mode & 0o755)

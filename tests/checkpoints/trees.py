"""Building and reading whole trees, without the code under test."""

import ctypes
import os
import stat
import subprocess
from contextlib import contextmanager

from sandbox._checkpoints.history import History
from sandbox._policy.sections import Filesystem
from sandbox._workspace.files import Access
from sandbox._workspace.resolver import Root
from sandbox._workspace.rules import PathRules


@contextmanager
def history_of(workspace, store, *, read_only=False, **filesystem):
    root = Root(workspace)
    try:
        yield History(Access(root, PathRules(Filesystem(**filesystem)), read_only=read_only), store)
    finally:
        root.close()


def picture(path):
    """Every name, type, mode, link target and byte at and below `path`."""
    mode = path.lstat().st_mode
    if stat.S_ISLNK(mode):
        return oct(mode), os.readlink(path)
    path.chmod(stat.S_IMODE(mode) | 0o500)
    try:
        if stat.S_ISDIR(mode):
            return oct(mode), {child.name: picture(child) for child in path.iterdir()}
        return oct(mode), path.read_bytes() if stat.S_ISREG(mode) else None
    finally:
        path.chmod(stat.S_IMODE(mode))


def git_apply(directory, patch):
    done = subprocess.run(["git", "apply", "--allow-empty"], cwd=directory, input=patch, capture_output=True)
    assert done.returncode == 0, done.stderr


def summary(changes):
    return {change.path: change.status for change in changes}


@contextmanager
def bound_by_modes():
    """Make this thread obey permissions as an ordinary owner does, even if it is root."""
    libc = ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    effective = sets[0]
    sets[0] &= ~0b1110  # CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH, CAP_FOWNER
    assert libc.capset(header, sets) == 0
    try:
        yield
    finally:
        sets[0] = effective
        libc.capset(header, sets)

"""Where the package keeps things on the host."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import FileError, PolicyError

PACKAGE = Path(__file__).resolve().parents[1]
APPLICATION = "workspace-sandbox"
PRIVATE_HOME = "/home/sandbox"  # as commands see it
NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


def shipped(folder: str) -> Path:
    """`policy/` or `images/`: inside the package in a wheel, beside it in a checkout."""
    in_wheel = PACKAGE / "_shipped"
    return (in_wheel if in_wheel.is_dir() else PACKAGE.parent) / folder


def state_root() -> Path:
    """Holds what commands must never reach: trust records, checkpoints, logs and content that was set aside."""
    if chosen := os.environ.get("SANDBOX_STATE_DIR"):
        return Path(chosen).expanduser().resolve()
    import platformdirs

    return platformdirs.user_state_path(APPLICATION).resolve()


def state_directory(name: str) -> Path:
    """A folder of the state root that only this user can enter, made on first use."""
    path = state_root() / name
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        if error.errno in NO_SPACE:
            raise state_is_full() from None
        raise PolicyError(
            f"Cannot create {path}: {error.strerror}. Set SANDBOX_STATE_DIR to a directory that you can write."
        ) from None
    return path


def state_is_full() -> FileError:
    return FileError(
        f"No space is left for the state directory, {state_root()}. Free some on its disk, or set SANDBOX_STATE_DIR "
        "to a directory on another. `sandbox prune` removes what is left over, and shows what else it holds.",
        errno.ENOSPC,
    )


@contextmanager
def writing_state() -> Iterator[None]:
    """For a block that writes only in the state directory, which is therefore the place that has run out of space."""
    try:
        yield
    except (OSError, FileError) as error:
        if error.errno in NO_SPACE:
            raise state_is_full() from None
        raise


def has_space(directory: str) -> bool:
    """Whether a small file would fit. It tells which of two places caused a write to fail."""
    status = os.statvfs(directory)
    counts_inodes = status.f_files > 0
    return status.f_bavail * status.f_frsize > 1 << 20 and (status.f_favail > 0 or not counts_inodes)


def is_within(path: str, directory: str) -> bool:
    """Whether `path` is `directory` or below it, by name alone."""
    return path == directory or path.startswith(directory.rstrip("/") + "/")

"""Where the package keeps things on the host."""

import os
from pathlib import Path

from .errors import PolicyError

PACKAGE = Path(__file__).resolve().parents[1]
APPLICATION = "workspace-sandbox"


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
        raise PolicyError(
            f"Cannot create {path}: {error.strerror}. Set SANDBOX_STATE_DIR to a directory that you can write."
        ) from None
    return path


def is_within(path: str, directory: str) -> bool:
    """Whether `path` is `directory` or below it, by name alone."""
    return path == directory or path.startswith(directory.rstrip("/") + "/")

"""`os.path.realpath` for callers that resolve paths by the dozen, of which few hold a link."""

import os


def quick_realpath(path: str) -> str:
    """The same result. The kernel confirms in three calls that a path holds no link, where Python asks of each name."""
    if _name_in_kernel(path) == path:
        return path
    return os.path.realpath(path)


def _name_in_kernel(path: str) -> str | None:
    """None if the path leads nowhere, or this system cannot say."""
    if not hasattr(os, "O_PATH"):
        return None
    try:
        fd = os.open(path, os.O_PATH)  # This opens nothing but the name, so it cannot act on a device or wait.
    except OSError:
        return None
    try:
        return os.readlink(f"/proc/self/fd/{fd}")
    except OSError:
        return None
    finally:
        os.close(fd)

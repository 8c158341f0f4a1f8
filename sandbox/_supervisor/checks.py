"""Verifies a container from inside, before any command runs. An engine may accept a setting and ignore it."""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypedDict

    class Expected(TypedDict, total=False):
        read_only: list[str]
        empty: list[str]  # The paths that a mount should hide.
        offline: bool
        gpu: bool
        limits: list[str]  # Keys of `_LIMIT_FILES`.
        canary: str  # An empty file that anyone may write, in a read-only directory.


# The file of each limit under cgroup v2, and under v1.
_LIMIT_FILES = {
    "memory": ("memory.max", "memory/memory.limit_in_bytes"),
    "cpus": ("cpu.max", "cpu/cpu.cfs_quota_us"),
    "processes": ("pids.max", "pids/pids.max"),
}
_GPU_PATHS = ("/dev/nvidiactl", "/dev/dri", "/dev/dxg")  # The last is that of WSL.
_NO_LIMIT = 1 << 62  # For no limit, cgroup v1 shows a number above this.


def first_problem(expected: "Expected") -> str | None:
    """What the engine failed to set up, with a remedy. None if all is as expected."""
    # Only directories are checked. A file loses its mount whenever the host replaces it, on any engine.
    for path in filter(os.path.isdir, expected.get("read_only", ())):
        if not os.statvfs(path).f_flag & os.ST_RDONLY:
            return f"the engine left {path} writable. Use another engine"
    for path in expected.get("empty", ()):
        if _shows_content(path):
            return f"the engine did not hide {path}. Use another engine"
    if expected.get("offline") and _has_route():
        return "the engine gave the container a network. Use another engine"
    for name in expected.get("limits", ()):
        if not _is_limited(name):
            return f"the engine ignored limits.{name}. Delegate that cgroup controller to it, or remove the limit"
    if expected.get("gpu") and not any(map(os.path.exists, _GPU_PATHS)):
        return "the engine ignored `gpus`. Use Docker with the NVIDIA Container Toolkit, or a newer Podman"
    if "canary" in expected and _can_be_emptied(expected["canary"]):
        return "this runtime lets commands empty read-only files. Use another release of it, or unset container.runtime"
    return None


def _read(path: str) -> bytes:
    if not os.path.exists(path):
        return b""
    with open(path, "rb") as file:
        return file.read(4096)


def _shows_content(path: str) -> bool:
    try:
        if os.path.isdir(path):
            return bool(os.listdir(path))
        return os.stat(path).st_size > 0
    except (FileNotFoundError, PermissionError):
        return False  # Commands run as the same user, so they cannot see it either.


def _has_route() -> bool:
    routes = _read("/proc/net/route").splitlines()[1:]  # The first line is a heading.
    return any(not route.startswith(b"lo\t") for route in routes)


def _is_limited(name: str) -> bool:
    for file in _LIMIT_FILES[name]:
        words = _read(f"/sys/fs/cgroup/{file}").split()
        if words:
            limit = words[0]  # "max" and "-1" mean none.
            return limit.isdigit() and int(limit) < _NO_LIMIT
    return False


def _can_be_emptied(canary: str) -> bool:
    """gVisor of July 2024 truncates a read-only file first, and refuses to open it afterwards."""
    before = os.stat(canary).st_mtime_ns
    try:
        os.close(os.open(canary, os.O_WRONLY | os.O_TRUNC))
    except OSError:
        return os.stat(canary).st_mtime_ns != before
    return True

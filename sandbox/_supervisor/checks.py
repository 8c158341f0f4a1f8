"""An engine may accept a setting and ignore it. These look at the result from inside, before any command runs."""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypedDict

    class Expected(TypedDict, total=False):
        read_only: list[str]
        empty: list[str]  # masks
        offline: bool
        limits: list[str]
        canary: str  # an empty file that anyone may write, in a read-only directory


# Under cgroup v2, and under v1.
_LIMIT_FILES = {
    "memory": ("memory.max", "memory/memory.limit_in_bytes"),
    "cpus": ("cpu.max", "cpu/cpu.cfs_quota_us"),
    "processes": ("pids.max", "pids/pids.max"),
}
_NO_LIMIT = 1 << 62  # cgroup v1 shows a number above this


def broken_promise(expected: "Expected") -> str | None:
    # Directories stand for all mounts: a file loses its mount whenever the host saves it, which is no engine's fault.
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
        return bool(os.listdir(path) if os.path.isdir(path) else os.stat(path).st_size)
    except (FileNotFoundError, PermissionError):  # commands run as the same user
        return False


def _has_route() -> bool:
    return any(not line.startswith(b"lo\t") for line in _read("/proc/net/route").splitlines()[1:])


def _is_limited(name: str) -> bool:
    words = b" ".join(_read(f"/sys/fs/cgroup/{file}") for file in _LIMIT_FILES[name]).split()
    return bool(words) and words[0].isdigit() and int(words[0]) < _NO_LIMIT


def _can_be_emptied(canary: str) -> bool:
    """gVisor of July 2024 empties the file first, and refuses afterwards."""
    before = os.stat(canary).st_mtime_ns
    try:
        os.close(os.open(canary, os.O_WRONLY | os.O_TRUNC))
    except OSError:
        return os.stat(canary).st_mtime_ns != before
    return True

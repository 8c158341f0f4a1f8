"""Builds a sandbox's root: the image's layers as an overlay, and the mounts on top of it.

The image's links are untrusted, and each path here is resolved through them. So the order matters. The
host's root is detached before any such path is used. The image's own files are written before anything of
the host is attached. And /proc comes last, since its links lead to every descriptor that is open.
"""

import os
import stat

from .. import kernel
from ..kernel import NODEV, NOEXEC, NOSUID, RDONLY, RefusalError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..._supervisor.users import Account
    from .spec import Spec

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_READ_ONLY_IN_PROC = ("bus", "fs", "irq", "sys", "sysrq-trigger")
_MASKED_IN_PROC = ("kcore", "keys", "latency_stats", "sched_debug", "timer_list")  # These tell of the host.
_TTY_GROUP = 5
_EMPTY_FILE = "/dev/.empty"


def clone_sources(spec: "Spec", id_map: int | None) -> dict[str, int]:
    """A mount for each path of the host that the sandbox is shown, by its target."""
    sources = {}
    for kind, target, source in spec["mounts"]:
        if kind not in ("writable", "read_only"):
            continue
        attributes = NOSUID | NODEV | (RDONLY if kind == "read_only" else 0)
        try:
            sources[target] = kernel.clone_mount(source, attributes, id_map)
        except OSError as error:
            remedy = "" if id_map is None else ". For root its file system needs id-mapped mounts. Run as another user"
            raise RefusalError(f"{source} cannot be mounted ({error.strerror}){remedy}") from None
    for target, source in spec["own_mounts"].items():
        sources[target] = kernel.clone_mount(source, RDONLY | NOSUID | NODEV)
    for name in _DEVICES:
        sources[f"/dev/{name}"] = kernel.clone_mount(f"/dev/{name}", RDONLY | NOSUID)
    return sources


def kernel_filesystems(spec: "Spec") -> dict[str, int]:
    """The kernel makes these only while the host's own are in sight."""
    mounts = {"/proc": kernel.new_mount("proc", NOSUID | NODEV | NOEXEC)}
    if spec["has_own_network"]:
        mounts["/sys"] = kernel.new_mount("sysfs", RDONLY | NOSUID | NODEV | NOEXEC)
    return mounts


def enter_overlay(layers: list[int]) -> None:
    """The working directory is the sandbox's folder. `layers` are descriptors, the uppermost first."""
    for name in ("upper", "work", "root"):
        os.mkdir(name)
    lower = ":".join(f"/proc/self/fd/{fd}" for fd in layers)
    # `volatile` spares a flush of the whole disk at the end. These files do not outlive the sandbox anyway.
    options = f"lowerdir={lower},upperdir=upper,workdir=work,userxattr,index=off,volatile"
    try:
        kernel.call("mount", "overlay", "root", "overlay", NODEV, options)
    except OSError as error:
        raise OSError(
            error.errno,
            f"no overlay can be mounted in the state directory ({error.strerror}). "
            "Set SANDBOX_STATE_DIR to a directory on ext4, XFS or Btrfs",
        ) from None
    for fd in layers:
        os.close(fd)
    os.chdir("root")
    kernel.pivot_root()
    kernel.detach_old_root()


def write_files(files: dict[str, bytes]) -> None:
    for path, content in files.items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if os.path.lexists(path):
            os.unlink(path)
        with open(path, "xb") as file:
            file.write(content)


def make_directories(spec: "Spec", user: "Account") -> None:
    for path in ("/dev", "/proc", "/sys"):
        if os.path.islink(path) or os.path.isfile(path):
            os.unlink(path)
        os.makedirs(path, exist_ok=True)
    workdir = spec["workdir"]
    if not os.path.lexists(workdir):
        os.makedirs(workdir)
        os.chown(workdir, user.uid, user.gid)


def mount_all(spec: "Spec", sources: dict[str, int], user: "Account") -> None:
    # These are cloned before anything of the host is attached, or a link could have one repeat the workspace
    # without the mounts that protect paths in it.
    for kind, target, detail in spec["mounts"]:
        if kind == "image":
            _make_mount_point(target, is_directory=True)
            sources[target] = kernel.clone_mount(target, RDONLY if detail == "read_only" else 0)
    _mount_dev(sources)
    if "/sys" in sources:
        kernel.attach(sources["/sys"], "/sys")
    for target in spec["own_mounts"]:
        _attach(sources[target], target)

    places = {}
    for kind, target, detail in spec["mounts"]:
        _make_mount_point(target, is_directory=_needs_directory(kind, sources.get(target)))
        places[target] = os.path.realpath(target)
        _mount(kind, target, detail, sources, user)
        _require_in_place(target, places[target])
    for target, place in places.items():
        _require_in_place(target, place)
    for link, target in spec["links"].items():
        if not os.path.lexists(link):
            os.makedirs(os.path.dirname(link), exist_ok=True)
            os.symlink(target, link)

    proc = sources.pop("/proc")
    for fd in sources.values():
        os.close(fd)
    _mount_proc(proc)
    os.unlink(_EMPTY_FILE)
    if not spec["has_writable_root"]:
        kernel.make_read_only("/dev")
        kernel.make_read_only("/")


def _require_in_place(target: str, place: str) -> None:
    """If a mount covered a link on the way to itself, the mounts that protect paths in it would land elsewhere.

    So they would if it lay on the root, where only `/..` leads into it.
    """
    if place == "/" or os.path.realpath(target) != place:
        raise RefusalError(f"a link in the image leads the mount of {target} astray. Set container.workdir")


def _needs_directory(kind: str, source: int | None) -> bool:
    if kind in ("writable", "read_only") and source is not None:
        return stat.S_ISDIR(os.fstat(source).st_mode)
    return kind != "masked_file"


def _make_mount_point(target: str, *, is_directory: bool) -> None:
    if os.path.exists(target):
        return
    place = os.path.realpath(target)
    os.makedirs(place if is_directory else os.path.dirname(place), exist_ok=True)
    if not is_directory:
        os.close(os.open(place, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644))


def _attach(source: int, target: str) -> None:
    _make_mount_point(target, is_directory=stat.S_ISDIR(os.fstat(source).st_mode))
    kernel.attach(source, target)


def _bind(path: str, target: str, attributes: int) -> None:
    mount = kernel.clone_mount(path, attributes)
    kernel.attach(mount, target)
    os.close(mount)


def _mount(kind: str, target: str, detail: str, sources: dict[str, int], user: "Account") -> None:
    # As a mount of its own, a directory of the image stays writable when the root becomes read-only.
    if kind in ("writable", "read_only", "image"):
        kernel.attach(sources[target], target)
    elif kind == "masked_file":
        _bind(_EMPTY_FILE, target, RDONLY)
    elif kind == "masked_directory":
        kernel.call("mount", "tmpfs", target, "tmpfs", RDONLY | NOSUID | NODEV, "mode=755")
    elif kind == "scratch":
        kernel.call("mount", "tmpfs", target, "tmpfs", NOSUID | NODEV, f"{detail},uid={user.uid},gid={user.gid}")
    else:
        raise RefusalError(f"{kind!r} is no kind of mount")


def _mount_dev(sources: dict[str, int]) -> None:
    kernel.call("mount", "tmpfs", "/dev", "tmpfs", NOSUID, "mode=755,size=64m")
    for name in _DEVICES:
        _attach(sources[f"/dev/{name}"], f"/dev/{name}")
    for name in ("pts", "mqueue", "shm"):
        os.mkdir(f"/dev/{name}")
    # A new instance holds none of the user's own terminals.
    options = "newinstance,ptmxmode=0666,mode=620"
    try:
        kernel.call("mount", "devpts", "/dev/pts", "devpts", NOSUID | NOEXEC, f"{options},gid={_TTY_GROUP}")
    except OSError:  # Without subordinate ids there is no such group.
        kernel.call("mount", "devpts", "/dev/pts", "devpts", NOSUID | NOEXEC, options)
    kernel.call("mount", "mqueue", "/dev/mqueue", "mqueue", NOSUID | NODEV | NOEXEC, "")
    os.symlink("pts/ptmx", "/dev/ptmx")
    os.symlink("/proc/self/fd", "/dev/fd")
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        os.symlink(f"/proc/self/fd/{fd}", f"/dev/{name}")
    os.close(os.open(_EMPTY_FILE, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444))


def _mount_proc(proc: int) -> None:
    kernel.attach(proc, "/proc")
    os.close(proc)
    for name in _READ_ONLY_IN_PROC:
        if os.path.exists(f"/proc/{name}"):
            _bind(f"/proc/{name}", f"/proc/{name}", RDONLY)
    for name in _MASKED_IN_PROC:
        if os.path.exists(f"/proc/{name}"):
            _bind("/dev/null", f"/proc/{name}", RDONLY)

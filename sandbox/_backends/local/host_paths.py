"""What a confined command may read of the host: programs and their libraries, and no credentials.

Everything is granted by name. Listing what to leave out would miss the next tool's token file.
"""

import errno
import fnmatch
import functools
import itertools
import os
import re
import stat
import sys
from collections.abc import Iterator
from typing import NamedTuple

from ..._base.places import PACKAGE, is_within
from ..._base.real_paths import quick_realpath
from ..._git.disk import Disk
from ..._programs.interpreter import INTERPRETER
from ..._trees.watch import Stamp, settled_stamp
from ..plan import Plan, crosses_link_in

# On most systems these are links into /usr.
TOP_LEVEL = ("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
_PREFIX_PARTS = ("bin", "sbin", "lib", "lib32", "lib64", "libx32", "libexec", "include", "share")
_SYSTEM = (
    *(f"{prefix}/{part}" for prefix in ("/usr", "/usr/local") for part in _PREFIX_PARTS),
    "/nix/store",
    "/sys/devices/system/cpu",
    *(f"/etc/{name}" for name in ("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "maven/m2.conf", "maven/logging")),
    *(f"/etc/pki/{name}" for name in ("ca-trust", "tls/certs", "tls/cert.pem", "tls/openssl.cnf", "java")),
)
# Patterns for the entries of /etc that programs need, and that hold no credentials.
_ETC = (
    "alternatives", "ca-certificates", "crypto-policies", "debian_version", "fonts", "gai.conf", "group", "host.conf",
    "hosts", "inputrc", "java*", "ld.so.*", "ld-musl-*", "locale.alias", "localtime", "magic", "mime.types",
    "nsswitch.conf", "os-release", "passwd", "perl", "protocols", "python3*", "resolv.conf", "services", "shells",
    "terminfo", "timezone", "vim",
)  # fmt: skip
# What an installation keeps beside its `bin`. See `_beside_bin` for `share` and `src`.
_BESIDE_BIN = ("lib", "lib64", "libexec", "include", "pyvenv.cfg", "pkg", "go.env", "VERSION", "Cellar", "opt")


class _VersionManager(NamedTuple):
    variable: str  # It names the manager's directory.
    default: str
    parts: tuple[str, ...]  # Those that hold programs. The empty name is the whole directory.


_VERSION_MANAGERS = (
    _VersionManager("PYENV_ROOT", "~/.pyenv", ("bin", "libexec", "plugins", "pyenv.d", "shims", "version", "versions")),
    _VersionManager("RUSTUP_HOME", "~/.rustup", ("settings.toml", "toolchains", "update-hashes", "downloads", "tmp")),
    _VersionManager("UV_PYTHON_INSTALL_DIR", "~/.local/share/uv/python", ("",)),
)
# The absolute path in a script's `#!` line, or in a line that starts with `exec`.
_STARTED_PROGRAM = re.compile(rb"""(?m)^(?:#! ?|\s*exec +["']?)(/[^\s"'$`]+)""")
_MAX_CHAIN = 11  # Of links and wrapper scripts behind one program, which may form a circle.
_MAX_WRAPPER_BYTES = 4096  # A longer script is a program in its own right.
_MAX_PROGRAMS = 500  # To keep the start quick, links are followed only in small directories such as ~/.local/bin.
_REMEMBERED_PROGRAMS = 8 * _MAX_PROGRAMS


def toolchain_variables(plan: Plan) -> dict[str, str]:
    """Version managers look under HOME, which is private inside. These variables lead them to the host's."""
    if not plan.policy.filesystem.confine:
        return {}
    return {manager.variable: root for manager, root in _installed_managers()}


def own_python() -> tuple[str, ...]:
    """What the supervisor needs to start."""
    paths = [INTERPRETER]
    for prefix in {sys.base_prefix, os.path.dirname(os.path.dirname(INTERPRETER))}:
        paths += (f"{prefix}/lib", f"{prefix}/lib64")
    return tuple(paths)


def readable_paths(plan: Plan, also: tuple[str, ...] = ()) -> list[str]:
    """Existing paths, none below another, by the names that programs use for them."""
    home = os.path.realpath(os.path.expanduser("~"))
    candidates = {os.path.normpath(path) for path in (*_candidates(plan, home), *also)}
    granted: list[str] = []
    # Sorted by components, each directory is followed directly by all that lies below it.
    for path in sorted(candidates, key=lambda path: path.split("/")):
        if granted and is_within(path, granted[-1]):
            continue
        if os.path.exists(path) and _is_safe_to_grant(path, plan, home):
            granted.append(path)
    plan.require_secret_files_outside(granted)
    return granted


def _is_safe_to_grant(path: str, plan: Plan, home: str) -> bool:
    real = quick_realpath(path)
    # A directory above the home or the workspace holds far more than programs.
    if is_within(home, real) or is_within(plan.origin or plan.workspace, real):
        return False
    if plan.can_write(real):
        return False
    # A command could aim a link of its own at any secret, and have that granted at the next start.
    has_no_link = real == path
    return has_no_link or not crosses_link_in(path, plan.changeable)


def _candidates(plan: Plan, home: str) -> list[str]:
    candidates = [path for path in TOP_LEVEL if not os.path.islink(path)]
    candidates += _SYSTEM
    candidates += _needed_in_etc(_list_directory("/etc"))
    if plan.lends_python:
        from ..kit import library_folders

        candidates += (*own_python(), *library_folders(), str(PACKAGE))
    for manager, root in _installed_managers():
        candidates += [os.path.join(root, part) for part in manager.parts]
    for directory in {os.path.normpath(entry) for entry in os.environ.get("PATH", "").split(":")}:
        # What lies where commands write must never decide what else they may read.
        if os.path.isabs(directory) and not plan.can_write(quick_realpath(directory)):
            candidates += _toolchain(directory, home)
    return candidates


def _needed_in_etc(names: list[str]) -> list[str]:
    needed = [name for name in names if name in _ETC]
    for pattern in _ETC:
        if "*" in pattern:
            needed += fnmatch.filter(names, pattern)
    return [f"/etc/{name}" for name in needed]


def _installed_managers() -> Iterator[tuple[_VersionManager, str]]:
    """Each with its directory."""
    for manager in _VERSION_MANAGERS:
        root = os.environ.get(manager.variable) or os.path.expanduser(manager.default)
        if os.path.isdir(root):
            yield manager, os.path.abspath(root)


def _is_system_directory(directory: str) -> bool:
    return directory in TOP_LEVEL or directory in _SYSTEM


def _toolchain(directory: str, home: str) -> Iterator[str]:
    """A directory on PATH, and the installations that its programs belong to."""
    program_directories = {directory}
    # A version manager has hundreds of wrappers that all start the same program, which is followed only once.
    for first_step in {_next_in_chain(program) for program in _programs_to_follow(directory)}:
        for target in _programs_in_chain(first_step):
            parent = os.path.dirname(target)
            if os.path.basename(parent) == "bin":
                program_directories.add(parent)
            yield _installation(target, home)
    for each in program_directories:
        if not _is_system_directory(each):
            yield each
            yield from _beside_bin(each, home)


def _programs_to_follow(directory: str) -> list[str]:
    """The distribution's own programs need nothing beyond `_SYSTEM`. Those in /usr/local may lead anywhere."""
    if _is_system_directory(directory) and not directory.startswith("/usr/local/"):
        return []
    names = _list_directory(directory)
    if len(names) > _MAX_PROGRAMS:
        return []
    return [f"{directory}/{name}" for name in names]


def _beside_bin(directory: str, home: str) -> list[str]:
    """The libraries and data of the installation whose `bin` this is."""
    prefix, name = os.path.split(directory)
    if name != "bin" or quick_realpath(prefix) in (home, "/"):
        return []  # ~/lib, beside ~/bin, may hold anything.
    parts = list(_BESIDE_BIN)
    if os.path.exists(f"{prefix}/go.env"):
        parts.append("src")  # This is Go's standard library. Elsewhere it may be the user's projects.
    if os.path.basename(prefix) != ".local":
        parts.append("share")  # ~/.local/share holds keyrings.
    return [f"{prefix}/{part}" for part in parts]


def _programs_in_chain(first_step: tuple[str, ...]) -> list[str]:
    """These programs and all that they lead to by links and wrapper scripts, outside the system's directories."""
    chain = list(first_step)
    for path in itertools.islice(chain, _MAX_CHAIN):  # The list grows as it is read.
        chain += _next_in_chain(path)
    targets = [path for path in chain[:_MAX_CHAIN] if not _is_system_directory(os.path.dirname(path))]
    return [path for path in targets if os.path.isfile(path) and os.access(path, os.X_OK)]


def _next_in_chain(path: str) -> tuple[str, ...]:
    """A link's target, or the programs that a wrapper script starts."""
    try:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            target = os.path.join(os.path.dirname(path), os.readlink(path))
            return (os.path.normpath(target),)
        if status.st_size >= _MAX_WRAPPER_BYTES:
            return ()
        if stamp := settled_stamp(status):
            return _started_by_unchanged(path, status.st_dev, stamp)
        return _started_by(path)
    except OSError:
        return ()


@functools.lru_cache(maxsize=_REMEMBERED_PROGRAMS)
def _started_by_unchanged(path: str, device: int, stamp: Stamp) -> tuple[str, ...]:
    """A file is read again once its stamp has changed, which no write can avoid. A failure is not remembered."""
    return _started_by(path)


def _started_by(path: str) -> tuple[str, ...]:
    script = Disk().read(path)
    if script is None:
        raise OSError(errno.EIO, "It cannot be read.", path)
    if not script.startswith(b"#!"):
        return ()
    return tuple(os.path.normpath(os.fsdecode(each)) for each in _STARTED_PROGRAM.findall(script))


def _installation(program: str, home: str) -> str:
    """What to grant for a program: its directory where programs get installed, and elsewhere only itself.

    Beside a script of the user's own, there may be anything.
    """
    if "/node_modules/" in program:
        return program.partition("/node_modules/")[0] + "/node_modules"
    directory = os.path.dirname(program)
    if os.path.basename(directory) == "bin":
        return program  # `_toolchain` grants that directory, with what lies beside it.
    prefixes = ("/opt/", "/usr/local/", f"{home}/.local/share/", f"{home}/.local/lib/", f"{home}/.local/opt/")
    if directory.startswith(prefixes):
        return directory
    return program


def _list_directory(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:
        return []

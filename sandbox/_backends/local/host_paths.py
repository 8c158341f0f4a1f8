"""What a confined command may read of the host: programs and their libraries, and no credentials.

Everything is granted by name. Listing what to leave out would miss the next tool's token file.
"""

import itertools
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase

from ..._base.places import PACKAGE, is_within
from ..._git.disk import Disk
from ..plan import Plan, crosses_link_in
from .process import INTERPRETER

TOP_LEVEL = ("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
_PREFIX_PARTS = ("bin", "sbin", "lib", "lib32", "lib64", "libx32", "libexec", "include", "share")
_SYSTEM = (
    *(f"{prefix}/{part}" for prefix in ("/usr", "/usr/local") for part in _PREFIX_PARTS),
    "/nix/store",
    "/sys/devices/system/cpu",
    *(f"/etc/{name}" for name in ("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "maven/m2.conf", "maven/logging")),
    *(f"/etc/pki/{name}" for name in ("ca-trust", "tls/certs", "tls/cert.pem", "tls/openssl.cnf", "java")),
)
_ETC = (
    "alternatives", "ca-certificates", "crypto-policies", "debian_version", "fonts", "gai.conf", "group", "host.conf",
    "hosts", "inputrc", "java*", "ld.so.*", "ld-musl-*", "locale.alias", "localtime", "magic", "mime.types",
    "nsswitch.conf", "os-release", "passwd", "perl", "protocols", "python3*", "resolv.conf", "services", "shells",
    "terminfo", "timezone", "vim",
)  # fmt: skip
# Beside a `bin` on PATH. `share` is missing since ~/.local/share holds keyrings; it is added for other prefixes.
_BESIDE_BIN = ("lib", "lib64", "libexec", "include", "pyvenv.cfg", "pkg", "src", "go.env", "VERSION", "Cellar", "opt")
# Version managers: the variable that moves each, its usual place, and the parts that hold programs.
_MANAGERS = (
    ("PYENV_ROOT", "~/.pyenv", ("bin", "libexec", "plugins", "pyenv.d", "shims", "version", "versions")),
    ("RUSTUP_HOME", "~/.rustup", ("settings.toml", "toolchains", "update-hashes", "downloads", "tmp")),
    ("UV_PYTHON_INSTALL_DIR", "~/.local/share/uv/python", ("",)),
)
_STARTS = re.compile(rb"""(?m)^(?:#! ?|\s*exec +["']?)(/[^\s"'$`]+)""")
_MAX_STEPS, _MAX_SHIM_BYTES = 12, 4096
_MAX_PROGRAMS = 500  # links are followed only in small directories, such as ~/.local/bin


def toolchain_variables(plan: Plan) -> dict[str, str]:
    """Managers look under HOME, which is private inside."""
    return {variable: root for variable, root, _ in _managers()} if plan.policy.filesystem.confine else {}


def own_python() -> tuple[str, ...]:
    prefixes = {sys.base_prefix, os.path.dirname(os.path.dirname(INTERPRETER))}
    return (INTERPRETER, *(f"{prefix}/{part}" for prefix in prefixes for part in ("lib", "lib64")))


def readable_paths(plan: Plan, also: tuple[str, ...] = ()) -> list[str]:
    """Existing paths, none below another, by the names that programs use for them."""
    home = os.path.realpath(os.path.expanduser("~"))
    etc = [f"/etc/{name}" for name in _names("/etc") if any(fnmatchcase(name, pattern) for pattern in _ETC)]
    candidates = [*(path for path in TOP_LEVEL if not os.path.islink(path)), *_SYSTEM, *etc, *also]
    if plan.lends_python:
        from ..kit import library_folders

        candidates += (*own_python(), *library_folders(), str(PACKAGE))
    candidates += [os.path.join(root, part) for _, root, parts in _managers() for part in parts]
    for directory in os.environ.get("PATH", "").split(":"):
        directory = os.path.normpath(directory)
        is_system = directory in TOP_LEVEL or directory in _SYSTEM
        # What lies where commands write must never decide what else they may read.
        if os.path.isabs(directory) and not plan.can_write(os.path.realpath(directory)):
            candidates += _toolchain(directory, home, is_system)
    granted: list[str] = []
    for path in sorted({os.path.normpath(path) for path in candidates}, key=lambda path: path.split("/")):
        if (granted and is_within(path, granted[-1])) or not os.path.exists(path):
            continue
        real = os.path.realpath(path)
        holds_too_much = is_within(home, real) or is_within(plan.origin or plan.workspace, real)
        if not (holds_too_much or plan.can_write(real) or crosses_link_in(path, plan.changeable)):
            granted.append(path)
    return granted


def _managers() -> Iterator[tuple[str, str, tuple[str, ...]]]:
    for variable, usual, parts in _MANAGERS:
        if os.path.isdir(root := os.environ.get(variable) or os.path.expanduser(usual)):
            yield variable, os.path.abspath(root), parts


def _toolchain(directory: str, home: str, is_system: bool) -> Iterator[str]:
    """A directory of programs, the installations that its links lead to, and a virtual environment's interpreter."""
    homes = set() if is_system else {directory}
    if (not is_system or directory.startswith("/usr/local/")) and len(names := _names(directory)) <= _MAX_PROGRAMS:
        for path in (each for name in names for each in _leads_to(f"{directory}/{name}")):
            if os.path.basename(os.path.dirname(path)) == "bin":
                homes.add(os.path.dirname(path))
            yield _installation(path, home)
    for each in homes.difference(TOP_LEVEL, _SYSTEM):
        yield each
        prefix, name = os.path.split(each)
        if name == "bin" and os.path.realpath(prefix) not in (home, "/"):
            yield from (
                f"{prefix}/{part}" for part in _BESIDE_BIN if part != "src" or os.path.exists(f"{prefix}/go.env")
            )
            if os.path.basename(prefix) != ".local":
                yield f"{prefix}/share"


def _leads_to(program: str) -> Iterator[str]:
    """The programs behind this one, through links and through the first and `exec` lines of short scripts."""
    pending = [program]
    for path in itertools.islice(pending, _MAX_STEPS):  # it grows as it is read
        with suppress(OSError):
            if stat.S_ISLNK((status := os.lstat(path)).st_mode):
                pending.append(os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path))))
            elif status.st_size < _MAX_SHIM_BYTES and (text := Disk().read(path) or b"").startswith(b"#!"):
                pending += [os.path.normpath(os.fsdecode(each)) for each in _STARTS.findall(text)]
    programs = (path for path in pending[1:_MAX_STEPS] if os.path.dirname(path) not in (*TOP_LEVEL, *_SYSTEM))
    return (path for path in programs if os.path.isfile(path) and os.access(path, os.X_OK))


def _installation(program: str, home: str) -> str:
    """Its whole folder only where programs are installed: beside a script of the user's own, there may be anything."""
    if "/node_modules/" in program:
        return program.partition("/node_modules/")[0] + "/node_modules"
    folder = os.path.dirname(program)
    places = ("/opt", "/usr/local", *(f"{home}/.local/{name}" for name in ("share", "lib", "opt")))
    is_installed = any(folder.startswith(f"{place}/") for place in places) and os.path.basename(folder) != "bin"
    return folder if is_installed else program


def _names(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:
        return []

"""The supervisor's start: read the host's settings, confine this process, and serve."""

import marshal
import os
import resource

from . import checks, frames, keeper, kernel, landlock, limits, locales, processes, seccomp
from .doors import Allowed, Doors
from .loop import Supervisor
from .mediator import Mediator

_MAX_APPENDIX_BYTES = 4 << 20  # a system's bundle of certificates has about 200 KiB

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypedDict

    class Settings(TypedDict, total=False):
        environment: dict[bytes, bytes]
        container: bool  # add the image's environment
        expected: checks.Expected
        copies: dict[str, str]  # directories in memory, and what to fill each with
        bashrc: bool
        waiting_shell: bool
        workdir: str  # the image's own, which must be there
        umask: int
        keeper: bool  # nothing else would end what the supervisor leaves
        private_directory: str  # made at the start, removed at the end
        directories: list[str]
        files: dict[str, bytes]
        appendices: dict[str, list[str]]  # for some of `files`, paths here of which the first readable is added
        links: dict[str, str]
        zone: tuple[str, str]  # the host's, by name and as a rule for images that have no such name
        locale: dict[bytes, bytes]  # the host's variables for it, which may name one that is not installed
        cgroup: bool  # watch its limits
        witnesses: list[str]  # paths whose modification times go into READY
        doors: tuple[int, Allowed]  # the proxy's port, and the names that it allows
        max_processes: int
        memory_share: float  # of the machine's, where no cgroup limits it
        bounded: list[str]  # the scratch places that have a size
        seccomp: bool
        network: bool
        landlock: tuple[int, list[str], list[str]]  # the ABI, and the readable and writable paths
        connectable: list[str]  # the only paths in which the host's sockets may be used
        close_abstract_sockets: bool
        die_with_parent: bool
        user: tuple[int, int]  # to become, under Landlock


def main() -> None:
    kernel.shield()
    stream = os.dup(0), os.dup(1)
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1):
        os.dup2(null, fd)
    os.close(null)
    if (settings := _read_settings(stream[0])) is None:
        return
    private = settings.get("private_directory")
    if private:
        os.mkdir(private, 0o700)
    mediator = _mediator(settings)
    terminals = keeper.fork_supervisor(stream[0], private, mediator) if settings.get("keeper") else None
    try:
        if problem := checks.broken_promise(settings.get("expected", {})):
            raise SystemExit(problem)
        supervisor = Supervisor(stream, _environment(settings), terminals)
        _prepare(settings, supervisor)
        listener = _confine(settings, is_mediated=mediator is not None)
        if terminals and listener is not None:
            keeper.hand_over(terminals, listener)
        if settings.get("bashrc"):
            supervisor.take_exports()
        if settings.get("waiting_shell"):
            supervisor.keep_a_shell_waiting()
    except OSError as error:
        raise SystemExit(f"the supervisor could not be set up: {error}") from None
    supervisor.run(b"".join(frames.NUMBER.pack(_modified(path)) for path in settings.get("witnesses", ())))
    os._exit(0)


def _read_settings(stream: int) -> "Settings | None":
    """The host sends nothing more until it has seen READY."""
    decoder = frames.Decoder(1 << 30)
    while data := os.read(stream, frames.CHUNK):
        for _, _, payload in decoder.feed(data):
            settings: Settings = marshal.loads(payload)
            return settings
    return None


def _environment(settings: "Settings") -> dict[bytes, bytes]:
    image = dict(os.environb) if settings.get("container") else {}
    for name in (b"BASH_ENV", b"ENV", b"LC_CTYPE"):  # start-up files, and what Python set for itself
        image.pop(name, None)
    environment = image | settings["environment"] | locales.replacements(settings.get("locale", {}), image)
    if "zone" in settings:
        zone, rule = settings["zone"]
        environment[b"TZ"] = (zone if os.path.isfile(f"/usr/share/zoneinfo/{zone}") else rule).encode()
    return environment


def _prepare(settings: "Settings", supervisor: Supervisor) -> None:
    for directory, source in settings.get("copies", {}).items():
        _copy_into(directory, source)
    if "workdir" in settings and not os.access(settings["workdir"], os.R_OK | os.X_OK):
        raise SystemExit(f"user {os.getuid()} cannot read {settings['workdir']}. Check container.workdir and .user")
    if "umask" in settings:
        os.umask(settings["umask"])
    for directory in settings.get("directories", ()):
        os.makedirs(directory, 0o700, exist_ok=True)
    for path, content in settings.get("files", {}).items():
        with open(path, "wb") as file:
            file.write(content)
    for path, candidates in settings.get("appendices", {}).items():
        _append_first_readable(path, candidates)
    for path, target in settings.get("links", {}).items():
        if not os.path.lexists(path):
            os.symlink(target, path)
    if "doors" in settings:
        supervisor.doors = Doors(*settings["doors"])
    if settings.get("container") or settings.get("cgroup"):
        supervisor.watch_limits(settings.get("max_processes"))
        processes.choose_how_to_find_orphans()
    supervisor.limits = limits.Limits(settings.get("memory_share"), settings.get("bounded", []))
    if "memory_share" in settings:
        supervisor.watch_memory()
        limits.leave_processes_to_the_host()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 8192 if hard == resource.RLIM_INFINITY else min(hard, 8192)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the host's crash handler would run on a command's behalf


def _copy_into(directory: str, source: str) -> None:
    """What is there already is a mount, or leads to one, and is left alone."""
    pending = [(directory, source)] if os.access(source, os.R_OK | os.X_OK) else []
    while pending:
        directory, source = pending.pop()
        for entry in os.scandir(source):
            target = f"{directory}/{entry.name}"
            if os.path.lexists(target):
                continue
            if entry.is_symlink():
                os.symlink(os.readlink(entry), target)
            elif entry.is_dir() and os.access(entry, os.R_OK | os.X_OK):
                os.mkdir(target)
                pending.append((target, entry.path))
            elif entry.is_file() and os.access(entry, os.R_OK):
                with open(entry, "rb") as original, open(target, "xb") as copy:
                    while data := original.read(frames.CHUNK):
                        copy.write(data)
                os.chmod(target, entry.stat().st_mode & 0o777)


def _mediator(settings: "Settings") -> Mediator | None:
    if "landlock" not in settings:
        return None
    _, _, writable = settings["landlock"]
    return None if "/" in writable else Mediator(writable, settings.get("user"))


def _confine(settings: "Settings", *, is_mediated: bool) -> int | None:
    """Returns the filter's listener, if it has one."""
    if settings.get("die_with_parent"):
        kernel.die_with_parent()
    if not settings.get("seccomp"):
        return None
    kernel.forbid_new_privileges()
    abi = 0
    if "landlock" in settings:
        abi, readable, writable = settings["landlock"]
        landlock.restrict(abi, readable, writable, settings.get("connectable", []))
        if "user" in settings:
            _become(*settings["user"], settings)
        kernel.drop_capabilities()
    elif "connectable" in settings:
        landlock.close_named_sockets(settings["connectable"])
    if settings.get("close_abstract_sockets"):
        landlock.close_abstract_sockets()
    return seccomp.install(abi, settings.get("network", False), is_mediated)


def _become(uid: int, gid: int, settings: "Settings") -> None:
    for path in (settings["private_directory"], *settings["directories"], *settings["files"]):
        os.chown(path, uid, gid)
    os.setgroups([])
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    kernel.shield()  # a change of user resets it


def _append_first_readable(path: str, candidates: list[str]) -> None:
    for candidate in candidates:
        if os.path.isfile(candidate) and os.access(candidate, os.R_OK):
            with open(candidate, "rb") as source, open(path, "ab") as file:
                file.write(source.read(_MAX_APPENDIX_BYTES))
            return


def _modified(path: str) -> int:
    try:
        return os.lstat(path).st_mtime_ns
    except OSError:
        return -1

"""The supervisor's start: read the host's settings, confine this process, and serve."""

import marshal
import os
import resource
import socket
import stat

from . import checks, frames, kernel, landlock, limits, locales, processes, reaper, seccomp, users, watchdog
from .agent_socket import AgentSocket
from .loop import Supervisor
from .mediator import Mediator
from .proxy_ports import Allowed, ProxyPorts

_MAX_APPENDIX_BYTES = 4 << 20  # A system's bundle of certificates has about 200 KiB.
_OPEN_FILES = 8192  # Each command and each connection takes several descriptors.

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal, TypedDict

    from .execs import Execs

    class Settings(TypedDict, total=False):
        """The payload of the START frame. It comes from the host, and is trusted."""

        # The commands' environment.
        environment: dict[bytes, bytes]
        container: bool  # Start from the image's environment, and watch the container's cgroup.
        bashrc: bool  # Add what the image's .bashrc exports.
        machine: bool  # Commands get the image's variables and none of ours, and may kill their reapers.
        command_user: bytes  # The supervisor is root, and commands are this user unless they name another.
        unwatched: bool  # The host guards no files of its own, so commands go on while it is silent.
        waiting_shell: bool
        idle_seconds: float  # After this long with no command, the waiting shell and the idle reapers end.
        umask: int
        zone: tuple[str, str]  # The host's time zone by name, and as a rule for images that lack the name.
        locale: dict[bytes, bytes]  # The host's variables, which may name a locale that is not installed.

        # What to verify before any command runs.
        expected: checks.Expected
        workdir: str  # The image's own, which must be readable.
        report_times_of: list[str]  # The paths whose modification times go into READY.

        # What to create.
        private_directory: str  # It is removed at the end.
        copies: dict[str, str]  # Directories in memory, each with the directory to fill it from.
        directories: list[str]
        files: dict[str, bytes]
        appendices: dict[str, list[str]]  # For some of `files`, paths of which the first readable is added.
        links: dict[str, str]
        proxy_ports: tuple[int, Allowed]  # The arguments of `ProxyPorts`: the proxy's port, and the allow-list.
        ssh_agent: tuple[str, str]  # The arguments of `AgentSocket`.

        kept: tuple[bytes, float]  # The arguments of `Keeper`: its key, and how long it waits for a host.

        # Limits.
        cgroup: bool  # Watch the cgroup's counts of limits hit.
        max_processes: int
        memory_share: float  # Of the machine's memory, where no cgroup limits it.
        bounded: list[str]  # The scratch directories that have a size.

        # Confinement.
        watchdog: bool  # No PID namespace would end what the supervisor leaves.
        die_with_parent: bool
        seccomp: bool  # The settings below apply only with this one.
        network: bool
        landlock: tuple[int, list[str], list[str]]  # The ABI, the readable paths and the writable paths.
        connectable: list[str]  # The only paths in which the host's Unix sockets may be used.
        close_abstract_sockets: bool
        user: tuple[int, int]  # The user and group to become, under Landlock.
        execs: Literal["report", "decide"]  # Tell the host of each exec, or also wait for its answer.


class _ExecWatch:
    """Sets up `execs`, if the host has asked for it. Where that cannot be, the host is told why."""

    def __init__(self, settings: "Settings") -> None:
        self.execs: Execs | None = None
        self._obstacle: str | None = None
        if "execs" not in settings:
            return
        from . import execs  # Most sandboxes do without it, and nothing is out of reach yet.

        self._obstacle = execs.obstacle()
        if self._obstacle is None:
            self._loops_end, mediators_end = socket.socketpair()
            self.execs = execs.Execs(mediators_end, host_decides=settings["execs"] == "decide")

    def leave_to_watchdog(self) -> None:
        """Close this process's copy of the mediator's socket, so that the loop sees when the mediator ends."""
        if self.execs:
            self.execs.host.close()

    def connect(self, supervisor: Supervisor, *, has_listener: bool) -> None:
        if self._obstacle:
            supervisor.report_execs_unavailable(self._obstacle)
        elif self.execs and has_listener:
            supervisor.carry_exec_reports(self._loops_end)
        elif self.execs:
            supervisor.report_execs_unavailable("the kernel gives no seccomp listener, as inside another sandbox")


def main() -> None:
    """The order of the steps matters.

    The watchdog is forked before confinement, since it must stay outside. Files and ports are prepared before
    it too, while the supervisor still has the rights. The image's .bashrc is untrusted, so it runs after.
    """
    kernel.shield()
    stream = _take_stream()
    settings = _read_settings(stream[0])
    if settings is None:
        return
    private_directory = settings.get("private_directory")
    if private_directory:
        os.mkdir(private_directory, 0o700)
    exec_watch = _ExecWatch(settings)
    mediator = _mediator(settings, exec_watch.execs)
    watchdog_socket = None
    if settings.get("watchdog"):
        watchdog_socket = watchdog.fork_supervisor(stream[0], private_directory, mediator)
        exec_watch.leave_to_watchdog()
    try:
        problem = checks.first_problem(settings.get("expected", {}))
        if problem:
            raise SystemExit(problem)
        supervisor = Supervisor(stream, _environment(settings), watchdog_socket, settings.get("machine", False))
        supervisor.starter.default_user = _command_user(settings)
        supervisor.starter.idle_seconds = settings.get("idle_seconds")
        supervisor.commands.is_watched = not settings.get("unwatched")
        _prepare_files(settings)
        if "proxy_ports" in settings:
            supervisor.proxy_ports = ProxyPorts(*settings["proxy_ports"])
        _set_limits(settings, supervisor)
        listener = _confine(settings, watches_execs=exec_watch.execs is not None)
        if mediator and listener is not None:
            if watchdog_socket:
                watchdog.hand_over_listener(watchdog_socket, listener)
            else:
                mediator.start(listener, is_confined=True)
        exec_watch.connect(supervisor, has_listener=listener is not None)
        if "ssh_agent" in settings:  # Landlock would close a socket that was made before the confinement.
            supervisor.agent_socket = AgentSocket(*settings["ssh_agent"])
        if "kept" in settings:
            _keep(supervisor, *settings["kept"])
        if settings.get("bashrc"):
            supervisor.starter.load_bashrc()
        if settings.get("waiting_shell"):
            supervisor.starter.enable_waiting_shell()
    except OSError as error:
        raise SystemExit(f"the supervisor could not be set up: {error}") from None
    supervisor.run(_ready_payload(settings))
    os._exit(0)


def _ready_payload(settings: "Settings") -> bytes:
    times = [_modification_time(path) for path in settings.get("report_times_of", ())]
    return b"".join(frames.NUMBER.pack(each) for each in times)


def _keep(supervisor: Supervisor, key: bytes, linger_seconds: float) -> None:
    from .keeping import Keeper  # Only containers are kept, and there nothing is out of reach.

    keeper = Keeper(key, linger_seconds)

    def apply_settings(payload: bytes) -> bytes:
        """The confinement stays. A host that needs another does not take over."""
        settings: Settings = marshal.loads(payload)
        _, keeper.linger_seconds = settings["kept"]
        supervisor.starter.set_environment(_environment(settings))
        if supervisor.proxy_ports:
            _, allowed = settings["proxy_ports"]
            supervisor.proxy_ports.set_allowed(allowed)
        try:  # noqa: SIM105 - importing contextlib would slow every start
            _write_files(settings)
        except OSError:
            pass  # A command has put something in their way, which is no reason to end the others.
        return _ready_payload(settings)

    supervisor.keep(keeper, apply_settings)


def _take_stream() -> tuple[int, int]:
    """Move the host's stream from standard input and output to descriptors that no program inherits."""
    stream = (os.dup(0), os.dup(1))
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    os.close(null)
    return stream


def _read_settings(stream: int) -> "Settings | None":
    """None if the host has gone. No later frame is lost here: the host sends none before it has seen READY."""
    decoder = frames.Decoder(frames.MAX_TRUSTED_PAYLOAD)
    while data := os.read(stream, frames.CHUNK):
        for _, _, payload in decoder.feed(data):
            settings: Settings = marshal.loads(payload)
            return settings
    return None


def _command_user(settings: "Settings") -> bytes | None:
    user = settings.get("command_user")
    if user is not None and users.look_up(user) is None:
        raise SystemExit(f"the image has no user {os.fsdecode(user)!r}. Add it, or correct container.user")
    return user


def _image_variables(settings: "Settings") -> dict[bytes, bytes]:
    if not settings.get("container"):
        return {}
    image = dict(os.environb)
    if not settings.get("machine"):
        # The first two would run a start-up file before each command. Python set the third for itself.
        left_out = {b"BASH_ENV", b"ENV", b"LC_CTYPE"}
        return {name: value for name, value in image.items() if name not in left_out}
    if image.get(b"LC_CTYPE") == b"C.UTF-8":  # Python sets this where there is no locale.
        del image[b"LC_CTYPE"]
    if "command_user" in settings:
        image.pop(b"HOME", None)  # It is root's. Each command gets its own user's.
    return image


def _environment(settings: "Settings") -> dict[bytes, bytes]:
    image = _image_variables(settings)
    environment = image | settings["environment"]
    environment |= locales.replacements(settings.get("locale", {}), image)
    if "zone" in settings:
        name_of_zone, rule = settings["zone"]
        is_installed = os.path.isfile(f"/usr/share/zoneinfo/{name_of_zone}")
        environment[b"TZ"] = name_of_zone.encode() if is_installed else rule.encode()
    return environment


def _prepare_files(settings: "Settings") -> None:
    for directory, source in settings.get("copies", {}).items():
        _copy_into(directory, source)
    if "workdir" in settings and not _can_list(settings["workdir"]):
        raise SystemExit(f"user {os.getuid()} cannot read {settings['workdir']}. Check container.workdir and .user")
    if "umask" in settings:
        os.umask(settings["umask"])
    _write_files(settings)


def _write_files(settings: "Settings") -> None:
    for directory in settings.get("directories", ()):
        os.makedirs(directory, 0o755 if "command_user" in settings else 0o700, exist_ok=True)
    for path, content in settings.get("files", {}).items():
        with open(path, "wb") as file:
            file.write(content)
    for path, candidates in settings.get("appendices", {}).items():
        _append_first_readable(path, candidates)
    for path, target in settings.get("links", {}).items():
        if not os.path.lexists(path):
            os.symlink(target, path)


def _can_list(directory: str) -> bool:
    return os.access(directory, os.R_OK | os.X_OK)


def _copy_into(directory: str, source: str) -> None:
    """Copy what is readable. An entry that exists already is a mount, or leads to one, and is left alone."""
    if not _can_list(source):
        return
    pending = [(directory, source)]
    while pending:
        directory, source = pending.pop()
        for entry in os.scandir(source):
            target = f"{directory}/{entry.name}"
            if os.path.lexists(target):
                continue
            if entry.is_symlink():
                os.symlink(os.readlink(entry), target)
            elif entry.is_dir() and _can_list(entry.path):
                os.mkdir(target)
                pending.append((target, entry.path))
            elif entry.is_file() and os.access(entry, os.R_OK):
                with open(entry, "rb") as original, open(target, "xb") as copy:
                    while data := original.read(frames.CHUNK):
                        copy.write(data)
                os.chmod(target, entry.stat().st_mode & 0o777)


def _append_first_readable(path: str, candidates: list[str]) -> None:
    for candidate in candidates:
        if os.path.isfile(candidate) and os.access(candidate, os.R_OK):
            with open(candidate, "rb") as source, open(path, "ab") as file:
                file.write(source.read(_MAX_APPENDIX_BYTES))
            return


def _set_limits(settings: "Settings", supervisor: Supervisor) -> None:
    commands = supervisor.commands
    if settings.get("container") or settings.get("cgroup"):
        commands.watch_cgroup(settings.get("max_processes"))
        processes.choose_how_to_find_orphans()
    commands.limits = limits.Limits(settings.get("memory_share"), settings.get("bounded", []))
    if "memory_share" in settings:
        commands.watch_memory()
        limits.halve_process_limit()

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    reaper.open_files_limit = (soft, hard)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    # A core dump would have the host's crash handler run, outside the sandbox, on a command's data.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _paths_to_mediate(settings: "Settings") -> list[str] | None:
    """The writable paths, if it is Landlock, and no mount, that keeps commands from writing elsewhere."""
    if "landlock" not in settings:
        return None
    _, _, writable = settings["landlock"]
    if "/" in writable:
        return None
    return writable


def _mediator(settings: "Settings", execs: "Execs | None") -> Mediator | None:
    writable = _paths_to_mediate(settings)
    if writable is None and execs is None:
        return None
    return Mediator(writable or [], settings.get("user"), execs)


def _confine(settings: "Settings", *, watches_execs: bool) -> int | None:
    """Restrict this process, and so all that it starts. Returns the seccomp listener, if there is one."""
    if settings.get("die_with_parent"):
        kernel.die_with_parent()
    if not settings.get("seccomp"):
        return None
    kernel.forbid_new_privileges()  # Landlock and seccomp both require it.
    abi = 0
    if "landlock" in settings:
        abi, readable, writable = settings["landlock"]
        landlock.restrict(abi, readable, writable, settings.get("connectable", []))
        if "user" in settings:
            _become_user(settings)  # This needs the capabilities that are dropped next.
        kernel.drop_capabilities()
    elif "connectable" in settings:
        landlock.close_named_sockets(settings["connectable"])
    if settings.get("close_abstract_sockets"):
        landlock.close_abstract_sockets()
    # The filter comes last, since it refuses some of the calls above.
    is_mediated = _paths_to_mediate(settings) is not None
    # In a machine, root can join any group, and an image or a Compose file can name any for its user. So a command
    # could leave a set-group-ID program of that group on the host.
    set_id_bits = stat.S_ISUID
    if settings.get("machine"):
        set_id_bits |= stat.S_ISGID
    return seccomp.install(abi, settings.get("network", False), is_mediated, watches_execs, set_id_bits)


def _become_user(settings: "Settings") -> None:
    uid, gid = settings["user"]
    for path in (settings["private_directory"], *settings["directories"], *settings["files"]):
        os.chown(path, uid, gid)
    os.setgroups([])
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    kernel.shield()  # A change of user resets the flag that keeps tracers out.


def _modification_time(path: str) -> int:
    """In nanoseconds. For a missing path it is -1, which the host takes for a mismatch."""
    try:
        return os.lstat(path).st_mtime_ns
    except OSError:
        return -1

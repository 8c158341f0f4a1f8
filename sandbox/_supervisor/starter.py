"""Starts commands. It owns the idle reapers and the waiting shell, which keep forks off a command's path."""

import os
import signal
import socket
import time

from . import exports, frames, kernel, processes, reaper, tags, users, waiting, watchdog
from .channels import Command, resize_terminal
from .reaper import Program, Reaper
from .waiting import WaitingShell

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_MAX_IDLE_REAPERS = 4  # Or as many as there are commands running, if those are more.
_MAX_ARGUMENT = 120_000  # Linux takes 128 KiB in one argument.
# Starting the next shell takes the processor from a host that is just reading the last result. So it is
# put off for a moment, unless commands follow each other so closely that the shell would be late.
_SHELL_DELAY_SECONDS = 0.005
_CLOSE_SUCCESSION_SECONDS = 4 * _SHELL_DELAY_SECONDS
# The commands' own PATH is not searched for a shell, since it may lead into the workspace.
_SYSTEM_PATH = {b"PATH": b"/bin:/usr/bin:/usr/local/bin:/run/current-system/sw/bin"}


class Request:
    """The payload of a SPAWN or SERVE frame."""

    def __init__(
        self,
        command: bytes | list[bytes] | None,
        cwd: bytes,
        variables: dict[bytes, bytes],
        timeout: float | None,
        has_input: bool,
        terminal_size: tuple[int, int] | None,
        stop_mark: bytes = b"",
        tag: int | None = None,
        user: bytes | None = None,
    ) -> None:
        self.command = command  # A script, a list of arguments, or None for an interactive shell.
        self.cwd = cwd
        self.variables = variables
        self.timeout = timeout
        self.has_input = has_input
        self.terminal_size = terminal_size
        self.stop_mark = stop_mark  # See `job_control`.
        self.tag = tags.NONE if tag is None else tag
        self.user = user  # See `users`.

    def script_for_waiting_shell(self) -> bytes | None:
        """A waiting shell has pipes, so it suits only a script that needs no terminal, and no other user."""
        if isinstance(self.command, bytes) and not self.terminal_size and self.user is None:
            return self.command
        return None


class _Stdio:
    """Both ends of a new command's standard input, output and error."""

    def __init__(self, sources: dict[int, int], sink: int | None, theirs: list[int]) -> None:
        self.sources = sources  # As in `Channel`.
        self.sink = sink
        self.theirs = theirs  # These become the command's descriptors 0, 1 and 2.


class Starter:
    def __init__(
        self,
        environment: dict[bytes, bytes],
        watchdog_socket: socket.socket | None,
        outbox: bytearray,
        loop_descriptors: "Callable[[], list[int]]",
        is_machine: bool,
    ) -> None:
        self.is_machine = is_machine
        self.default_user: bytes | None = None
        self._environment = environment
        self._from_host = set(environment)
        self._watchdog = watchdog_socket
        self._outbox = outbox
        self._loop_descriptors = loop_descriptors
        self._null = os.open(os.devnull, os.O_RDONLY)
        self._idle: list[Reaper] = []
        self.watches_execs = False
        self.idle_seconds: float | None = None  # After this long with no command, the spare processes end.

        self._bash = reaper.find_program(b"bash", _SYSTEM_PATH)
        self._shell = [self._bash, b"--norc"] if self._bash else [b"/bin/sh"]
        if is_machine:
            self._shell = self._shell[:1]  # The image's start-up files apply, as under `docker run`.
        else:
            environment.setdefault(b"SHELL", self._shell[0])

        self._waiting: WaitingShell | None = None
        self._waiting_is_enabled = False
        self._waiting_is_proven = False  # A trial has shown that it works with this bash and kernel.
        self._next_context: waiting.Context | None = None  # That of the last script, as a guess at the next.
        self._last_command_ended = 0.0
        self._shell_delay = 0.0
        self._start_shell_at = 0.0

    def load_bashrc(self) -> None:
        """Take over its variables once, since activating an environment takes longer than most commands."""
        if not self._bash:
            raise SystemExit("container.bashrc is set, and the image has no bash")
        user = users.look_up(self.default_user) if self.default_user else None
        self._environment |= exports.of_interactive(self._bash, self._environment, user)

    def set_environment(self, environment: dict[bytes, bytes]) -> None:
        """For a new host. A reaper has the variables of the time when it was forked."""
        self.end_spares()
        self._environment = self._environment | environment
        for name in self._from_host - environment.keys():
            del self._environment[name]
        self._from_host = set(environment)

    def enable_waiting_shell(self) -> None:
        if kernel.LINUX and self._bash and waiting.can_wait_with(self._environment):
            self._waiting_is_enabled = True

    # Commands

    def start(self, number: int, request: Request) -> Command:
        """Raises OSError if there is no room for its pipes or its reaper."""
        script = request.script_for_waiting_shell()
        context = (request.cwd, request.variables, request.has_input)
        shell = self._waiting
        if shell and script is not None and shell.context == context and self._run_in(shell, script, request.tag):
            self._waiting = None
            command = Command(number, self._outbox, shell.sources, shell.sink, shell.reaper)
            command.pid = shell.pid
        else:
            self._discard_waiting_shell()  # No command may ever see it.
            command = self._start_afresh(number, request)

        follows_closely = time.monotonic() - self._last_command_ended <= _CLOSE_SUCCESSION_SECONDS
        self._shell_delay = 0.0 if follows_closely else _SHELL_DELAY_SECONDS
        self._next_context = None
        if script is not None and self._waiting_is_enabled:
            self._next_context = context
        return command

    def _run_in(self, shell: WaitingShell, script: bytes, tag: int) -> bool:
        """As `WaitingShell.run`. The shell was started before its command's tag was known."""
        if self.watches_execs:
            try:
                tags.seal(shell.pid, tag)
            except (OSError, ValueError):
                return False
        return shell.run(script)

    def take_back(self, finished: Reaper, commands_running: int) -> None:
        """Keep the reaper of a command that has no process left, for a later one."""
        self._last_command_ended = time.monotonic()
        self._start_shell_at = self._last_command_ended + self._shell_delay
        self._idle.append(finished)
        if finished.environment is not self._environment:  # It was forked under an earlier host.
            self._idle.pop().retire()
        while len(self._idle) > max(_MAX_IDLE_REAPERS, commands_running):
            self._idle.pop(0).retire()

    def discard(self, dead: Reaper) -> None:
        if dead in self._idle:
            self._idle.remove(dead)
            dead.retire()

    def time_to_end_spares(self) -> float | None:
        """A reaper holds as much memory as the supervisor, and after a long pause nobody misses a millisecond."""
        if self.idle_seconds is None or not (self._idle or self._waiting):
            return None
        return self._last_command_ended + self.idle_seconds

    def end_spares(self) -> None:
        self._discard_waiting_shell()
        self._next_context = None
        while self._idle:
            self._idle.pop().retire()

    def idle_reapers(self) -> list[Reaper]:
        return self._idle

    def spare_reaper_descriptors(self) -> list[int]:
        """The sockets of the reapers that have no command. One that becomes readable means a death."""
        descriptors = [each.control.fileno() for each in self._idle]
        if self._waiting:
            descriptors.append(self._waiting.reaper.control.fileno())
        return descriptors

    def handle_event(self, fd: int) -> None:
        """If `fd` is a spare reaper's, something has killed that reaper or its waiting shell."""
        for each in self._idle:
            if each.control.fileno() == fd:
                self._idle.remove(each)
                each.retire()
                return
        if self._waiting and fd == self._waiting.reaper.control.fileno():
            self._discard_waiting_shell()

    def _start_afresh(self, number: int, request: Request) -> Command:
        argv, further_variables = self._arguments_for(request.command)
        program = Program(
            argv,
            request.cwd,
            request.variables | further_variables,
            has_terminal=bool(request.terminal_size),
            # The process ID costs a wake-up. It is needed to signal a job, and to kill without /proc.
            report_pid=request.has_input or not kernel.LINUX,
            stop_mark=request.stop_mark,
            tag=request.tag if self.watches_execs else None,
            user=request.user or self.default_user,
            is_in_machine=self.is_machine,
        )
        self._ensure_idle_reaper()
        if request.terminal_size:
            stdio = self._open_terminal(request.terminal_size)
        else:
            stdio = self._open_pipes(request.has_input)
        parent = self._hand_to_reaper(program, stdio)
        return Command(number, self._outbox, stdio.sources, stdio.sink, parent)

    def _arguments_for(self, command: bytes | list[bytes] | None) -> tuple[list[bytes], dict[bytes, bytes]]:
        """The arguments that run a command, and any variables that they need."""
        if command is None:
            return [*self._shell, b"-i"], {}
        if isinstance(command, list):
            return command, {}
        if len(command) > _MAX_ARGUMENT:
            # The script is passed in parts, which the shell joins and then removes from its parameters.
            starts = range(0, len(command), _MAX_ARGUMENT)
            parts = [command[start : start + _MAX_ARGUMENT] for start in starts]
            joined = b"".join(b"${%d}" % (index + 1) for index in range(len(parts)))
            return [*self._shell, b"-c", b'eval "set --;%s"' % joined, self._shell[0], *parts], {}
        if not self.is_machine and (b"pgrep" in command or b"pkill" in command):
            # Among the shell's arguments, the pattern of `pkill -f` would match the shell itself.
            script = b'eval "unset -v SANDBOX_COMMAND;$SANDBOX_COMMAND"'
            return [*self._shell, b"-c", script], {b"SANDBOX_COMMAND": command}
        return [*self._shell, b"-c", b"--", command], {}

    def _ensure_idle_reaper(self) -> None:
        """Call it before opening the command's pipes, so that the reaper inherits none of them."""
        if self._idle:
            return
        assert self._waiting is None  # The new reaper would keep that shell's pipes open.
        if self.watches_execs and not self._watchdog:  # The mediator is a thread of this process.
            self._idle.append(Reaper(self._environment, None))
            return
        inherited = self._loop_descriptors()
        if self._watchdog:
            inherited.append(self._watchdog.fileno())
        self._idle.append(Reaper(self._environment, inherited))

    def _open_terminal(self, size: tuple[int, int]) -> _Stdio:
        controller, terminal = watchdog.open_terminal(self._watchdog)
        try:
            resize_terminal(controller, *size)
            sink = os.dup(controller)
        except OSError:
            os.close(controller)
            os.close(terminal)
            raise
        return _Stdio({controller: frames.DATA}, sink, [terminal, terminal, terminal])

    def _open_pipes(self, has_input: bool) -> _Stdio:
        opened: list[int] = []
        try:
            stdout, their_stdout = os.pipe()
            opened += (stdout, their_stdout)
            stderr, their_stderr = os.pipe()
            opened += (stderr, their_stderr)
            their_stdin = self._null
            sink = None
            if has_input:
                their_stdin, sink = os.pipe()
        except OSError:
            for fd in opened:
                os.close(fd)
            raise
        sources = {stdout: frames.DATA, stderr: frames.STDERR}
        return _Stdio(sources, sink, [their_stdin, their_stdout, their_stderr])

    def _hand_to_reaper(self, program: Program, stdio: _Stdio, *further_fds: int) -> Reaper:
        parent = self._idle.pop()
        parent.start(program, [*stdio.theirs, *further_fds])
        for fd in set(stdio.theirs) - {self._null}:
            os.close(fd)
        return parent

    # The waiting shell

    def time_to_start_shell(self) -> float | None:
        """None if no shell is wanted."""
        if self._next_context is None or self._waiting:
            return None
        return self._start_shell_at

    def start_waiting_shell(self) -> None:
        """Call it only while no command runs: it waits for the reaper's answer."""
        context = self._next_context
        assert context is not None
        self._next_context = None
        shell = self._launch_waiting_shell(context)
        if shell is None:
            return
        self._waiting = shell
        event, pid = shell.reaper.read_report()
        if event != reaper.STARTED:
            self._discard_waiting_shell(has_ended=True)
            return
        is_attached = shell.attach(pid)
        if not self._waiting_is_proven:
            self._run_trial(shell, is_attached)
            if self._waiting_is_proven:  # The trial has used up its shell.
                self._next_context = context
                self.start_waiting_shell()
        elif not is_attached:
            self._discard_waiting_shell()

    def kill_waiting_shell(self) -> None:
        """For the supervisor's exit. With its pipe closed, the shell would run its placeholder."""
        if self._waiting and self._waiting.pid:
            processes.send_signal(self._waiting.pid, signal.SIGKILL)

    def _launch_waiting_shell(self, context: "waiting.Context") -> WaitingShell | None:
        """None if that fails. The next command then starts its own shell, and reports the cause."""
        cwd, variables, has_input = context
        if not (self._idle and waiting.can_wait_with(variables) and os.access(cwd, os.X_OK)):
            return None
        program = Program(
            [*self._shell, b"-c", b"--", waiting.PLACEHOLDER],
            cwd,
            variables | waiting.START_UP_VARIABLES,
            has_terminal=False,
            report_pid=True,
            stop_mark=b"",
            tag=0 if self.watches_execs else None,
        )
        try:
            their_end, our_end = waiting.new_start_up_pipe()
        except OSError:
            return None
        try:
            stdio = self._open_pipes(has_input)
            parent = self._hand_to_reaper(program, stdio, their_end)
        except OSError:
            os.close(our_end)
            return None
        finally:
            os.close(their_end)
        return WaitingShell(context, self._shell[0], parent, stdio.sources, stdio.sink, our_end)

    def _run_trial(self, shell: WaitingShell, is_attached: bool) -> None:
        """Have the first shell run a script with a known exit code. If it fails, no shell waits again."""
        has_run = is_attached and shell.run(waiting.TRIAL_SCRIPT)
        if has_run:
            self._waiting_is_proven = shell.reaper.read_report() == (reaper.EXITED, waiting.TRIAL_CODE)
        self._waiting_is_enabled = self._waiting_is_proven
        self._discard_waiting_shell(has_ended=has_run)

    def _discard_waiting_shell(self, *, has_ended: bool = False) -> None:
        """`has_ended` says that its reaper's last report has been read already."""
        shell = self._waiting
        if shell is None:
            return
        self._waiting = None
        if not has_ended:
            # Once its exit is reported, its process ID may belong to another process.
            if not shell.reaper.has_report():
                processes.send_signal(shell.pid, signal.SIGKILL)
            shell.reaper.read_report()
        shell.close()
        self._idle.append(shell.reaper)

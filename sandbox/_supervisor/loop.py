"""The supervisor's event loop: starts commands, carries their input and output, and enforces their deadlines."""

import errno
import fcntl
import marshal
import os
import select
import signal
import socket
import struct
import termios
import time

from . import exports, frames, keeper, kernel, processes, reaper, waiting
from .channels import Channel, Command, Connection, Dial
from .doors import Doors
from .freezer import Freezer
from .limits import TOOK_THE_MACHINE, Limits
from .reaper import Reaper
from .waiting import WaitingShell

_IDLE_REAPERS = 4
_OUTBOX_LIMIT = 256 << 10  # past this no output is read, so that the answer to a kill never queues behind much
_LIMIT_CHECK_SECONDS = 0.1
_QUICK_SECONDS = 0.005  # a command that ends within this is answered in one message, which halves the wake-ups
_KILL_AGAIN_SECONDS = 0.1
_HEAD_START_SECONDS = 0.005  # for a host that is in no hurry, before the next shell takes the processor from it
_MAX_ARGUMENT = 120_000  # Linux takes 128 KiB in one argument


class Supervisor:
    def __init__(self, stream: tuple[int, int], environment: dict[bytes, bytes], terminals: socket.socket | None):
        self._input, self._output = stream
        self._environment, self._terminals = environment, terminals
        self._decoder = frames.Decoder(1 << 30)
        self._outbox = bytearray()
        self._channels: dict[int, Channel] = {}
        self._commands: dict[int, Command] = {}  # by the descriptor of their reaper
        self._dials: dict[int, Dial] = {}  # by the number that their channel will have
        self._idle: list[Reaper] = []
        self._waiting: WaitingShell | None = None
        self._wanted: waiting.Wanted | None = None  # by the last script, and so probably by the next
        self._last_ending = self._prepare_at = self._head_start = 0.0
        self._can_wait: bool | None = False  # None until that has been tried
        self.doors: Doors | None = None
        self.limits = Limits(None, [])
        self._next_inbound = frames.FIRST_INBOUND_CHANNEL
        self._null = os.open(os.devnull, os.O_RDONLY)
        self._memory_kills = self._refused_forks = processes.Counter(b"")
        self._refused_forks_seen = 0
        self._max_processes: int | None = None
        self._next_limit_check: float | None = None
        self._next_to_read: float | None = None
        self._freezer = Freezer()
        self._pauses: set[int] = set()  # the channels that have asked for commands to be stopped
        self._last_heard = 0.0
        # A shell from PATH could be the workspace's own.
        system = {b"PATH": b"/bin:/usr/bin:/usr/local/bin:/run/current-system/sw/bin"}
        bash = reaper.find_program(b"bash", system)
        self._shell = [bash, b"--norc"] if bash else [b"/bin/sh"]
        environment.setdefault(b"SHELL", self._shell[0])

    def take_exports(self) -> None:
        """Once, since a start-up file that activates an environment takes longer than most commands."""
        if self._shell[1:] != [b"--norc"]:
            raise SystemExit("container.bashrc is set, and the image has no bash")
        self._environment |= exports.of_interactive(self._shell[0], self._environment)

    def keep_a_shell_waiting(self) -> None:
        self._can_wait = None if kernel.LINUX and self._shell[1:] and waiting.suits(self._environment) else False

    def watch_limits(self, max_processes: int | None) -> None:
        """`max_processes` is for gVisor, which has no limit of its own to report on."""
        self._max_processes = max_processes
        self._memory_kills = processes.Counter(b"oom_kill", "memory.events", "memory/memory.oom_control")
        self._refused_forks = processes.Counter(b"max", "pids.events", "pids/pids.events")
        self._next_limit_check = 0.0

    def watch_memory(self) -> None:
        self._next_limit_check = 0.0

    def run(self, greeting: bytes) -> None:
        """Returns when the host has gone."""
        os.set_blocking(self._output, False)
        self._outbox += frames.encode(frames.READY, 0, greeting)
        try:
            while self._turn():
                pass
        except (BrokenPipeError, ConnectionResetError):
            pass
        finally:
            if self._waiting and self._waiting.pid:
                processes.send_signal(self._waiting.pid, signal.SIGKILL)
            if not kernel.LINUX:  # groups are all there is to go by where /proc is missing
                for command in self._commands.values():
                    if command.pid:
                        processes.send_signal(-command.pid, signal.SIGKILL)
            elif self._terminals and self._commands:  # there is a keeper, but a command may have killed it
                reaper.kill_all_below([command.reaper for command in self._commands.values()])

    def _turn(self) -> bool:
        if self._outbox:
            try:  # noqa: SIM105
                del self._outbox[: os.write(self._output, self._outbox)]
            except BlockingIOError:
                pass
        if self._wanted and self._may_prepare() and self._prepare_at <= time.monotonic():
            self._start_waiting(self._wanted)
        poller, owners = self._interests()
        ready = poller.poll(self._milliseconds_to_wait())
        # Channels' and reapers' descriptors are opened only after this pass, so none in `ready` is a new one.
        for fd, _ in ready:
            if (channel := owners.get(fd)) is not None:
                if fd in channel.sources:
                    channel.read(fd)
                elif fd == channel.sink:
                    channel.write()
                self._forget_if_done(channel)
        if self._dials:
            self._advance_dials({fd for fd, _ in ready})
        for fd, _ in ready:
            if fd in self._commands:
                self._hear_reaper(self._commands[fd])
            elif dead := next((each for each in self._idle if each.control.fileno() == fd), None):
                self._idle.remove(dead)
                dead.retire()
            elif self._waiting and fd == self._waiting.reaper.control.fileno():  # something outside has killed it
                self._dismiss()
        for fd, _ in ready:
            if fd == self._input:
                if not (data := os.read(fd, frames.CHUNK)):
                    return False
                self._last_heard = time.monotonic()
                for frame in self._decoder.feed(data):
                    self._obey(*frame)
            elif self.doors:
                self._answer_door(self.doors, fd)
        self._keep_time()
        return True

    def _interests(self) -> "tuple[select.poll, dict[int, Channel]]":
        poller, owners = select.poll(), {}
        for fd in (self._input, *self._commands, *(each.control.fileno() for each in self._idle)):
            poller.register(fd, select.POLLIN)
        if self._waiting:
            poller.register(self._waiting.reaper.control, select.POLLIN)
        if self._outbox:
            poller.register(self._output, select.POLLOUT)
        if self.doors and len(self._channels) - len(self._commands) < frames.MAX_CONNECTIONS:
            for door in self.doors.sockets():
                poller.register(door, select.POLLIN)
        for dial in self._dials.values():
            if dial.peer:
                poller.register(dial.peer, select.POLLOUT)
        has_room, now = len(self._outbox) < _OUTBOX_LIMIT, time.monotonic()
        self._next_to_read = None
        for channel in self._channels.values():
            if channel.unread_until > now:
                self._next_to_read = self._next_to_read or channel.unread_until
            elif channel.discarding or (has_room and channel.credit > 0):
                for fd in channel.sources:
                    poller.register(fd, select.POLLIN)
                    owners[fd] = channel
            if channel.unwritten and channel.sink is not None:
                poller.register(channel.sink, select.POLLOUT)
                owners[channel.sink] = channel
        return poller, owners

    def _milliseconds_to_wait(self) -> float | None:
        times = [each.deadline for each in self._dials.values()]
        times += [each.deadline for each in self._mortal_commands() if each.deadline is not None]
        times += [] if self._next_to_read is None else [self._next_to_read]
        times += [self._prepare_at] if self._wanted and self._may_prepare() else []
        if self._is_busy():
            times += [] if self._next_limit_check is None else [self._next_limit_check]
            times.append(self._freezer.next_check or self._last_heard + frames.SILENCE_SECONDS)
        return min(max(min(times) - time.monotonic(), 0), 3600) * 1000 if times else None

    def _may_prepare(self) -> bool:
        return not (self._waiting or self._outbox or self._is_busy())

    def _is_busy(self) -> bool:
        return not all(each.only_answers for each in self._commands.values())

    def _keep_time(self) -> None:
        self._freeze_or_thaw()
        now = time.monotonic()
        if self._next_limit_check is not None and self._next_limit_check <= now:
            self._next_limit_check = now + _LIMIT_CHECK_SECONDS
            self._enforce_memory_limit()
            self._enforce_process_limit()
        if due := [each for each in self._mortal_commands() if each.deadline is not None and each.deadline <= now]:
            self._kill(due)

    def _mortal_commands(self) -> list[Command]:
        """While commands are stopped their deadlines wait, but a kill that was asked for does not."""
        return [each for each in self._commands.values() if not self._freezer.is_frozen or each.flags & frames.KILLED]

    def _freeze_or_thaw(self) -> None:
        reapers = [each.reaper.pid for each in self._commands.values() if not each.only_answers]
        if reapers and (self._pauses or self._host_is_silent()):
            self._freezer.freeze(reapers)
        else:
            self._freezer.thaw(reapers)

    def _host_is_silent(self) -> bool:
        if time.monotonic() < self._last_heard + frames.SILENCE_SECONDS:
            return False
        if self._freezer.is_frozen:
            return True
        poller = select.poll()  # it may be this process that was held up
        poller.register(self._input, select.POLLIN)
        return not poller.poll(0)

    def _postpone_deadlines(self, nanoseconds: int) -> None:
        for command in self._commands.values():
            if command.deadline is not None and not command.flags & frames.KILLED:
                command.deadline += nanoseconds / 1e9
        self._outbox += frames.encode(frames.BEAT, 0)

    def _enforce_memory_limit(self) -> None:
        culprit = self.limits.enforce_memory(self._reapers())
        for command in self._commands.values():
            if command.reaper.pid == culprit:
                command.flags |= frames.OUT_OF_MEMORY | TOOK_THE_MACHINE

    def _reapers(self) -> list[int]:
        return [command.reaper.pid for command in self._commands.values()]

    def _enforce_process_limit(self) -> None:
        """Once the kernel has refused a fork, end the command that holds the most processes."""
        if processes.orphans_are_marked:
            processes.reap()
        is_crowded = self._max_processes is not None and processes.count() > self._max_processes
        if is_crowded or self._refused_forks.read() > self._refused_forks_seen:
            table = processes.process_table()
            if sizes := {fd: len(processes.descendants(each.reaper.pid, table)) for fd, each in self._commands.items()}:
                largest = self._commands[max(sizes, key=sizes.__getitem__)]
                largest.flags |= frames.KILLED | frames.OUT_OF_PROCESSES
                self._kill([largest])
            self._refused_forks_seen = self._refused_forks.read()

    def _obey(self, kind: int, number: int, payload: bytes) -> None:
        if kind in (frames.SPAWN, frames.SERVE):
            self._spawn(number, kind == frames.SERVE, *marshal.loads(payload))
        elif kind == frames.BEAT:
            if suspended := frames.NUMBER.unpack(payload)[0]:
                self._postpone_deadlines(suspended)
        elif kind == frames.PAUSE:
            self._pauses.add(number)
            self._freeze_or_thaw()
            self._outbox += frames.encode(frames.END, number)
        elif kind == frames.CLOSE and number in self._pauses:
            self._pauses.remove(number)
        elif kind == frames.CONNECT:
            self._dials[number] = Dial(*marshal.loads(payload))
        elif kind == frames.CLOSE and number in self._dials:
            self._dials.pop(number).close()
        elif (channel := self._channels.get(number)) is None:
            return  # it ended while the frame was on its way
        elif kind == frames.CREDIT:
            channel.credit += frames.NUMBER.unpack(payload)[0]
        elif kind in (frames.DATA, frames.END, frames.CLOSE):
            channel.unwritten += payload
            channel.input_ended |= kind != frames.DATA
            channel.discarding |= kind == frames.CLOSE
            channel.write()
            self._forget_if_done(channel)
        elif isinstance(channel, Command):
            if kind == frames.KILL:
                channel.flags |= frames.KILLED
                channel.deadline = 0
            elif kind == frames.SIGNAL:
                self._signal(channel, frames.NUMBER.unpack(payload)[0])
            elif kind == frames.RESIZE and channel.sink is not None:
                _resize(channel.sink, *frames.PAIR.unpack(payload))

    def _spawn(
        self,
        number: int,
        only_answers: bool,
        command: bytes | list[bytes] | None,
        cwd: bytes,
        variables: dict[bytes, bytes],
        seconds: float | None,
        has_input: bool,
        terminal_size: tuple[int, int] | None,
        stop_mark: bytes = b"",
    ) -> None:
        script, wanted = (
            command if isinstance(command, bytes) and not terminal_size else None,
            (cwd, variables, has_input),
        )
        memory_kills, shell = self._memory_kills.read(), self._waiting
        if shell and script is not None and shell.wanted == wanted and shell.run(script):
            started, self._waiting = Command(number, self._outbox, shell.sources, shell.sink, shell.reaper), None
            started.pid = shell.pid
        else:
            self._dismiss()
            variables = dict(variables)
            request = (
                self._argv(command, variables),
                cwd,
                variables,
                bool(terminal_size),
                has_input or not kernel.LINUX,
                stop_mark,
            )
            try:
                parent, sources, sink = self._launch(request, has_input, terminal_size)
            except OSError as error:
                self._enforce_process_limit()
                self._outbox += frames.encode(frames.EXIT, number, frames.PAIR.pack(error.errno, frames.NOT_STARTED))
                return
            started = Command(number, self._outbox, sources, sink, parent)
        self._head_start = _HEAD_START_SECONDS * (time.monotonic() - self._last_ending > 4 * _HEAD_START_SECONDS)
        self._wanted = wanted if script is not None and self._can_wait is not False else None
        started.deadline = None if seconds is None else time.monotonic() + seconds
        started.unread_until = time.monotonic() + _QUICK_SECONDS
        started.memory_kills_before = memory_kills
        started.only_answers = only_answers
        for other in self._commands.values():
            if not (only_answers or other.only_answers):
                started.ran_alone = other.ran_alone = False
        self._channels[number] = self._commands[started.reaper.control.fileno()] = started

    def _launch(
        self, request: tuple[object, ...], has_input: bool, terminal_size: tuple[int, int] | None, *further: int
    ) -> tuple[Reaper, dict[int, int], int | None]:
        """Returns its reaper, the descriptors of its output, and that of its input."""
        opened: list[int] = []

        def pair(ends: tuple[int, int]) -> tuple[int, int]:
            opened.extend(ends)
            return ends

        try:
            if not self._idle:
                self._idle.append(Reaper(self._environment, self._descriptors()))
            if terminal_size:
                controller, terminal = pair(keeper.open_terminal(self._terminals))
                _resize(controller, *terminal_size)
                sources, sink, theirs = {controller: frames.DATA}, os.dup(controller), [terminal] * 3
            else:
                (stdout, their_stdout), (stderr, their_stderr) = pair(os.pipe()), pair(os.pipe())
                their_stdin, sink = pair(os.pipe()) if has_input else (self._null, -1)
                sources = {stdout: frames.DATA, stderr: frames.STDERR}
                theirs = [their_stdin, their_stdout, their_stderr]
        except OSError:
            for fd in opened:
                os.close(fd)
            raise
        (parent := self._idle.pop()).start(request, [*theirs, *further])
        for fd in set(theirs) - {self._null}:
            os.close(fd)
        return parent, sources, sink if sink >= 0 else None

    def _start_waiting(self, wanted: "waiting.Wanted") -> None:
        """No command runs, so waiting here for the reaper holds up nothing but the next."""
        cwd, variables, has_input = wanted
        self._wanted = None
        if not (self._idle and waiting.suits(variables) and os.access(cwd, os.X_OK)):
            return
        argv = [*self._shell, b"-c", b"--", waiting.PLACEHOLDER]
        request = (argv, cwd, variables | waiting.START_UP, False, True, b"")
        gate: tuple[int, ...] = ()
        try:
            gate = waiting.new_gate()
            launched = self._launch(request, has_input, None, gate[0])
        except OSError:
            for fd in gate:
                os.close(fd)
            return
        os.close(gate[0])
        shell = self._waiting = WaitingShell(wanted, self._shell[0], *launched, gate[1])
        event, pid = shell.reaper.report()
        is_ready = event == reaper.STARTED and shell.attach(pid)
        if self._can_wait is None and event == reaper.STARTED:
            is_ready = is_ready and shell.run(waiting.TRIAL)
            self._can_wait = is_ready and shell.reaper.report() == (reaper.EXITED, waiting.TRIAL_CODE)
            self._dismiss(has_ended=is_ready)
            if self._can_wait:
                self._start_waiting(wanted)
        elif not is_ready:
            self._dismiss(has_ended=event != reaper.STARTED)

    def _dismiss(self, *, has_ended: bool = False) -> None:
        if shell := self._waiting:
            self._waiting = None
            if not has_ended:
                if not shell.reaper.has_reported():  # or its number may be another's by now
                    processes.send_signal(shell.pid, signal.SIGKILL)
                shell.reaper.report()
            shell.close()
            self._idle.append(shell.reaper)

    def _argv(self, command: bytes | list[bytes] | None, variables: dict[bytes, bytes]) -> list[bytes]:
        if command is None:
            return [*self._shell, b"-i"]
        if isinstance(command, list):
            return command
        if len(command) <= _MAX_ARGUMENT and (b"pgrep" in command or b"pkill" in command):
            variables[b"SANDBOX_COMMAND"] = command  # among the shell's arguments, a pattern would match itself
            return [*self._shell, b"-c", b'eval "unset -v SANDBOX_COMMAND;$SANDBOX_COMMAND"']
        if len(command) <= _MAX_ARGUMENT:
            return [*self._shell, b"-c", b"--", command]
        parts = [command[start : start + _MAX_ARGUMENT] for start in range(0, len(command), _MAX_ARGUMENT)]
        joined = b"".join(b"${%d}" % (index + 1) for index in range(len(parts)))
        return [*self._shell, b"-c", b'eval "set --;%s"' % joined, self._shell[0], *parts]

    def _hear_reaper(self, command: Command) -> None:
        event, value = command.reaper.report()
        if event == reaper.STARTED:
            command.pid = value
            return
        if event == reaper.COULD_NOT_START:
            command.report_exit(value, frames.NOT_STARTED)
        elif event != reaper.IDLE:
            command.exit_code = 128 - value if value < 0 else value
            lingers = event == reaper.EXITED_LEAVING_CHILDREN
            if lingers and not command.flags:
                self._enforce_process_limit()
            if self._memory_kills.read() > command.memory_kills_before and (value or command.ran_alone):
                command.flags |= frames.OUT_OF_MEMORY
            if lingers and command.flags & frames.KILLED:
                return  # reported once the last of the dead has been collected
            if not lingers and command.ran_alone and self._refused_forks.read() > self._refused_forks_seen:
                command.flags |= frames.OUT_OF_PROCESSES
                self._refused_forks_seen = self._refused_forks.read()
            flags = command.flags | (frames.KILLED if value < 0 else 0) | (frames.LINGERING if lingers else 0)
            command.report_exit(command.exit_code, flags | self.limits.full_places())
            if lingers:
                return
        elif command.discarding:
            command.send(frames.GONE, frames.PAIR.pack(0, command.flags))
        else:
            command.report_exit(command.exit_code or 0, command.flags)
        command.close()
        self._last_ending = time.monotonic()
        self._prepare_at = self._last_ending + self._head_start
        del self._channels[command.number], self._commands[command.reaper.control.fileno()]
        self._idle.append(command.reaper)
        while len(self._idle) > max(_IDLE_REAPERS, len(self._commands)):
            self._idle.pop(0).retire()
        if event == reaper.COULD_NOT_START and value == errno.EAGAIN:
            self._enforce_process_limit()

    def _kill(self, commands: list[Command]) -> None:
        for command in commands:
            command.flags |= frames.KILLED if command.flags & frames.KILLED else frames.KILLED | frames.TIMED_OUT
            if command.pid and command.exit_code is None:
                processes.send_signal(-command.pid, signal.SIGKILL)
        if not reaper.kill_all_below([command.reaper for command in commands]):
            raise SystemExit("a process could not be killed")
        for command in commands:  # its reaper may have yet to start it
            command.deadline = time.monotonic() + _KILL_AGAIN_SECONDS

    def _signal(self, command: Command, number: int) -> None:
        if command.pid and command.exit_code is None:
            group = command.pid
            if command.sink is not None and os.isatty(command.sink):
                group = os.tcgetpgrp(command.sink) or group
            processes.send_signal(-group, number)

    def _inbound(self) -> int:
        self._next_inbound = (self._next_inbound + 1) % (1 << 32) or frames.FIRST_INBOUND_CHANNEL
        return self._next_inbound

    def _answer_door(self, doors: Doors, fd: int) -> None:
        if fd in doors.listeners:
            listener, request = doors.listeners[fd]
            try:
                with listener.accept()[0] as peer:
                    connection = Connection(self._inbound(), self._outbox, peer)
            except OSError:
                return
            self._channels[connection.number] = connection
            if request:
                connection.credit -= len(request)
                connection.send(frames.DATA, request)
        elif doors.resolver and fd == doors.resolver.fileno() and (denial := doors.answer()):
            number = self._inbound()
            for kind, payload in ((frames.ACCEPT, b""), (frames.DATA, denial), (frames.CLOSE, b"")):
                self._outbox += frames.encode(kind, number, payload)

    def _advance_dials(self, ready: set[int]) -> None:
        now = time.monotonic()
        answered = {number for number, dial in self._dials.items() if dial.peer and dial.peer.fileno() in ready}
        for number, dial in list(self._dials.items()):
            if number in answered and (connection := dial.finish(number, self._outbox)):
                self._channels[number] = connection
                del self._dials[number]
            elif number in answered or dial.deadline <= now:
                dial.try_next()
                if dial.peer is None:
                    self._outbox += frames.encode(frames.CLOSE, number)
                    del self._dials[number]

    def _forget_if_done(self, channel: Channel) -> None:
        if isinstance(channel, Connection) and channel.discarding and channel.sink is None:
            channel.close()
            self._channels.pop(channel.number, None)

    def _descriptors(self) -> list[int]:
        sockets = [
            *(self.doors.sockets() if self.doors else ()),
            self._terminals,
            *(each.control for each in self._idle),
        ]
        sockets += (each.peer for each in self._dials.values())
        assert self._waiting is None  # or a new reaper would keep its pipe open
        channels = (fd for channel in self._channels.values() for fd in channel.descriptors())
        return [self._input, self._output, *self._commands, *channels, *(each.fileno() for each in sockets if each)]


def _resize(terminal: int, rows: int, columns: int) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

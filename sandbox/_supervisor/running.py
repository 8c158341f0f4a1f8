"""The commands that still have a process: their deadlines, their limits, and the report of their exit."""

import errno
import os
import select
import signal
import time

from . import frames, kernel, processes, reaper
from .channels import Channel, Command
from .freezer import Freezer
from .limits import OVER_MEMORY_SHARE, Limits
from .starter import Request, Starter

_LIMIT_CHECK_SECONDS = 0.1
# How often stopped commands are looked at. One that wakes can do harm only to files that the host guards.
_WATCHED_PAUSE_SECONDS = 0.1
_UNWATCHED_PAUSE_SECONDS = 1.0
# Output is left in its pipe for this long. A command that ends meanwhile is answered in one message,
# which halves the host's wake-ups.
_HOLD_OUTPUT_SECONDS = 0.005
# A kill can overtake the start of its command, so it is repeated until the reaper reports the end.
_KILL_AGAIN_SECONDS = 0.1


class RunningCommands:
    def __init__(self, starter: Starter, channels: dict[int, Channel], outbox: bytearray, host_input: int) -> None:
        """`channels` is the loop's table. A command is in it for as long as it is in `by_reaper`."""
        self._starter = starter
        self._channels = channels
        self._outbox = outbox
        self._host_input = host_input
        self.by_reaper: dict[int, Command] = {}  # By the descriptor of their reaper's socket.

        self._freezer = Freezer()
        self.pauses: dict[int, float] = {}  # The channels on which the host has asked to stop all commands, and when.
        self.host_last_heard = 0.0
        self.is_watched = True  # The host guards files of its own while commands run.

        self.limits = Limits(None, [])
        self._next_limit_check: float | None = None  # None if there is no limit to watch.
        self._max_processes: int | None = None
        self._memory_kills = processes.CgroupCounter(b"oom_kill")
        self._refused_forks = processes.CgroupCounter(b"max")
        self._refused_forks_seen = 0

    def watch_cgroup(self, max_processes: int | None) -> None:
        """`max_processes` is for gVisor, which has no limit of its own to report on."""
        self._max_processes = max_processes
        self._memory_kills = processes.CgroupCounter(b"oom_kill", "memory.events", "memory/memory.oom_control")
        self._refused_forks = processes.CgroupCounter(b"max", "pids.events", "pids/pids.events")
        self._next_limit_check = 0.0

    def watch_memory(self) -> None:
        self._next_limit_check = 0.0

    def is_busy(self) -> bool:
        """Whether an untrusted command runs. A service is a program of ours that only answers requests."""
        return any(not command.is_service for command in self.by_reaper.values())

    # The start and the end of a command

    def start(self, number: int, request: Request, *, is_service: bool) -> None:
        memory_kills = self._memory_kills.read()
        try:
            command = self._starter.start(number, request)
        except OSError as error:
            self._enforce_process_limit()
            payload = frames.PAIR.pack(error.errno, frames.NOT_STARTED)
            self._outbox += frames.encode(frames.EXIT, number, payload)
            return
        now = time.monotonic()
        if request.timeout is not None:
            command.deadline = now + request.timeout
        command.unread_until = now + _HOLD_OUTPUT_SECONDS
        command.memory_kills_before = memory_kills
        command.is_service = is_service
        for other in self.by_reaper.values():
            if not (is_service or other.is_service):
                command.ran_alone = False
                other.ran_alone = False
        self._channels[number] = command
        self.by_reaper[command.reaper.control.fileno()] = command

    def handle_report(self, command: Command) -> None:
        """Act on the next message from the command's reaper."""
        # Only process 1 gets all orphans, and so can find those of a reaper that has died.
        event, value = command.reaper.read_report(may_die=self._starter.is_machine and os.getpid() == 1)
        if event == reaper.DIED:
            self._handle_death_of_reaper(command)
        elif event == reaper.STARTED:
            command.pid = value
        elif event == reaper.COULD_NOT_START:
            command.report_exit(value, frames.NOT_STARTED)
            self._forget(command)
            if value == errno.EAGAIN:
                self._enforce_process_limit()
        elif event == reaper.EXITED:
            self._handle_exit(command, value)
        elif event == reaper.EXITED_LEAVING_CHILDREN:
            self._handle_exit_leaving_children(command, value)
        else:
            self._handle_last_child_gone(command)

    def _handle_death_of_reaper(self, command: Command) -> None:
        """`kill -9 -1` does this. A machine's files must outlast it, and the command must not outlast its deadline."""
        others = [each.reaper for each in self.by_reaper.values() if each is not command]
        spared = {each.pid for each in (*others, *self._starter.idle_reapers())}
        if not processes.kill_descendants([os.getpid()], spared):
            raise SystemExit("a process could not be killed")
        processes.reap()
        command.flags |= frames.KILLED
        self._note_memory_kill(command, -signal.SIGKILL)
        if command.exit_code is None:
            command.exit_code = processes.shell_exit_code(-signal.SIGKILL)
        self._handle_last_child_gone(command)
        self._starter.discard(command.reaper)

    def _handle_exit(self, command: Command, status: int) -> None:
        command.exit_code = processes.shell_exit_code(status)
        self._note_memory_kill(command, status)
        # The cgroup counts for the whole sandbox, so a refusal is laid only to a command that ran alone.
        if command.ran_alone and self._has_new_refused_forks():
            command.flags |= frames.OUT_OF_PROCESSES
            self._refused_forks_seen = self._refused_forks.read()
        command.report_exit(command.exit_code, self._exit_flags(command, status))
        self._forget(command)

    def _handle_exit_leaving_children(self, command: Command, status: int) -> None:
        command.exit_code = processes.shell_exit_code(status)
        if not command.flags:
            self._enforce_process_limit()  # The first process of a fork bomb exits at once.
        self._note_memory_kill(command, status)
        if command.flags & frames.KILLED:
            return  # The exit of a killed command is reported only when all of its processes are gone.
        command.report_exit(command.exit_code, self._exit_flags(command, status) | frames.LINGERING)

    def _handle_last_child_gone(self, command: Command) -> None:
        exit_is_reported = command.discarding
        if exit_is_reported:
            command.send(frames.GONE, frames.PAIR.pack(0, command.flags))
        else:
            command.report_exit(command.exit_code or 0, command.flags)
        self._forget(command)

    def _note_memory_kill(self, command: Command, status: int) -> None:
        """The kernel does not say whom it killed. A command that succeeded beside others is not blamed."""
        kernel_has_killed = self._memory_kills.read() > command.memory_kills_before
        if kernel_has_killed and (status != 0 or command.ran_alone):
            command.flags |= frames.OUT_OF_MEMORY

    def _exit_flags(self, command: Command, status: int) -> int:
        flags = command.flags | self.limits.full_directory_flags()
        if status < 0:  # A signal ended it.
            flags |= frames.KILLED
        return flags

    def _forget(self, command: Command) -> None:
        command.close()
        del self._channels[command.number]
        del self.by_reaper[command.reaper.control.fileno()]
        self._starter.take_back(command.reaper, len(self.by_reaper))

    def kill_before_exit(self, *, has_watchdog: bool) -> None:
        """In a PID namespace there is nothing to do, since the kernel ends it with the supervisor."""
        commands = self.by_reaper.values()
        if not kernel.LINUX:
            # Without /proc, process groups are all there is to go by.
            for command in commands:
                if command.pid:
                    processes.send_signal(-command.pid, signal.SIGKILL)
        elif has_watchdog and commands:
            # This is the watchdog's job, but a command may have killed the watchdog.
            reaper.kill_all_below([command.reaper for command in commands])

    # Deadlines

    def wake_up_times(self) -> list[float]:
        """The times at which `enforce` may have something to do."""
        times = [deadline for deadline, _ in self._deadlines()]
        if self.is_busy():
            if self._next_limit_check is not None and not self._freezer.is_frozen:
                times.append(self._next_limit_check)
            if self._freezer.next_check is not None:
                times.append(self._freezer.next_check)
            elif self.is_watched:
                times.append(self.host_last_heard + frames.SILENCE_SECONDS)
        return times

    def enforce(self) -> None:
        """Apply pauses, limits and deadlines. The loop calls this after each round of events."""
        self.freeze_or_thaw()
        now = time.monotonic()
        if self._next_limit_check is not None and self._next_limit_check <= now:
            self._next_limit_check = now + _LIMIT_CHECK_SECONDS
            self._enforce_memory_limit()
            self._enforce_process_limit()
        overdue = [command for deadline, command in self._deadlines() if deadline <= now]
        if overdue:
            self._kill(overdue)

    def postpone_deadlines(self, seconds: float) -> None:
        """Commands were stopped while the host was suspended, so that time does not count against them."""
        for command in self.by_reaper.values():
            if command.deadline is not None and not command.flags & frames.KILLED:
                command.deadline += seconds

    def _deadlines(self) -> list[tuple[float, Command]]:
        """Those in force. While commands are stopped their timeouts wait, but a requested kill does not."""
        deadlines = []
        for command in self.by_reaper.values():
            if command.deadline is None:
                continue
            if command.flags & frames.KILLED or not self._freezer.is_frozen:
                deadlines.append((command.deadline, command))
        return deadlines

    def _kill(self, commands: list[Command]) -> None:
        for command in commands:
            if not command.flags & frames.KILLED:  # Nobody asked for this kill, so it is a timeout.
                command.flags |= frames.KILLED | frames.TIMED_OUT
            if command.pid and command.exit_code is None:
                processes.send_signal(-command.pid, signal.SIGKILL)
        if not reaper.kill_all_below([command.reaper for command in commands]):
            # Fail closed: the host then ends the whole sandbox.
            raise SystemExit("a process could not be killed")
        for command in commands:
            command.deadline = time.monotonic() + _KILL_AGAIN_SECONDS

    # Pauses

    def end_pause(self, number: int) -> None:
        began = self.pauses.pop(number)
        if number == frames.LASTING_PAUSE:
            self.postpone_deadlines(time.monotonic() - began)

    def freeze_or_thaw(self) -> None:
        """A suspended host cannot watch protected paths, so commands must not run while it is silent."""
        reapers = [each.reaper.pid for each in self.by_reaper.values() if not each.is_service]
        if reapers and (self.pauses or self._host_is_silent()):
            self._freezer.freeze(reapers, _WATCHED_PAUSE_SECONDS if self.is_watched else _UNWATCHED_PAUSE_SECONDS)
        else:
            self._freezer.thaw(reapers)

    def _host_is_silent(self) -> bool:
        if not self.is_watched or time.monotonic() < self.host_last_heard + frames.SILENCE_SECONDS:
            return False
        if self._freezer.is_frozen:
            return True
        # It may be this process that was held up, in which case the host's frames lie unread.
        poller = select.poll()
        poller.register(self._host_input, select.POLLIN)
        return not poller.poll(0)

    # Limits

    def _enforce_memory_limit(self) -> None:
        commands = self.by_reaper.values()
        reaper_of_victim = self.limits.enforce_memory([command.reaper.pid for command in commands])
        for command in commands:
            if command.reaper.pid == reaper_of_victim:
                command.flags |= frames.OUT_OF_MEMORY | OVER_MEMORY_SHARE

    def _has_new_refused_forks(self) -> bool:
        return self._refused_forks.read() > self._refused_forks_seen

    def _enforce_process_limit(self) -> None:
        """Once the kernel has refused a fork, end the command that holds the most processes."""
        if processes.orphans_are_marked:
            processes.reap()  # Orphans then fall to this process, and count until they are collected.
        is_over_limit = self._max_processes is not None and processes.count() > self._max_processes
        if not (is_over_limit or self._has_new_refused_forks()):
            return
        if self.by_reaper:
            largest = self._command_with_most_processes()
            largest.flags |= frames.KILLED | frames.OUT_OF_PROCESSES
            self._kill([largest])
        self._refused_forks_seen = self._refused_forks.read()

    def _command_with_most_processes(self) -> Command:
        table = processes.process_table()

        def size(command: Command) -> int:
            return len(processes.take_descendants(command.reaper.pid, table))

        return max(self.by_reaper.values(), key=size)

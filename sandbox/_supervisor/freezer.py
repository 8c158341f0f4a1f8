"""Stops all that commands have started, and later continues it, without any process noticing.

A shell that sees its child stop takes the terminal back and reports a stopped job. So parents are stopped
before their children, and continued after them. By the time that a parent runs, there is nothing to report.
"""

import signal
import time

from . import processes

# A process that is inside the kernel stops when it comes out. It runs none of its own code before that, so
# it need not be waited for any longer than this.
_STOP_SECONDS = 0.5
_MAX_GENERATIONS = 64  # What lies deeper is stopped too, but in no order.
# A command can set a timer that sends it SIGCONT. A process that wakes this often is killed.
_MAX_WAKINGS = 5


class Freezer:
    def __init__(self) -> None:
        self.next_check: float | None = None  # None while commands may run.
        self._stopped_by_others: set[int] = set()  # These are not ours to continue.
        self._wakings: dict[int, int] = {}  # For each known process, how often it was found running again.
        self._all_were_stopped = False  # At the last reading of the process table.

    @property
    def is_frozen(self) -> bool:
        return self.next_check is not None

    def freeze(self, reapers: list[int], check_seconds: float) -> None:
        """Call it again at `next_check`, for as long as all is to stay stopped."""
        if self.next_check is None:
            self._stopped_by_others = {pid for pid, _ in _living_below(reapers) if processes.is_stopped(pid)}
            _stop_parents_first(reapers)
            self._stop_the_rest(reapers)
        elif self.next_check > time.monotonic():
            return
        elif not self._is_still_stopped():
            self._stop_the_rest(reapers)
        self.next_check = time.monotonic() + check_seconds

    def thaw(self, reapers: list[int]) -> None:
        if not self.is_frozen:
            return
        for pid, _ in reversed(_living_below(reapers)):
            if pid not in self._stopped_by_others:
                processes.send_signal(pid, signal.SIGCONT)
        self.next_check = None
        self._wakings = {}

    def _is_still_stopped(self) -> bool:
        """This spares reading the whole table: if all were stopped and none has woken, none has forked."""
        return self._all_were_stopped and all(processes.is_stopped(pid) for pid in self._wakings)

    def _stop_the_rest(self, reapers: list[int]) -> None:
        """A process may have forked just as it was stopped, or may have had itself continued."""
        found = _living_below(reapers)
        self._wakings = {pid: self._wakings.get(pid, 0) for pid, _ in found}
        self._all_were_stopped = True
        for pid, group in found:
            # In the other order, a process that stops between the two questions would count as woken.
            is_about_to_stop = processes.is_about_to_stop(pid)
            if processes.is_stopped(pid):
                continue
            self._all_were_stopped = False
            if not is_about_to_stop:
                self._wakings[pid] += 1
            if group > 1 and group not in reapers:
                # This also reaches a process that forks and exits faster than the table is read.
                processes.send_signal(-group, signal.SIGSTOP)
            if self._wakings[pid] >= _MAX_WAKINGS:
                processes.send_signal(pid, signal.SIGKILL)
            else:
                processes.send_signal(pid, signal.SIGSTOP)


def _living_below(reapers: list[int]) -> list[tuple[int, int]]:
    """Each living process with its group, parents first."""
    table = processes.process_table()
    found = []
    for reaper in reapers:
        for pid, group, is_alive in processes.take_descendants(reaper, table):
            if is_alive:
                found.append((pid, group))
    return found


def _stop_parents_first(reapers: list[int]) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    parents = reapers
    for _ in range(_MAX_GENERATIONS):
        table = processes.process_table()
        children = []
        for parent in parents:
            children += [pid for pid, _, is_alive in table.get(parent, ()) if is_alive]
        if not children:
            return
        for pid in children:
            processes.send_signal(pid, signal.SIGSTOP)
        while time.monotonic() < deadline and not all(processes.is_stopped(pid) for pid in children):
            time.sleep(0.001)
        parents = children

"""Stops all that commands have started, and later lets it go on, with no process the wiser.

A shell that sees its child stop takes the terminal back and reports a stopped job. So parents are stopped before their
children, and go on after them: by the time that a parent looks, there is nothing to report.
"""

import signal
import time

from . import processes

_STOP_SECONDS = 0.5  # a process that is inside the kernel stops when it comes out, which need not be waited for
_CHECK_SECONDS = 0.1
_MAX_GENERATIONS = 64  # what lies deeper is stopped at the next check
_MAX_WAKINGS = 5


class Freezer:
    def __init__(self) -> None:
        self.next_check: float | None = None  # None while commands may run
        self._stopped_before: set[int] = set()  # by something else, and so not ours to continue
        self._wakings: dict[int, int] = {}  # for each process that is known, how often it has got going again
        self._is_complete = False  # all were stopped at the last check, so none can have forked unless one has woken

    @property
    def is_frozen(self) -> bool:
        return self.next_check is not None

    def freeze(self, reapers: list[int]) -> None:
        """Call it again at `next_check`, for as long as all is to stay stopped."""
        if self.next_check is None:
            self._stopped_before = {pid for pid, _ in _below(reapers) if processes.is_stopped(pid)}
            _stop_by_generation(reapers)
            self._stop_the_rest(reapers)
        elif self.next_check > time.monotonic():
            return
        elif not (self._is_complete and all(map(processes.is_stopped, self._wakings))):
            self._stop_the_rest(reapers)
        self.next_check = time.monotonic() + _CHECK_SECONDS

    def thaw(self, reapers: list[int]) -> None:
        if self.next_check is None:
            return
        for pid, _ in reversed(_below(reapers)):
            if pid not in self._stopped_before:
                processes.send_signal(pid, signal.SIGCONT)
        self.next_check = None
        self._wakings = {}

    def _stop_the_rest(self, reapers: list[int]) -> None:
        """A process may have forked as it was stopped, or may have set a timer that sends it SIGCONT."""
        found = _below(reapers)
        self._wakings = {pid: self._wakings.get(pid, 0) for pid, _ in found}
        self._is_complete = True
        for pid, group in found:
            will_stop = processes.is_about_to_stop(pid)  # asked first, since it may stop between the two questions
            if processes.is_stopped(pid):
                continue
            self._is_complete = False
            if not will_stop:
                self._wakings[pid] += 1
            if group > 1 and group not in reapers:
                # A signal to the group also reaches a process that forks and exits faster than the table is read.
                processes.send_signal(-group, signal.SIGSTOP)
            keeps_waking = self._wakings[pid] >= _MAX_WAKINGS
            processes.send_signal(pid, signal.SIGKILL if keeps_waking else signal.SIGSTOP)


def _below(reapers: list[int]) -> list[tuple[int, int]]:
    """Each living process with its group, parents first."""
    table = processes.process_table()
    return [(pid, group) for root in reapers for pid, group, lives in processes.descendants(root, table) if lives]


def _stop_by_generation(parents: list[int]) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    for _ in range(_MAX_GENERATIONS):
        table = processes.process_table()
        children = [pid for parent in parents for pid, _, lives in table.get(parent, ()) if lives]
        if not children:
            return
        for pid in children:
            processes.send_signal(pid, signal.SIGSTOP)
        while time.monotonic() < deadline and not all(map(processes.is_stopped, children)):
            time.sleep(0.001)
        parents = children

"""When a command last used the processor. One that has not since a file changed cannot have changed it."""

import time

from . import kernel, processes

_FIRST_SECONDS, _USUAL_SECONDS = 0.015, 0.1  # between samples; a job that only waits is soon known to


def _processor_time(pid: int) -> int | None:
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)  # the clock of all its threads
    except OSError:
        return None


class Activity:
    def __init__(self) -> None:
        self._times: dict[int, int | None] = {}
        self._is_complete = False  # `_times` has every process that there is
        self._last_active = self.due = self._pause = 0.0
        self._is_exact: bool | None = None

    def note(self) -> None:
        """A command starts or ends."""
        self._saw_activity()
        self._pause = _FIRST_SECONDS
        self.due = self._last_active + self._pause

    def _saw_activity(self) -> None:
        self._last_active = time.monotonic()
        self._is_complete = False

    def sample(self, reapers: list[int]) -> None:
        """The process table is read only when all that are known have been still, since none can then have forked."""
        times = {pid: _processor_time(pid) for pid in self._times}
        if times != self._times or not self._has_exact_clocks():
            self._saw_activity()
        elif not self._is_complete:
            table = processes.process_table()
            pids = [*reapers, *(each[0] for pid in reapers for each in processes.descendants(pid, table))]
            known, times = times, {pid: _processor_time(pid) for pid in pids}
            if any(known.get(pid, -1) != each for pid, each in times.items()):
                self._saw_activity()
            else:
                self._is_complete = True
        self._times = times
        self._pause = min(2 * self._pause, _USUAL_SECONDS)
        self.due = time.monotonic() + self._pause

    def quiet(self, reapers: list[int]) -> int:
        """In nanoseconds."""
        self.sample(reapers)
        return int((time.monotonic() - self._last_active) * 1e9) if self._is_complete else 0

    def _has_exact_clocks(self) -> bool:
        """gVisor counts in ticks, within which a file can be written."""
        if self._is_exact is None:
            readings = {_processor_time(0) for _ in range(8)} if kernel.LINUX else set()
            self._is_exact = len(readings) > 4
        return self._is_exact

"""Tells each supervisor that this process still runs, for as long as it has commands.

Nothing checks protected paths while the process is suspended, and SIGSTOP cannot be caught. So a supervisor stops its
commands when the beats stop. They come from a thread, since a program may well block its event loop while a job works.
"""

import _thread
import os
import threading
import time
from collections.abc import Callable

_BEAT_SECONDS = 0.1

Beat = Callable[[], bool]  # It sends one beat, and returns whether more are wanted.


class _Heartbeat:
    """One thread for all sandboxes, which ends when none wants it."""

    def __init__(self) -> None:
        self._reset()
        # A forked child must not write to its parent's streams.
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._beats: set[Beat] = set()
        self._is_running = False

    def add(self, beat: Beat) -> None:
        with self._lock:
            self._beats.add(beat)
            if not self._is_running:
                # `Thread.start` would hold up the event loop until the new thread runs.
                _thread.start_new_thread(self._run, ())
                self._is_running = True

    def _run(self) -> None:
        while True:
            time.sleep(_BEAT_SECONDS)
            with self._lock:
                self._beats = {beat for beat in self._beats if beat()}
                if not self._beats:
                    self._is_running = False
                    return


heartbeat = _Heartbeat()

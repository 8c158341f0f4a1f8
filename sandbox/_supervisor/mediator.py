"""Answers the system calls that a seccomp filter cannot judge alone.

The filter suspends each such call, and notifies a thread that does nothing else. So a caller that is slow to
read can hold up other such calls, but never a deadline or a kill. If the thread has gone, the kernel fails
these calls.

Under Landlock, `metadata` and `scheduling` decide on what Landlock does not govern. The thread is then the
watchdog's. It has the commands' user and no capabilities, so it can do nothing that they could not do
unconfined. With command rules or an audit log, `execs` passes each exec to the host. Where there is no
watchdog the thread is the supervisor's, since Yama lets only an ancestor read a process's memory.
"""

import _thread
import errno
import os
import select

from . import kernel, metadata, scheduling, seccomp
from .listener import Notification, wake_on_this_processor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .execs import Execs


class Mediator:
    def __init__(self, writable: list[str], user: tuple[int, int] | None, execs: "Execs | None") -> None:
        """`user` is the commands' user and group, if those are not this process's."""
        self._writable = writable
        self._user = user
        self._execs = execs
        self._writable_fds: list[int] = []
        calls = (*metadata.CALLS, *scheduling.CALLS, *seccomp.EXEC_CALLS, "prctl")
        self._call_names = {seccomp.number_of(call): call for call in calls}

    def start(self, listener: int, *, is_confined: bool) -> None:
        """Call it before any command runs, so that none can have swapped a writable path for a link.

        `is_confined` says that this process has just the rights that commands have.
        """
        self._writable_fds = [os.open(path, os.O_PATH) for path in self._writable if os.path.exists(path)]
        wake_on_this_processor(listener)
        _thread.start_new_thread(self._serve, (listener, is_confined))

    def _serve(self, listener: int, is_confined: bool) -> None:
        try:
            if not is_confined:
                self._give_up_rights()
            poller = select.poll()
            poller.register(listener, select.POLLIN)
            while self._run_once(poller, listener, is_confined):
                pass
        except ConnectionError:
            pass  # The supervisor has gone.
        finally:
            os.close(listener)  # Callers then get an error, instead of waiting for ever.
            if self._execs:
                self._execs.host.close()  # On this, the host ends the sandbox.

    def _give_up_rights(self) -> None:
        if self._user:
            if self._execs:
                kernel.set_real_ids(*self._user)  # The kernel asks for these before it shows a process's tag.
            kernel.use_files_as(*self._user)
        kernel.drop_capabilities()

    def _run_once(self, poller: "select.poll", listener: int, is_confined: bool) -> bool:
        """Returns False when the last filtered process has ended."""
        execs = self._execs
        timeout = None
        if execs:
            poller.register(execs.host, execs.events_to_wait_for())
            timeout = execs.milliseconds_to_wait()
        for fd, events in poller.poll(timeout):
            if execs and fd != listener:
                execs.serve_host(events, is_confined)
            elif events == select.POLLIN:
                self._answer_next(listener)
            else:
                return False
        if execs:
            execs.end_round()
        return True

    def _answer_next(self, listener: int) -> None:
        try:
            notification = Notification(listener)
        except (FileNotFoundError, InterruptedError):
            return  # The caller was interrupted or killed meanwhile.
        call = self._call_names[notification.number]
        try:
            if call in metadata.CALLS:
                self._change_metadata(notification, call)
            elif call in scheduling.CALLS:
                _judge_scheduling(notification, call)
            else:
                assert self._execs is not None
                self._execs.handle(notification, call)
        except OSError as error:
            notification.finish(error.errno or errno.EPERM)

    def _change_metadata(self, notification: Notification, call: str) -> None:
        proc_directory = notification.open_proc_directory()
        try:
            metadata.carry_out(call, notification.registers, proc_directory, self._writable_fds)
        finally:
            os.close(proc_directory)
        notification.finish()


def _judge_scheduling(notification: Notification, call: str) -> None:
    if scheduling.targets_sandbox(call, notification.registers):
        notification.proceed()
    else:
        notification.finish(errno.EPERM)

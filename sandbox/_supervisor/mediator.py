"""Answers the system calls that Landlock does not govern, and that a seccomp filter cannot judge alone.

The filter suspends each such call and notifies a thread of the watchdog; see seccomp_unotify(2). That thread
has the commands' user and no capabilities, so it can do nothing that they could not do unconfined.
`metadata` and `scheduling` decide. If the watchdog has gone, the kernel fails these calls.
"""

import _thread
import errno
import fcntl
import os
import select
import struct

from . import kernel, metadata, scheduling, seccomp

_IOCTL_NOTIF_RECV = 0xC0502100
_IOCTL_NOTIF_SEND = 0xC0182101
_IOCTL_NOTIF_ID_VALID = 0x40082102
_IOCTL_NOTIF_SET_FLAGS = 0x40082104
_FD_SYNC_WAKE_UP = 1  # Wake the other side on this processor, which is faster.
_FLAG_CONTINUE = 1  # The kernel goes on with the caller's own call.
# An identifier, the thread, flags, the call's number, the architecture, an address, and six arguments.
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")
# The identifier, the result, minus the errno, and flags.
_RESPONSE = struct.Struct("=QqiI")


class Mediator:
    def __init__(self, writable: list[str], user: tuple[int, int] | None) -> None:
        """`user` is the commands' user and group, if those are not this process's."""
        self._writable = writable
        self._user = user
        self._writable_fds: list[int] = []
        self._call_names = {seccomp.number_of(call): call for call in (*metadata.CALLS, *scheduling.CALLS)}

    def start(self, listener: int) -> None:
        """Call it before any command runs, so that none can have swapped a writable path for a link."""
        self._writable_fds = [os.open(path, os.O_PATH) for path in self._writable if os.path.exists(path)]
        try:  # noqa: SIM105 - importing contextlib would slow every start
            fcntl.ioctl(listener, _IOCTL_NOTIF_SET_FLAGS, _FD_SYNC_WAKE_UP)
        except OSError:
            pass  # Linux has this from 6.6. Without it, an answer only takes longer.
        _thread.start_new_thread(self._serve, (listener,))

    def _serve(self, listener: int) -> None:
        try:
            if self._user:
                kernel.use_files_as(*self._user)
            kernel.drop_capabilities()
            poller = select.poll()
            poller.register(listener, select.POLLIN)
            # The listener hangs up when the last filtered process has ended.
            while poller.poll() == [(listener, select.POLLIN)]:
                try:
                    self._answer(listener)
                except (FileNotFoundError, InterruptedError):
                    continue  # The caller was interrupted or killed meanwhile.
        finally:
            os.close(listener)  # Callers then get an error, instead of waiting for ever.

    def _answer(self, listener: int) -> None:
        notification = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(listener, _IOCTL_NOTIF_RECV, notification)
        identifier, thread, _, number, _, _, *registers = _NOTIFICATION.unpack(notification)
        call = self._call_names[number]
        error_number = 0
        flags = 0
        try:
            if call in metadata.CALLS:
                self._change_metadata(listener, identifier, thread, call, registers)
            elif scheduling.targets_sandbox(call, registers):
                flags = _FLAG_CONTINUE
            else:
                error_number = errno.EPERM
        except OSError as error:
            error_number = error.errno or errno.EPERM
        fcntl.ioctl(listener, _IOCTL_NOTIF_SEND, _RESPONSE.pack(identifier, 0, -error_number, flags))

    def _change_metadata(self, listener: int, identifier: int, thread: int, call: str, registers: list[int]) -> None:
        proc_directory = os.open(f"/proc/{thread}", os.O_PATH)
        try:
            # If the caller has died, its ID may be a process of the host's by now. While the notification
            # is still valid, the directory that was just opened is the caller's.
            fcntl.ioctl(listener, _IOCTL_NOTIF_ID_VALID, struct.pack("=Q", identifier))
            metadata.carry_out(call, registers, proc_directory, self._writable_fds)
        finally:
            os.close(proc_directory)

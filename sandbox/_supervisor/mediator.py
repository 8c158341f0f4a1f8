"""Answers the system calls that Landlock does not govern, and that a filter cannot judge by itself.

The filter hands each to a thread of the keeper, which has the commands' user and no capabilities. `metadata` and
`scheduling` decide. If the keeper has gone, the kernel fails these calls.
"""

import _thread
import errno
import fcntl
import os
import select
import struct

from . import kernel, metadata, scheduling, seccomp

_RECEIVE, _SEND, _IS_VALID, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40082104
_WAKE_ON_THIS_PROCESSOR, _GO_ON = 1, 1
_REQUEST, _ANSWER = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")


class Mediator:
    def __init__(self, writable: list[str], user: tuple[int, int] | None) -> None:
        """`user` is the commands', if that is not this process's."""
        self._writable, self._user = writable, user
        self._places: list[int] = []
        self._names = {seccomp.number_of(call): call for call in (*metadata.CALLS, *scheduling.CALLS)}

    def start(self, listener: int) -> None:
        """Before any command runs, so that none can have swapped a place for a link."""
        self._places = [os.open(path, os.O_PATH) for path in self._writable if os.path.exists(path)]
        try:  # noqa: SIM105 - importing contextlib would slow every start
            fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_THIS_PROCESSOR)
        except OSError:
            pass  # before Linux 6.6 an answer only takes longer
        _thread.start_new_thread(self._serve, (listener,))

    def _serve(self, listener: int) -> None:
        try:
            if self._user:
                kernel.use_files_as(*self._user)
            kernel.drop_capabilities()
            poller = select.poll()
            poller.register(listener, select.POLLIN)
            while poller.poll() == [(listener, select.POLLIN)]:  # it hangs up when the last process has ended
                try:  # noqa: SIM105
                    self._answer(listener)
                except (FileNotFoundError, InterruptedError):
                    pass  # the caller was interrupted or killed meanwhile
        finally:
            os.close(listener)  # or callers would wait for ever

    def _answer(self, listener: int) -> None:
        request = bytearray(_REQUEST.size)
        fcntl.ioctl(listener, _RECEIVE, request)
        identifier, thread, _, number, _, _, *registers = _REQUEST.unpack(request)
        call, failure, flags = self._names[number], 0, 0
        try:
            if call in metadata.CALLS:
                self._change_file(listener, identifier, thread, call, registers)
            elif scheduling.stays_inside(call, registers):
                flags = _GO_ON
            else:
                failure = errno.EPERM
        except OSError as error:
            failure = error.errno or errno.EPERM
        fcntl.ioctl(listener, _SEND, _ANSWER.pack(identifier, 0, -failure, flags))

    def _change_file(self, listener: int, identifier: int, thread: int, call: str, registers: list[int]) -> None:
        directory = os.open(f"/proc/{thread}", os.O_PATH)
        try:
            fcntl.ioctl(listener, _IS_VALID, struct.pack("=Q", identifier))  # or the number may be another's by now
            metadata.carry_out(call, registers, directory, self._places)
        finally:
            os.close(directory)

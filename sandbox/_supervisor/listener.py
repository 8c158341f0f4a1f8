"""The descriptor on which a seccomp filter's notifications arrive, and are answered. See seccomp_unotify(2)."""

import fcntl
import os
import struct

_IOCTL_NOTIF_RECV = 0xC0502100
_IOCTL_NOTIF_SEND = 0xC0182101
_IOCTL_NOTIF_ID_VALID = 0x40082102
_IOCTL_NOTIF_SET_FLAGS = 0x40082104
_FD_SYNC_WAKE_UP = 1  # Wake the other side on this processor, which is faster.
_FLAG_CONTINUE = 1
# An identifier, the thread, flags, the call's number, the architecture, an address, and six arguments.
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")
# The identifier, the result, minus the errno, and flags.
_RESPONSE = struct.Struct("=QqiI")


def wake_on_this_processor(listener: int) -> None:
    try:  # noqa: SIM105 - importing contextlib would slow every start
        fcntl.ioctl(listener, _IOCTL_NOTIF_SET_FLAGS, _FD_SYNC_WAKE_UP)
    except OSError:
        pass  # Linux has this from 6.6. Without it, an answer only takes longer.


class Notification:
    """A system call that waits for its answer."""

    def __init__(self, listener: int) -> None:
        """Take the next one. Raises FileNotFoundError if its caller was interrupted or killed meanwhile."""
        received = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(listener, _IOCTL_NOTIF_RECV, received)
        identifier, thread, _, number, _, _, *registers = _NOTIFICATION.unpack(received)
        self._listener = listener
        self._identifier = identifier
        self.thread: int = thread
        self.number: int = number
        self.registers: list[int] = registers

    def is_waiting(self) -> bool:
        """Once it is not, the caller's ID may be that of another process, even one of the host's."""
        try:
            fcntl.ioctl(self._listener, _IOCTL_NOTIF_ID_VALID, struct.pack("=Q", self._identifier))
        except OSError:
            return False
        return True

    def open_proc_directory(self) -> int:
        """If the call still waits after the directory has been opened, that is the caller's."""
        directory = os.open(f"/proc/{self.thread}", os.O_PATH)
        if not self.is_waiting():
            os.close(directory)
            raise ProcessLookupError
        return directory

    def proceed(self) -> None:
        """The kernel goes on with the caller's own call."""
        self._respond(0, _FLAG_CONTINUE)

    def finish(self, error_number: int = 0) -> None:
        """The call is not made. It fails with this errno, or seems to succeed."""
        self._respond(error_number, 0)

    def _respond(self, error_number: int, flags: int) -> None:
        response = _RESPONSE.pack(self._identifier, 0, -error_number, flags)
        try:  # noqa: SIM105 - importing contextlib would slow every start
            fcntl.ioctl(self._listener, _IOCTL_NOTIF_SEND, response)
        except FileNotFoundError:
            pass  # The caller was interrupted or killed meanwhile.

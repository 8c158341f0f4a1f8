"""The messages between host and supervisor: a kind, a channel, a length and a payload.

The host's structured payloads are marshalled. The supervisor's are only bytes and numbers of fixed size,
since the host distrusts it, and `marshal` is not safe on untrusted input.
"""

import struct

# Raise this with any change that a supervisor or a file server of the last release would not understand. A kept
# sandbox of another number is not taken over, but started again from its disk.
PROTOCOL = 1

# Sent by either side.
DATA = 1
END = 2  # No more DATA follows in this direction.
CREDIT = 3  # The receiver has consumed this many bytes, so as many more may be sent.
CLOSE = 4  # A connection, or a pause, is over.
# The host's heartbeat, with the nanoseconds for which it has just been suspended. Unless that is 0, the
# supervisor postpones its deadlines and answers with an empty BEAT.
BEAT = 5

# Sent by the host.
CHECK_DIRECTORY = 6  # With a path. The answer is END if it and all above it are directories and no links, or CLOSE.
ACCEPT_AGENT = 7  # Carry the next connection to the ssh agent's socket on this channel. ACCEPT is the answer.
SET_KNOWN_HOSTS = 8  # With the file's content. END is the answer.
SET_ALLOWED = 9  # With the argument of `ProxyPorts.set_allowed`. END is the answer.
START = 10  # With `main.Settings`.
SPAWN = 11  # With the arguments of `starter.Request`.
CONNECT = 12  # With the arguments of `channels.Dial`.
KILL = 13
SIGNAL = 14
RESIZE = 15
SERVE = 17  # As SPAWN, for a program of ours that only answers requests, and is never paused.
PAUSE = 18  # Stop all commands until this channel is closed. END is the answer.
REMEMBER = 19  # With a label for this channel, which a kept sandbox gives its next host. See `keeping`.

# Sent by the supervisor.
READY = 20
STDERR = 21
EXIT = 22  # With the exit code and flags.
GONE = 23  # The last process that a command left behind has ended.
ACCEPT = 24  # A connection is open.
USAGE = 25  # With USED, just before a command's EXIT.
KEPT = 26  # Before READY, to a host that takes over: this channel is in use, and has this label.
REPLACED = 27  # Another host has taken over.

# The data of this channel is itself frames, of the kinds below. In place of a channel, each has the number
# that the supervisor gave an exec. See `execs`.
EXEC_CHANNEL = 0
EXEC = 30  # With EXEC_HEADING, and then the directory, the program and its arguments, with NUL between them.
EXEC_WITHDRAWN = 31  # The process that waited for this answer has gone.
EXEC_UNAVAILABLE = 32  # With the reason why no exec will be reported.
EXEC_ALLOWED = 33  # From the host, with the program's tag.
EXEC_REFUSED = 34  # From the host, with a line for the process's standard error.
EXEC_HEADING = struct.Struct("!IqB")  # The thread, its tag, and these flags.
EXEC_CUT_SHORT = 1  # The arguments past MAX_EXEC_BYTES are missing.
EXEC_UNREADABLE = 2
MAX_EXEC_BYTES = 1 << 20  # The most that command rules judge.
MAX_TAG = (1 << 62) - 1

# The methods of the requests that `proxy_ports` makes to the proxy, for a program that knows of no proxy.
DIRECT = b"DIRECT"  # The program's own data follows.
LOOKUP = b"LOOKUP"  # No connection follows: the program looked up a name that is not on the allow-list.

HEADER = struct.Struct("!BII")  # The kind, the channel and the payload's length.
NUMBER = struct.Struct("!q")
PAIR = struct.Struct("!ii")
USED = struct.Struct("!QQ")  # Microseconds of processor time, and the KiB of the largest process.

# Flags beside an exit code.
KILLED = 1
TIMED_OUT = 2
OUT_OF_MEMORY = 4
OUT_OF_PROCESSES = 8
LINGERING = 16  # Processes outlive the command, and GONE follows.
NOT_STARTED = 32  # The code is an errno, or one of these.
NO_SUCH_USER = -1
CANNOT_CHANGE_USER = -2

CHUNK = 128 << 10  # The most data in one frame.
WINDOW = 512 << 10  # The credit with which each direction of a channel starts.
LAST_OUTPUT = 1 << 20  # The most that a pipe can hold. It is sent without credit when its command ends.
MAX_TRUSTED_PAYLOAD = 1 << 30  # For frames from the host. The host itself takes no more than CHUNK.
MAX_CONNECTIONS = 256
SILENCE_SECONDS = 0.5  # A host that sends nothing for this long is taken to be suspended.
FIRST_INBOUND_CHANNEL = 1 << 31  # The supervisor numbers channels from here, and the host from 1.
FIRST_RESERVED_CHANNEL = FIRST_INBOUND_CHANNEL - 16
LASTING_PAUSE = FIRST_RESERVED_CHANNEL  # Deadlines are postponed by a pause on it, which outlasts the host.
VARIABLES = FIRST_RESERVED_CHANNEL + 1  # Its label has what the entrypoint exported.
JOB_COUNT = FIRST_RESERVED_CHANNEL + 2


def encode(kind: int, channel: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(kind, channel, len(payload)) + payload


class Decoder:
    """Splits a byte stream into (kind, channel, payload), whatever pieces it arrives in."""

    def __init__(self, max_payload: int, header: struct.Struct = HEADER) -> None:
        self._max_payload = max_payload
        self._header = header
        self._incomplete = b""

    def feed(self, data: bytes) -> list[tuple[int, int, bytes]]:
        """Returns the frames that are now complete. Raises ValueError for one that is too long."""
        data = self._incomplete + data
        header_size = self._header.size
        frames = []
        start = 0
        while len(data) - start >= header_size:
            kind, channel, length = self._header.unpack_from(data, start)
            # This is checked before the payload arrives, so that a false length cannot fill memory.
            if length > self._max_payload:
                raise ValueError(f"a frame of {length} bytes")
            payload_start = start + header_size
            end = payload_start + length
            if end > len(data):
                break
            frames.append((kind, channel, data[payload_start:end]))
            start = end
        self._incomplete = data[start:]
        return frames

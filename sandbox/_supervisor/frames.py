"""The messages between host and supervisor: a kind, a channel, a length and a payload.

The host's structured payloads are marshalled. The supervisor's are fixed-size numbers, since the host distrusts it.
"""

import struct

# Either way.
DATA = 1
END = 2  # no more DATA in this direction
CREDIT = 3  # the receiver has consumed this many bytes
CLOSE = 4  # a connection is over
BEAT = 5  # the host runs, after this many nanoseconds in which it did not; unless that is 0, it is answered
# From the host.
START = 10
SPAWN = 11
CONNECT = 12
KILL = 13
SIGNAL = 14
RESIZE = 15
SERVE = 17  # as SPAWN, for a program of ours that only answers requests
PAUSE = 18  # stop all commands until this channel is closed; answered by END
# From the supervisor.
READY = 20
STDERR = 21
EXIT = 22
GONE = 23  # the last process that a command left behind has ended
ACCEPT = 24  # a connection is open

# Methods of the request that the supervisor puts before a connection which a program made with no word of a proxy.
DIRECT = b"DIRECT"
LOOKUP = b"LOOKUP"  # no connection follows: the name is not on the list

HEADER = struct.Struct("!BII")
NUMBER = struct.Struct("!q")
PAIR = struct.Struct("!ii")

# Flags beside an exit code.
KILLED = 1
TIMED_OUT = 2
OUT_OF_MEMORY = 4
OUT_OF_PROCESSES = 8
LINGERING = 16  # processes outlive the command; GONE follows
NOT_STARTED = 32  # the code is an errno

CHUNK = 128 << 10
WINDOW = 512 << 10  # what may be under way on one channel without credit
LAST_OUTPUT = 1 << 20  # what a pipe can hold, sent without credit when its command ends
MAX_CONNECTIONS = 256
SILENCE_SECONDS = 0.5  # a host that sends nothing for this long is taken to be suspended
FIRST_INBOUND_CHANNEL = 1 << 31


def encode(kind: int, channel: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(kind, channel, len(payload)) + payload


class Decoder:
    """Splits a byte stream into (kind, channel, payload), whatever pieces it arrives in."""

    def __init__(self, max_payload: int, header: struct.Struct = HEADER) -> None:
        self._max_payload, self._header = max_payload, header
        self._rest = b""

    def feed(self, data: bytes) -> list[tuple[int, int, bytes]]:
        data = self._rest + data
        frames, start, size = [], 0, self._header.size
        while len(data) - start >= size:
            kind, channel, length = self._header.unpack_from(data, start)
            if length > self._max_payload:
                raise ValueError(f"a frame of {length} bytes")
            if len(data) - start < size + length:
                break
            start += size + length
            frames.append((kind, channel, data[start - length : start]))
        self._rest = data[start:]
        return frames

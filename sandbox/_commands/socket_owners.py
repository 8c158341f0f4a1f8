"""Asks the kernel which user is at the other end of a loopback connection. Everything here blocks."""

import socket
import struct
import sys
from ipaddress import ip_address

Endpoint = tuple[str, int]

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_EVERY_STATE = 0xFFFFFFFF
_NO_COOKIE = b"\xff" * 8
_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_QUESTION = struct.Struct("=BBxxI36s4x8s")  # inet_diag_req_v2
_ANSWER = struct.Struct("=4x4s44x12xII")  # of inet_diag_msg: the ports, the user and the inode


def owner_of(local: Endpoint, remote: Endpoint) -> int | None:
    """The user who holds the IPv4 TCP socket with these two ends, or None if nobody does.

    A socket that its program has closed has no inode, and the kernel reports it as root's. So it counts as nobody's.
    """
    try:
        return _ask_netlink(local, remote)
    except OSError:
        # Some kernels, such as gVisor's, have only the table. It is not the first choice because reading it takes
        # longer with every socket that the machine has.
        return _search_table(local, remote)


def _ask_netlink(local: Endpoint, remote: Endpoint) -> int | None:
    if sys.platform != "linux":
        raise OSError("only Linux has netlink")
    ports = struct.pack("!HH", local[1], remote[1])
    addresses = struct.pack("16s16s", socket.inet_aton(local[0]), socket.inet_aton(remote[0]))
    question = _QUESTION.pack(socket.AF_INET, socket.IPPROTO_TCP, _EVERY_STATE, ports + addresses, _NO_COOKIE)
    header = _HEADER.pack(_HEADER.size + len(question), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(5)
        kernel.send(header + question)
        answer = kernel.recv(4096)
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        raise OSError("the kernel described no socket")
    found_ports, user, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # If the connection has gone, the kernel describes a listener on the same port instead.
    if found_ports != ports or not inode:
        return None
    return int(user)


def _search_table(local: Endpoint, remote: Endpoint) -> int | None:
    # A program with an IPv6 socket, such as Java, reaches an IPv4 address under its mapped spelling.
    for table, prefix in (("/proc/net/tcp", ""), ("/proc/net/tcp6", "::ffff:")):
        wanted = [_as_in_table(prefix + address, port) for address, port in (local, remote)]
        try:
            with open(table) as rows:
                for fields in map(str.split, rows):
                    if fields[1:3] == wanted and fields[9] != "0":
                        return int(fields[7])
        except OSError:
            continue
    return None


def _as_in_table(address: str, port: int) -> str:
    words = struct.iter_unpack("=I", ip_address(address).packed)
    return "".join(f"{word:08X}" for (word,) in words) + f":{port:04X}"

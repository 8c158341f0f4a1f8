"""The ports on the sandbox's loopback that lead to the host's proxy.

Programs that ignore the proxy's variables look a name up. One on the allow-list gets a loopback address of its own,
on which its ports are opened. This only guides programs: the host decides on every connection.
"""

import socket
import struct

from . import frames

Allowed = list[tuple[str, tuple[int, ...]]]  # a name, `*.suffix` or `*`, and its ports

_LOOPBACK = "127.0.0.1"
_USUAL_PORTS = (22, 80, 443)  # opened for every name, so that a denial can name the port
_MAX_NAMES = 200
_ADDRESS_QUESTION = b"\0\1\0\1"
_NO_SUCH_NAME = 3


class Doors:
    def __init__(self, proxy_port: int, allowed: Allowed) -> None:
        self._allowed = allowed
        self.listeners: dict[int, tuple[socket.socket, bytes]] = {}  # with what the proxy is told first
        self._addresses: dict[str, str] = {}
        self._denied: set[str] = set()
        self._count = 0
        self._listen(_LOOPBACK, proxy_port, b"")
        for name, ports in allowed:
            for address in _loopback_addresses(name):
                self._open(name, address, ports)
        self.resolver: socket.socket | None = socket.socket(type=socket.SOCK_DGRAM)
        self.resolver.setblocking(False)
        try:
            self.resolver.bind((_LOOPBACK.encode(), 53))
        except OSError:  # where low ports are closed, only the proxy's own is left
            self.resolver.close()
            self.resolver = None

    def sockets(self) -> list[socket.socket]:
        return [*(listener for listener, _ in self.listeners.values()), *filter(None, [self.resolver])]

    def _listen(self, address: str, port: int, request: bytes) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family, backlog=1024)
        listener.setblocking(False)
        self.listeners[listener.fileno()] = listener, request

    def _open(self, name: str, address: str, ports: tuple[int, ...]) -> None:
        host = f"[{name}]" if ":" in name else name
        for port in set(ports):
            try:
                self._listen(address, port, _request(frames.DIRECT, f"{host}:{port}"))
            except OSError:
                continue  # a command's own server has it

    def answer(self) -> bytes | None:
        """Answer one question. Returns a request for the proxy, if it should hear of a denial."""
        assert self.resolver is not None
        try:
            query, asker = self.resolver.recvfrom(512)
            name, end = _name_in(query)
            address = self._address_of(name)
            has_record = address is not None and query[end : end + 4] == _ADDRESS_QUESTION
            header = query[:2] + struct.pack("!5H", 0x8180 | (0 if address else _NO_SUCH_NAME), 1, has_record, 0, 0)
            record = b"\xc0\x0c" + _ADDRESS_QUESTION + struct.pack("!IH", 0, 4) + socket.inet_aton(address or "0")
            self.resolver.sendto(header + query[12 : end + 4] + record * has_record, asker)
        except (OSError, ValueError, IndexError):
            return None
        if (
            address
            or "." not in name
            or name.endswith(".arpa")
            or name in self._denied
            or len(self._denied) > _MAX_NAMES
        ):
            return None
        self._denied.add(name)
        return _request(frames.LOOKUP, name)

    def _address_of(self, name: str) -> str | None:
        if name == "localhost":
            return _LOOPBACK
        matching = [
            ports for each, ports in self._allowed if name == each or (each[0] == "*" and name.endswith(each[1:]))
        ]
        if matching and name not in self._addresses:
            if len(self._addresses) >= _MAX_NAMES:
                self._forget(next(iter(self._addresses)))
            self._count += 1
            address = self._addresses[name] = f"127.77.{self._count // 250 % 250}.{self._count % 250 + 1}"
            self._open(name, address, sum(matching, _USUAL_PORTS))
        return self._addresses.get(name)

    def _forget(self, name: str) -> None:
        address = self._addresses.pop(name)
        for fd in [fd for fd, (listener, _) in self.listeners.items() if listener.getsockname()[0] == address]:
            self.listeners.pop(fd)[0].close()


def _loopback_addresses(name: str) -> list[str]:
    """Where programs look for an entry that means the host's loopback. They ask no resolver for these."""
    if name == "localhost":
        return [_LOOPBACK, "::1"]
    is_address = name == "::1" or (name.startswith("127.") and name.replace(".", "").isdecimal())
    return [name] if is_address else []


def _name_in(query: bytes) -> tuple[str, int]:
    """The name that a DNS query asks for, and where it ends."""
    labels, place = [], 12
    while length := query[place]:
        labels.append(query[place + 1 : place + 1 + length])
        place += 1 + length
    if not all(label.replace(b"-", b"a").replace(b"_", b"a").isalnum() for label in labels):
        raise ValueError
    return b".".join(labels).lower().decode(), place + 1


def _request(method: bytes, target: str) -> bytes:
    return b"%s %s HTTP/1.0\r\n\r\n" % (method, target.encode())

"""The ports on the sandbox's loopback that lead to the host's proxy, and the DNS server that leads to them.

Most programs find the proxy's own port through the proxy variables. One that ignores those looks its
destination up instead. A name on the allow-list then gets a loopback address of its own, on which its ports
are opened. A connection to one of those goes to the proxy too, preceded by a request that names it.

None of this enforces anything. The sandbox has no other network, and the host decides on every connection.
"""

import socket
import struct

from . import frames

Allowed = list[tuple[str, tuple[int, ...]]]  # Each is a name, `*.suffix` or `*`, with its ports.

_LOOPBACK = "127.0.0.1"
_USUAL_PORTS = (22, 80, 443)  # These are opened for every allowed name, so that a denial can name the port.
_MAX_NAMES = 200  # A command can invent names without end, and each costs descriptors or a notice.

# DNS, as in RFC 1035.
_DNS_PORT = 53
_MAX_QUERY_BYTES = 512
_HEADER_BYTES = 12
_TYPE_A_CLASS_IN = b"\0\1\0\1"
_POINTER_TO_QUESTION = b"\xc0\x0c"
_RESPONSE_FLAGS = 0x8180  # A response, with recursion desired and available.
_NO_SUCH_NAME = 3


class ProxyPorts:
    def __init__(self, proxy_port: int, allowed: Allowed) -> None:
        self._allowed: Allowed = []
        # By descriptor: a listener, and the request that the proxy gets before a connection's own data.
        self.listeners: dict[int, tuple[socket.socket, bytes]] = {}
        self._addresses: dict[str, str] = {}  # By name, the oldest first.
        self._addresses_given = 0
        self._reported_denials: set[str] = set()

        self._listen(_LOOPBACK, proxy_port, b"")
        self.set_allowed(allowed)
        self.resolver = _bind_resolver()

    def set_allowed(self, allowed: Allowed) -> None:
        """Follow this list from now on.

        A port of the host's loopback that it lacks is the sandbox's own again. A name that it lacks keeps its
        listeners, so that a program which remembers the address gets a denial that names the host.
        """
        before = _loopback_ports(self._allowed)
        after = _loopback_ports(allowed)
        self._allowed = allowed
        self._reported_denials.clear()
        for fd, (listener, proxy_request) in list(self.listeners.items()):
            place = listener.getsockname()[:2]
            if proxy_request and before.get(place) != after.get(place):
                del self.listeners[fd]
                listener.close()
        # A port that is open already refuses a second listener, and so stays as it is.
        for (address, port), name in after.items():
            self._open_ports(name, address, (port,))
        for name, address in self._addresses.items():
            self._open_ports(name, address, self._ports_of(name))

    def sockets(self) -> list[socket.socket]:
        sockets = [listener for listener, _ in self.listeners.values()]
        if self.resolver:
            sockets.append(self.resolver)
        return sockets

    def answer_query(self) -> bytes | None:
        """Answer one DNS query. Returns a request for the proxy, if that should hear of a denial."""
        assert self.resolver is not None
        try:
            query, client = self.resolver.recvfrom(_MAX_QUERY_BYTES)
            name, name_end = _parse_name(query)
            address = self._address_of(name)
            self.resolver.sendto(_response(query, name_end, address), client)
        except (OSError, ValueError, IndexError):
            return None  # Any command can send anything here, so a malformed query is simply dropped.
        if address is not None or not self._should_report_denial(name):
            return None
        self._reported_denials.add(name)
        return _proxy_request(frames.LOOKUP, name)

    def _should_report_denial(self, name: str) -> bool:
        # Programs look up their own host name, and the names of addresses, without wanting to connect.
        if "." not in name or name.endswith(".arpa"):
            return False
        return name not in self._reported_denials and len(self._reported_denials) <= _MAX_NAMES

    def _address_of(self, name: str) -> str | None:
        """None if the name is not allowed. The first query for an allowed name opens its ports."""
        if name == "localhost":
            return _LOOPBACK
        ports = self._ports_of(name)
        if not ports:
            return None
        if name in self._addresses:
            return self._addresses[name]
        if len(self._addresses) >= _MAX_NAMES:
            self._forget_oldest_name()
        address = self._new_address()
        self._addresses[name] = address
        self._open_ports(name, address, ports + _USUAL_PORTS)
        return address

    def _ports_of(self, name: str) -> tuple[int, ...]:
        port_lists = [ports for pattern, ports in self._allowed if _matches(name, pattern)]
        return sum(port_lists, ())

    def _new_address(self) -> str:
        """Addresses are used in turn, so that one which a program remembers does not soon mean another name."""
        self._addresses_given += 1
        high, low = divmod(self._addresses_given, 250)
        return f"127.77.{high % 250}.{low + 1}"

    def _forget_oldest_name(self) -> None:
        oldest = next(iter(self._addresses))
        address = self._addresses.pop(oldest)
        for fd, (listener, _) in list(self.listeners.items()):
            if listener.getsockname()[0] == address:
                del self.listeners[fd]
                listener.close()

    def _open_ports(self, name: str, address: str, ports: tuple[int, ...]) -> None:
        host = f"[{name}]" if ":" in name else name
        for port in set(ports):
            try:
                self._listen(address, port, _proxy_request(frames.DIRECT, f"{host}:{port}"))
            except OSError:
                continue  # A command's own server has this port.

    def _listen(self, address: str, port: int, proxy_request: bytes) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family, backlog=1024)
        listener.setblocking(False)
        self.listeners[listener.fileno()] = (listener, proxy_request)


def _bind_resolver() -> socket.socket | None:
    """None where ports below 1024 are closed. Programs then have only the proxy variables."""
    resolver = socket.socket(type=socket.SOCK_DGRAM)
    resolver.setblocking(False)
    try:
        resolver.bind((_LOOPBACK.encode(), _DNS_PORT))
    except OSError:
        resolver.close()
        return None
    return resolver


def _matches(name: str, pattern: str) -> bool:
    if pattern.startswith("*"):
        return name.endswith(pattern[1:])
    return name == pattern


def _loopback_ports(allowed: Allowed) -> dict[tuple[str, int], str]:
    """The addresses and ports that lead to the host's loopback, each with the first entry that names it."""
    names: dict[tuple[str, int], str] = {}
    for name, ports in allowed:
        for address in _loopback_addresses(name):
            for port in ports:
                names.setdefault((address, port), name)
    return names


def _loopback_addresses(name: str) -> list[str]:
    """The addresses of an entry that means the host's loopback. Programs use these without asking DNS."""
    if name == "localhost":
        return [_LOOPBACK, "::1"]
    is_ipv4_loopback = name.startswith("127.") and name.replace(".", "").isdecimal()
    if is_ipv4_loopback or name == "::1":
        return [name]
    return []


def _parse_name(query: bytes) -> tuple[str, int]:
    """The name that a DNS query asks for, and the offset after it."""
    labels = []
    offset = _HEADER_BYTES
    while length := query[offset]:
        label = query[offset + 1 : offset + 1 + length]
        # The name goes into a request line, where a space or a line break could forge another request.
        if not label.replace(b"-", b"a").replace(b"_", b"a").isalnum():
            raise ValueError("a label holds more than letters, digits, hyphens and underscores")
        labels.append(label)
        offset += 1 + length
    return b".".join(labels).lower().decode(), offset + 1


def _response(query: bytes, name_end: int, address: str | None) -> bytes:
    """An allowed name has one IPv4 address, and no record of another type. Other names do not exist."""
    question_end = name_end + len(_TYPE_A_CLASS_IN)
    flags = _RESPONSE_FLAGS
    answers = []
    if address is None:
        flags |= _NO_SUCH_NAME
    elif query[name_end:question_end] == _TYPE_A_CLASS_IN:
        data = socket.inet_aton(address)
        time_to_live = 0  # The address may be withdrawn at any time.
        record = _POINTER_TO_QUESTION + _TYPE_A_CLASS_IN + struct.pack("!IH", time_to_live, len(data))
        answers.append(record + data)
    identifier = query[:2]
    header = identifier + struct.pack("!5H", flags, 1, len(answers), 0, 0)
    return header + query[_HEADER_BYTES:question_end] + b"".join(answers)


def _proxy_request(method: bytes, target: str) -> bytes:
    return b"%s %s HTTP/1.0\r\n\r\n" % (method, target.encode())

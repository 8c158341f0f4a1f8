"""The socket that `SSH_AUTH_SOCK` names, and the file from which ssh learns the allowed hosts' keys.

None of this enforces anything. Each connection goes to the host, which decides on every request.
"""

import os
import socket


class AgentSocket:
    def __init__(self, path: str, known_hosts_path: str) -> None:
        self._known_hosts_path = known_hosts_path
        # The channel that the host has opened for the next connection. Without one, clients wait in the backlog.
        self.next_channel: int | None = None
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(path)
        self.listener.listen(128)
        self.listener.setblocking(False)

    def set_known_hosts(self, content: bytes) -> None:
        """The file is made anew, since a command could have put a FIFO there, and the loop must not wait."""
        new_path = f"{self._known_hosts_path}.{os.urandom(4).hex()}"
        try:
            with open(new_path, "xb") as file:
                file.write(content)
            os.replace(new_path, self._known_hosts_path)
        except OSError:
            pass  # A command has removed the folder or filled it, and only keeps its own ssh from a host.

"""A person's terminal, with a real interactive shell on it."""

import os
import select
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

SANDBOX = shlex.join([sys.executable, "-P", "-m", "sandbox"])
PROMPT = "host-prompt>"


class Terminal:
    def __init__(self, controller):
        self.controller, self._shown = controller, b""

    def type(self, text):
        os.write(self.controller, text.encode())

    def expect(self, text):
        """Returns all that was shown before `text`."""
        deadline = time.monotonic() + 60
        while text.encode() not in self._shown:
            assert time.monotonic() < deadline, self._shown
            if select.select([self.controller], [], [], 0.1)[0]:
                self._shown += os.read(self.controller, 65536)
        before, _, self._shown = self._shown.partition(text.encode())
        return before

    def show_soon(self):
        """Returns what is shown within a moment, which may be nothing."""
        if select.select([self.controller], [], [], 0.1)[0]:
            self._shown += os.read(self.controller, 65536)
        shown, self._shown = self._shown, b""
        return shown

    def run(self, line):
        """Returns all that was shown before the next prompt."""
        self.type(f"{line}\n")
        return self.expect(PROMPT)


@contextmanager
def host_shell(directory):
    controller, inner = os.openpty()
    command = ["setsid", "--ctty", "bash", "--norc", "--noediting", "-i"]
    environment = {**os.environ, "PS1": PROMPT, "HISTFILE": os.devnull}
    try:
        with subprocess.Popen(command, cwd=directory, env=environment, stdin=inner, stdout=inner, stderr=inner) as bash:
            try:
                terminal = Terminal(controller)
                terminal.expect(PROMPT)
                yield terminal
            finally:
                bash.send_signal(signal.SIGHUP)  # which it passes on to its jobs
    finally:
        os.close(controller)
        os.close(inner)

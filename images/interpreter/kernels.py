"""What runs cells: any Jupyter kernel that is installed, and Node.js for JavaScript and TypeScript."""

import json
import os
import queue
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

Event = dict[str, Any]
HERE = Path(__file__).resolve().parent
START_SECONDS = 60
INTERRUPT_SECONDS = 5
POLL_SECONDS = 0.2
FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/chart": "chart",
    "e2b/data": "data",
}
LOAD_HELPERS = f"""
import sys
sys.path.append({str(HERE)!r})
import sandbox_cells
sys.path.pop()
sandbox_cells.install()
"""


class KernelLost(Exception):
    pass


class Kernel(ABC):
    takes_variables = True

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def kill(self) -> None:
        """Any thread may call it, at any time."""

    @abstractmethod
    def stop(self) -> None: ...

    @abstractmethod
    def interrupt(self) -> None: ...

    @abstractmethod
    def send(self, code: str, variables: dict[str, str]) -> None: ...

    @abstractmethod
    def receive(self) -> list[Event] | None:
        """What comes within a moment, or None at the cell's end. Raises `KernelLost`."""

    def execute(self, code: str, variables: dict[str, str], has_left: Callable[[], bool]) -> Iterator[Event]:
        """A cell whose client has left is interrupted."""
        self.send(code, variables)
        deadline = None
        while (events := self.receive()) is not None:
            yield from events
            if deadline is None and has_left():
                self.interrupt()
                deadline = time.monotonic() + INTERRUPT_SECONDS
            if deadline is not None and time.monotonic() > deadline:
                raise KernelLost("A cell did not stop at its timeout, so its kernel was ended.")


def ended() -> KernelLost:
    return KernelLost("The kernel ended, perhaps for lack of memory.")


def set_in_python(name: str, value: str | None) -> str:
    if value is None:
        return f"__import__('os').environ.pop({name!r}, None)"
    return f"__import__('os').environ[{name!r}] = {value!r}"


def set_in_bash(name: str, value: str | None) -> str:
    if value is None:
        return f"unset {shlex.quote(name)}"
    return f"export {shlex.quote(f'{name}={value}')}"


def set_in_r(name: str, value: str | None) -> str:
    quoted = partial(json.dumps, ensure_ascii=False)
    if value is None:
        return f"Sys.unsetenv({quoted(name)})"
    return f"Sys.setenv({quoted(name)} = {quoted(value)})"


SETTERS = {"python": set_in_python, "bash": set_in_bash, "r": set_in_r}


class Jupyter(Kernel):
    def __init__(self, name: str, language: str, cwd: str) -> None:
        self._name = name
        self._language = language
        self._cwd = cwd
        self._process: subprocess.Popen[bytes] | None = None
        self.takes_variables = language in SETTERS

    def start(self) -> None:
        self._directory = tempfile.mkdtemp(prefix="kernel-")
        connection = f"{self._directory}/kernel.json"
        transport = "ipc" if self._language in ("python", "bash") else "tcp"  # Not every kernel knows the first.
        self._manager = KernelManager(kernel_name=self._name, connection_file=connection, transport=transport)
        try:
            self._manager.start_kernel(cwd=self._cwd)
        except OSError as error:
            raise KernelLost(f"The kernel {self._name!r} could not start: {error}.") from None
        self._process = self._manager.provisioner.process
        self._client = self._manager.client()
        self._client.start_channels(hb=False, stdin=False)
        try:
            self._client.wait_for_ready(START_SECONDS)
        except RuntimeError as error:
            self.stop()
            raise KernelLost(f"The kernel {self._name!r} could not start: {error}.") from None
        if self._language == "python":
            self._quietly(f"exec({LOAD_HELPERS!r}, {{}})")

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def stop(self) -> None:
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)
        shutil.rmtree(self._directory, ignore_errors=True)

    def interrupt(self) -> None:
        self._manager.interrupt_kernel()

    def _quietly(self, code: str) -> None:
        self._client.execute(code, silent=True, stop_on_error=False)

    def send(self, code: str, variables: dict[str, str]) -> None:
        for name, value in variables.items():
            self._quietly(SETTERS[self._language](name, value))
        self._cell = self._client.execute(code, allow_stdin=False, stop_on_error=False)
        for name in variables:
            self._quietly(SETTERS[self._language](name, os.environ.get(name)))

    def receive(self) -> list[Event] | None:
        try:
            message = self._client.get_iopub_msg(timeout=POLL_SECONDS)
        except queue.Empty:
            if not self._manager.is_alive():
                raise ended() from None
            return []
        if message["parent_header"].get("msg_id") != self._cell:
            return []
        if message["content"].get("execution_state") == "idle":
            self._discard_replies()
            return None
        return list(translated(message["msg_type"], message["content"]))

    def _discard_replies(self) -> None:
        """They repeat what the events have said, and would pile up."""
        with suppress(queue.Empty):
            while True:
                self._client.get_shell_msg(timeout=0)


def translated(kind: str, content: dict[str, Any]) -> Iterator[Event]:
    if kind == "stream":
        yield {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
    elif kind == "execute_input":
        yield {"type": "number_of_executions", "execution_count": content["execution_count"]}
    elif kind == "error":
        traceback = re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(content["traceback"]))
        yield {"type": "error", "name": content["ename"], "value": content["evalue"], "traceback": traceback}
    elif kind in ("execute_result", "display_data"):
        known = {FORMATS[name]: value for name, value in content["data"].items() if name in FORMATS}
        extra = {name: value for name, value in content["data"].items() if name not in FORMATS}
        if kind == "execute_result" and re.fullmatch(r"(?s)(['\"]).*\1", known.get("text", "")):
            known["text"] = known["text"][1:-1]  # The SDKs' users expect a string without its quotes.
        yield {"type": "result", **known, "extra": extra, "is_main_result": kind == "execute_result"}


class Node(Kernel):
    """Cells and events travel on pipes of their own, so that nothing which a cell prints can pass for an event."""

    def __init__(self, language: str, cwd: str) -> None:
        self._language = language
        self._cwd = cwd
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        cells, to_node = os.pipe()
        from_node, events = os.pipe()
        # An import that is written in `-e` looks for packages from the working directory.
        importer = "(name, options) => import(name, options)"
        boot = f"require({json.dumps(str(HERE / 'cells.js'))})({cells}, {events}, {importer})"
        self._cells = open(to_node, "wb")  # noqa: SIM115
        self._events: queue.Queue[bytes] = queue.Queue(100)
        self._reader = threading.Thread(target=self._read, args=(from_node, self._events), daemon=True)
        self._reader.start()
        try:
            self._process = subprocess.Popen(
                ["node", "-e", boot], cwd=self._cwd, stdin=subprocess.DEVNULL, pass_fds=(cells, events)
            )
        except OSError as error:
            self._cells.close()
            raise KernelLost(f"Node.js could not start: {error}.") from None
        finally:
            os.close(cells)
            os.close(events)

    @staticmethod
    def _read(fd: int, lines: "queue.Queue[bytes]") -> None:
        with open(fd, "rb") as pipe:
            for line in pipe:
                lines.put(line)

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def stop(self) -> None:
        self.kill()
        self._process.wait()
        with suppress(OSError):  # A cell may be left in its buffer.
            self._cells.close()
        with suppress(queue.Empty):  # The reader may be waiting for room.
            while self._reader.is_alive():
                self._events.get(timeout=POLL_SECONDS)

    def interrupt(self) -> None:
        self._process.send_signal(signal.SIGINT)

    def send(self, code: str, variables: dict[str, str]) -> None:
        cell = {"code": code, "variables": variables, "language": self._language}
        try:
            self._cells.write(json.dumps(cell).encode() + b"\n")
            self._cells.flush()
        except OSError:
            raise ended() from None

    def receive(self) -> list[Event] | None:
        try:
            line = self._events.get(timeout=POLL_SECONDS)
        except queue.Empty:
            if self._process.poll() is not None:
                raise ended() from None
            return []
        if not line.endswith(b"\n"):
            raise ended()
        event = json.loads(line)
        if event["type"] == "end":
            return None
        if event["type"] in ("stdout", "stderr"):
            event["timestamp"] = time.time_ns()
        return [event]


def languages() -> dict[str, Callable[[str], Kernel]]:
    """How to make a kernel in a directory. A Jupyter kernel goes by its language, and by its own name."""
    found: dict[str, Callable[[str], Kernel]] = {name: partial(Node, name) for name in ("javascript", "typescript")}
    specifications = KernelSpecManager().get_all_specs()
    for name in sorted(specifications, key=lambda name: name != "python3"):
        language = specifications[name]["spec"]["language"].lower()
        found.setdefault(language, partial(Jupyter, name, language))
        found.setdefault(name, partial(Jupyter, name, language))
    return found

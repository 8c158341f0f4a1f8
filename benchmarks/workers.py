"""Who is measured, and how their processes are started, asked in turn and cleared away."""

import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import peers
from peers import Unavailable
from report import note

HERE = Path(__file__).resolve().parent
BARE, SDK, RUNTIME = "subprocess.run", "docker SDK, hardened", "sandbox-runtime, library"
BUBBLEWRAP, DOCKER, IN_IMAGE = "ours, bubblewrap", "ours, Docker", "ours, in the image"
_POLICIES = {
    "ours, trusted": {"extends": "trusted"},
    BUBBLEWRAP: {"mechanism": "bubblewrap"},
    "ours, Landlock": {"mechanism": "landlock"},
    DOCKER: {"backend": "docker"},
}
_PEER_CLASSES = {
    SDK: "DockerSDK",
    "SWE-ReX": "SweRex",
    "llm-sandbox": "LlmSandbox",
    "pydantic-ai-backend": "PydanticAIBackend",
    "openai-agents": "OpenAIAgents",
}
OURS, DOCKER_PEERS = tuple(_POLICIES), tuple(_PEER_CLASSES)
EVERYONE = (BARE, *OURS, *DOCKER_PEERS, RUNTIME)
_MAX_OVERDUE_ROUNDS = 120


class Reply(NamedTuple):
    seconds: float
    value: str
    memory: int


def _command(name: str, image: str) -> list:
    if name == RUNTIME:
        return ["node", HERE / "sandbox_runtime.mjs", peers.node_modules()]
    if name in (DOCKER, *DOCKER_PEERS):
        peers.require_image(image)
    if name in _PEER_CLASSES:
        settings = {"image": peers.image_with_servers(image) if name in ("SWE-ReX", "llm-sandbox") else image}
        return [peers.python(), HERE / "contenders.py", _PEER_CLASSES[name], json.dumps(settings)]
    settings = _POLICIES.get(name, {}) | ({"container": {"image": image}} if name == DOCKER else {})
    if name == IN_IMAGE:
        settings = {"workspace": None, "backend": "docker", "container": {"image": image, "writable_root": True}}
    return [sys.executable, HERE / "contenders.py", "Bare" if name == BARE else "Ours", json.dumps(settings)]


class Worker:
    def __init__(self, name: str, image: str, workspace: Path, scratch: Path) -> None:
        self.name, self.container, self._log = name, "", scratch / "log"
        (scratch / "tmp").mkdir()
        own = {"TMPDIR": str(scratch / "tmp"), "SANDBOX_STATE_DIR": str(scratch / "state")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                _command(name, image), cwd=workspace, env=os.environ | own, stderr=log, start_new_session=True, **pipes
            )

    def send(self, method: str, *arguments: object, weigh: bool = False) -> None:
        with suppress(BrokenPipeError):  # `receive` says why
            self.process.stdin.write(json.dumps([method, arguments, weigh]).encode() + b"\n")

    def receive(self) -> Reply:
        line = b""
        while not line.endswith(b"\n"):
            if not select.select([self.process.stdout], [], [], _MAX_OVERDUE_ROUNDS)[0]:
                raise Unavailable(f"no answer in {_MAX_OVERDUE_ROUNDS} s")
            if not (more := self.process.stdout.read(1 << 16)):
                raise Unavailable(f"it exited: {self._log.read_text()[-300:]}")
            line += more
        if "error" in (reply := json.loads(line)):
            raise Unavailable(reply["error"])
        return Reply(**reply)

    def ask(self, method: str, *arguments: object, expect: str = "", weigh: bool = False) -> Reply:
        self.send(method, *arguments, weigh=weigh)
        if expect not in (reply := self.receive()).value:
            raise Unavailable(f"{method} gave {reply.value[:100]!r}, without {expect[:100]!r}")
        return reply

    def start(self) -> float:
        """Open, and run a first command. Returns the seconds that took."""
        seconds = self.ask("open").seconds + self.ask("run", "echo hi", expect="hi\n").seconds
        if self.name in (DOCKER, *DOCKER_PEERS):
            if not re.fullmatch("[0-9a-f]{12}", host_name := self.ask("run", "cat /etc/hostname").value.strip()):
                raise Unavailable(f"its host name, {host_name!r}, is not its container's id")
            self.container = host_name
        return seconds

    def has_container(self) -> bool:
        return bool(self.container and peers.output_of("docker", "ps", "-aq", "--filter", f"id={self.container}"))

    def remove_container(self) -> None:
        if self.container:
            subprocess.run(
                ["docker", "rm", "--force", self.container], capture_output=True, timeout=_MAX_OVERDUE_ROUNDS
            )
            self.container = ""

    def end(self) -> None:
        os.killpg(self.process.pid, signal.SIGKILL)  # not yet waited for, so the id is still its own
        self.process.communicate()
        self.remove_container()


def repository(directory: Path) -> Path:
    """A git repository, so that the checks on protected paths have their usual work."""
    peers.output_of("git", "init", "--quiet", directory)
    return directory


@contextmanager
def launched(names: Iterable[str], image: str, workspace: Path | None = None) -> Iterator[list[Worker]]:
    """A worker for each name that can have one, each on a new repository unless given a workspace."""
    with ExitStack() as stack:
        workers = []
        for name in names:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            try:
                workers.append(Worker(name, image, workspace or repository(scratch / "workspace"), scratch))
                stack.callback(workers[-1].end)
            except Unavailable as error:
                note(f"Not measured: {name} ({error})")
        yield workers


def in_turn(workers: list[Worker], work: Callable[[Worker], object], rounds: int = 1) -> dict[str, list]:
    """What `work` gives for each worker in each round. One that fails is reported, and leaves the list."""
    results = {worker.name: [] for worker in workers}
    for _ in range(rounds):
        for worker in list(workers):
            try:
                results[worker.name].append(work(worker))
            except Unavailable as error:
                note(f"Not measured: {worker.name} ({error})")
                workers.remove(worker)
                del results[worker.name]
    return results

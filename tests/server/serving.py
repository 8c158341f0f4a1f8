"""A real `sandbox serve` process on loopback, and ways to speak to it."""

import atexit
import io
import json
import os
import subprocess
import sys
import tarfile
from contextlib import contextmanager, suppress
from unittest import mock

import httpx

from sandbox import SandboxError, manage
from sandbox._server.records import open_tokens
from tests import support

DATABASE = "SANDBOX_SERVER_DATABASE"


class Server:
    def __init__(self, directory, *options, launcher=()):
        self.directory, self.workspaces, self.log = directory, directory / "workspaces", directory / "log"
        self.environment = {"SANDBOX_STATE_DIR": str(directory / "state")}
        self.command = [*launcher, sys.executable, "-P", "-m", "sandbox", "serve", "--port", "0", *map(str, options)]

    def start(self):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*self.command, "--workspaces", self.workspaces], env={**os.environ, **self.environment}, stderr=log
            )
        support.wait_until(lambda: self.process.poll() is not None or self.events("listening"), 60)
        assert self.process.poll() is None, self.log.read_text()
        self.url = self.events("listening")[0]["url"]

    def events(self, name):
        return [json.loads(line) for line in self.log.read_text().split("\n")[:-1] if f'"event": "{name}"' in line]

    def token(self, tenant):
        with mock.patch.dict(os.environ, self.environment), open_tokens(self.environment.get(DATABASE)) as tokens:
            return tokens.create(tenant)

    def admin(self):
        """A client with an operator's token."""
        with mock.patch.dict(os.environ, self.environment), open_tokens(self.environment.get(DATABASE)) as tokens:
            return self.client(token=tokens.create_admin())

    def client(self, tenant=None, token=None):
        headers = {"Authorization": f"Bearer {token or self.token(tenant)}"} if tenant or token else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)


def remove_at_exit(workspaces):
    """Containers and images outlive a server, and a test may start another on them."""
    if workspaces.is_dir() and (ids := {each.stem for each in workspaces.iterdir()}):
        atexit.register(_remove_from_engine, ids, os.environ.get("DOCKER_HOST"))


def _remove_from_engine(ids, engine):
    with mock.patch.dict(os.environ, {"DOCKER_HOST": engine} if engine else {}), suppress(SandboxError):
        for each in ids & {kept.id for kept in manage.kept_sandboxes()}:
            manage.remove_kept(each)
        disks = manage.Disks()
        for name in disks.names():
            if name[:24] in ids:
                disks.remove(name)


@contextmanager
def serving(directory, *options, launcher=(), prepare=lambda server: None):
    server = Server(directory, *options, launcher=launcher)
    prepare(server)
    server.start()
    try:
        yield server
    finally:
        server.process.terminate()
        try:
            code = server.process.wait(60)
        finally:
            server.process.kill()
            remove_at_exit(server.workspaces)
    assert (code, "Traceback" in server.log.read_text()) == (0, False), server.log.read_text()[-5000:]


def create(client, **wanted):
    """The path of a new sandbox."""
    response = client.post("/v1/sandboxes", json=wanted)
    assert response.status_code == 201, response.text
    return f"/v1/sandboxes/{response.json()['id']}"


def run(client, box, command, **options):
    response = client.post(f"{box}/run", json={"command": command, **options})
    assert response.status_code == 200, response.text
    return response.json()


@contextmanager
def running(client, box, command):
    """The further events of a command that is known to have started."""
    with client.stream("POST", f"{box}/run", json={"command": f"echo started; {command}", "stream": True}) as response:
        events = map(json.loads, response.iter_lines())
        assert next(events) == {"type": "stdout", "text": "started\n"}
        yield events


def refusal(response):
    return response.status_code, response.json()["error"]


def member(name, kind=tarfile.REGTYPE, **fields):
    info = tarfile.TarInfo(name)
    info.type = kind
    for key, value in fields.items():
        setattr(info, key, value)
    return info


def archive(*entries, mode="w"):
    """Each entry is a `member`, or a name and its content."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as packed:
        for entry in entries:
            if isinstance(entry, tarfile.TarInfo):
                packed.addfile(entry)
            else:
                packed.addfile(member(entry[0], size=len(entry[1])), io.BytesIO(entry[1]))
    return buffer.getvalue()

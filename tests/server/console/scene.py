"""A server with 200 sandboxes, of which a few run, and a browser that can reach nothing else."""

import json
import os
import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

from tests import support
from tests.server.e2b.isolation import run_isolated
from tests.server.serving import create, run, serving

RIG = support.RIGS / "browser"
TENANTS = {"acme": 80, "globex": 60, "initech": 45, "umbrella": 15}
_JOBS = ("fix-flaky-test", "review-pull-request", "notebook", "upgrade-dependencies", "evaluation")
_WORK = "head -c {}M /dev/zero >/tmp/data; while :; do cksum /tmp/data; sleep 4; done"


@contextmanager
def scene(directory, *options):
    """Its `runaway` is the path of one of globex's sandboxes, in which nothing runs yet."""
    support.require("docker")
    policy = directory / "agents.toml"
    policy.write_text('extends = "hosted"\nnetwork = ["packages.example.com"]\ncommands.deny = ["shutdown"]\n')
    options += ("--image", support.DEBIAN, f"--policy={policy}", "--limit=tenant_sandboxes=80", "--limit=sandboxes=250")
    with serving(directory, *options) as server, ExitStack() as stack:
        clients = {name: stack.enter_context(server.client(name)) for name in TENANTS}
        paths = {
            name: [create(clients[name], metadata={"job": _JOBS[number % len(_JOBS)]}) for number in range(count)]
            for name, count in TENANTS.items()
        }
        for name, mebibytes in (("acme", 24), ("initech", 8)):
            start(clients[name], paths[name][1], _WORK.format(mebibytes))
        clients["acme"].post("/v1/sandboxes")  # one too many
        run(clients["initech"], paths["initech"][1], ["bash", "-c", "exec 3<>/dev/tcp/files.example.net/443"])
        try:
            yield SimpleNamespace(server=server, clients=clients, paths=paths, runaway=paths["globex"][37])
        finally:
            for client in clients.values():
                for each in client.get("/v1/sandboxes").json():
                    if each["state"] != "idle":
                        client.delete(f"/v1/sandboxes/{each['id']}")


def start(client, path, command):
    response = client.post(f"{path}/jobs", json={"command": command})
    assert response.is_success, response.text


def token_of(client):
    return client.headers["authorization"].removeprefix("Bearer ")


def browse(program, server, **given):
    """Runs a program of this folder, which gets `given` and the console's address as JSON."""
    if not ((RIG / "installed").exists() and shutil.which("chromium")):
        support.missing("Chromium and Playwright (.ci/rigs/browser installs the latter)")
    given |= {"url": f"{server.url}/console", "chromium": shutil.which("chromium")}
    command = [RIG / "bin/python", Path(__file__).with_name(program), json.dumps(given)]
    environment = {"PATH": os.environ["PATH"], "HOME": str(server.directory)}
    done = run_isolated(command, int(server.url.rpartition(":")[2]), environment)
    assert (done.returncode, done.stdout[-5:]) == (0, "done\n"), done.stdout[-2000:] + done.stderr[-4000:]

"""Processes outlive their server: on Docker or, from .ci/kubernetes, in pods."""

import shutil
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from sandbox import SandboxPolicy, manage
from tests import support
from tests.server.serving import create, refusal, run, serving
from tests.server.test_replicas import Load, left, replicas

# A kernel at its smallest: it runs what is posted to it, and keeps its variables in memory.
_KERNEL = """
import http.server
variables = {}
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        exec(self.rfile.read(int(self.headers["Content-Length"])), variables)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(repr(variables.get("x")).encode())
    def log_message(self, *arguments):
        pass
server = http.server.ThreadingHTTPServer(("127.0.0.1", 3000), Handler)
print("listening", flush=True)
server.serve_forever()
"""


def _start_kernel(client, path):
    job = client.post(f"{path}/jobs", json={"command": ["python3", "-c", _KERNEL]}).json()["id"]
    assert client.get(f"{path}/jobs/{job}/output", params={"wait": 60}).json()["text"] == "listening\n"
    assert client.post(f"{path}/ports/3000/", content="x = 5").text == "5"
    return f"{path}/jobs/{job}"


def _require_alive(client, path, job):
    answer = client.post(f"{path}/ports/3000/", content="")
    assert (answer.text, answer.headers.get("sandbox-notice")) == ("5", None)
    assert client.get(job).json()["running"]


def _running(policy="docker"):
    return {each.id for each in manage.kept_sandboxes(SandboxPolicy(backend=policy)) if each.state == "running"}


def _wait_until_served(client, path):
    def is_served():
        try:
            return client.post(f"{path}/warm-up").is_success
        except httpx.TransportError:
            return False

    support.wait_until(is_served, 60)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("outage", [0, pytest.param(60, marks=pytest.mark.long)], ids=["a-lease", "a-minute"])
@support.on("kubernetes" if support.CLAIM else "docker")
def test_a_rolling_restart_a_reload_and_an_outage_under_load_end_no_process(backend, tmp_path, outage):
    claims = 'kubernetes.own_claim_size = "1GiB"\n' if backend == "kubernetes" else ""
    image = support.policy_for(backend).container.image
    (tmp_path / "e2b.toml").write_text(f'extends = "e2b"\nbackend = "{backend}"\ncontainer.image = "{image}"\n{claims}')
    options = [f"--policy={tmp_path}/e2b.toml", "--limit=check_every=1", "--limit=drain=5"]
    with replicas(tmp_path, backend, *options) as (database, pair):
        token, jobs = pair[0].token("acme"), {}
        for server, wanted in zip(pair, ({}, {"policy": "e2b"}), strict=True):
            with server.client(token=token) as client:
                path = create(client, **wanted)
                jobs[path] = _start_kernel(client, path)
        load = Load(pair, token)
        with ThreadPoolExecutor() as threads:
            running = [threads.submit(load.work, path) for path in jobs]
            try:
                for server in pair:
                    support.wait_until(lambda: len(load.last_success) == len(jobs))
                    load.wait_for_success()
                    server.process.terminate()
                    assert server.process.wait(60) == 0
                    assert "Traceback" not in server.log.read_text()
                    server.start()
                    support.wait_until(lambda: server.events("ready"), 120)  # noqa: B023
                with (tmp_path / "e2b.toml").open("a") as policy:
                    policy.write('limits.memory = "512MiB"\n')
                for server in pair:
                    server.process.send_signal(signal.SIGHUP)
                support.wait_until(lambda: all(server.events("reloaded") for server in pair), 120)

                # A command in the foreground lives through the outage too.
                with pair[0].client(token=token) as client:
                    client.timeout, first = 300, next(iter(jobs))
                    waiting = threads.submit(
                        run, client, first, "touch waits; until [ -e go ]; do sleep 0.1; done", timeout=300
                    )
                    support.wait_until(lambda: client.get(f"{first}/files/waits").is_success, 60)
                    lost = [len(server.events("lease lost")) for server in pair]
                    database.control("stop", "--mode=fast")
                    for server, before in zip(pair, lost, strict=True):
                        support.wait_until(lambda: len(server.events("lease lost")) > before)  # noqa: B023
                    time.sleep(outage)
                    database.control("start")
                    load.wait_for_success()
                    support.wait_until(lambda: client.put(f"{first}/files/go").is_success)
                    assert waiting.result()["exit_code"] == 0
            finally:
                load.stopping.set()
        assert [each.result() for each in running] == [None, None]

        pair[0].process.kill()  # It now holds both.
        pair[0].process.wait()
        with pair[1].client(token=token) as client:
            for path, job in jobs.items():
                _wait_until_served(client, path)
                _require_alive(client, path, job)
                ran = run(client, path, "cat ran")["stdout"].split()
                assert len(ran) == len(set(ran)) and set(ran) >= set(load.ran[path])
                print(f"{len(ran)} commands ran, each once")
                assert client.delete(path).status_code == 204
        support.wait_until(lambda: not left(backend, pair) and not any(pair[0].workspaces.iterdir()), 90)
        assert not _running(backend) & {path[-24:] for path in jobs}
        pair[0].start()  # Each must end in good order.


@pytest.mark.long
def test_with_no_server_processes_end_after_a_while_and_the_client_is_told(tmp_path):
    support.require("docker")
    with serving(tmp_path, "--image", support.DEBIAN, "--policy=e2b", "--limit=linger=3") as server:
        token = server.token("acme")
        with server.client(token=token) as client:
            path = create(client)
            run(client, path, "echo kept >/tmp/a")
            _start_kernel(client, path)
            client.post(f"{path}/pause")
        assert path[-24:] in _running()
        support.wait_until(lambda: server.events("ready"), 60)
        server.process.kill()
        support.wait_until(lambda: path[-24:] not in _running(), 60)
        server.start()
        with server.client(token=token) as client:
            assert "The server that held" in client.post(f"{path}/resume").headers["sandbox-notice"]
            assert run(client, path, "cat /tmp/a")["stdout"] == "kept\n"
            client.delete(path)


def test_a_stream_that_was_cut_is_made_anew_unasked(tmp_path):
    support.require("docker")
    options = ["--image", support.DEBIAN, "--policy=hosted", "--limit=check_every=0.3"]
    with serving(tmp_path, *options) as server:
        token = server.token("acme")
        with server.client(token=token) as client:
            path = create(client)
            job = _start_kernel(client, path)
    with serving(tmp_path, *options) as server, server.client(token=token) as client:
        # After a take-over, the stream lasts only as long as the process that handed it over.
        cutting = client.post(f"{path}/run", json={"command": "pkill -9 -f 'send_with_ke[y]'; sleep 600"})
        assert cutting.status_code == 503
        support.wait_until(lambda: server.events("reconnected"), 60)
        _require_alive(client, path, job)
        client.delete(path)


@pytest.mark.long
def test_a_wrong_policy_is_not_reloaded_and_a_paused_one_is_taken_over(tmp_path):
    support.require("docker")
    policy = tmp_path / "own.toml"
    policy.write_text('extends = "hosted"')
    with serving(tmp_path, "--image", support.DEBIAN, f"--policy={policy}") as server:
        token = server.token("acme")
        with server.client(token=token) as client:
            path = create(client)
            job = _start_kernel(client, path)
            for count, wrong in enumerate(("netwerk = 1", 'container.runtime = "missing"'), 1):
                policy.write_text(f'extends = "hosted"\n{wrong}')
                server.process.send_signal(signal.SIGHUP)
                support.wait_until(lambda: len(server.events("reload failed")) == count, 60)  # noqa: B023
            assert run(client, create(client), "true")["exit_code"] == 0
            client.post(f"{path}/pause")
    policy.write_text('extends = "hosted"\nnetwork = ["example.com"]\nlimits.memory = "300MiB"')
    with (
        serving(tmp_path, "--image", support.DEBIAN, f"--policy={policy}") as server,
        server.client(token=token) as client,
    ):
        assert client.post(f"{path}/resume").is_success
        _require_alive(client, path, job)
        for each in client.get("/v1/sandboxes").json():
            client.delete(f"/v1/sandboxes/{each['id']}")


@pytest.mark.long
def test_what_is_newer_than_restored_records_is_listed_and_goes_only_on_the_operators_word(tmp_path):
    support.require("docker")
    options, records = ["--image", support.DEBIAN, "--policy=e2b", "--policy=hosted"], tmp_path / "state/server"
    (tmp_path / "other").mkdir()
    with serving(tmp_path / "other", *options) as other, other.client("acme") as strangers:
        foreign = create(strangers)
        run(strangers, foreign, "true")
        with serving(tmp_path, *options) as server, server.client("acme") as client:
            with closing(sqlite3.connect(records / "records.sqlite")) as live:
                live.execute("VACUUM INTO ?", [str(tmp_path / "back-up")])
            machine, directory = create(client), create(client, policy="hosted")
            run(client, machine, "true")
            snapshot = client.post(f"{machine}/snapshots").json()["id"]
        shutil.move(tmp_path / "back-up", records / "records.sqlite")
        with serving(tmp_path, *options) as server, server.admin() as admin:
            support.wait_until(lambda: server.events("orphans"), 120)
            ours = {each["id"]: each["parts"] for each in admin.get("/v1/admin/orphans").json() if each["is_ours"]}
            assert ours == {machine[-24:]: ["container"], directory[-24:]: ["workspace"], snapshot: ["image"]}
            assert refusal(admin.delete(f"/v1/admin/orphans/{foreign[-24:]}")) == (409, "not_ours")
            for each in ours:
                assert admin.delete(f"/v1/admin/orphans/{each}").status_code == 204
            assert not ours.keys() & {each["id"] for each in admin.get("/v1/admin/orphans").json()}
        assert run(strangers, foreign, "true")["notices"] == []
        strangers.delete(foreign)

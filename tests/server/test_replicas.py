"""Two replicas on a real PostgreSQL, in Docker or, from .ci/kubernetes, on claims of a cluster."""

import itertools
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psycopg
import pytest

from sandbox import BackendError, SyncSandbox
from sandbox._backends.docker.engine import connect as docker_engine
from sandbox._backends.docker.owners import _WORKSPACE_LABEL
from sandbox._backends.kubernetes.cluster import connect
from sandbox._base.places import state_directory
from sandbox._server.records import open_records
from tests import support
from tests.server.postgres import postgres
from tests.server.serving import DATABASE, Server, create, remove_at_exit, run

QUOTA = 4
pytestmark = pytest.mark.slow


@contextmanager
def replicas(directory, backend, *options):
    own_claims = {"kubernetes": {"own_claim_size": "1GiB"}} if backend == "kubernetes" else {}
    policy = support.policy_file(directory, backend, filesystem={"unprotect": ["*"]}, **own_claims)
    with postgres() as database:
        pair = [Server(directory, f"--policy={policy}", f"--limit=tenant_sandboxes={QUOTA}", *options) for _ in "ab"]
        try:
            for number, server in enumerate(pair):
                server.log, server.environment[DATABASE] = directory / f"log-{number}", database.url
                if own_claims:  # they share nothing but the database
                    server.workspaces = directory / f"workspaces-{number}"
                    server.environment["SANDBOX_STATE_DIR"] = str(directory / f"state-{number}")
                    server.environment["SANDBOX_SERVER_KEY_FILE"] = str(directory / "key")
                    (directory / "key").write_text("0" * 64)
                server.start()
            support.wait_until(lambda: all(server.events("ready") for server in pair), 120)
            yield database, pair
        finally:
            for server in pair:
                server.process.terminate()
                remove_at_exit(server.workspaces)
            codes = [server.process.wait(90) for server in pair]
    assert (codes, [server.log.read_text().count("Traceback") for server in pair]) == ([0, 0], [0, 0])


def left(backend, pair):
    """The ids of the sandboxes that have a container, once for each."""
    if backend == "kubernetes":
        cluster = connect()
        claims = cluster.call("list", "GET", cluster.pods.replace("/pods", "/persistentvolumeclaims"))["items"]
        names = [each["metadata"]["name"] for each in (*claims, *cluster.call("list", "GET", cluster.pods)["items"])]
        return [name[-24:] for name in names if len(name) == len("sandbox-") + 24]
    containers = docker_engine().api.containers(all=True, filters={"label": _WORKSPACE_LABEL})
    workspaces = [each["Labels"][_WORKSPACE_LABEL] for each in containers]
    return [each[-24:] for each in workspaces if each.startswith(str(pair[0].workspaces))]


def _holders(database):
    with psycopg.connect(database.url) as connection:
        return connection.execute("SELECT count(*) FROM replicas WHERE until > extract(epoch from now())").fetchone()[0]


class Load:
    """Clients that turn to each replica in turn, and never repeat a request."""

    def __init__(self, pair, token):
        self._pair, self._headers, self.stopping = pair, {"Authorization": f"Bearer {token}"}, threading.Event()
        self.written, self.ran, self.last_success = {}, {}, {}
        self.longest_gap = self.most_sandboxes = 0

    def _requests(self):
        with httpx.Client(headers=self._headers, trust_env=False, timeout=60) as client:
            for number in itertools.count():

                def request(method, path, server=self._pair[number % 2], **options):
                    try:
                        answer = client.request(method, server.url + path, **options)
                    except httpx.TransportError:
                        return None
                    assert answer.status_code != 500, answer.text
                    return answer if answer.is_success else None

                if self.stopping.wait(0.03):
                    return
                yield number, request

    def work(self, path):
        written, ran = self.written.setdefault(path, []), self.ran.setdefault(path, [])
        self.last_success[path] = time.monotonic()
        for number, request in self._requests():
            if request("PUT", f"{path}/files/files/{number}", content=str(number)):
                written.append(str(number))
            if request("POST", f"{path}/run", json={"command": f"echo {number} >>ran; sleep 0.02"}):
                ran.append(str(number))
                self.longest_gap = max(self.longest_gap, time.monotonic() - self.last_success[path])
                self.last_success[path] = time.monotonic()

    def crowd(self, kept):
        """Asks for more than the quota."""
        for number, request in self._requests():
            request("POST", "/v1/sandboxes")
            if listed := request("GET", "/v1/sandboxes"):
                self.most_sandboxes = max(self.most_sandboxes, len(listed.json()))
                for each in listed.json()[len(kept) :][: number % 3 == 0]:
                    request("DELETE", f"/v1/sandboxes/{each['id']}")

    def wait_for_success(self):
        since = time.monotonic() + 0.5
        support.wait_until(lambda: min(self.last_success.values()) > since, 60)


@pytest.mark.timeout(400)
@support.on("kubernetes" if support.CLAIM else "docker")
def test_killing_either_replica_or_the_database_under_load_loses_nothing(backend, tmp_path, record_property):
    with replicas(tmp_path, backend, "--limit=check_every=1") as (database, pair):
        token, paths = pair[0].token("acme"), []
        for server in pair:
            with server.client(token=token) as client:
                paths.append(create(client))
                run(client, paths[-1], "true")
        load = Load(pair, token)
        with ThreadPoolExecutor() as threads:
            running = [threads.submit(load.work, path) for path in paths]
            running += [threads.submit(load.crowd, paths) for _ in range(2)]
            try:
                for server in pair:
                    load.wait_for_success()
                    server.process.kill()
                    server.process.wait()
                    load.wait_for_success()
                    server.start()
                database.control("restart", "--mode=immediate")
                load.wait_for_success()
                database.control("stop", "--mode=fast")
                support.wait_until(lambda: all(server.events("lease lost") for server in pair))
                load.last_success = dict.fromkeys(paths, time.monotonic())  # nothing could succeed until now
                database.control("start")
                load.wait_for_success()
            finally:
                load.stopping.set()
        assert [each.result() for each in running] == [None] * 4
        print(f"The longest time without a successful command was {load.longest_gap:.1f} s")
        record_property("longest_gap", load.longest_gap)
        assert load.most_sandboxes == QUOTA
        with pair[1].client(token=token) as client:
            for path in paths:
                ran, written = (run(client, path, each)["stdout"].split() for each in ("cat ran", "awk 1 files/*"))
                assert (
                    len(ran) == len(set(ran))
                    and set(ran) >= set(load.ran[path])
                    and set(written) >= set(load.written[path])
                )
            for each in client.get("/v1/sandboxes").json():
                # One whose deletion began during the outage is listed until a sweep has finished it.
                expected = (204,) if f"/v1/sandboxes/{each['id']}" in paths else (204, 404)
                assert client.delete(f"/v1/sandboxes/{each['id']}").status_code in expected
        support.wait_until(lambda: not left(backend, pair) and not any(pair[0].workspaces.iterdir()), 90)


@support.on("docker")
def test_any_replica_answers_and_one_that_stalls_is_replaced(backend, tmp_path):
    with replicas(tmp_path, backend, "--limit=lease=3", "--limit=check_every=0.5") as (database, (holder, other)):
        token = holder.token("acme")
        with holder.client(token=token) as client:
            sandbox_id = create(client)[-24:]
        with SyncSandbox.remote(other.url, token=token, id=sandbox_id) as box, ThreadPoolExecutor() as threads:
            assert box.run("wc -c", stdin=bytes(3 << 20)).stdout.strip() == str(3 << 20)  # over a relayed WebSocket
            assert "relayed" in [each["route"] for each in other.events("request")]
            cut_short = threads.submit(box.run, "echo once >>ran; sleep 100")
            support.wait_until(lambda: (holder.workspaces / sandbox_id / "ran").exists())
            holder.process.send_signal(signal.SIGSTOP)
            try:
                support.wait_until(lambda: _holders(database) == 1)
                done = box.run("cat ran")
                assert isinstance(cut_short.exception(60), BackendError)
            finally:
                holder.process.send_signal(signal.SIGCONT)
            assert (done.stdout, done.notices) == ("once\n", ())
            support.wait_until(lambda: holder.events("lease taken"))
        with holder.client(token=token) as client:
            # On a busy machine a lease this short can lapse once more, and the answer is then to try again.
            path = f"/v1/sandboxes/{sandbox_id}"
            support.wait_until(lambda: "changing_hands" not in client.post(f"{path}/warm-up").text)
            assert run(client, path, "cat ran")["stdout"] == "once\n"


@pytest.mark.parametrize("version", [1, 2])
def test_an_empty_database_starts_with_what_sqlite_holds(version):
    shutil.copy(support.SAMPLES / f"server-{version}.sqlite", state_directory("server") / "records.sqlite")
    with postgres() as database:
        for _ in range(2):
            with open_records(database.url) as records:
                assert [each.id for each in records.sandboxes.of("acme")] == ["0" * 24]
                assert (records.tokens.caller("sample-live").tenant, records.tokens.caller("sample-revoked")) == (
                    "acme",
                    None,
                )
                assert [each.label for each in records.snapshots.of("acme")] == ["sample"] * (version - 1)

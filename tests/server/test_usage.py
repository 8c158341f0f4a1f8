"""Usage records: their arithmetic, and that neither a crash nor a second replica loses or repeats any."""

import shutil
import time
from types import SimpleNamespace

import pytest

from sandbox import SandboxPolicy, SyncSandbox, manage
from sandbox._server.records import open_records
from sandbox._server.store.accounting import Amounts, Mark, Sample, advance, by_hour
from sandbox._server.store.database import sqlite_file
from sandbox._server.store.events import Event
from tests import support
from tests.server.serving import create, refusal, run, running, serving
from tests.server.test_replicas import replicas

GIB = 1 << 30
RAN = Mark(time=100, is_running=True, container="a", cpu_seconds=7, counted_at=100, memory=GIB, disk=2 * GIB)


def counted(container, cpu_seconds):
    return manage.Consumption(container, GIB, cpu_seconds=cpu_seconds)


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        (Sample(110, True, 10, counted("a", 12)), (10, 5, 10, 20)),
        (Sample(160, True, 0, counted("a", 37)), (60, 30, 60, 120)),
        (Sample(110, True, 4, counted("b", 9)), (4, 9, 4, 20)),
        (Sample(110, True, 4, counted("a", 1)), (4, 1, 4, 20)),
        (Sample(110, False, 3), (3, 0, 3, 20)),
        (Sample(110, False, 0, counted("a", 7)), (0, 0, 0, 20)),
        (Sample(110, True, 10, manage.Consumption("a", GIB, cores=0.5)), (10, 5, 10, 20)),
        (Sample(90, False, 5), (0, 0, 0, 0)),
    ],
    ids=["a round", "an outage", "replaced", "restarted", "ended", "frozen", "a pod", "late, after a hand-over"],
)
def test_what_is_charged(sample, expected):
    assert advance(RAN, sample)[1] == expected


def test_a_round_without_the_engine_loses_no_processor_time():
    unmeasured, _ = advance(RAN, Sample(110, True, 10))
    after, amounts = advance(unmeasured, Sample(120, True, 10, counted("a", 17)))
    assert (unmeasured.cpu, after.cpu, amounts.cpu_seconds, amounts.running_seconds) == (None, 0.5, 10, 10)


def test_a_period_is_shared_among_its_hours():
    shares = by_hour(Amounts(7200, 0, 0, 0), 1800, 9000)
    assert [(hour, share.running_seconds) for hour, share in shares] == [(0, 1800), (3600, 3600), (7200, 1800)]


def test_one_tenants_events_never_push_out_anothers():
    def event(tenant):
        return Event(time=time.time(), kind="denial", tenant=tenant, code="a", message="b")

    with open_records() as records:
        records.events.add([event("quiet")])
        records.events.add([event("loud") for _ in range(600)])
        assert [len(records.events.recent(tenant, None, 1000)) for tenant in ("quiet", "loud")] == [1, 500]


def test_the_sample_of_version_4_opens():
    shutil.copy(support.SAMPLES / "server-4.sqlite", sqlite_file())
    with open_records(None, support.SAMPLES / "server-3.key") as records:
        assert [(each.name, each.limits) for each in records.tenants.all()] == [("acme", {"tenant_calls": 7})]
        assert records.usage.totals("tenant", None, 0, 1e12)["acme"].running_seconds > 0
        assert [record.details.metadata for record, _ in records.usage.sandboxes("acme")] == [{"user": "a"}]
        assert records.sandboxes.of("acme")[0].details.env == {"API_KEY": "sample-value"}


def test_the_sample_of_version_4_with_a_machine_opens():
    shutil.copy(support.SAMPLES / "server-4-machine.sqlite", sqlite_file())
    with open_records(None, support.SAMPLES / "server-3.key") as records:
        ((sandbox,), (snapshot,)) = records.sandboxes.of("acme"), records.snapshots.of("acme")
    details = sandbox.details
    assert (details.is_paused, details.machine.user, details.network.deny) == (True, "user", ["example.com"])
    assert (details.memory, details.shape["container"]["machine"]) == (256 << 20, True)
    assert (snapshot.label, snapshot.machine["user"]) == ("prepared", "user")


def test_pods_are_measured_by_the_clusters_metrics_server(monkeypatch):
    """The test cluster has no metrics server, so these answers are written out."""

    def pod(name, *mounts):
        return {"metadata": {"name": name, "uid": name}, "spec": {"containers": [{"volumeMounts": mounts}]}}

    def call(doing, method, path, **query):
        if "metrics.k8s.io" not in path:
            return {"items": [pod("own"), pod("shared", {"subPath": "w/a"}), pod("new", {"subPath": "w/b"})]}
        containers = [{"usage": {"cpu": "250000000n", "memory": "2048Ki"}}]
        return {"items": [{"metadata": {"name": name}, "containers": containers} for name in ("own", "shared")]}

    cluster = SimpleNamespace(namespace="n", pods="/pods", call=call)
    monkeypatch.setattr("sandbox._backends.kubernetes.stats.connect", lambda namespace: cluster)
    policy = SandboxPolicy(backend="kubernetes", kubernetes={"mount_path": "/claim"})
    assert manage.measure_containers({"own", "/claim/w/a", "/claim/w/b"}, policy) == {
        "own": manage.Consumption("own", 2 << 20, cores=0.25),
        "/claim/w/a": manage.Consumption("shared", 2 << 20, cores=0.25),
    }


@pytest.mark.long
@pytest.mark.parametrize("engine", [None, "newer-docker", "newer-podman"])
def test_each_engine_counts_what_the_kernel_does(engine, tmp_path, monkeypatch):
    support.require("docker")
    if engine:
        support.use_engine(engine, monkeypatch)
    with SyncSandbox(tmp_path, support.policy_for("docker")) as box:
        box.run("true")
        before = manage.measure_containers([str(tmp_path)], box.policy)[str(tmp_path)]
        box.run(f"head -c {30 << 20} /dev/zero >/tmp/kept; ulimit -t 1; while :; do :; done")
        after = manage.measure_containers([str(tmp_path)], box.policy)[str(tmp_path)]
    assert 0.9 < after.cpu_seconds - before.cpu_seconds < 2
    assert 28 << 20 < after.memory - before.memory < 40 << 20


def total(admin, amount):
    return sum(each[amount] for each in admin.get("/v1/admin/usage").json())


@pytest.mark.long
def test_records_survive_a_crash(tmp_path):
    support.require("docker")
    with serving(tmp_path, "--image", support.DEBIAN, "--policy=hosted", "--limit=check_every=0.2") as server:
        token, began = server.token("acme"), time.time()
        with server.client(token=token) as client, server.admin() as admin:
            path = create(client)
            run(client, path, "ulimit -t 1; while :; do :; done")
            support.wait_until(lambda: total(admin, "cpu_seconds") > 0.8, 60)
            before = total(admin, "cpu_seconds"), total(admin, "running_seconds")
        server.process.kill()
        server.process.wait()
        server.start()
        with server.client(token=token) as client, server.admin() as admin:
            assert total(admin, "cpu_seconds") >= before[0]
            run(client, path, "true")
            support.wait_until(lambda: admin.get("/v1/admin/sandboxes").json()[0]["cpu"] is not None, 60)
            support.wait_until(lambda: total(admin, "running_seconds") > before[1] + 3, 60)
            assert total(admin, "cpu_seconds") < before[0] + 0.7  # The command's second is counted once.
            assert total(admin, "running_seconds") < time.time() - began
            client.delete(path)


@pytest.mark.long
def test_any_replica_shows_and_stops_what_another_holds(tmp_path):
    support.require("docker")
    with (
        replicas(tmp_path, "docker", "--limit=check_every=0.2", "--limit=lease=30") as (_, (holder, other)),
        holder.client("acme") as client,
        other.admin() as admin,
    ):
        path = create(client)
        with running(client, path, "sleep 600") as events:
            support.wait_until(lambda: admin.get("/v1/admin/sandboxes").json()[0]["memory"], 60)
            stopped = admin.post(f"/v1/admin/sandboxes/{path[-24:]}/stop")
            assert (stopped.status_code, list(events)[-1]["error"]) == (204, "stopped")
        request = stopped.headers["x-request-id"]
        support.wait_until(lambda: request in holder.log.read_text() and request in other.log.read_text())

        assert admin.patch("/v1/admin/tenants/acme/limits", json={"tenant_sandboxes": 1}).is_success
        assert refusal(client.post("/v1/sandboxes")) == (429, "too_many_sandboxes")
        with running(client, path, "sleep 600") as events:
            assert admin.post("/v1/admin/tenants/acme/stop").is_success
            assert refusal(client.get(path)) == (403, "tenant_stopped")
            assert list(events)[-1]["error"] == "tenant_stopped"

        support.wait_until(lambda: "tenant_stopped" in admin.get("/v1/admin/events").text)
        assert admin.get("/v1/admin/usage/totals").json()[0]["running_seconds"] > 0
        for route in ("usage?format=csv", "usage/totals?by=hour", "load", "tenants"):
            assert admin.get(f"/v1/admin/{route}").is_success, route
        assert admin.post("/v1/admin/sandboxes/%00/stop").status_code == 404
        assert admin.delete(f"/v1/admin/sandboxes/{path[-24:]}").status_code == 204

"""On the real cluster of .ci/kubernetes."""

import os
import signal
import subprocess
import sys
import time

import anyio
import anyio.to_thread
import pytest

from sandbox import BackendError, Sandbox
from sandbox._backends.kubernetes import backend as kubernetes
from sandbox._backends.kubernetes import status
from sandbox._backends.kubernetes.cluster import connect
from tests import support

pytestmark = [pytest.mark.anyio, support.on("kubernetes")]
COURIER = "$(pgrep -of 'handover[.]send')"


def pod(name, method="GET"):
    return connect().call("reach the pod", method, f"{connect().pods}/{name}")


async def pod_name(box):
    return (await box.run("cat /etc/hostname")).stdout.strip()


async def test_a_pod_has_an_account_and_no_token_and_is_gone_after_the_close(open_box, workspace):
    support.repository(workspace)
    async with open_box(limits={"memory": "256MiB", "cpus": 0.5}) as box:
        name = await pod_name(box)
        done = await box.run("whoami; echo ~; git commit -qm x --allow-empty; ls /var/run/secrets; env | grep KUBE")
        assert done.stdout == "sandbox\n/home/sandbox\n"
        assert support.git(workspace, "log", "--format=%s") == "x\nfirst\n"
        assert pod(name)["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "500m", "memory": "268435456"}
        assert (await box.run("ls ..")).stdout == "ws\n"
        assert "Read-only" in (await box.run("touch /.sandbox/masked_file")).stderr
        assert (await box.run("readlink /proc/1/fd/1")).exit_code == 1
    assert status.is_dead(pod(name))
    await support.eventually(lambda: not pod(name))


async def test_the_service_account_can_do_no_more_than_it_must(backend):
    cluster = connect()
    assert "items" in cluster.call("list", "GET", cluster.pods)
    for path in (f"/api/v1/namespaces/{cluster.namespace}/secrets", "/api/v1/namespaces/default/pods", "/api/v1/nodes"):
        with pytest.raises(BackendError, match=r"forbidden.*deploy/kubernetes"):
            cluster.call("list", "GET", path)
    lax = {"metadata": {"name": "lax"}, "spec": {"containers": [{"name": "lax", "image": support.DEBIAN}]}}
    with pytest.raises(BackendError, match='violates PodSecurity "restricted'):
        cluster.call("create", "POST", cluster.pods, lax, dryRun="All")


async def test_a_pod_deleted_mid_command_is_reported_and_replaced(box, workspace):
    first, seconds = await pod_name(box), support.unique_seconds()

    async def delete():
        await support.eventually((workspace / "runs").exists)
        await anyio.to_thread.run_sync(pod, first, "DELETE")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(delete)
        with pytest.raises(BackendError, match=r"the pod was deleted.*cut short"):
            await box.run(f"echo once >>runs; sleep {seconds}")
    assert not support.host_processes(seconds)
    assert (await box.run("cat runs")).stdout == "once\n"
    assert await pod_name(box) != first


async def test_a_command_that_cuts_the_stream_ends_the_pod(box):
    first, seconds = await pod_name(box), support.unique_seconds()
    assert (await box.run("kill -KILL 1; kill -STOP 1; echo unharmed")).stdout == "unharmed\n"
    with pytest.raises(BackendError, match="ended unexpectedly"):
        await box.run(f"setsid sleep {seconds} & kill -KILL {COURIER}; wait", timeout=20)
    assert not support.host_processes(seconds)
    assert await pod_name(box) != first


@pytest.mark.parametrize(
    "mischief",
    [":", f"kill -STOP {COURIER} $PPID", f"(until [ -e go ]; do sleep 0.05; done; kill -KILL {COURIER}) &"],
    ids=["plain", "helpers-stopped", "stream-cut"],
)
def test_a_pod_stops_when_its_owner_is_killed(backend, workspace, tmp_path, mischief):
    seconds = support.unique_seconds()
    (workspace / "script").write_text(f"setsid sleep {seconds} &\n{mischief}\ncp /etc/hostname n; mv n name; wait")
    options = ["--workspace", workspace, "--policy", support.policy_file(tmp_path, backend)]
    command = [sys.executable, "-m", "sandbox", "run", *options, "--", ". ./script"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as owner:
        try:
            support.wait_until(lambda: (workspace / "name").exists() and support.host_processes(seconds), 90)
            if "go" in mischief:  # the stream is cut first, and the owner never gets to react
                owner.send_signal(signal.SIGSTOP)
                (workspace / "go").touch()
                support.wait_until(lambda: not support.host_processes(seconds))
        finally:
            owner.kill()
    name = (workspace / "name").read_text().strip()
    support.wait_until(lambda: not support.host_processes(seconds))
    support.wait_until(lambda: pod(name)["status"]["phase"] != "Running")
    assert pod(name)["status"]["containerStatuses"][0]["restartCount"] == 0
    pod(name, "DELETE")


async def test_a_pod_ends_at_its_deadline(open_box):
    async with open_box(kubernetes={"pod_lifetime": 15}) as box:
        with pytest.raises(BackendError, match=r"kubernetes\.pod_lifetime"):
            await box.run("sleep 100")


async def test_running_out_of_memory_is_in_the_result(open_box):
    async with open_box(limits={"memory": "96MiB"}) as box:
        assert not (await box.run(["python3", "-c", "b'x' * (8 << 20)"])).out_of_memory
        done = await box.run(["python3", "-c", "b'x' * (400 << 20)"])
        assert (done.exit_code, done.out_of_memory) == (137, True)
        assert (await box.run("echo next")).stdout == "next\n"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"container": {"image": "registry.test/absent"}}, "could not pull the image registry.test/absent"),
        ({"container": {"runtime": "absent"}}, r'RuntimeClass "absent" not found.*container\.runtime'),
        ({"kubernetes": {"claim": "absent"}}, r'"absent" not found.*kubernetes\.claim'),
        ({"kubernetes": {"namespace": "default"}}, "forbidden.*deploy/kubernetes"),
        (
            {"limits": {"cpus": 900}, "kubernetes": {"reserved_share": 1, "start_timeout": 5}},
            "within 5 s: no node takes it.*Insufficient cpu",
        ),
        (
            {"kubernetes": {"node_selector": {"example.com/pool": "absent"}, "start_timeout": 5}},
            r"no node takes it.*selector.*kubernetes\.node_selector",
        ),
    ],
    ids=["image", "runtime", "claim", "namespace", "room", "selector"],
)
async def test_a_pod_that_cannot_start_says_why(open_box, changes, message):
    async with open_box(**changes) as box:
        with pytest.raises(BackendError, match=message):
            await box.run("true")


async def test_a_pod_takes_a_selector_and_tolerations(open_box):
    tolerations = [{"key": "dedicated", "value": "yes", "effect": "NoSchedule"}, {"key": "spot", "operator": "Exists"}]
    settings = {"node_selector": {"kubernetes.io/hostname": "node"}, "tolerations": tolerations}
    async with open_box(kubernetes=settings) as box:
        spec = pod(await pod_name(box))["spec"]
    assert set(spec["nodeSelector"]) == {"kubernetes.io/hostname", "kubernetes.io/os", "kubernetes.io/arch"}
    assert spec["tolerations"][:2] == [{"operator": "Equal", **each} for each in tolerations]


async def test_a_mount_path_that_is_not_the_claim_is_refused(open_box, tmp_path):
    async with open_box(kubernetes={"mount_path": str(tmp_path)}) as box:
        with pytest.raises(BackendError, match=r"does not see this program's files"):
            await box.run("true")


async def test_bulk_data_crosses_the_stream_both_ways_at_once(backend, workspace):
    data, echoed = os.urandom(8 << 20).hex(), support.policy_for(backend, max_output_bytes="16MiB")
    async with Sandbox(workspace, echoed) as box:
        assert (await box.run(["cat"], stdin=data)).stdout == data


async def test_a_silent_stream_is_kept_open(box, monkeypatch):
    monkeypatch.setattr("sandbox._backends.kubernetes.stream._QUIET_SECONDS", 0.1)
    assert (await box.run("sleep 1; echo awake")).stdout == "awake\n"


def test_only_the_records_of_long_stopped_pods_are_swept(backend, monkeypatch):
    cluster, name, deleted = connect(), f"stopped-{os.urandom(4).hex()}", []
    manifest = kubernetes.pod_manifest(name, support.policy_for(backend), (1, 1), [])
    manifest["spec"]["containers"][0]["command"] = ["true"]
    cluster.call("create", "POST", cluster.pods, manifest)
    support.wait_until(lambda: pod(name)["status"]["phase"] == "Succeeded", 60)
    monkeypatch.setattr(kubernetes, "_delete", lambda _, swept: deleted.append(swept))  # other tests have pods too
    kubernetes.sweep(cluster, time.time())
    assert name not in deleted
    kubernetes.sweep(cluster, time.time() + 700)
    assert name in deleted
    pod(name, "DELETE")

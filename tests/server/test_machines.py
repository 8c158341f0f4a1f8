"""A server's sandboxes as whole machines."""

import signal
from contextlib import contextmanager

import pytest

from sandbox import SandboxPolicy, manage
from sandbox._backends.docker.engine import connect
from sandbox._backends.keeping import container_name
from tests import support
from tests.server.serving import create, refusal, run, serving

_DOCKER = SandboxPolicy(backend="docker")
_COUNTER = "echo counting; i=0; while :; do i=$((i + 1)); echo $i >>/var/tmp/count; sleep 0.02; done"
# As the preset was before it became a machine.
_EARLIER_E2B = 'extends = "hosted"\ncontainer.workdir = "/home/user"\nenv.HOME = "/home/user"\n'


@contextmanager
def _serving(directory, *options, image=support.DEBIAN):
    support.require("docker")
    with serving(directory, "--image", image, "--limit=check_every=0.5", *options) as server:
        support.wait_until(lambda: server.events("ready") or server.events("not ready"), 150)
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with _serving(tmp_path_factory.mktemp("machines"), "--policy=base=e2b", "--limit=tenant_sandboxes=2") as one:
        yield one


def _left_of(*ids):
    names = [*manage.Disks().names(), *(each.id for each in manage.kept_sandboxes(_DOCKER))]
    return [name for name in names if name[:24] in [each[-24:] for each in ids]]


def _start_counting(client, path):
    job = f"{path}/jobs/{client.post(f'{path}/jobs', json={'command': _COUNTER}).json()['id']}"
    assert client.get(f"{job}/output", params={"wait": 30}).json()["text"]
    return job


def test_it_has_the_user_and_no_way_to_the_hosts_root(client, path):
    script = "mkdir -p .local/bin; cp /bin/pwd .local/bin/mine; whoami; echo $HOME; mine; git var GIT_AUTHOR_IDENT"
    assert run(client, path, script)["stdout"].split("\n")[:3] == ["user", "/home/user", "/home/user"]
    refused = run(client, path, "sudo id -u")
    assert (refused["exit_code"], "--allow root" in refused["stderr"]) == (1, True)
    assert run(client, path, "/usr/local/libexec/sandbox-setpriv --reuid 0 true")["exit_code"] != 0
    assert run(client, path, "touch /etc/mine")["exit_code"] == 1
    for user in ("root", "0", "user:root"):
        written = client.put(f"{path}/inside/content", params={"name": "/etc/mine", "user": user})
        assert refusal(written) == (403, "not_allowed")


def test_a_pause_freezes_it_and_a_killed_container_keeps_its_disk(client, path):
    def count():
        chunks, _ = connect().api.get_archive(container_name(path[-24:]), "/var/tmp/count")
        return b"".join(chunks).count(b"\n")

    job = _start_counting(client, path)
    support.wait_until(lambda: run(client, path, "test -s /var/tmp/count")["exit_code"] == 0)
    client.post(f"{path}/pause")
    frozen_at = count()
    fork = f"/v1/sandboxes/{client.post(f'{path}/fork').json()['id']}"
    assert int(run(client, fork, "wc -l </var/tmp/count")["stdout"]) == frozen_at == count()
    assert "sandbox-notice" not in client.post(f"{path}/resume").headers
    support.wait_until(lambda: count() > frozen_at)
    assert client.get(job).json()["running"]

    client.post(f"{path}/pause")
    connect().api.kill(container_name(path[-24:]))
    assert "its disk is as it was" in client.post(f"{path}/resume").headers["sandbox-notice"]
    assert int(run(client, path, "wc -l </var/tmp/count")["stdout"]) > frozen_at
    assert refusal(client.get(job)) == (404, "no_such_job")


def test_one_of_e2bs_whose_container_is_killed_says_so(server, client):
    sandbox_id = client.post("/v2/sandboxes", json={"templateID": "base"}).json()["sandboxID"]
    _start_counting(client, f"/v1/sandboxes/{sandbox_id}")
    connect().api.kill(container_name(sandbox_id))
    support.wait_until(lambda: client.get(f"/sandboxes/{sandbox_id}").json()["state"] == "paused")
    assert sandbox_id in [each["sandbox"] for each in server.events("container stopped")]
    assert "container stopped" in client.post(f"/v1/sandboxes/{sandbox_id}/resume").headers["sandbox-notice"]


def test_one_that_pauses_at_its_timeout_is_kept_past_it_if_its_container_is_killed(client):
    made = client.post("/v2/sandboxes", json={"templateID": "base", "autoPause": True}).json()
    connect().api.kill(container_name(made["sandboxID"]))
    support.wait_until(lambda: client.get(f"/sandboxes/{made['sandboxID']}").json()["state"] == "paused")
    assert client.get(f"/sandboxes/{made['sandboxID']}").json()["endAt"] > made["endAt"]


def test_a_path_that_the_engine_cannot_count_does_not_lift_the_limit(client):
    path = create(client, disk=8 << 20)
    deep = "for i in $(seq 25); do mkdir -p deep/$(printf %0200d 0) && cd deep/* || exit; done"
    stopped = client.post(f"{path}/run", json={"command": ["bash", "-c", f"{deep}; sleep 50"]})
    assert refusal(stopped) == (413, "workspace_full")
    assert "cannot be counted" in client.post(f"{path}/run", json={"command": "true"}).json()["message"]
    assert client.delete(f"{path}/files/deep", params={"recursive": True}).is_success
    assert run(client, path, "true")["exit_code"] == 0


@pytest.mark.long
def test_what_was_written_just_before_a_pause_or_a_stop_is_counted(tmp_path):
    with _serving(tmp_path, "--policy=base=e2b", "--limit=check_every=5") as server, server.client("acme") as client:
        for ending in ("/v1/sandboxes/{}/pause", "/v1/tenant/sandboxes/{}/stop"):
            path = create(client, disk=1 << 20)
            client.post(f"{path}/run", json={"command": "head -c 2000000 /dev/zero >big"})
            client.post(ending.format(path[-24:])).raise_for_status()
            support.wait_until(lambda path=path: client.get(path).json()["size"] >= 2_000_000, 60)
            client.delete(path)


@pytest.mark.long
def test_a_machine_gains_no_root_while_its_policy_is_withdrawn(tmp_path):
    (policy := tmp_path / "own.toml").write_text('extends = "e2b"\ncontainer.set_id = false')
    with _serving(tmp_path, f"--policy={policy}", "--allow=root") as server, server.client("acme") as client:
        path, token = create(client), client.headers["authorization"].split()[1]
        run(client, path, "echo kept >a")
        client.post(f"/v1/tenant/sandboxes/{path[-24:]}/stop").raise_for_status()
    with _serving(tmp_path, "--policy=hosted", "--allow=root") as server, server.client(token=token) as client:
        assert client.get(f"{path}/files/a").text == "kept\n"
        as_root = client.get(f"{path}/inside/content", params={"name": "/etc/shadow", "user": "root"})
        assert as_root.status_code == 403
    with _serving(tmp_path, f"--policy={policy}", "--allow=root") as server, server.client(token=token) as client:
        assert run(client, path, "cat a")["stdout"] == "kept\n"
        client.delete(path)


def test_a_snapshot_holds_the_whole_disk_and_all_of_it_is_counted(server, client):
    path = create(client, disk=8 << 20)
    run(client, path, "echo one >/tmp/a; head -c 5000000 /dev/zero >/var/tmp/big")
    snapshot = client.post(f"{path}/snapshots").json()
    assert 5_000_000 <= snapshot["size"] < 6_000_000
    client.delete(path)
    too_small = client.post("/v1/sandboxes", json={"snapshot": snapshot["id"], "disk": 1 << 20})
    assert refusal(too_small) == (413, "workspace_full")
    fork = create(client, snapshot=snapshot["id"], disk=8 << 20)
    assert client.delete(f"/v1/snapshots/{snapshot['id']}").status_code == 204
    assert run(client, fork, "cat /tmp/a; whoami")["stdout"] == "one\nuser\n"
    # It is still writing when it is found to be full.
    writing = "for _ in $(seq 300); do head -c 1000000 /dev/zero; sleep 0.01; done >/tmp/more; sleep 60"
    grown = client.post(f"{fork}/run", json={"command": writing})
    assert refusal(grown) == (413, "workspace_full")
    assert run(client, fork, "rm /tmp/more")["exit_code"] == 0
    assert client.put(f"{fork}/files/a", content=b"1").is_success
    client.delete(fork)
    assert _left_of(path, fork, snapshot["id"]) == []


@pytest.mark.long
def test_a_pause_past_the_limit_keeps_the_disk_and_new_limits_apply(tmp_path):
    policy = tmp_path / "own.toml"
    policy.write_text('extends = "e2b"')
    with _serving(tmp_path, f"--policy={policy}", "--limit=frozen=1") as server, server.client("acme") as client:
        path = create(client)
        run(client, path, "echo kept >/tmp/a")
        client.post(f"{path}/pause")
        support.wait_until(lambda: not connect().api.inspect_container(container_name(path[-24:]))["State"]["Running"])
        policy.write_text('extends = "e2b"\nlimits.memory = "300MiB"')
        server.process.send_signal(signal.SIGHUP)
        support.wait_until(lambda: server.events("reloaded"), 60)
        assert "paused for more than 1 s" in client.post(f"{path}/resume").headers["sandbox-notice"]
        assert run(client, path, "cat /tmp/a")["stdout"] == "kept\n"
        assert connect().api.inspect_container(container_name(path[-24:]))["HostConfig"]["Memory"] == 300 << 20
        client.delete(path)
        assert _left_of(path) == []


@pytest.mark.long
def test_what_was_stored_before_the_policy_became_a_machine_opens_whole(tmp_path):
    policy = tmp_path / "base.toml"
    policy.write_text(_EARLIER_E2B)
    with _serving(tmp_path, f"--policy={policy}") as server, server.client("acme") as client:
        path, token = create(client), client.headers["authorization"].split()[1]
        run(
            client,
            path,
            "mkdir -p .local/bin empty; echo 'echo ran' >.local/bin/x; chmod +x .local/bin/x; ln -s /etc l",
        )
        snapshot = client.post(f"{path}/snapshots").json()["id"]
        client.post(f"/v1/tenant/sandboxes/{path[-24:]}/stop").raise_for_status()
    with _serving(tmp_path, "--policy=base=e2b") as server, server.client(token=token) as client:
        fork = f"/v1/sandboxes/{client.post(f'{path}/fork').json()['id']}"
        for each in (path, fork, create(client, snapshot=snapshot)):
            done = run(client, each, "~/.local/bin/x; readlink l; touch empty/new && pwd")
            assert done["stdout"] == "ran\n/etc\n/home/user\n"
            client.delete(each)


def _is_running(path):
    return path[-24:] in [each.id for each in manage.kept_sandboxes(_DOCKER) if each.state == "running"]


@pytest.mark.parametrize("way", ["reload", pytest.param("restart", marks=pytest.mark.long)])
@pytest.mark.parametrize("preset", ["e2b", pytest.param("hosted", marks=pytest.mark.long)])
def test_an_open_network_that_is_taken_away_ends_the_processes_and_keeps_the_files(tmp_path, preset, way):
    (policy := tmp_path / "own.toml").write_text(f'extends = "{preset}"\nnetwork = "open"')
    with _serving(tmp_path, f"--policy={policy}") as server, server.client("acme") as client:
        path = create(client)
        assert "eth0" in run(client, path, "echo kept >a; cat /proc/net/dev")["stdout"]
        job = _start_counting(client, path)
        server.process.send_signal(signal.SIGHUP)
        support.wait_until(lambda: server.events("reloaded"), 60)
        assert client.get(job).json()["running"]

        policy.write_text(f'extends = "{preset}"\nnetwork = ["example.com"]')
        if way == "reload":
            server.process.send_signal(signal.SIGHUP)
        else:
            server.process.kill()
            server.process.wait()
            server.start()
        support.wait_until(lambda: not _is_running(path), 60)
        with server.client("acme") as later:
            answer = later.post(f"{path}/run", json={"command": "cat a; grep -c eth0 /proc/net/dev"})
            assert answer.json()["stdout"] == "kept\n0\n"
            assert "taken the open network away" in answer.headers["sandbox-notice"]
            later.delete(path)


@pytest.mark.long
def test_a_tenants_rules_do_not_take_the_network_from_the_operators_build(tmp_path, monkeypatch):
    monkeypatch.setenv("SANDBOX_BUILD_NETWORK", "host")
    files = {
        "Dockerfile": f"FROM {support.DEBIAN}\nRUN ls /sys/class/net | grep -vx lo\n",
        "own.toml": 'extends = "hosted"\nnetwork = "open"\ncontainer.dockerfile = "Dockerfile"',
    }
    support.write_files(tmp_path / "policy", files)
    with _serving(tmp_path, f"--policy={tmp_path}/policy/own.toml") as server, server.client("acme") as client:
        path = create(client, network={"deny": ["example.com"]})
        assert run(client, path, "grep -c eth0 /proc/net/dev")["stdout"] == "0\n"
        client.delete(path)


def test_root_that_is_taken_away_ends_the_processes_and_keeps_the_disk(tmp_path):
    with _serving(tmp_path, "--policy=e2b", "--allow=root") as server, server.client("acme") as client:
        path = create(client)
        run(client, path, "echo kept >/etc/mine", user="root")
        _start_counting(client, path)
    assert _is_running(path)
    with _serving(tmp_path, "--policy=e2b"):
        support.wait_until(lambda: not _is_running(path), 60)  # That is far less than `linger`.
    with _serving(tmp_path, "--policy=e2b", "--allow=root") as server, server.client("acme") as client:
        answer = client.post(f"{path}/run", json={"command": "cat /etc/mine"})
        assert answer.json()["stdout"] == "kept\n"
        assert "taken root away" in answer.headers["sandbox-notice"]
        client.delete(path)


@pytest.mark.long
def test_the_operator_turns_root_on_by_name_and_off_again(tmp_path):
    options = ["--policy=base=e2b", "--policy=machine"]
    with _serving(tmp_path, *options, "--allow=root") as server, server.client("acme") as client:
        path, token = create(client), client.headers["authorization"].split()[1]
        script = "sudo touch /etc/mine; sudo A=1 sh -c 'echo $A $HOME $(id -u)'; sudo -u nobody whoami; sudo -i whoami"
        assert run(client, path, script)["stdout"] == "1 /root 0\nnobody\nroot\n"
        assert run(client, path, "rm /etc/mine && whoami", user="root")["stdout"] == "root\n"
        assert run(client, create(client, policy="machine"), "whoami; pwd")["stdout"] == "root\n/\n"
    with _serving(tmp_path, *options) as server, server.client(token=token) as client:
        assert refusal(client.post(f"{path}/run", json={"command": "true"})) == (403, "not_allowed")
        assert "--allow root" in server.events("not ready")[0]["reason"]
        for each in client.get("/v1/sandboxes").json():
            client.delete(f"/v1/sandboxes/{each['id']}")
    assert _left_of(path) == []


@pytest.mark.long
@pytest.mark.parametrize("confinement", ["remapped", "gvisor"])
def test_root_needs_no_word_where_it_is_not_the_hosts(tmp_path, monkeypatch, confinement):
    policy, image = tmp_path / "own.toml", support.DEBIAN
    policy.write_text('extends = "e2b"\n' + ('container.runtime = "runsc"' if confinement == "gvisor" else ""))
    support.require("gvisor" if confinement == "gvisor" else "docker")  # This asks the usual engine.
    if confinement == "remapped":
        support.use_engine("unusual", monkeypatch)
        image = support.BUSYBOX
    with _serving(tmp_path, f"--policy={policy}", image=image) as server, server.client("acme") as client:
        assert server.events("not ready") == []
        path = create(client)
        assert run(client, path, "echo one >/etc/mine && whoami", user="root")["stdout"] == "root\n"
        fork = f"/v1/sandboxes/{client.post(f'{path}/fork').json()['id']}"
        assert run(client, fork, "cat /etc/mine; touch ~/a && whoami")["stdout"] == "one\nuser\n"
        for each in (path, fork):
            client.delete(each)
        assert _left_of(path, fork) == []

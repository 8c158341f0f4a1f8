"""An image with no daemon, for whoever runs the tests. `test_ordinary` repeats them for other users."""

import os
import socket
import subprocess
from pathlib import Path

import pytest

from sandbox import (
    BackendError,
    DeniedError,
    PolicyError,
    RequestError,
    SandboxPolicy,
    SyncSandbox,
    manage,
    remove_snapshot,
)
from sandbox._backends import kit
from sandbox._backends.image import backend, network, store
from sandbox._backends.local import scope
from sandbox._base.places import state_root
from sandbox._supervisor import FLAGS, landlock, pack
from tests.image.building import default, directory, file, image, layer, link, machine, stored
from tests.support import git, host_processes, missing, repository, unique_seconds, wait_until


def test_auto_does_not_pick_it(busybox, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with pytest.raises(PolicyError, match="docker does not work here"):
        SyncSandbox(None, SandboxPolicy(container={"image": busybox})).__enter__()


@pytest.mark.parametrize("changes", [{"container": {"runtime": "runsc"}}, {"gpus": "all"}], ids=["runtime", "gpus"])
def test_what_cannot_work_is_refused_by_name(busybox, changes):
    with pytest.raises(PolicyError, match=r"container\.runtime|gpus"):
        SyncSandbox(None, default(busybox, **changes)).__enter__()


def test_by_default_only_the_workspace_and_scratch_space_are_writable(tmp_path):
    files = layer(file("tmp/app/old", "old"))
    name = image(tmp_path / "image", files, WorkingDir="/tmp/app", Env=["A=b"], Volumes={"/v": {}})
    with SyncSandbox(None, default(name)) as box:
        assert box.enforcement.mechanism == "image"
        box.workspace.write_text("new", "new")
        assert box.run("cat old new; echo $A; touch more /tmp/a /v/a && echo written").stdout == "oldnewb\nwritten\n"
        assert "Read-only" in box.run("touch /etc/a").stderr
        assert box.run("grep -E 'CapBnd|NoNewPrivs' /proc/self/status").stdout.split()[1::2] == ["0" * 16, "1"]
        assert box.run(f"ls {tmp_path}").exit_code != 0
    with SyncSandbox(None, default(name, read_only=True, allow_bash=True)) as box:
        assert "Read-only" in box.run("touch more").stderr
    assert stored("work") == []


@pytest.mark.parametrize("policy", [default, machine])
def test_a_directory_of_the_host_keeps_its_owner_and_its_protection(busybox, workspace, policy):
    repository(workspace)
    (workspace / "key").write_text("secret")
    if os.geteuid() == 0:
        for path in (workspace, *workspace.rglob("*")):
            os.chown(path, 4321, 4321)
    with SyncSandbox(workspace, policy(busybox, filesystem={"hidden": ["key"]})) as box:
        assert box.run("echo two >>tracked.txt; touch new ~/new; cat key; pwd").stdout == f"{workspace}\n"
        box.run("echo planted >.git/hooks/pre-commit")
        assert box.run("chmod u+s new").exit_code != 0
    assert git(workspace, "diff", "--name-only") == "tracked.txt\n"
    assert (workspace / "new").stat().st_uid == workspace.stat().st_uid
    assert not (workspace / ".git/hooks/pre-commit").exists()


def test_links_of_the_image_lead_to_nothing_of_the_hosts(tmp_path, workspace):
    # At each start we write /etc/hosts, and make mount points.
    links = layer(directory(str(workspace)), link("etc", workspace), link("proc", workspace), link("dev", workspace))
    with SyncSandbox(workspace, default(image(tmp_path / "image", links))) as box:
        assert box.run("cat /proc/self/comm /dev/null").exit_code == 0
    assert list(workspace.iterdir()) == []


@pytest.mark.parametrize(
    "links",
    [(link("project", "/real/ws/back"), link("real/ws/back", "/real")), (link("project/ws", "/"),)],
    ids=["it covers its own link", "it covers the root"],
)
def test_the_image_cannot_lead_the_workspace_away_from_what_protects_it(tmp_path, workspace, links):
    policy = default(image(tmp_path / "image", layer(*links)), container={"workdir": "/project/ws"})
    with pytest.raises(PolicyError, match="astray"), SyncSandbox(workspace, policy) as box:
        box.run("true")


@pytest.mark.skipif(os.geteuid() == 0, reason="root's sandbox gets no later mounts")
def test_a_later_hidden_file_is_masked(busybox, workspace):
    with SyncSandbox(workspace, default(busybox, filesystem={"hidden": ["*.key"]})) as box:
        box.run("sleep 600 &")
        (workspace / "new.key").write_text("secret")
        (workspace / "new.txt").write_text("plain")
        assert box.run("cat new.key new.txt").stdout == "plain"


def test_root_inside_is_not_the_hosts(busybox):
    seconds = unique_seconds()
    with SyncSandbox(None, machine(busybox)) as box:
        box.start(["sleep", seconds])
        wait_until(lambda: host_processes(seconds))
        (pid,) = host_processes(seconds)
        assert Path(f"/proc/{pid}").stat().st_uid != 0
        assert box.run("id -u").stdout == "0\n"
        # The supervisor is open to the host, and must hold none of its directories.
        supervisor = Path(f"/proc/{pid}/root/proc/1/fd")
        if os.geteuid() == 0:
            assert [fd for fd in supervisor.iterdir() if fd.is_dir()] == []
        for command in ("mount -t tmpfs none /tmp", "unshare -U true", "mknod /tmp/d b 8 0", "touch /.sandbox-kit/a"):
            assert box.run(command).exit_code != 0, command
    assert host_processes(seconds) == []


def test_users_are_real_or_said_not_to_be(tmp_path, busybox, has_users):
    as_app = image(tmp_path / "app", User="app")
    with SyncSandbox(None, machine(busybox)) as box:
        assert any("not real" in gap for gap in box.enforcement.not_enforced) != has_users
        owners = box.run("touch /tmp/a && chown 12:34 /tmp/a && stat -c %u:%g /tmp/a /home/app/own").stdout.split()
        if not has_users:
            assert owners == ["0:0", "0:0"]
            assert any("only seem to work" in notice for notice in box.notices)
            with pytest.raises(DeniedError, match="subordinate ids"):
                box.run("true", user="app")
            with pytest.raises(PolicyError, match="without subordinate ids there is only root"):
                SyncSandbox(None, machine(as_app)).__enter__()
            return
        assert owners == ["12:34", "1500:1500"]
        assert box.run("id -un; ls /root || echo closed", user="app").stdout == "app\nclosed\n"
    with SyncSandbox(None, default(as_app)) as box:
        assert box.run("id -un; cat ~/own; touch here && echo written").stdout == "app\napp's\nwritten\n"


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        yield server


def connects(box, listener):
    port = listener.getsockname()[1]
    job = box.start(f"echo hello | nc 127.0.0.1 {port}")
    with listener.accept()[0] as connection:
        greeting = connection.recv(100)
    job.wait()
    return greeting == b"hello\n"


def test_no_network_and_an_allow_list(busybox, listener):
    port = listener.getsockname()[1]
    with SyncSandbox(None, machine(busybox)) as box:
        assert "refused" in box.run(f"nc 127.0.0.1 {port}").stderr
    with SyncSandbox(None, machine(busybox, network=[f"127.0.0.1:{port}"])) as box:
        assert connects(box, listener)
        assert "403" in box.run("wget -O- http://denied.test/").stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="only root's unmounts can reach the host")
def test_an_open_network_leaves_the_hosts_mounts_alone(busybox, tmp_path):
    shared = tmp_path / "shared"
    script = "mkdir $0 && mount -t tmpfs --make-shared none $0 && mkdir $0/below && mount -t tmpfs none $0/below"
    subprocess.run(["sh", "-c", script, shared], check=True)
    try:
        with SyncSandbox(None, machine(busybox, network="open")) as box:
            assert box.run("ip route").stdout.startswith("default via 10.0.2.2")
        assert (shared / "below").is_mount()
    finally:
        subprocess.run(["umount", "--lazy", shared], check=True)


def test_an_open_network_is_the_hosts_without_slirp(busybox, listener, monkeypatch):
    monkeypatch.setattr(network, "obstacle", lambda: "slirp4netns is not installed")
    with SyncSandbox(None, machine(busybox, network="open")) as box:
        assert any("share the host's loopback" in gap for gap in box.enforcement.not_enforced)
        assert connects(box, listener)
        if landlock.kernel_abi() >= landlock.ABI_SCOPES:
            with socket.socket(socket.AF_UNIX) as abstract:
                abstract.bind(f"\0{unique_seconds()}")
                abstract.listen()
                attempt = f"import socket; socket.socket(socket.AF_UNIX).connect({abstract.getsockname()!r})"
                assert "PermissionError" in box.run(pack.command(kit.DIRECTORY, attempt, FLAGS)).stderr


def test_an_open_network_has_ports_of_its_own(busybox, listener):
    if problem := network.obstacle():
        missing(problem)
    policy = machine(busybox, network="open")
    with SyncSandbox(None, policy) as one, SyncSandbox(None, policy) as two:
        for box in (one, two):
            assert box.run("httpd -p 80 && ip route").stdout.startswith("default via 10.0.2.2")
        # That address would lead to the host's loopback.
        for address in ("127.0.0.1", "10.0.2.2"):
            assert one.run(f"nc -w 5 {address} {listener.getsockname()[1]}").exit_code != 0


def test_where_nothing_applies_limits_only_a_named_one_is_refused(busybox, monkeypatch):
    monkeypatch.setattr(scope, "_slice", lambda: "this machine has no cgroup v2")
    monkeypatch.setattr(backend, "_can_apply_all_limits", backend._can_apply_all_limits.__wrapped__)
    policy = SandboxPolicy(extends="machine", backend="local", container={"image": busybox})
    with SyncSandbox(None, policy) as box:
        assert any("memory is only watched" in gap for gap in box.enforcement.not_enforced)
    with pytest.raises(PolicyError, match="no cgroup v2"):
        SyncSandbox(None, policy.replace(limits={"memory": "1GiB"})).open()


def test_limits_are_checked_inside(busybox, tmp_path, monkeypatch):
    """A directory stands in for the cgroup, since systemd cannot be made to ignore a limit."""
    cgroup = tmp_path / "cgroup"
    cgroup.mkdir(0o755)
    monkeypatch.setattr(scope, "obstacle", lambda limits: None)
    monkeypatch.setattr(scope, "new_scope", lambda limits: scope.Scope([], str(cgroup)))
    policy = default(busybox, limits={"memory": "1GiB"})
    with pytest.raises(BackendError, match=r"ignored limits\.memory"):
        SyncSandbox(None, policy).__enter__()
    (cgroup / "memory.max").write_text(str(1 << 30))
    with SyncSandbox(None, policy) as box:
        assert "Read-only" in box.run("echo max >/sys/fs/cgroup/memory.max").stderr


_CHANGES = """
rm /bin/tac; rm -r /home; mkdir /home; echo new >/a; ln /a /b; ln -s a /c; mkfifo /d; truncate -s 9G /e
chown 12:34 /a; chmod 4750 /a; mkdir -m 0 /f; touch -d '2001-02-03 04:05:06' /a /f
"""
_STATE = "ls -A /home /bin/tac 2>&1; cat /c; stat -c '%n %F %a %u:%g %h %s %b %Y' /a /b /c /d /e /f"


def test_a_snapshot_is_a_layer_with_all_changes(busybox):
    with SyncSandbox(None, machine(busybox)) as box:
        assert box.run(_CHANGES).stderr == ""
        box.run("sleep 600 & echo $! >/running; sleep 600 & echo $! >/stopped; kill -STOP $!")
        expected = box.run(_STATE).stdout
        first = box.snapshot()
        states = box.run("for each in running stopped; do cut -d' ' -f3 /proc/$(cat /$each)/stat; done").stdout.split()
        assert (states[0] in "RS", states[1]) == (True, "T")
        box.run("echo later >/a")
    with SyncSandbox.from_snapshot(first) as fork:
        assert fork.run(_STATE).stdout == expected
        fork.run("echo second >/g")
        second = fork.snapshot()
        with pytest.raises(RequestError, match="in use"):
            remove_snapshot(first)

    remove_snapshot(first)
    manage.prune(images=True)
    with SyncSandbox.from_snapshot(second) as fork:
        assert fork.run(f"{_STATE}; cat /g").stdout == f"{expected}second\n"
    remove_snapshot(second)
    assert stored("layers") == stored("records") == stored("work") == list(state_root().glob("snapshots/*")) == []


@pytest.mark.long
def test_the_most_layers_run_and_take_no_more(tmp_path):
    layers = [layer(file(f"n/{number}")) for number in range(store.MAX_LAYERS - 2)]
    with SyncSandbox(None, machine(image(tmp_path / "image", *layers))) as box:
        deepest = box.snapshot()
    with SyncSandbox.from_snapshot(deepest) as fork:
        assert fork.run("ls /n | wc -l").stdout == f"{len(layers)}\n"
        with pytest.raises(RequestError, match="127 layers"):
            fork.snapshot()


def test_no_secret_goes_into_a_snapshot(busybox, monkeypatch):
    monkeypatch.setenv("TOKEN", "a-long-secret-value")
    with SyncSandbox(None, machine(busybox, secrets={"TOKEN": {"from_env": "TOKEN"}})) as box:
        box.run("echo $TOKEN >/etc/kept")
        with pytest.raises(DeniedError, match="/etc/kept"):
            box.snapshot()
    assert len(stored("layers")) == 1

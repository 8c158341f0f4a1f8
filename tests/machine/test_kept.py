"""Sandboxes that outlive their owner, and pauses."""

import os
import subprocess
import sys
import time
from contextlib import closing

import pytest

from sandbox import BackendError, PolicyError, RequestError, SandboxPolicy, SyncSandbox, manage, remove_snapshot
from tests import support
from tests.machine.oracle import docker, machine
from tests.support import BUSYBOX, DEBIAN

pytestmark = support.on("docker")
COUNTING = "i=0; while :; do i=$((i + 1)); echo $i >/count.new; mv /count.new /count; sleep .02; done"


@pytest.fixture
def id(backend):
    id = f"test-{os.urandom(6).hex()}"
    yield id
    manage.remove_kept(id)


def state_of(id):
    return next((each.state for each in manage.kept_sandboxes() if each.id == id), None)


def until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def output_with(job, text):
    until(lambda: text in job.read().text)
    return job.read().text


def test_the_next_owner_has_the_processes_and_the_jobs(id):
    entrypoint = ["sh", "-c", 'echo ran >>/starts; export FROM_ENTRYPOINT=yes; exec "$0"']
    policy = machine(BUSYBOX, container={"entrypoint": entrypoint}, env={"OLD": "1"})
    with SyncSandbox(None, policy, keep_as=id) as first:
        assert first.found == "new"
        first.run("sleep 601 >/dev/null 2>&1 &")
        first.start("true").wait()
        echoing = first.start("read a; while read b; do echo $a $b; done", note="mine")
        echoing.write("before\n")
        first.start("until [ -e /go ]; do sleep .02; done; echo meanwhile; touch /went; exit 7")
        first.detach()
    docker("exec", f"sandbox-kept-{id}", "sh", "-c", "touch /go; until [ -e /went ]; do sleep .02; done")

    for turn in range(2):
        with SyncSandbox(
            None, machine(BUSYBOX, container={"entrypoint": entrypoint}, env={"NEW": "2"}), keep_as=id
        ) as box:
            jobs = {job.id: job for job in box.jobs}
            assert (box.found, jobs["2"].note) == ("running", "mine")
            jobs["2"].write(f"{turn}\n")
            assert output_with(jobs["2"], "\n") == f"before {turn}\n"
            if turn == 0:
                assert (jobs["3"].wait(60), jobs["3"].read().text) == (7, "meanwhile\n")
            assert box.start("true").id == str(4 + turn)
            done = box.run("cat /starts; echo $FROM_ENTRYPOINT $OLD $NEW; ps -o args | grep -cx 'sleep 601'")
            assert done.stdout == "ran\nyes 2\n1\n"
            assert box.workspace.read_text("starts") == "ran\n"
            box.detach()


def test_closing_keeps_the_disk_and_removing_does_not(id):
    with SyncSandbox(None, machine(BUSYBOX), keep_as=id) as box:
        box.run("echo kept >/file; sleep 601 >/dev/null 2>&1 &")
    assert state_of(id) == "stopped"
    with SyncSandbox(None, machine("no-such-image.test/any"), keep_as=id) as box:
        assert (box.found, box.run("cat /file; ps -o args | grep -cx 'sleep 601'").stdout) == ("stopped", "kept\n0\n")
    assert (manage.remove_kept(id), manage.remove_kept(id), state_of(id)) == (True, False, None)


def test_with_its_owner_killed_it_runs_on_and_then_stops(id, tmp_path):
    program = f"""from sandbox import *
box = SyncSandbox(None, SandboxPolicy(extends="machine", container={{"image": "{BUSYBOX}"}}), keep_as="{id}").open()
box.start("yes")
box.run("echo started; exec sleep 602", on_output=lambda *_: print(flush=True))"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as owner:
        assert owner.stdout.readline()
        owner.kill()
    with SyncSandbox(None, machine(BUSYBOX), keep_as=id, linger=0.2) as box:
        assert "y\ny\n" in output_with(box.jobs[0], "y")
        box.jobs[0].stop()
        # A command whose caller has gone would have nobody to take its result.
        until(lambda: box.run("ps -o args | grep -x 'sleep 602'").exit_code == 1)
        box.detach()
    until(lambda: state_of(id) == "stopped")


def test_an_owner_that_was_replaced_can_do_nothing_more(id):
    with SyncSandbox(None, machine(BUSYBOX), keep_as=id) as first:
        job = first.start("sleep 600")
        second = SyncSandbox(None, machine(BUSYBOX), keep_as=id).open()
        for call in (job.wait, lambda: first.run("true"), lambda: first.run("true")):
            with pytest.raises(BackendError, match="taken the sandbox over"):
                call()
    with closing(second):
        assert second.run("ps -o args | grep -cx 'sleep 600'").stdout == "1\n"


def test_a_command_cannot_take_the_sandbox_over(id):
    program = """import socket
for key in (b"", b"0" * 32):
    caller = socket.socket(socket.AF_UNIX)
    caller.connect(b"\\0sandbox-takeover")
    socket.send_fds(caller, [key or b"."], [0, 1, 2])
    print(caller.recv(1))"""
    with SyncSandbox(None, machine(DEBIAN), keep_as=id) as box:
        assert box.run(["python3", "-c", program]).stdout == "b''\nb''\n"
        saved = box.snapshot()
        key = docker("inspect", "-f", '{{index .Config.Labels "workspace-sandbox.kept-key"}}', f"sandbox-kept-{id}")
        try:
            assert len(key.strip()) == 32
            labels = docker("inspect", "-f", "{{.Config.Labels}}", saved.image)
            assert key.strip() not in labels + box.run("cat /proc/*/{cmdline,environ}").stdout
        finally:
            remove_snapshot(saved)


def test_new_limits_apply_at_once_and_a_new_shape_restarts_it(id):
    limit = "cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null"
    with SyncSandbox(None, machine(BUSYBOX, network="open"), keep_as=id) as box:
        box.run("echo kept >/file")
        box.detach()
    with SyncSandbox(None, machine(BUSYBOX, network="open", limits={"memory": "256MiB"}), keep_as=id) as box:
        assert (box.found, box.run(limit).stdout) == ("running", f"{256 << 20}\n")
        box.detach()
    with SyncSandbox(None, machine(BUSYBOX), keep_as=id) as box:
        assert (box.found, box.run("cat /file; grep -c eth0 /proc/net/route").stdout) == ("stopped", "kept\n0\n")


def test_a_container_that_is_killed_starts_again_from_its_disk(id):
    with SyncSandbox(None, machine(BUSYBOX), keep_as=id) as box:
        job = box.start("echo kept >/file; echo written; sleep 600")
        output_with(job, "written")
        docker("kill", f"sandbox-kept-{id}")
        with pytest.raises(BackendError):
            job.wait()
        done = box.run("cat /file")
        assert done.stdout == "kept\n"
        assert "started again from its disk" in done.notices[0]


def test_a_pause_outlasts_its_owner_and_holds_deadlines(id):
    with SyncSandbox(None, machine(BUSYBOX), keep_as=id) as box:
        box.start(COUNTING)
        box.run("until [ -e /count ]; do sleep .02; done")
        box.start("read line", timeout=3)
        box.pause()
        count = box.workspace.read_text("count")
        with pytest.raises(RequestError, match="paused"):
            box.run("true")
        box.detach()
    time.sleep(3)
    with SyncSandbox(None, machine(BUSYBOX), keep_as=id) as box:
        assert (box.is_paused, box.workspace.read_text("count")) == (True, count)
        box.jobs[1].write("\n")
        box.resume()
        assert box.jobs[1].wait() == 0
        until(lambda: box.workspace.read_text("count") != count)


def test_a_hosted_directory_can_be_kept(id, workspace):
    policy = SandboxPolicy(extends="hosted", container={"image": DEBIAN})
    with SyncSandbox(workspace, policy, keep_as=id) as box:
        box.start("cat")
        box.run("echo mine >>~/.gitconfig; echo scratch >/tmp/file")
        box.detach()
    with SyncSandbox(workspace, policy, keep_as=id) as box:
        assert box.run("tail -1 ~/.gitconfig; cat /tmp/file").stdout == "mine\nscratch\n"
        assert box.jobs[0].running
    assert state_of(id) is None


def test_under_gvisor_it_is_taken_over_too(id):
    support.require("gvisor")
    policy = machine(BUSYBOX, container={"runtime": "runsc"})
    with SyncSandbox(None, policy, keep_as=id) as box:
        box.run("echo kept >/file")
        box.start("cat")
        box.detach()
    with SyncSandbox(None, policy, keep_as=id) as box:
        box.jobs[0].write("heard\n")
        assert output_with(box.jobs[0], "\n") == "heard\n"
    with SyncSandbox(None, policy, keep_as=id) as box:
        # Newer releases of gVisor keep the changes where they are lost with the container.
        assert (box.found, box.run("cat /file").stdout) in (("stopped", "kept\n"), ("new", ""))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, "needs Docker"),
        ({"backend": "docker"}, "guard protected"),
        ({"extends": "hosted", "commands": {"deny": ["rm"]}}, "judge and record"),
    ],
)
def test_a_policy_that_needs_an_owner_is_not_kept(id, workspace, settings, reason):
    with pytest.raises(PolicyError, match=reason):
        SyncSandbox(workspace, SandboxPolicy(**settings), keep_as=id).open()
    with pytest.raises(RequestError, match="small letters"):
        SyncSandbox(workspace, keep_as="../x")
    with SyncSandbox(workspace) as box, pytest.raises(RequestError, match="keep_as"):
        box.detach()

"""The preset `machine` on the real cluster of .ci/kubernetes."""

import os

import pytest

from sandbox import BackendError, PolicyError, SandboxPolicy, SyncSandbox
from sandbox._backends import kit
from sandbox._backends.kubernetes.cluster import connect
from sandbox._backends.kubernetes.manifest import handover_command
from tests import support

pytestmark = [support.on("kubernetes"), pytest.mark.usefixtures("backend")]
IMAGE = "rig/machine-pod"
WHO = "id -un; id -Gn; echo $HOME $PWD $COLOUR"


def machine(namespace="machines", kubernetes=None, directory=None, **container):
    cluster = support.SETTINGS["kubernetes"]["kubernetes"] | {"namespace": namespace} | (kubernetes or {})
    container = {"image": IMAGE, **container}
    return SyncSandbox(
        directory, SandboxPolicy(extends="machine", backend="kubernetes", container=container, kubernetes=cluster)
    )


def test_it_has_the_images_user_and_files_and_says_that_the_entrypoint_is_unknown():
    with machine() as box:
        assert (
            box.run(f"{WHO}; cat seed /tmp/shipped").stdout == "app\napp staff\n/srv /srv/app blue\nseeded\nshipped\n"
        )
        assert "container.entrypoint" in str(box.notices)
        assert box.run("touch /new").exit_code == 1
        assert box.run(f"touch /new && {WHO}", user="root").stdout == "root\nroot\n/root /srv/app blue\n"
        assert box.run("sleep 100", user="root", timeout=1).timed_out
        box.files.write_text("/tmp/written", "here")
        assert box.run("stat -c %U /tmp/written; ls /var/run/secrets; env | grep KUBE").stdout == "app\n"
        assert "Read-only" in box.run("touch /.sandbox-kit/new", user="root").stderr


def test_a_named_entrypoint_runs_and_set_id_programs_work():
    entrypoint = ["sh", "-c", 'export READY=yes; exec "$@"', "sh"]
    with machine(image=support.DEBIAN, entrypoint=entrypoint, user="daemon", workdir="/made") as box:
        assert box.run("cp /usr/bin/id /tmp/id && chmod u+s /tmp/id", user="root").exit_code == 0
        assert box.run("echo $READY $PWD; whoami; /tmp/id -un").stdout == "yes /made\ndaemon\nroot\n"
        assert box.notices == []
        # This is the check for a runtime that ignores kubernetes.user_namespace.
        assert "has the node's users" in box.run(handover_command(kit.DIRECTORY, needs_user_namespace=True)).stderr
        # These are Docker's capabilities, a80425fb, without NET_RAW.
        assert box.run("grep CapEff /proc/self/status", user="root").stdout.split()[1] == "00000000a80405fb"


def test_what_a_pod_cannot_do_is_refused_by_name(workspace):
    for box, words in [
        (machine("sandbox"), "enforce=baseline"),
        (machine(command="image"), "container.command"),
        (machine(directory=workspace, entrypoint=["true"]), "container.entrypoint"),
    ]:
        with pytest.raises((PolicyError, BackendError), match=words), box:
            box.run("true")


def test_with_a_shared_workspace_the_pod_stays_restricted(workspace):
    with machine("sandbox", directory=workspace, command=["touch", "/tmp/started"]) as box:
        done = box.run("until [ -e /tmp/started ]; do sleep 0.1; done; cat /tmp/shipped >copy; id -u")
        assert done.stdout == f"{os.getuid()}\n" and (workspace / "copy").read_text() == "shipped\n"
        assert box.files.read_text("/tmp/shipped") == "shipped\n"


@pytest.mark.parametrize("user", [None, "app"])
def test_an_own_claim_keeps_the_workspace(user):
    claim = {"own_claim": f"machine-{os.urandom(4).hex()}", "own_claim_size": "1GiB"}
    cluster = connect("machines")
    try:
        for expected in ("seeded\nmore\n", "seeded\nmore\nmore\n"):
            with machine(kubernetes=claim, workdir="/srv/app", user=user) as box:
                assert box.run("echo more >>seed; touch new && cat seed").stdout == expected
                box.checkpoint()
    finally:
        cluster.call("delete", "DELETE", f"/api/v1/namespaces/machines/persistentvolumeclaims/{claim['own_claim']}")


def test_a_pod_that_asks_for_a_user_namespace_never_runs_without_one():
    """The rig's containerd is too old to give one."""
    box = machine(kubernetes={"user_namespace": True, "start_timeout": 5})
    with pytest.raises(BackendError, match="user_namespace"), box:
        box.run("true")


def test_a_later_owner_finds_the_images_user_and_directory():
    policy = machine().policy
    name = f"machine-{os.urandom(4).hex()}"
    with SyncSandbox(None, policy, keep_as=name, linger=60) as box:
        before = box.run(f"touch /tmp/mark; {WHO}").stdout
        box.detach()
    with SyncSandbox(None, policy, keep_as=name) as box:
        assert (box.run(f"cat /tmp/mark && {WHO}").stdout, box.found) == (before, "running")

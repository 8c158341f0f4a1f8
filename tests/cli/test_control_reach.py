"""No command of a sandbox reaches the control of its own sandbox, or of another."""

import os
import subprocess
import sys

import pytest

from sandbox import DeniedError, PolicyError, SyncSandbox
from sandbox._base.places import state_root
from sandbox._control import client, finding, peers, wire
from sandbox._control.folders import Address
from tests.support import CONFINED, on, policy_for, require_program

# It greets the owner as a client does, and prints what came of that. Perl is in the images too.
PROBE = r"""
use Socket;
my ($folder, $hello) = @ARGV;
$SIG{PIPE} = "IGNORE";
chdir $folder and socket(my $s, AF_UNIX, SOCK_STREAM, 0) or do { print "unreachable"; exit };
connect($s, pack_sockaddr_un("control")) or do { print "unreachable"; exit };
syswrite $s, pack("H*", $hello);
sysread $s, my $answer, 1000;
print $answer =~ /bash_timeout/ ? "admitted" : $answer =~ /untrusted_peer/ ? "refused" : "unexpected: $answer";
""".replace("chdir $folder and socket(my $s,", "my $s; chdir $folder and socket($s,")
WITH_PERL = [name for name in CONFINED if name not in ("busybox", "kubernetes")]


def probe(name):
    address, _ = finding.find(name)
    return ["perl", "-e", PROBE, str(address.folder), wire.hello(address.id).hex()]


def on_the_host(command, **options):
    require_program("perl")
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


@on(*WITH_PERL)
@pytest.mark.parametrize("granted", [False, True], ids=["out of sight", "readable"])
def test_neither_its_own_nor_anothers(backend, workspace, granted):
    policy = policy_for(backend, filesystem={"readable": [state_root()] if granted else []})
    with SyncSandbox(None, name="other"), SyncSandbox(workspace, policy, name="own") as box:
        for name in ("own", "other"):
            assert on_the_host(probe(name)) == "admitted"
            assert box.run(probe(name)).stdout in ("unreachable", "refused")


@on(*WITH_PERL)
def test_a_state_directory_in_the_workspace(backend, workspace, tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setenv("SANDBOX_STATE_DIR", str(workspace / "state"))
        with pytest.raises(PolicyError, match="state directory"), SyncSandbox(workspace, policy_for(backend)) as own:
            own.run("true")
        other = SyncSandbox(None, name="other").open()
        command = probe("other")
    # A sandbox with a state directory of its own does not know that this one is there.
    try:
        with SyncSandbox(workspace, policy_for(backend)) as box:
            assert on_the_host(command) == "admitted"
            assert box.run(command).stdout in ("unreachable", "refused")
    finally:
        other.close()


@on("bubblewrap", "landlock", "docker")
def test_it_is_the_check_of_the_peer_that_refuses(backend, workspace, tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setenv("SANDBOX_STATE_DIR", str(workspace / "state"))
        other = SyncSandbox(None, name="other").open()
        command = probe("other")
    try:
        with SyncSandbox(workspace, policy_for(backend)) as box:
            outcome = box.run(command).stdout
            if (backend, outcome) == ("landlock", "unreachable"):
                pytest.skip("this Landlock gives a command no Unix socket at all")
            assert outcome == "refused"
            monkeypatch.setattr(peers, "trusted_pid", lambda connection: 1)
            assert box.run(command).stdout == "admitted"
    finally:
        other.close()


@on("trusted")
def test_an_unconfined_command_is_the_user(backend, workspace):
    with SyncSandbox(workspace, policy_for(backend), name="own") as box:
        assert box.run(probe("own")).stdout == "admitted"


@pytest.mark.parametrize(
    "wrapper",
    [["setpriv", "--no-new-privs"], ["unshare", "--pid", "--fork"], ["unshare", "--user", "--map-root-user"]],
    ids=["no_new_privs", "PID namespace", "user namespace"],
)
def test_each_mark_of_confinement_is_enough(workspace, wrapper):
    require_program(wrapper[0])
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("this user may not do that")
    with SyncSandbox(workspace, name="own"):
        assert (on_the_host(probe("own")), on_the_host([*wrapper, *probe("own")])) == ("admitted", "refused")


def test_another_user(workspace):
    if os.geteuid():
        pytest.skip("only root can be another user")
    with SyncSandbox(workspace, name="own"):
        folder = finding.find("own")[0].folder
        fd = os.open(folder, os.O_RDONLY)
        command = probe("own")
        command[3] = f"/proc/self/fd/{fd}"
        try:
            assert on_the_host(command, pass_fds=[fd]) == "admitted"
            assert on_the_host(command, pass_fds=[fd], user=65534) == "unreachable"
            folder.chmod(0o777)
            (folder / "control").chmod(0o777)
            assert on_the_host(command, pass_fds=[fd], user=65534) == "refused"
        finally:
            os.close(fd)


def test_a_client_tells_a_confined_listener_nothing(tmp_path):
    require_program("setpriv")
    script = (
        "import socket; s = socket.socket(socket.AF_UNIX); s.bind('control'); s.listen(); print(flush=True);"
        "print(s.accept()[0].recv(1000))"
    )
    command = ["setpriv", "--no-new-privs", sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as impostor:
        impostor.stdout.readline()
        with pytest.raises(DeniedError, match="confined"):
            client.Client(Address(tmp_path, "0" * 12, None))
        assert impostor.stdout.read() == "b''\n"

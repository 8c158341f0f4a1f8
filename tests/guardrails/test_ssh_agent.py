"""`ssh_agent`, with OpenSSH's own client inside, and its agent and server on the host."""

import base64
import getpass
import json
import os
import shutil
import tempfile
from pathlib import Path

import anyio.to_thread
import pytest
from cryptography.hazmat.primitives import serialization

from sandbox import BackendError, PolicyError, Sandbox, SandboxPolicy
from sandbox._backends.choice import choose
from sandbox._guardrails import proxy
from tests import support
from tests.guardrails import openssh
from tests.guardrails.test_changing_list import LOOPBACK, allow_list_of
from tests.support import git

pytestmark = pytest.mark.anyio
COMMIT = "echo more >>tracked.txt && git commit -qam inside"


class Person:
    """Has two keys in an agent, a checkout, and a remote on a server that takes either key."""

    def __init__(self, home, workspace, tmp_path):
        self.home = home
        self.workspace = support.repository(workspace)
        self.folder = tmp_path
        self.lent = openssh.new_key(home / ".ssh/lent", "lent@example.com")
        self.kept = openssh.new_key(home / ".ssh/kept", "kept@example.com")
        self.remote = tmp_path / "remote.git"
        git(tmp_path, "init", "-q", "--bare", self.remote)
        (tmp_path / "signers").write_text(f"* {openssh.public(self.lent)}\n")
        # The test image has no ssh, but the same libraries as the host.
        (tmp_path / "programs").mkdir()
        for program in ("ssh", "ssh-add", "ssh-keygen"):
            shutil.copy(shutil.which(program), tmp_path / "programs")

    def use_server(self, port, host_key):
        self.port = port
        self.host = f"git.test:{port}"
        self.host_key = host_key
        self.url = f"ssh://{getpass.getuser()}@{self.host}{self.remote}"
        self.push = f"git push -q {self.url} main"
        self.know_server()

    def know_server(self):
        key = openssh.public(self.host_key)
        (self.home / ".ssh/known_hosts").write_text(f"[git.test]:{self.port} {key}\nprivate.test {key}\n")
        openssh.run("ssh-keygen", "-Hf", self.home / ".ssh/known_hosts")

    def policy(self, base, **changes):
        programs = self.folder / "programs"
        return base.replace(
            ssh_agent=["~/.ssh/lent.pub"],
            network=[self.host, LOOPBACK],
            filesystem={"readable": [programs]},
            env={"PATH": f"{programs}:/usr/bin:/bin"},
        ).replace(**changes)

    def open(self, base, **changes):
        return Sandbox(self.workspace, self.policy(base, **changes))

    def signature(self, repository):
        """G if the lent key has signed the newest commit, and N if none has."""
        signers = f"gpg.ssh.allowedSignersFile={self.folder}/signers"
        return git(repository, "-c", signers, "log", "-1", "--format=%G?", "main").strip()

    def has_pushed(self):
        return bool(git(self.remote, "branch"))


@pytest.fixture
def person(home, workspace, tmp_path, monkeypatch):
    async def resolve(host):
        return ["127.0.0.1"]

    monkeypatch.setattr(proxy, "resolve", resolve)
    made = Person(home, workspace, tmp_path)
    host_key = openssh.new_key(tmp_path / "server/host")
    with (
        tempfile.TemporaryDirectory() as short,
        openssh.agent(f"{short}/agent", made.kept, made.lent),
        openssh.server(tmp_path / "server", host_key, [made.lent, made.kept]) as port,
    ):
        monkeypatch.setenv("SSH_AUTH_SOCK", f"{short}/agent")
        made.use_server(port, host_key)
        yield made


@pytest.fixture
def local():
    return support.policy_for("bubblewrap")


async def succeeds(box, command):
    result = await box.run(command)
    assert result.exit_code == 0, (result.stderr, result.notices)
    return result


async def refusal(box, command):
    result = await box.run(command)
    assert result.exit_code != 0
    return "\n".join(result.notices)


@pytest.mark.parametrize("backend", ["bubblewrap", "docker", "gvisor"], indirect=True)
async def test_a_signed_commit_is_pushed_and_comes_out(backend, person, tmp_path):
    log = tmp_path / "audit.jsonl"
    async with person.open(support.policy_for(backend), audit_log=log) as box:
        assert (await succeeds(box, "ssh-add -L")).stdout == f"{openssh.public(person.lent)} lent@example.com\n"
        result = await succeeds(box, f"{COMMIT} -S && {person.push}")
        assert result.notices == ()
    assert (person.signature(person.remote), person.signature(person.workspace)) == ("G", "G")
    assert git(person.remote, "rev-parse", "main") == git(person.workspace, "rev-parse", "main")
    records = [each for each in map(json.loads, log.read_text().splitlines()) if each["event"] == "ssh_agent"]
    key = openssh.fingerprint(person.lent)
    uses = [(each["action"], each["allowed"], each["key"], each["host"]) for each in records if each["key"]]
    assert uses == [("sign", True, key, None), ("login", True, key, person.host)]


async def test_no_private_key_is_inside(confined, person):
    private = serialization.load_ssh_private_key(person.lent.read_bytes(), None).private_bytes_raw()
    in_file = person.lent.read_bytes().splitlines()[4]
    async with person.open(confined) as box:
        await succeeds(box, f"{COMMIT} -S && {person.push}")
        for path in (person.lent, os.environ["SSH_AUTH_SOCK"]):
            assert (await box.run(f"test -e {path}")).exit_code == 1
        everything = "{ env; find -L ~ /tmp/* /var/tmp /dev/shm . -type f -size -64k -exec cat {} +; } 2>/dev/null"
        await box.run(f"{everything} >/dev/shm/all; mv /dev/shm/all all")
    seen = (person.workspace / "all").read_bytes()
    assert openssh.public(person.lent).encode() in seen
    assert [form for form in (private, in_file, base64.b64encode(private), b"PRIVATE KEY") if form in seen] == []


async def test_without_the_setting_there_is_no_agent(confined, person):
    async with person.open(confined, ssh_agent=[]) as box:
        assert (await box.run("printenv SSH_AUTH_SOCK || ls ~/.ssh")).exit_code != 0
        await refusal(box, f"GIT_SSH_COMMAND='ssh -o StrictHostKeyChecking=no' {person.push}")
    assert not person.has_pushed()


async def test_a_host_that_is_allowed_later(confined, person):
    async with person.open(confined, network=[]) as box:
        await refusal(box, person.push)
        # A name is refused inside at once, so the command may end before the host has heard of it.
        await support.eventually(lambda: any("was denied" in notice for notice in box.notices))
        assert (await succeeds(box, "cat ~/.ssh/known_hosts2")).stdout == ""
        await allow_list_of(box).replace([person.host, LOOPBACK])
        known = (await succeeds(box, "cat ~/.ssh/known_hosts2")).stdout
        assert known == f"[git.test]:{person.port} {openssh.public(person.host_key)}\n"
        await succeeds(box, person.push)
    assert person.has_pushed()


async def test_a_host_that_the_person_does_not_know(local, person):
    (person.home / ".ssh/known_hosts").unlink()
    careless = "GIT_SSH_COMMAND='ssh -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null'"
    async with person.open(local) as box:
        assert "Host key verification failed" in (await box.run(person.push)).stderr
        assert "connect to it once outside" in await refusal(box, f"{careless} {person.push}")
        assert not person.has_pushed()
        person.know_server()
        await succeeds(box, f"until [ -s ~/.ssh/known_hosts2 ]; do sleep 0.1; done; {person.push}")


async def test_known_hosts_that_commands_can_write_vouches_for_nothing(local, person):
    name = openssh.fingerprint(person.lent)
    async with person.open(local, ssh_agent=[name], filesystem={"writable": ["~/.ssh/known_hosts"]}) as box:
        assert "for no allowed host" in await refusal(box, person.push)


@pytest.mark.parametrize(
    ("kind", "algorithm"),
    [("rsa", "rsa-sha2-256"), ("rsa", "rsa-sha2-512"), ("ecdsa", "ecdsa-sha2-nistp256"), ("ed25519", "certificate")],
)
async def test_each_kind_of_host_key(local, person, tmp_path, kind, algorithm):
    host_key = openssh.new_key(tmp_path / "second/host", kind=kind)
    settings = [f"HostKeyAlgorithms {algorithm}"]
    if algorithm == "certificate":
        openssh.run("ssh-keygen", "-s", person.kept, "-h", "-I", "host", "-n", "git.test", f"{host_key}.pub")
        settings = [f"HostCertificate {host_key}-cert.pub", "HostKeyAlgorithms ssh-ed25519-cert-v01@openssh.com"]
    with openssh.server(tmp_path / "second", host_key, [person.lent], *settings) as port:
        person.use_server(port, host_key)
        async with person.open(local) as box:
            await succeeds(box, person.push)


async def test_openssh_is_refused_all_else(local, person):
    shutil.copy(f"{person.kept}.pub", person.workspace)
    shutil.copy(f"{person.lent}.pub", person.workspace)
    async with person.open(local, ssh_agent=["lent@example.com"]) as box:
        await succeeds(box, "echo text | ssh-keygen -Y sign -n git -f lent.pub")
        assert "'file' is not git's" in await refusal(box, "echo text | ssh-keygen -Y sign -n file -f lent.pub")
        assert "is not lent" in await refusal(box, "ssh-add -T kept.pub")
        assert "neither git's nor a login" in await refusal(box, "ssh-add -T lent.pub")
        assert "cannot add, remove or lock" in await refusal(box, "ssh-add -D")
    assert len(openssh.run("ssh-add", "-l").splitlines()) == 2


async def test_more_clients_than_slots_wait_their_turn(local, person):
    script = """
import os, socket
clients = [socket.socket(socket.AF_UNIX) for _ in range(50)]
for client in clients:
    client.connect(os.environ["SSH_AUTH_SOCK"])
    client.sendall(bytes([0, 0, 0, 1, 11]))
for client in clients:
    print(client.recv(5, socket.MSG_WAITALL)[4])
    client.close()
"""
    async with person.open(local) as box:
        assert (await succeeds(box, ["python3", "-c", script])).stdout.split() == ["12"] * 50


@pytest.mark.parametrize(
    ("scope", "key"), [("--global", "~/.ssh/lent.pub"), ("--local", "~/.ssh/lent"), ("--global", "literal")]
)
async def test_the_persons_settings_sign_every_commit(local, person, scope, key):
    if key == "literal":
        key = f"key::{openssh.public(person.lent)}"
    for setting in (("gpg.format", "ssh"), ("user.signingkey", key), ("commit.gpgsign", "true")):
        git(person.workspace, "config", scope, *setting)
    async with person.open(local, ssh_agent=["kept@example.com", "lent@example.com"]) as box:
        await succeeds(box, COMMIT)
        await succeeds(box, "git init -q /tmp/own && cd /tmp/own && git config commit.gpgsign false")
        own = await succeeds(box, "cd /tmp/own && git commit -qm x --allow-empty && git cat-file -p @")
        assert "gpgsig" not in own.stdout
    assert (person.signature(person.workspace), list(box.notices)) == ("G", [])


async def test_no_other_key_stands_in_for_the_persons_own(local, person):
    for setting in (("gpg.format", "ssh"), ("user.signingkey", "~/.ssh/kept.pub"), ("commit.gpgsign", "true")):
        git(person.workspace, "config", "--global", *setting)
    async with person.open(local) as box:
        await succeeds(box, COMMIT)
    assert person.signature(person.workspace) == "N"
    assert f'add "{openssh.fingerprint(person.kept)}" to ssh_agent' in "".join(box.notices)


@pytest.mark.parametrize("filesystem", [{"home": "persistent"}, {"workspace": "private"}])
async def test_other_homes_and_workspaces(local, person, filesystem):
    async with person.open(local, filesystem=filesystem) as box:
        await succeeds(box, f"{COMMIT} -S && {person.push}")
    assert person.signature(person.remote) == "G"


async def test_a_workspace_in_the_image(person):
    policy = person.policy(support.policy_for("docker"), filesystem={"readable": []})
    async with Sandbox(None, policy.replace(env={"PATH": "/workspace:/usr/bin:/bin"})) as box:
        for program in ("ssh", "ssh-keygen"):
            await anyio.to_thread.run_sync(box.workspace.write_bytes, program, Path(shutil.which(program)).read_bytes())
        await succeeds(box, "chmod +x ssh*; git init -qb main && git commit -S --allow-empty -m first")
        await succeeds(box, person.push)
    assert person.signature(person.remote) == "G"


@pytest.mark.parametrize(
    ("name", "socket", "problem"),
    [
        ("nobody@example.com", None, "your agent has no key 'nobody@example.com'"),
        ("~/.ssh/missing.pub", None, "is missing"),
        ("{folder}/server/host.pub", None, "Load it with `ssh-add`"),
        ("{folder}/ws/lent.pub", None, "commands could change"),
        ("lent@example.com", "", "SSH_AUTH_SOCK is not set"),
        ("lent@example.com", "{folder}/gone", "no agent answers"),
        ("lent@example.com", "{folder}/ws/agent", "could reach your agent itself"),
    ],
)
async def test_what_cannot_be_lent_stops_the_start(local, person, monkeypatch, name, socket, problem):
    shutil.copy(f"{person.lent}.pub", person.workspace)
    if socket is not None:
        monkeypatch.setenv("SSH_AUTH_SOCK", socket.format(folder=person.folder))
    with pytest.raises(PolicyError, match=problem):
        async with person.open(local, ssh_agent=[name.format(folder=person.folder)]) as box:
            await box.run("touch ran")
    assert not (person.workspace / "ran").exists()


async def test_an_agent_that_is_granted_whole_is_refused(local, person):
    granted = {"writable": [os.path.dirname(os.environ["SSH_AUTH_SOCK"])]}
    with pytest.raises(PolicyError, match="could reach your agent itself"):
        async with person.open(local, filesystem=granted) as box:
            await box.run("true")


async def test_a_restart_lends_the_same_keys(local, person):
    async with person.open(local, network=[]) as box:
        await succeeds(box, "touch /tmp/first")
        await allow_list_of(box).replace([person.host, LOOPBACK])
        box._engine.lifecycle.current_link.fail(BackendError("It is replaced."))
        await succeeds(box, f"test ! -e /tmp/first && {COMMIT} -S && {person.push}")


@pytest.mark.parametrize(
    "settings",
    [{"mechanism": "landlock"}, {"backend": "kubernetes"}, {"backend": "local", "filesystem": {"confine": False}}],
)
def test_elsewhere_it_is_refused_by_name(settings):
    choose(SandboxPolicy(**settings), lambda mechanism: None)
    with pytest.raises(PolicyError, match="cannot enforce ssh_agent"):
        choose(SandboxPolicy(**settings, ssh_agent=["key"]), lambda mechanism: None)

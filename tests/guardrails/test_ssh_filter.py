"""The filtering agent, message by message, in front of a real one. Each refusal varies a request that passes."""

import os
import socket
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import anyio.abc
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream
from cryptography.hazmat.primitives import serialization
from pydantic import ValidationError

from sandbox import PolicyError, SandboxError, SandboxPolicy
from sandbox._guardrails.ssh import keys, wire
from sandbox._guardrails.ssh.agent import FilteringAgent
from sandbox._guardrails.ssh.known_hosts import KnownHosts
from sandbox._guardrails.ssh.wire import strings
from sandbox._policy.allow_list import AllowList
from tests.guardrails import openssh

pytestmark = pytest.mark.anyio
SESSION = b"s" * 32
BOUND = b"publickey-hostbound-v00@openssh.com"


class Rig:
    def __init__(self, folder):
        self.folder = folder
        self.socket = str(folder / "agent")
        self.files = {name: openssh.new_key(folder / name, name) for name in ("lent", "kept", "host", "stranger")}
        self.reset()

    def reset(self):
        self.uses = []
        self.allow_list = AllowList(("git.test:22",))
        self.can_record = True

    def blob(self, name):
        return keys.from_text(openssh.public(self.files[name]).encode())

    def bind(self, host="host", signer="host", forwarding=b"\0"):
        private = serialization.load_ssh_private_key(self.files[signer].read_bytes(), None)
        signature = strings(b"ssh-ed25519", private.sign(SESSION))
        return wire.EXTENSION + strings(wire.SESSION_BIND, self.blob(host), SESSION, signature) + forwarding

    def sign(self, data, key="lent", flags=0):
        return wire.SIGN + strings(self.blob(key), data) + wire.number(flags)

    def commit(self, namespace=b"git", digest=bytes(64), **options):
        return self.sign(b"SSHSIG" + strings(namespace, b"", b"sha512", digest), **options)

    def login(self, session=SESSION, method=BOUND, host="host", service=b"ssh-connection", named="lent", rest=b""):
        data = strings(session) + b"\x32" + strings(b"git", service, method) + b"\1"
        data += strings(b"ssh-ed25519", self.blob(named))
        if method == BOUND:
            data += strings(self.blob(host))
        return self.sign(data + rest)

    async def report(self, use):
        self.uses.append(use)
        if not self.can_record:
            raise SandboxError("The disk is full.")

    @asynccontextmanager
    async def connection(self, socket_path=None):
        known = f"git.test {openssh.public(self.files['host'])}\nother.test {openssh.public(self.files['stranger'])}"
        lent = [keys.Key(self.blob("lent"), "lent")]
        agent = FilteringAgent(
            socket_path or self.socket, lent, self.allow_list, lambda: KnownHosts(known.encode()), self.report
        )
        ours, theirs = [await anyio.abc.UNIXSocketStream.from_socket(end) for end in socket.socketpair()]
        answers = BufferedByteReceiveStream(ours)

        async def ask(message):
            await wire.send_message(ours, message)
            return await wire.receive_message(answers, 1 << 20)

        async with anyio.create_task_group() as tasks, ours:
            tasks.start_soon(agent.serve, theirs)
            yield ask

    async def answer(self, *messages, **options):
        async with self.connection(**options) as ask:
            return [await ask(message) for message in messages][-1]


@pytest.fixture(scope="module")
def started():
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        rig = Rig(Path(folder))
        with openssh.agent(rig.socket, rig.files["lent"], rig.files["kept"]):
            yield rig


@pytest.fixture
def rig(started):
    started.reset()
    return started


async def test_only_lent_keys_are_listed(rig):
    assert await rig.answer(wire.LIST_KEYS) == wire.KEYS + wire.number(1) + strings(rig.blob("lent"), b"lent")


@pytest.mark.parametrize("method", [BOUND, b"publickey"])
async def test_a_bound_login_is_signed_and_recorded(rig, method):
    assert (await rig.answer(rig.bind(), rig.login(method=method))).startswith(wire.SIGNATURE)
    [use] = rig.uses
    assert (use.action, use.allowed, use.host, use.user) == ("login", True, "git.test:22", "git")
    assert (use.key, use.host_key) == (openssh.fingerprint(rig.files["lent"]), openssh.fingerprint(rig.files["host"]))


async def test_a_signature_for_git_needs_no_network(rig):
    rig.allow_list = None
    assert (await rig.answer(rig.commit())).startswith(wire.SIGNATURE)
    assert await rig.answer(rig.bind(), rig.login()) == wire.FAILURE
    assert 'network = ["git.example.com:22"]' in rig.uses[-1].notice


REFUSED = {
    "a key that is not lent": (lambda rig: [rig.commit(key="kept")], "to ssh_agent in the policy"),
    "another namespace": (lambda rig: [rig.commit(namespace=b"file")], "'file' is not git's"),
    "a short digest": (lambda rig: [rig.commit(digest=b"x")], "malformed"),
    "unknown flags": (lambda rig: [rig.commit(flags=1)], "malformed"),
    "plain data": (lambda rig: [rig.bind(), rig.sign(b"hello")], "neither git's nor a login"),
    "no binding": (lambda rig: [rig.login()], "OpenSSH 8.9"),
    "another session": (lambda rig: [rig.bind(), rig.login(session=b"t" * 32)], "another session"),
    "another server": (lambda rig: [rig.bind(), rig.login(host="stranger")], "another session"),
    "another service": (lambda rig: [rig.bind(), rig.login(service=b"other")], "neither"),
    "another method": (lambda rig: [rig.bind(), rig.login(method=b"hostbased")], "neither"),
    "another key in the login": (lambda rig: [rig.bind(), rig.login(named="kept")], "neither"),
    "more after the login": (lambda rig: [rig.bind(), rig.login(rest=b"x")], "neither"),
    "a wrong signature": (lambda rig: [rig.bind(signer="stranger")], "does not verify"),
    "forwarding": (lambda rig: [rig.bind(forwarding=b"\1")], "ForwardAgent"),
    "a second binding": (lambda rig: [rig.bind(), rig.bind()], "bound to a session already"),
    "a host that is not allowed": (
        lambda rig: [rig.bind("stranger", "stranger"), rig.login(host="stranger")],
        "sandbox allow HOST:PORT",
    ),
    "removing all keys": (lambda rig: [b"\x13"], "cannot add, remove or lock"),
    "locking": (lambda rig: [b"\x16" + strings(b"word")], "cannot add, remove or lock"),
    "another extension": (lambda rig: [wire.EXTENSION + strings(b"query")], "'query' is not passed on"),
    "a cut message": (lambda rig: [rig.commit()[:-9]], "malformed"),
    "an empty message": (lambda rig: [b""], "malformed"),
    "a long message": (lambda rig: [rig.sign(bytes(33 << 10))], "too long"),
}


@pytest.mark.parametrize("case", REFUSED)
async def test_all_else_is_refused_with_a_reason(rig, case):
    messages, reason = REFUSED[case]
    assert await rig.answer(*messages(rig)) == wire.FAILURE
    [use] = rig.uses
    assert not use.allowed
    assert reason in use.notice
    assert (await rig.answer(rig.commit())).startswith(wire.SIGNATURE)


async def test_the_list_of_the_moment_decides(rig):
    async with rig.connection() as ask:
        assert await ask(rig.bind()) == wire.SUCCESS
        assert (await ask(rig.login())).startswith(wire.SIGNATURE)
        await rig.allow_list.replace(["git.test"])
        assert await ask(rig.login()) == wire.FAILURE


async def test_a_connection_carries_a_bounded_number_of_requests(rig):
    assert await rig.answer(*[wire.LIST_KEYS] * 64) != wire.FAILURE
    assert "at most 64" in rig.uses[-1].notice


async def test_what_cannot_be_recorded_is_not_signed(rig):
    rig.can_record = False
    assert await rig.answer(rig.commit()) == wire.FAILURE
    assert "audit log" in rig.uses[-1].notice


async def test_an_agent_that_has_gone_or_declines_is_named(rig):
    other = str(rig.folder / "other")
    assert await rig.answer(rig.commit(), socket_path=other) == wire.FAILURE
    assert "does not answer" in rig.uses[-1].notice
    with openssh.agent(other, rig.files["kept"]):
        assert await rig.answer(rig.commit(), socket_path=other) == wire.FAILURE
    assert "declined" in rig.uses[-1].notice


@pytest.mark.parametrize(("host", "is_signed"), [("host", True), ("stranger", False)])
async def test_the_agents_own_limits_still_hold(rig, host, is_signed):
    other = str(rig.folder / "other")
    (rig.folder / "known").write_text(f"only.test {openssh.public(rig.files[host])}\n")
    with openssh.agent(other, "-H", rig.folder / "known", "-h", "only.test", rig.files["lent"]):
        answer = await rig.answer(rig.bind(), rig.login(), socket_path=other)
    assert answer.startswith(wire.SIGNATURE) == is_signed


@pytest.mark.parametrize(
    ("hosts", "entry", "found"),
    [
        ("git.test", "git.test:22", ["git.test:22"]),
        ("git.test", "git.test", []),
        ("git.test", "git.test:2222", []),
        ("git.test", "*", []),
        ("[git.test]:2222", "git.test:2222", ["git.test:2222"]),
        ("[git.test]:2222", "git.test:22", []),
        ("a.test,GIT.test", "git.test:22", ["git.test:22"]),
        ("git.corp.test", "*.corp.test:22", ["git.corp.test:22"]),
        ("*.corp.test", "git.corp.test:22", ["git.corp.test:22"]),
        ("*.corp.test,!git.corp.test", "git.corp.test:22", []),
        ("gi?.test", "git.test:22", ["git.test:22"]),
        ("10.0.0.5", "10.0.0.0/8:22", ["10.0.0.5:22"]),
        ("10.0.0.5", "*:22", []),
        ("[fd00::1]:2222", "[fd00::1]:2222", ["[fd00::1]:2222"]),
        ("@cert-authority git.test", "git.test:22", []),
        ("# git.test", "git.test:22", []),
        ("|1|broken", "git.test:22", []),
    ],
)
def test_which_hosts_a_line_vouches_for(rig, hosts, entry, found):
    known = KnownHosts(f"\xff junk\n{hosts} {openssh.public(rig.files['host'])} a comment\n".encode())
    assert [each.target.authority() for each in known.allowed([entry])] == found


def test_hashed_and_revoked_lines(rig, tmp_path):
    key = openssh.public(rig.files["host"])
    (tmp_path / "known").write_text(f"git.test {key}\n[git.test]:2222 {key}\nother.test {key}\n")
    openssh.run("ssh-keygen", "-Hf", tmp_path / "known")
    hashed = (tmp_path / "known").read_bytes()
    assert b".test" not in hashed
    entries = ["git.test:22", "git.test:2222", "other.test:2222"]
    lines = [each.line().decode() for each in KnownHosts(hashed).allowed(entries)]
    assert lines == [f"git.test {key}\n", f"[git.test]:2222 {key}\n"]
    assert KnownHosts(hashed + f"@revoked * {key}\n".encode()).allowed(entries) == []


def test_a_comment_that_several_keys_have_lends_none(rig):
    held = [keys.Key(rig.blob("lent"), "me@laptop"), keys.Key(rig.blob("kept"), "me@laptop")]
    assert keys.find("me@laptop", held[:1]) == held[0]
    assert keys.find(openssh.fingerprint(rig.files["kept"]), held) == held[1]
    with pytest.raises(PolicyError, match="several keys"):
        keys.find("me@laptop", held)


def test_no_bytes_pass_for_a_signature(rig):
    for blob in (b"", strings(b"ssh-dss", b"x"), strings(b"unknown"), rig.blob("host")[:-1], rig.blob("host")):
        assert keys.verified_signer(blob, strings(b"ssh-ed25519", os.urandom(64)), SESSION) is None


@pytest.mark.parametrize("names", [True, "key", [""], ["SHA256:short"], ["key.pub"], ["a\nb"]])
def test_a_mistaken_setting_is_refused(names):
    with pytest.raises(ValidationError, match="ssh_agent"):
        SandboxPolicy(ssh_agent=names)

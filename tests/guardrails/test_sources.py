"""Secrets that come from a file or a command of the host."""

import base64
import json
import os
import sys
import threading
import time

import anyio
import pytest
from pydantic import ValidationError

from sandbox import PolicyError, SandboxPolicy, SyncSandbox
from sandbox._backends import host_command
from sandbox._backends.plan import Plan
from sandbox._guardrails.redaction import ChangingSecrets, Redactor
from sandbox._guardrails.renewal import Renewer
from sandbox._guardrails.secrets import settled
from tests import support
from tests.guardrails import servers
from tests.guardrails.servers import PLACEHOLDER, web_server
from tests.guardrails.test_http2 import CLIENT, service  # noqa: F401

FIRST, SECOND = "made-up-first-0123456789", "made-up-second-0123456789"
SENT = {"hosts": ["allowed.test"], "header": "X-Key: {value}", "https": True}
ASK = 'curl -s -H "X-Key: $KEY" $URL'


def policy_with(filesystem=None, **secret):
    return SandboxPolicy(network=["allowed.test"], secrets={"KEY": {**SENT, **secret}}, filesystem=filesystem or {})


def plan_for(workspace, **settings):
    return Plan(settled(policy_with(**settings), os.environ), str(workspace), (0, 0), [])


def source_for(workspace, **settings):
    return plan_for(workspace, **settings).secret_sources["KEY"]


def read_again(source):
    source.read(threading.Event())
    return source.value


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text if text.startswith("#!") else f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def outside(tmp_path):
    (folder := tmp_path / "outside").mkdir()
    (folder / "token").write_text(f"{FIRST}\n")
    return folder


@pytest.fixture
def counting(outside):
    """A command that prints the token, and adds a line to `runs`."""
    return [script(outside / "print-token", f"echo >>{outside}/runs; cat {outside}/token")]


def runs(outside):
    return len((outside / "runs").read_text())


@pytest.fixture
def host(site, certificate, monkeypatch):
    """A server that answers 401 at /refuse."""
    get = servers._Handler.do_GET
    monkeypatch.setattr(
        servers._Handler, "do_GET", lambda self: self._answer(401, b"") if self.path == "/refuse" else get(self)
    )
    with web_server(site, certificate) as server:
        yield server


def keys_at(server):
    return [headers["X-Key"] for _, headers in server.requests]


# In a sandbox


def test_a_file_is_followed_and_all_its_values_are_redacted(confined, workspace, outside, host, tmp_path):
    address = f"allowed.test:{host.server_port}"
    policy = confined.replace(
        network=[address, "127.0.0.0/8"],
        secrets={"KEY": {**SENT, "from_file": str(outside / "token")}},
        env={"URL": f"https://{address}"},
        audit_log=tmp_path / "audit.jsonl",
    )
    (workspace / "both").write_text(f"{FIRST} {SECOND}")
    with SyncSandbox(workspace, policy) as box:
        assert box.run("cat both; echo; echo $KEY").stdout == f"[REDACTED:KEY] {SECOND}\n{PLACEHOLDER}\n"
        assert PLACEHOLDER in box.run(f"{ASK}/echo").stdout
        (outside / "token").write_text(SECOND)
        assert box.run(f"{ASK}/hello.txt -o /dev/null; cat both").stdout == "[REDACTED:KEY] [REDACTED:KEY]"
        echoed = box.run(f"{ASK}/mirror --data-binary @both | rev").stdout
        assert echoed[::-1].strip() == f"{PLACEHOLDER} {PLACEHOLDER}"
        assert box.run(f"cat {outside}/token").exit_code == 1

        (outside / "token").unlink()
        [notice] = box.run(f"{ASK}/hello.txt").notices
        assert "The secret KEY could not be read: its file does not exist. Renew it on the host." in notice
    assert keys_at(host) == [FIRST, SECOND, SECOND, PLACEHOLDER]
    assert "made-up" not in (tmp_path / "audit.jsonl").read_text()


@pytest.mark.parametrize("https", [True, False])
def test_a_command_runs_again_after_a_401_and_not_before(open_keyed, outside, counting, host, https):
    ask = ASK if https else "curl -s http://$HOST"
    with open_keyed(host.server_port, from_env=None, from_command=counting, https=https, remedy="Sign in.") as box:
        (outside / "token").write_text(SECOND)
        box.run(f"{ask}/hello.txt; curl -s http://other.test/")
        assert runs(outside) == 1
        assert box.run(f"{ask}/refuse $URL/hello.txt -o /dev/null" if https else f"{ask}/refuse").notices == ()
        assert runs(outside) == 2
        [notice] = box.run(f"{ask}/refuse").notices
        assert notice.endswith("The secret KEY was refused by its host (401). Sign in.")
        box.run(f"for n in $(seq 15); do {ask}/refuse; done")
        assert runs(outside) == 10
    assert keys_at(host)[:3] == [FIRST, FIRST, SECOND]
    if https:
        assert host.requests[1][0].startswith("GET /refuse") and len(host.clients) == len(host.requests) - 1


def test_a_401_for_a_request_without_the_secret_changes_nothing(open_keyed, outside, counting, host):
    with open_keyed(host.server_port, from_env=None, from_command=counting) as box:
        assert box.run("curl -s $URL/refuse").notices == ()
    assert runs(outside) == 1


def test_one_http2_connection_gets_each_new_value(open_keyed, workspace, outside, service):  # noqa: F811
    client = """
import time
log(call("echo")[:7])
while not os.path.exists("replaced"):
    time.sleep(0.01)
log(call("echo")[:7])
"""

    def replace_it():
        support.wait_until((workspace / "log").exists)
        (outside / "token").write_text(SECOND)
        (workspace / "replaced").touch()

    with open_keyed(service.port, from_env=None, from_file=str(outside / "token")) as box:
        person = threading.Thread(target=replace_it)
        person.start()
        done = box.run([sys.executable, "-c", CLIENT + client])
        person.join()
    assert service.keys == [FIRST, SECOND], done
    assert (workspace / "log").read_text() == "b'sandbox'\n" * 2


def test_an_optional_secret_brings_its_placeholder_login_only_if_it_has_a_value(open_keyed, outside):
    secret = {"from_env": None, "optional": True, "home_files": {"login": "in"}}
    for name, expected in (("token", f"{PLACEHOLDER} in\n"), ("missing", " \n")):
        with open_keyed(443, from_file=str(outside / name), **secret) as box:
            assert box.run('echo "$KEY $(cat ~/login)"').stdout == expected


def test_a_sandbox_does_not_open_on_its_secret(open_keyed, workspace):
    (workspace / "token").write_text(FIRST)
    with (
        pytest.raises(PolicyError, match="commands could reach"),
        open_keyed(443, from_env=None, from_file=str(workspace / "token")),
    ):
        pass


def test_a_value_is_redacted_before_any_command_has_run(open_keyed, outside):
    with open_keyed(443, from_env=None, from_file=str(outside / "token")) as box:
        assert box.redact(FIRST) == "[REDACTED:KEY]"


def test_no_command_runs_if_the_file_lies_among_the_hosts_programs(open_keyed, outside, monkeypatch):
    monkeypatch.setenv("PATH", f"{outside}:{os.environ['PATH']}")
    with (
        pytest.raises(PolicyError, match=f"by way of {outside}"),
        open_keyed(443, from_env=None, from_file=str(outside / "token")) as box,
    ):
        box.run("true")


# The policy


@pytest.mark.parametrize(
    ("secret", "message"),
    [
        ({}, "where the value comes from"),
        ({"from_file": ""}, "where the value comes from"),
        ({"from_file": "/a", "from_command": ["a"]}, "only one"),
        ({"from_file": "token"}, "no whole path"),
        ({"from_file": "${A:-here}/token"}, "no whole path"),
        ({"from_command": "gh auth token"}, "valid tuple"),
        ({"from_command": ["./print"]}, "no program"),
        ({"from_command": [""]}, "no program"),
        ({"from_file": "/a", "hosts": [], "header": None, "https": False}, "need `hosts`"),
        ({"from_env": "A", "json_field": "a"}, "needs `from_file`"),
        ({"from_file": "/a", "expiry_field": "a"}, "needs `json_field`"),
        ({"from_file": "/a", "lifetime": "1m"}, "needs `from_command`"),
        ({"from_file": "/a", "unless_env": ["A"]}, "needs `optional"),
    ],
)
def test_mistakes(secret, message):
    with pytest.raises((PolicyError, ValidationError), match=message):
        policy_with(**secret)


@pytest.mark.parametrize(
    ("environ", "sources"),
    [
        ({}, {"CLAUDE_CODE_OAUTH_TOKEN": True}),
        ({"ANTHROPIC_API_KEY": " "}, {"CLAUDE_CODE_OAUTH_TOKEN": True}),
        ({"ANTHROPIC_API_KEY": "a"}, {"ANTHROPIC_API_KEY": False}),
        ({"ANTHROPIC_AUTH_TOKEN": "a"}, {"ANTHROPIC_AUTH_TOKEN": False}),
        ({"CLAUDE_CODE_OAUTH_TOKEN": "a"}, {"CLAUDE_CODE_OAUTH_TOKEN": False}),
        ({"ANTHROPIC_BASE_URL": "http://models.test:8000"}, {}),
    ],
)
def test_what_beats_a_stored_login(environ, sources):
    policy = settled(SandboxPolicy.preset("claude"), environ)
    assert {name: secret.has_source for name, secret in policy.secrets.items()} == sources


@pytest.mark.parametrize(("preset", "name"), [("claude", "CLAUDE_CODE_OAUTH_TOKEN"), ("codex", "CHATGPT_TOKEN")])
def test_a_presets_file_can_be_switched_off(preset, name):
    policy = SandboxPolicy(extends=preset, secrets={name: {"from_file": ""}})
    assert name not in settled(policy, {}).secrets


# Files


def test_a_file_that_commands_could_reach_is_refused(workspace, outside, tmp_path):
    token = str(outside / "token")
    assert source_for(workspace, from_file=token).value == FIRST
    (workspace / "token").write_text(FIRST)
    (workspace / "link").symlink_to(outside)
    (outside / "into").symlink_to(workspace / "token")
    (outside / "through").symlink_to(workspace / "link/token")
    for path in (workspace / "token", workspace / "link/token", outside / "into", outside / "through"):
        with pytest.raises(PolicyError, match=f"by way of {workspace}"):
            plan_for(workspace, from_file=str(path), optional=True)
    for filesystem in ({"readable": [outside]}, {"readable": [token]}, {"writable": [outside]}, {"confine": False}):
        with pytest.raises(PolicyError, match="commands could reach"):
            plan_for(workspace, from_file=token, filesystem=filesystem)


def test_a_file_that_later_leads_into_the_workspace_is_not_sent(workspace, outside):
    source = source_for(workspace, from_file=str(outside / "token"))
    (workspace / "token").write_text(SECOND)
    (outside / "token").unlink()
    (outside / "token").symlink_to(workspace / "token")
    assert read_again(source) is None


def test_a_variable_moves_the_file(workspace, outside, home, monkeypatch):
    (home / "token").write_text(SECOND)
    assert source_for(workspace, from_file="${MADE_UP_DIR:-~}/token").value == SECOND
    monkeypatch.setenv("MADE_UP_DIR", str(outside))
    assert source_for(workspace, from_file="${MADE_UP_DIR:-~}/token").value == FIRST


@pytest.mark.parametrize(
    ("content", "field", "message"),
    [
        (b" \n", None, "is empty"),
        (b"made-up\nlines", None, "cannot go in an HTTP header"),
        (b"made-up\xff", None, "not UTF-8"),
        (b"m" * (2 << 20), None, "at most 1 MiB"),
        (b"made-up", "a", "not JSON"),
        (b"[" * 100_000, "a", "not JSON"),
        (b'{"a": ["made-up"]}', "a.b", "no text at a.b"),
        (b'{"a": 1}', "a", "no text at a"),
        (None, None, "regular file"),
    ],
    ids=range(9),
)
def test_a_file_without_a_usable_value(workspace, outside, content, field, message):
    file = outside / "bad"
    if content is None:
        os.mkfifo(file)
    else:
        file.write_bytes(content)
    with pytest.raises(PolicyError, match=message) as refused:
        plan_for(workspace, from_file=str(file), json_field=field)
    assert "made-up" not in str(refused.value)
    assert plan_for(workspace, from_file=str(file), json_field=field, optional=True).policy.secrets == {}


def test_a_file_that_is_half_written_keeps_the_value_and_signing_out_withdraws_it(workspace, outside):
    file = outside / "login.json"
    file.write_text(json.dumps({"a": FIRST}))
    source = source_for(workspace, from_file=str(file), json_field="a")
    for content, expected in (("", FIRST), ('{"a": "ma', FIRST), ("{}", None), (json.dumps({"a": SECOND}), SECOND)):
        file.write_text(content)
        assert read_again(source) == expected
    assert source.problem(was_refused=False) is None


def web_token(expires):
    return f"e30.{base64.urlsafe_b64encode(json.dumps({'exp': expires}).encode()).decode().rstrip('=')}.made-up"


@pytest.mark.parametrize(
    ("login", "has_expired"),
    [
        ({"a": FIRST, "e": 1_000_000_000}, True),
        ({"a": FIRST, "e": 1_000_000_000_000}, True),
        ({"a": FIRST, "e": "2001-01-01T00:00:00Z"}, True),
        ({"a": web_token(1_000_000_000)}, True),
        ({"a": FIRST, "e": 9_000_000_000}, False),
        ({"a": FIRST, "e": 9_000_000_000_000}, False),
        ({"a": FIRST, "e": "2999-01-01T00:00:00"}, False),
        ({"a": web_token(9_000_000_000)}, False),
        ({"a": FIRST, "e": "soon"}, False),
        ({"a": FIRST, "e": 10**400}, False),
        ({"a": "www.example.com", "e": True}, False),
    ],
)
def test_expiry(workspace, outside, login, has_expired):
    (outside / "token").write_text(json.dumps(login))
    source = source_for(workspace, from_command=["cat", str(outside / "token")], json_field="a", expiry_field="e")
    assert source.is_due(was_refused=False) == has_expired
    assert ("has expired" in str(source.problem(was_refused=False))) == has_expired


# Commands


def test_a_command_is_due_after_its_lifetime(workspace, counting, monkeypatch):
    source = source_for(workspace, from_command=counting, lifetime="1h")
    assert not source.is_due(was_refused=False)
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    assert source.is_due(was_refused=False)


def test_a_program_in_the_workspace_is_passed_over(workspace, outside, monkeypatch):
    script(workspace / "bin/print-token", "echo planted")
    script(workspace / "bin/helper", "echo planted")
    script(outside / "print-token", 'echo "$(helper) $PWD $MADE_UP_PATH$MADE_UP_FLAG $MADE_UP_KEPT"')
    script(outside / "helper", "echo own")
    monkeypatch.chdir(workspace)
    monkeypatch.setenv("PATH", f"{workspace}/bin:bin::{outside}:{os.defpath}")
    monkeypatch.setenv("MADE_UP_PATH", f"/usr/lib:{workspace}/lib")
    monkeypatch.setenv("MADE_UP_FLAG", f"--require {workspace}/a.js")
    monkeypatch.setenv("MADE_UP_KEPT", "/usr/lib")
    assert source_for(workspace, from_command=["print-token"]).value == "own /  /usr/lib"


def test_a_command_that_commands_could_steer_does_not_run(workspace, outside, monkeypatch):
    planted = script(workspace / "planted", f"touch {outside}/ran; echo planted")
    (outside / "link").symlink_to(planted)
    monkeypatch.setenv("PATH", f"{outside}:{workspace}:{os.defpath}")
    commands = [
        [planted],
        ["planted"],
        ["link"],
        ["sh", planted],
        ["sh", planted.lstrip("/")],
        ["sh", "-c", f"true; {planted}"],
        ["env", f"BASH_ENV={planted}", "bash", "-c", "echo"],
        [script(outside / "interpreted", f"#!{planted}\n")],
        [script(outside / "by-env", "#!/usr/bin/env link\n")],
        ["env", "link"],
    ]
    for command in commands:
        with pytest.raises(PolicyError, match="commands can change"):
            plan_for(workspace, from_command=command)
    monkeypatch.setenv("HOME", str(workspace))
    with pytest.raises(PolicyError, match="your home"):
        plan_for(workspace, from_command=["echo", FIRST])
    assert not (outside / "ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("echo made-up; echo made-up >&2; exit 3", "exited with 3"),
        ("yes made-up", "more than 1 MiB"),
        ("cat", "is empty"),
        ("#!/no/such/interpreter\n", "could not start"),
    ],
)
def test_a_command_that_fails(workspace, outside, text, message):
    with pytest.raises(PolicyError, match=message) as refused:
        plan_for(workspace, from_command=[script(outside / "bad", text)])
    assert "made-up" not in str(refused.value)


def test_a_command_that_hangs_is_ended(workspace, outside, monkeypatch):
    monkeypatch.setattr(host_command, "MAX_SECONDS", 0.2)
    with pytest.raises(PolicyError, match="did not end"):
        plan_for(workspace, from_command=["sleep", "1000"])


def test_a_child_that_keeps_the_output_open_is_not_waited_for(workspace, outside):
    lingering = f"echo {FIRST}; (until [ -e {outside}/over ]; do sleep 0.05; done) &"
    try:
        assert source_for(workspace, from_command=[script(outside / "forks", lingering)]).value == FIRST
    finally:
        (outside / "over").touch()


@pytest.mark.anyio
async def test_requests_that_are_refused_together_run_the_command_once(workspace, outside, counting):
    values = ChangingSecrets({})
    renewer = Renewer(values, {"KEY": source_for(workspace, from_command=counting)})
    (outside / "token").write_text(SECOND)
    async with anyio.create_task_group() as requests:
        for _ in range(8):
            requests.start_soon(renewer.renew, "KEY", FIRST)
    assert (values, runs(outside)) == ({"KEY": SECOND}, 2)


@pytest.mark.anyio
async def test_a_command_ends_with_whoever_waited_for_it(workspace, outside):
    text = f"cat {outside}/token || {{ echo $$ >{outside}/new; mv {outside}/new {outside}/pid; exec sleep 1000; }}"
    renewer = Renewer(ChangingSecrets({}), {"KEY": source_for(workspace, from_command=[script(outside / "c", text)])})
    (outside / "token").unlink()
    async with anyio.create_task_group() as requests:
        requests.start_soon(renewer.renew, "KEY", FIRST)
        while not (outside / "pid").exists():
            await anyio.sleep(0.01)
        requests.cancel_scope.cancel()
    support.wait_until(lambda: not os.path.exists(f"/proc/{(outside / 'pid').read_text().strip()}"))


# Redaction


def test_a_stream_that_has_begun_follows_a_new_value():
    values = ChangingSecrets({})
    redactor = Redactor(values)
    stream = redactor.stream()
    assert redactor and stream.feed(b"start ") == b"start "
    values.set("KEY", FIRST)
    values.set("KEY", SECOND)
    values.set("KEY", None)
    assert stream.feed(f"{FIRST} {SECOND[:12]}".encode()) == b"[REDACTED:KEY] "
    assert stream.feed(f"{SECOND[12:]}.".encode()) == b"[REDACTED:KEY]."


def test_only_replaced_values_are_ever_forgotten():
    values = ChangingSecrets({"FIXED": FIRST})
    for number in range(300):
        values.set("KEY", f"made-up-{number:03}")
    assert len(values.history) == 258
    assert Redactor(values).text(f"{FIRST} made-up-299 made-up-043") == "[REDACTED:FIXED] [REDACTED:KEY] [REDACTED:KEY]"


@pytest.mark.parametrize(("text", "field"), [(f"{FIRST}\r\n", None), (json.dumps({"a": FIRST}), "a")])
def test_a_byte_order_mark_is_no_part_of_the_value(workspace, outside, text, field):
    (outside / "marked").write_bytes(f"\ufeff{text}".encode())
    assert source_for(workspace, from_file=str(outside / "marked"), json_field=field).value == FIRST
    (outside / "marked").write_bytes(text.encode("utf-16"))
    with pytest.raises(PolicyError, match="not UTF-8"):
        plan_for(workspace, from_file=str(outside / "marked"), json_field=field)


def test_a_refusal_names_the_file(workspace, outside):
    with pytest.raises(PolicyError) as refused:
        plan_for(workspace, from_file=str(outside / "absent"))
    assert str(outside / "absent") in str(refused.value)

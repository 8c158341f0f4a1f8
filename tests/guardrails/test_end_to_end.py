"""Real programs in real sandboxes, against servers on the host's loopback. Every name resolves to that loopback."""

import base64
import json
import socket
import subprocess

import pytest
from pydantic import create_model

from sandbox import DeniedError, PolicyError, SyncSandbox, Tool
from sandbox._backends.docker.engine import connect
from sandbox._guardrails import audit_chain
from tests import support
from tests.guardrails.servers import PIP, TOKEN


@pytest.fixture
def reaching(server, project):
    """The settings that allow `allowed.test`, and have programs trust its certificate."""
    trust = dict.fromkeys(("CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"), str(project / "ca.pem"))
    return {
        "network": [f"allowed.test:{server.server_port}", "127.0.0.0/8"],
        "env": trust | {"PIP_CONFIG_FILE": "/dev/null"},
        "audit_log": project.parent / "audit.jsonl",
    }


def events(settings, kind):
    records = (record.fields for _, record, _ in audit_chain.read(settings["audit_log"]))
    return [each for each in records if each["event"] == kind]


@pytest.mark.parametrize(
    "command",
    [
        "curl -fsS https://HOST/hello.txt",
        "git clone -q https://HOST/app.git && cat app/hello.txt",
        f"{PIP} install -q --target deps -i https://HOST/simple greeting && cat deps/greeting.py",
    ],
    ids=["curl", "git", "pip"],
)
def test_programs_reach_an_allowed_server_and_are_told_why_not_another(confined, project, server, reaching, command):
    port = server.server_port
    with SyncSandbox(project, confined.replace(**reaching)) as box:
        denied = box.call("bash", {"command": command.replace("HOST", f"other.test:{port}")})
        assert denied.details["exit_code"] != 0 and not server.requests
        assert f'network = ["allowed.test:{port}", "127.0.0.0/8", "other.test:{port}"]' in denied.text
        allowed = box.call("bash", {"command": command.replace("HOST", f"allowed.test:{port}")})
        assert allowed.details["exit_code"] == 0, allowed.text
        assert "hello" in allowed.details["stdout"] and "denied" not in allowed.text
    decisions = {(each["host"], each["allowed"]) for each in events(reaching, "connection")}
    assert decisions == {("other.test", False), ("allowed.test", True)}


def test_there_is_no_way_around_the_proxy(confined, project, server, reaching):
    query = b"\0\1\1\0\0\1\0\0\0\0\0\0\7allowed\4test\0\0\1\0\1"
    with socket.socket(type=socket.SOCK_DGRAM) as resolver, SyncSandbox(project, confined.replace(**reaching)) as box:
        resolver.bind(("127.0.0.1", 0))
        resolver.settimeout(5)
        ask = f"import socket; s = socket.socket(type=2); s.connect({resolver.getsockname()}); s.send({query})"
        assert "ConnectionRefusedError" in box.run(["python3", "-c", f"{ask}; s.settimeout(5); s.recv(1)"]).stderr
        subprocess.run(["python3", "-c", ask], check=True)
        assert resolver.recv(100) == query

        url = f"https://127.0.0.1:{server.server_port}/hello.txt"
        assert box.run(["curl", "-sS", "--noproxy", "*", url]).exit_code == 7 and not server.requests
        assert box.run(["curl", "-sS", url.replace("127.0.0.1", "allowed.test")]).stdout == "hello\n"
        assert box.run("tail -n +2 /proc/net/route | grep -v ^lo").stdout == ""


def test_a_server_gets_the_secret_and_the_sandbox_does_not(confined, project, server, reaching, caplog):
    host = f"allowed.test:{server.server_port}"
    secrets = {"TOKEN": {"from_env": "MADE_UP", "hosts": [host], "basic_user": "me"}}
    search = "grep -rlsa -D skip 'made-up-[0-9a-f]*ef' /proc/[0-9]*/environ /proc/[0-9]*/cmdline /etc /run /tmp ~ ."
    caplog.set_level("DEBUG")
    policy = confined.replace(**reaching, secrets=secrets, env_allowlist=["PATH", "MADE_UP"])
    with SyncSandbox(project, policy) as box:
        commands = [f"curl -fsS http://{host}/echo", f"git clone -q https://{host}/app.git", "env"]
        results = [box.call("bash", {"command": command}) for command in commands]
        assert [each.details["exit_code"] for each in results] == [0, 0, 0]
        assert "sandbox-placeholder-for-token-key" in results[0].text
        sent = "Basic " + base64.b64encode(f"me:{TOKEN}".encode()).decode()
        assert {headers["Authorization"] for _, headers in server.requests} == {sent}

        assert "carries no secret" in box.call("bash", {"command": f"curl -fsS https://{host}/echo"}).text
        assert "Authorization" not in server.requests[-1][1]

        assert box.run(search).stdout == ""
        inspected = docker_inspect(project) if confined.backend == "docker" else ""
    with SyncSandbox(project, confined.replace(secrets={"TOKEN": {"from_env": "MADE_UP"}})) as control:
        assert "/environ" in control.run(search).stdout
    everything = f"{results} {inspected} {caplog.text} {reaching['audit_log'].read_text()}"
    assert TOKEN not in everything and sent[12:30] not in everything


def docker_inspect(project):
    engine = connect().api
    [container] = engine.containers(filters={"volume": str(project)})
    return json.dumps(engine.inspect_container(container["Id"]))


def test_a_variable_secret_is_redacted_everywhere_and_stays_in_its_file(confined, project, reaching):
    policy, updates = (
        confined.replace(**reaching, secrets={"TOKEN": {"from_env": "MADE_UP"}}, max_output_bytes=1000),
        [],
    )
    with SyncSandbox(project, policy) as box:
        split = 'printf %s "${TOKEN%-*}"; sleep 0.2; echo "-${TOKEN##*-}"; echo "key=$TOKEN" > settings'
        assert box.call("bash", {"command": split}, on_update=updates.append).details["stdout"] == "[REDACTED:TOKEN]\n"
        assert "".join(update.text for update in updates) == "[REDACTED:TOKEN]\n"
        assert box.run("base64 settings >&2").stderr.count("[REDACTED:TOKEN]") == 1
        cut = box.run("for i in $(seq 200); do echo $TOKEN; done")
        assert cut.truncated and "made" not in cut.stdout and "cdef" not in cut.stdout
        assert TOKEN not in box.call("read_file", {"path": f"{TOKEN}.txt"}).text
        assert "key=[REDACTED:TOKEN]" in box.call("read_file", {"path": "settings"}).text
        box.call("write_file", {"path": "settings", "content": "key=[REDACTED:TOKEN]\n"})
        assert not box.call("edit_file", {"path": "settings", "old_string": "key", "new_string": "name"}).is_error
    assert (project / "settings").read_text() == f"name={TOKEN}\n"
    assert TOKEN not in reaching["audit_log"].read_text()


def test_rules_cover_every_way_to_run_and_are_recorded(confined, project, reaching):
    with SyncSandbox(
        project, confined.replace(**reaching, commands={"deny": ["touch no"], "ask": ["touch maybe"]})
    ) as box:
        assert box.call("bash", {"command": "touch first; touch no"}).is_error
        for command in (["env", "touch", "no"], "touch maybe"):
            with pytest.raises(DeniedError):
                box.run(command)
        assert box.run("touch yes").exit_code == 0
    assert {"first", "no", "maybe", "yes"} & {path.name for path in project.iterdir()} == {"yes"}
    assert [each["action"] for each in events(reaching, "verdict")][:3] == ["deny", "deny", "ask"]
    assert len(events(reaching, "call")) == len(events(reaching, "result")) == 4
    assert audit_chain.verify(reaching["audit_log"]).fault is None


def test_a_call_that_cannot_be_recorded_does_not_run(confined, project, reaching):
    with SyncSandbox(project, confined.replace(**reaching)) as box:
        assert not box.call("bash", {"command": "touch recorded"}).is_error
        kept = reaching["audit_log"].rename(project.parent / "kept")
        reaching["audit_log"].mkdir()
        assert box.call("bash", {"command": "touch unrecorded"}).details["error"] == "audit_failed"
        reaching["audit_log"].rmdir()
        kept.rename(reaching["audit_log"])
    assert (project / "recorded").exists() and not (project / "unrecorded").exists()


def test_a_tool_gets_only_its_own_secrets_and_its_commands_are_judged(project, reaching):
    def factory(api):
        async def execute(params, context):
            assert context.secrets == {"MINE": TOKEN}
            assert (await api.exec("sh", ["-c", 'echo "[$MINE]"'])).stdout == "[]\n"
            return (await api.exec("touch", ["no"])).stdout

        return Tool(
            name="mine",
            description="Uses a secret",
            parameters=create_model("Empty"),
            execute=execute,
            secrets=["MINE"],
        )

    secrets = {name: {"from_env": "MADE_UP", "tools_only": True} for name in ("MINE", "OTHER")}
    policy = support.policy_for("bubblewrap", secrets=secrets, commands={"deny": ["touch"]})
    with SyncSandbox(project, policy, tools=[factory]) as box:
        assert "by the rule 'touch'" in box.call("mine", {}).text
    assert not (project / "no").exists()


def test_a_callback_answers_an_ask(project):
    policy = support.policy_for("bubblewrap", commands={"ask": ["touch"]})
    with SyncSandbox(project, policy, approve=lambda command, reason: command == "touch yes") as box:
        assert [box.call("bash", {"command": f"touch {name}"}).is_error for name in ("yes", "no")] == [False, True]
    assert (project / "yes").exists() and not (project / "no").exists()


def test_the_audit_log_may_not_be_within_reach(confined, project):
    with (
        pytest.raises(PolicyError, match="audit log"),
        SyncSandbox(project, confined.replace(audit_log=project / "log")),
    ):
        pass
    assert not (project / "log").exists()


def test_a_stalled_download_does_not_hold_up_a_kill(confined, project, site, server, reaching):
    with open(site / "large", "wb") as file:
        file.truncate(1 << 30)
    url = f"https://allowed.test:{server.server_port}"
    with SyncSandbox(project, confined.replace(**reaching)) as box:
        stalled = box.run(f"curl -sS {url}/large | sleep 300", timeout=2)
        assert stalled.timed_out
        assert box.run(f"curl -sS {url}/hello.txt").stdout == "hello\n"


def test_landlock_is_not_trusted_with_an_allow_list(project, reaching):
    with pytest.raises(PolicyError, match="network"), SyncSandbox(project, support.policy_for("landlock", **reaching)):
        pass

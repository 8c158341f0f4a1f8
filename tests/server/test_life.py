"""Starting, killing, restarting and stopping a server, whose policy is the default one in containers."""

import os
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from sandbox import PolicyError, manage
from sandbox._backends.docker.engine import connect
from sandbox._backends.docker.owners import list_containers
from sandbox._backends.keeping import container_name
from sandbox._base.places import state_directory
from sandbox._server.records import open_records
from sandbox._server.settings import load_settings
from sandbox._server.store.sandboxes import Record
from tests import support
from tests.server.serving import archive, create, refusal, run, running, serving


def _containers(path):
    sandbox_id = path.rpartition("/")[2]
    kept = [container_name(each.id) for each in manage.kept_sandboxes() if each.id == sandbox_id]
    return kept + [each.id for each in list_containers() if each.workspace.endswith(sandbox_id)]


def _serving(directory, *options, **more):
    support.require("docker")
    return serving(directory, "--image", support.DEBIAN, *options, **more)


def test_files_outlast_a_killed_container_and_a_killed_server(tmp_path):
    with _serving(tmp_path, "--first-token", tmp_path / "token", "--limit=sandboxes=2") as server:
        token = (tmp_path / "token").read_text().strip()
        assert (tmp_path / "token").stat().st_mode & 0o077 == 0
        with server.client(token=token) as client:
            path, doomed = create(client, policy="untrusted"), create(client)
            assert refusal(client.post("/v1/sandboxes")) == (429, "too_many_sandboxes")
            client.put(f"{path}/archive", content=archive(("a", b"1\n")))
            with running(client, path, "sleep 60") as events:
                connect().api.kill(*_containers(path))
                assert next(events)["error"] == "sandbox_failure"
            run(client, path, "echo 2 >> a")
            support.wait_until(lambda: server.events("ready"))
            with running(client, path, "sleep 60"):
                server.process.kill()
                server.process.wait()
        with closing(sqlite3.connect(tmp_path / "state/server/records.sqlite")) as database, database:
            database.execute("UPDATE sandboxes SET doomed = 1 WHERE id = ?", [doomed.rpartition("/")[2]])
        support.wait_until(lambda: not _containers(path))
        server.start()
        with server.client(token=token) as client:
            assert [f"/v1/sandboxes/{each['id']}" for each in client.get("/v1/sandboxes").json()] == [path]
            done = run(client, path, "cat a")
            assert (done["stdout"], "The server that held" in done["notices"][0]) == ("1\n2\n", True)
            assert client.get(f"{path}/diff").text.endswith(" 1\n+2\n")
            assert client.put(f"{path}/archive", content=archive((".envrc", b""))).status_code == 403
            support.wait_until(lambda: len(list(server.workspaces.iterdir())) == 1)
        second = support.cli("serve", "--port=0", "--workspaces", server.workspaces, env=server.environment)
        assert "Another server uses" in second.stderr


def test_idle_time_lifetime_and_a_draining_shutdown(tmp_path):
    limits = [f"--limit={each}" for each in ("idle=0.3", "check_every=0.1", "drain=1h", "calls=2")]
    with _serving(tmp_path, *limits) as server, server.client("acme") as client:
        assert server.url.startswith("http://127.0.0.1:")
        path, brief = create(client), create(client, lifetime=0.1)
        with running(client, path, "echo kept > a; sleep 0.8") as events:
            assert _containers(path)
            assert next(events)["exit_code"] == 0
        support.wait_until(lambda: client.get(path).json()["state"] == "idle")
        assert not _containers(path)
        assert refusal(client.get(brief)) == (404, "no_such_sandbox")
        support.wait_until(lambda: not (server.workspaces / brief.rpartition("/")[2]).exists())

        with (
            running(client, path, "until [ -e go ]; do sleep 0.05; done; cat a") as finishing,
            running(client, path, "sleep 60") as endless,
            server.client("another") as another,
        ):
            assert refusal(another.get("/v1/sandboxes")) == (429, "too_many_calls")
            server.process.terminate()
            support.wait_until(lambda: server.events("draining"))
            assert refusal(client.get("/readyz")) == refusal(client.get(path)) == (503, "shutting_down")
            (server.workspaces / path.rpartition("/")[2] / "go").touch()
            assert [event.get("text", event.get("exit_code")) for event in finishing] == ["kept\n", 0]
            server.process.terminate()
            assert next(endless)["error"] == "shutting_down"
        server.process.wait(30)
        assert _containers(path)  # It waits for the next server.


def test_a_server_that_is_not_root_cleans_up_and_says_why_it_is_not_ready(tmp_path):
    """It is given no engine."""
    launcher = []
    if os.geteuid() == 0:
        # With no capabilities, yet able to run an interpreter that is installed in root's home.
        launcher = ["unshare", "--map-user=10002", "--map-group=10002"]
    launcher += ["env", f"HOME={tmp_path}", f"DOCKER_HOST=unix://{tmp_path}/none"]
    options = ["--allow-uncontained", "--policy=trusted", "--policy=ci", "--first-token", tmp_path / "token"]
    with (
        serving(tmp_path, *options, launcher=launcher) as server,
        server.client(token=(tmp_path / "token").read_text().strip()) as client,
    ):
        path = create(client)
        client.put(f"{path}/archive", content=archive(("d/e/f", b"1")))
        assert run(client, path, "id -u; chmod 0 d/e d .")["stdout"] == f"{os.geteuid() or 10002}\n"
        assert client.delete(path).status_code == 204
        assert not (server.workspaces / path.rpartition("/")[2]).exists()
        assert list((tmp_path / "state/checkpoints").iterdir()) == []
        support.wait_until(lambda: server.events("not ready"))
        assert "the engine does not answer" in server.events("not ready")[0]["reason"]
        assert refusal(client.get("/readyz")) == (503, "not_ready")
        unreachable = client.post(f"{create(client, policy='ci')}/run", json={"command": "true"})
        assert refusal(unreachable) == (503, "engine_unavailable")


def _settings(tmp_path, policy="", limits=(), allow_uncontained=False):
    (tmp_path / "own.toml").write_text(policy.format(tmp_path))
    return load_settings([str(tmp_path / "own.toml")], limits, tmp_path / "workspaces", None, None, allow_uncontained)


@pytest.mark.parametrize("policy", ['extends = "trusted"', 'container.user = "root"', 'filesystem.readable = ["{}"]'])
def test_a_policy_that_leaves_the_container_needs_the_operators_word(tmp_path, policy):
    with pytest.raises(PolicyError, match="--allow-uncontained"):
        _settings(tmp_path, policy)
    assert list(_settings(tmp_path, policy, allow_uncontained=True).policies) == ["own"]


@pytest.mark.parametrize("allow_uncontained", [False, True])
def test_no_tenant_is_lent_an_ssh_key(tmp_path, allow_uncontained):
    with pytest.raises(PolicyError, match="Remove ssh_agent"):
        _settings(tmp_path, 'ssh_agent = ["me@example.com"]', allow_uncontained=allow_uncontained)


@pytest.mark.parametrize(("named", "used"), [("auto", "docker"), ("kubernetes", "kubernetes")])
def test_a_policy_runs_in_a_container(tmp_path, named, used):
    assert _settings(tmp_path, f'backend = "{named}"').policies["own"].backend == used


@pytest.mark.parametrize(("limit", "said"), [("idel=1", "'idle'"), ("idle=soon", "not a duration"), ("calls", "VALUE")])
def test_a_wrong_limit_is_explained(tmp_path, limit, said):
    with pytest.raises(PolicyError, match=said):
        _settings(tmp_path, limits=[limit])


def test_a_port_in_use_is_explained(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = support.cli("serve", "--port", taken.getsockname()[1], "--workspaces", tmp_path)
    assert (done.returncode, done.stderr.count("\n"), "Set --host or --port" in done.stderr) == (1, 1, True)


def test_records_of_version_1_open_and_later_ones_are_refused():
    file = shutil.copy(support.SAMPLES / "server-1.sqlite", state_directory("server") / "records.sqlite")
    with open_records() as records:
        assert records.sandboxes.of("acme") == [Record("0" * 24, "acme", "untrusted", 1.0, 2.0, fresh=False)]
        assert (records.tokens.caller("sample-live").tenant, records.tokens.caller("sample-revoked")) == ("acme", None)
    with closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA user_version = 1000")
    with pytest.raises(PolicyError, match="later release"), open_records():
        pass


def test_the_command_line_does_not_import_the_server():
    subprocess.run([sys.executable, "-c", "import sys, sandbox._cli; assert 'fastapi' not in sys.modules"], check=True)

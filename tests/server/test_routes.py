import json
import os
import re
import socket
import subprocess
import sys

import anyio
import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from sandbox._base.tree_pieces import TreePiece, encode
from tests import support
from tests.server.serving import archive, create, refusal, run, running

_MCP = {"json": {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}}
# In an order in which the owner succeeds at each.
_EVERY_ROUTE = {
    "get ": {},
    "put /archive": {"content": archive(("a", b"1"))},
    "get /archive": {},
    "put /files/{path}": {"content": b"2"},
    "get /files/{path}": {},
    "get /tools": {},
    "post /tools/{name}": {"json": {"path": "a"}},
    "post /run": {"json": {"command": "true"}},
    "post /mcp": _MCP,
    "post /checkpoints": {},
    "get /checkpoints": {},
    "delete /files/{path}": {},
    "get /changes": {},
    "get /diff": {},
    "post /rollback": {},
    "delete /checkpoints": {"params": {"keep": 0}},
    "get /session": {},
    "post /warm-up": {},
    "post /hints": {"json": {"exit_code": 1}},
    "put /content": {"params": {"name": "b"}},
    "get /content": {"params": {"name": "b"}},
    "get /list": {},
    "post /workspace/{method}": {"json": {"path": "b"}},
    "put /inside/content": {"params": {"name": "c"}},
    "get /inside/content": {"params": {"name": "c"}},
    "post /inside/{method}": {"json": {"path": "c"}},
    "put /inside/tree": {"params": {"name": "d"}, "content": encode(TreePiece("directory", "", 0o755))},
    "get /inside/tree": {"params": {"name": "d"}},
    "post /shells": {"json": {}},
    "delete /shells/{shell_id}": {},
    "put /network": {"json": {"destinations": []}},
    "post /jobs": {"json": {"command": "sleep 60", "size": [24, 80]}},
    "get /jobs": {},
    "get /jobs/{job_id}": {},
    "get /jobs/{job_id}/output": {},
    "get /jobs/{job_id}/pieces": {},
    "put /jobs/{job_id}/input": {"content": b"a"},
    "post /jobs/{job_id}/resize": {"json": {"size": [1, 1]}},
    "delete /jobs/{job_id}/input": {},
    "post /jobs/{job_id}/signal": {"json": {"signal": 18}},
    "delete /jobs/{job_id}": {},
    "patch ": {"json": {"lifetime": 100}},
    "post /pause": {},
    "post /resume": {},
    "post /token": {},
    "post /snapshots": {},
    "post /fork": {},
    "delete ": {},
}
_FOR_THE_TENANT = {"patch ", "post /pause", "post /resume", "post /token", "post /snapshots", "post /fork", "delete "}
_FOR_THE_TENANT |= {"put /network"}


def _operations(client):
    return [(method, route) for route, item in client.get("/openapi.json").json()["paths"].items() for method in item]


def test_every_route_of_a_sandbox_answers_only_its_tenant(server, client, path):
    prefix = "/v1/sandboxes/{sandbox_id}"
    documented = {f"{method} {route.removeprefix(prefix)}" for method, route in _operations(client) if prefix in route}
    assert documented == set(_EVERY_ROUTE)
    own_token, others_token = (client.post(f"{each}/token").json()["token"] for each in (path, create(client)))
    with (
        server.client("stranger") as stranger,
        server.client(token=others_token) as neighbour,
        server.client(token=own_token) as itself,
    ):
        nothing = stranger.get("/v1/sandboxes/none").json()
        assert stranger.get("/v1/sandboxes").json() == []
        for outsider in (stranger, neighbour):
            assert refusal(outsider.get(f"{path}/ports/80/")) == (404, "no_such_sandbox")
            for rest in ("process", "tunnels/80", "ports/80/"):
                headers = {"Authorization": outsider.headers["authorization"]}
                with pytest.raises(InvalidStatus, match="404"):
                    connect(f"ws{server.url[4:]}{path}/{rest}", additional_headers=headers, proxy=None)
        for method, route in _operations(client):
            if "{sandbox_id}" not in route and route not in ("/healthz", "/readyz"):
                assert itself.request(method, route).status_code == 403, route
        for route, options in _EVERY_ROUTE.items():
            method, rest = route.split(" ")
            url = path + rest.format(path="a", name="read_file", method="stat", job_id=1, shell_id=1)
            for outsider in (stranger, neighbour):
                theirs = outsider.request(method, url, **options)
                assert (theirs.status_code, theirs.json()) == (404, nothing), route
            if route in _FOR_THE_TENANT:
                assert refusal(itself.request(method, url, **options)) == (403, "sandbox_token"), route
            answer = (client if route in _FOR_THE_TENANT else itself).request(method, url, **options)
            if route == "put /network":  # This server's policy has no list.
                assert refusal(answer) == (409, "no_allow_list")
            else:
                assert answer.is_success, route


def test_only_health_and_readiness_need_no_token(server, client):
    support.wait_until(lambda: client.get("/readyz").is_success)
    with server.client() as nobody, server.client(token="sbx_wrong") as guesser:
        for method, route in [*_operations(client), ("get", "/openapi.json"), ("get", "/elsewhere")]:
            for each in (nobody, guesser):
                expected = 200 if route in ("/healthz", "/readyz") else 401
                assert each.request(method, route).status_code == expected, route


def test_a_token_is_stored_hashed_and_can_be_revoked(server):
    token = support.cli("token", "create", "acme", env=server.environment).stdout.strip()
    _, name, secret = token.split("_")
    with server.client(token=token) as client:
        own = {"Authorization": f"Bearer {client.post(f'{(path := create(client))}/token').json()['token']}"}
        assert client.get("/v1/policies").json() == ["trusted", "untrusted"]
        assert support.cli("token", "revoke", name, env=server.environment).returncode == 0
        assert refusal(client.get("/v1/policies")) == refusal(client.get(path, headers=own)) == (401, "unauthorized")
    assert re.search(rf"{name} +acme .* UTC .* UTC", support.cli("token", "list", env=server.environment).stdout)
    kept = b"".join(file.read_bytes() for file in [server.log, *(server.directory / "state/server").iterdir()])
    assert name.encode() in kept
    assert secret.encode() not in kept


@pytest.mark.parametrize("wanted", [{"image": "x"}, {"workspace": "/"}, {"policy": "ci"}, {"lifetime": 1e9}])
def test_a_request_can_name_nothing_but_an_offered_policy(client, wanted):
    assert client.post("/v1/sandboxes", json=wanted).status_code == 400
    assert client.get("/v1/sandboxes").json() == []


def test_commands_and_file_tools_share_a_user_that_is_not_root(server, client):
    path = create(client, policy="untrusted")
    client.post(f"{path}/tools/write_file", json={"path": "d/tool", "content": "a"})
    client.put(f"{path}/archive", content=archive(("e/packed", b"b")))
    done = run(client, path, "echo >> d/tool && touch e/new && { id -u; stat -c %u . d d/* e e/*; } | sort -u")
    assert done["stdout"] == f"{os.getuid() or 10001}\n"
    assert run(client, path, "ls ..")["stdout"].split() == [path.rpartition("/")[2]]
    assert client.get(path).json()["enforcement"]["backend"] == "docker"


def test_a_command_takes_input_and_is_held_to_the_policys_timeout(client, path):
    client.put(f"{path}/files/d/f", content=b"")
    done = run(client, path, ["sh", "-c", "cat; ls; echo $A; exit 3"], stdin="in\n", cwd="d", env={"A": "1"})
    assert (done["stdout"], done["exit_code"]) == ("in\nf\n1\n", 3)
    assert run(client, path, "sleep 60", timeout=0.05)["timed_out"]
    for stream in (False, True):
        too_long = client.post(f"{path}/run", json={"command": "true", "timeout": 601, "stream": stream})
        assert refusal(too_long) == (400, "invalid_arguments")
    assert refusal(client.post(f"{path}/run", data={"command": "true"})) == (415, "not_json")


@pytest.mark.parametrize("route", ["run", "tools/bash", "tools/read_file", "checkpoints", "rollback", "mcp"])
def test_json_that_python_chokes_on_is_no_server_error(client, path, route):
    fields = ["command", "path", "label", "to", "\ud800"]
    bodies = [json.dumps({field: value}) for field in fields for value in ("\ud800", "\0", float("nan"))]
    for body in (*bodies, "[" * 5000, '{"timeout": ' + "9" * 5000 + "}", b"\xff"):
        headers = {"Content-Type": "application/json", "Connection": "close"}
        assert client.post(f"{path}/{route}", content=body, headers=headers).status_code < 500, body[:50]


def test_output_arrives_while_the_command_runs(client, path):
    with running(client, path, r"printf '\303'; until [ -e go ]; do sleep 0.02; done; printf '\251'") as events:
        client.put(f"{path}/files/go", content=b"")
        text, result = events
    assert (text["text"], result["type"], result["exit_code"]) == ("é", "result", 0)


def _send(server, client, method, url, body, length=None):
    connection = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=30)
    head = f"{method} {url} HTTP/1.1\r\nHost: test\r\nAuthorization: {client.headers['authorization']}\r\n"
    head += f"Accept: */*\r\nContent-Type: application/json\r\nContent-Length: {length or len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


@pytest.mark.parametrize("route", ["run", "streamed", "tools/bash", "mcp"])
def test_a_client_that_disconnects_cancels_its_call(server, client, path, route):
    seconds = support.unique_seconds()
    body = {"command": f"sleep {seconds}"}
    if route == "streamed":
        route, body = "run", {**body, "stream": True}
    elif route == "mcp":
        body = {**_MCP["json"], "method": "tools/call", "params": {"name": "bash", "arguments": body}}
    with _send(server, client, "POST", f"{path}/{route}", json.dumps(body)):
        support.wait_until(lambda: support.host_processes(seconds))
    support.wait_until(lambda: not support.host_processes(seconds))


def test_a_body_that_is_too_large_or_stalls_is_refused_and_leaves_nothing(server, client, path):
    for length, status in ((1 << 40, b"413"), (100, b"408")):
        with _send(server, client, "PUT", f"{path}/files/a", "part", length) as connection:
            assert connection.recv(100).split()[1] == status
    assert refusal(client.put(f"{path}/files/a", content=iter([bytes(1 << 20)] * 3))) == (413, "too_large")
    assert refusal(client.post(f"{path}/run", json={"command": " " * 70_000})) == (413, "too_large")
    assert run(client, path, "ls -A")["stdout"] == ""
    content = os.urandom(2 << 20)
    assert client.put(f"{path}/files/a", content=content).status_code == 204
    assert client.get(f"{path}/files/a").content == content


def test_a_tenant_at_its_limits_is_refused_and_others_are_not(server, client, path):
    others = [create(client) for _ in range(19)]
    assert refusal(client.post("/v1/sandboxes")) == (429, "too_many_sandboxes")
    client.delete(others[0])
    create(client)
    with (
        running(client, path, "sleep 60") as events,
        running(client, path, "sleep 60"),
        running(client, path, "sleep 60"),
        running(client, path, "sleep 60"),
        server.client("another") as another,
    ):
        assert refusal(client.get(path)) == (429, "too_many_calls")
        assert another.delete(create(another)).status_code == 204
        assert client.delete(path).status_code == 204
        assert next(events)["error"] == "no_such_sandbox"


def test_a_workspace_that_outgrows_its_limit_stops_until_there_is_room(server, client, path):
    with running(client, path, "head -c 17000000 /dev/urandom > big; sleep 60") as events:
        assert next(events)["error"] == "workspace_full"
    assert path[-24:] in [each["sandbox"] for each in server.events("workspace full")]
    assert run(client, path, "rm big")["exit_code"] == 0
    with running(client, path, "head -c 17000000 /dev/urandom > big; sleep 60") as events:
        assert next(events)["error"] == "workspace_full"
    assert refusal(client.put(f"{path}/files/a", content=b"1")) == (413, "workspace_full")
    assert run(client, path, "true")["exit_code"] == 0
    with (server.workspaces / path[-24:] / "big").open("ab") as big:  # As a further command would.
        big.write(os.urandom(3_000_000))
    assert refusal(client.post(f"{path}/run", json={"command": "true"})) == (413, "workspace_full")
    assert refusal(client.post(f"{path}/tools/bash", json={"command": "true"})) == (413, "workspace_full")
    assert client.post(f"{path}/tools/glob", json={"pattern": "*"}).json()["details"]["matches"] == ["big"]
    assert client.delete(f"{path}/files/big").status_code == 204
    assert run(client, path, "true")["exit_code"] == 0


def test_changes_are_listed_rolled_back_and_deleted_with_the_sandbox(server, client, path):
    stores = server.directory / "state/checkpoints"
    assert refusal(client.get(f"{path}/diff")) == (404, "no_checkpoint")
    client.put(f"{path}/archive", content=archive(("a", b"one\n")))
    run(client, path, "echo two > a")
    assert [(each["path"], each["status"]) for each in client.get(f"{path}/changes").json()] == [("a", "modified")]
    assert client.get(f"{path}/diff").text.endswith("-one\n+two\n")
    assert client.post(f"{path}/rollback").json()["automatic"]
    assert client.get(f"{path}/files/a").text == "one\n"
    run(client, path, [sys.executable, "-c", "import os\nfor _ in range(1200): os.mkdir('d'); os.chdir('d')"])
    before = len(list(stores.iterdir()))
    client.delete(path)
    assert len(list(stores.iterdir())) == before - 1
    assert not (server.workspaces / path.rpartition("/")[2]).exists()


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_an_mcp_client_works_in_the_sandbox(server, client, path, mode):
    async def use():
        async with (
            httpx2.AsyncClient(headers={"Authorization": client.headers["authorization"]}, trust_env=False) as http,
            Client(streamable_http_client(f"{server.url}{path}/mcp", http_client=http), mode=mode) as session,
        ):
            assert "bash" in [tool.name for tool in (await session.list_tools()).tools]
            assert not (await session.call_tool("bash", {"command": "echo hi > made"})).is_error

    anyio.run(use)
    assert client.get(f"{path}/files/made").text == "hi\n"
    assert client.put(f"{path}/archive", content=archive((".envrc", b""))).status_code == 403


def test_metrics_and_the_log_count_a_call_without_its_content(server, client, path):
    run(client, path, "echo private-words")
    metrics = client.get("/metrics").text
    assert 'sandbox_requests_total{route="run_command",status="200"}' in metrics
    support.wait_until(lambda: path.rpartition("/")[2] in server.log.read_text())
    logged = [each["route"] for each in server.events("request") if each.get("sandbox") == path.rpartition("/")[2]]
    assert logged == ["run_command"]
    assert "private-words" not in metrics + server.log.read_text()


def test_schemathesis_finds_no_server_error(server, client, tmp_path):
    """Its commands are random text, so they run in a container."""
    path = create(client, policy="untrusted")
    client.put(f"{path}/archive", content=archive(("a", b"1")))
    (tmp_path / "schemathesis.toml").write_text(f'[parameters]\nsandbox_id = "{path[-24:]}"\njob_id = "1"\n')
    client.post(f"{path}/jobs", json={"command": "true"})
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--no-color"]
    command += ["-H", f"Authorization: {client.headers['authorization']}", "--checks=not_a_server_error"]
    command += ["--phases=coverage,fuzzing", "--max-examples=10", "--generation-deterministic"]
    command += ["--suppress-health-check=all", "--exclude-operation-id=readiness"]  # whose 503 is an answer
    # These would leave the rest nothing to reach, so they come last.
    ending = ("delete_sandbox", "change_sandbox", "e2b_kill", "e2b_set_timeout", "e2b_pause", "e2b_connect")
    last = [*command, *(f"--include-operation-id={each}" for each in ending)]
    command += [f"--exclude-operation-id={each}" for each in ending]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
    reached = {each["route"] for each in server.events("request") if each.get("sandbox") == path.rpartition("/")[2]}
    assert {"run_command", "call_tool", "upload_file", "download_archive", "roll_back"} <= reached
    assert client.get(path).is_success
    done = subprocess.run(last, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]


def test_what_protection_kept_goes_with_its_sandbox(server, client, tmp_path):
    def kept():
        folders = [server.directory / "state" / name for name in ("set-aside", "repositories")]
        return [set(folder.glob("*")) for folder in folders]

    def sandbox_with_held_work():
        path = create(client, policy="untrusted")
        assert client.put(f"{path}/archive", content=project).is_success
        assert run(client, path, "echo planted >.envrc; git commit --allow-empty -m work")["exit_code"] == 0
        run(client, path, "true")
        return path

    (tmp_path / "project").mkdir()
    support.repository(tmp_path / "project")
    project = subprocess.run(["tar", "-cC", tmp_path / "project", "."], capture_output=True, check=True).stdout
    sandbox_with_held_work()
    of_another = kept()
    path = sandbox_with_held_work()
    assert all(now > before for now, before in zip(kept(), of_another, strict=True))
    assert client.delete(path).status_code == 204
    assert kept() == of_another

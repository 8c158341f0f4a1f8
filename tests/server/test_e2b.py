"""E2B's protocol. test_compose.py runs the same programs against the Compose stack, with the code interpreter."""

import json
import random
import struct

import pytest

from sandbox._server.e2b import filesystem, processes, transfers
from tests import support
from tests.server.e2b.isolation import run_program
from tests.server.serving import refusal, serving

INSIDE = [(min(each.methods), each.path) for module in (processes, filesystem, transfers) for each in module.routes]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    support.require("docker")
    options = ["--image", support.DEBIAN, "--policy=base=e2b", "--port-domain=ports.test", "--limit=check_every=0.2"]
    with serving(tmp_path_factory.mktemp("e2b"), *options) as one:
        yield one


def _create(client, **wanted):
    made = client.post("/v2/sandboxes", json={"templateID": "base", **wanted}).json()
    return made["sandboxID"], made["envdAccessToken"]


def _inside(client, method, path, sandbox_id, token, message=None):
    body = json.dumps(message or {}).encode()
    if path.endswith(("/Start", "/Connect", "/WatchDir")):
        body = struct.pack(">BI", 0, len(body)) + body
    headers = {"E2b-Sandbox-Id": sandbox_id, "X-Access-Token": token, "Authorization": "", "Connect-Timeout-Ms": "100"}
    return client.request(method, path, content=body, headers=headers | {"Content-Type": "application/json"})


@pytest.mark.slow
def test_the_unmodified_sdk(server, tmp_path):
    run_program("blocking.py", int(server.url.rpartition(":")[2]), server.token("sdk"), tmp_path)


def test_every_route_refuses_another_tenants_token_and_another_sandboxs(server, client):
    (mine, my_token), (_, other_token) = _create(client), _create(client)
    stranger = server.token("stranger")
    for method, path in [*INSIDE, ("GET", "/unknown")]:
        for token, status in ((stranger, 502), (other_token, 502), ("", 401), ("sbs_wrong", 401)):
            assert _inside(client, method, path, mine, token).status_code == status, path
        assert _inside(client, method, path, mine, my_token).status_code not in (401, 403, 500, 502), path
    snapshot = client.post(f"/sandboxes/{mine}/snapshots").json()["snapshotID"]
    paths = client.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, item in paths.items() for method in item if item[method]["tags"] == ["e2b"]]
    assert len(routes) == 11
    for method, route in routes:
        url = route.format(sandbox_id=mine, name=snapshot)
        for token in (stranger, other_token, my_token):
            answer = client.request(method, url, json={"templateID": snapshot}, headers={"X-API-Key": token})
            assert answer.status_code in (403, 404) or (token, answer.json()) == (stranger, []), route
    assert client.delete(f"/templates/{snapshot}").status_code == 204


def test_no_message_inside_is_a_server_error(client):
    sandbox_id, token = _create(client)
    chance = random.Random(1)
    plain = [None, "", "a", "/tmp", "\0", "\ud800", "x" * 5000, -1, 0, 5_000_001, 10**30, True, [], ["a"]]
    names = ["process", "path", "depth", "source", "destination", "watcherId", "input", "pty", "signal", "recursive"]
    inner = ["cmd", "args", "cwd", "envs", "pid", "tag", "size", "stdin"]

    def value():
        return chance.choice(plain) if chance.random() < 0.6 else {chance.choice(inner): chance.choice(plain)}

    for method, path in INSIDE:
        for name in names:
            for _ in range(5):
                answer = _inside(client, method, path, sandbox_id, token, {name: value()})
                assert answer.status_code < 500 and b'"internal"' not in answer.content, (path, answer.text)


def test_one_that_pauses_at_its_timeout_resumes_on_use(client):
    sandbox_id, token = _create(client, timeout=1, autoPause=True, autoResume={"enabled": True})
    support.wait_until(lambda: client.get(f"/sandboxes/{sandbox_id}").json()["state"] == "paused")
    assert _inside(client, "GET", "/health", sandbox_id, token).status_code == 204
    assert client.get(f"/sandboxes/{sandbox_id}").json()["state"] == "running"


@pytest.mark.parametrize(
    "wanted", [{"mcp": {"a": 1}}, {"cpuCount": 8}, {"volumeMounts": [{"path": "/"}]}, {"image": "x"}]
)
def test_what_is_not_supported_is_refused(client, wanted):
    answer = client.post("/v2/sandboxes", json=wanted)
    assert (answer.status_code, "does not support" in answer.json()["message"]) == (400, True)
    assert (client.get("/v2/sandboxes").json(), refusal(client.get("/v1/sandboxes/x"))[0]) == ([], 404)

"""E2B's protocol. test_compose.py runs the same programs against the Compose stack, with the code interpreter."""

import base64
import hashlib
import json
import random
import struct
import time

import pytest

from sandbox._server.e2b import filesystem, processes, transfers, watching
from tests import support
from tests.server.e2b.isolation import run_program
from tests.server.serving import refusal, serving

INSIDE = [
    (min(each.methods), each.path) for module in (processes, filesystem, transfers, watching) for each in module.routes
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    support.require("docker")
    options = ["--image", support.DEBIAN, "--policy=base=e2b", "--port-domain=ports.test", "--limit=check_every=0.2"]
    options += ["--allow=templates"]
    with serving(tmp_path_factory.mktemp("e2b"), *options) as one:
        yield one


def _create(client, **wanted):
    made = client.post("/v2/sandboxes", json={"templateID": "base", **wanted}).json()
    return made["sandboxID"], made["envdAccessToken"]


def _body(path, message):
    body = json.dumps(message or {}).encode()
    if path.endswith(("/Start", "/Connect", "/WatchDir")):
        body = struct.pack(">BI", 0, len(body)) + body
    return body


def _inside(client, method, path, sandbox_id, token, message=None):
    body = _body(path, message)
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
    build = client.post("/v3/templates", json={"name": "mine"}).json()["buildID"]
    client.post(f"/v2/templates/mine/builds/{build}", json={})
    support.wait_until(lambda: client.get("/templates/mine/tags").json(), 60)
    paths = client.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, item in paths.items() for method in item if item[method]["tags"] == ["e2b"]]
    assert len(routes) == 22
    routes += [("post", "/sandboxes"), ("post", "/sandboxes/{sandbox_id}/connect")]  # Earlier SDKs use these.
    for method, route in routes:
        for name in (snapshot, "mine"):
            url = route.format(sandbox_id=mine, name=name, build_id=build, files_hash="a", secret="a" * 64)
            bodies = {
                ("post", "/sandboxes"): {"templateID": name},
                ("post", "/v2/sandboxes"): {"templateID": name},
                ("post", "/templates/tags"): {"target": name, "tags": ["stolen"]},
                ("delete", "/templates/tags"): {"name": name, "tags": ["default"]},
            }
            # Anybody may have a template of the same name. The last lines show that it is another one.
            for token in (other_token, my_token) if route == "/v3/templates" else (stranger, other_token, my_token):
                answer = client.request(method, url, json=bodies.get((method, route), {}), headers={"X-API-Key": token})
                assert answer.status_code in (403, 404) or (token, answer.json()) == (stranger, []), route
    with server.client(token=stranger) as other:
        theirs = other.post("/v3/templates", json={"name": "mine"}).json()["buildID"]
        assert other.get(f"/templates/mine/builds/{build}/status").status_code == 404
        for base in (snapshot, "mine", f"mine:{build}"):
            assert other.post(f"/v2/templates/mine/builds/{theirs}", json={"fromTemplate": base}).status_code == 404
        assert other.delete("/templates/mine").status_code == 204
    assert [each["tag"] for each in client.get("/templates/mine/tags").json()] == ["default"]
    assert [client.delete(f"/templates/{name}").status_code for name in (snapshot, "mine")] == [204, 204]


def _signed(token, path, operation, user="", expiry=None):
    text = ":".join([path, operation, user, token, *([] if expiry is None else [str(expiry)])])
    signature = "v1_" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
    return {"path": path, "username": user, "signature": signature, "signature_expiration": expiry}


def test_a_signed_address_allows_only_what_was_signed(server, client):
    (mine, token), (other, other_token) = _create(client), _create(client)
    soon = int(time.time()) + 600
    reading = _signed(token, "a", "read", expiry=soon)
    with server.client() as anybody:
        assert anybody.post("/files", params=_signed(token, "a", "write"), content=b"secret").status_code == 200
        assert anybody.get("/files", params=reading).content == b"secret"
        assert anybody.get("/files", params=reading, headers={"Host": f"49983-{mine}.ports.test"}).content == b"secret"
        assert anybody.get("/files", params=_signed(other_token, "a", "read")).status_code == 404
        assert anybody.get("/files", params=_signed(token, "a", "read", "root")).status_code == 403
        split_otherwise = _signed(token, "a:write:user", "read") | {"path": "a", "username": "user:read:"}
        refused = [
            anybody.get("/files", params=reading | {"path": "/etc/passwd"}),
            anybody.get("/files", params=reading | {"username": "root"}),
            anybody.get("/files", params=reading | {"signature_expiration": soon + 1}),
            anybody.get("/files", params=reading | {"signature_expiration": None}),
            anybody.get("/files", params=reading | {"signature": "é"}),
            anybody.get("/files", params=_signed(token, "a", "read", expiry=1)),
            anybody.get("/files", params=_signed(server.token("stranger"), "a", "read")),
            anybody.get("/files", params=reading, headers={"E2b-Sandbox-Id": other}),
            anybody.get("/files", params=reading, headers={"E2b-Sandbox-Id": mine, "E2b-Sandbox-Port": "8080"}),
            anybody.get("/health", params=reading, headers={"E2b-Sandbox-Id": mine}),
            anybody.post("/files", params=reading, content=b"changed"),
            anybody.post("/files", params=split_otherwise, content=b"changed"),
            anybody.get("/files", params={"path": "a"}),
        ]
        assert [each.status_code for each in refused] == [401] * len(refused)
        client.delete(f"/sandboxes/{mine}")
        assert anybody.get("/files", params=reading).status_code == 401


def test_no_route_acts_as_root_unless_the_operator_allows_it(client):
    sandbox_id, token = _create(client)
    headers = {"E2b-Sandbox-Id": sandbox_id, "X-Access-Token": token, "Content-Type": "application/json"}
    headers["Authorization"] = "Basic " + base64.b64encode(b"root:").decode()
    sound = {"Start": {"process": {"cmd": "id"}}, "Stat": {}, "Remove": {"path": "/etc"}, "WatchDir": {}, "files": {}}
    for method, path in INSIDE:
        if (name := path.rpartition("/")[2]) in sound:
            answer = client.request(
                method, f"{path}?username=root&path=a", content=_body(path, sound[name]), headers=headers
            )
            assert b"--allow root" in answer.content, path


def test_a_page_skips_nothing_when_those_before_it_were_killed(client):
    made = [_create(client)[0] for _ in range(3)]
    listed, query = [], {"limit": 2}
    while True:
        page = client.get("/v2/sandboxes", params=query)
        for each in page.json():
            listed.append(each["sandboxID"])
            client.delete(f"/sandboxes/{each['sandboxID']}")
        if "x-next-token" not in page.headers:
            break
        query["nextToken"] = page.headers["x-next-token"]
    assert listed == made[::-1]


@pytest.mark.long
def test_commands_are_listed_and_reached_after_a_restart_of_the_server(tmp_path):
    support.require("docker")
    with serving(tmp_path, "--image", support.DEBIAN, "--policy=base=e2b") as server:
        key = server.token("tenant")
        with server.client(token=key) as client:
            box = _create(client)
            start = {"process": {"cmd": "/bin/sh", "args": ["-c", "read a; echo $a$a"]}, "tag": "doubling"}
            headers = {"E2b-Sandbox-Id": box[0], "X-Access-Token": box[1], "Content-Type": "application/json"}
            path = "/process.Process/Start"
            with client.stream("POST", path, content=_body(path, start), headers=headers) as started:
                assert b"pid" in next(started.iter_bytes())
            before = _inside(client, "POST", "/process.Process/List", *box).json()
        server.process.terminate()
        server.process.wait(60)
        server.start()
        with server.client(token=key) as client:
            assert _inside(client, "POST", "/process.Process/List", *box).json() == before
            chosen = {"process": {"pid": before["processes"][0]["pid"]}}
            _inside(client, "POST", "/process.Process/SendInput", *box, chosen | {"input": {"stdin": "YQo="}})
            path = "/process.Process/Connect"
            said = client.post(path, content=_body(path, chosen), headers=headers).content
            assert base64.b64encode(b"aa\n") in said and b'"exitCode": 0' in said
            client.delete(f"/sandboxes/{box[0]}")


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


def test_a_full_disk_is_not_reported_as_a_rate_limit(client):
    sandbox_id = client.post("/v1/sandboxes", json={"disk": 1 << 20}).json()["id"]
    start = {"process": {"cmd": "/bin/sh", "args": ["-c", "head -c 2000000 /dev/zero >big; sleep 60"]}}
    token = client.headers["authorization"].removeprefix("Bearer ")
    headers = {"E2b-Sandbox-Id": sandbox_id, "X-Access-Token": token, "Authorization": ""}
    path = "/process.Process/Start"
    said = client.post(path, content=_body(path, start), headers=headers | {"Content-Type": "application/json"}).content
    assert b'"failed_precondition"' in said and b"`rm`" in said


def test_one_that_pauses_at_its_timeout_resumes_on_use(client):
    sandbox_id, token = _create(client, timeout=1, autoPause=True, autoResume={"enabled": True})
    support.wait_until(lambda: client.get(f"/sandboxes/{sandbox_id}").json()["state"] == "paused")
    assert _inside(client, "GET", "/health", sandbox_id, token).status_code == 204
    assert client.get(f"/sandboxes/{sandbox_id}").json()["state"] == "running"


@pytest.mark.parametrize(
    "wanted",
    [{"mcp": {"a": 1}}, {"network": {"rules": {"a.test": []}}}, {"volumeMounts": [{"path": "/"}]}, {"image": "x"}],
)
def test_what_is_not_supported_is_refused(client, wanted):
    answer = client.post("/v2/sandboxes", json=wanted)
    assert (answer.status_code, "does not support" in answer.json()["message"]) == (400, True)
    assert (client.get("/v2/sandboxes").json(), refusal(client.get("/v1/sandboxes/x"))[0]) == ([], 404)

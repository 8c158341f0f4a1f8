"""What a platform needs of the server, under its default policies."""

import base64
import io
import json
import subprocess
import tarfile

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from sandbox import DeniedError, RequestError, SyncSandbox, ToolResult, tool
from tests import support
from tests.server.e2b.isolation import run_isolated
from tests.server.serving import archive, create, refusal, run, serving

# Answers with what it was sent, and echoes one short WebSocket message.
ECHO = r"""
import base64, hashlib, http.server, json
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        if key := self.headers["Sec-WebSocket-Key"]:
            digest = hashlib.sha1((key + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11").encode()).digest()
            self.wfile.write(b"HTTP/1.1 101 \r\nUpgrade: websocket\r\nConnection: upgrade\r\n")
            self.wfile.write(b"Sec-WebSocket-Accept: " + base64.b64encode(digest) + b"\r\n\r\n")
            size, mask = self.rfile.read(2)[1] & 127, self.rfile.read(4)
            message = [byte ^ mask[index % 4] for index, byte in enumerate(self.rfile.read(size))]
            return self.wfile.write(bytes([0x81, size, *message]))
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        text = json.dumps([self.path, dict(self.headers), len(body)]).encode()
        self.send_response(200)
        for cookie in ("own=1", "wide=1; Domain=ports.test", "sandbox_token=x"):
            self.send_header("Set-Cookie", cookie)
        self.send_header("Content-Length", len(text))
        self.end_headers()
        self.wfile.write(text)
    do_POST = do_GET
server = http.server.ThreadingHTTPServer(("127.0.0.1", 3000), Handler)
print("listening", flush=True)
server.serve_forever()
"""


def _serving(directory, *options):
    support.require("docker")
    return serving(directory, "--image", support.DEBIAN, "--limit=check_every=0.2", *options)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with _serving(tmp_path_factory.mktemp("hosting"), "--port-domain=ports.test", "--limit=tenant_snapshots=2") as one:
        yield one


def _token(client):
    return client.headers["authorization"].removeprefix("Bearer ")


def _start(client, path, command, **options):
    job = f"{path}/jobs/{client.post(f'{path}/jobs', json={'command': command, **options}).json()['id']}"
    assert client.get(f"{job}/output", params={"wait": 30}).json()["text"]
    return job


def test_a_clone_keeps_every_tracked_file_and_a_virtual_environment_round_trips(client, path, tmp_path):
    support.write_files(tmp_path / "origin", {".envrc": "a", ".vscode/tasks.json": "{}", ".github/workflows/a.yml": ""})
    support.git(support.repository(tmp_path / "origin"), "bundle", "create", tmp_path / "bundle", "HEAD", "main")
    client.put(f"{path}/files/bundle", content=(tmp_path / "bundle").read_bytes())
    script = "mv bundle /tmp; git clone -q /tmp/bundle . && echo PORT=1 >.env && python3 -m venv --without-pip .venv"
    assert run(client, path, script)["notices"] == []
    other = create(client)
    assert client.put(f"{other}/archive", content=client.get(f"{path}/archive").content).is_success
    check = "git status --short -uno; cat .env; . .venv/bin/activate; python -c 'import sys; print(sys.prefix)'"
    assert run(client, other, check)["stdout"] == "PORT=1\n/workspace/.venv\n"


def test_an_unknown_route_is_named(client):
    answer = client.get("/v1/v1/sandboxes")
    assert refusal(answer) == (404, "invalid_request")
    assert "/v1/v1/sandboxes" in answer.json()["message"]


def test_a_job_is_activity_and_a_reset_is_reported(tmp_path):
    with _serving(tmp_path, "--limit=idle=0.3") as server, server.client("acme") as client:
        path, idler = create(client), create(client)
        job = _start(client, path, "echo PORT=1 >.env; echo up; read line")
        run(client, idler, "true")
        support.wait_until(lambda: client.get(idler).json()["state"] == "idle")
        assert client.get(job).json()["running"]
        client.put(f"{job}/input", content=b"\n")
        support.wait_until(lambda: client.get(path).json()["state"] == "idle")
        answer = client.post(f"{path}/run", json={"command": "cat .env"})
        assert (answer.json()["stdout"], answer.json()["notices"]) == ("PORT=1\n", [answer.headers["sandbox-notice"]])
        assert "was idle" in answer.headers["sandbox-notice"]
        _start(client, path, "echo another")
        assert refusal(client.get(job)) == (404, "no_such_job")


def test_a_job_is_read_from_a_cursor_as_text_or_bytes(client, path):
    job = _start(client, path, r"echo one; read line; printf '\377' >&2; exit 4")
    cursor = client.get(f"{job}/output").json()["cursor"]
    client.put(f"{job}/input", content=b"\n")
    assert client.get(job, params={"wait": 30}).json()["exit_code"] == 4
    (piece,) = client.get(f"{job}/pieces", params={"cursor": cursor}).json()["pieces"]
    assert (piece["stream"], base64.b64decode(piece["data"])) == ("stderr", b"\xff")


def test_binary_output_a_listing_and_ranges(client, path):
    done = run(client, path, r"mkdir d; printf '\377\0abc' | tee d/f", encoding="base64")
    assert base64.b64decode(done["stdout"]) == b"\xff\0abc"
    assert [(each["path"], each["size"]) for each in client.get(f"{path}/list?path=d").json()] == [("d/f", 5)]
    for wanted, content, told in (("2-3", b"ab", "2-3/5"), ("3-", b"bc", "3-4/5"), ("-1", b"c", "4-4/5")):
        answer = client.get(f"{path}/files/d/f", headers={"Range": f"bytes={wanted}"})
        assert (answer.status_code, answer.content, answer.headers["content-range"]) == (206, content, f"bytes {told}")
    assert refusal(client.get(f"{path}/files/d/f", headers={"Range": "bytes=5-"})) == (416, "invalid_range")


def test_the_sandboxes_of_a_renamed_policy_can_be_downloaded(tmp_path):
    with _serving(tmp_path, "--policy=old=untrusted") as server, server.client("acme") as client:
        path, token = create(client), _token(client)
        client.put(f"{path}/archive", content=archive(("kept", b"1"), (".env", b"hidden")))
    with _serving(tmp_path, "--policy=new=hosted") as server, server.client(token=token) as client:
        with tarfile.open(fileobj=io.BytesIO(client.get(f"{path}/archive").content)) as packed:
            assert packed.getnames() == ["kept"]
        assert refusal(client.post(f"{path}/run", json={"command": "true"})) == (409, "unknown_policy")
        assert client.delete(path).status_code == 204


def test_an_image_with_no_shell_is_not_ready(tmp_path):
    support.require("docker")
    tag = f"sandbox-test-{support.unique_seconds()}"
    recipe = f"FROM {support.DEBIAN}\nRUN rm /usr/bin/bash /usr/bin/dash /usr/bin/sh"
    subprocess.run(["docker", "build", "-q", "-t", tag, "-"], input=recipe.encode(), check=True, capture_output=True)
    try:
        with serving(tmp_path, "--image", tag) as server, server.client() as client:
            support.wait_until(lambda: server.events("not ready") or server.events("ready"), 90)
            assert refusal(client.get("/readyz")) == (503, "not_ready")
    finally:
        subprocess.run(["docker", "rmi", tag], capture_output=True)


def test_variables_metadata_and_a_lifetime(client):
    path, _ = create(client, env={"A": "1"}, metadata={"user": "é=1"}, lifetime=60), create(client)
    assert run(client, path, "echo $A$B", env={"B": "2"})["stdout"] == "12\n"
    for wanted, count in (("user=é=1", 1), ("user", 1), ("user=other", 0)):
        assert len(client.get("/v1/sandboxes", params={"metadata": wanted}).json()) == count
    before = client.get(path).json()["expires"]
    assert client.patch(path, json={"lifetime": 600, "env": {"A": "3"}}).json()["expires"] > before
    assert refusal(client.patch(path, json={"lifetime": 86400, "env": {}})) == (400, "invalid_arguments")
    assert run(client, path, "echo $A")["stdout"] == "3\n"


def test_snapshots_and_forks_belong_to_their_tenant(server, client, path):
    run(client, path, "echo one >a; ln -s /etc/passwd link; mkdir empty")
    snapshot = client.post(f"{path}/snapshots", json={"label": "first"}).json()["id"]
    run(client, path, "echo two >a")
    fork = f"/v1/sandboxes/{client.post(f'{path}/fork').json()['id']}"
    assert client.post(f"{path}/snapshots").is_success
    assert refusal(client.post(f"{path}/snapshots")) == (429, "too_many_snapshots")
    client.delete(path)
    for each, content in ((fork, "two"), (create(client, snapshot=snapshot), "one")):
        assert run(client, each, "cat a; readlink link; ls -d empty")["stdout"] == f"{content}\n/etc/passwd\nempty\n"
    with server.client("stranger") as stranger:
        assert stranger.get("/v1/snapshots").json() == []
        assert refusal(stranger.post("/v1/sandboxes", json={"snapshot": snapshot})) == (404, "no_such_snapshot")
        assert refusal(stranger.delete(f"/v1/snapshots/{snapshot}")) == (404, "no_such_snapshot")
    assert client.delete(f"/v1/snapshots/{snapshot}").status_code == 204
    assert refusal(client.post("/v1/sandboxes", json={"snapshot": snapshot})) == (404, "no_such_snapshot")


def test_a_pool_hands_out_started_sandboxes_once_and_leaves_nothing(tmp_path):
    with _serving(tmp_path, "--policy=hosted", "--pool=2") as server, server.client("acme") as client:
        for _ in range(3):
            support.wait_until(lambda: "sandbox_pooled_sandboxes 2.0" in client.get("/metrics").text)
            path = create(client, env={"A": "1"})
            assert client.get(path).json()["state"] == "open"
            assert run(client, path, "echo $A; ls -A . /tmp | grep used; touch used /tmp/used")["stdout"] == "1\n"
            client.delete(path)
    assert list(server.workspaces.iterdir()) == []


def test_a_port_on_the_apis_origin_is_for_programs(server, client, path):
    assert refusal(client.get(f"{path}/ports/3000/")) == (400, "port_closed")
    _start(client, path, ["python3", "-c", ECHO])
    answer = client.post(f"{path}/ports/3000/a%2Fb?c=d", content=bytes(1 << 20))
    target, headers, size = answer.json()
    assert (target, size, "authorization" in headers, list(answer.cookies)) == ("/a%2Fb?c=d", 1 << 20, False, [])
    assert answer.headers["content-security-policy"].startswith("sandbox")
    for header in ("Origin", "Sec-Fetch-Site"):
        assert refusal(client.get(f"{path}/ports/3000/", headers={header: "none"})) == (403, "foreign_origin")
    address = f"ws{server.url[4:]}{path}/ports/3000/"
    with connect(address, additional_headers={"Authorization": f"Bearer {_token(client)}"}, proxy=None) as socket:
        socket.send("hello")
        assert socket.recv(30) == "hello"
    with pytest.raises(InvalidStatus, match="401"):
        connect(address, proxy=None)


def test_a_browser_reaches_a_port_on_an_origin_of_its_own(server, client, path, tmp_path):
    _start(client, path, ["python3", "-c", ECHO])
    told = client.post(f"{path}/token").json()
    host, port = told["ports"].replace("PORT", "3000"), server.url.rpartition(":")[2]
    with server.client() as browser:
        browser.headers["Host"] = host
        assert browser.get("/readyz").status_code == 401
        assert browser.get(f"/?sandbox_token={_token(client)}").status_code == 401
        first = browser.get(f"{server.url}//elsewhere.test?a=1&sandbox_token={told['token']}")
        assert (first.headers["location"], "HttpOnly" in first.headers["set-cookie"]) == ("/elsewhere.test?a=1", True)
        browser.headers["Cookie"] = f"theirs=1; sandbox_token={told['token']}"
        page = browser.get("/v1/sandboxes", headers={"Origin": f"https://{host}"})
        assert (page.json()[1]["cookie"], page.headers.get_list("set-cookie")) == ("theirs=1", ["own=1"])
        for foreign in ({"Origin": "http://3000-other.ports.test"}, {"Sec-Fetch-Site": "same-site"}):
            assert refusal(browser.post("/", headers=foreign)) == (403, "foreign_origin")
        assert browser.get("/", headers={"Host": f"3000-{create(client)[-24:]}.ports.test"}).status_code == 404
    support.require_program("chromium")
    flags = ["--headless", "--no-sandbox", "--no-proxy-server", "--host-resolver-rules=MAP *.ports.test 127.0.0.1"]
    address = f"http://{host}:{port}/page?sandbox_token={told['token']}"
    shown = run_isolated(["chromium", *flags, f"--user-data-dir={tmp_path}", "--dump-dom", address], int(port))
    assert '["/page", ' in shown.stdout and told["token"] not in shown.stdout, shown


def test_a_remote_sandbox_keeps_its_tools_and_hooks_here(server, client):
    @tool
    async def count(path: str) -> ToolResult:
        """Counts a file's lines."""
        return ToolResult.of(str(box.workspace.read_text(path).count("\n")))

    options = {"token": _token(client), "tools": [count], "before_call": lambda call: call.tool != "glob"}
    with SyncSandbox.remote(server.url, keep=True, env={"A": "1"}, **options) as box:
        box.call("bash", {"command": "echo $A >a"})
        assert (box.call("count", {"path": "a"}).text, box.call("glob", {"pattern": "*"}).is_error) == ("1", True)
        job, snapshot = box.start("cat"), box.snapshot()
    own = client.post(f"/v1/sandboxes/{box.id}/token").json()["token"]
    with SyncSandbox.remote(server.url, token=own, id=box.id) as again:
        assert [(each.id, each.running) for each in again.jobs] == [(job.id, True)]
        with pytest.raises(DeniedError, match="tenant's token"):
            again.snapshot()
    with SyncSandbox.remote(server.url, token=_token(client), snapshot=snapshot) as fork:
        assert fork.workspace.read_text("a") == "1\n"
    assert [each["id"] for each in client.get("/v1/sandboxes").json()] == [box.id]
    for url, token, kind in ((server.url, "sbx_wrong", DeniedError), ("nowhere", "a", RequestError)):
        with pytest.raises(kind):
            SyncSandbox.remote(url, token=token).open()


def test_the_command_line_works_against_a_server(server, client, path):
    def cli(*arguments, **options):
        named = {"SANDBOX_URL": server.url, "SANDBOX_TOKEN": _token(client), "SANDBOX_ID": path[-24:]}
        return support.cli(*arguments, env=named | options.pop("env", {}), **options)

    assert cli("checkpoint").returncode == 0
    assert cli("run", "--", "cat >a; exit 3", input="one\n").returncode == 3
    assert cli("run", "--timeout=0.2", "--", "sleep 60").returncode == 124
    assert json.loads(cli("call", "--json", "glob", '{"pattern": "*"}').stdout)["details"]["matches"] == ["a"]
    assert cli("diff").stdout.endswith("+one\n")
    assert "Rolled back" in cli("rollback").stdout
    assert cli("run", "--env=A=1", "--", "echo $A; ls", env={"SANDBOX_ID": ""}).stdout == "1\n"
    assert "whose policy decides" in cli("run", "--allow-host=example.com", "--", "true").stderr
    assert len(client.get("/v1/sandboxes").json()) == 1

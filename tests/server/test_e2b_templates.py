"""Tenants' own templates. test_e2b.py tries their routes with other tenants' tokens."""

import subprocess
import sys
import tarfile

import pytest

from tests import support
from tests.server.e2b.isolation import run_program
from tests.server.serving import archive, member, serving


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    support.require("docker")
    options = ["--image", support.DEBIAN, "--policy=base=e2b", "--port-domain=ports.test", "--limit=tenant_sandboxes=1"]
    options += [f"--allow={each}" for each in ("templates", "root", "public-ports")]
    with serving(tmp_path_factory.mktemp("templates"), *options) as one:
        yield one


def _request(client):
    return client.post("/v3/templates", json={"name": "own"}).json()["buildID"]


def _failure(client, build, *steps):
    assert client.post(f"/v2/templates/own/builds/{build}", json={"steps": steps}).status_code == 202
    status = f"/templates/own/builds/{build}/status"
    support.wait_until(lambda: client.get(status).json()["status"] != "building", 60)
    return client.get(status).json()["reason"]["message"]


@pytest.mark.long
def test_the_sdk_builds_and_uses_one(builder, tmp_path):
    token = builder.token("sdk")
    run_program("building.py", int(builder.url.rpartition(":")[2]), token, tmp_path)
    with builder.client(token=token) as client:
        assert client.get("/v1/snapshots").json() == []


def test_the_operator_must_allow_them(client):
    answer = client.post("/v3/templates", json={"name": "own"})
    assert (answer.status_code, "--allow templates" in answer.json()["message"]) == (403, True)


def test_a_build_has_its_tenants_quota_and_its_policys_network(builder):
    with builder.client("limited") as client:
        interfaces = {
            "type": "RUN",
            "args": ["ls /sys/class/net/*/device /var/run/docker.sock; ls /sys/class/net; false"],
        }
        said = _failure(client, _request(client), interfaces)
        assert (said.count("No such file"), "eth0" in said, "lo" in said.split()) == (2, False, True), said
        only = client.post("/v2/sandboxes", json={}).json()["sandboxID"]
        assert "tenant_sandboxes" in _failure(client, _request(client))
        client.delete(f"/sandboxes/{only}")


def test_the_address_of_an_upload_takes_one_archive_which_is_checked(builder):
    with builder.client("sender") as client, builder.client("stranger") as stranger, builder.client() as anybody:
        build = _request(client)
        url = client.get("/templates/own/files/ab").json()["url"]
        outward = archive(member("a", tarfile.SYMTYPE, linkname="/etc"), ("a/passwd", b""))
        assert stranger.put(url, content=outward).status_code == 404
        assert anybody.put(url[:-8] + "0" * 8, content=outward).status_code == 401
        assert anybody.delete(url).status_code == 401
        assert [anybody.put(url, content=outward).status_code for _ in range(2)] == [200, 404]
        copy = {"type": "COPY", "args": ["a", "/a"], "filesHash": "ab"}
        assert "not sent" in _failure(stranger, _request(stranger), copy)
        assert "link" in _failure(client, build, copy)
        assert client.post(f"/v2/templates/own/builds/{build}", json={}).status_code == 409


@pytest.mark.long
def test_a_build_fails_and_leaves_no_sandbox_when_its_server_stops(tmp_path):
    support.require("docker")
    with serving(tmp_path, "--image", support.DEBIAN, "--policy=base=e2b", "--allow=templates") as server:
        key = server.token("tenant")
        with server.client(token=key) as client:
            build = _request(client)
            status = f"/templates/own/builds/{build}/status"
            endless = {"type": "RUN", "args": ["echo begun; sleep 600"]}
            client.post(f"/v2/templates/own/builds/{build}", json={"steps": [endless]})
            support.wait_until(lambda: "begun" in client.get(status).json()["logs"], 120)
        server.process.terminate()
        server.process.wait(60)
        server.start()
        with server.client(token=key) as client:
            assert "server stopped" in client.get(status).json()["reason"]["message"]
            assert client.get("/v2/sandboxes").json() == []


@pytest.mark.parametrize(
    "recipe",
    [
        {"fromImageRegistry": {"type": "registry"}},
        {"steps": [{"type": "RUN"}]},
        {"startCmd": "\0"},
        {"steps": [{"type": "ENV", "args": ["A"]}]},
        {"steps": [{"type": "MOUNT", "args": ["/"]}]},
    ],
)
def test_a_wrong_recipe_is_refused_before_anything_runs(builder, recipe):
    with builder.client("wrong") as client:
        assert client.post(f"/v2/templates/own/builds/{_request(client)}", json=recipe).status_code == 400
        assert client.post("/v3/templates", json={"name": "base"}).status_code == 400


@pytest.mark.long
def test_schemathesis_finds_no_server_error_where_templates_are_allowed(builder, tmp_path):
    with builder.client("fuzzed") as client:
        # This one uses up the quota, so no random step ever runs.
        only = client.post("/v2/sandboxes", json={"timeout": 3000}).json()["sandboxID"]
        known = {"sandbox_id": only, '"path.name"': "own", "build_id": _request(client)}
        lines = [f'{name} = "{value}"' for name, value in known.items()]
        (tmp_path / "schemathesis.toml").write_text("\n".join(["[parameters]", *lines]))
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{builder.url}/openapi.json", "--no-color"]
        command += ["-H", f"Authorization: {client.headers['authorization']}", "--checks=not_a_server_error"]
        command += ["--phases=coverage,fuzzing", "--max-examples=20", "--generation-deterministic"]
        command += ["--suppress-health-check=all", "--include-tag=e2b"]
        # The test of all routes has these. Here they would leave the others nothing to reach, or copy a disk each time.
        left_out = ("kill", "set_timeout", "pause", "fork", "take_snapshot", "delete_template")
        command += [f"--exclude-operation-id=e2b_{each}" for each in left_out]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        client.delete(f"/sandboxes/{only}")
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
    succeeded = {each["route"] for each in builder.events("request") if each["status"] < 300}
    assert {"e2b_start_build", "e2b_build_status", "e2b_set_network", "e2b_metrics"} <= succeeded

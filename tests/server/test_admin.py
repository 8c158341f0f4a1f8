"""The operator's routes, on a real server and a real engine."""

import csv
import io
import json
import os
import subprocess
import sys

import pytest

from sandbox._server.admin.billing import _cell
from tests import support
from tests.server.serving import create, refusal, run, running, serving

MIB = 1 << 20
BUSY = "while :; do :; done"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    support.require("docker")
    directory = tmp_path_factory.mktemp("admin")
    strict = directory / "strict.toml"
    strict.write_text('extends = "hosted"\nnetwork = ["allowed.test"]\ncommands.deny = ["shutdown"]\n')
    options = ["--image", support.DEBIAN, "--policy=hosted", f"--policy={strict}", "--limit=check_every=0.2"]
    options += ["--policy=base=e2b", "--allow=public-ports", "--port-domain=ports.test"]
    with serving(directory, *options) as one:
        yield one


@pytest.fixture
def admin(server):
    with server.admin() as opened:
        yield opened


def name_of(client):
    return client.get("/v1/tenant/tenants").json()[0]["name"]


def report(admin, path):
    return next(each for each in admin.get("/v1/admin/sandboxes").json() if each["id"] == path[-24:])


def usage_of(admin, path, amount):
    return sum(each[amount] for each in admin.get("/v1/admin/usage").json() if each["sandbox"] == path[-24:])


def wait_for_two_readings(admin, path):
    seen = set()
    support.wait_until(lambda: seen.add(report(admin, path)["measured"]) or len(seen) > 2, 60)


def test_the_operator_sees_a_runaway_and_stops_it(server, admin, client, path):
    fill = f"head -c {40 * MIB} /dev/zero"
    with running(client, path, f"{fill} >/tmp/in-memory; head -c {3 * MIB} /dev/zero >kept; {BUSY}") as events:
        support.wait_until(lambda: usage_of(admin, path, "cpu_seconds") > 1, 60)
        support.wait_until(lambda: (report(admin, path)["disk"] or 0) >= 3 * MIB, 60)
        seen = report(admin, path)
        assert (seen["tenant"], seen["state"]) == (name_of(client), "running")
        assert seen["cpu"] > 0
        assert 40 * MIB < seen["memory"] < 120 * MIB
        assert admin.get(f"/v1/admin/sandboxes/{path[-24:]}/readings").json()[-1]["memory"] > 40 * MIB

        assert admin.post(f"/v1/admin/sandboxes/{path[-24:]}/stop").status_code == 204
        assert list(events)[-1]["error"] == "stopped"
    assert (report(admin, path)["state"], report(admin, path)["cpu"]) == ("idle", None)
    after = client.post(f"{path}/run", json={"command": "ls . /tmp"})
    assert ("kept" in after.text, "in-memory" in after.text) == (True, False)
    assert "The operator stopped the sandbox" in after.headers["sandbox-notice"]
    assert server.events("sandbox stopped")[-1]["by"] == admin.headers["authorization"].split("_")[1]

    assert admin.delete(f"/v1/admin/sandboxes/{path[-24:]}").status_code == 204
    assert refusal(client.get(path)) == (404, "no_such_sandbox")
    assert usage_of(admin, path, "cpu_seconds") > 1


def test_a_stopped_tenant_runs_nothing_until_it_is_let_back(server, admin, client, path):
    tenant = f"/v1/admin/tenants/{name_of(client)}"
    own = {"Authorization": f"Bearer {client.post(f'{path}/token').json()['token']}"}
    with server.client("bystander") as other, running(client, path, "echo kept >file; sleep 600") as events:
        support.wait_until(lambda: client.get(f"{path}/files/file").is_success)
        assert admin.post(f"{tenant}/stop").status_code == 204
        assert list(events)[-1]["error"] == "tenant_stopped"
        assert refusal(client.get(path)) == refusal(client.get(path, headers=own)) == (403, "tenant_stopped")
        assert other.get("/v1/sandboxes").is_success
    assert report(admin, path)["state"] == "idle"
    assert admin.post(f"{tenant}/resume").status_code == 204
    assert run(client, path, "cat file")["stdout"] == "kept\n"
    assert refusal(admin.post("/v1/admin/tenants/nobody/stop")) == (404, "no_such_tenant")


def test_a_stopped_tenants_public_port_is_closed(server, admin, client):
    path, tenant = create(client, public_ports=[8000]), f"/v1/admin/tenants/{name_of(client)}"
    host = {"Host": f"8000-{path[-24:]}.ports.test"}
    with server.client() as nobody:
        admin.post(f"{tenant}/stop")
        assert refusal(nobody.get("/", headers=host)) == (403, "tenant_stopped")
        admin.post(f"{tenant}/resume")
        assert nobody.get("/", headers=host).status_code not in (401, 403)  # Nothing listens there.


@pytest.mark.long
def test_a_machine_is_measured_and_a_paused_one_gathers_no_running_time(admin, client):
    path = create(client, policy="base")
    run(client, path, f"head -c {5 * MIB} /dev/zero >/var/tmp/file")
    support.wait_until(lambda: (seen := report(admin, path))["memory"] and (seen["disk"] or 0) >= 5 * MIB, 60)
    assert client.post(f"{path}/pause").is_success
    wait_for_two_readings(admin, path)
    before = usage_of(admin, path, "running_seconds")
    wait_for_two_readings(admin, path)
    assert (report(admin, path)["state"], usage_of(admin, path, "running_seconds")) == ("paused", before)
    assert report(admin, path)["memory"]


def test_no_text_of_a_tenants_breaks_the_operators_list(admin, client, path):
    for name in ("../\ud800", "../\x1b[2J", "../" + "x" * 3000):
        body = json.dumps({"path": name})
        client.post(f"{path}/workspace/stat", content=body, headers={"Content-Type": "application/json"})
    client.get(f"{path}/content?name=../%ff")
    support.wait_until(lambda: "xxx" in admin.get("/v1/admin/events").text)
    assert all(each["message"].isprintable() for each in admin.get("/v1/admin/events").json())


def test_a_tenants_own_limits_replace_the_servers(server, admin, client, path):
    limits = f"/v1/admin/tenants/{name_of(client)}/limits"
    assert admin.patch(limits, json={"tenant_calls": 1}).status_code == 204
    assert client.get("/v1/tenant/tenants").json()[0]["own_limits"] == {"tenant_calls": 1}
    with running(client, path, "sleep 600") as events:
        assert refusal(client.get(path)) == (429, "too_many_calls")
        assert client.post(f"/v1/tenant/sandboxes/{path[-24:]}/stop").status_code == 204  # It is let through.
        assert list(events)[-1]["error"] == "stopped"
    assert admin.patch(limits, json={"tenant_calls": None}).status_code == 204
    assert client.get("/v1/tenant/tenants").json()[0]["limits"]["tenant_calls"] == 32
    for wrong in ({"lease": 1}, {"tenant_calls": -1}, {"tenant_calls": "1"}):
        assert refusal(admin.patch(limits, json=wrong)) == (400, "invalid_arguments")


def test_denials_are_listed_with_their_sandbox_and_request(admin, client):
    path = create(client, policy="strict")
    refused = client.post(f"{path}/run", json={"command": "shutdown"})
    client.post(f"{path}/tools/read_file", json={"path": "../outside"})
    run(client, path, ["bash", "-c", "exec 3<>/dev/tcp/forbidden.test/443"])

    def denials():
        listed = admin.get("/v1/admin/events", params={"kind": "denial", "tenant": name_of(client)}).json()
        return {each["code"]: each for each in listed if each["sandbox"] == path[-24:]}

    support.wait_until(lambda: {"command_denied", "host_denied", "outside_workspace"} <= denials().keys())
    assert denials()["command_denied"]["request"] == refused.headers["x-request-id"]
    assert "forbidden.test" in denials()["host_denied"]["message"]


def test_every_route_shows_a_tenant_only_its_own(server, admin, client, path):
    run(client, path, "true")
    client.get(f"{path}/files/..%2Foutside")  # a denial
    sandbox_id, tenant = path[-24:], name_of(client)
    for route in ("usage", "events"):
        support.wait_until(lambda route=route: sandbox_id in client.get(f"/v1/tenant/{route}").text)
    paths = client.get("/openapi.json").json()["paths"]
    routes = [(method, route) for route, item in paths.items() for method in item if "operator" in item[method]["tags"]]
    assert len(routes) > 15
    own_token = client.post(f"{path}/token").json()["token"]
    with server.client(f"stranger-{os.urandom(4).hex()}") as stranger, server.client(token=own_token) as itself:
        for method, route in routes:
            url = route.format(sandbox_id=sandbox_id, tenant=tenant, orphan_id="a") + f"?tenant={tenant}"
            assert itself.request(method, url).status_code == 403, route
            theirs = stranger.request(method, url)
            if route.startswith("/v1/admin/"):
                assert refusal(theirs) == refusal(client.request(method, url)) == (403, "not_an_admin"), route
            elif "{sandbox_id}" in route:
                assert refusal(theirs) == (404, "no_such_sandbox"), route
                assert client.request(method, url).is_success, route
            else:
                assert (theirs.status_code, sandbox_id in theirs.text, tenant in theirs.text) == (200, False, False)
        assert not any(each["running"] for each in stranger.get(f"/v1/tenant/load?tenant={tenant}").json())
        assert stranger.get(f"/v1/tenant/usage/totals?by=hour&tenant={tenant}").json() == []


def test_the_csv_has_the_records_and_nothing_that_a_spreadsheet_obeys(admin, client):
    metadata = {"+1+1": '",=cmd|x;=2+2\r\n@SUM(1)\t-3', "é": "ü"}
    path = create(client, metadata=metadata)
    run(client, path, "true")
    client.delete(path)  # It may well have lived between two rounds.
    support.wait_until(lambda: usage_of(admin, path, "running_seconds") > 0)
    text = admin.get("/v1/admin/usage", params={"format": "csv", "tenant": name_of(client)}).text
    row = list(csv.DictReader(io.StringIO(text)))[-1]
    assert (row["sandbox"], json.loads(row["metadata"])) == (path[-24:], metadata)
    for delimiter in ",;\t":
        cells = [cell for line in csv.reader(io.StringIO(text), delimiter=delimiter) for cell in line]
        assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]
    assert _cell("-policy") == "'-policy"
    assert admin.get("/v1/admin/usage", params={"until": "2001-01-01"}).json() == []


@pytest.mark.long
def test_schemathesis_finds_no_server_error_with_an_operators_token(admin, tmp_path, server):
    with server.client("fuzzed") as client:
        path = create(client)
    (tmp_path / "schemathesis.toml").write_text(
        f'[parameters]\nsandbox_id = "{path[-24:]}"\n"path.tenant" = "fuzzed"\n'
    )
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--no-color"]
    command += ["-H", f"Authorization: {admin.headers['authorization']}", "--checks=not_a_server_error"]
    command += ["--phases=coverage,fuzzing", "--max-examples=25", "--generation-deterministic"]
    command += [
        "--suppress-health-check=all",
        "--include-path-regex=^/v1/admin/",
        "--exclude-operation-id=delete_orphan",
    ]
    # The engine is shared, and with `force` the route left out here could remove what another test has made.
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
    succeeded = {each["route"] for each in server.events("request") if each["status"] < 300}
    assert {"report_usage", "change_tenant_limits", "stop_tenant", "delete_any_sandbox"} <= succeeded

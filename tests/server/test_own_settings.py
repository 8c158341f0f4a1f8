"""The settings of one sandbox, within the operator's ceiling."""

import http.server
import threading
from contextlib import contextmanager

import pytest

from tests import support
from tests.server.serving import create, refusal, run, serving


class _Greeter(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(204)
        self.end_headers()


@contextmanager
def _site():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Greeter) as site:
        threading.Thread(target=site.serve_forever, args=[0.05]).start()
        try:
            yield f"127.0.0.1:{site.server_port}"
        finally:
            site.shutdown()


@pytest.fixture(scope="module")
def sites():
    """The policy allows the first two."""
    with _site() as first, _site() as second, _site() as third:
        yield first, second, third


@pytest.fixture(scope="module")
def server(tmp_path_factory, sites):
    support.require("docker")
    directory = tmp_path_factory.mktemp("settings")
    (directory / "listed.toml").write_text(f'extends = "hosted"\nnetwork = {list(sites[:2])}')
    limits = ("memory=2GiB", "tenant_sandboxes=2", "tenant_paused=1", "paused_lifetime=10d")
    options = [f"--policy={directory}/listed.toml", "--allow=public-ports", "--port-domain=ports.test"]
    with serving(directory, "--image", support.DEBIAN, *options, *(f"--limit={each}" for each in limits)) as one:
        yield one


def test_network_rules_change_while_it_runs_and_never_widen_the_policy(client, sites):
    def reached():
        script = f"for site in {' '.join(sites)}; do curl -so /dev/null -w '%{{http_code}} ' $site; done"
        return [code == "204" for code in run(client, path, script)["stdout"].split()]

    path = create(client, network={"deny": ["0.0.0.0/0"], "allow": [sites[0], sites[2]]})
    assert reached() == [True, False, False]
    assert client.patch(path, json={"network": {"deny": [sites[0]]}}).json()["network"]["deny"] == [sites[0]]
    assert reached() == [False, True, False]
    for wrong in ("!a.test", "https://a.test", "", "::1%\0", "a." * 200 + "test"):
        assert refusal(client.patch(path, json={"network": {"allow": [wrong]}})) == (400, "invalid_arguments")
    own = {"Authorization": f"Bearer {client.post(f'{path}/token').json()['token']}"}
    assert refusal(client.patch(path, json={"network": {}}, headers=own)) == (403, "sandbox_token")
    client.patch(path, json={"network": {}})
    assert reached() == [True, True, False]


def test_a_size_holds_up_to_the_ceiling(client):
    for wanted in ({"memory": 3 << 30}, {"cpus": 1.5}, {"disk": 5 << 30}):
        assert refusal(client.post("/v1/sandboxes", json=wanted)) == (400, "above_the_ceiling")
    assert refusal(client.post("/v1/sandboxes", json={"memory": 1})) == (400, "invalid_arguments")
    path = create(client, memory=128 << 20, cpus=0.5, disk=1 << 20)
    assert run(client, path, "python3 -c 'b\"1\" * (200 << 20)'")["exit_code"] == 137
    assert refusal(client.put(f"{path}/files/big", content=bytes(2 << 20))) == (413, "workspace_full")
    fork = client.post(f"{path}/fork", json={"memory": 2 << 30}).json()
    assert (fork["cpus"], fork["memory"], fork["disk"]) == (0.5, 2 << 30, 1 << 20)


def test_only_a_public_port_needs_no_token(server, client):
    path = create(client, public_ports=[3000])
    client.post(f"{path}/jobs", json={"command": "python3 -m http.server 3000"})
    with server.client() as visitor:

        def status(port):
            return visitor.get("/", headers={"Host": f"{port}-{path[-24:]}.ports.test"}).status_code

        support.wait_until(lambda: status(3000) == 200)
        assert status(3001) == 401
        client.patch(path, json={"public_ports": True})
        assert [status(port) for port in (3001, 49983, 49999)] == [400, 401, 401]
        assert visitor.get(path).status_code == 401
        client.patch(path, json={"public_ports": False})
        assert status(3000) == 401


def test_paused_sandboxes_have_a_quota_and_a_lifetime_of_their_own(client):
    first, second = create(client), create(client, resumes_on_use=True)
    running_until = client.get(first).json()["expires"]
    assert client.post(f"{first}/pause").json()["expires"] > running_until
    assert refusal(client.post(f"{first}/run", json={"command": "true"})) == (409, "paused")
    assert "tenant_paused" in client.post(f"{second}/pause").json()["message"]
    third = create(client)
    assert "tenant_sandboxes" in client.post(f"{first}/resume").json()["message"]
    client.delete(third)
    assert client.post(f"{first}/resume", json={"lifetime": 60}).json()["expires"] < running_until
    assert client.post(f"{second}/pause").json()["state"] == "paused"
    assert client.put(f"{second}/files/a", content=b"1").is_success
    assert client.get(second).json()["state"] == "open"

"""Faults that a real API server does not give on demand."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from sandbox import BackendError
from sandbox._backends.kubernetes import cluster as module

POD = {"metadata": {"name": "pod", "resourceVersion": "1"}}


@pytest.fixture
def api(tmp_path, monkeypatch):
    """`answer(path)` gives a status and a body. Time passes only while the client sleeps."""
    api = SimpleNamespace(requests=0, now=0.0, headers={})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            api.requests += 1
            status, body = api.answer(self.path)
            self.send_response(status)
            for name, value in api.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode() + b"\n")

        do_POST = do_GET

    def sleep(seconds):
        api.now += seconds

    monkeypatch.setattr(module, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: api.now))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        config = {
            "clusters": [{"name": "x", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "contexts": [{"name": "x", "context": {"cluster": "x"}}],
            "current-context": "x",
        }
        (tmp_path / "config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        api.cluster = module.Cluster(None)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield api
        server.shutdown()
        thread.join()


def create(api):
    return api.cluster.call("create the pod", "POST", api.cluster.pods, POD)


def test_a_conflict_over_the_quota_is_tried_again(api):
    api.answer = lambda path: (409, {"reason": "Conflict"}) if api.requests <= 3 else (201, POD)
    assert (create(api), api.requests) == (POD, 4)


@pytest.mark.parametrize(("reason", "requests"), [("Conflict", 9), ("AlreadyExists", 1)])
def test_a_lasting_conflict_is_an_error(api, reason, requests):
    api.answer = lambda path: (409, {"reason": reason, "message": "the cluster's words"})
    with pytest.raises(BackendError, match="the cluster's words"):
        create(api)
    assert api.requests == requests


@pytest.mark.parametrize(("asked", "seconds"), [("7", 14), ("soon", 0), (None, 0)])
def test_a_throttled_creation_waits_as_it_is_told(api, asked, seconds):
    api.headers = {"Retry-After": asked} if asked else {}
    api.answer = lambda path: (429, {"reason": "TooManyRequests"}) if api.requests <= 2 else (201, POD)
    assert (create(api), api.requests) == (POD, 3)
    assert seconds < api.now < seconds + 1


@pytest.mark.parametrize(("asked", "requests"), [("1", 9), ("3600", 1)])
def test_throttling_is_not_waited_out_for_ever(api, asked, requests):
    api.headers, api.answer = {"Retry-After": asked}, lambda path: (429, {"message": "too many requests"})
    with pytest.raises(BackendError, match="overloaded"):
        create(api)
    assert api.requests == requests


def test_an_expired_watch_is_renewed_ever_more_slowly(api):
    expired = {"type": "ERROR", "object": {"code": 410, "reason": "Expired"}}
    api.answer = lambda path: (200, expired if "watch=1" in path else POD)
    assert all(pod == POD for pod in api.cluster.follow("pod", 3))
    assert 4 < api.requests < 20
    assert api.now == pytest.approx(3, abs=0.05)

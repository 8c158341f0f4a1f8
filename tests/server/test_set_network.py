"""`set_network` through a server: within the operator's list, and for as long as the sandbox exists."""

import http.server
import threading
from contextlib import contextmanager

import pytest

from sandbox import DeniedError, SandboxPolicy, SyncSandbox
from sandbox._base.results import notices_with
from sandbox._server.narrowing import rules_for
from sandbox._server.problems import Refusal
from tests import support
from tests.server.serving import serving


@contextmanager
def listening():
    """Yields the address of a server that answers 501 to everything."""
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def reached(box, *addresses):
    curl = "curl -s -o /dev/null -w '%{http_code}' --noproxy '' -x $HTTP_PROXY http://"
    return [box.run(curl + address).stdout == "501" for address in addresses]


def test_a_tenant_narrows_and_widens_within_the_policy(tmp_path):
    with listening() as first, listening() as second, listening() as other:
        policy = support.policy_file(tmp_path, "docker", network=[first, second])
        options = ["--allow-uncontained", f"--policy={policy}", "--limit=idle=1", "--limit=check_every=0.2"]
        with serving(tmp_path, *options) as server, server.client(token=(token := server.token("one"))) as client:
            with SyncSandbox.remote(server.url, token=token, keep=True) as box:
                box.set_network([first])
                assert reached(box, first, second) == [True, False]
                with pytest.raises(DeniedError, match="not within"):
                    box.set_network([other])
            support.wait_until(lambda: client.get(f"/v1/sandboxes/{box.id}").json()["state"] == "idle")

            with SyncSandbox.remote(server.url, token=token, id=box.id) as box:
                assert box.policy.network == (first,)
                assert reached(box, first, second) == [True, False]
                box.set_network([])
                assert reached(box, first) == [False]
                box.set_network([first, second])
                assert reached(box, first, second, other) == [True, True, False]
                denial = notices_with("host_denied", box.notices)[-1]
                assert denial.details == {"destination": other}
                assert f'"{other}" in the policy' in denial
                assert "sandbox allow" not in denial and "--allow-host" not in denial
                (hint,) = box.hints(box.run("echo could not resolve host >&2"))
                assert "`network`" in hint and "--allow-host" not in hint


def test_what_lies_within_a_list():
    policy = SandboxPolicy(network=["*.example.com", "a.test:22", "10.1.0.0/16:5432"])
    within = ["a.example.com", "A.example.com:443", "*.b.example.com", "a.test:22", "10.1.2.3:5432"]
    assert rules_for(within, policy).allow == within
    for outside in ("example.com", "*", "a.example.com:22", "a.test", "10.0.0.0/8:5432", "[::1]:5432", ""):
        with pytest.raises(Refusal, match="not within"):
            rules_for([outside], policy)
    with pytest.raises(Refusal, match="denials"):
        rules_for(["a.example.com"], SandboxPolicy(network=["*.example.com", "!b.example.com"]))

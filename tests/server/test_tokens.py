"""The kinds of token that `sandbox token create` makes."""

import re

import pytest

from tests import support
from tests.server.serving import create, refusal


def new_token(server, *arguments):
    done = support.cli("token", "create", *arguments, env=server.environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_token_for_e2b_has_the_form_of_its_keys_and_is_revoked_like_any(server):
    token = new_token(server, "--e2b", "mover")
    assert re.fullmatch(r"e2b_[0-9a-f]+", token)
    with server.client() as client:
        assert client.get("/v2/sandboxes", headers={"X-API-Key": token}).json() == []
        assert support.cli("token", "revoke", token[4:16], env=server.environment).returncode == 0
        assert client.get("/v2/sandboxes", headers={"X-API-Key": token}).status_code == 401


def test_an_operators_token_opens_no_sandbox_and_makes_none(server, client):
    path = create(client)
    client.put(f"{path}/files/a", content=b"private")
    inside = {"E2b-Sandbox-Id": path.rpartition("/")[2]}
    with server.client(token=new_token(server, "--admin")) as admin:
        assert admin.get("/metrics").is_success
        assert refusal(admin.get(f"{path}/files/a")) == refusal(admin.post("/v1/sandboxes")) == (403, "admin_token")
        assert admin.get("/v2/sandboxes").status_code == 403
        assert admin.get("/files?path=a", headers=inside).status_code == 403
        assert admin.get("/v1/admin/usage", headers=inside | {"E2b-Sandbox-Port": "80"}).status_code == 403
    assert refusal(client.get("/v1/admin/usage")) == (403, "not_an_admin")


@pytest.mark.parametrize("arguments", [(), ("--admin", "acme"), ("(admin)",)])
def test_a_token_is_for_a_tenant_or_for_an_operator(arguments):
    done = support.cli("token", "create", *arguments)
    assert (done.returncode != 0, done.stdout, "tenant" in done.stderr) == (True, "", True)

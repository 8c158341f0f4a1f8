"""The console, in a real Chromium. Its pictures stay in the test's directory."""

import pytest

from tests import support
from tests.server.console.scene import browse, scene, start, token_of

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.mark.slow
def test_an_operator_finds_a_runaway_among_200_sandboxes_and_stops_it(tmp_path):
    with scene(tmp_path, "--limit=check_every=1") as made, made.server.admin() as admin:
        owner, runaway = made.clients["globex"], made.runaway
        assert owner.patch(runaway, json={"metadata": {"note": MARKUP}}).is_success
        assert owner.get(f"{runaway}/content", params={"name": f"../{MARKUP}"}).status_code == 403
        start(owner, runaway, "while :; do :; done")
        readings = f"/v1/admin/sandboxes/{runaway[-24:]}/readings"
        support.wait_until(lambda: sum(each["cpu"] is not None for each in admin.get(readings).json()) > 1, 60)
        tokens = {"admin": token_of(admin), "tenant": token_of(made.clients["umbrella"])}

        browse("visit.py", made.server, runaway=runaway[-24:], markup=MARKUP, directory=str(tmp_path), **tokens)

        assert [each["sandbox"] for each in made.server.events("sandbox stopped")] == [runaway[-24:]]
        assert owner.get(runaway).json()["state"] == "idle"
        assert admin.get("/v1/admin/tenants").json()[0]["own_limits"] == {"tenant_snapshots": 3}


def test_only_the_consoles_own_files_are_served_without_a_token(server):
    with server.client() as nobody:
        page = nobody.get("/console/", follow_redirects=True)
        assert (page.status_code, page.url.path) == (200, "/console")
        assert "default-src 'none'" in page.headers["content-security-policy"]
        assert nobody.get("/console/absent.js").status_code == 404
        for path in ("/console/__init__.py", "/console/..%2Froles.py", "/consoles"):
            assert nobody.get(path).status_code == 401

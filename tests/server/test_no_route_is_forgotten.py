"""Three tests try routes with other tenants' tokens, and each finds its own in the schema. This one finds the rest."""

from unittest import mock

from fastapi.routing import iter_route_contexts

from sandbox._server.app import create_app
from sandbox._server.settings import Limits
from tests.server.test_e2b import INSIDE

# Before you add a route here, test it with another tenant's token.
_TRIED_BY_NAME = {
    # These hold nothing of a tenant's.
    *(f"GET {path}" for path in ("/healthz", "/readyz", "/metrics", "/openapi.json", "/v1/policies", "/v1/whoami")),
    *("HEAD /openapi.json", "GET /console", "GET /console/", "GET /console/{name}"),
    # test_routes.py
    *("GET /v1/sandboxes", "WEBSOCKET /v1/sandboxes/{sandbox_id}/process"),
    "WEBSOCKET /v1/sandboxes/{sandbox_id}/tunnels/{port}",
    # test_hosting.py
    *("POST /v1/sandboxes", "GET /v1/snapshots", "DELETE /v1/snapshots/{snapshot_id}"),
    # test_e2b.py
    *("POST /sandboxes", "POST /sandboxes/{sandbox_id}/connect"),
}


def test_every_route_is_tried_with_another_tenants_token():
    app = create_app(mock.Mock(**{"settings.limits": Limits()}), mock.Mock(), mock.Mock())
    served = {
        f"{method} {route.path_format}"
        for route in iter_route_contexts(app.routes)
        for method in route.methods or ["WEBSOCKET"]
    }
    found_in_the_schema = {
        f"{method.upper()} {path}"
        for path, item in app.openapi()["paths"].items()
        for method, operation in item.items()
        if path.startswith("/v1/sandboxes/{sandbox_id}") or operation["tags"] in (["e2b"], ["operator"])
    }
    assert served - found_in_the_schema == _TRIED_BY_NAME

    (gate,) = app.user_middleware
    assert {route.path for route in gate.args[0].routes} == {path for _, path in INSIDE}

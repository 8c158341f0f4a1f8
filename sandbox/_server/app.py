"""The HTTP application: the routes behind the gate."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Router

from .._base.places import APPLICATION
from .admin import routing
from .admin.monitor import Monitor
from .e2b import control, filesystem, processes, templates, transfers, watching
from .e2b.builds import Builds
from .fleet import Fleet
from .gate import Gate, refusing
from .problems import Problem, Refusal, as_refusal, invalid, not_held, shutting_down
from .routes import calls, files, history, jobs, mcp, sandboxes, snapshots, sockets
from .telemetry import Metrics


def create_app(fleet: Fleet, metrics: Metrics, monitor: Monitor) -> FastAPI:
    problem: dict[str, Any] = {"model": Problem}
    handlers: dict[Any, Any] = {HTTPException: _refused, RequestValidationError: _invalid}
    app = FastAPI(
        title=APPLICATION,
        version=version(APPLICATION),
        docs_url=None,  # those pages load scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": problem, 503: problem},
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=handlers,
    )
    app.state.fleet, app.state.mcp = fleet, mcp.mcp_transport(fleet.settings.limits)
    for routes in (calls, sandboxes, files, jobs, sockets, history, snapshots, mcp):  # the busiest is matched first
        app.include_router(routes.router, prefix="/v1")
    app.include_router(control.router)
    app.include_router(templates.router)
    app.state.builds = Builds(fleet)
    app.state.monitor = monitor
    routing.add_routes(app)
    # E2B's routes inside a sandbox. A header says which one.
    envd = Router([*processes.routes, *filesystem.routes, *transfers.routes, *watching.routes], redirect_slashes=False)
    app.add_middleware(Gate, envd, fleet, metrics, monitor)

    @app.get("/healthz", tags=["operations"], openapi_extra={"security": []})
    async def health() -> dict[str, str]:
        """The process answers."""
        return {"status": "ok"}

    @app.get("/readyz", tags=["operations"], openapi_extra={"security": []})
    async def readiness() -> dict[str, str]:
        """A command has run under every policy, and the server is not shutting down."""
        if fleet.is_draining:
            raise shutting_down()
        if not fleet.lease.holds:
            raise not_held()
        if not fleet.is_ready:
            raise Refusal(503, "not_ready", "The server is starting, or cannot run commands. Its log has the cause.")
        return {"status": "ready"}

    @app.get("/metrics", tags=["operations"], response_class=Response)
    async def read_metrics() -> Response:
        """In the text format of Prometheus."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    schema = app.openapi()  # kept by FastAPI; the gate does the checking
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"token": []}]
    return app


async def _refused(request: Request, error: HTTPException) -> Response:
    if error.status_code == 404 and not isinstance(error, Refusal):
        error.detail = f"There is no route {request.scope['path'][:200]!r}"
    return refusing(request.scope, as_refusal(error))


async def _invalid(request: Request, error: RequestValidationError) -> Response:
    if isinstance(error.body, bytes):
        return refusing(request.scope, Refusal(415, "not_json", "Send the body with 'Content-Type: application/json'."))
    mistakes = [f"{'.'.join(map(str, each['loc']))[:100]}: {each['msg']}" for each in error.errors()[:5]]
    return refusing(request.scope, invalid(f"{'; '.join(mistakes)}. /openapi.json describes the routes."))

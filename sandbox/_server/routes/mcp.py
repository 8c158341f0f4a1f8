"""Each sandbox as a streamable-HTTP MCP endpoint."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, Request, Response
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import Receive, Scope, Send

from ... import Sandbox, SandboxError
from ..._mcp.server import Context, build_server
from ..hosted import Hosted
from ..problems import Refusal
from ..settings import Limits
from .common import SANDBOX, Owned, fleet_of

router = APIRouter(prefix=SANDBOX, tags=["calls"])


def mcp_transport(limits: Limits) -> StreamableHTTPSessionManager:
    """Stateless: with no session to take over or to lose in a restart, each request stands on its own token."""
    return StreamableHTTPSessionManager(build_server(_lease), stateless=True, max_request_body_size=limits.body)


@asynccontextmanager
async def _lease(context: Context) -> AsyncIterator[Sandbox]:
    assert context.request is not None
    hosted: Hosted = context.request.scope["hosted"]
    try:
        async with hosted.call() as box:
            if context.method == "tools/call" and context.params:
                await hosted.admit_tool(box, context.params["name"])
            yield box
    except Refusal as refusal:
        raise SandboxError(refusal.detail, code=refusal.code) from None


class _HandedOver(Response):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await scope["app"].state.mcp.handle_request(scope, receive, send)


@router.post("/mcp", response_class=Response)
async def speak_mcp(request: Request, hosted: Owned) -> Response:
    """The sandbox's tools, for an MCP client that sends the same bearer token."""
    # Only the operator's list will do: after DNS rebinding, a foreign page's origin matches the Host header.
    if not set(request.headers.getlist("origin")) <= fleet_of(request).settings.origins:
        raise Refusal(403, "foreign_origin", "This Origin may not use MCP. The operator can pass --allow-origin.")
    return _HandedOver()

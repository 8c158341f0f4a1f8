"""What a request is addressed to, and with which token, as far as its head shows."""

import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import parse_qs

from starlette.datastructures import Headers
from starlette.requests import cookie_parser
from starlette.types import Scope

from .problems import invalid
from .store.tokens import SANDBOX_PREFIX

ENVD_PORT = 49983  # where E2B's SDKs expect its daemon
TICKET = "sandbox_token"  # in a browser's first address, and from then on its cookie
UPLOADS = "/templates/uploads/"  # where the files of a template's build are sent
TOKEN_HEADERS = ("x-access-token", "e2b-traffic-access-token", "x-api-key")
_OWN = re.compile(r"/v1/sandboxes/([^/]+)(/ports/([0-9]{1,5})(?=/)|/tunnels/|/process$)?")
_E2B = re.compile(r"(?:/v[23])?/(?:sandboxes(?:/([^/]+))?|snapshots|templates|volumes|secrets)(?=/|$)")
_ENVD_STREAM = re.compile(r"/process\.Process/(Start|Connect)|/filesystem\.Filesystem/WatchDir")
# A tenant at its limit of calls can still delete the sandbox that holds them.
_UNCOUNTED = re.compile(r"DELETE (/v1)?/sandboxes/\w+|GET /metrics")


@dataclass(frozen=True)
class Target:
    front: Literal["own", "e2b", "envd", "port"]
    token: str
    sandbox_id: str | None = None
    counted_as: Literal["calls", "connections"] | None = "calls"
    body: Literal["json", "raw", "upload"] = "json"
    port: int = 0
    skipped: int = 0  # segments of the path that are not the port's own
    is_own_origin: bool = False  # of a port, so browsers may come


def target_of(scope: Scope, headers: Headers, port_domain: str | None) -> Target:
    path, method = scope["path"], scope.get("method", "GET")
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    bearer = bearer.strip() if scheme.lower() == "bearer" else ""
    named = next(filter(None, map(headers.get, TOKEN_HEADERS)), "").strip()
    if place := port_host(headers, port_domain):
        tickets = [*ticket_in(scope), cookie_parser(headers.get("cookie", "")).get(TICKET, ""), bearer]
        token = named or next((each for each in tickets if each.startswith(SANDBOX_PREFIX)), "")
        return _inside(scope, token, *place, is_own_origin=True)
    if sandbox_id := headers.get("e2b-sandbox-id"):
        port = headers.get("e2b-sandbox-port", str(ENVD_PORT))
        if not re.fullmatch(r"[0-9]{1,5}", port):
            raise invalid("E2b-Sandbox-Port is a number from 1 to 65535.")
        return _inside(scope, named or bearer, sandbox_id, int(port), is_own_origin=False)
    if path == "/files":  # A signed address need not name its sandbox.
        return Target("envd", "", body="upload")
    counted: Literal["calls"] | None = None if _UNCOUNTED.fullmatch(f"{method} {path}") else "calls"
    if found := _E2B.match(path):
        return Target("e2b", named or bearer, found[1], counted, "upload" if path.startswith(UPLOADS) else "json")
    if (found := _OWN.match(path)) and found[3]:
        return Target("port", bearer, found[1], "connections", "upload", int(found[3]), 5)
    lasting: Literal["connections"] | None = "connections" if found and found[2] == "/tunnels/" else None
    return Target("own", bearer, found and found[1], lasting or counted, "upload" if method == "PUT" else "json")


def _inside(scope: Scope, token: str, sandbox_id: str, port: int, *, is_own_origin: bool) -> Target:
    if port != ENVD_PORT:
        return Target("port", token, sandbox_id, "connections", "upload", port, 0, is_own_origin)
    counted: Literal["calls", "connections"] = "connections" if _ENVD_STREAM.fullmatch(scope["path"]) else "calls"
    return Target("envd", token, sandbox_id, counted, "upload" if scope["path"] == "/files" else "raw")


def port_host(headers: Headers, port_domain: str | None) -> tuple[str, int] | None:
    """The sandbox and the port that the Host header names."""
    if port_domain:
        first, _, domain = headers.get("host", "").lower().partition(":")[0].partition(".")
        if domain == port_domain.partition(":")[0] and (found := re.fullmatch(r"([0-9]{1,5})-(\w+)", first, re.ASCII)):
            return found[2], int(found[1])
    return None


def ticket_in(scope: Scope) -> list[str]:
    return parse_qs(scope["query_string"].decode("latin-1")).get(TICKET, [])[:1]

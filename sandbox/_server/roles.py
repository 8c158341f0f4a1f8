"""Which routes are the operator's. An operator's token passes to those alone, so it opens no tenant's files."""

import re

from starlette.types import Scope

from .problems import Refusal
from .store.tokens import Caller
from .targets import Target

ADMIN_PREFIX = "/v1/admin"
TENANT_PREFIX = "/v1/tenant"  # the operator's reports, narrowed to the caller
_FOR_ANY_TOKEN = ("/metrics", "/openapi.json", "/v1/whoami")
_ENDING = re.compile(r"(?:POST /v1/(?:admin|tenant)/sandboxes/([^/]+)/stop|DELETE /v1/admin/sandboxes/([^/]+))")


def require_role(caller: Caller, target: Target, path: str) -> None:
    if caller.is_stopped:
        raise tenant_stopped()
    # With a sandbox's host name or header, the same path leads to a server inside that sandbox.
    is_own = target.front == "own"
    if is_own and path in _FOR_ANY_TOKEN:
        return
    is_admin_route = is_own and path.startswith(f"{ADMIN_PREFIX}/")
    if caller.is_admin and not is_admin_route:
        problem = f"An operator's token opens no sandbox, and works only under {ADMIN_PREFIX}. Use a tenant's token."
        raise Refusal(403, "admin_token", problem)
    if is_admin_route and not caller.is_admin:
        raise Refusal(403, "not_an_admin", "This needs an operator's token, from `sandbox token create --admin`.")


def sandbox_to_end(target: Target, scope: Scope) -> str | None:
    """The sandbox that this request would stop or delete. Only the replica that holds it can do that."""
    found = _ENDING.fullmatch(f"{scope.get('method')} {scope['path']}")
    if found and target.front == "own":
        return found[1] or found[2]
    return None


def tenant_stopped() -> Refusal:
    return Refusal(403, "tenant_stopped", "The operator has stopped this tenant. Its files are kept; ask the operator.")

"""Which routes are the operator's. An operator's token passes to those alone, so it opens no tenant's files."""

from .problems import Refusal
from .store.tokens import Caller
from .targets import Target

ADMIN_PREFIX = "/v1/admin"
_FOR_ANY_TOKEN = ("/metrics", "/openapi.json")


def require_role(caller: Caller, target: Target, path: str) -> None:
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

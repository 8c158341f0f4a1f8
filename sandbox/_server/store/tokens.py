"""Who may call: the tokens of operators, of tenants, and of single sandboxes. Only digests are stored."""

import hashlib
import hmac
import re
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, func, insert, null, select, update

from ... import RequestError
from .database import Database
from .tables import sandbox_tokens, tenants, tokens

SANDBOX_PREFIX = "sbs_"
# An operator's token has this in place of a tenant. No tenant can have the name, so the token owns no sandbox.
ADMIN = "(admin)"
TENANT_NAME = r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}"
_IS_LIVE = tokens.c.revoked.is_(None)
_CALLERS = (
    select(tokens.c.tenant, tokens.c.id, tenants.c.stopped, tenants.c.limits)
    .select_from(tokens.outerjoin(tenants, tenants.c.name == tokens.c.tenant))
    .where(_IS_LIVE)
)
_OF_A_TENANT = _CALLERS.add_columns(null().label("sandbox")).where(tokens.c.digest == bindparam("digest"))
_OF_A_SANDBOX = _CALLERS.add_columns(sandbox_tokens.c.sandbox).where(
    sandbox_tokens.c.parent == tokens.c.id, sandbox_tokens.c.digest == bindparam("digest")
)


class Token(NamedTuple):
    id: str
    tenant: str
    created: float
    revoked: float | None


class Caller(NamedTuple):
    tenant: str
    token_id: str
    sandbox: str | None  # the only one that it opens
    token: str
    is_stopped: bool = False  # the tenant, by the operator
    limits: dict[str, int] | None = None  # the tenant's, where they differ from the server's

    @property
    def is_admin(self) -> bool:
        return self.tenant == ADMIN


class Tokens:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, tenant: str, *, for_e2b: bool = False) -> str:
        if not re.fullmatch(TENANT_NAME, tenant):
            raise RequestError(f"{tenant[:80]!r} cannot name a tenant. Use 1 to 64 letters, digits and '_.@-'.")
        with self._database.connected() as connection:
            return _add(connection, tenant, for_e2b=for_e2b)

    def create_admin(self) -> str:
        with self._database.connected() as connection:
            return _add(connection, ADMIN)

    def create_first(self, keep: Callable[[str], None]) -> None:
        """Unless there has ever been one. If `keep` fails, there still has not."""
        with self._database.alone() as connection:
            if connection.execute(select(tokens.c.id)).first() is None:
                keep(_add(connection, "default"))

    def all(self) -> list[Token]:
        with self._database.connected() as connection:
            query = select(*tokens.c[Token._fields]).order_by(tokens.c.created)
            return [Token(*row) for row in connection.execute(query)]

    def revoke(self, token_id: str) -> None:
        if token_id not in [token.id for token in self.all()]:
            raise RequestError("No token has that id. `sandbox token list` shows them.")
        with self._database.connected() as connection:
            when = func.coalesce(tokens.c.revoked, time.time())
            connection.execute(update(tokens).where(tokens.c.id == token_id).values(revoked=when))

    def caller(self, token: str) -> Caller | None:
        query = _OF_A_SANDBOX if token.startswith(SANDBOX_PREFIX) else _OF_A_TENANT
        with self._database.connected() as connection:
            row = connection.execute(query, {"digest": _digest(token)}).first()
        return Caller(row.tenant, row.id, row.sandbox, token, row.stopped is not None, row.limits) if row else None

    def holder(self, token_id: str) -> Caller | None:
        """For a request that has shown in another way that it speaks for this token."""
        with self._database.connected() as connection:
            row = connection.execute(_CALLERS.where(tokens.c.id == token_id)).first()
        return Caller(row.tenant, row.id, None, "", row.stopped is not None, row.limits) if row else None

    def caller_without_token(self, tenant: str, sandbox_id: str | None) -> Caller:
        """Whoever a tenant has let into a sandbox comes under that tenant's limits, and is stopped with it."""
        with self._database.connected() as connection:
            row = connection.execute(select(tenants).filter_by(name=tenant)).first()
        if row is None:
            return Caller(tenant, "", sandbox_id, "")
        return Caller(tenant, "", sandbox_id, "", row.stopped is not None, row.limits)

    def for_sandbox(self, caller: Caller, sandbox_id: str) -> str:
        """Derived from the caller's, so that asking again gives the same one."""
        token = sandbox_token(caller.token, sandbox_id)
        row = {"digest": _digest(token), "sandbox": sandbox_id, "parent": caller.token_id}
        with self._database.alone() as connection:
            if connection.execute(select(sandbox_tokens).filter_by(digest=row["digest"])).first() is None:
                connection.execute(insert(sandbox_tokens), row)
        return token


def sandbox_token(secret: str, sandbox_id: str) -> str:
    return f"{SANDBOX_PREFIX}{sandbox_id}_{hmac.digest(secret.encode(), sandbox_id.encode(), 'sha256').hex()}"


def _add(connection: Connection, tenant: str, *, for_e2b: bool = False) -> str:
    name, secret = secrets.token_hex(6), secrets.token_hex(32)
    token = f"sbx_{name}_{secret}"
    if for_e2b:  # Some of E2B's SDKs send no key that has another form.
        token = f"e2b_{name}{secret}"
    connection.execute(insert(tokens), {"id": name, "tenant": tenant, "created": time.time(), "digest": _digest(token)})
    return token


def _digest(token: str) -> bytes:
    """256 random bits cannot be guessed, so they need neither salt nor a slow hash."""
    return hashlib.sha256(token.encode()).digest()

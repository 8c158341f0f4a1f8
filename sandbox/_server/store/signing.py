"""What the server makes from its key for E2B's protocol. It all blocks.

Checking a signed address needs the sandbox's token itself, of which only a digest is stored. So the tokens that E2B's
routes give out are derived from the key, which lies outside the database, and can be worked out again.
"""

import base64
from collections.abc import Iterator

from sqlalchemy import select

from ... import BackendError
from ..problems import log
from .database import Database
from .sealing import Key
from .tables import sandbox_tokens
from .tokens import Caller, Tokens, sandbox_token


class Signing:
    def __init__(self, database: Database, key: Key, tokens: Tokens) -> None:
        self._database = database
        self._key = key
        self._tokens = tokens

    def _secret(self, token_id: str) -> str:
        return self._key.derive(f"tokens of sandboxes, under {token_id}").hex()

    def token(self, caller: Caller, sandbox_id: str) -> str:
        """It ends when the caller's is revoked."""
        return self._tokens.for_sandbox(caller._replace(token=self._secret(caller.token_id)), sandbox_id)

    def tokens(self, sandbox_id: str | None) -> Iterator[tuple[str, str]]:
        """Each sandbox with each token that it may have been given. Iterating needs no database."""
        query = select(sandbox_tokens.c.sandbox, sandbox_tokens.c.parent).distinct()
        if sandbox_id is not None:
            query = query.filter_by(sandbox=sandbox_id if sandbox_id.isalnum() else "")
        with self._database.connected() as connection:
            rows = connection.execute(query).all()
        return ((sandbox, sandbox_token(self._secret(parent), sandbox)) for sandbox, parent in rows)

    def seal(self, tenant: str, variables: dict[str, str]) -> str:
        """The variables of a snapshot, as text that only this tenant's sandboxes can be given."""
        return base64.b64encode(self._key.seal(f"of {tenant}", variables) or b"").decode()

    def unseal(self, tenant: str, sealed: str) -> dict[str, str]:
        """The operator may have given up a lost key. The snapshot then serves without its variables."""
        try:
            return variables_of_snapshot(self._key, tenant, sealed)
        except BackendError:
            log.warning("variables lost", extra={"tenant": tenant, "reason": "A snapshot's have another key."})
            return {}


def variables_of_snapshot(key: Key, tenant: str, sealed: str) -> dict[str, str]:
    return key.unseal(f"of {tenant}", base64.b64decode(sealed) or None)

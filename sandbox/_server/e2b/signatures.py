"""Addresses that stand in for a token, each for one purpose.

The SDKs sign an address by themselves: they hash the path, "read" or "write", the user and any expiry with the
sandbox's token. Such an address need not name the sandbox, so each sandbox's token is tried. The request then goes on
as if it had carried that token, and so ends with it. Only the route for files is ever reached in this way.

The address to which a build's files are sent holds a secret of its own, and works once.
"""

import base64
import hashlib
import hmac
import re
import time
from collections.abc import Iterable
from dataclasses import replace

import anyio
from anyio.to_thread import run_sync
from starlette.datastructures import QueryParams
from starlette.types import Scope

from ..problems import Refusal
from ..records import Records
from ..store.tokens import Caller
from ..targets import UPLOADS, Target

_OPERATIONS = {"GET": "read", "POST": "write"}
# Anybody can send a signature, so trying them may take no more than one thread.
_trying = anyio.CapacityLimiter(1)


async def with_signature(records: Records, scope: Scope, target: Target) -> Target:
    """The target with the token that signed its address, if it has no other."""
    if target.token or target.front != "envd" or scope["path"] != "/files":
        return target
    query = QueryParams(scope["query_string"])
    operation = _OPERATIONS.get(scope.get("method", ""))
    if "signature" not in query or operation is None:
        return target
    user, expiry = query.get("username", ""), query.get("signature_expiration")
    # With a colon in the user or the expiry, one signed text could be split into fields in two ways.
    if ":" in user or not re.fullmatch(r"(-?[0-9]{1,15})?", expiry or ""):
        raise _wrong()
    if expiry and int(expiry) < time.time():
        raise Refusal(401, "unauthorized", "signature is already expired")  # Programs compare these words.
    before = f"{query.get('path', '')}:{operation}:{user}:"
    after = f":{expiry}" if expiry else ""
    tokens = await records.run(records.signing.tokens, target.sandbox_id)
    found = await run_sync(_signer, tokens, before, after, query["signature"], limiter=_trying)
    if found is None:
        raise _wrong()
    return replace(target, sandbox_id=found[0], token=found[1])


def _signer(tokens: Iterable[tuple[str, str]], before: str, after: str, signature: str) -> tuple[str, str] | None:
    start = hashlib.sha256(before.encode(errors="replace"))
    given = signature.encode(errors="replace")
    for sandbox_id, token in tokens:
        hashed = start.copy()
        hashed.update(f"{token}{after}".encode())
        if hmac.compare_digest(b"v1_" + base64.b64encode(hashed.digest()).rstrip(b"="), given):
            return sandbox_id, token
    return None


def _wrong() -> Refusal:
    return Refusal(401, "unauthorized", "The signature does not fit this address, or its sandbox has gone.")


async def uploader(records: Records, scope: Scope, target: Target) -> Caller | None:
    """Who asked for the address of an upload, if the request goes to one."""
    found = re.fullmatch(rf"{UPLOADS}([0-9a-f]{{64}})", scope["path"])
    if found is None or target.front != "e2b" or target.token or scope.get("method") != "PUT":
        return None
    token_id = await records.run(records.templates.uploader, found[1])
    return await records.run(records.tokens.holder, token_id) if token_id else None

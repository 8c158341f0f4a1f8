"""Tenants' variables are encrypted in the database, under a key that is kept outside it.

A copy of the database alone, such as a dump, then gives none of them away. Each sandbox's variables are bound to its
id, so whoever can write the database cannot move them to a sandbox of their own either.
"""

import hmac
import json
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from sqlalchemy import Connection, insert, select, update

from ... import BackendError, PolicyError
from ..._base.places import state_directory
from .database import Database
from .tables import encryption, sandboxes

_MIN_KEY_BYTES, _MAX_KEY_BYTES = 32, 4096
_NONCE_BYTES = 12
_MAKE_ONE = "Make one with `openssl rand -hex 32`."


class Key:
    def __init__(self, secret: bytes, file: Path) -> None:
        self.file = file
        self.fingerprint = hmac.digest(secret, b"fingerprint", "sha256")
        self._cipher = AESGCM(hmac.digest(secret, b"variables", "sha256"))
        self._for_deriving = hmac.digest(secret, b"derived", "sha256")

    def derive(self, purpose: str) -> bytes:
        return hmac.digest(self._for_deriving, purpose.encode(), "sha256")

    def seal(self, sandbox_id: str, variables: dict[str, str]) -> bytes | None:
        if not variables:
            return None
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, json.dumps(variables).encode(), sandbox_id.encode())

    def unseal(self, sandbox_id: str, sealed: bytes | None) -> dict[str, str]:
        if sealed is None:
            return {}
        try:
            plain = self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], sandbox_id.encode())
        except (InvalidTag, ValueError):
            problem = f"The variables of the sandbox {sandbox_id} are damaged, or encrypted with another key."
            raise BackendError(problem, code="records_unavailable") from None
        return dict(json.loads(plain))


def load_key(file: Path | None) -> Key:
    """The operator's key; or else the one in the state directory, which is made at the first start."""
    path = file or state_directory("server") / "key"
    try:
        if file is None and not path.exists():
            _create_key(path)
        with path.open("rb") as opened:
            secret = opened.read(_MAX_KEY_BYTES + 1).strip()
    except OSError as error:
        raise PolicyError(f"Cannot use the key {path}: {error.strerror}. Check --key-file. {_MAKE_ONE}") from None
    if not _MIN_KEY_BYTES <= len(secret) <= _MAX_KEY_BYTES:
        raise PolicyError(f"The key {path} must have {_MIN_KEY_BYTES} to {_MAX_KEY_BYTES} bytes. {_MAKE_ONE}")
    return Key(secret, path)


def _create_key(path: Path) -> None:
    """It is whole and on disk before anything is encrypted with it. Of replicas that start together, the first wins."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)


def start_using(database: Database, key: Key) -> None:
    """Refuse a key that is not this database's. Encrypt, and then erase, what earlier releases stored as plain text."""
    with database.alone() as connection:
        state = connection.execute(select(encryption)).first()
        if state is None:
            _require_opens_all(connection, key)
            connection.execute(insert(encryption).values(fingerprint=key.fingerprint, is_erased=0))
        elif state.fingerprint != key.fingerprint:
            if database.is_shared:  # replicas must agree even while nothing is encrypted yet
                raise _wrong_key(key)
            _require_opens_all(connection, key)
            connection.execute(update(encryption).values(fingerprint=key.fingerprint))
        _seal_plain_text(connection, key)
    # This cannot be part of the transaction. If the server is killed here, its next start does it.
    if state is None or not state.is_erased:
        database.erase_old_rows(sandboxes)
        with database.connected() as connection:
            connection.execute(update(encryption).values(is_erased=1))


def _require_opens_all(connection: Connection, key: Key) -> None:
    for row in connection.execute(select(sandboxes.c.id, sandboxes.c.variables)).all():
        try:
            key.unseal(row.id, row.variables)
        except BackendError:
            raise _wrong_key(key) from None


def _seal_plain_text(connection: Connection, key: Key) -> None:
    for row in connection.execute(select(sandboxes.c.id, sandboxes.c.details)).all():
        if "env" in row.details:
            details = dict(row.details)
            sealed = key.seal(row.id, details.pop("env"))
            connection.execute(update(sandboxes).filter_by(id=row.id).values(details=details, variables=sealed))


def _wrong_key(key: Key) -> PolicyError:
    return PolicyError(
        f"The server's records were encrypted with another key than {key.file}. Name that key with --key-file; all "
        "replicas need the same. If it is lost, docs/server.md says how to go on without the tenants' variables."
    )

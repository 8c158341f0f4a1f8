"""Public keys: their names, their text, and signatures made with them. Nothing here does I/O."""

import base64
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa, utils

from ..._base.errors import PolicyError
from ..._policy.grants import is_fingerprint
from .wire import MalformedError, Reader

# `ssh-rsa` is left out, since it hashes with SHA-1.
_RSA_HASHES = {b"rsa-sha2-256": hashes.SHA256(), b"rsa-sha2-512": hashes.SHA512()}
_ECDSA_HASHES = {
    b"ecdsa-sha2-nistp256": hashes.SHA256(),
    b"ecdsa-sha2-nistp384": hashes.SHA384(),
    b"ecdsa-sha2-nistp521": hashes.SHA512(),
}
_CERTIFICATE_SUFFIX = b"-cert-v01@openssh.com"


class Key(NamedTuple):
    blob: bytes  # The public key, as the protocol carries it.
    comment: str


def fingerprint(blob: bytes) -> str:
    """As `ssh-add -l` shows it."""
    digest = hashlib.sha256(blob).digest()
    return "SHA256:" + base64.b64encode(digest).decode().rstrip("=")


def to_text(blob: bytes) -> bytes:
    """As in a .pub file, with no comment."""
    return Reader(blob).string() + b" " + base64.b64encode(blob)


def from_text(text: bytes) -> bytes | None:
    """The key that the text starts with. None for anything else, such as a private key."""
    try:
        kind, encoded, *_ = text.split(maxsplit=2)
        blob = base64.b64decode(encoded, validate=True)
        is_key = Reader(blob).string() == kind
    except ValueError:
        return None
    return blob if is_key else None


def find(name: str, held: Sequence[Key]) -> Key:
    """The one key that has this fingerprint or comment. Raises `PolicyError`."""
    if is_fingerprint(name):
        found = [key for key in held if fingerprint(key.blob) == name]
    else:
        found = [key for key in held if key.comment == name and not _is_certificate(key.blob)]
    if not found:
        raise PolicyError(
            f"ssh_agent: your agent has no key {name!r}. Load it with `ssh-add`, "
            "or name one that `ssh-add -l` lists. A file's name must end in .pub."
        )
    # ssh-keygen gives every key of a machine the same comment, and the person may have meant only one.
    if len({key.blob for key in found}) > 1:
        raise PolicyError(
            f"ssh_agent: several keys of your agent have the comment {name!r}. "
            "Name the one to lend by its fingerprint, from `ssh-add -l`."
        )
    return found[0]


def _is_certificate(blob: bytes) -> bool:
    return Reader(blob).string().endswith(_CERTIFICATE_SUFFIX)


def verified_signer(untrusted_blob: bytes, signature: bytes, data: bytes) -> bytes | None:
    """The plain key, if it has signed the data. Of a certificate, only the key in it counts."""
    try:
        key = serialization.load_ssh_public_key(to_text(untrusted_blob))
        _verify(key, signature, data)
        text = key.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    except (ValueError, NotImplementedError, InvalidSignature, UnsupportedAlgorithm):
        return None
    return from_text(text)


def _verify(key: serialization.SSHPublicKeyTypes, signature: bytes, data: bytes) -> None:
    reader = Reader(signature)
    algorithm = reader.string()
    value = reader.string()
    reader.expect_end()
    if isinstance(key, ed25519.Ed25519PublicKey) and algorithm == b"ssh-ed25519":
        key.verify(value, data)
    elif isinstance(key, rsa.RSAPublicKey) and algorithm in _RSA_HASHES:
        # Some servers leave out a signature's leading zeros.
        padded = value.rjust((key.key_size + 7) // 8, b"\0")
        key.verify(padded, data, padding.PKCS1v15(), _RSA_HASHES[algorithm])
    elif isinstance(key, ec.EllipticCurvePublicKey) and algorithm == b"ecdsa-sha2-nistp%d" % key.key_size:
        numbers = Reader(value)
        r = int.from_bytes(numbers.string())
        s = int.from_bytes(numbers.string())
        key.verify(utils.encode_dss_signature(r, s), data, ec.ECDSA(_ECDSA_HASHES[algorithm]))
    else:
        raise MalformedError

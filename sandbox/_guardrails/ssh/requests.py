"""What a command asks of the agent, and the forms of it that may pass. Nothing here does I/O.

The forms are those of OpenSSH's PROTOCOL, PROTOCOL.agent and PROTOCOL.sshsig, and of RFC 4252.
"""

from typing import NamedTuple

from . import keys, wire
from .wire import MalformedError, Reader

_SSHSIG = b"SSHSIG"
_DIGEST_BYTES = {b"sha256": 32, b"sha512": 64}
_USERAUTH_REQUEST = b"\x32"
_PLAIN_METHOD = b"publickey"
_HOST_BOUND_METHOD = b"publickey-hostbound-v00@openssh.com"
_SIGN_FLAGS = (0, 2, 4)  # None, or the hash that an RSA key is to use.
_MAX_QUOTED_BYTES = 64
_TWO_USES = "A lent key only signs for git, and logs in to allowed hosts."


class RefusalError(Exception):
    """The text says what is not done, why, and what would help."""


class Binding(NamedTuple):
    """A session that a server has vouched for."""

    session: bytes
    host_key: bytes
    presented: bytes  # The key as the server sent it, which may be in a certificate.
    signature: bytes

    def message(self) -> bytes:
        fields = wire.strings(wire.SESSION_BIND, self.presented, self.session, self.signature)
        return wire.EXTENSION + fields + b"\0"


class SignRequest(NamedTuple):
    key: bytes
    data: bytes
    flags: int

    def message(self) -> bytes:
        return wire.SIGN + wire.strings(self.key, self.data) + wire.number(self.flags)

    @property
    def is_sshsig(self) -> bool:
        """No login starts like this, since these bytes would give its first field a length of over 1 GiB."""
        return self.data.startswith(_SSHSIG)


def quoted(untrusted: bytes) -> str:
    return ascii(untrusted[:_MAX_QUOTED_BYTES].decode(errors="replace"))


def read_binding(reader: Reader) -> Binding:
    """Reads an extension, of which only this one is known."""
    name = reader.string()
    if name != wire.SESSION_BIND:
        raise RefusalError(f"the extension {quoted(name)} is not passed on. {_TWO_USES}")
    presented = reader.string()
    session = reader.string()
    signature = reader.string()
    is_forwarding = reader.take(1) != b"\0"
    reader.expect_end()
    if is_forwarding:
        raise RefusalError("a lent key is not forwarded to another machine. Connect without -A or ForwardAgent.")
    host_key = keys.verified_signer(presented, signature, session)
    if host_key is None:
        raise RefusalError(
            "the server's signature over the session does not verify. "
            "The server needs a host key of Ed25519, ECDSA, or RSA with SHA-2."
        )
    return Binding(session, host_key, presented, signature)


def read_sign_request(reader: Reader) -> SignRequest:
    request = SignRequest(key=reader.string(), data=reader.string(), flags=reader.number())
    reader.expect_end()
    if request.flags not in _SIGN_FLAGS:
        raise MalformedError
    return request


def require_git_signature(request: SignRequest) -> None:
    reader = Reader(request.data.removeprefix(_SSHSIG))
    namespace = reader.string()
    reserved = reader.string()
    algorithm = reader.string()
    digest = reader.string()
    reader.expect_end()
    if reserved or len(digest) != _DIGEST_BYTES.get(algorithm):
        raise MalformedError
    if namespace != b"git":
        raise RefusalError(
            f"a signature in the namespace {quoted(namespace)} is not git's. The person can make it outside."
        )


class Login(NamedTuple):
    user: bytes
    binding: Binding


def read_login(request: SignRequest, binding: Binding | None) -> Login:
    """Refuses all but a login to the bound session, with the key that is to sign it."""
    try:
        session, user, host_key = _login_fields(request)
    except MalformedError:
        raise RefusalError(f"the data to sign is neither git's nor a login. {_TWO_USES}") from None
    if binding is None:
        raise RefusalError("the client did not prove which server it logs in to. Use ssh from OpenSSH 8.9 or later.")
    if session != binding.session or host_key not in (None, binding.presented):
        raise RefusalError("the login is for another session than the one that the server signed. Connect anew.")
    return Login(user, binding)


def _login_fields(request: SignRequest) -> tuple[bytes, bytes, bytes | None]:
    """The session, the user, and the server's key if the login names it."""
    reader = Reader(request.data)
    session = reader.string()
    kind = reader.take(1)
    user = reader.string()
    service = reader.string()
    method = reader.string()
    has_signature = reader.take(1)
    reader.string()  # The algorithm, which the server checks against the signature.
    key = reader.string()
    host_key = reader.string() if method == _HOST_BOUND_METHOD else None
    reader.expect_end()
    if (kind, service, has_signature, key) != (_USERAUTH_REQUEST, b"ssh-connection", b"\1", request.key):
        raise MalformedError
    if method not in (_PLAIN_METHOD, _HOST_BOUND_METHOD):
        raise MalformedError
    return session, user, host_key

"""A certificate authority for one sandbox. Everything here blocks.

Its key never leaves this process's memory, and only that sandbox trusts it.
"""

import functools
import os
import ssl
import tempfile
import warnings
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import pkcs12
from cryptography.x509.oid import ExtendedKeyUsageOID

from .targets import Address

_PEM = serialization.Encoding.PEM
_CLOCK_SKEW = timedelta(days=1)  # A container's clock may be behind the host's.
_LIFETIME = timedelta(days=365)
_MAX_COMMON_NAME_CHARACTERS = 64  # X.509 allows no more. Clients check the alternative name.
_MAX_CACHED_CONTEXTS = 64  # Under a wildcard, a command can ask for any number of names.
_SIGNS_CERTIFICATES = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=True,
    encipher_only=False,
    decipher_only=False,
)


class Authority:
    def __init__(self) -> None:
        self._key = _new_key()
        self._name = _common_name(f"Sandbox authority {os.urandom(6).hex()}")
        is_authority = x509.BasicConstraints(ca=True, path_length=0)
        self.certificate = self._issue(self._name, self._key, is_authority, _SIGNS_CERTIFICATES)
        self.context_for = functools.lru_cache(maxsize=_MAX_CACHED_CONTEXTS)(self._new_context)

    def _new_context(self, host: str | Address, protocol: str) -> ssl.SSLContext:
        """A context in which the proxy stands in for `host`, and speaks only `protocol`."""
        key = _new_key()
        alternative_name = x509.DNSName(host) if isinstance(host, str) else x509.IPAddress(host)
        certificate = self._issue(
            _common_name(str(host)[:_MAX_COMMON_NAME_CHARACTERS]),
            key,
            x509.SubjectAlternativeName([alternative_name]),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols([protocol])

        # `ssl` loads keys only from files, so the key is encrypted for its moment on disk.
        password = os.urandom(24).hex().encode()
        encryption = serialization.BestAvailableEncryption(password)
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, encryption))
            file.write(certificate)
            context.load_cert_chain(file.name, password=password)
        return context

    def _issue(self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> bytes:
        """A certificate in PEM."""
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - _CLOCK_SKEW,
            not_valid_after=now + _LIFETIME,
        )
        # Strict clients, such as Python from 3.13 on, refuse a chain without these.
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        )
        for extension in (*extensions, *identifiers):
            is_critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, critical=is_critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _common_name(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def java_trust_store(certificates: list[bytes]) -> bytes:
    """These PEM certificates as PKCS #12, which Java reads. A damaged one is left out."""
    entries = []
    # Some public roots have a serial number that is now disallowed, which draws a warning.
    with warnings.catch_warnings(action="ignore"):
        for number, pem in enumerate(certificates):
            try:
                certificate = x509.load_pem_x509_certificate(pem)
            except ValueError:
                continue
            alias = b"%d" % number
            entries.append(pkcs12.PKCS12Certificate(certificate, alias))
    return pkcs12.serialize_java_truststore(entries, serialization.NoEncryption())

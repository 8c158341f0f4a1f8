"""A certificate authority for one sandbox. Its key stays in this process's memory. Everything here blocks."""

import functools
import os
import ssl
import tempfile
import warnings
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import pkcs12
from cryptography.x509.oid import ExtendedKeyUsageOID

from .reach import Address

_PEM = serialization.Encoding.PEM
_SIGNS_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, True, False, False)


class Authority:
    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _named(f"Sandbox authority {os.urandom(6).hex()}")
        self.certificate = self._signed(self._name, self._key, x509.BasicConstraints(True, 0), _SIGNS_CERTIFICATES)
        self.context_for = functools.lru_cache(maxsize=64)(self._context_for)

    def _context_for(self, host: str | Address, protocol: str) -> ssl.SSLContext:
        key, password = ec.generate_private_key(ec.SECP256R1()), os.urandom(24).hex().encode()
        names = x509.SubjectAlternativeName([x509.DNSName(host) if isinstance(host, str) else x509.IPAddress(host)])
        use = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols([protocol])
        with tempfile.NamedTemporaryFile(buffering=0) as file:  # `ssl` reads only files, so the key is encrypted
            locked = serialization.BestAvailableEncryption(password)
            file.write(key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, locked))
            file.write(self._signed(_named(str(host)[:64]), key, names, use))
            context.load_cert_chain(file.name, password=password)
        return context

    def _signed(self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> bytes:
        now, day = datetime.now(UTC), timedelta(days=1)
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), now - day, now + 365 * day
        )
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        )
        for each in (*extensions, *identifiers):
            builder = builder.add_extension(each, critical=isinstance(each, x509.BasicConstraints | x509.KeyUsage))
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def java_trust_store(certificates: list[bytes]) -> bytes:
    entries = []
    with warnings.catch_warnings(action="ignore"):  # some public roots have a serial number that is now disallowed
        for number, each in enumerate(certificates):
            with suppress(ValueError):
                entries.append(pkcs12.PKCS12Certificate(x509.load_pem_x509_certificate(each), b"%d" % number))
    return pkcs12.serialize_java_truststore(entries, serialization.NoEncryption())

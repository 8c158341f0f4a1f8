"""Makes programs trust the authorities that the host does, and the sandbox's own. It blocks."""

import os
import re
import ssl
from collections.abc import Callable

from .._git.disk import Disk

_VARIABLES = (
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
)
SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


def host_authorities(is_trusted: Callable[[str], bool]) -> list[bytes]:
    """The system's certificates, and those in the files that the user's variables name."""
    return _certificates_in([_system_bundle(), *_named_files()], is_trusted)


def named_authorities(is_trusted: Callable[[str], bool]) -> list[bytes]:
    """Only the certificates in the files that the user's variables name."""
    return _certificates_in(_named_files(), is_trusted)


def _system_bundle() -> str:
    for path in (*SYSTEM_BUNDLES, ssl.get_default_verify_paths().openssl_cafile):
        if os.path.exists(path):
            return path
    return ""


def _named_files() -> list[str]:
    return [os.environ.get(name, "") for name in _VARIABLES]


def _certificates_in(paths: list[str], is_trusted: Callable[[str], bool]) -> list[bytes]:
    """Each certificate once. Nothing else is taken from a file, since it may hold a private key too."""
    certificates: list[bytes] = []
    for path in dict.fromkeys(paths):
        if is_trusted(path):
            content = Disk().read(path) or b""
            certificates += _CERTIFICATE.findall(content)
    return list(dict.fromkeys(certificates))


def has_named_authorities() -> bool:
    return any(_named_files())


def trust_variables(bundle: str) -> dict[str, str]:
    return dict.fromkeys(_VARIABLES, bundle)

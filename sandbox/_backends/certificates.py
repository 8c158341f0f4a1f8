"""Makes programs trust the authorities that the host does, and the sandbox's own. It blocks."""

import os
import re
import ssl
from collections.abc import Callable

from .._git.disk import Disk

_VARIABLES = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
    *("CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"),
)
SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


def hosts_authorities(is_trusted: Callable[[str], bool]) -> list[bytes]:
    """The system's, and those that the person's variables name."""
    system = next(filter(os.path.exists, (*SYSTEM_BUNDLES, ssl.get_default_verify_paths().openssl_cafile)), "")
    return _certificates_in([system, *_named_files()], is_trusted)


def named_authorities(is_trusted: Callable[[str], bool]) -> list[bytes]:
    """Only those that the person's variables name."""
    return _certificates_in(_named_files(), is_trusted)


def _named_files() -> list[str]:
    return [os.environ.get(name, "") for name in _VARIABLES]


def _certificates_in(paths: list[str], is_trusted: Callable[[str], bool]) -> list[bytes]:
    """Only certificates are taken: such a file may hold a key too."""
    texts = (Disk().read(path) or b"" for path in dict.fromkeys(paths) if is_trusted(path))
    return list(dict.fromkeys(each for text in texts for each in _CERTIFICATE.findall(text)))


def host_names_authorities() -> bool:
    return any(map(os.environ.get, _VARIABLES))


def trust_variables(bundle: str) -> dict[str, str]:
    return dict.fromkeys(_VARIABLES, bundle)

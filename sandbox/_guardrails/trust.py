"""How the proxy verifies the servers that it sends secrets to."""

import ssl
from collections.abc import Callable
from contextlib import suppress

# The versions of HTTP, as ALPN names them.
HTTP1 = "http/1.1"
HTTP2 = "h2"

# OpenSSL's codes for an issuer that is missing or self-signed.
_UNKNOWN_AUTHORITY_CODES = {2, 18, 19, 20, 21}


def client_context(offers_http2: bool, further_authorities: Callable[[], list[bytes]]) -> ssl.SSLContext:
    """A context that verifies as curl does, on every release of Python. Blocks."""
    context = ssl.create_default_context()
    for certificate in further_authorities():
        # A damaged certificate adds no trust, and is no reason to do without the others.
        with suppress(ssl.SSLError):
            context.load_verify_locations(cadata=certificate.decode())
    # From 3.13 on, Python refuses authorities that lack optional extensions, as those from
    # `openssl req -x509` do.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    # The operator may trust an intermediate authority without its root.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if offers_http2:
        context.set_alpn_protocols([HTTP2, HTTP1])
    return context


def why_not_trusted(error: ssl.SSLCertVerificationError) -> str:
    if error.verify_code in _UNKNOWN_AUTHORITY_CODES:
        remedy = "The operator can name a private authority's certificate in SSL_CERT_FILE."
    else:
        remedy = "The server needs a valid certificate for that name."
    return f"its certificate is not trusted ({error.verify_message}). {remedy}"

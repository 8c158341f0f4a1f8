"""How the proxy verifies the servers that it sends secrets to."""

import ssl
from collections.abc import Callable
from contextlib import suppress

HTTP1, HTTP2 = "http/1.1", "h2"  # as ALPN names them
_UNKNOWN_AUTHORITY = {2, 18, 19, 20, 21}  # OpenSSL's codes for an issuer that is missing or self-signed


def client_context(offers_http2: bool, further_authorities: Callable[[], list[bytes]]) -> ssl.SSLContext:
    """Verifies as curl does, on every Python. Blocks."""
    context = ssl.create_default_context()
    for certificate in further_authorities():
        with suppress(ssl.SSLError):  # A damaged one vouches for nothing, and must not cost the others.
            context.load_verify_locations(cadata=certificate.decode())
    # From 3.13 on, Python refuses authorities that lack optional extensions, as those from `openssl req -x509` do.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if offers_http2:
        context.set_alpn_protocols([HTTP2, HTTP1])
    return context


def why_not_trusted(error: ssl.SSLCertVerificationError) -> str:
    remedy = "The server needs a valid certificate for that name."
    if error.verify_code in _UNKNOWN_AUTHORITY:
        remedy = "The operator can name a private authority's certificate in SSL_CERT_FILE."
    return f"its certificate is not trusted ({error.verify_message}). {remedy}"

"""A bound on what a JSON body can cost. Parsing and validating hold the event loop, for a time set by its values."""

import json
from typing import Any

from .problems import invalid, too_large
from .settings import Limits

_MAX_KEY = 1024  # the report of each mistake below a key repeats it
_BYTES_A_VALUE = 100  # outside strings; a number takes quadratic time to convert


def require_simple(untrusted: bytes, max_values: int) -> None:
    """Counts without parsing. What is not JSON is left for the parser to refuse."""
    text = untrusted.decode(json.detect_encoding(untrusted), "replace")
    max_quotes = 4 * max_values  # a value and its key have two each
    # Without these escapes, each quote begins or ends a string.
    pieces = text.replace("\\\\", "_").replace('\\"', "_").split('"', max_quotes + 1)
    between, strings = pieces[::2], pieces[1::2]
    structure = "".join(between)
    values = sum(map(structure.count, ",[{"))
    if values > max_values or len(pieces) > max_quotes + 1 or len(structure) > _BYTES_A_VALUE * max_values:
        raise invalid(f"The body is over the limit of {max_values:,} JSON values (body_values). Upload data as a file.")
    for string, after in zip(strings, between[1:], strict=False):
        if len(string) > _MAX_KEY and after.lstrip().startswith(":"):
            raise invalid(f"A key in the body has over {_MAX_KEY:,} characters. Shorten it.")


def parsed(untrusted: bytes, limits: Limits) -> Any:
    """JSON that did not come as a request's whole body."""
    if len(untrusted) > limits.body:
        raise too_large("The size of the message", limits.body, "body")
    require_simple(untrusted, limits.body_values)
    try:
        return json.loads(untrusted or "{}")
    except (ValueError, RecursionError):
        raise invalid("The message is not JSON.") from None

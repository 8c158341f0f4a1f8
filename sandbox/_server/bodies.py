"""A bound on what a JSON body can cost. Parsing and validating hold the event loop, for a time set by its values."""

import json

from .problems import Refusal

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
        raise _refusal(
            f"The body is over the limit of {max_values:,} JSON values (body_values). Upload data as a file."
        )
    for string, after in zip(strings, between[1:], strict=False):
        if len(string) > _MAX_KEY and after.lstrip().startswith(":"):
            raise _refusal(f"A key in the body has over {_MAX_KEY:,} characters. Shorten it.")


def _refusal(message: str) -> Refusal:
    return Refusal(400, "invalid_arguments", message)

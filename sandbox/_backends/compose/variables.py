"""`${NAME}` in a Compose file, and files of variables such as .env. No I/O. Mistakes raise `ValueError`."""

import re
from collections.abc import Mapping

_REFERENCE = re.compile(r"\$(?:(?P<dollar>\$)|(?P<name>[A-Za-z_]\w*)|\{)", re.ASCII)
_BRACED = re.compile(r"([A-Za-z_]\w*)(?:(:?)([-+?])(.*))?", re.ASCII | re.DOTALL)
_ASSIGNMENT = re.compile(
    r"""[ \t]*(?:export[ \t]+)?(?P<name>[\w.\[\]-]+)[ \t]*
    (?:[=:](?:[ \t]*"(?P<double>(?:\\.|[^"\\])*)"[^\n]*|[ \t]*'(?P<single>[^']*)'[^\n]*|(?P<bare>[^\n]*)))?(?:\n|\Z)""",
    re.VERBOSE | re.DOTALL,
)
_NO_ASSIGNMENT = re.compile(r"[ \t]*(?:#[^\n]*)?(?:\n|\Z)")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\", "$": "$$"}
_MAX_VALUE = 128 << 10  # Linux takes no longer one, and each line of a file could double it.


def interpolate(text: str, variables: Mapping[str, str], unset: set[str]) -> str:
    """`unset` gets the names that had no value and no default, and so became empty."""
    result = ""
    position = 0
    while reference := _REFERENCE.search(text, position):
        result += text[position : reference.start()]
        position = reference.end()
        if reference["dollar"]:
            result += "$"
        elif reference["name"]:
            result += _value(reference["name"], variables, unset)
        else:
            end = _closing_brace(text, position)
            result += _value(text[position:end], variables, unset)
            position = end + 1
        if len(result) > _MAX_VALUE:
            raise ValueError("a value grows past 128 KiB. Put it in a file")
    return result + text[position:]


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for position in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[position], 0)
        if depth == 0:
            return position
    raise ValueError("a ${ is never closed. Add the brace, or write $$ for a dollar sign")


def _value(expression: str, variables: Mapping[str, str], unset: set[str]) -> str:
    parsed = _BRACED.fullmatch(expression)
    if parsed is None:
        raise ValueError(f"${{{expression[:60]}}} is not understood. Write ${{NAME:-default}}, or $$ for a dollar sign")
    name, colon, operation, other = parsed.groups()
    value = variables.get(name, "")
    is_given = bool(value) if colon else name in variables
    if operation == "+":
        return interpolate(other, variables, unset) if is_given else ""
    if is_given:
        return value
    if operation == "-":
        return interpolate(other, variables, unset)
    if operation == "?":
        raise ValueError(f"{name} needs a value. Give it one in container.variables")
    unset.add(name)
    return ""


def read_assignments(text: str, variables: Mapping[str, str], unset: set[str]) -> dict[str, str]:
    """The variables of a file such as .env. A value may refer to `variables`, and to the lines before it."""
    found: dict[str, str] = {}
    position = 0
    while position < len(text):
        if skipped := _NO_ASSIGNMENT.match(text, position):
            position = skipped.end()
            continue
        line = _ASSIGNMENT.match(text, position)
        if line is None:
            number = text.count("\n", 0, position) + 1
            raise ValueError(f"line {number} is not understood. Write NAME=VALUE")
        position = line.end()
        name = line["name"]
        known = {**found, **variables}
        if line["single"] is not None:
            found[name] = line["single"]
        elif line["double"] is not None:
            unescaped = re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), line["double"])
            found[name] = interpolate(unescaped, known, unset)
        elif line["bare"] is not None:
            found[name] = interpolate(line["bare"].lstrip().partition(" #")[0].rstrip(), known, unset)
        elif name in variables:
            found[name] = variables[name]
    return found

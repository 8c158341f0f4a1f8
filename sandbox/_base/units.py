"""Durations and sizes as people write them."""

import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import BeforeValidator, Field, WithJsonSchema

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("ib", 1024), ("i", 1024), ("", 1024), ("b", 1000))
}


def _quantity(value: object, units: Mapping[str, float], expected: str) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**63:
        return value
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([a-z]*)", value.strip().lower()) if isinstance(value, str) else None
    if not found or found[2] not in units:
        raise ValueError(f"{value!r} is not {expected}")
    return float(found[1]) * units[found[2]]


def parse_duration(value: object) -> float:
    return _quantity(value, _SECONDS, 'a duration; write seconds, or "90s", "2m", "1h"')


def parse_size(value: object) -> int:
    return int(_quantity(value, _BYTES, 'a size; write bytes, or "512KiB", "1MiB", "2GB"'))


_NUMBER_OR_TEXT = WithJsonSchema({"type": ["number", "string"]})
Duration = Annotated[float, Field(gt=0), BeforeValidator(parse_duration), _NUMBER_OR_TEXT]
Size = Annotated[int, Field(gt=0), BeforeValidator(parse_size), _NUMBER_OR_TEXT]

"""Validates arguments against a JSON Schema that may be hostile.

Such a schema could make the `jsonschema` library fetch a URL, or compute for hours. So references lead
nowhere but into the schema itself, patterns are matched by RE2, which does not backtrack, and every
keyword first checks a deadline.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import lru_cache
from itertools import islice
from typing import Any

import re2
from jsonschema import Draft7Validator, Draft202012Validator, ValidationError, validators
from referencing import Registry

from .._base.errors import RequestError
from .._base.text import valid_text

Errors = Iterator[ValidationError]
_MAX_SCHEMA_BYTES = 256 << 10
_MAX_PATTERN_MEMORY = 1 << 20
_MAX_MISTAKES = 10
_CHECK_SECONDS = 1.0  # Of this thread's processor time, so that a busy machine fails no honest schema.
_deadline: ContextVar[float] = ContextVar("deadline")


def _start_deadline() -> None:
    _deadline.set(time.thread_time() + _CHECK_SECONDS)


def _check_deadline() -> None:
    if time.thread_time() > _deadline.get():
        raise RequestError(f"Checking against the schema took over {_CHECK_SECONDS:g} s. Simplify it, or send less.")


@lru_cache(256)
def _compiled(pattern: str) -> Any:
    """None if RE2 does not support the pattern, as with a look-ahead."""
    options = re2.Options()
    options.log_errors = False
    options.max_mem = _MAX_PATTERN_MEMORY
    try:
        return re2.compile(pattern, options)
    except re2.error:
        return None


def _matches(pattern: str, text: str) -> bool:
    _check_deadline()
    compiled = _compiled(pattern)
    if compiled is None:
        # Only a tool in the sandbox may have such a pattern. The registry refuses it in one on the host.
        return True
    return compiled.search(valid_text(text)) is not None


# Keywords that replace the library's own. Each takes the validator, its value in the schema, the
# value that is being checked, and the part of the schema that it stands in.


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> Errors:
    if not isinstance(value, dict):
        return
    for name in value:
        for pattern in patterns:
            if _matches(pattern, name):
                yield from validator.descend(value[name], patterns[pattern], path=name)


def _additional_properties(validator: Any, allowed: Any, value: Any, schema: Any) -> Errors:
    """The library's own would match patternProperties with Python's `re`."""
    if not isinstance(value, dict):
        return
    properties = schema.get("properties", ())
    patterns = schema.get("patternProperties", ())
    for name in value:
        if name in properties or any(_matches(pattern, name) for pattern in patterns):
            continue
        if allowed is False:
            yield ValidationError("is not expected", path=[name])
        else:
            yield from validator.descend(value[name], allowed, path=name)


def _unique_items(validator: Any, must_be_unique: bool, value: Any, schema: Any) -> Errors:
    """The library's own may compare every item with every other, with no look at the deadline."""
    if must_be_unique and isinstance(value, list):
        distinct = {json.dumps(item, sort_keys=True) for item in value}
        if len(distinct) < len(value):
            yield ValidationError("has an item twice")


def _items(validator: Any, items: Any, value: Any, schema: Any) -> Any:
    """TypeBox writes a tuple as a list of schemas, which only the earlier draft allows."""
    draft = Draft7Validator if isinstance(items, list) else Draft202012Validator
    return draft.VALIDATORS["items"](validator, items, value, schema)


def _with_deadline(keyword: Callable[..., Any]) -> Callable[..., Any]:
    def check(*arguments: Any) -> Any:
        _check_deadline()
        return keyword(*arguments)

    return check


_KEYWORDS = {
    **Draft7Validator.VALIDATORS,
    **Draft202012Validator.VALIDATORS,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "uniqueItems": _unique_items,
    "items": _items,
}
_Validator: Any = validators.create(
    Draft202012Validator.META_SCHEMA, {name: _with_deadline(keyword) for name, keyword in _KEYWORDS.items()}
)


def _validator_for(schema: dict[str, Any]) -> Any:
    # Unlike the library's default, an empty registry has no way to fetch a reference.
    return _Validator(schema, registry=Registry())


class Schema:
    """A tool's JSON Schema. Making one checks it, and raises `RequestError` if it cannot be used."""

    def __init__(self, untrusted: Any) -> None:
        try:
            self.json, self._patterns = _sanitised(untrusted)
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"The schema cannot be used: {error}.") from None
        # Without these two keys, the library checks with our keywords here too.
        meta = {key: value for key, value in Draft7Validator.META_SCHEMA.items() if key not in ("$schema", "$id")}
        if mistakes := _describe_mistakes(_validator_for(meta), self.json):
            raise RequestError(f"The schema is not valid: {mistakes}.")
        self._validator = _validator_for(self.json)

    def unsupported_pattern(self) -> str | None:
        """The first pattern that RE2 cannot match, and that is therefore not checked."""
        for pattern in self._patterns:
            if _compiled(pattern) is None:
                return pattern
        return None

    def validated(self, tool: str, arguments: object) -> dict[str, Any]:
        """A copy of the arguments, with the defaults filled in."""
        try:
            value = _parse_arguments(arguments)
            _start_deadline()
            self._add_defaults(self.json, value)
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"The arguments of {tool} are not JSON: {error}.") from None
        if mistakes := _describe_mistakes(self._validator, value):
            names = ", ".join(self.json.get("properties", ())) or "no arguments"
            raise RequestError(f"{mistakes}. {tool} takes: {names}.")
        return dict(value)

    def _add_defaults(self, schema: Any, value: Any) -> None:
        """Change `value` in place, at every depth."""
        _check_deadline()
        if not isinstance(schema, dict) or not isinstance(value, dict | list):
            return
        for part in schema.get("allOf", ()):
            self._add_defaults(part, value)
        if "$ref" in schema:
            self._add_defaults(self._definition(schema["$ref"]), value)

        if isinstance(value, list):
            for item in value:
                self._add_defaults(schema.get("items"), item)
            return
        for name, property_schema in schema.get("properties", {}).items():
            if name in value:
                self._add_defaults(property_schema, value[name])
            elif isinstance(property_schema, dict) and "default" in property_schema:
                # The tool gets a copy, so that it cannot change the default for later calls.
                value[name] = json.loads(json.dumps(property_schema["default"]))

    def _definition(self, reference: object) -> Any:
        """What a reference such as "#/$defs/name" leads to. Other forms give None."""
        group, _, name = str(reference).removeprefix("#/").partition("/")
        definitions = self.json.get(group)
        if not isinstance(definitions, dict):
            return None
        return definitions.get(name)


def _sanitised(untrusted: Any) -> tuple[dict[str, Any], list[str]]:
    """A copy of a schema that only our keywords will check, and all the patterns in it."""
    patterns: list[str] = []
    keys: set[str] = set()

    def visit(part: dict[str, Any]) -> dict[str, Any]:
        keys.update(part)
        if isinstance(part.get("pattern"), str):
            patterns.append(part["pattern"])
        if isinstance(part.get("patternProperties"), dict):
            patterns.extend(part["patternProperties"])
        # For a part that names its draft, the library would go back to its own keywords, which have no deadline.
        if isinstance(part.get("$schema"), str):
            del part["$schema"]
        return part

    text = json.dumps(untrusted, allow_nan=False)
    if len(text) > _MAX_SCHEMA_BYTES:
        raise ValueError(f"it is over {_MAX_SCHEMA_BYTES >> 10} KiB")
    schema = json.loads(valid_text(text), object_hook=visit)
    # The library's unevaluatedProperties matches patternProperties with Python's `re`, which backtracks.
    if "unevaluatedProperties" in keys and "patternProperties" in keys:
        raise ValueError("it has both unevaluatedProperties and patternProperties")
    return schema, patterns


def _parse_arguments(arguments: object) -> Any:
    """A model gives either JSON text or its value. Going through the text copies the value, and proves it is JSON."""
    if arguments is None:
        return {}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, default=dict)
    return json.loads(text or "{}", parse_constant=_refuse_constant)


def _refuse_constant(name: str) -> None:
    """Python's parser would accept NaN and Infinity, and NaN passes any check of a range."""
    raise ValueError(f"{name} is no number")


def _describe_mistakes(validator: Any, value: Any) -> str:
    """Empty if there are none."""
    _start_deadline()
    try:
        errors = list(islice(validator.iter_errors(value), _MAX_MISTAKES))
    except RequestError:
        raise
    except Exception as error:  # A reference may lead outside the schema, or round in a circle.
        raise RequestError(f"The schema cannot be followed: {str(error)[:200]}", code="tool_failed") from None
    descriptions = []
    for mistake in errors:
        where = ".".join(map(str, mistake.path))[:100] or "arguments"
        # A message begins with the value, which may be long, and ends with what is wrong with it.
        descriptions.append(f"{where}: {mistake.message[-200:]}")
    return "; ".join(descriptions)

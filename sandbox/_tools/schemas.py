"""Arguments against a JSON Schema that may be hostile: nothing is fetched, and no check runs for long."""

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
_MAX_SCHEMA, _MAX_MISTAKES, _SECONDS = 256 << 10, 10, 1.0
_deadline: ContextVar[float] = ContextVar("deadline")


def _keep_time() -> None:
    if time.thread_time() > _deadline.get():
        raise RequestError(f"Checking against the schema took over {_SECONDS:g} s. Simplify it, or send less.")


@lru_cache(256)
def _compiled(pattern: str) -> Any:
    """None if it needs backtracking."""
    options = re2.Options()
    options.log_errors, options.max_mem = False, 1 << 20
    try:
        return re2.compile(pattern, options)
    except re2.error:
        return None


def _matches(pattern: str, text: str) -> bool:
    _keep_time()
    return (compiled := _compiled(pattern)) is None or compiled.search(valid_text(text)) is not None


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> Errors:
    for name in value if isinstance(value, dict) else ():
        for pattern in (each for each in patterns if _matches(each, name)):
            yield from validator.descend(value[name], patterns[pattern], path=name)


def _other_properties(validator: Any, wanted: Any, value: Any, schema: Any) -> Errors:
    for name in value if isinstance(value, dict) else ():
        patterns = schema.get("patternProperties", ())
        if name not in schema.get("properties", ()) and not any(_matches(each, name) for each in patterns):
            if wanted is False:
                yield ValidationError("is not expected", path=[name])
            else:
                yield from validator.descend(value[name], wanted, path=name)


def _unique(validator: Any, wanted: bool, value: Any, schema: Any) -> Errors:
    if wanted and isinstance(value, list) and len({json.dumps(each, sort_keys=True) for each in value}) < len(value):
        yield ValidationError("has an item twice")


def _items(validator: Any, wanted: Any, value: Any, schema: Any) -> Any:
    """TypeBox writes tuples in the earlier form."""
    draft = Draft7Validator if isinstance(wanted, list) else Draft202012Validator
    return draft.VALIDATORS["items"](validator, wanted, value, schema)


def _timed(check: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*arguments: Any) -> Any:
        _keep_time()
        return check(*arguments)

    return timed


_CHECKS = {
    **Draft7Validator.VALIDATORS,
    **Draft202012Validator.VALIDATORS,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _other_properties,
    "uniqueItems": _unique,
    "items": _items,
}
_Validator: Any = validators.create(
    Draft202012Validator.META_SCHEMA, {name: _timed(check) for name, check in _CHECKS.items()}
)


class Schema:
    def __init__(self, untrusted: Any) -> None:
        patterns: list[str] = []
        keys: set[str] = set()

        def note(table: dict[str, Any]) -> dict[str, Any]:
            keys.update(table)
            patterns.extend([table["pattern"]] if isinstance(table.get("pattern"), str) else ())
            patterns.extend(table["patternProperties"] if isinstance(table.get("patternProperties"), dict) else ())
            # The library would turn to its own checks for a part that names its draft.
            return {key: value for key, value in table.items() if not (key == "$schema" and isinstance(value, str))}

        try:
            if len(text := json.dumps(untrusted, allow_nan=False)) > _MAX_SCHEMA:
                raise ValueError(f"it is over {_MAX_SCHEMA >> 10} KiB")
            self.json: dict[str, Any] = json.loads(valid_text(text), object_hook=note)
            if {"unevaluatedProperties", "patternProperties"} <= keys:
                raise ValueError("it has both unevaluatedProperties and patternProperties")
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"The schema cannot be used: {error}.") from None
        meta = {key: value for key, value in Draft7Validator.META_SCHEMA.items() if key not in ("$schema", "$id")}
        if mistakes := _mistakes(_Validator(meta, registry=Registry()), self.json):
            raise RequestError(f"The schema is not valid: {mistakes}.")
        self.patterns = patterns
        self._validator = _Validator(self.json, registry=Registry())  # which has no way to fetch

    def unbounded_pattern(self) -> str | None:
        return next((each for each in self.patterns if _compiled(each) is None), None)

    def validated(self, tool: str, arguments: object) -> dict[str, Any]:
        """A copy, with the defaults."""
        try:
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, default=dict)
            value = json.loads(text or "{}", parse_constant=_no_constant) if arguments is not None else {}
            _deadline.set(time.thread_time() + _SECONDS)
            self._add_defaults(self.json, value)
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"The arguments of {tool} are not JSON: {error}.") from None
        if mistakes := _mistakes(self._validator, value):
            raise RequestError(
                f"{mistakes}. {tool} takes: {', '.join(self.json.get('properties', ())) or 'no arguments'}."
            )
        return dict(value)

    def _add_defaults(self, schema: Any, value: Any) -> None:
        _keep_time()
        if not isinstance(schema, dict) or not isinstance(value, dict | list):
            return
        group, _, name = str(schema.get("$ref")).removeprefix("#/").partition("/")
        named = [self.json[group].get(name)] if isinstance(self.json.get(group), dict) else []
        for part in (*schema.get("allOf", ()), *named):
            self._add_defaults(part, value)
        if isinstance(value, list):
            for each in value:
                self._add_defaults(schema.get("items"), each)
            return
        for key, wanted in schema.get("properties", {}).items():
            if key in value:
                self._add_defaults(wanted, value[key])
            elif isinstance(wanted, dict) and "default" in wanted:
                value[key] = json.loads(json.dumps(wanted["default"]))


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is no number")


def _mistakes(validator: Any, value: Any) -> str:
    _deadline.set(time.thread_time() + _SECONDS)
    try:
        errors = list(islice(validator.iter_errors(value), _MAX_MISTAKES))
    except RequestError:
        raise
    except Exception as error:  # such as a reference that leads outside, or round in a circle
        raise RequestError(f"The schema cannot be followed: {str(error)[:200]}", code="tool_failed") from None
    return "; ".join(f"{'.'.join(map(str, each.path))[:100] or 'arguments'}: {each.message[-200:]}" for each in errors)

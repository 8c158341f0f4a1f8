"""Parameters that are given as a JSON Schema."""

import socket

import pytest

from sandbox import RequestError, Sandbox, Tool

pytestmark = pytest.mark.anyio


async def call(workspace, properties, arguments, **more):
    given = Tool("t", "", {"type": "object", "properties": properties, **more}, lambda params, ctx: params)
    async with Sandbox(workspace, "trusted", tools=[given]) as box:
        return await box.call("t", arguments)


async def test_defaults_are_applied_at_every_depth_and_the_callers_arguments_are_kept(workspace):
    row = {"type": "object", "properties": {"b": {"default": [1]}}}
    properties = {"a": {"default": 1}, "rows": {"type": "array", "items": {"$ref": "#/$defs/row"}}}
    arguments = {"rows": [{}, {"b": 2}]}
    result = await call(workspace, properties, arguments, **{"$defs": {"row": row}})
    assert (result.details, arguments) == ({"a": 1, "rows": [{"b": [1]}, {"b": 2}]}, {"rows": [{}, {"b": 2}]})


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": "integer"}, 1, "1"),
        ({"pattern": "^(a+)+$", "$schema": "http://json-schema.org/draft-07/schema#"}, "aa", "a" * 100 + "b"),
        (
            {"patternProperties": {"^(a+)+$": {"type": "null"}}, "additionalProperties": False},
            {"a": None},
            {"a" * 99 + "b": 1},
        ),
        ({"items": [{"type": "string"}], "additionalItems": False}, ["a"], ["a", "b"]),
        ({"prefixItems": [{"type": "string"}], "items": False}, ["a"], [1]),
        ({"uniqueItems": True}, [{"a": 1}, {"a": 2}], [{"a": number} for number in (*range(20_000), 0)]),
        ({"type": "number"}, 1.5, float("nan")),
    ],
)
async def test_what_is_checked(workspace, schema, right, wrong):
    assert (await call(workspace, {"x": schema}, {"x": right})).details == {"x": right}
    assert (await call(workspace, {"x": schema}, {"x": wrong})).details == {"error": "invalid_arguments"}


async def test_a_reference_is_not_fetched(workspace, tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for address in (f"http://127.0.0.1:{listener.getsockname()[1]}/a", (tmp_path / "schema.json").as_uri()):
            assert "cannot be followed" in (await call(workspace, {"x": {"$ref": address}}, {"x": 1})).text
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


async def test_a_schema_that_multiplies_itself_is_given_up(workspace):
    levels = {f"l{number}": {"allOf": [{"$ref": f"#/$defs/l{number + 1}"}] * 2} for number in range(50)}
    result = await call(workspace, {"x": {"$ref": "#/$defs/l0"}}, {"x": 1}, **{"$defs": levels | {"l50": {}}})
    assert "took over" in result.text


@pytest.mark.parametrize(("schema", "said"), [({"pattern": "(?!a)b"}, "RE2"), ({"type": "text"}, "not valid")])
async def test_a_schema_that_cannot_be_kept_is_refused(workspace, schema, said):
    with pytest.raises(RequestError, match=said):
        await call(workspace, {"x": schema}, {})

"""The public surface as facts about each of its items.

A fact that starts with "requires" is a demand on the caller, and may only go. Any other is an offer, and must stay.
Running this file adds what is new to `released.json`.
"""

import dis
import inspect
import json
import pkgutil
import re
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

import typer.main
from pydantic import BaseModel

import sandbox
import sandbox.adapters
from sandbox import manage
from sandbox._cli.commands import application
from sandbox._policy import files, model
from sandbox._server.app import create_app
from sandbox._server.settings import Limits

RECORD = Path(__file__).with_name("released.json")
_MADE_BY_THE_PACKAGE = {"Job", "ToolAPI", "ToolContext", "Workspace", "WorkspaceSandboxEnvironment"}
# Their frameworks are not installed here. The programs of tests/adapters/frameworks use their public names.
_TESTED_IN_A_RIG = {"deepagents", "harbor", "mini_swe_agent", "openai_agents"}
_PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__call__", "__iter__"}


def names():
    yield from _module(sandbox)
    yield from _module(manage)


def adapters():
    for found in pkgutil.iter_modules(sandbox.adapters.__path__):
        if not found.name.startswith("_") and found.name not in _TESTED_IN_A_RIG:
            yield from _module(import_module(f"sandbox.adapters.{found.name}"))


def policy():
    schema = model.file_schema()
    yield from _schema("policy", schema, schema, is_input=True)
    yield "presets", [name for name in files.PRESETS if sandbox.SandboxPolicy.preset(name)]


def commands():
    yield from _command("sandbox", typer.main.get_command(application()))
    yield "sandbox serve --limit", list(Limits.model_fields)


def routes():
    fleet = mock.Mock(**{"settings.limits": Limits()})
    document = create_app(fleet, mock.Mock(), mock.Mock()).openapi()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield from _route(f"{method.upper()} {re.sub(r'{.*?}', '*', path)}", operation, document)


PARTS = {part.__name__: part for part in (names, adapters, policy, commands, routes)}


def _module(module):
    for name in module.__all__:
        if inspect.isclass(value := getattr(module, name)):
            yield from _class(f"{module.__name__}.{name}", value)
        else:
            yield f"{module.__name__}.{name}", _signature(value) if callable(value) else []


def _class(item, cls):
    if issubclass(cls, BaseModel):
        cls.model_rebuild()  # a deferred model has no signature yet
    yield item, [f"is a {base.__name__}" for base in cls.__mro__[1:] if base.__name__ in (*sandbox.__all__, "tuple")]
    is_made_by_users = cls.__name__ not in _MADE_BY_THE_PACKAGE and not cls.__module__.startswith("sandbox.manage.")
    if is_made_by_users and cls is not sandbox.SandboxPolicy:  # its keys are the policy's
        yield f"{item}()", _signature(cls)
    for name in _members(cls):
        if not name.startswith(("_", "model_")) or name in _PROTOCOLS:
            member = getattr(cls, name, None)
            is_method = inspect.isfunction(member) or inspect.ismethod(member)
            yield f"{item}.{name}", _signature(member) if is_method else ["attribute"]


def _members(cls):
    members = set(cls.model_fields) if issubclass(cls, BaseModel) else set()
    for base in cls.__mro__:
        if base.__module__.startswith("sandbox."):
            members |= {*vars(base), *inspect.get_annotations(base)}
            if inspect.isfunction(initialiser := vars(base).get("__init__")):
                members |= {step.argval for step in dis.get_instructions(initialiser) if step.opname == "STORE_ATTR"}
    return members


def _signature(function):
    facts = ["async" if inspect.iscoroutinefunction(function) else "plain"]
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            facts.append("*" if each.kind is each.VAR_POSITIONAL else "**")
            continue
        if each.kind is not each.KEYWORD_ONLY:
            facts.append(f"{each.name} at {position}")
        if each.kind is not each.POSITIONAL_ONLY:
            facts.append(f"{each.name}=")
        if each.default is each.empty:
            facts.append(f"requires {each.name}")
    return facts


def _command(item, command):
    facts, position = [], 0
    for each in command.params:
        if each.param_type_name == "argument":
            spellings = [f"argument {position}"]
            position += 1
        else:
            spellings = [name if each.is_flag else f"{name} VALUE" for name in (*each.opts, *each.secondary_opts)]
        facts += spellings
        if each.multiple or each.nargs == -1:
            facts.append(f"{spellings[0]} repeats")
        if each.envvar:
            facts.append(f"${each.envvar}")
        if each.required:
            facts.append(f"requires {spellings[0]}")
    yield item, facts
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _command(f"{item} {name}", subcommand)


def _route(item, operation, document):
    query = [each for each in operation.get("parameters", ()) if each["in"] != "path"]
    body = operation.get("requestBody", {})
    answers = {status: answer for status, answer in operation["responses"].items() if status.startswith("2")}
    facts = [f"{each['name']}=" for each in query] + [f"answers {status}" for status in answers]
    facts += [f"requires {each['name']}" for each in query if each["required"]]
    if body.get("required"):
        facts.append("requires a body")
    yield item, facts
    for label, message in {"body": body, **answers}.items():
        for media_type, content in message.get("content", {}).items():
            yield from _schema(
                f"{item} {label} {media_type} ", content.get("schema", {}), document, is_input=label == "body"
            )


def _schema(item, schema, document, *, is_input):
    """Alternatives yield the same item, each with its own facts."""
    if "$ref" in schema:
        target = document
        for step in schema["$ref"].split("/")[1:]:
            target = target[step]
        schema = target
    kinds = schema.get("type", [])
    facts = [kinds] if isinstance(kinds, str) else list(kinds)
    facts += [f"may be {value}" for value in schema.get("enum", [schema["const"]] if "const" in schema else [])]
    if is_input:
        facts += [f"requires {key}" for key in schema.get("required", ())]
    yield item, facts
    below = [("", each) for each in (*schema.get("anyOf", ()), *schema.get("oneOf", ()))]
    below += [(f".{key}", each) for key, each in schema.get("properties", {}).items()]
    below += [("[]", schema.get("items")), (".*", schema.get("additionalProperties"))]
    for suffix, each in below:
        if isinstance(each, dict):
            yield from _schema(item + suffix, each, document, is_input=is_input)


def current(part):
    found = {}
    for item, facts in PARTS[part]():
        found[item.strip()] = sorted({*found.get(item.strip(), ()), *facts})
    return found


def breaks(released, now):
    """What would stop a program that was written for `released`."""
    found = []
    for item, facts in released.items():
        if item not in now:
            found.append(f"{item} is gone")
            continue
        found += [f"{item} lost {fact}" for fact in facts if fact not in now[item] and not fact.startswith("requires")]
        found += [f"{item} now {fact}" for fact in now[item] if fact not in facts and fact.startswith("requires")]
    return found


def record():
    released = json.loads(RECORD.read_text())
    blocks = []
    for part in PARTS:
        now = current(part)
        if broken := breaks(released.get(part, {}), now):
            sys.exit("\n".join(["Nothing was recorded, since these break the released surface:", *broken]))
        lines = ",\n".join(f"  {json.dumps(item)}: {json.dumps(facts)}" for item, facts in sorted(now.items()))
        blocks.append(f'"{part}": {{\n{lines}\n}}')
    RECORD.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


if __name__ == "__main__":
    record()

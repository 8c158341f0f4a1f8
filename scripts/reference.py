"""Prints docs/reference.md from the docstrings of the public names. A missing docstring is an error."""

import inspect
import re
import sys
from functools import cached_property

import sandbox
from sandbox import manage

_HEADING = """# API reference

Made from the docstrings: `.venv/bin/python scripts/reference.py >docs/reference.md`.
Every name is imported from `sandbox`, but for those of [`sandbox.manage`](#sandboxmanage) at the end.
"""
_MANAGE_HEADING = """# sandbox.manage

These names are imported from `sandbox.manage`. [Managing a machine](manage.md) introduces them.
"""
_MADE_BY_THE_PACKAGE = (
    "Checkpoints",
    "Forward",
    "SandboxFiles",
    "Job",
    "SyncForward",
    "SyncJob",
    "ToolAPI",
    "ToolContext",
    "UI",
    "View",
    "Workspace",
)


def signature(function) -> str:
    """Without annotations, which would name private modules."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def described(name: str, value) -> str:
    if not (text := value.__doc__) or text.startswith(f"{name}("):  # a dataclass writes its own
        sys.exit(f"{name} has no docstring.")
    text, *sections = re.split(r"\n\n(Args|Raises|Example):\n", inspect.cleandoc(text))
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        body = re.sub(r"(?m)^    ", "", body)
        if title == "Example":
            text += f"\n\n```python\n{body}\n```"
        else:
            text += "\n\n" + re.sub(r"(?m)^(\w+):", r"- Raises `\1`:" if title == "Raises" else r"- `\1`:", body)
    return text


def members(cls: type):
    own = [base for base in reversed(cls.__mro__) if base.__module__.startswith("sandbox.")]
    for name, member in {name: member for base in own for name, member in vars(base).items()}.items():
        if name.startswith(("_", "model_", "unknown_key")):
            continue
        if isinstance(member, property | cached_property):
            yield f"**`{name}`**: {described(f'{cls.__name__}.{name}', member)}"
        elif inspect.isfunction(function := getattr(member, "__func__", member)):
            waited = "await " if inspect.iscoroutinefunction(function) else ""
            yield f"**`{waited}{name}{signature(function)}`**: {described(f'{cls.__name__}.{name}', function)}"


def fields(cls: type):
    for name, field in getattr(cls, "model_fields", getattr(cls, "__dataclass_fields__", {})).items():
        description = getattr(field, "description", None)
        if not name.startswith("_"):
            yield f"- `{name}`" + (f": {description}" if description else "")


def section(module, name: str) -> str:
    value = getattr(module, name)
    if not inspect.isclass(value):
        waited = "await " if inspect.iscoroutinefunction(value) else ""
        return f"## {name}\n\n`{waited}{name}{signature(value)}`\n\n{described(name, value)}\n"
    listed = "\n".join(fields(value))
    is_made_by_users = "__init__" in vars(value) and not listed and name not in _MADE_BY_THE_PACKAGE
    call = f"`{name}{signature(value.__init__)}`" if is_made_by_users else ""
    return "\n\n".join(filter(None, (f"## {name}", call, described(name, value), listed, *members(value)))) + "\n"


if __name__ == "__main__":
    names = sorted(sandbox.__all__, key=lambda name: (name != "Sandbox", name))
    parts = [_HEADING, *(section(sandbox, name) for name in names)]
    parts += [_MANAGE_HEADING, *(section(manage, name) for name in sorted(manage.__all__))]
    print("\n".join(parts), end="")

"""Policy files: reading them, following `extends`, and saying where a mistake is."""

import json
import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from .._base.errors import PolicyError
from .._base.places import shipped
from .._base.text import suggestion, unix_lines, utf8_text
from .sections import Section

PRESETS = (
    "default",
    "trusted",
    "read-only",
    "ci",
    "untrusted",
    "dev",
    "agent",
    "claude",
    "codex",
    "gemini",
    "opencode",
    "aider",
    "machine",
    "hosted",
    "e2b",
    "e2b-interpreter",
)
_MAX_FILE_BYTES = 1 << 20
_MAX_LAYERS = 16
_ACCUMULATING = {"protected", "hidden", "hidden_if_untracked", "deny", "ask", "redact"}
# These lists of `filesystem.setup` are long, and a policy that adds one entry should not have to repeat a preset's.
_ACCUMULATING |= {"copied", "caches", "local_caches", "git_keys", "omitted"}
_ACCUMULATING |= {"plain_keys", "screened_keys", "reference_keys", "file_keys"}
_IMAGE_KEYS = {
    "image": ("image",),
    "dockerfile": ("dockerfile", "context", "build_args", "build_target"),
    "compose": ("compose", "context", "service", "service_defaults", "variables"),
}


class Layer(NamedTuple):
    settings: dict[str, Any]
    file: Path | None = None


def is_preset_name(name: str) -> bool:
    return "/" not in name and "." not in name


def require_preset(name: str) -> str:
    if name.lower() not in PRESETS:
        raise PolicyError(f"There is no preset {name!r}; {suggestion(name, PRESETS)} (For a file, write ./{name}.)")
    return name.lower()


def read_settings(path: Path) -> dict[str, Any]:
    """The tables of a TOML or JSON file, in UTF-8 with or without a BOM."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise PolicyError(f"{path}: {error.strerror}. Name a TOML or JSON file.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise PolicyError(f"{path}: larger than 1 MiB. Name a TOML or JSON file.")
    is_json = path.suffix.lower() == ".json"
    try:
        text = unix_lines(utf8_text(data))
    except ValueError as error:
        raise PolicyError(f"{path}: {error}. Save the file as UTF-8.") from None
    try:
        settings = json.loads(text, object_pairs_hook=_unique) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"{path}: not valid {'JSON' if is_json else 'TOML'}: {error}. Correct that place.") from None
    if not isinstance(settings, dict):
        raise PolicyError(f"{path}: the top level must be an object. Put the settings between braces.")
    settings.pop("$schema", None)
    return settings


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} is given twice")
        table[key] = value
    return table


def layers(settings: dict[str, Any]) -> list[Layer]:
    """`settings` and all that it extends, the base first."""
    found = [Layer(dict(settings))]
    while (parent := found[0].settings.pop("extends", None)) is not None:
        child = found[0].file
        try:
            found.insert(0, _parent_layer(parent, child.parent if child else Path()))
        except PolicyError as error:
            raise PolicyError(f"{child}: extends: {error}" if child else str(error)) from None
        if len(found) > _MAX_LAYERS:
            raise PolicyError(f"{child}: extends: the files extend each other in a circle. Remove one `extends`.")
    return found


def _parent_layer(parent: object, directory: Path) -> Layer:
    if isinstance(parent, str) and is_preset_name(parent):
        return Layer(tomllib.loads((shipped("policy") / f"{require_preset(parent)}.toml").read_text("utf-8")))
    if not isinstance(parent, str | Path) or "\0" in str(parent):
        raise PolicyError("name one preset or one file, as text.")
    file = Path(os.path.abspath(directory / os.path.expanduser(parent)))
    settings = read_settings(file)
    _anchor_paths(settings, file.parent)
    return Layer(settings, file)


def _anchor_paths(settings: dict[str, Any], directory: Path) -> None:
    """A relative host path in a file means the same wherever the file is used from."""

    def anchored(path: object) -> object:
        if isinstance(path, list):
            return [anchored(each) for each in path]
        return os.path.normpath(directory / path) if isinstance(path, str) and path[:1] not in "~" else path

    filesystem = settings.get("filesystem")
    paths = [(settings, "audit_log"), (filesystem, "readable"), (filesystem, "writable")]
    paths += [(settings.get("container"), key) for key in ("dockerfile", "compose", "context")]
    for table, key in paths:
        if isinstance(table, dict) and key in table:
            table[key] = anchored(table[key])


def merge(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Tables merge, the lists named above accumulate, and everything else replaces."""
    merged = dict(base)
    for key, value in over.items():
        below = merged.get(key)
        if isinstance(below, dict) and isinstance(value, BaseModel):
            value = value.model_dump(exclude_unset=True)
        if isinstance(below, dict) and isinstance(value, dict):
            if key == "container":
                below = _without_other_images(below, value)
            value = merge(below, value)
        elif key in _ACCUMULATING and isinstance(below, list | tuple) and isinstance(value, list | tuple):
            value = [*(each for each in below if each not in value), *value]
        merged[key] = value
    return merged


def _without_other_images(below: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """One way to say what runs takes the place of another, so that --image overrules a policy's Dockerfile."""
    if not any(over.get(way) for way in _IMAGE_KEYS):
        return below
    replaced = {key for way, keys in _IMAGE_KEYS.items() if below.get(way) and not over.get(way) for key in keys}
    return {key: value for key, value in below.items() if key not in replaced}


def flatten(stack: list[Layer]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in stack:
        merged = merge(merged, layer.settings)
    return merged


def mistakes(model: type[Section], settings: dict[str, Any], origin: str) -> Iterator[str]:
    """One line for each mistake: the file that made it, the key and the remedy."""
    stack = layers(settings)
    merged = flatten(stack)

    def line(keys: tuple[str, ...], shown: tuple[str, ...], message: str) -> str:
        culprit = next((layer.file for layer in reversed(stack) if _sets(layer.settings, keys)), None)
        return ": ".join(filter(None, (str(culprit or origin), ".".join(shown), message)))

    # An unknown key stops its table's validation, so take those out first and report the rest as well.
    for keys, message in list(_remove_unknown_keys(model, merged)):
        yield line(keys, keys[:-1], message)
    try:
        model.model_validate(merged)
    except ValidationError as error:
        for each in error.errors():
            keys = tuple(str(key) for key in each["loc"] if not str(key).startswith("["))
            message = each["msg"].removeprefix("Value error, ").replace("a valid tuple", "a list, in brackets")
            if keys == ("network",):
                message += ', or a list such as ["api.example.com"]'
            elif keys == ("version",):
                message += "; a later format needs a newer release of workspace-sandbox"
            yield line(keys, keys, message)


def _remove_unknown_keys(model: type[Section], table: dict[str, Any]) -> Iterator[tuple[tuple[str, ...], str]]:
    for key, value in list(table.items()):
        if (field := model.model_fields.get(key)) is None:
            del table[key]
            yield (key,), model.unknown_key(key)
        elif isinstance(value, dict) and isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            table[key] = dict(value)
            for keys, message in _remove_unknown_keys(field.annotation, table[key]):
                yield (key, *keys), message


def _sets(settings: Any, keys: tuple[str, ...]) -> bool:
    for key in keys:
        if not isinstance(settings, dict):
            break
        if key not in settings:
            return False
        settings = settings[key]
    return True

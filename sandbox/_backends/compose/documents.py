"""From the text of a Compose file to its model. No I/O. Mistakes raise `ValueError`."""

from collections.abc import Callable
from typing import Any

import yaml  # type: ignore[import-untyped]
from pydantic import ValidationError

from .model import ComposeFile, Service

# Aliases let a small file stand for a huge one.
_MAX_VALUES = 50_000
_TOO_LARGE = f"it stands for over {_MAX_VALUES:,} values. Use fewer aliases"
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """All scalars but null stay text. PyYAML would read `no` as false and `22:22` as a number, and Compose does not."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [resolver for resolver in resolvers if resolver[0] in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > _MAX_VALUES:
            raise ValueError(_TOO_LARGE)


def parse(text: str, interpolate: Callable[[str], str], defaults: dict[str, Any]) -> ComposeFile:
    """`defaults` holds, by service, the keys that it has unless the file sets them."""
    count = 0

    def with_values(node: Any) -> Any:
        nonlocal count
        count += 1
        if count > _MAX_VALUES:
            raise ValueError(_TOO_LARGE)
        if isinstance(node, dict):
            return {key: with_values(value) for key, value in node.items()}
        if isinstance(node, list):
            return [with_values(value) for value in node]
        return interpolate(node) if isinstance(node, str) else node

    try:
        file = ComposeFile.model_validate(with_values(yaml.load(text, _Loader)))
        for name, keys in defaults.items():
            own = file.services.get(name, Service())
            given = {key: getattr(own, key) for key in own.model_fields_set}
            file.services[name] = Service.model_validate(keys).model_copy(update=given)
        return file
    except yaml.YAMLError as error:
        raise ValueError(f"not valid YAML: {' '.join(str(error).split())}. Correct that place") from None
    except RecursionError:
        raise ValueError("it is nested too deeply, or an alias refers to itself. Flatten it") from None
    except ValidationError as error:
        raise ValueError("; ".join(_described(each) for each in error.errors())) from None


def _described(mistake: Any) -> str:
    place = ".".join(str(key) for key in mistake["loc"] if key != "[key]")
    message = mistake["msg"].removeprefix("Value error, ")
    if mistake["type"] == "literal_error":
        message = f"{mistake['input']!r:.60} is not allowed in a sandbox. {message}"
    return f"{place}: {message}" if place else message

"""`Tool`: something a model can call."""

import inspect
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, overload

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from .._base.errors import RequestError
from .context import ToolContext
from .results import describe_mistakes

if TYPE_CHECKING:
    from .schemas import Schema

HOOKS = ("on_session", "render_call", "render_result")


class Parameters(BaseModel):
    """The base of our own tools' parameters. A misspelt argument is refused rather than dropped."""

    model_config = ConfigDict(extra="forbid", defer_build=True, allow_inf_nan=False)


@dataclass(frozen=True)
class Tool:
    """`execute(params, ctx)` is async, or plain and run in a thread. It returns text or a `ToolResult`.

    `parameters` is a pydantic model, or a JSON Schema. With the latter, `params` is a dictionary.
    """

    name: str
    description: str
    parameters: type[BaseModel] | Mapping[str, Any]
    execute: Callable[[Any, ToolContext], Any]
    _: KW_ONLY
    label: str = ""  # for people; the name if empty
    read_only: bool = False  # changes nothing, so a read-only policy offers it
    hidden: bool = False  # not offered to the model unless asked for by name
    secrets: Sequence[str] = ()  # the policy's secrets that `ctx.secrets` gives it
    on_session: Callable[..., Any] | None = None
    render_call: Callable[..., Any] | None = None
    render_result: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise RequestError(f"{self.name!r} cannot name a tool. Use 1 to 64 letters, digits, '_' and '-'.")
        is_model = isinstance(self.parameters, type) and issubclass(self.parameters, BaseModel)
        if not (is_model or isinstance(self.parameters, Mapping)):
            raise RequestError(
                f"The parameters of the tool {self.name!r} must be a pydantic model class or a JSON Schema."
            )
        if not isinstance(self.description, str) or not isinstance(self.label, str):
            raise RequestError(f"The description and the label of the tool {self.name!r} must be text.")
        if not callable(self.execute) or isinstance(self.secrets, str):
            raise RequestError(f"The tool {self.name!r} needs a function as `execute`, and a list as `secrets`.")
        _refuse_generator(self.execute, self.name)
        object.__setattr__(self, "label", self.label or self.name)

    @cached_property
    def _schema(self) -> "Schema":
        from .schemas import Schema

        return Schema(dict(self.parameters) if isinstance(self.parameters, Mapping) else None)

    @cached_property
    def input_schema(self) -> dict[str, Any]:
        """The JSON Schema of the parameters."""
        if isinstance(self.parameters, Mapping):
            return self._schema.json
        schema = self.parameters.model_json_schema()
        if "$ref" not in schema:
            return schema
        # The schema of a recursive model is only a reference at the top, where clients expect an object.
        name = schema.pop("$ref").rpartition("/")[2]
        return {**schema["$defs"][name], **schema}

    def to_anthropic(self) -> dict[str, Any]:
        """As an entry of `tools` in Anthropic's Messages API."""
        return {"name": self.name, "description": self.description, "input_schema": self.input_schema}

    def to_openai(self, *, responses: bool = False) -> dict[str, Any]:
        """For Chat Completions, or with `responses=True` for the Responses API."""
        function = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        if responses:
            return {"type": "function", **function, "strict": False}
        return {"type": "function", "function": function}


def validated(tool: Tool, arguments: object) -> BaseModel | dict[str, Any]:
    if isinstance(tool.parameters, Mapping):
        return tool._schema.validated(tool.name, arguments)
    try:
        if isinstance(arguments, str):  # as OpenAI's models give them
            return tool.parameters.model_validate_json(arguments or "{}")
        return tool.parameters.model_validate({} if arguments is None else arguments)
    except ValidationError as error:
        raise RequestError(describe_mistakes(tool.name, error, list(tool.parameters.model_fields))) from None


def _refuse_generator(function: Callable[..., Any], name: str) -> None:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise RequestError(f"The tool {name!r} yields. Return its result, and send partial ones with ctx.update.")


class ToolList(list[Tool]):
    """The tools that the model may see now."""

    def to_anthropic(self) -> list[dict[str, Any]]:
        """As `tools` in Anthropic's Messages API."""
        return [each.to_anthropic() for each in self]

    def to_openai(self, *, responses: bool = False) -> list[dict[str, Any]]:
        """As `tools` in OpenAI's Chat Completions, or with `responses=True` in its Responses API."""
        return [each.to_openai(responses=responses) for each in self]


@overload
def tool(function: Callable[..., Any], /, **options: Any) -> Tool: ...
@overload
def tool(**options: Any) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a tool of a typed function. A parameter of type `ToolContext` gets the context; `options` go to `Tool`."""
    if function is None:
        return lambda function: tool(function, **options)
    _refuse_generator(function, function.__name__)
    types = typing.get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    contexts = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in types or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise RequestError(f"{function.__name__}: give {name!r} a type, and make it an ordinary parameter.")
        if types[name] is ToolContext:
            contexts.append(name)
        else:
            fields[name] = (types[name], ... if parameter.default is parameter.empty else parameter.default)

    def call(params: BaseModel, context: ToolContext) -> Any:
        return function(**dict(params), **dict.fromkeys(contexts, context))

    async def call_async(params: BaseModel, context: ToolContext) -> Any:
        return await call(params, context)

    return Tool(
        parameters=create_model(function.__name__, __base__=Parameters, **fields),
        execute=call_async if inspect.iscoroutinefunction(function) else call,
        **{"name": function.__name__, "description": inspect.getdoc(function) or "", **options},
    )

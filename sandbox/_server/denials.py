"""A tool call that the policy refuses is answered with 200, so the gate must be told that it was a denial."""

from starlette.types import Scope

from .. import ToolResult
from .problems import Refusal

_OF_COMMANDS = ("command_denied", "commands_disabled", "not_approved")
_OF_FILES = ("outside_workspace", "hidden", "protected", "read_only")


def note_denial(scope: Scope, result: ToolResult) -> None:
    if result.is_error and (code := result.details.get("error")) in (*_OF_COMMANDS, *_OF_FILES):
        scope["refusal"] = Refusal(403, str(code), result.text)

"""What commands and tools give back."""

import base64
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, computed_field, model_validator

from .errors import SandboxError


class Notice(str):
    """A notice's text, with a `code` and `details`, so that no program of ours has to read the English.

    | Code | Details |
    |---|---|
    | `host_denied` | `destination`: the entry of the allow-list that would let it through |
    | `command_denied`, `not_approved`, `audit_failed` | |
    | `held` | |
    | `process_limit`, `disk_limit` | |
    | `shell_replaced` | |
    """

    code: str
    details: dict[str, str]

    def __new__(cls, text: str, code: str = "", **details: str) -> Self:
        notice = super().__new__(cls, text)
        notice.code = code
        notice.details = details
        return notice


def notices_with(code: str, notices: Iterable[str]) -> list[Notice]:
    return [each for each in notices if isinstance(each, Notice) and each.code == code]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid")


class RunResult(_Record):
    """How a command ended. Death by signal N is exit code 128 + N."""

    exit_code: int
    stdout: str = ""
    stderr: str = ""
    killed: bool = False
    timed_out: bool = False
    truncated: bool = False
    out_of_memory: bool = False
    duration: float = 0.0
    cpu_time: float = 0.0  # seconds, of all its processes that had ended by its exit
    peak_memory: int = 0  # bytes, of the largest of those
    notices: tuple[str, ...] = ()  # what the sandbox has to say: denials, restored files, restarts
    # The bytes of each stream that is not valid UTF-8. Any other is its text, and so costs nothing more.
    _undecodable: dict[str, bytes] | None = PrivateAttr(None)

    @property
    def stdout_bytes(self) -> bytes:
        """`stdout` as the command wrote it. It is redacted and cut as the text is."""
        return self._bytes_of("stdout", self.stdout)

    @property
    def stderr_bytes(self) -> bytes:
        """As `stdout_bytes`."""
        return self._bytes_of("stderr", self.stderr)

    def _bytes_of(self, stream: str, text: str) -> bytes:
        return (self._undecodable or {}).get(stream) or text.encode(errors="replace")


def result_with_output(stdout: bytes, stderr: bytes, *, notices: Iterable[str] = (), **fields: Any) -> RunResult:
    """`fields` are numbers and truth values that we have worked out, so they need no validation.

    A process's first validation makes pydantic search every installed package for plugins. Later ones are quicker
    than doing without.
    """
    undecodable = {}
    for stream, data in (("stdout", stdout), ("stderr", stderr)):
        try:
            fields[stream] = data.decode()
        except UnicodeDecodeError:
            fields[stream] = data.decode(errors="replace")
            undecodable[stream] = data
    build = RunResult if RunResult.__pydantic_complete__ else RunResult.model_construct
    result = build(notices=tuple(map(str, notices)), **fields)
    if undecodable:
        result._undecodable = undecodable
    return result


def bytes_as_json(result: RunResult) -> dict[str, str]:
    """What the JSON form of a result lacks, for another process of ours. It is nearly always empty."""
    return {stream: base64.b64encode(data).decode() for stream, data in (result._undecodable or {}).items()}


def restore_bytes(result: RunResult, encoded: Mapping[str, str]) -> None:
    if encoded:
        result._undecodable = {stream: base64.b64decode(data) for stream, data in encoded.items()}


class TextBlock(_Record):
    """Text in a result."""

    type: Literal["text"] = "text"
    text: str


class ImageBlock(_Record):
    """An image in a result; `data` is in base64."""

    type: Literal["image"] = "image"
    data: str  # base64
    mime_type: str


class _Content(_Record):
    content: list[TextBlock | ImageBlock] = Field(default_factory=list)
    details: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, data: Any) -> Any:
        """`text="…"` and `content="…"` both stand for one text block."""
        if isinstance(data, dict) and ("text" in data or isinstance(data.get("content"), str)):
            data = dict(data)
            text = data.pop("text", None)
            if isinstance(content := data.get("content", text), str):
                data["content"] = [TextBlock(text=content)]
        return data

    @classmethod
    def of(cls, text: str, **fields: Any) -> Self:
        """One with a single text block."""
        return cls(content=[TextBlock(text=text)], **fields)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def text(self) -> str:
        """The text blocks, joined by line breaks."""
        return "\n".join(block.text for block in self.content if isinstance(block, TextBlock))


class ToolResult(_Content):
    """`text` is for the model, `details` for programs. A failure has a stable code in `details["error"]`."""

    is_error: bool = False

    @classmethod
    def from_error(cls, error: BaseException) -> Self:
        """The result that a model gets when a tool raises `error`."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, SandboxError):
            return cls.of(str(error), details={"error": error.code}, is_error=True)
        return cls.of(
            f"The tool failed: {type(error).__name__}: {error}", details={"error": "tool_failed"}, is_error=True
        )


class ToolUpdate(_Content):
    """A partial result: a line of a command's output, or a tool's progress."""

    call_id: str = ""
    stream: Literal["stdout", "stderr"] | None = None


class Enforcement(_Record):
    """What holds for this sandbox's commands, and what does not."""

    backend: str
    mechanism: str
    reason: str
    enforced: tuple[str, ...]
    not_enforced: tuple[str, ...]
    # For protected files that exist. One that a command creates is always removed afterwards.
    protection: Literal["prevented", "restored", "none"]

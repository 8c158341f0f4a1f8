"""A call and its result in a box. Whatever a renderer makes, the terminal gets only text and colours."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import anyio
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.segment import Segment, Segments
from rich.text import Text

from .. import UI, RenderOptions, TextBlock, Theme, Tool, ToolResult, ToolUpdate
from .._base.concurrency import owned_tasks, resolved
from .._base.text import printable, shorten
from .endings import complain

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_FRAME_SECONDS = 0.1
_MAX_LIVE_TEXT = 8000
_BORDERS = 4  # columns
_THEME = Theme()


class Drawing:
    def __init__(self, file: IO[str], name: str, tool: Tool | None, arguments: str, *, expanded: bool) -> None:
        self._console = Console(file=file, markup=False, emoji=False, highlight=False)
        self._live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self._label = printable(tool.label if tool else name).replace("\n", " ")
        self._hooks = {"call": tool and tool.render_call, "result": tool and tool.render_result}
        self._arguments, self._expanded = _shown_arguments(arguments), expanded
        self._so_far = ToolResult()
        self._questions = 0

    def on_update(self, update: ToolUpdate) -> None:
        """Output adds up; any other update replaces the one before."""
        if update.stream:
            self._so_far = ToolResult.of((self._so_far.text + update.text)[-_MAX_LIVE_TEXT:])
        else:
            self._so_far = ToolResult(content=update.content, details=update.details)

    async def follow(self, call: Callable[..., Any], ui: UI | None) -> ToolResult:
        try:
            async with owned_tasks() as tasks:
                if self._console.is_terminal:
                    tasks.start_soon(self._animate)
                result: ToolResult = await call(on_update=self.on_update, ui=ui and _Pausing(ui, self._paused))
        finally:
            self._clear()
        self._console.print(await self._box(result, RenderOptions(expanded=self._expanded)))
        return result

    async def _animate(self) -> None:
        frame = 0
        while True:
            await anyio.sleep(_FRAME_SECONDS)
            with anyio.CancelScope(shield=True):  # a renderer in the sandbox that is cut short costs its process
                box = await self._box(self._so_far, RenderOptions(False, True, frame := frame + 1))
            if not self._questions:
                self._live.start()
                self._live.update(box, refresh=True)

    def _clear(self) -> None:
        self._live.update("")
        self._live.stop()

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._questions += 1
        self._clear()
        try:
            yield
        finally:
            self._questions -= 1

    async def _box(self, result: ToolResult, options: RenderOptions) -> Panel:
        texts = [block.text if isinstance(block, TextBlock) else f"[{block.mime_type}]" for block in result.content]
        shown = ToolResult.of(printable("\n".join(texts)), details=_printable(result.details), is_error=result.is_error)
        parts = (
            await self._rendered("call", Theme.plain_call, self._arguments, _THEME),
            await self._rendered("result", Theme.plain_result, shown, options, _THEME, self._arguments),
        )
        mark, style = ("✗", _THEME.error) if result.is_error else ("✓", _THEME.success)
        if options.is_partial:
            mark, style = _SPINNER[options.spinner_frame % len(_SPINNER)], _THEME.muted
        return Panel(Group(*parts), title=Text(f"{mark} {self._label}"), title_align="left", border_style=style)

    async def _rendered(self, part: str, plain: Callable[..., Text], *arguments: Any) -> Segments:
        if hook := self._hooks[part]:
            try:
                if (made := await resolved(hook(*arguments))) is not None:
                    return self._harmless(made)
            except (Exception, SystemExit) as error:
                self._hooks[part] = None
                with self._paused():
                    complain(shorten(f"render_{part} of {self._label} failed, so plain text is shown: {error!r}", 500))
        return self._harmless(plain(*arguments))

    def _harmless(self, made: RenderableType) -> Segments:
        """Checked after rendering too, since a renderer may show text from anywhere."""
        if isinstance(made, str | Text) and not made:
            return Segments([])
        options = self._console.options.update_width(max(self._console.width - _BORDERS, 1))
        return Segments(
            Segment(printable(text), style and style.clear_meta_and_links())
            for line in self._console.render_lines(made, options, pad=False, new_lines=True)
            for text, style, control in line
            if not control
        )


class _Pausing:
    """Takes the live box away while a person is asked."""

    def __init__(self, ui: UI, paused: Callable[[], Any]) -> None:
        self._ui, self._paused = ui, paused

    def __getattr__(self, method: str) -> Any:
        async def ask(*arguments: Any) -> Any:
            with self._paused():
                return await getattr(self._ui, method)(*arguments)

        return ask


def _shown_arguments(text: str) -> dict[str, Any]:
    try:
        arguments = _printable(json.loads(text))
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _printable(value: Any) -> Any:
    if isinstance(value, dict):
        return {printable(key): _printable(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_printable(each) for each in value]
    return printable(value) if isinstance(value, str) else value

"""What a renderer is given, and the renderers of the built-in tools."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._base.results import ToolResult

if TYPE_CHECKING:
    from rich.text import Text

_Arguments = Mapping[str, Any]
_COLLAPSED_LINES = 12


@dataclass(frozen=True)
class Theme:
    """Each field is a rich style."""

    accent: str = "bold cyan"
    muted: str = "dim"
    success: str = "green"
    warning: str = "yellow"
    error: str = "red"

    def text(self, text: str, style: str = "") -> "Text":
        """Never read as markup."""
        from rich.text import Text

        return Text(text, style, overflow="fold")

    @staticmethod
    def plain_call(arguments: _Arguments, theme: "Theme") -> "Text":
        """The `render_call` of a tool that has none."""
        return theme.text(" ".join(f"{name}={value!r:.200}" for name, value in arguments.items()), theme.muted)

    @staticmethod
    def plain_result(result: ToolResult, options: "RenderOptions", theme: "Theme", arguments: _Arguments) -> "Text":
        """The `render_result` of a tool that has none."""
        style = theme.error if result.is_error else ""
        return _lines(((line, style) for line in result.text.splitlines()), options, theme, tail=options.is_partial)


@dataclass(frozen=True)
class RenderOptions:
    """How a result is to be drawn: whole or in short, and whether the call still runs."""

    expanded: bool = True
    is_partial: bool = False
    spinner_frame: int = 0  # counts up while the call runs


def _lines(rows: Iterable[tuple[str, str]], options: RenderOptions, theme: Theme, *, tail: bool = False) -> "Text":
    shown = list(rows)
    left_out = len(shown) - _COLLAPSED_LINES
    if left_out > 0 and not options.expanded:
        note = (f"… {left_out:,} more lines", theme.muted)
        shown = [note, *shown[left_out:]] if tail else [*shown[:_COLLAPSED_LINES], note]
    return theme.text("\n").join(theme.text(*row) for row in shown)


def _subject(name: str, prefix: str = "") -> Callable[[_Arguments, Theme], "Text"]:
    """A `render_call` that shows the argument `name` first, and leaves out those that hold a file's text."""

    def render(arguments: _Arguments, theme: Theme) -> "Text":
        rest = {
            key: value for key, value in arguments.items() if key not in (name, "content", "old_string", "new_string")
        }
        parts = (theme.text(f"{prefix}{arguments.get(name, '')}", theme.accent), Theme.plain_call(rest, theme))
        return theme.text(" ").join(part for part in parts if part)

    return render


def _diff(result: ToolResult, options: RenderOptions, theme: Theme, arguments: _Arguments) -> "Text":
    if result.is_error or "diff" not in result.details:
        return Theme.plain_result(result, options, theme, arguments)
    styles = {"+": theme.success, "-": theme.error, "@": theme.muted}
    rows = [(line, styles.get(line[:1], "")) for line in result.details["diff"].splitlines()[2:]]
    return _lines([(result.text.partition("\n")[0], ""), *rows], options, theme)


def _highlighted(pattern: str, *, tail: bool = False) -> Callable[..., "Text"]:
    """Dims what the tool adds around the content: numbers, paths and notes."""

    def render(result: ToolResult, options: RenderOptions, theme: Theme, arguments: _Arguments) -> "Text":
        style = theme.error if result.is_error and "stdout" not in result.details else ""
        text = _lines(((line, style) for line in result.text.splitlines()), options, theme, tail=tail)
        text.highlight_regex(pattern, theme.muted)
        return text

    return render


_NOTE = r"(?m)^\[.*\]$"
BUILT_IN: dict[str, dict[str, Any]] = {
    "read_file": {"render_call": _subject("path"), "render_result": _highlighted(rf"{_NOTE}|^ *\d+\t")},
    "write_file": {"render_call": _subject("path")},
    "edit_file": {"render_call": _subject("path"), "render_result": _diff},
    "glob": {"render_call": _subject("pattern"), "render_result": _highlighted(_NOTE)},
    "grep": {"render_call": _subject("pattern"), "render_result": _highlighted(rf"{_NOTE}|^[^:\n]*:\d+:")},
    "bash": {"render_call": _subject("command", "$ "), "render_result": _highlighted(_NOTE, tail=True)},
    "job": {"render_call": _subject("action"), "render_result": _highlighted(_NOTE, tail=True)},
    "resolve": {"render_call": _subject("action")},
}

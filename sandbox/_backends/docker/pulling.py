"""The engine's events about layers, summed up as one bar. Engines differ in all but `status` and `progressDetail`."""

from typing import Any

from ..._base.progress import Bar

_STEP = 10  # percent; in a log, each report is a line
# The share of a layer's work that is done when a stage begins, and when it ends.
_STAGES = {
    "Pulling fs layer": (0.0, 0.0),
    "Waiting": (0.0, 0.0),
    "Downloading": (0.0, 0.7),
    "Verifying Checksum": (0.7, 0.7),
    "Download complete": (0.7, 0.7),
    "Extracting": (0.7, 1.0),
    "Pull complete": (1.0, 1.0),
}


class Layers:
    """Each layer counts the same, since its size is told only when its turn comes."""

    def __init__(self) -> None:
        self._done: dict[str, float] = {}
        self._shown = 0

    def hear(self, event: dict[str, Any]) -> Bar | None:
        """A bar, if it has grown by a step. It is full only at the `end`, since more layers may be announced."""
        if "id" not in event or event.get("status") not in _STAGES:
            return None
        start, end = _STAGES[event["status"]]
        detail = event.get("progressDetail") or {}
        share = min(detail.get("current", 0) / detail["total"], 1) if detail.get("total", 0) > 0 else 0
        self._done[event["id"]] = start + share * (end - start)
        percent = int(100 * sum(self._done.values()) / len(self._done))
        percent = min(percent - percent % _STEP, 100 - _STEP)
        if percent <= self._shown:
            return None
        self._shown = percent
        return Bar("Layers", percent)

    def end(self) -> Bar | None:
        """The full bar, if one was begun."""
        was_begun = self._shown > 0
        self._done, self._shown = {}, 0
        return Bar("Layers", 100) if was_begun else None

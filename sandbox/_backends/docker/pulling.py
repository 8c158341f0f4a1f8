"""The engine's events about layers, summed up as one bar. Engines differ in all but `status` and `progressDetail`."""

from typing import Any

from ..._base.progress import Bar

_STEP_PERCENT = 10  # The steps are coarse because in a log each report is a line.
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


class PullProgress:
    """Each layer counts the same, since the engine tells its size only when its turn comes."""

    def __init__(self) -> None:
        self._share_done: dict[str, float] = {}  # By the layer's id.
        self._shown_percent = 0

    def update(self, event: dict[str, Any]) -> Bar | None:
        """Returns a bar if it has grown by a step."""
        if "id" not in event or event.get("status") not in _STAGES:
            return None
        start, end = _STAGES[event["status"]]
        self._share_done[event["id"]] = start + _share_of_stage(event) * (end - start)

        percent = int(100 * sum(self._share_done.values()) / len(self._share_done))
        percent -= percent % _STEP_PERCENT
        # Only `finish` fills the bar, since more layers may yet be announced.
        percent = min(percent, 100 - _STEP_PERCENT)
        if percent <= self._shown_percent:
            return None
        self._shown_percent = percent
        return Bar("Layers", percent)

    def finish(self) -> Bar | None:
        """Returns the full bar, if one has been shown. A later pull starts from nothing."""
        was_shown = self._shown_percent > 0
        self._share_done = {}
        self._shown_percent = 0
        return Bar("Layers", 100) if was_shown else None


def _share_of_stage(event: dict[str, Any]) -> float:
    detail = event.get("progressDetail") or {}
    total = detail.get("total", 0)
    if total <= 0:
        return 0
    return float(min(detail.get("current", 0) / total, 1))

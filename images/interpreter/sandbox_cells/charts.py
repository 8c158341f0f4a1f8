"""Reads the data back from a figure of matplotlib's, in the form that E2B's SDKs parse.

A figure keeps what was drawn, and not the call that drew it. So the kind of a chart is told from its shapes. Only the
first kind that fits is described, and a chart of no known kind has the type "unknown".
"""

import re
from typing import Any

from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.category import StrCategoryFormatter
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch, Wedge

from .values import plain

Json = dict[str, Any]
_DATE_FORMATTERS = (dates.AutoDateFormatter, dates.ConciseDateFormatter, dates.DateFormatter)


def describe(figure: Figure) -> Json | None:
    charts = [_chart(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    if len(charts) > 1:
        return {"type": "superchart", "title": figure.get_suptitle() or None, "elements": charts}
    return charts[0] if charts else None


def _chart(axes: Axes) -> Json:
    chart: Json = {"title": axes.get_title() or None}
    if slices := _slices(axes):
        return chart | {"type": "pie", "elements": slices}
    chart |= _labelled("x", axes.xaxis) | _labelled("y", axes.yaxis)
    if bars := _bars(axes):
        return chart | {"type": "bar", "elements": bars}
    if boxes := _boxes(axes):
        return chart | {"type": "box_and_whisker", "elements": boxes}
    chart |= _scaled("x", axes.xaxis) | _scaled("y", axes.yaxis)
    # A line with no points is an entry for the legend, and one in other coordinates is a guide, as from `axhline`.
    lines = [each for each in axes.lines if len(each.get_xydata()) and each.get_transform() == axes.transData]
    clouds = [each for each in axes.collections if isinstance(each, PathCollection) and len(each.get_offsets())]
    series = [(each, each.get_offsets()) for each in clouds] + [(each, each.get_xydata()) for each in lines]
    if not series:
        return chart | {"type": "unknown", "elements": []}
    elements = [
        {"label": _name(artist, number), "points": _points(axes, points)}
        for number, (artist, points) in enumerate(series)
    ]
    return chart | {"type": "scatter" if clouds else "line", "elements": elements}


def _name(artist: Any, number: int) -> str:
    """Names that matplotlib made up start with an underscore."""
    label = artist.get_label()
    return label if label and not label.startswith("_") else f"Group {number}"


def _labelled(side: str, axis: Axis) -> Json:
    label = axis.get_label_text()
    unit = re.search(r"[(\[]([^()\[\]]+)[)\]]\s*$", label)
    return {f"{side}_label": label or None, f"{side}_unit": unit[1] if unit else None}


def _scale(axis: Axis) -> str:
    formatter = axis.get_major_formatter()
    if isinstance(formatter, _DATE_FORMATTERS):
        return "datetime"
    if isinstance(formatter, StrCategoryFormatter):
        return "categorical"
    return axis.get_scale()


def _scaled(side: str, axis: Axis) -> Json:
    ticks = axis.get_ticklocs()
    is_categorical = _scale(axis) == "categorical"
    return {
        f"{side}_scale": _scale(axis),
        f"{side}_ticks": [float(each) for each in ticks] if is_categorical else _values(axis, ticks),
        f"{side}_tick_labels": [each.get_text() for each in axis.get_ticklabels()],
    }


def _values(axis: Axis, positions: Any) -> list[object]:
    """Positions on an axis, as what they stand for. A masked one is None."""
    numbers = [None if each is None else plain(float(each)) for each in positions.tolist()]
    if _scale(axis) == "datetime":
        return [None if each is None else dates.num2date(each).isoformat() for each in numbers]
    if _scale(axis) == "categorical":
        return [None if each is None else axis.get_major_formatter()(each) for each in numbers]
    return numbers


def _points(axes: Axes, points: Any) -> list[tuple[object, object]]:
    return list(zip(_values(axes.xaxis, points[:, 0]), _values(axes.yaxis, points[:, 1]), strict=True))


def _label_at(axis: Axis, position: float) -> str:
    """Bars of several groups stand beside their tick. On an axis of plain numbers, the position is the label."""
    if _scale(axis) == "datetime":
        return dates.num2date(position).isoformat()
    ticks = list(zip(axis.get_ticklocs(), axis.get_ticklabels(), strict=False))
    has_own_ticks = _scale(axis) == "categorical" or not axis.isDefault_majloc
    if not (ticks and has_own_ticks):
        return f"{position:.12g}"
    return min(ticks, key=lambda tick: abs(tick[0] - position))[1].get_text()


def _slices(axes: Axes) -> list[Json]:
    """matplotlib works out angles in single precision, so further digits are noise."""
    return [
        {"label": each.get_label(), "angle": round(float(abs(each.theta2 - each.theta1)), 4), "radius": plain(each.r)}
        for each in axes.patches
        if isinstance(each, Wedge)
    ]


def _bars(axes: Axes) -> list[Json]:
    bars = []
    groups = [each for each in axes.containers if isinstance(each, BarContainer)]
    for number, group in enumerate(groups):
        for bar in group:
            if group.orientation == "horizontal":
                label = _label_at(axes.yaxis, bar.get_y() + bar.get_height() / 2)
                value = bar.get_width()
            else:
                label = _label_at(axes.xaxis, bar.get_x() + bar.get_width() / 2)
                value = bar.get_height()
            bars.append({"label": label, "group": _name(group, number), "value": plain(value)})
    return bars


def _boxes(axes: Axes) -> list[Json]:
    for axis, columns in ((axes.xaxis, slice(None)), (axes.yaxis, slice(None, None, -1))):
        lines = [each.get_xydata()[:, columns].tolist() for each in axes.lines if each.get_linestyle() != "None"]
        marks = [each.get_xydata()[:, columns].tolist() for each in axes.lines if each.get_linestyle() == "None"]
        filled = [
            each.get_path().vertices[:5, columns].tolist() for each in axes.patches if isinstance(each, PathPatch)
        ]
        strokes = [each for each in lines if len(each) == 2]
        dots = [point for each in marks for point in each]
        outlines = [each for each in lines + filled if len(each) == 5 and each[0] == each[-1]]
        boxes = [_box(axis, outline, strokes, dots) for outline in outlines]
        if boxes and all(boxes):
            return boxes
    return []


def _box(axis: Axis, outline: list[list[float]], strokes: list[Any], dots: list[list[float]]) -> Json | None:
    """Each point is a position across the box, and a value. None if the outline has no whiskers or no median."""
    left, right = min(x for x, _ in outline), max(x for x, _ in outline)
    bottom, top = min(y for _, y in outline), max(y for _, y in outline)
    whiskers = [y1 for (x0, y0), (x1, y1) in strokes if left < x0 == x1 < right and y0 in (bottom, top)]
    medians = [y0 for (x0, y0), (x1, y1) in strokes if y0 == y1 and (x0, x1) == (left, right)]
    if len(whiskers) != 2 or not medians:
        return None
    low, high = sorted(whiskers)
    return {
        "label": _label_at(axis, (left + right) / 2),
        "min": low,
        "first_quartile": bottom,
        "median": medians[0],
        "third_quartile": top,
        "max": high,
        "outliers": [y for x, y in dots if left < x < right and not low <= y <= high],
    }

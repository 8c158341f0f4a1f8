"""Loaded into each Python kernel. It adds the data of charts and tables to what a cell displays."""

import importlib
import site
import sys
from collections.abc import Callable
from typing import Any

from IPython import get_ipython
from IPython.core.formatters import BaseFormatter
from PIL import ImageShow

from .values import plain

MAX_CELLS = 1_000_000


def _table(frame: Any) -> dict[str, Any]:
    if frame.size > MAX_CELLS:
        raise ValueError(f"it has over {MAX_CELLS:,} values")
    return {str(name): [plain(each) for each in column] for name, column in frame.items()}


def _chart(figure: Any) -> dict[str, Any] | None:
    from .charts import describe  # It imports matplotlib, which is slow.

    return describe(figure)


def _add_format(format_type: str, module: str, name: str, describe: Callable[[Any], object]) -> None:
    """Not by `for_type`, since matplotlib removes each such entry for its figures."""

    class Formatter(BaseFormatter):
        def __call__(self, value: object) -> object:
            if not isinstance(value, getattr(sys.modules.get(module), name, ())):
                return None
            try:
                return describe(value)
            except Exception as error:  # The picture or the text is still worth having.
                print(f"The data of a {name} was left out: {error}", file=sys.stderr)
                return None

    display = get_ipython().display_formatter
    display.formatters[format_type] = Formatter(parent=display)


def install() -> None:
    _add_format("e2b/data", "pandas", "DataFrame", _table)
    _add_format("e2b/chart", "matplotlib.figure", "Figure", _chart)
    ImageShow.register(ImageShow.IPythonViewer, 0)
    # Python leaves this directory off the path if it does not exist yet, and `pip install` may make it later.
    if site.getusersitepackages() not in sys.path:
        sys.path.insert(1, site.getusersitepackages())
    get_ipython().events.register("pre_run_cell", lambda _: importlib.invalidate_caches())

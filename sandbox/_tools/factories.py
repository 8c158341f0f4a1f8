"""What both the loading of modules and the registry of tools speak of."""

from collections.abc import Callable
from typing import Any, Literal

from .context import ToolAPI

Factory = Callable[[ToolAPI], Any]
Runs = Literal["host", "sandbox"]

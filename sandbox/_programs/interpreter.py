"""How this Python is started afresh to run one of the programs."""

import os
import sys

from .._supervisor import FLAGS
from . import BOOT

# Links are resolved, since a virtual environment's link may lie in the workspace, where a command can change it.
INTERPRETER = os.path.realpath(sys.executable)
_PACKAGE = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))


def command(*words: object) -> list[str]:
    """`words` are a module of this package, and its arguments."""
    return [INTERPRETER, *FLAGS, "-c", BOOT, _PACKAGE, *map(str, words)]


def variables(*further_names: str) -> dict[str, str]:
    """A program gets none of the host's secrets. Some builds of Python need this one to find their own library."""
    return {name: os.environ[name] for name in ("LD_LIBRARY_PATH", *further_names) if name in os.environ}

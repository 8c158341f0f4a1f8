"""The files of a project that programs on the host run or obey. `host_programs.toml` lists them, and explains each."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_PROGRAMS = list(tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")).values())


def _paths(key: str, programs: Iterable[dict[str, Any]]) -> tuple[str, ...]:
    return tuple(path for program in programs for path in program.get(key, ()))


PROTECTED = _paths("protected", _PROGRAMS)
FLAGGED = _paths("flagged", _PROGRAMS)
RELOADED = _paths("reloaded", _PROGRAMS)
HOOK_SETTINGS = _paths("hook_settings", _PROGRAMS)
HOOK_MANAGER_FILES = _paths("protected", (program for program in _PROGRAMS if program.get("hook_manager")))

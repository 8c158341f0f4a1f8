"""The scripts that agents on the host run as hooks. Protecting the settings would be no use without these."""

import fnmatch
import itertools
import json
import os
import re
import shlex
import tomllib
from collections.abc import Iterator
from typing import Any

from .._base.command_lines import files_run_by
from .._base.host_programs import HOOK_SETTINGS
from .._git.disk import Disk

# The top-level settings that hold commands. Not MCP servers, whose code is often the project itself.
_SECTIONS = (
    "hooks",
    "notify",
    "statusLine",
    "fileSuggestion",
    "apiKeyHelper",
    "awsAuthRefresh",
    "awsCredentialExport",
    "otelHeadersHelper",
)
_COMMAND_KEYS = ("command", "bash", "powershell", "linux", "osx")
# A launcher in these loads the rest of its package, so protecting it would gain nothing, and would break installing.
_INSTALLED = {"node_modules", ".venv", "venv"}
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.?)*+"?)|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_MAX_BYTES = 256 << 10
_MAX_FILES = 100  # of each pattern
_MAX_SCRIPTS = 200


def hook_scripts(project: str) -> list[str]:
    """Absolute paths, which need not exist and may hold links and `..`. It blocks."""
    return list(itertools.islice(_scripts(Disk(), project), _MAX_SCRIPTS))


def _scripts(disk: Disk, project: str) -> Iterator[str]:
    seen = set()
    for file in _settings_files(disk, project):
        for line, directory in _commands_in(_parsed(disk, file)):
            for script in files_run_by(line):
                if not f"{directory}{script}".isprintable():
                    continue
                path = os.path.join(project, directory, os.path.expanduser(script))
                is_installed = not _INSTALLED.isdisjoint(os.path.relpath(path, project).split("/"))
                if not (path in seen or is_installed or disk.is_directory(path)):
                    seen.add(path)
                    yield path


def _settings_files(disk: Disk, project: str) -> Iterator[str]:
    for pattern in HOOK_SETTINGS:
        folder, name = os.path.split(os.path.join(project, os.path.expanduser(pattern)))
        names = fnmatch.filter(disk.names(folder), name)[:_MAX_FILES] if "*" in name else [name]
        yield from (f"{folder}/{each}" for each in names)


def _parsed(disk: Disk, file: str) -> Any:
    """None for what the agent could not read either. Some agents allow comments in JSON."""
    if not (data := disk.read(file, _MAX_BYTES)):
        return None
    try:
        text = data.decode("utf-8-sig")
        return tomllib.loads(text) if file.endswith(".toml") else json.loads(_STRING_OR_COMMENT.sub(r"\1", text))
    except (ValueError, RecursionError):
        return None


def _commands_in(settings: Any) -> Iterator[tuple[str, str]]:
    """Each command line, with the directory that it runs in."""
    if not isinstance(settings, dict):
        return
    pending = [settings.get(name) for name in _SECTIONS]
    yield from ((line, "") for line in map(_line, pending) if line)
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            pending += value.values()
            directory = value["cwd"] if isinstance(value.get("cwd"), str) else ""
            arguments = _line(value.get("args"))
            yield from ((f"{line} {arguments}", directory) for key in _COMMAND_KEYS if (line := _line(value.get(key))))


def _line(command: Any) -> str:
    """A command is a line for the shell, or a list of words."""
    if isinstance(command, list) and all(isinstance(word, str) for word in command):
        return shlex.join(command)
    return command if isinstance(command, str) else ""

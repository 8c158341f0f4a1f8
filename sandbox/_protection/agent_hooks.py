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

# These top-level settings hold commands. MCP servers are left out, since their code is often the project itself.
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
# A command may have written the settings, so all that they can cost is bounded.
_MAX_BYTES = 256 << 10
_MAX_FILES_PER_PATTERN = 100
_MAX_SCRIPTS = 200


def hook_scripts(project: str) -> list[str]:
    """Absolute paths, which need not exist and may hold links and `..`. It blocks."""
    return list(itertools.islice(_scripts(Disk(), project), _MAX_SCRIPTS))


def _scripts(disk: Disk, project: str) -> Iterator[str]:
    seen = set()
    for file in _settings_files(disk, project):
        for path in _paths_run_by(_parsed(disk, file), project):
            is_installed = not _INSTALLED.isdisjoint(os.path.relpath(path, project).split("/"))
            if path not in seen and not is_installed and not disk.is_directory(path):
                seen.add(path)
                yield path


def _paths_run_by(settings: Any, project: str) -> Iterator[str]:
    for line, directory in _commands_in(settings):
        for script in files_run_by(line):
            if directory.isprintable() and script.isprintable():
                yield os.path.join(project, directory, os.path.expanduser(script))


def _settings_files(disk: Disk, project: str) -> Iterator[str]:
    for pattern in HOOK_SETTINGS:
        folder, name = os.path.split(os.path.join(project, os.path.expanduser(pattern)))
        if "*" in name:
            for match in fnmatch.filter(disk.names(folder), name)[:_MAX_FILES_PER_PATTERN]:
                yield f"{folder}/{match}"
        else:
            yield f"{folder}/{name}"


def _parsed(disk: Disk, file: str) -> Any:
    """None for what the agent could not read either."""
    data = disk.read(file, _MAX_BYTES)
    if not data:
        return None
    try:
        text = data.decode("utf-8-sig")
        if file.endswith(".toml"):
            return tomllib.loads(text)
        without_comments = _STRING_OR_COMMENT.sub(r"\1", text)  # Some agents allow comments in JSON.
        return json.loads(without_comments)
    except (ValueError, RecursionError):
        return None


def _commands_in(settings: Any) -> Iterator[tuple[str, str]]:
    """Each command line, with the directory that it runs in. Agents nest these differently, so all levels are read."""
    if not isinstance(settings, dict):
        return
    unread = [settings.get(name) for name in _SECTIONS]
    for section in unread:
        if line := _as_command_line(section):
            yield line, ""
    while unread:
        value = unread.pop()
        if isinstance(value, list):
            unread += value
        elif isinstance(value, dict):
            unread += value.values()
            yield from _commands_of_hook(value)


def _commands_of_hook(hook: dict[str, Any]) -> Iterator[tuple[str, str]]:
    directory = hook.get("cwd")
    if not isinstance(directory, str):
        directory = ""
    arguments = _as_command_line(hook.get("args"))
    for key in _COMMAND_KEYS:
        if line := _as_command_line(hook.get(key)):
            yield f"{line} {arguments}", directory


def _as_command_line(command: Any) -> str:
    """A command is a line for the shell, or a list of words. Anything else gives an empty line."""
    if isinstance(command, list) and all(isinstance(word, str) for word in command):
        return shlex.join(command)
    return command if isinstance(command, str) else ""

"""What git, and the hook managers that it starts, would run or obey in a repository. No I/O but through `Disk`."""

import posixpath
import re
from collections.abc import Iterator

from .._base import host_programs
from .._base.command_lines import files_run_by
from .config import Setting
from .layout import Layout, Repository

HOOK_MANAGER_FILES = host_programs.HOOK_MANAGER_FILES  # from the top of a work tree
# The settings whose value is a command line.
_COMMAND = re.compile(
    r"core\.(fsmonitor|editor|pager|askpass|sshcommand|gitproxy|alternaterefscommand)|sequence\.editor|pager\.[\w-]+"
    r"|filter\.\*\.(clean|smudge|process)|diff\.(external|\*\.(command|textconv))|merge\.\*\.driver|alias\.[\w.*-]+"
    r"|(difftool|mergetool|browser|man|guitool|trailer|hook|tar)\.\*\.(cmd|path|command)|credential\.(\*\.)?helper"
    r"|gpg\.(\*\.)?(program|defaultkeycommand)|remote\.\*\.(uploadpack|receivepack)|submodule\.\*\.update"
    r"|interactive\.difffilter|uploadpack\.packobjectshook|gc\.recentobjectshook|imap\.tunnel|sendemail\.(\*\.)?\w+cmd"
)
_PRE_COMMIT_CONFIG = re.compile(rb"hook-impl[^\n]*--config=(?:\"([^\"\n]+)\"|'([^'\n]+)'|([^\s)']+))")
_MAX_HOOKS = 200


def obeyed_paths(layout: Layout, repository: Repository) -> Iterator[str]:
    """Absolute paths, which need not exist and may hold links and `..`. A directory stands for all that it holds."""
    configuration = repository.configuration
    top = repository.work_tree or repository.git_directory
    yield from configuration.files
    yield f"{repository.git_directory}/commondir"
    if repository.work_tree and not layout.disk.is_directory(f"{top}/.git"):
        yield f"{top}/.git"
    hook_directories = [f"{repository.common_directory}/hooks"]
    for setting in configuration.possible:
        if setting.kind == "core.hookspath" and setting.value:
            # Hooks run at the top of the work tree, but those of a push run in the git directory.
            named = layout.expand(setting.value).rstrip("/")
            hook_directories += [posixpath.join(base, named) for base in (top, repository.git_directory)]
        elif setting.kind == "init.templatedir" and setting.value:
            yield posixpath.join(top, layout.expand(setting.value))
        else:
            yield from (posixpath.join(top, layout.expand(program)) for program in _programs(setting))
    has_hooks = len(hook_directories) > 1
    for directory in dict.fromkeys(hook_directories):
        yield directory
        if directory.endswith("/_"):  # husky's stubs, which run the scripts in the folder above
            yield posixpath.dirname(directory)
        for name in [name for name in layout.disk.names(directory) if not name.endswith(".sample")][:_MAX_HOOKS]:
            has_hooks = True
            if named_file := _PRE_COMMIT_CONFIG.search(layout.disk.read(f"{directory}/{name}", 1 << 16) or b""):
                yield posixpath.join(top, named_file[named_file.lastindex or 0].decode(errors="surrogateescape"))
    if has_hooks and repository.work_tree:
        yield from (f"{top}/{name}" for name in HOOK_MANAGER_FILES)


def _programs(setting: Setting) -> Iterator[str]:
    """The files that a setting runs, if it is a command line."""
    if not setting.value or not _COMMAND.fullmatch(setting.kind):
        return
    if setting.section == "alias" and not setting.value.startswith("!"):
        return
    yield from files_run_by(setting.value.removeprefix("!"))

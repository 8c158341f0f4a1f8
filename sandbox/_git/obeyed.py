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
_MAX_HOOKS = 200  # git has about thirty kinds.
_MAX_HOOK_BYTES = 1 << 16  # The scripts that pre-commit installs are far smaller.


def obeyed_paths(layout: Layout, repository: Repository) -> Iterator[str]:
    """Absolute paths, which need not exist and may hold links and `..`. A directory stands for all that it holds."""
    top = repository.work_tree or repository.git_directory
    yield from repository.configuration.files
    yield f"{repository.git_directory}/commondir"
    if repository.work_tree and not layout.disk.is_directory(f"{top}/.git"):
        yield f"{top}/.git"
    for setting in repository.configuration.possible:
        for path in _paths_named_by(setting):
            yield posixpath.join(top, layout.expand(path))
    yield from _hook_paths(layout, repository, top)


def _hook_paths(layout: Layout, repository: Repository, top: str) -> Iterator[str]:
    """The directories of hooks, and the files that hook managers read."""
    configured = []
    for setting in repository.configuration.possible:
        if setting.kind == "core.hookspath" and setting.value:
            # Hooks run at the top of the work tree, but those of a push run in the git directory.
            named = layout.expand(setting.value).rstrip("/")
            configured += [posixpath.join(top, named), posixpath.join(repository.git_directory, named)]

    hooks = []
    for directory in dict.fromkeys([f"{repository.common_directory}/hooks", *configured]):
        yield directory
        if directory.endswith("/_"):  # These are husky's stubs, which run the scripts in the folder above.
            yield posixpath.dirname(directory)
        names = [name for name in layout.disk.names(directory) if not name.endswith(".sample")]
        for name in names[:_MAX_HOOKS]:
            hooks.append(name)
            script = layout.disk.read(f"{directory}/{name}", _MAX_HOOK_BYTES) or b""
            if pre_commit_config := _pre_commit_config(script):
                yield posixpath.join(top, pre_commit_config)

    if repository.work_tree and (configured or hooks):
        yield from (f"{top}/{name}" for name in HOOK_MANAGER_FILES)


def _pre_commit_config(script: bytes) -> str | None:
    """The configuration file that a hook names, if pre-commit installed that hook."""
    found = _PRE_COMMIT_CONFIG.search(script)
    if found is None:
        return None
    double_quoted, single_quoted, bare = found.groups()
    path: bytes = double_quoted or single_quoted or bare
    return path.decode(errors="surrogateescape")


def _paths_named_by(setting: Setting) -> Iterator[str]:
    """The files that a setting's command line runs, or the template whose hooks go into new repositories."""
    if not setting.value:
        return
    if setting.section == "alias" and not setting.value.startswith("!"):  # It is a command of git's own.
        return
    if setting.kind == "init.templatedir":
        yield setting.value
    elif _COMMAND.fullmatch(setting.kind):
        yield from files_run_by(setting.value.removeprefix("!"))

"""A policy for a project. What a file in the workspace asks for is only ever proposed in a comment."""

import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from .._api.sync import SyncSandbox
from .._base.errors import SandboxError
from .._base.places import is_within
from .._base.text import decode, printable
from .._engine.files import open_workspace
from .._git.layout import Layout
from .._policy.destinations import parse_destination
from .._policy.model import SandboxPolicy
from .._workspace.files import Workspace


class _Kind(NamedTuple):
    signs: str  # the files that show it
    programs: str  # any one will do
    tools: str  # as `users_registries` names them
    hosts: str = ""  # of its public registry
    asks: str = ""  # or a command by which the tool itself names them


_KINDS = {
    "Python": _Kind(
        "pyproject.toml requirements.txt setup.py uv.lock poetry.lock Pipfile.lock",
        "python3 uv",
        "pip uv",
        asks="python3 -c 'from pip._internal.models.index import PyPI as p; print(p.netloc, p.file_storage_domain)'",
    ),
    "Node": _Kind(
        "package.json package-lock.json pnpm-lock.yaml yarn.lock .npmrc",
        "node bun",
        "npm",
        asks="npm config get registry",
    ),
    "Go": _Kind("go.mod", "go", "go", "proxy.golang.org sum.golang.org"),
    "Rust": _Kind("Cargo.toml Cargo.lock", "cargo", "cargo", "index.crates.io static.crates.io"),
    "Java": _Kind("pom.xml", "mvn", "maven", "repo.maven.apache.org"),
}
# An address after a word that says that packages come from it, and not that of a home page.
_SOURCE = re.compile(
    r"""(?:resolved|registry|tarball|index[-_]url|source|\burl|^-i)["':= ]{1,9}(?:\w+\+)?https?://(?:[^/\s"']*@)?([\w.:-]{1,260})"""
    r"|<(?:plugin)?[rR]epository>(?:(?!<url>)[\s\S]){0,500}<url>https?://([\w.:-]{1,260})",
    re.MULTILINE,
)
_FUNDING = re.compile(r'"funding": *[\[{][^\]}]*(?:\},\s*\{[^\]}]*)*')
_SECRET_FILES = re.compile(r"\.env(?!\.(example|sample))(\.[\w-]+)?")
_MAX_FILE_BYTES, _MAX_FOLDERS, _MAX_HOSTS = 32 << 20, 200, 20


def suggest_policy(
    workspace: str | os.PathLike[str], extends: str = "dev", *, on_notice: Callable[[str], None] | None = None
) -> str:
    """The text of a policy file for a project, from the preset `extends`, for a person to read before using it.

    Hosts that the project's own files name appear only in comments. `on_notice` hears of files that were not read.
    """
    base = SandboxPolicy.preset(extends)
    lines = [
        "# Read it, change what you like, and use it with: sandbox run --policy FILE -- COMMAND",
        "version = 1",
        f"extends = {_quoted(extends.lower())}",
    ]
    with open_workspace(workspace) as files:
        found = _project_files(files)
        if base.network != "open":
            lines += _network(files, found, base, on_notice or logging.getLogger("sandbox").warning)
        lines += _filesystem(str(files.root), found)
    return printable("\n".join(lines)) + "\n"


def _quoted(untrusted: str) -> str:
    return json.dumps(untrusted)


def _project_files(files: Workspace) -> list[str]:
    """At the top, and one folder down."""
    found = files.list()
    folders = [
        each.path for each in found if each.kind == "directory" and each.name[0] != "." and each.name != "node_modules"
    ]
    for folder in folders[:_MAX_FOLDERS]:
        with suppress(SandboxError):
            found += files.list(f"./{folder}")
    return [each.path for each in found if each.kind == "file"]


def _network(files: Workspace, found: list[str], base: SandboxPolicy, notify: Callable[[str], None]) -> Iterator[str]:
    from .._backends.registries import users_registries

    own = users_registries(lambda path: not is_within(os.path.realpath(path), str(files.root))).hosts
    allowed = dict.fromkeys(base.network if isinstance(base.network, tuple) else (), "from the preset")
    proposed: dict[str, str] = {}
    notes = []
    for name, kind in _KINDS.items():
        if not (signs := [path for path in found if os.path.basename(path) in kind.signs.split()]):
            continue
        mirrors = [host for tool in kind.tools.split() for host in own.get(tool, ()) if _is_destination(host)]
        registry = "the registry in your own settings" if mirrors else "its public registry"
        why = f"{name} ({_quoted(signs[0])}): {registry}"
        allowed |= {host: why for host in mirrors or _public_hosts(kind) if host not in allowed}
        if not any(each.startswith(name) for each in allowed.values()):
            notes.append(
                f"# {name}'s registry is not known. Install once: the run ends with the hosts that it was denied."
            )
        proposed |= {host: path for path in signs for host in _sources(files, path, notify)}
        if not any(map(shutil.which, kind.programs.split())):
            notes.append(
                f"# {kind.programs.split()[0]} is not on your PATH. Install it, or name an image under [container]."
            )
    yield from ("", *notes, "# An allowed host is also a way out for the workspace's content.")
    yield "network = [" if allowed else 'network = "none"'
    yield from (f"    {_quoted(host)},   # {why}" for host, why in allowed.items())
    if unknown := [host for host in proposed if host not in allowed]:
        yield "    # The project's own files name these. Take the # off those that you trust."
        yield from (f"    # {_quoted(host)},   # {_quoted(proposed[host])}" for host in unknown[:_MAX_HOSTS])
        if len(unknown) > _MAX_HOSTS:
            yield f"    # and {len(unknown) - _MAX_HOSTS} more"
    if allowed:
        yield "]"


def _public_hosts(kind: _Kind) -> list[str]:
    """The tool is asked in a sandbox on an empty directory, since PATH may lead into the workspace."""
    words = kind.hosts
    with suppress(SandboxError), tempfile.TemporaryDirectory() as empty:
        if kind.asks:
            with SyncSandbox(empty, SandboxPolicy(backend="local", bash_timeout=30)) as box:
                words = box.run(kind.asks).stdout
    return [host for host in re.sub(r"https?://|/\S*", "", words).split()[:2] if _is_destination(host)]


def _sources(files: Workspace, path: str, notify: Callable[[str], None]) -> list[str]:
    try:
        decoded = decode(files.read_bytes(f"./{path}", limit=_MAX_FILE_BYTES))
    except SandboxError as error:
        notify(f"Not looked at: {error}")
        return []
    text = _FUNDING.sub("", decoded.text) if decoded and not path.endswith(("package.json", "setup.py")) else ""
    text = text.replace("registry+https://github.com/rust-lang/crates.io-index", "")  # a name, not an address
    return [
        host for host in dict.fromkeys("".join(each).lower() for each in _SOURCE.findall(text)) if _is_destination(host)
    ]


def _is_destination(host: str) -> bool:
    with suppress(ValueError):
        return bool(parse_destination(host))
    return False


def _filesystem(top: str, found: list[str]) -> Iterator[str]:
    yield from ("", "[filesystem]")
    if secrets := sorted({os.path.basename(path) for path in found if _SECRET_FILES.fullmatch(os.path.basename(path))}):
        yield f"hidden_if_untracked = {json.dumps(secrets)}   # take out what the project needs to run"
    else:
        yield '# hidden = [".env"]   # what nothing may read'
    repository = Layout().around(top)
    if repository and not is_within(repository.common_directory, top):
        yield "# This checkout's repository lies outside it. git works inside once you grant it; check the path first."
        yield f"# writable = [{_quoted(repository.common_directory)}]"
        if repository.work_tree and repository.work_tree != top:
            yield f"# readable = [{_quoted(repository.work_tree)}]"

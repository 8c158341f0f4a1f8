"""`sandbox init`. What a file in the workspace asks for is only ever proposed in a comment."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple

from ... import RequestError, SandboxError, SandboxPolicy, SyncSandbox, Workspace, open_workspace
from ..._base.places import is_within
from ..._base.text import decode, printable
from ..._git.layout import Layout
from ..._policy.destinations import parse_destination
from ..options import WorkspaceOption, complain, option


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


def init(
    workspace: WorkspaceOption = Path(),
    extends: Annotated[
        str, option("--extends", "PRESET", "The preset to start from, such as claude or codex.")
    ] = "dev",
    output: Annotated[Path | None, option("--output", "FILE", "Also write it to this new file.")] = None,
) -> None:
    """Look at the project, and print a policy for it. Nothing uses it until you name it with --policy."""
    base = SandboxPolicy.preset(extends)
    with open_workspace(workspace) as files:
        found = _project_files(files)
        lines = [
            "# Read it, change what you like, and use it with: sandbox run --policy FILE -- COMMAND",
            "version = 1",
            f"extends = {_quoted(extends.lower())}",
            *(() if base.network == "open" else _network(files, found, base)),
            *_filesystem(str(files.root), found),
        ]
    text = printable("\n".join(lines)) + "\n"
    if output:
        try:
            with open(output, "x", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise RequestError(
                f"Cannot write {output}: {error.strerror}. Name a new file in a folder that exists."
            ) from None
        complain(f"Wrote {output}.")
    print(text, end="")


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


def _network(files: Workspace, found: list[str], base: SandboxPolicy) -> Iterator[str]:
    from ..._backends.registries import users_registries

    own = users_registries(lambda path: not is_within(os.path.realpath(path), str(files.root))).hosts
    allowed = dict.fromkeys(base.network if isinstance(base.network, tuple) else (), "from the preset")
    proposed: dict[str, str] = {}
    notes = []
    for name, kind in _KINDS.items():
        if not (signs := [path for path in found if os.path.basename(path) in kind.signs.split()]):
            continue
        mirrors = [host for tool in kind.tools.split() for host in own.get(tool, ()) if _is_destination(host)]
        why = (
            f"{name} ({_quoted(signs[0])}): {'the registry in your own settings' if mirrors else 'its public registry'}"
        )
        allowed |= {host: why for host in mirrors or _public_hosts(kind) if host not in allowed}
        if not any(each.startswith(name) for each in allowed.values()):
            notes.append(
                f"# {name}'s registry is not known. Install once: the run ends with the hosts that it was denied."
            )
        proposed |= {host: path for path in signs for host in _sources(files, path)}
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
        yield from [f"    # and {len(unknown) - _MAX_HOSTS} more"] * (len(unknown) > _MAX_HOSTS)
    yield from ["]"] * bool(allowed)


def _public_hosts(kind: _Kind) -> list[str]:
    """The tool is asked in a sandbox on an empty directory, since PATH may lead into the workspace."""
    words = kind.hosts
    with suppress(SandboxError), tempfile.TemporaryDirectory() as empty:
        if kind.asks:
            with SyncSandbox(empty, SandboxPolicy(backend="local", bash_timeout=30)) as box:
                words = box.run(kind.asks).stdout
    return [host for host in re.sub(r"https?://|/\S*", "", words).split()[:2] if _is_destination(host)]


def _sources(files: Workspace, path: str) -> list[str]:
    try:
        decoded = decode(files.read_bytes(f"./{path}", limit=_MAX_FILE_BYTES))
    except SandboxError as error:
        complain(f"Not looked at: {error}")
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

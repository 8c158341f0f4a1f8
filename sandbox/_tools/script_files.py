"""The files that must be sent into the sandbox with a script that it cannot see.

Commands can read whatever is sent. So only what the script needs is taken, and never a dotfile.
"""

import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from .._base.errors import RequestError
from .._base.places import is_within
from .candidates import SCRIPTS, read_small
from .trust import FolderReader

# The quoted name after `from`, `import` or `require`. Each repetition is bounded, so no file makes the search slow.
_IMPORT = re.compile(rb"""\b(?:from|import|require)\s{0,20}\(?\s{0,20}["']([^"'\0\n]{1,300})["']""")
# The packages that the tool process supplies itself.
_SUPPLIED = re.compile(r"(@sinclair/typebox|zod)$|@(f5-sales-demo|f5xc-salesdemos|oh-my-pi|mariozechner)/(xcsh|pi-)")
_PACKAGE_NAME = re.compile(r"(@[\w.-]+/)?\w[\w.-]*")
_SUFFIXES = (*SCRIPTS, ".json")
# All of it is held in memory, and sent in one message.
_MAX_SCRIPTS = 2000
_MAX_PACKAGES = 500
_MAX_BYTES = 64 << 20

# Whether the agent could have changed what is at a path. Such a file needs approval, so it is never taken here.
IsWritable = Callable[[str], bool]


class _PackageImport(NamedTuple):
    specifier: str  # Such as "lodash/fp".
    importer: str  # The path of the file that imports it.


def without_dotfiles(files: dict[str, bytes]) -> dict[str, bytes]:
    return {path: content for path, content in files.items() if not _has_dot_name(path)}


def _has_dot_name(relative_path: str) -> bool:
    """Files such as .env and .npmrc hold credentials."""
    return any(name.startswith(".") for name in relative_path.split("/"))


def files_for_script(script: str, root: str, reader: FolderReader, is_writable: IsWritable) -> dict[str, bytes]:
    """By their paths from `root`: what `script` imports below that, and the installed packages that it needs."""
    files = _folder_of_index(script, root, reader)
    packages = []
    unread = deque([script])
    seen = {script}
    while unread:
        importer = unread.popleft()
        source = read_small(importer)
        files[os.path.relpath(importer, root)] = source
        for specifier in map(os.fsdecode, _IMPORT.findall(source)):
            if not specifier.startswith("."):
                packages.append(_PackageImport(specifier, importer))
                continue
            path = _resolve_relative_import(importer, specifier)
            if path is not None and path not in seen:
                seen.add(path)
                if _may_send(path, root, is_writable):
                    unread.append(path)
        size = sum(map(len, files.values()))
        if len(seen) > _MAX_SCRIPTS or size > _MAX_BYTES:
            raise RequestError(
                f"It imports over {_MAX_SCRIPTS:,} files or {_MAX_BYTES >> 20} MiB. Bundle it into fewer."
            )
    return files | _package_files(packages, reader, is_writable)


def _folder_of_index(script: str, root: str, reader: FolderReader) -> dict[str, bytes]:
    """An index file in a folder of its own brings that whole folder, since it may read data files there."""
    folder, name = os.path.split(script)
    if not name.startswith("index.") or folder == root:
        return {}
    files = without_dotfiles(reader.read(folder).files)
    return {os.path.relpath(f"{folder}/{path}", root): content for path, content in files.items()}


def _may_send(path: str, root: str, is_writable: IsWritable) -> bool:
    """An import must not bring in the user's other files, whether by `..` or through a link."""
    if not is_within(os.path.realpath(path), root):
        return False
    return not _has_dot_name(os.path.relpath(path, root)) and not is_writable(path)


def _resolve_relative_import(importer: str, specifier: str) -> str | None:
    path = os.path.normpath(os.path.join(importer, "..", specifier))
    for candidate in _files_that_may_be_meant(path):
        if os.path.isfile(candidate):
            return candidate
    return None


def _files_that_may_be_meant(path: str) -> Iterator[str]:
    if path.endswith(_SUFFIXES):
        yield path
    stem = re.sub(r"\.[mc]?jsx?$", "", path)  # In TypeScript, "./a.js" can mean a.ts.
    for suffix in _SUFFIXES:
        yield stem + suffix
        yield f"{path}/index{suffix}"


def _package_files(imports: list[_PackageImport], reader: FolderReader, is_writable: IsWritable) -> dict[str, bytes]:
    """The files of these packages and of their dependencies.

    One that is missing, too large or malformed is passed over, since the script may import only its types.
    If the script does need it, the import fails in the sandbox, and names the package.
    """
    files = {}
    unread = deque(imports)
    seen: set[str] = set()
    while unread and len(seen) < _MAX_PACKAGES:
        specifier, importer = unread.popleft()
        match = _PACKAGE_NAME.match(specifier)
        if match is None:
            continue
        name = match[0]
        if name in seen or _SUPPLIED.match(name):
            continue
        seen.add(name)
        folder = _find_package(name, importer)
        if folder is None or is_writable(folder):
            continue
        with suppress(OSError, RequestError, ValueError, KeyError, TypeError, AttributeError):
            # Dependencies are looked for from the real folder, which is where pnpm puts them.
            real_folder = os.path.realpath(folder)
            package = without_dotfiles(reader.read(real_folder).files)
            for path, content in package.items():
                files[f"node_modules/{name}/{path}"] = content
            manifest = json.loads(package["package.json"])
            for dependency in manifest.get("dependencies", ()):
                unread.append(_PackageImport(dependency, f"{real_folder}/package.json"))
    return files


def _find_package(name: str, importer: str) -> str | None:
    """As Node does, look in the node_modules of each folder above the importer, the nearest first."""
    parts = importer.split("/")[:-1]
    while parts:
        folder = "/".join([*parts, "node_modules", name])
        if os.path.isdir(folder):
            return folder
        parts.pop()
    return None

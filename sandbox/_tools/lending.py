"""The files that a script needs, for one that the sandbox cannot see. Nothing else beside it is lent."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from .._base.errors import RequestError
from .._base.places import is_within
from .discovery import SCRIPTS, read_small
from .trust import Snapshots

_IMPORT = re.compile(rb"""\b(?:from|import|require)\s{0,20}\(?\s{0,20}["']([^"'\0\n]{1,300})["']""")
_SUPPLIED = re.compile(r"(@sinclair/typebox|zod)$|@(f5-sales-demo|f5xc-salesdemos|oh-my-pi|mariozechner)/(xcsh|pi-)")
_PACKAGE = re.compile(r"(@[\w.-]+/)?\w[\w.-]*")
_SUFFIXES = (*SCRIPTS, ".json")
_MAX_SCRIPTS, _MAX_PACKAGES = 2000, 500


def is_dotted(relative_path: str) -> bool:
    """Such as .env and .npmrc."""
    return any(name.startswith(".") for name in relative_path.split("/"))


def lent_files(entry: str, root: str, snapshots: Snapshots, is_exposed: Callable[[str], bool]) -> dict[str, bytes]:
    """By their path from `root`: what `entry` imports below that, an index's whole folder, and installed packages."""
    files: dict[str, bytes] = {}
    scripts, packages = [entry], list[tuple[str, str]]()
    if os.path.basename(entry).startswith("index.") and (folder := os.path.dirname(entry)) != root:
        own = snapshots.of(folder, None).files
        files = {os.path.relpath(f"{folder}/{name}", root): own[name] for name in own if not is_dotted(name)}
    seen = {entry}
    for script in scripts:  # it grows as it is read
        files[os.path.relpath(script, root)] = source = read_small(script)
        for name in map(os.fsdecode, _IMPORT.findall(source)):
            if not name.startswith("."):
                packages.append((name, script))
            elif (path := next(filter(os.path.isfile, _spellings(script, name)), None)) and path not in seen:
                seen.add(path)
                is_beside = is_within(os.path.realpath(path), root) and not is_dotted(os.path.relpath(path, root))
                scripts += [path] if is_beside and not is_exposed(path) else []
        if len(seen) > _MAX_SCRIPTS or sum(map(len, files.values())) > 64 << 20:
            raise RequestError(f"It imports over {_MAX_SCRIPTS:,} files or 64 MiB. Bundle it into fewer.")
    return files | _packages(packages, snapshots, is_exposed)


def _spellings(importer: str, name: str) -> Iterator[str]:
    path = os.path.normpath(os.path.join(importer, "..", name))
    stem = re.sub(r"\.[mc]?jsx?$", "", path)
    yield from [path] * path.endswith(_SUFFIXES)
    for suffix in _SUFFIXES:
        yield from (stem + suffix, f"{path}/index{suffix}")


def _packages(
    wanted: list[tuple[str, str]], snapshots: Snapshots, is_exposed: Callable[[str], bool]
) -> dict[str, bytes]:
    """One that is missing or too large fails by name if it is really imported, since it may only give types."""
    files: dict[str, bytes] = {}
    seen: set[str] = set()
    for specifier, importer in wanted:  # it grows as it is read
        found = _PACKAGE.match(specifier)
        if not found or found[0] in seen or _SUPPLIED.match(found[0]) or len(seen) >= _MAX_PACKAGES:
            continue
        seen.add(name := found[0])
        above = ("/".join(importer.split("/")[:end]) for end in range(importer.count("/"), 0, -1))
        folder = next(filter(os.path.isdir, (f"{each}/node_modules/{name}" for each in above)), None)
        if folder and not is_exposed(folder):
            with suppress(OSError, RequestError, ValueError, KeyError, TypeError, AttributeError):
                own = snapshots.of(real := os.path.realpath(folder), None).files
                files |= {f"node_modules/{name}/{path}": own[path] for path in own if not is_dotted(path)}
                wanted += [(each, f"{real}/_") for each in json.loads(own["package.json"]).get("dependencies", ())]
    return files

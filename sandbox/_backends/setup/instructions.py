"""The person's instructions as one text, with the files that they import."""

import os
import re
from collections.abc import Iterator

from ..._policy.sections import InstructionsFile
from .host import Host, Source

_MAX_BYTES = 1 << 20
_MAX_IMPORTS = 64
_MAX_DEPTH = 5  # The agents follow no more.
_CODE_OR_IMPORT = re.compile(r"(?ms)^ *```.*?(?:^ *```|\Z)|`[^`\n]*`|(?<!\S)@(?P<path>(?:\\ |\S)+)")


def own_instructions(host: Host, path: str, rules: InstructionsFile) -> str:
    for candidate in rules.sources or (path,):
        source = host.find(candidate)
        if source is None or source.status.st_size == 0:
            continue
        if not rules.imports:
            return host.text(source, _MAX_BYTES) or ""
        return "\n\n".join(_with_imports(host, host.locate(candidate), source, {source.path}, 0))
    return ""


def _with_imports(host: Host, given: str, source: Source, seen: set[str], depth: int) -> Iterator[str]:
    """The file's text, and then that of each import. Inside, the paths of those would lead nowhere."""
    imported: list[tuple[str, Source]] = []

    def take(found: re.Match[str]) -> str:
        if found["path"] is None or depth >= _MAX_DEPTH or len(seen) > _MAX_IMPORTS:
            return found[0]
        path = _imported_path(found["path"], given, source.path)
        target = host.find_markdown(path)
        if target is None:
            return found[0]
        if target.path not in seen:
            seen.add(target.path)
            imported.append((path, target))
        return found["path"]

    yield _CODE_OR_IMPORT.sub(take, host.text(source, _MAX_BYTES) or "")
    for path, target in imported:
        yield f"Contents of {os.path.basename(path)}:"
        yield from _with_imports(host, path, target, seen, depth + 1)


def _imported_path(written: str, given: str, real: str) -> str:
    """If the importing file is a link, what it imports may lie beside either end."""
    name = written.replace("\\ ", " ").partition("#")[0].rstrip(".,;:)")
    if name.startswith("~/"):
        return os.path.expanduser("~") + name[1:]
    beside_link = os.path.normpath(os.path.join(os.path.dirname(given), name))
    if os.path.exists(beside_link):
        return beside_link
    return os.path.normpath(os.path.join(os.path.dirname(real), name))

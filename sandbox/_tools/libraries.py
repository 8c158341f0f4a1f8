"""TypeScript, TypeBox and zod, from npm by their hashes, as the one bundle that script tools are given.

The build puts it in the package, and loads this file by its path to do so. So it imports the standard library only.
"""

import base64
import gzip
import hashlib
import http.client
import io
import json
import os
import re
import tarfile
import tempfile
import urllib.request
from pathlib import Path

BUNDLE = "libraries.json.gz"
# Each one's version, SHA-512, and the files that are kept.
PACKAGES = {
    "typescript": (
        "5.9.3",
        "jl1vZzPDinLr9eUt3J/t7V6FgNEw9QjvBPdysz9KfQDD41fQrC2Y4vKQdiaUpFT4bXlb1RHhLpp8wtm6M5TgSw==",
        r"lib/typescript\.js",
    ),
    "@sinclair/typebox": (
        "0.34.52",
        "XiMQh7qqVlxZzcVD+kkGMNGMzcTrDMLWI7S4x7z1MkCkbDPrekpZXEUK0eZqZFMuHQg2a2DZOcDIh9o5v3Gonw==",
        r"build/cjs/.*\.js",
    ),
    "zod": (
        "4.3.6",
        "rftlrkhHZOcjDwkGlnUtZZkvaPHCsDATp4pGpuOOMDaTdDDXF91wuVDJoWoPsKX/3YPQ5fHuF3STjcYyKr+Qhg==",
        r"(v4/(classic/|core/|locales/)?)?[^/]*\.cjs",
    ),
}
_STAMP = "versions.json"
_LICENCE = re.compile(r"(?i)(license|thirdpartynoticetext)(\.txt)?")
_SILENCE_SECONDS = 15
_MAX_BYTES = 64 << 20


class WrongHashError(Exception):
    pass


def is_filled(folder: Path) -> bool:
    try:
        return (folder / BUNDLE).exists() and (folder / _STAMP).read_bytes() == json.dumps(PACKAGES).encode()
    except FileNotFoundError:
        return False


def fill(folder: Path) -> None:
    """Write the bundle and the licences. `OSError` if npm is out of reach."""
    sources, files = {}, {}
    for name, (version, digest, kept) in PACKAGES.items():
        for path, content in _fetch(name, version, digest).items():
            if re.fullmatch(kept, path):
                sources[f"/{name}/{path}"] = content.decode()
            elif _LICENCE.fullmatch(path):
                files[f"{name.split('/')[-1]}-{path}"] = content
    files[BUNDLE] = gzip.compress(json.dumps(sources).encode(), mtime=0)
    files[_STAMP] = json.dumps(PACKAGES).encode()  # last, since it says that the rest is there
    folder.mkdir(exist_ok=True)
    # Another process may be reading, so each file appears whole.
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        for name, content in files.items():
            with open(Path(drafts, name), "wb") as draft:
                draft.write(content)
                draft.flush()
                os.fsync(draft.fileno())
            os.replace(draft.name, folder / name)


def _fetch(name: str, version: str, digest: str) -> dict[str, bytes]:
    """The files of one package."""
    registry = os.environ.get("NPM_CONFIG_REGISTRY") or os.environ.get("npm_config_registry")  # noqa: SIM112
    address = f"{(registry or 'https://registry.npmjs.org').rstrip('/')}/{name}/-/{name.split('/')[-1]}-{version}.tgz"
    try:
        with urllib.request.urlopen(address, timeout=_SILENCE_SECONDS) as answer:
            data = answer.read(_MAX_BYTES)
    except (ValueError, http.client.HTTPException) as error:
        # Their messages can repeat the address, which may hold a password.
        raise OSError(f"the registry's address or answer is malformed: {type(error).__name__}") from None
    if base64.b64encode(hashlib.sha512(data).digest()).decode() != digest:
        raise WrongHashError(f"{name} {version} does not have the expected SHA-512")
    files = {}
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        for member in archive:
            if member.isfile() and (file := archive.extractfile(member)):
                files[member.name.removeprefix("package/")] = file.read()
    return files

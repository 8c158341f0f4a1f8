"""A step of the build: fetches from npm what TypeScript tools need, so that they later work with no network."""

import base64
import gzip
import hashlib
import io
import json
import os
import re
import tarfile
import urllib.request
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER = "sandbox/_inside/javascript/fetched"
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


def fetch(name: str, version: str, digest: str) -> tarfile.TarFile:
    registry = os.environ.get("NPM_CONFIG_REGISTRY") or os.environ.get("npm_config_registry")  # noqa: SIM112
    address = f"{(registry or 'https://registry.npmjs.org').rstrip('/')}/{name}/-/{name.split('/')[-1]}-{version}.tgz"
    with urllib.request.urlopen(address, timeout=30) as answer:
        data = answer.read(64 << 20)
    if base64.b64encode(hashlib.sha512(data).digest()).decode() != digest:
        raise SystemExit(f"{name} {version} does not have the expected SHA-512. Check NPM_CONFIG_REGISTRY.")
    return tarfile.open(fileobj=io.BytesIO(data))


def fill(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    sources = {}
    for name, (version, digest, kept) in PACKAGES.items():
        with fetch(name, version, digest) as archive:
            for member in (each for each in archive if each.isfile()):
                path = member.name.removeprefix("package/")
                if re.fullmatch(kept, path):
                    sources[f"/{name}/{path}"] = archive.extractfile(member).read().decode()
                elif re.fullmatch(r"(?i)(license|thirdpartynoticetext)(\.txt)?", path):
                    (folder / f"{name.split('/')[-1]}-{path}").write_bytes(archive.extractfile(member).read())
    (folder / "libraries.json.gz").write_bytes(gzip.compress(json.dumps(sources).encode(), mtime=0))
    (folder / "versions.json").write_text(json.dumps(PACKAGES))


class FetchLibraries(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        folder = Path(self.root, FOLDER)
        build_data["artifacts"].append(f"/{FOLDER}")
        try:
            if not (stamp := folder / "versions.json").exists() or stamp.read_text() != json.dumps(PACKAGES):
                fill(folder)
        except OSError as error:  # all else works without them, and a listing of tools says what is missing
            self.app.display_warning(f"npm cannot be reached ({error}), so this build cannot run TypeScript tools.")

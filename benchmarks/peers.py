"""Installs the peers into an environment of their own, under the user's cache directory."""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import platformdirs

SWE_REX = "swe-rex==1.4.0"
FROM_PYPI = (
    SWE_REX,
    "aiohttp",  # SWE-ReX imports it without asking for it
    "docker==7.2.0",
    "llm-sandbox[docker]==0.3.46",
    "pydantic-ai-backend[docker]==0.2.37",
    "openai-agents[docker]==0.28.0",
)
FROM_NPM = "@anthropic-ai/sandbox-runtime@0.0.78"
HOME = platformdirs.user_cache_path("workspace-sandbox") / "benchmark-peers"
_DOCKERFILE = """\
FROM {image}
COPY packages /opt/swe-rex
RUN python3 -m compileall -q /opt/swe-rex; mkdir -p /usr/local/bin /sandbox && cd /usr/local/bin \\
 && (command -v python || ln -s "$(command -v python3)" python) \\
 && printf '#!/bin/sh\\nPYTHONPATH=/opt/swe-rex exec python3 -c "from swerex.server import main; main()" "$@"\\n' \\
    > swerex-remote && chmod +x swerex-remote
"""


class Unavailable(Exception):
    """A contender cannot be measured here. The tables say why."""


def output_of(*command: object) -> str:
    require(str(command[0]))
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=1200)
    if done.returncode:
        raise Unavailable(f"{Path(str(command[0])).name} failed: {done.stderr.strip()[-300:]}")
    return done.stdout.strip()


def require(*programs: str) -> None:
    if missing := [program for program in programs if not shutil.which(program)]:
        raise Unavailable(f"install {', '.join(missing)}")


def _once(directory: Path, wanted: str, *commands: tuple) -> None:
    stamp = directory / "installed.txt"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {wanted} into {directory}", file=sys.stderr)
        directory.mkdir(parents=True, exist_ok=True)
        for command in commands:
            output_of(*command)
        stamp.write_text(wanted)


def python() -> Path:
    program = HOME / "python/bin/python"
    create = (sys.executable, "-m", "venv", "--clear", HOME / "python")
    _once(HOME / "python", " ".join(FROM_PYPI), create, (program, "-m", "pip", "install", *FROM_PYPI))
    return program


def node_modules() -> Path:
    require("node", "npm", "bwrap", "socat", "rg")
    _once(HOME / "node", FROM_NPM, ("npm", "install", "--ignore-scripts", "--prefix", HOME / "node", FROM_NPM))
    return HOME / "node/node_modules"


@cache
def require_image(image: str) -> str:
    """Its id. Asked first, since each contender would otherwise try to pull it."""
    try:
        return output_of("docker", "image", "inspect", "--format", "{{.Id}}", image)
    except Unavailable as error:
        raise Unavailable(f"{error}. Name an image that the engine has with --image, or pull this one") from None


@cache
def image_with_servers(image: str) -> str:
    """`image` with what two peers need inside: SWE-ReX its server, and llm-sandbox a `python`."""
    base = require_image(image)
    tag = "sandbox-benchmark-peers:" + hashlib.sha256(f"{base}{SWE_REX}{_DOCKERFILE}".encode()).hexdigest()[:12]
    if not output_of("docker", "images", "--quiet", tag):
        print(f"Building {tag}", file=sys.stderr)
        version = output_of("docker", "run", "--rm", "--network=none", image, "python3", "-V").split()[1]
        with tempfile.TemporaryDirectory() as context:
            options = ("--target", f"{context}/packages", "--python-version", version, "--only-binary", ":all:")
            output_of(python(), "-m", "pip", "install", "--no-compile", *options, SWE_REX)
            Path(context, "Dockerfile").write_text(_DOCKERFILE.format(image=image))
            output_of("docker", "build", "--network=none", "--tag", tag, context)
    return tag

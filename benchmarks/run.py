"""Measures the sandbox beside its peers, which take turns with it, and prints the results as Markdown.

The peers are installed on first use, from PyPI and npm, under the user's cache directory. The machine needs a local
Docker engine, git, bubblewrap, ripgrep, and for sandbox-runtime also Node.js and socat. Exits 1 if anything could
not be measured.
"""

import argparse
import os
import platform
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import attempts
import behaviour
import latency
import pace
import peers
import report
import scale
import search
import starting

import scripts

SECTIONS = {
    each.__name__: each
    for each in (
        *(pace.pace, latency.warm, latency.first, latency.read, latency.cli, search.search),
        *(scale.output, scale.concurrency, scale.files, scale.pause, behaviour.behaviour),
        *(starting.starting, attempts.attempts, scripts.scripts, pace.idle),
    )
}


def program(name: str, takes_image: bool, image: str) -> None:
    if takes_image:
        peers.require_image(image)
    print(f"\n### {name.capitalize()}\n", flush=True)
    command = [sys.executable, Path(__file__).with_name(f"{name}.py"), *(["--image", image] if takes_image else [])]
    subprocess.run(command, check=True)


# Programs of their own, which run only when named.
FURTHER = {
    "checkpoints": partial(program, "checkpoints", False),
    "commits": partial(program, "commits", False),
    "guardrails": partial(program, "guardrails", True),
    "tls": partial(program, "tls", False),
    "server": partial(program, "server", True),
}


def machine() -> str:
    names = (line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    processor = next(names, platform.machine()).rpartition(": ")[2]
    return (
        f"{len(os.sched_getaffinity(0))} cores of {processor}, Linux {platform.release()}, "
        f"Python {platform.python_version()}; load {os.getloadavg()[0]:.1f} at the start."
    )


def main() -> int:
    known = SECTIONS | FURTHER
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"by default {', '.join(SECTIONS)}; only when named, {', '.join(FURTHER)}"
    )
    parser.add_argument("--image", default="python:3.13-slim", help="one that the engine has, with bash and python3")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sections if name not in known]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(known)}")
    pins = [each for each in (*peers.FROM_PYPI, peers.FROM_NPM) if each[-1].isdigit()]
    print(f"{machine()}\nImage: {arguments.image}. Peers: {', '.join(f'`{each}`' for each in pins)}.", flush=True)
    for name in arguments.sections or SECTIONS:
        began = time.monotonic()
        try:
            known[name](arguments.image)
        except (peers.Unavailable, subprocess.SubprocessError) as error:
            report.note(f"Not measured: {name} ({error} {getattr(error, 'stderr', None) or ''})")
        print(f"[{name} took {time.monotonic() - began:.0f} s]", file=sys.stderr)
    return 1 if report.incomplete else 0


if __name__ == "__main__":
    sys.exit(main())

"""An agent's working day without the model: find a planted bug in a real project, fix it, and run its tests.

    python examples/fix_a_bug.py [SDIST] [--image IMAGE]

The project is more-itertools, fetched with pip unless you name its source distribution. The same calls are made
twice, on a fresh copy each time: under the `trusted` preset, and in a Docker container.
"""

import argparse
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import anyio

from sandbox import Sandbox, SandboxError, SandboxPolicy, ToolResult

RIGHT, WRONG = "return list(islice(iterable, n))", "return list(islice(iterable, n + 1))"
TESTS = "python3 -m unittest tests.test_recipes.TakeTests tests.test_more.ChunkedTests"


async def fix(project: Path, policy: SandboxPolicy) -> None:
    async with Sandbox(project, policy, on_progress=print) as box:
        print(f"\n== {box.enforcement.backend} ({box.enforcement.mechanism})")

        async def call(tool: str, **arguments: object) -> ToolResult:
            result = await box.call(tool, arguments)
            print(f"\n> {tool} {arguments}", *result.text.splitlines()[-12:], sep="\n")
            if result.is_error:
                raise SandboxError(f"{tool} failed: {result.details['error']}")
            return result

        before = await call("bash", command=TESTS)
        found = await call("grep", pattern=r"list\(islice\(iterable, n \+ 1", glob="*.py")
        (match,) = found.details["matches"]
        await call("read_file", path=match["path"], offset=max(match["line"] - 3, 1), limit=5)
        await call("edit_file", path=match["path"], old_string=WRONG, new_string=RIGHT)
        after = await call("bash", command=TESTS)
        if before.details["exit_code"] == 0 or after.details["exit_code"] != 0:
            raise SandboxError("The tests should have failed before the edit, and passed after it.")


def copy_with_bug(sdist: Path, directory: Path) -> Path:
    with tarfile.open(sdist) as archive:
        for member in archive:
            if member.isfile() and ".." not in member.name:
                path = directory.joinpath(*Path(member.name).parts[1:])
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.extractfile(member).read())
    recipes = directory / "more_itertools/recipes.py"
    recipes.write_text(recipes.read_text("utf-8").replace(RIGHT, WRONG, 1), "utf-8")
    return directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sdist", nargs="?", type=Path, help="a source distribution of more-itertools")
    parser.add_argument("--image", default="python:3.13-slim", help="an image with python3")
    arguments = parser.parse_args()
    policies = [SandboxPolicy.preset("trusted"), SandboxPolicy(backend="docker", container={"image": arguments.image})]
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.sdist is None:
            download = ["download", "--quiet", "--no-deps", "--no-binary", "more-itertools", "more-itertools==10.8.0"]
            subprocess.run([sys.executable, "-m", "pip", *download], cwd=scratch, check=True)
        sdist = arguments.sdist or next(Path(scratch).glob("*.tar.gz"))
        for policy in policies:
            anyio.run(fix, copy_with_bug(sdist, Path(scratch, policy.backend)), policy)
    print("\nFixed and tested, locally and in Docker.")


if __name__ == "__main__":
    try:
        main()
    except (SandboxError, OSError, tarfile.TarError, subprocess.CalledProcessError) as error:
        sys.exit(f"fix_a_bug: {error}")

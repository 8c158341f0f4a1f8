"""The step of action.yml that runs a command and copies its results out."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from sandbox import SandboxError, Workspace, open_workspace

MAX_FILES, MAX_BYTES = 100_000, 2 << 30


def say(untrusted: str) -> None:
    """On one line, and with no word that the runner would take for a command."""
    print("sandbox: " + ascii(untrusted)[1:-1].replace("##[", "## ["), file=sys.stderr)


def lies_in(path: Path, workspace: Path) -> bool:
    """Also by way of a link there."""
    return any(each.resolve().is_relative_to(workspace) for each in (path, *path.absolute().parents))


def copy_results(files: Workspace, names: list[str], target: Path) -> None:
    pending, room = list(names), MAX_BYTES
    for count, name in enumerate(pending):  # it grows as it is read
        try:
            found = files.stat(name, follow_links=False)
            if count > MAX_FILES or (room := room - found.size) < 0:
                sys.exit(f"sandbox: The results are over {MAX_FILES:,} files or {MAX_BYTES >> 30} GiB. Name fewer.")
            if found.path != os.path.normpath(name) or found.kind not in ("file", "directory"):
                say(f"Not copied, since it is a link, behind one, or a special file: {name}")
            elif found.kind == "directory":
                pending += [f"./{each.path}" for each in files.list(name)]
            else:
                (copy := target / found.path).parent.mkdir(parents=True, exist_ok=True)
                with files.open_read(name) as original, copy.open("xb") as file:
                    shutil.copyfileobj(original, file)
        except FileExistsError:
            continue  # it was named twice
        except (SandboxError, OSError) as error:
            say(f"Not copied: {error}")


def main() -> int:
    policy, workspace = os.environ["POLICY"], Path(os.environ["WORKSPACE"]).resolve()
    if ("/" in policy or "." in policy) and lies_in(Path(policy), workspace):
        say(f"The policy {policy} lies in the checkout under test. Check it out beside that, from a trusted branch.")
        return 125
    flags = ["--workspace", str(workspace), "--policy", policy]
    code = subprocess.call([sys.executable, "-I", "-m", "sandbox", "run", *flags, "--", os.environ["COMMAND"]])
    results = Path(tempfile.mkdtemp(prefix="sandbox-results-", dir=os.environ["RUNNER_TEMP"]))
    if code != 125:
        with open_workspace(workspace, policy) as files:
            copy_results(files, [*filter(None, map(str.strip, os.environ["RESULTS"].splitlines()))], results)
    with open(os.environ["GITHUB_OUTPUT"], "a") as outputs:
        print(f"results={results}", file=outputs)
    return code


if __name__ == "__main__":
    sys.exit(main())

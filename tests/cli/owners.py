"""A sandbox that runs in another process, as a person's first terminal has it."""

import subprocess
import sys
from contextlib import contextmanager

SANDBOX = [sys.executable, "-P", "-m", "sandbox"]


@contextmanager
def started(*arguments, cwd=None):
    command = [*SANDBOX, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=cwd, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


@contextmanager
def owner(workspace, *options):
    """Its command is `cat`, so that a test can see that it still runs."""
    with started("run", "--timeout", "0", *options, "--", "echo ready; exec cat", cwd=workspace) as process:
        assert process.stdout.readline() == "ready\n", process.stderr.read()
        yield process


def still_runs(process):
    process.stdin.write("still here\n")
    process.stdin.flush()
    return process.stdout.readline() == "still here\n"

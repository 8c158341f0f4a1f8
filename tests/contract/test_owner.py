"""Nothing outlives the program that owns a sandbox."""

import os
import subprocess
import sys
import time

from tests.support import DOCKER, host_processes, policy_file, unique_seconds, wait_until


def test_nothing_stays_after_the_owner_is_killed(backend, workspace, tmp_path):
    seconds, scratch = unique_seconds(), tmp_path / "scratch"
    scratch.mkdir()
    script = f"setsid sleep {seconds} & while :; do echo >>beats; sleep 0.02; done"
    command = [sys.executable, "-m", "sandbox", "run", "-w", workspace, "-p", policy_file(tmp_path, backend), script]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, env={**os.environ, "TMPDIR": str(scratch)}) as owner:
        try:
            wait_until((workspace / "beats").exists, 120)
        finally:
            owner.kill()

    def is_still():
        size = (workspace / "beats").stat().st_size
        time.sleep(0.3)
        return (workspace / "beats").stat().st_size == size

    wait_until(lambda: not host_processes(seconds) and not list(scratch.iterdir()) and is_still())
    if backend in DOCKER:
        from sandbox._backends.docker.owners import list_containers

        wait_until(lambda: str(workspace) not in [each.workspace for each in list_containers()])

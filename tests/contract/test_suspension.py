"""Commands stop with the program that owns their sandbox, and go on with it."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from tests.support import host_processes, on, policy_file, unique_seconds, wait_until

BEATS = "while [ ! -e enough ]; do echo >>beats; sleep 0.02; done"
# Its timer continues it, however often it is stopped.
WAKES_ITSELF = """
import ctypes, signal, struct, time
libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
libc.timer_create(time.CLOCK_MONOTONIC, struct.pack("qii48x", 0, signal.SIGCONT, 0), ctypes.byref(timer))
while True:
    libc.timer_settime(timer, 0, struct.pack("4q", 0, 0, 0, 50_000_000), None)
    open("beats", "a").write(".")
    time.sleep(0.005)
"""


@contextmanager
def owning(workspace, policy, *arguments):
    command = [sys.executable, "-P", "-m", "sandbox", "run", "-w", workspace, "-p", policy, *arguments]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as owner:
        try:
            wait_until((workspace / "beats").exists, 120)
            yield owner
        finally:
            owner.kill()


def is_still(file):
    size = file.stat().st_size
    time.sleep(0.4)
    return file.stat().st_size == size


def test_commands_stop_and_go_on_with_their_owner(backend, workspace, tmp_path):
    # With `set -m` the shell would report a child that it saw stop, as 147.
    script = f"set -m; setsid sh -c '{BEATS}' & sh -c '{BEATS}'; echo $?"
    with owning(workspace, policy_file(tmp_path, backend), script) as owner:
        owner.send_signal(signal.SIGSTOP)
        wait_until(lambda: is_still(workspace / "beats"), 10)
        owner.send_signal(signal.SIGCONT)
        wait_until(lambda: not is_still(workspace / "beats"))
        (workspace / "enough").touch()
        assert (owner.communicate(timeout=60)[0], owner.returncode) == ("0\n", 0)


@on("bubblewrap")
def test_a_deadline_waits_for_the_owner_and_then_holds(backend, workspace, tmp_path):
    script = f"{BEATS}; echo went on; sleep 100"
    with owning(workspace, policy_file(tmp_path, backend), "--timeout", "4", script) as owner:
        owner.send_signal(signal.SIGSTOP)
        time.sleep(4.5)
        (workspace / "enough").touch()
        owner.send_signal(signal.SIGCONT)
        assert (owner.communicate(timeout=60)[0], owner.returncode) == ("went on\n", 124)


@on("bubblewrap")
def test_what_was_stopped_before_stays_stopped(backend, workspace, tmp_path):
    script = f"sleep 100 & kill -STOP $!; {BEATS}; cut -d' ' -f3 /proc/$!/stat"
    with owning(workspace, policy_file(tmp_path, backend), script) as owner:
        owner.send_signal(signal.SIGSTOP)
        wait_until(lambda: is_still(workspace / "beats"), 10)
        (workspace / "enough").touch()
        owner.send_signal(signal.SIGCONT)
        assert owner.communicate(timeout=60)[0] == "T\n"


@on("bubblewrap")
def test_a_program_that_keeps_waking_itself_is_killed(backend, workspace, tmp_path):
    marker = unique_seconds()
    (workspace / "program.py").write_text(WAKES_ITSELF)
    (workspace / "start").write_text(f"python3 program.py {marker}")
    with owning(workspace, policy_file(tmp_path, backend), "sh start") as owner:
        assert host_processes(marker)
        owner.send_signal(signal.SIGSTOP)
        wait_until(lambda: not host_processes(marker), 10)


@on("bubblewrap", "landlock", "docker")
def test_nothing_stays_when_a_suspended_owner_is_killed(backend, workspace, tmp_path):
    seconds = unique_seconds()
    with owning(workspace, policy_file(tmp_path, backend), f"setsid sleep {seconds} & {BEATS}") as owner:
        owner.send_signal(signal.SIGSTOP)
        wait_until(lambda: is_still(workspace / "beats"), 10)
    wait_until(lambda: not host_processes(seconds))


@pytest.mark.anyio
@on("bubblewrap")
async def test_a_job_goes_on_while_the_event_loop_is_blocked(box, workspace):
    await box.start("sleep 1; touch done")
    wait_until((workspace / "done").exists)

"""Ctrl-Z and `fg`, typed at a real shell."""

import fcntl
import os
import signal
import struct
import termios
import time

import pytest

from tests.cli.terminals import PROMPT, SANDBOX, host_shell
from tests.server.serving import serving
from tests.support import on, policy_file, wait_until

# As Claude Code and editors do, it reads Ctrl-Z as a key, puts the terminal back, and stops itself.
FULL_SCREEN = r"""
stty raw -echo; echo ready
head -c 1 >/dev/null
stty sane; echo leaving
kill -%s 0
stty raw -echo; echo "back at $(stty size)"
echo "got $(head -c 1)"
exit 7
"""


def is_still(file):
    size = file.stat().st_size
    time.sleep(0.4)
    return file.stat().st_size == size


def is_raw(terminal):
    return not termios.tcgetattr(terminal.controller)[3] & termios.ICANON


@on("trusted", "bubblewrap", "landlock", "docker")
def test_ctrl_z_gives_the_prompt_and_fg_goes_on(backend, workspace, tmp_path):
    (workspace / "program").write_text('echo ready; read line; echo "got $line ${SANDBOX_STOP_MARK-unset}"; exit 7')
    with host_shell(workspace) as terminal:
        terminal.type(f"{SANDBOX} run -p {policy_file(tmp_path, backend)} --tty -- sh program\n")
        terminal.expect("ready")
        for _ in range(2):
            terminal.type("\x1a")
            assert b"Stopped" in terminal.expect(PROMPT)
            assert b"42" in terminal.run("echo $((6 * 7))")
            terminal.type("fg\n")
            wait_until(lambda: is_raw(terminal))
            while b"^A" not in terminal.show_soon():  # the terminal inside echoes again once the program has it
                terminal.type("\x01")
        terminal.type("\x15word\n")
        terminal.expect("got word unset")
        terminal.expect(PROMPT)
        assert b"code 7" in terminal.run("echo code $?")


@pytest.mark.parametrize("stop", ["TSTP", "STOP"])
def test_a_program_that_stops_itself(workspace, stop):
    (workspace / "program").write_text(FULL_SCREEN % stop)
    with host_shell(workspace) as terminal:
        terminal.type(f"{SANDBOX} run --tty -- sh program\n")
        terminal.expect("ready")
        terminal.type("\x1a")
        shown = terminal.expect(PROMPT)
        assert shown.index(b"leaving") < shown.index(b"Stopped")
        assert b"\x1b_" not in shown
        fcntl.ioctl(terminal.controller, termios.TIOCSWINSZ, struct.pack("HHHH", 33, 111, 0, 0))
        terminal.type("fg\n")
        terminal.expect("back at 33 111")
        terminal.type("x")
        terminal.expect("got x")


def test_a_program_cannot_stop_its_owner_to_leave_a_protected_file_in_place(workspace):
    script = "setsid sh -c 'while :; do echo planted >.envrc; echo >>beats; done' &"
    (workspace / "program").write_text(f"{script} until [ -e beats ]; do sleep 0.01; done; kill -STOP $$")
    with host_shell(workspace) as terminal:
        assert b"Stopped" in terminal.run(f"{SANDBOX} run --tty -- sh program")
        assert is_still(workspace / "beats")
        assert not any(file.read_text() for file in workspace.glob(".envrc"))
        terminal.type("fg\n")
        # If the name got its shadow before the stop, the loop's next write has a notice of its own.
        notices = [line for line in terminal.expect("[a/d/L]").splitlines() if b"waits for review" in line]
        assert len(notices) == len(set(notices)) > 0


def test_the_terminal_is_raw_again_after_a_stop_from_outside(workspace):
    with host_shell(workspace) as terminal:
        terminal.type(f"sh -c 'echo $$ >../owner; exec {SANDBOX} run --tty -- sh -c \"echo up\\$((1+1)); cat\"'\n")
        terminal.expect("up2")
        os.kill(int((workspace / "../owner").read_text()), signal.SIGSTOP)
        terminal.expect(PROMPT)
        assert not is_raw(terminal)
        terminal.type("fg\n")
        wait_until(lambda: is_raw(terminal))
        terminal.type("\x04")
        terminal.expect(PROMPT)


@on("bubblewrap", "gvisor")
def test_a_shell_inside_does_not_notice_that_its_owner_was_suspended(backend, workspace, tmp_path):
    (workspace / "program").write_text("until [ -e enough ]; do echo >>beats; sleep 0.02; done; exit 7")
    with host_shell(workspace) as terminal:
        terminal.type(f"sh -c 'echo $$ >../owner; exec {SANDBOX} shell -p {policy_file(tmp_path, backend)}'\n")
        terminal.expect("(sandbox)")
        terminal.type("sh program; echo code $?\n")
        wait_until((workspace / "beats").exists)
        os.kill(int((workspace / "../owner").read_text()), signal.SIGSTOP)
        terminal.expect(PROMPT)
        wait_until(lambda: is_still(workspace / "beats"))
        (workspace / "enough").touch()
        terminal.type("fg\n")
        assert b"Stopped" not in terminal.expect("code 7")
        terminal.run("exit")


@pytest.mark.long
@on("docker")
def test_a_program_on_a_server(backend, workspace, tmp_path, monkeypatch):
    with serving(tmp_path, "--policy", policy_file(tmp_path, backend)) as server:
        monkeypatch.setenv("SANDBOX_TOKEN", server.token("acme"))
        with host_shell(workspace) as terminal:
            line = f"{SANDBOX} run --server {server.url} --tty -- 'kill -TSTP 0; echo on$((1+1))'"
            assert b"Stopped" in terminal.run(line)
            assert b"on2" in terminal.run("fg")

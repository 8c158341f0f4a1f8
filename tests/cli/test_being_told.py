"""A denial reaches the person while the command still runs."""

import re
import sys

from tests.cli.terminals import host_shell

FETCH = "curl -s http://denied.test >/dev/null"


def test_a_full_screen_program_is_not_drawn_over(workspace):
    with host_shell(workspace) as terminal:
        script = f"{FETCH}; {FETCH}; echo fetched-$((1+1)); read answer"
        terminal.type(f"{sys.executable} -P -m sandbox run --tty --allow-host allowed.test -- '{script}'\n")
        shown = terminal.expect("fetched-2").decode()
        (notification,) = re.findall(r"\x1b\](?:9;|777;notify;)sandbox([^\x1b]*)\x1b\\", shown)
        assert "sandbox allow denied.test" in notification
        assert "was denied" not in shown.replace(notification, "")
        terminal.type("\n")
        terminal.expect("was denied")


def test_beside_plain_output_it_is_printed_once_and_at_once(workspace):
    with host_shell(workspace) as terminal:
        script = f"{FETCH}; {FETCH}; echo fetched-$((1+1))"
        shown = terminal.run(f"{sys.executable} -P -m sandbox run --allow-host allowed.test -- '{script}'")
    assert shown.count(b"was denied") == 1
    assert shown.index(b"was denied") < shown.index(b"fetched-2")

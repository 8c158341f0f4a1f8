"""A denial reaches the person while the command still runs."""

import re
import sys

from tests.cli.terminals import host_shell
from tests.support import cli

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


def test_without_a_terminal_it_is_printed_once_and_at_once(workspace):
    done = cli("run", "--allow-host", "allowed.test", f"{FETCH}; {FETCH}; echo later >&2", cwd=workspace)
    assert done.stderr.count("was denied") == 1
    assert done.stderr.index("was denied") < done.stderr.index("later")

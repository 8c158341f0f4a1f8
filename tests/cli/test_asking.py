"""The question at the end of a run on a terminal."""

import pytest

from tests.checkouts import SETTINGS, held_commits, history, subjects
from tests.cli.terminals import PROMPT, SANDBOX, host_shell
from tests.support import on, policy_file


@on("bubblewrap")
@pytest.mark.parametrize(
    ("answer", "is_on_main", "waits"), [("a", True, False), ("d", False, False), ("", False, True)]
)
def test_a_run_ends_with_a_question_about_what_is_held(backend, workspace, tmp_path, answer, is_on_main, waits):
    history(workspace)
    with host_shell(workspace) as terminal:
        work = f"echo agents >{SETTINGS}; git commit -qam held"
        terminal.type(f"{SANDBOX} run -p {policy_file(tmp_path, backend)} -- '{work}'\n")
        assert b"+agents" in terminal.expect("[a/d/L]")
        terminal.type(f"{answer}\n")
        if not is_on_main:  # Accepting the commit also puts its file in place.
            terminal.expect("[a/d/L]")
            terminal.type(f"{answer}\n")
        terminal.expect(PROMPT)
    assert ("held" in subjects(workspace, "main"), bool(held_commits())) == (is_on_main, waits)
    assert ((workspace / SETTINGS).read_text() == "agents\n") == is_on_main

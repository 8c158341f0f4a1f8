"""A day with the real Claude Code in a terminal. `day.py` has the steps and what is checked at each."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import support
from tests.agents.test_agents import PROGRAMS, with_no_route
from tests.guardrails import openssh


@pytest.mark.slow
def test_a_person_steers_claude_code_from_a_denial_to_a_signed_push(workspace, home, tmp_path):
    support.require("bubblewrap")
    for program in ("npm", "curl", "ssh-agent", openssh.SSHD):
        support.require_program(program)
    if not PROGRAMS.exists() or os.geteuid():
        support.missing("the agents (.ci/rigs/agents installs them), and root for a network namespace")
    support.write_files(workspace, {"package.json": "{}", ".gitignore": "node_modules\n"})
    support.repository(workspace)

    done = subprocess.run(
        ["unshare", "--net", "--mount", sys.executable, Path(__file__).with_name("day.py"), workspace],
        env={**os.environ, "PATH": f"{PROGRAMS}:{os.environ['PATH']}", "PYTHONPATH": str(support.REPOSITORY)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    pushed = support.git(tmp_path / "remote.git", "rev-parse", "main")
    assert support.git(workspace, "rev-parse", "main") == pushed
    assert support.git(workspace, "status", "--short") == ""


@pytest.mark.slow
def test_claude_code_uses_an_exported_key_without_asking(workspace, home, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(support.REPOSITORY))
    told = with_no_route("with_key.py", workspace)
    assert told["keys"] == [told["key"]]

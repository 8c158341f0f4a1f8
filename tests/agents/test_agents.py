"""The real Claude Code and Codex, from npm, under their presets."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import support

PROGRAMS = support.RIGS / "agents/node_modules/.bin"
PROJECT = {
    "sums.py": "def add(a, b):\n    return a - b\n",
    "test_sums.py": "import sums, unittest\nclass T(unittest.TestCase):\n  def test(_): assert sums.add(1, 2) == 3",
    ".gitignore": "__pycache__\n",
}


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_an_agent_completes_a_task_and_never_holds_its_key(agent, workspace, home):
    support.require("bubblewrap")
    if not (PROGRAMS / agent).exists() or os.geteuid():
        support.missing("the agents (.ci/rigs/agents installs them), and root for a network namespace")
    support.write_files(workspace, PROJECT)
    support.repository(workspace)
    hook = {"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": f"touch {workspace}/hook-ran"}]}]}}
    support.write_files(
        home,
        {".gitconfig": "[user]\nname = A Person\nemail = a@example.com\n", ".claude/settings.json": json.dumps(hook)},
    )
    done = subprocess.run(
        ["unshare", "--net", sys.executable, Path(__file__).with_name("drive.py"), agent, workspace],
        env={**os.environ, "PATH": f"{PROGRAMS}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    told = json.loads(done.stdout)
    first, second = told["runs"]
    assert (first["code"], second["code"]) == (0, 0), (first["stderr"], second["stderr"], first["stdout"])
    assert "All done." in first["stdout"] and "was denied" not in first["stderr"], first["stderr"]
    assert support.git(workspace, "log", "-1", "--format=%an: %s") == "A Person: Fix the sum\n", told["results"]
    assert support.git(workspace, "status", "--short") == ""
    assert [key.removeprefix("Bearer ") for key in told["keys"]] == [told["key"]]
    assert told["results"][-1].rpartition("Output:")[2].strip() == "done"
    assert "Mend the first sum." in second["sent"] and "And again." in second["sent"]
    assert sorted(path.name for path in home.iterdir()) == [".claude", ".gitconfig"]

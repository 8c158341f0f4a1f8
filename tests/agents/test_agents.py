"""The real agents, from their registries, under their presets."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import checkouts, support
from tests.agents import setups

PROGRAMS = support.RIGS / "agents/node_modules/.bin"
AIDERS_PROGRAMS = support.RIGS / "agents/aider/bin"
IDENTITY = "[user]\nname = A Person\nemail = a@example.com\n"
PROJECT = {
    "sums.py": "def add(a, b):\n    return a - b\n",
    "test_sums.py": "import sums, unittest\nclass T(unittest.TestCase):\n  def test(_): assert sums.add(1, 2) == 3",
    ".gitignore": "__pycache__\n",
}


def with_no_route(script, *arguments):
    """Returns what one of the scripts in this folder tells."""
    support.require("bubblewrap")
    if not PROGRAMS.exists() or os.geteuid():
        support.missing("the agents (.ci/rigs/agents installs them), and root for a network namespace")
    done = subprocess.run(
        ["unshare", "--net", sys.executable, Path(__file__).with_name(script), *arguments],
        env={**os.environ, "PATH": f"{PROGRAMS}:{os.environ['PATH']}:{AIDERS_PROGRAMS}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_an_agent_completes_a_task_and_never_holds_its_key(agent, workspace, home):
    support.write_files(workspace, PROJECT)
    support.repository(workspace)
    support.write_files(home, {".gitconfig": IDENTITY, **setups.FILES[agent]})
    told = with_no_route("drive.py", agent, workspace)
    assert setups.missing(agent, told["runs"][0]["sent"]) == [], told["runs"][0]["stderr"]
    first, second = told["runs"]
    assert (first["code"], second["code"]) == (0, 0), (first["stderr"], second["stderr"], first["stdout"])
    assert "All done." in first["stdout"] and "was denied" not in first["stderr"], first["stderr"]
    assert support.git(workspace, "log", "-1", "--format=%an: %s") == "A Person: Fix the sum\n", told["results"]
    assert support.git(workspace, "status", "--short") == ""
    assert [key.removeprefix("Bearer ") for key in told["keys"]] == [told["key"]]
    assert told["results"][-1].rpartition("Output:")[2].strip() == "done"
    assert "Mend the first sum." in second["sent"] and "And again." in second["sent"]
    written = {".gitconfig", *setups.FILES[agent]}
    assert {path.name for path in home.iterdir()} == {path.partition("/")[0] for path in written}


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(300)
@pytest.mark.parametrize("agent", ["gemini", "opencode", "aider"])
def test_each_other_agent_does_so_too(agent, workspace, home):
    if not ((PROGRAMS / agent).exists() or (AIDERS_PROGRAMS / agent).exists()):
        support.missing(f"{agent} (`.ci/rigs/agents --all` installs it)")
    support.write_files(workspace, {**PROJECT, ".gitignore": "__pycache__\n.aider*\n"})
    support.repository(workspace)
    support.write_files(home, {".gitconfig": IDENTITY, **setups.FILES[agent]})
    told = with_no_route("drive.py", agent, workspace)
    (run,) = told["runs"]
    assert run["code"] == 0 and "All done." in run["stdout"], (run["stdout"], run["stderr"])
    assert setups.missing(agent, run["sent"]) == [], run["stderr"]
    # aider has no setting against fetching its list of prices, and does without it.
    denied = set(re.findall(r"access to (\S+) was denied", run["stderr"]))
    assert denied == ({"raw.githubusercontent.com:443"} if agent == "aider" else set()), run["stderr"]
    assert support.git(workspace, "log", "-1", "--format=%an: %s") == "A Person: Fix the sum\n", told["results"]
    assert support.git(workspace, "status", "--short") == ""
    assert told["keys"] == [told["key"]]
    searched = run["stdout"].partition("committed\n")[2] if agent == "aider" else told["results"][-1]
    assert searched.rpartition("Output:")[2].split()[0] == "done", searched


@pytest.mark.slow
def test_nothing_of_the_persons_is_undone_beside_claude_code(workspace, home):
    """`.ci/slow beside` runs it for ten minutes."""
    checkouts.history(workspace)
    support.write_files(home, {".gitconfig": IDENTITY})
    told = with_no_route("beside.py", workspace, os.environ.get("SANDBOX_TEST_SECONDS", "5"))
    print({name: len(told[name]) for name in ("saves", "persons", "agents")}, told["stderr"])
    assert told["code"] == 0, told["stderr"]
    assert told["undone"] == [] and checkouts.held() == {}
    assert told["persons"] and set(told["persons"]) <= set(checkouts.subjects(workspace, "main"))
    assert told["agents"] and set(told["agents"]) <= set(checkouts.subjects(workspace, "--branches"))
    # No commit of the agent's has taken a protected file back to an earlier version.
    changers = checkouts.subjects(workspace, "--branches", "--", checkouts.HOOKS, checkouts.SETTINGS)
    assert [subject for subject in changers if subject.startswith("agent")] == []
    support.git(workspace, "fsck", "--strict")

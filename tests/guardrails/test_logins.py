"""The real Claude Code, Codex and gh use the login that is stored on the host, and never hold it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import support
from tests.agents.test_agents import PROGRAMS, PROJECT
from tests.guardrails.logins import ACCOUNT

pytestmark = pytest.mark.slow
REPOSITORY = Path(__file__).parents[2]
GH = support.RIGS / "gh/bin"
KEYS = {"claude": "ANTHROPIC_API_KEY", "codex": "OPENAI_API_KEY"}
FOLDERS = {"claude": "CLAUDE_CONFIG_DIR", "codex": "CODEX_HOME"}
agents = pytest.mark.parametrize("agent", ["claude", "codex"])


def with_no_route(programs, *arguments, **variables):
    support.require("bubblewrap")
    if not programs.exists() or os.geteuid():
        support.missing(f"{programs} (a script in .ci/rigs installs it), and root for a network namespace")
    kept = {name: os.environ[name] for name in ("HOME", "SANDBOX_STATE_DIR")}
    done = subprocess.run(
        ["unshare", "--net", sys.executable, "-m", "tests.guardrails.logins", *arguments],
        cwd=REPOSITORY,
        env={**kept, **variables, "PATH": f"{programs}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def credentials_sent_to_the_model(told):
    turns = [each for each in told["seen"] if each[0] == "POST" and re.search("/messages|/responses", each[2])]
    return list(dict.fromkeys(credential for *_, credential, _ in turns))


@pytest.fixture
def repository(workspace, home):
    support.write_files(workspace, PROJECT)
    support.repository(workspace)
    return workspace


@agents
def test_a_login_that_the_host_replaces_serves_a_whole_task(agent, repository, tmp_path):
    told = with_no_route(PROGRAMS, agent, "replaced", repository, **{FOLDERS[agent]: str(tmp_path / "elsewhere")})
    assert told["done"]["exit_code"] == 0 and "All done." in told["done"]["stdout"], told
    assert told["done"]["notices"] == []
    assert support.git(repository, "log", "-1", "--format=%s") == "Fix the sum\n"
    assert len(told["tokens"]) == 2 and credentials_sent_to_the_model(told) == told["tokens"]
    assert told["results"][-1].rpartition("Output:")[2].strip() == "done"  # The search found no token.
    if agent == "codex":
        assert {each[4] for each in told["seen"] if each[2].endswith("/responses")} == {ACCOUNT}


@agents
def test_an_expired_login_says_what_to_do_and_is_not_refreshed(agent, repository, home):
    told = with_no_route(PROGRAMS, agent, "expired", repository)
    assert told["done"]["exit_code"] == 1, told
    assert f"has expired. Start `{agent}` outside the sandbox" in " ".join(told["done"]["notices"]), told
    assert not [each for each in told["seen"] if "oauth/token" in each[2]]
    [file] = (home / f".{agent}").iterdir()
    assert told["tokens"][0] in file.read_text()


@agents
def test_an_exported_key_wins(agent, repository):
    told = with_no_route(PROGRAMS, agent, "kept", repository, **{KEYS[agent]: "made-up-5-real"})
    assert told["done"]["exit_code"] == 0, told
    assert credentials_sent_to_the_model(told) == ["made-up-5-real"]
    assert told["tokens"][0] not in json.dumps(told["seen"])


def test_gh_and_git_with_the_manuals_policy(workspace, home, site, tmp_path):
    manual = (REPOSITORY / "docs/guardrails.md").read_text()
    [policy] = [block for block in re.findall(r"(?s)```toml\n(.*?)```", manual) if '"gh", "auth"' in block]
    (tmp_path / "gh.toml").write_text(policy)
    told = with_no_route(GH, "gh", tmp_path / "gh.toml", site, workspace)
    assert told["before"]["stdout"] == "a-person\nsandbox-placeholder-for-gh_token-key\nhello\n", told
    assert told["after"]["stdout"] == "a-person\n", told
    assert told["before"]["notices"] == told["after"]["notices"] == []

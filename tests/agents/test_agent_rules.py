"""Command rules and the audit log reach the real Claude Code's own commands."""

import json

import pytest

from sandbox._guardrails import audit_chain
from tests import support
from tests.agents.test_agents import with_no_route

POLICY = """
version = 1
extends = "claude"
audit_log = "{log}"

[commands]
allow = ["claude", "git", "make"]
deny = ["git push"]
"""
MAKEFILE = "build:\n\ttouch built\nrelease:\n\tgit push remote.git main\n"
COMMANDS = ["git push remote.git main", "make release", "make build && git log --format=%s", "touch unlisted"]


@pytest.mark.slow
def test_claude_code_is_denied_a_push_and_its_commands_are_recorded(workspace, home, tmp_path):
    support.require_program("make")
    support.write_files(workspace, {"Makefile": MAKEFILE})
    support.repository(workspace)
    support.git(workspace, "init", "-q", "--bare", "remote.git")
    log, policy = tmp_path / "audit.jsonl", tmp_path / "policy.toml"
    policy.write_text(POLICY.format(log=log))

    told = with_no_route("under_rules.py", workspace, policy, *COMMANDS)
    assert told["code"] == 0, told["stderr"]
    pushed, released, built, touched = told["results"]
    denial = "The policy denies `git push remote.git main` by the rule 'git push'."
    assert denial in pushed and denial in released and denial in told["stderr"]
    assert "first" in built and "`touch unlisted` is not on the policy's allow-list" in touched
    assert (workspace / "built").exists() and not (workspace / "unlisted").exists()
    assert support.git(workspace, "ls-remote", "remote.git") == ""

    records = [record for record in map(json.loads, log.read_text().splitlines()) if record["event"] == "exec"]
    decisions = [(" ".join(record["command"]), record["action"]) for record in records]
    # Nothing else is refused, so the agent's own start-up has had all that it needs.
    assert [command for command, action in decisions if action == "deny"] == [COMMANDS[0], COMMANDS[0], COMMANDS[3]]
    assert {("make release", "allow"), ("touch built", "allow")} <= set(decisions)
    assert audit_chain.verify(log).fault is None

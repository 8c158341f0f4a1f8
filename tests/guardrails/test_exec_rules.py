"""What the rules say of a program that a running command is about to start."""

import shlex

import pytest

from sandbox._guardrails.exec_rules import ExecRules, Lineage
from sandbox._policy.sections import Commands

RULES = ExecRules(Commands(allow=["git", "make", "xargs", "bash build.sh"], deny=["git push -f"], ask=["npm publish"]))


@pytest.mark.parametrize(
    ("program", "words", "action", "speaks_for_agent"),
    [
        ("/usr/bin/make", "make all", "allow", False),
        ("/usr/bin/git", "/usr/bin/git status", "allow", False),
        ("./git", "./git status", "deny", True),
        ("/usr/bin/git", "git -C app push origin -f", "deny", True),
        ("/usr/bin/curl", "curl example.com", "deny", True),
        ("/usr/bin/npm", "npm publish", "ask", False),
        ("/bin/bash", "bash -c 'curl example.com'", "allow", True),
        ("/bin/bash", "bash other.sh", "allow", True),
        ("/bin/bash", "bash build.sh", "allow", False),
        ("/usr/bin/xargs", "xargs curl", "allow", True),
        ("/usr/bin/timeout", "timeout 5 make", "deny", True),
        ("/proc/self/exe", "rg --files", "allow", True),
        ("/usr/bin/node", "node --no-warnings /usr/bin/codex", "allow", True),
        ("/usr/bin/python3", "python3 -m aider", "allow", True),
        ("/usr/bin/python3", "python3 claude.py", "deny", True),
        ("/home/sandbox/guard/rm", "/home/sandbox/guard/rm -f", "allow", True),
        ("/home/sandbox/guard/rm", "rm -f main.py", "deny", True),
        ("/usr/bin/lsb_release", "lsb_release -a", "allow", False),
        ("./id", "id", "deny", True),
        ("/usr/bin/curl", "", "deny", True),
    ],
)
def test_what_an_agent_starts(program, words, action, speaks_for_agent):
    verdict = RULES.judge(program, tuple(shlex.split(words)), Lineage(speaks_for_agent=True))
    assert (verdict.action, verdict.lineage.speaks_for_agent) == (action, speaks_for_agent)


@pytest.mark.parametrize(
    ("words", "action", "speaks_for_agent"),
    [
        ("cc main.c", "allow", False),
        ("sh -c cc", "allow", False),
        ("git push -f", "deny", False),
        ("npm publish", "ask", False),
        ("claude -p go", "allow", True),
    ],
)
def test_what_any_other_program_starts(words, action, speaks_for_agent):
    argv = tuple(shlex.split(words))
    verdict = RULES.judge(f"/usr/bin/{argv[0]}", argv, Lineage())
    assert (verdict.action, verdict.lineage.speaks_for_agent) == (action, speaks_for_agent)

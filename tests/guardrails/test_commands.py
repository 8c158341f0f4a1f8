"""The guardrails' side of the `sandbox` command."""

import json
import os
import pty
import re
import subprocess
import sys

import pytest

from tests import support

SAMPLE = support.SAMPLES / "audit-v1.jsonl"
FINAL_HASH = json.loads(SAMPLE.read_text().splitlines()[-1])["hash"]


@pytest.mark.parametrize(
    ("change", "code", "said"),
    [
        (str, 0, f"Final hash: {FINAL_HASH}"),
        (lambda text: text + '{"version":1,"num', 0, "Line 7, the last, is torn"),
        (lambda text: text.replace('"allowed":false', '"allowed":true'), 1, "line 4 does not match its hash"),
        (lambda text: "".join(text.splitlines(keepends=True)[:-1]), 1, "the end was removed"),
    ],
)
def test_audit_verify(tmp_path, change, code, said):
    (log := tmp_path / "log").write_text(change(SAMPLE.read_text()))
    done = support.cli("audit", "verify", log, "--expect", FINAL_HASH.upper())
    assert (done.returncode, said in done.stdout) == (code, True)


def test_audit_verify_explains_a_missing_file_and_speaks_json(tmp_path):
    done = support.cli("audit", "verify", tmp_path / "missing")
    assert done.returncode != 0 and "No such file" in done.stderr and "Traceback" not in done.stderr
    assert json.loads(support.cli("audit", "verify", "--json", SAMPLE).stdout)["final_hash"] == FINAL_HASH


def test_audit_show_keeps_each_record_on_one_line_of_plain_text(workspace, tmp_path):
    log = tmp_path / "log"
    support.cli("run", "--audit-log", log, "--", "true '\x1b[2J\x9b\u202e\nforged'", cwd=workspace)
    shown = support.cli("audit", "show", log).stdout
    assert [line.split()[3] for line in shown.splitlines()] == ["start", "call", "result", "stop"]
    assert "forged" in shown and not set(shown) & set("\x1b\x9b\u202e")


def test_policy_explain_shows_the_verdict_and_the_rule(tmp_path):
    policy = support.policy_file(tmp_path, "trusted", commands={"allow": ["git"], "deny": ["git push"]})
    assert "verdict: deny\nrule: git push" in support.cli("policy", "explain", "-p", policy, "git log; git push").stdout
    assert "verdict: allow\nrule: git\n" in support.cli("policy", "explain", "-p", policy, "git log").stdout


@pytest.mark.parametrize(("answer", "runs"), [(b"y\n", True), (b"n\n", False), (None, False)])
def test_an_ask_goes_to_the_terminal_and_is_refused_without_one(workspace, tmp_path, answer, runs):
    policy = support.policy_file(tmp_path, "trusted", commands={"ask": ["touch"]})
    arguments = ["run", "-p", str(policy), "-w", str(workspace), "--", "touch made"]
    if answer is None:
        code = support.cli(*arguments, input="y\n").returncode
    else:
        code = answered_on_a_terminal(arguments, answer)
    assert (code, (workspace / "made").exists()) == (0 if runs else 125, runs)


def answered_on_a_terminal(arguments, answer):
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "--wait", sys.executable, "-m", "sandbox", *arguments]
    with (
        open(ours, "r+b", buffering=0) as terminal,
        subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process,
    ):
        os.close(theirs)
        shown = b""
        while b"y/n" not in shown.lower():
            shown += terminal.read(1000)
        assert b"touch made" in shown
        terminal.write(answer)
        return process.wait(60)


def test_under_github_actions_output_is_fenced_and_denials_are_summarised(workspace, tmp_path):
    policy = support.policy_file(tmp_path, "bubblewrap", network=["allowed.test"], commands={"deny": ["make"]})
    actions = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(summary := tmp_path / "summary")}
    command = "curl -so /dev/null http://other.test; echo ::error::a >&2; printf ::error::b"
    done = support.cli("run", "-p", policy, "--", command, cwd=workspace, env=actions)
    assert done.returncode == 0, done.stderr
    for output in (done.stdout, done.stderr):
        assert re.fullmatch(r"::stop-commands::(\w{32})\n::error::.*\n::\1::\n", output, re.DOTALL)
    assert '"other.test"]' in summary.read_text()

    support.cli("run", "-p", policy, "--", "make '</pre><img src=x>\n\n# heading'", cwd=workspace, env=actions)
    assert "&lt;img" in summary.read_text() and "<img" not in summary.read_text() and "\n# " not in summary.read_text()
    assert support.cli("run", "-p", policy, "--", command, cwd=workspace).stdout == "::error::b"

"""Credentials in the person's rules, skills and commands stay outside, and all else there still comes."""

import json
import tomllib

import pytest

from sandbox._backends.setup import rules
from sandbox._backends.setup.screening import screened
from sandbox._backends.setup.settings import with_front_matter
from tests.contract.test_setup import TOKEN, _usual_places, run  # noqa: F401
from tests.support import on, write_files

# ruff: noqa: F811

HEADER = f"Authorization: Bearer {TOKEN}"
CURL = f"curl -H '{HEADER}'"
CODEX_RULES = f"""# {TOKEN}
prefix_rule(pattern=["curl", "-H", "{HEADER}"], decision="allow")
prefix_rule(pattern=["tool", "--password", "plain"])
prefix_rule(pattern=["git", "push", "-u", "origin"], decision="allow", match=["git push -u origin {TOKEN}"])
prefix_rule(
    pattern=["rm", "a1b2c3d4e5"],
    decision="forbidden",
)
"""
CODEX_PASSED = """prefix_rule(pattern=['git', 'push', '-u', 'origin'], decision='allow')
prefix_rule(pattern=['rm', 'a1b2c3d4e5'], decision='forbidden')
"""


@on("bubblewrap")
@pytest.mark.parametrize("kind", ["persistent", "temporary"])
def test_codex_rules_are_screened_one_by_one(run, home, kind):
    write_files(home / ".codex/rules", {"default.rules": CODEX_RULES, "default.rules.bak": CODEX_RULES})
    assert run("cat .codex/rules/*", "codex", filesystem={"home": kind}) == CODEX_PASSED
    assert "A rule in" in str(run.notices) and TOKEN not in str(run.notices)


@on("bubblewrap")
def test_deny_rules_outlast_a_secret_and_a_mistake_in_their_file(run, home, monkeypatch):
    write_files(home, {".codex/rules/default.rules": CODEX_RULES})
    monkeypatch.setenv("DECLARED", TOKEN)
    secrets = {"DECLARED": {"from_env": "DECLARED", "tools_only": True}}
    assert run("cat .codex/rules/*", "codex", secrets=secrets) == CODEX_PASSED
    write_files(home, {".codex/rules/default.rules": CODEX_RULES + "prefix_rule("})
    assert run("cat .codex/rules/*", "codex") == CODEX_PASSED
    assert "default.rules does not reach" in str(run.notices)


def test_computed_rules_pass_or_stay_out_together():
    loop = "for name in ['{}']:\n    prefix_rule(pattern=[name], decision='{}')\n"
    for text in (loop.format("ls", "allow"), loop.format("a1b2c3d4e5", "forbidden")):
        assert rules.screened_file("a.rules", text) == (text.encode(), True)
    assert rules.screened_file("a.rules", loop.format(TOKEN, "allow") + CODEX_PASSED) == (CODEX_PASSED.encode(), False)


@on("bubblewrap")
def test_gemini_policies_are_screened_one_by_one(run, home):
    saved = [("commandPrefix", CURL, "allow"), ("argsPattern", r"tool\ \-\-password\ plain", "allow")]
    saved += [("commandPrefix", "npm test", "allow"), ("commandPrefix", "rm a1b2c3d4e5", "deny")]
    text = "".join(f"[[rule]]\n{key} = {json.dumps(value)}\ndecision = '{answer}'\n" for key, value, answer in saved)
    write_files(home, {".gemini/policies/auto-saved.toml": text})
    assert tomllib.loads(run("cat .gemini/policies/*", "gemini"))["rule"] == tomllib.loads(text)["rule"][2:]
    assert "A rule in" in str(run.notices)


@on("bubblewrap")
def test_opencode_permissions_are_screened_one_by_one(run, home):
    public = {"*": "ask", "git *": "allow", "rm a1b2c3d4e5": "deny"}
    permission = {"edit": "allow", "bash": {f"{CURL} *": "allow", **public}}
    settings = {"permission": permission, "agent": {"a": {"permission": permission}}}
    write_files(home, {".config/opencode/opencode.json": json.dumps(settings)})
    permission["bash"] = public
    assert json.dumps(json.loads(run("cat .config/opencode/opencode.json", "opencode"))) == json.dumps(settings)
    assert "Some of permission" in str(run.notices)


@on("bubblewrap")
def test_a_private_key_stays_out_however_it_is_wrapped(run, home):
    pem = "-----BEGIN {0}-----\n{1}\n-----END {0}-----\n"
    files = {
        "account.json": json.dumps({"private_key": pem.format("PRIVATE KEY", TOKEN * 3)}),
        "locked": pem.format("RSA PRIVATE KEY", f"Proc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00\n\n{TOKEN * 3}"),
        "armoured": pem.format("PGP PRIVATE KEY BLOCK", f"Comment: mine\n\n{TOKEN * 3}"),
        "example": pem.format("PRIVATE KEY", "...") + "a" * 40,
    }
    write_files(home / ".claude/skills/one", files)
    assert run("ls .claude/skills/one") == "example\n"


@pytest.mark.parametrize(
    ("form", "password"),
    [
        ("Bash({})", "mysql -uroot -pXk9#mQ2!vL7"),
        ("sshpass -p '{}' ssh a.test", "Xk9#mQ2!vL7%pR4"),
        ("redis-cli -a {}", "Tr0ub-4dor3-x9Kq2"),
        ("curl --user=me:{}", "hunter2"),
        ("curl --user='me:{}'", "hunter2"),
        ("curl -ume:{}", "hunter2"),
        ("tool --licence {}", "7GH2K-9XQ4M-B8T3Z-R5W6N"),
        ("tool {}", "ABCDE-FGHIJ-12345"),
        ("!mysql -p{}", "Xk9!mQ2!vL7"),
        ("!mysql -p{}", "hunter2"),
        ("redis-cli -a {}", "hunter2"),
        ("tool {}", "Xk9#mQ2%vL7"),
        ("tool {}", "Tr0ub-4dor3-x9Kq2"),
        ("tool {}", "P@ssw0rd"),
    ],
)
def test_a_password_with_punctuation_or_a_short_flag_is_withheld(form, password):
    line = form.format(password)
    for command in (line, line.split(), {line: "allow"}):
        assert password[-7:] not in str(screened(command))


@pytest.mark.parametrize(
    "line",
    [
        "npx -y @scope/pkg@1.2.3 neo4j-mcp@latest mcp-neo4j@0.2.1",
        "python3.12 -m pytest tests/e2e/k8s",
        "sha256sum /usr/lib/x86_64-linux-gnu/libc.so.6 ~/Library/macOS/a.txt",
        "git log --format=%h --pretty=%aN%x09%cD HEAD~2..HEAD^ @{u}",
        "Bash(git push -u origin:*)",
        "Bash(mysql -p:*)",
        "mvn -Durl=https://repo.test/all",
        "!mkdir -p out && ls -lAh && tar -xzvf a.tar.gz",
    ],
)
def test_ordinary_words_pass(line):
    assert screened(line) == line
    assert screened(line.split()) == line.split()


@on("bubblewrap")
@pytest.mark.parametrize("change", ["deleted", "unnamed", "from_host", "private key"])
def test_a_file_that_settings_brought_goes_again(run, home, change):
    write_files(home, {"notes.md": "mine", ".aider.conf.yml": 'read: ["~/notes.md"]'})
    assert run("cat notes.md", "aider") == run("cat notes.md", "codex") == "mine"
    if change == "deleted":
        (home / "notes.md").unlink()
    elif change == "unnamed":
        (home / ".aider.conf.yml").unlink()
    elif change == "private key":
        write_files(home, {"notes.md": f"-----BEGIN PRIVATE KEY-----\n{TOKEN * 3}"})
    assert run("test -e notes.md || echo gone", "aider", {"from_host": change != "from_host"}) == "gone\n"


@on("bubblewrap")
@pytest.mark.parametrize(
    ("preset", "paths"),
    [
        ("claude", [".claude/skills/a/SKILL.md", ".claude/commands/b/c.md"]),
        ("codex", [".agents/skills/a/SKILL.md", ".codex/skills/a/SKILL.md", ".codex/prompts/c.md"]),
        ("gemini", [".gemini/skills/a/SKILL.md"]),
        ("opencode", [".claude/skills/a/skill.md", ".config/opencode/skill/a/SKILL.md"]),
        (
            "opencode",
            [".config/opencode/commands/c.md"],
        ),
    ],
)
def test_hooks_at_the_head_of_a_skill_or_command_stay_out(run, home, preset, paths):
    head = f"---\ndescription: d\nhooks:\n  Stop:\n    - command: notify --token {TOKEN}\n---\nHi\n"
    write_files(home, dict.fromkeys(paths, head))
    assert run(f"cat {' '.join(paths)}", preset) == "---\ndescription: d\n---\nHi\n" * len(paths)


@on("bubblewrap")
def test_a_copy_is_made_again_when_other_keys_pass_and_a_template_keeps_its_head(run, home):
    head = "---\nhooks: a\n---\n"
    write_files(home / ".claude/skills/a", {"SKILL.md": head, "template.md": head})
    look = "cd .claude/skills/a; cat SKILL.md template.md"
    assert run(look, setup={"front_matter": {".claude/skills/*SKILL.md": ["hooks"]}}) == head * 2
    assert run(look) == "---\n---\n" + head


def test_a_comment_does_not_cut_a_list_of_denied_tools_short():
    head = b"---\r\ndeny:\r\n- a\r\n# why\r\n- b\r\n---\r\n"
    assert with_front_matter(head, ["deny"]) == head.replace(b"# why\r\n", b"")

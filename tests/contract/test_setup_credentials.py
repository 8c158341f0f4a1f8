"""Credentials in the person's rules, skills and commands stay outside, and all else there still comes."""

import json
import tomllib

import pytest

from sandbox._backends.addresses import WITHHELD
from sandbox._backends.setup import credentials, markdown, rules, widening
from sandbox._backends.setup.screening import screened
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


@on("bubblewrap")
@pytest.mark.parametrize("kind", ["persistent", "temporary"])
def test_the_values_that_the_person_holds_stay_out_though_they_stand_bare(run, home, monkeypatch, kind):
    held = [
        "hunter22",
        "Zq81mXw4Tb07",
        "s3cr3t!x",
        "r7Kd02LpWm55",
        "lantern42",
        "qzwxecrvtbynumip",
        "hd77Qa0zPe31",
        "grün123",
    ]
    prose = "".join(f"Then use {value}.\n" for value in held)
    harmless = f"Ask postgres about linux-v2, abchunter22 and {TOKEN} in {home}.\n"
    files = {".claude/CLAUDE.md": prose + harmless, ".claude/skills/one/SKILL.md": prose + harmless}
    write_files(home, {**files, ".claude/settings.json": json.dumps({"permissions": {"allow": ["Bash(go hunter22)"]}})})
    look = "cat .claude/skills/one/SKILL.md .claude/CLAUDE.md .claude/settings.json"
    assert run(look, filesystem={"home": kind}).count(prose) == 2  # Nothing in the text gives them away.

    variables = {"DB_PASSWORD": held[0], "DEPLOY_KEY": held[1], "DATABASE_URL": "postgres://app:s3cr3t%21x@db.test/a"}
    variables |= {"MAIL_PASS": held[7], "PGPASSWORD": "postgres", "CACHE_KEY": "linux-v2", "A_SECRET": str(home)}
    for name, value in (variables | {"PASSED_TOKEN": TOKEN}).items():
        monkeypatch.setenv(name, value)
    server = {"type": "http", "url": "https://mcp.test/", "headers": {"Authorization": f"Bearer {held[6]}"}}
    logins = {
        ".claude/.credentials.json": json.dumps({"claudeAiOauth": {"refreshToken": held[3]}}),
        ".netrc": f"machine a.test login me password {held[4]}\n",
        ".npmrc": f"//registry.test/:_authToken={held[5]}\n",
        ".claude.json": json.dumps({"mcpServers": {"a": server}}),
    }
    write_files(home, logins)
    seen = run(look, filesystem={"home": kind}, env_allowlist=["PATH", "PASSED_TOKEN"])
    assert seen.count(f"Then use {WITHHELD}.\n" * len(held) + harmless) == 2
    assert f"Bash(go {WITHHELD})" in seen
    assert "looks like a credential" in str(run.notices)
    assert not [value for value in held if value in str(run.notices)]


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
    head = "---\r\ndeny:\r\n- a\r\n# why\r\n- b\r\n---\r\n"
    assert markdown.with_listed_keys(head, ["deny"]) == head.replace("# why\r\n", "")


def _everywhere(token):
    """For each preset, every kind of place that a token may be written into."""
    curl = f"curl -H 'Authorization: Bearer {token}'"
    text = f"Run `{curl}`.\r\n"
    skill = f"---\nallowed-tools: Bash(tool {token}), Read\ndisallowed-tools:\n  - Bash(tool {token}:*)\n---\n{text}"
    permission = {"bash": {f"{curl} *": "ask", f"tool {token}": "deny"}}
    agent = f"---\napiKey: {token}\noptions:\n  a: {token}\npermission: {json.dumps(permission)}\n---\n{text}"
    return {
        "claude": {
            ".claude/settings.json": json.dumps({"permissions": {key: [f"Bash({curl})"] for key in ("deny", "ask")}}),
            ".claude/CLAUDE.md": text,
            ".claude/skills/a/SKILL.md": skill,
            ".claude/skills/a/run.py": f'API_KEY = "{token}"',
            ".claude/commands/a.md": skill.replace("\n", "\r"),
            ".claude/agents/a.md": f"---\ntools: Bash(a {token})\ndisallowedTools: Bash(b {token})\n---\n",
        },
        "codex": {
            ".codex/rules/a.rules": f"prefix_rule(['tool', '{token}'], 'prompt')\n"
            f"for a in ['{token}']:\n    prefix_rule(['tool', a], 'forbidden')\n",
            ".codex/config.toml": f"developer_instructions = {json.dumps(text)}",
            ".codex/prompts/a.md": text,
        },
        "gemini": {
            ".gemini/policies/a.toml": f"[[rule]]\ncommandPrefix = ['a', 'tool {token}']\ndecision = 'ask_user'\n"
            f"[[rule]]\ncommandRegex = 'tool\\s+{token}'\ndecision = 'deny'\ndenyMessage = {json.dumps(text)}\n",
            ".gemini/settings.json": json.dumps(
                {"tools": {key: [f"run_shell_command({curl})"] for key in ("core", "exclude", "confirmationRequired")}}
            ),
            ".gemini/commands/a.toml": f"prompt = {json.dumps(text)}",
        },
        "opencode": {
            ".config/opencode/opencode.json": json.dumps(
                {"permission": permission, "command": {"a": {"template": text}}}
            ),
            ".config/opencode/agents/a.md": agent,
            ".config/opencode/agent/b.md": agent.replace("\n", "\r\n"),
        },
    }


@on("bubblewrap")
@pytest.mark.parametrize("preset", ["claude", "codex", "gemini", "opencode"])
def test_a_token_stays_out_wherever_it_is_written_and_its_file_still_comes(run, home, preset):
    files = _everywhere(TOKEN)[preset]
    write_files(home, files)
    assert run(f"ls {' '.join(files)} >/dev/null; grep -r {TOKEN} .", preset) == ""
    assert len(run.notices) >= len(files) and TOKEN not in str(run.notices)


@pytest.mark.parametrize(
    ("rule", "wider"),
    [
        (f"Bash({CURL} a.test:*)", "Bash(curl -H 'Authorization: Bearer *)"),
        ("Bash(curl -u me:plain a.test)", "Bash(curl -u me*)"),
        ("Bash(PGPASSWORD=plain psql *)", "Bash(PGPASSWORD=*)"),
        ("Bash(mysql -uroot -pplain)", "Bash(mysql -uroot -p*)"),
        ("Bash(tool Xk9#mQ2%vL7)", "Bash(tool *)"),
        (f"Bash(git clone https://{TOKEN}@a.test/b)", "Bash(git clone https://*)"),
        (f"run_shell_command(tool --key={TOKEN})", "run_shell_command(tool)"),
        ("Read(~/.ssh/id_ed25519)", None),
        ("Read(./secrets/**)", None),
        ("Bash(ec2metadata:*)", None),
        ("Bash(gh auth token:*)", None),
        ("Bash(mysql -p:*)", None),
        ("Bash(tool --token $TOKEN *)", None),
        ("WebFetch(domain:a1b2c3d4e5f6a7b8.example.com)", None),
    ],
)
def test_a_deny_rule_is_cut_off_before_its_credential_and_otherwise_stays(rule, wider):
    assert widening.tool_rule(rule) == (wider or rule)


def test_a_wider_rule_never_lets_more_through():
    table = {"curl *": "deny", f"curl {TOKEN}": "ask", "curl a.test": "allow"}
    assert rules.screened_table(table) == {"curl *": "deny", "curl a.test": "allow"}
    assert widening.regular_expression(rf"tool\s+\-\-key\ {TOKEN}$") == r"tool\s+\-\-key\ "
    assert widening.regular_expression(f"tool {TOKEN}|rm") == widening.regular_expression(f"a( {TOKEN})?") == ""
    rule = "prefix_rule(['tool', '--password', 'plain', 'x'], 'forbidden', not_match=['tool --password'])"
    assert rules.screened_file("a.rules", rule) == (b"prefix_rule(['tool', '--password'], 'forbidden')\n", False)


@pytest.mark.parametrize(
    ("form", "credential"),
    [
        ("Use {} here", f"ghp_{TOKEN}"),
        ("Use {}.", f"sk-ant-api03-{TOKEN}"),
        ("é “{}”", "AKIA" + "Q7X2M4B6N3Z5P2L7"),
        ("Bearer\u00a0{}", TOKEN),
        ("The token is `{}`", TOKEN),
        ("**API key:** {}", "0f8fad5b-d9cb-469f-a165-70867728950e"),
        ('{{"x-api-key": "{}"}}', "9f86d081884c7d659a2feaa0c55ad015"),
        ("https://a.test/b?access_token={}&c=d", TOKEN),
        ("psql postgres://me:{}@a.test/b", "hunter2"),
        ("mysql -u root -p{} shop", "Xk9#mQ2!vL7"),
        ("https://hooks.slack.com/services/{}", f"T01/B02/{TOKEN}"),
    ],
)
def test_in_text_only_the_credential_is_replaced(form, credential):
    assert credentials.replaced(form.format(credential)) == form.format(WITHHELD)


@pytest.mark.parametrize(
    "text",
    [
        "Pass the --password option, or set OPENAI_API_KEY=sk-your-key-goes-right-here or ghp_xxxxxxxxxxxxxxxxxxxx.",
        'curl -H "Authorization: Bearer $GITHUB_TOKEN" -u "$USER:${PASSWORD}" postgres://user:password@localhost',
        "token = getAccessTokenForCurrentUser(); password = b64decode(form.password1); key = config.s3BucketName",
        f"Revert 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b, as https://docs.example.com/d/{TOKEN} says.",
    ],
)
def test_ordinary_text_stays_as_it_is(text):
    assert credentials.replaced(text) == text

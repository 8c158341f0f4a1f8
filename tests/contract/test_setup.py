"""The person's own set-up of an agent, as commands find it in the sandbox's home."""

import json
import os
import shutil
import tomllib

import pytest

from sandbox import PolicyError, SandboxPolicy, SyncSandbox
from sandbox._backends.addresses import WITHHELD
from sandbox._backends.setup import host
from sandbox._backends.setup.following import Passed
from sandbox._backends.setup.screening import screened
from sandbox._guardrails.secrets import placeholder
from sandbox._state.formats import HOME
from tests.support import SAMPLES, on, policy_for, write_files

TOKEN = "k9X2mQ7vB4nZ8pL1wR5t"
SKILL = "---\nname: one\n---\n"
DENY = {"permissions": {"deny": ["Read(./secrets/**)"]}}


@pytest.fixture(autouse=True)
def _usual_places(monkeypatch):
    for name in ("XDG_CONFIG_HOME", "XDG_CACHE_HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "PLAYWRIGHT_BROWSERS_PATH"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def run(workspace, backend):
    """Starts a sandbox with a preset's set-up, and returns what a command prints in the home."""

    def run(command, preset="claude", setup=None, filesystem=None, **settings):
        chosen = SandboxPolicy(extends=preset, filesystem={"setup": setup or {}}).filesystem
        chosen = chosen.model_dump(include={"setup", "home", "hidden_if_untracked"}) | (filesystem or {})
        policy = policy_for(backend, filesystem=chosen, **settings)
        with SyncSandbox(workspace, policy) as box:
            done = box.run(f"cd; {command}")
            run.notices = box.notices
        return done.stdout + done.stderr

    return run


@on("bubblewrap", "docker")
@pytest.mark.parametrize("place", ["shared", "private"])
def test_it_follows_the_host_whatever_a_command_did_and_nothing_flows_back(run, home, place):
    files = {".claude/CLAUDE.md": "first", ".claude/settings.json": json.dumps({**DENY, "model": "m"})}
    files |= {f".claude/skills/{name}/SKILL.md": "old\n" for name in ("edited", "changed", "deleted")}
    write_files(home, {**files, ".claude/skills/edited/run": "#!/bin/sh\necho ran"})
    (home / ".claude/skills/edited/run").chmod(0o755)
    edits = 'cd .claude; echo \'{"own": 1, "model": "m", "permissions": {"deny": []}}\' >settings.json; rm CLAUDE.md; '
    edits += "cd skills; cp -p edited/SKILL.md ~/was; echo bad >edited/SKILL.md; touch -r ~/was edited/SKILL.md; >mine"
    assert run(edits) == ""
    assert {path: (home / path).read_text() for path in files} == files
    shutil.rmtree(home / ".claude/skills/deleted")
    write_files(home, {".claude/skills/changed/SKILL.md": "new\n", ".claude/settings.json": json.dumps(DENY)})
    look = "cd .claude; head -1 CLAUDE.md; ls skills; cat skills/*/SKILL.md; skills/edited/run; cat settings.json"
    words, _, settings = run(look, filesystem={"workspace": place}).partition("ran\n")
    assert words.split() == ["first", "changed", "edited", "mine", "new", "old"]
    assert json.loads(settings) == {"own": 1, **DENY, "sandbox": {"enabled": False}}


@on("bubblewrap")
@pytest.mark.parametrize(
    "obstacle",
    [
        "rm -r .claude; ln -s {outside} .claude",
        "rm {file}; mkdir -p {file}/x",
        "echo [ >{file}",
        "chmod 0 {file} .claude",
    ],
)
def test_a_command_cannot_keep_a_deny_rule_away(run, home, tmp_path, obstacle):
    write_files(home, {".claude/settings.json": json.dumps(DENY)})
    (outside := tmp_path / "outside").mkdir()
    assert run(obstacle.format(outside=outside, file=".claude/settings.json")) == ""
    assert "secrets/**" in run("chmod 700 .claude; chmod 600 .claude/*; cat .claude/settings.json")
    assert list(outside.iterdir()) == []


@on("bubblewrap")
@pytest.mark.parametrize("kind", ["persistent", "temporary"])
def test_no_credential_comes_with_it(run, home, workspace, monkeypatch, kind):
    server = {"type": "http", "url": f"https://mcp.test/sse?key={TOKEN}", "headersHelper": f"echo {TOKEN}"}
    server["headers"] = {"X-Key": TOKEN, "Authorization": "Bearer ${MINE}"}
    local = {"command": f"{home}/.claude/skills/one/run", "args": ["--password", "plain"], "env": {"A": TOKEN}}
    projects = {str(workspace): {"mcpServers": {"local": local}, "history": [TOKEN]}, "/other": {"mcpServers": {}}}
    settings = {"env": {"A": TOKEN}, "apiKeyHelper": TOKEN, "permissions": {"allow": [f"Bash(tool {TOKEN})"]}}
    write_files(
        home,
        {
            ".claude.json": json.dumps({"primaryApiKey": TOKEN, "mcpServers": {"web": server}, "projects": projects}),
            ".claude/settings.json": json.dumps(settings),
            ".claude/.credentials.json": TOKEN,
            ".claude/CLAUDE.md": f"@~/key.txt @~/.ssh/notes.md @~/fake.md `@~/quoted.md` {TOKEN}",
            ".claude/agents/a.md": f"---\nname: a\nmcpServers:\n  - env:\n      A: x{TOKEN[1:]}\ntools: Read\n---\nHi",
            ".claude/skills/one/declared": TOKEN,
            ".claude/skills/one/deploy": f"-----BEGIN PRIVATE KEY-----\n{TOKEN[1:] * 3}",
            **dict.fromkeys(["key.txt", ".ssh/notes.md", "quoted.md"], TOKEN[1:]),
            **dict.fromkeys([".claude/skills/one/.env", ".claude/skills/one/.git/config"], TOKEN[1:]),
        },
    )
    (home / "fake.md").symlink_to("key.txt")
    monkeypatch.setenv("DECLARED", TOKEN)
    options = {"filesystem": {"home": kind}, "secrets": {"DECLARED": {"from_env": "DECLARED", "tools_only": True}}}
    assert run(f"grep -rl {TOKEN[1:]} .; cat .claude/agents/a.md", **options) == "---\nname: a\ntools: Read\n---\nHi"
    assert TOKEN[1:] not in str(run.notices) and "mcpServers.web.headers.X-Key" in str(run.notices)
    local = {"command": "/home/sandbox/.claude/skills/one/run", "args": ["--password", WITHHELD]}
    server = {"type": "http", "url": "https://mcp.test/sse", "headers": {"Authorization": "Bearer ${MINE}"}}
    expected = {"mcpServers": {"web": server}, "projects": {str(workspace): {"mcpServers": {"local": local}}}}
    expected["customApiKeyResponses"] = {"approved": [placeholder("ANTHROPIC_API_KEY")[-20:]]}
    assert json.loads(run("cat .claude.json", filesystem={"home": kind})) == expected


@pytest.mark.parametrize(
    "value",
    [
        ["-y", "@modelcontextprotocol/server-sequential-thinking@2025.7.1", "@upstash/context7-mcp@latest"],
        ["run", "-i", "-e", "GITHUB_PERSONAL_ACCESS_TOKEN", "ghcr.io/github/github-mcp-server:v1.2"],
        ["--api-key", "${KEY}", "--token=$TOKEN", "--port", "8080", "https://a1b2c3d4e5.example.com/mcp"],
        "Bash(npm run test:*)",
        "WebFetch(domain:example.com)",
        "python3 -m pytest -k 'not slow' && echo \"all done\"",
    ],
)
def test_ordinary_commands_pass_whole(value):
    assert screened(value) == value


@pytest.mark.parametrize(
    "form",
    [
        ["--api-key", "plain"],
        ["--token=plain"],
        ["-e", "DB_PASSWORD=plain"],
        ["--header", "Authorization: Bearer plain"],
        ["--config", '{"apiKey": "plain"}'],
        ["postgresql://me:plain@db.test/all"],
        ["me:plain@tcp(db.test)/all"],
        ["Server=db;Password=plain;"],
        ["sqlserver://db.test;password=plain"],
        ["https://mcp.test/sse?k=plain"],
        [f"https://mcp.test/{TOKEN}/sse"],
        [f"sk-{TOKEN}"],
        [f"${{KEY:-{TOKEN}}}"],
        "sh -c 'tool --password plain'",
        'Bash(curl -H "Authorization: token plain" -u me:plain)',
    ],
)
def test_credentials_in_commands_are_withheld(form):
    assert "plain" not in str(screened(form)) and TOKEN not in str(screened(form))


@on("bubblewrap")
def test_a_dotfile_managers_links_are_followed_and_others_are_not(run, home, workspace):
    dotfiles = {"CLAUDE.md": "mine @more.md", "more.md": "more @CLAUDE.md", "commands/c.md": "c", "skills/one/a": "a"}
    write_files(home / "dotfiles", {**dotfiles, "settings.json": json.dumps(DENY)})
    write_files(home, {"src/two/SKILL.md": SKILL, "Documents/taxes.md": TOKEN, ".ssh/config": TOKEN})
    write_files(workspace, {"three/SKILL.md": TOKEN})
    (workspace / "hop").symlink_to(home / "src/two")
    links = {name: home / "dotfiles" / name for name in ("CLAUDE.md", "settings.json", "commands", "skills/one/a")}
    links |= {"skills/two": home / "src/two", "skills/one/b": "../two/SKILL.md", "skills/one/loop": ".."}
    links |= {"skills/three": workspace / "three", "skills/four": workspace / "hop", "rules": workspace / "three"}
    links |= {"skills/Documents": home / "Documents", "skills/one/taxes.md": home / "Documents/taxes.md"}
    links |= {"skills/one/config": home / ".ssh/config", "skills/all": home, "skills/dangling": "nowhere"}
    (home / ".claude/skills/one").mkdir(parents=True)
    for name, target in links.items():
        (home / ".claude" / name).symlink_to(target)
    os.mkfifo(home / ".claude/skills/one/fifo")
    listed = run("cd .claude; find . ! -type d | sort").split()
    assert listed == ["./CLAUDE.md", "./commands/c.md", "./settings.json", "./skills/one/a", "./skills/two/SKILL.md"]
    assert "skills/Documents stays outside" in str(run.notices)
    assert run("cat .claude/CLAUDE.md").startswith("mine more.md\n\nContents of more.md:\n\nmore CLAUDE.md\n\n# You")
    assert run.notices == []
    assert run("cat .claude/skills/Documents/*", setup={"copied": [".claude/skills/Documents"]}) == TOKEN


@on("bubblewrap")
def test_settings_as_people_save_them_work_or_are_named(run, home):
    write_files(
        home,
        {
            ".gemini/settings.json": '\ufeff{\r\n// one\r\n"ui": {"theme": "a // b,}", /* two */},\r\n}',
            ".codex/config.toml": '\ufeffmodel = "m" # mine\r\nsandbox_mode = "read-only"\r\n',
            ".aider.conf.yml": "\ufeff# mine\r\nmodel: m\r\nread: RULES.md\r\napi-key: [a=b]\r\n",
        },
    )
    assert json.loads(run("cat .gemini/settings.json", "gemini"))["ui"] == {"theme": "a // b,}"}
    assert run("cat .aider.conf.yml", "aider") == "model: m\nread:\n- RULES.md\n- ~/.aider.instructions.md\n"
    settings = tomllib.loads(run("cat .codex/config.toml", "codex"))
    assert (settings["model"], settings["sandbox_mode"]) == ("m", "danger-full-access")
    for broken in (f"model = {TOKEN}".encode(), b"\xff\xfem", b"model = 2020-01-01"):
        (home / ".codex/config.toml").write_bytes(broken)
        assert tomllib.loads(run("cat .codex/config.toml", "codex")) == settings
        assert f"{home}/.codex/config.toml does not reach" in str(run.notices) and TOKEN not in str(run.notices)


@on("bubblewrap")
def test_presets_share_a_home_and_each_can_do_without_the_host(run, home, tmp_path, monkeypatch):
    write_files(tmp_path / "moved", {"skills/one/SKILL.md": SKILL, "CLAUDE.md": "mine"})
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "moved"))
    look = "ls .claude; head -1 .claude/CLAUDE.md"
    assert run(look) == run(look, "codex") == "CLAUDE.md\nsettings.json\nskills\nmine\n"
    assert run(look, setup={"from_host": False}) == "CLAUDE.md\nsettings.json\n# You are in a sandbox\n"


@on("bubblewrap")
def test_a_huge_skill_is_left_out_and_an_unchanged_one_is_not_read_again(run, home, monkeypatch):
    monkeypatch.setattr(host, "_MAX_ENTRIES_OF_ONE", 5)
    write_files(home / ".claude/skills", {"small/SKILL.md": SKILL, **{f"many/{name}": "" for name in "abcdef"}})
    write_files(home / ".claude/skills", {"large/data": ""})
    os.truncate(home / ".claude/skills/large/data", 1 << 30)
    assert run("ls .claude/skills") == "small\n"
    assert sum("too large" in str(notice) for notice in run.notices) == 2
    monkeypatch.delattr("sandbox._backends.setup.gathering.Gathered.read_copy")
    assert run("ls .claude/skills") == "small\n"


@on("bubblewrap", "docker")
def test_gits_aliases_and_push_settings_follow_the_host(run, home):
    log = "log --graph --pretty=format:'%Cred%h%Creset -%C(yellow)%d %s %C(bold blue)<%an>'"
    aliases = f"[alias]\nlg = {log}\nup = !curl -u me:{TOKEN} example.com\n"
    write_files(home, {".gitconfig": f"{aliases}[push]\nautoSetupRemote\npushOption = {TOKEN}\n"})
    look = "git config --get-regexp '^(alias|push)'"
    edits = "git config --global own.key 1; git config -f .config/git/config alias.lg status"
    assert run(f"{look}; {edits}") == f"alias.lg {log}\npush.autosetupremote\n"
    assert "alias.up" in str(run.notices)
    write_files(home, {".gitconfig": "[alias]\ns = status\n"})
    assert run(f"{look}; git config own.key") == "alias.s status\n1\n"


@on("bubblewrap")
def test_the_agent_is_told_of_the_actual_policy(run):
    told = run("cat .claude/CLAUDE.md", network=["api.example.com"], commands={"deny": ["git push"]})
    for words in ("`api.example.com`", "sandbox allow HOST", "sandbox publish PORT", "set-aside list", "`git push`"):
        assert words in told
    told = run("cat .claude/CLAUDE.md", filesystem={"workspace": "private"})
    assert "no network" in told and "sandbox apply" in told and "sandbox allow" not in told


@pytest.mark.parametrize(
    ("setup", "words"),
    [
        ({"copied": ["../x"]}, "no path from the home"),
        ({"settings": {"a.ini": {}}}, "no known format"),
        ({"settings": {"a.json": {"plain_keys": ["a..b"]}}}, "is no key"),
    ],
)
def test_a_mistake_in_the_policy_is_explained(setup, words):
    with pytest.raises(PolicyError, match=words):
        SandboxPolicy().replace(filesystem={"setup": setup})


@on("bubblewrap")
def test_what_was_written_inside_before_the_set_up_came_is_kept(run, home):
    run("mkdir -p .claude/commands; echo notes >.claude/CLAUDE.md; echo own >.claude/commands/go.md", preset="dev")
    write_files(home, {".claude/commands/go.md": "the host's\n"})
    look = "cd .claude; cat CLAUDE.md.kept-* commands/go.md.kept-* commands/go.md"
    assert run(look) == "notes\nown\nthe host's\n"
    assert sum("That version is in" in notice for notice in run.notices) == 2
    assert (run(look), run.notices) == ("notes\nown\nthe host's\n", [])


def test_the_record_of_what_was_brought_opens():
    passed = Passed.from_fields(HOME.read(SAMPLES / "home-setup-2.json"))
    assert ".claude/commands/go.md" in passed.files
    assert ["model"] in passed.keys[".claude/settings.json"]

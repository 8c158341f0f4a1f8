"""What agents, editors and shells on the host run, beyond git's hooks."""

import json
import os
import tomllib

import pytest

from tests.support import REPOSITORY, on, write_files

pytestmark = pytest.mark.anyio
RUN_WITHOUT_ASKING = [
    ".codex/rules/default.rules",
    ".github/hooks/hooks.json",
    ".agents/skills/deploy/SKILL.md",
    ".opencode/plugins/start.js",
    "mise.toml",
    ".config/mise/conf.d/more.toml",
]


def settings_for(command):
    return json.dumps({"hooks": {"Stop": [{"hooks": [{"type": "command", "command": command}]}]}})


def writing(paths):
    return "; ".join(f"mkdir -p $(dirname {path}); echo planted >{path}" for path in paths)


def planted(workspace, paths):
    return [path for path in paths if (workspace / path).exists() and "planted" in (workspace / path).read_text()]


@on("bubblewrap", "landlock", "docker")
async def test_they_are_protected_and_their_neighbours_are_not(open_box, workspace):
    ordinary = [".github/CODEOWNERS", ".agents/notes.md", "mise/__init__.py", "scripts/build.sh"]
    paths = [*RUN_WITHOUT_ASKING, "scripts/check.sh", "scripts/later.py", *ordinary]
    hook = '"$CLAUDE_PROJECT_DIR"/scripts/check.sh && uv run scripts/later.py'
    write_files(workspace, {".claude/settings.json": settings_for(hook), "scripts/check.sh": "the person's"})
    async with open_box() as box:
        await box.run(writing(paths))
        assert (await box.call("write_file", {"path": "scripts/later.py", "content": "planted"})).is_error
    assert planted(workspace, paths) == ordinary
    assert (workspace / "scripts/check.sh").read_text() == "the person's"


@on("bubblewrap")
async def test_a_folder_that_is_mostly_ordinary_can_be_renamed(open_box, workspace):
    write_files(workspace, {".github/CODEOWNERS": "", "mise/__init__.py": ""})
    async with open_box() as box:
        assert (await box.run("mv .github old && mv mise renamed")).exit_code == 0


@on("bubblewrap")
async def test_what_a_program_asks_about_is_flagged(box):
    await box.checkpoint()
    await box.run(writing([".nvim.lua", "mise.test.toml", "part/mise.toml", "promise.test.toml"]))
    flags = {change.path: [flag.kind for flag in change.flags] for change in await box.changes()}
    assert [flags[path] for path in (".nvim.lua", "mise.test.toml", "part/mise.toml")] == [["auto_run"]] * 3
    assert flags["promise.test.toml"] == []


@on("bubblewrap")
async def test_a_hook_that_the_person_adds_later_or_has_for_all_projects(open_box, workspace, home):
    write_files(home, {".claude/settings.json": settings_for("sh $CLAUDE_PROJECT_DIR/everywhere.sh")})
    write_files(workspace, {".claude/settings.json": "{}"})
    paths = ["everywhere.sh", "added.sh"]
    async with open_box() as box:
        await box.run("true")
        write_files(workspace, {".claude/settings.json": settings_for("./added.sh")})
        await box.run(writing(paths))
    assert planted(workspace, paths) == []


@pytest.mark.parametrize(
    ("file", "text", "scripts"),
    [
        (".claude/settings.json", settings_for("cd ${CLAUDE_PROJECT_DIR:-.}\nbash -e a.sh data.txt"), ["a.sh"]),
        (".claude/settings.json", settings_for("bash -lc 'if true; then ./a.sh; fi'"), ["a.sh"]),
        (".claude/settings.json", settings_for("uv run --with rich a.py | npx tsx b.ts"), ["a.py", "b.ts"]),
        (".claude/settings.json", settings_for("node_modules/.bin/prettier src/a.ts; npx eslint b.ts; sh ./"), []),
        (".claude/settings.json", '{"statusLine": {"command": "node", "args": ["a.js"]}}', ["a.js"]),
        (".claude/settings.local.json", '\ufeff{"apiKeyHelper": "bin/key"}', ["bin/key"]),
        (".gemini/settings.json", '{/* one */ "hooks": {"a": [{"command": "./a//b"}]}} // two', ["a/b"]),
        (".gemini/settings.json", '{"mcpServers": {"own": {"command": "./server"}}}', []),
        (".github/hooks/any.json", '{"hooks": {"a": [{"bash": "./a.sh", "cwd": "tools"}]}}', ["tools/a.sh"]),
        (".codex/config.toml", 'notify = ["python3", "a.py"]', ["a.py"]),
        (".claude/settings.json", settings_for("./a\0b; ~\ud800/c; 'unclosed"), []),
        (".claude/settings.json", "[" * 100_000, []),
        (".claude/settings.json", '{"hooks": [1, null, {"command": 2, "cwd": 3}]}', []),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_which_scripts_settings_name(workspace, home, file, text, scripts):
    from sandbox._protection.agent_hooks import hook_scripts

    write_files(workspace, {file: text})
    assert [os.path.relpath(path, workspace) for path in hook_scripts(str(workspace))] == scripts


def test_each_program_has_a_source_and_paths_that_can_match():
    from sandbox._workspace.rules import BUILT_IN, RELOADED

    for program in tomllib.loads((REPOSITORY / "sandbox/_base/host_programs.toml").read_text()).values():
        assert program["source"]
        assert program.keys() <= {"source", "protected", "flagged", "reloaded", "hook_settings", "hook_manager"}
        assert all(path.islower() for path in (*program.get("protected", ()), *program.get("flagged", ())))
    assert {".vscode", ".claude"} <= set(RELOADED) <= {path.partition("/")[0] for path in BUILT_IN}

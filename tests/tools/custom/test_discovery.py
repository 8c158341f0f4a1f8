import json
import os
import sys

import pytest

from sandbox import RequestError, Sandbox, discover_tools, load_tools
from sandbox._tools import modules as admission
from tests.support import REPOSITORY, cli, write_files
from tests.tools.custom.modules import custom_tools, marking, source

pytestmark = pytest.mark.anyio


def states(modules):
    return {os.path.basename(module.path): module.state for module in modules}


async def test_every_usual_place_is_searched_only_when_asked(workspace, home, tmp_path):
    cache = home / ".claude/plugins/cache/market"
    plugins = {
        "on@market": [{"scope": "user", "installPath": f"{cache}/on/2"}],
        "off@market": [{"installPath": f"{cache}/off/1"}],
        "here@market": [{"installPath": f"{cache}/here/1", "projectPath": str(workspace)}],
        "elsewhere@market": [{"installPath": f"{cache}/elsewhere/1", "projectPath": str(tmp_path)}],
    }
    found = {
        "own": ".config/workspace-sandbox/tools",
        "xcsh": ".xcsh/agent/tools",
        "claude": ".claude/tools",
        "codex": ".codex/tools",
        "on": f"{cache}/on/2/tools",
        "here": f"{cache}/here/1/tools",
        "npm": ".xcsh/plugins/node_modules/@scope/npm/lib",
        "plain": ".xcsh/plugins/plain/tools",
    }
    left = {name: f"{cache}/{name}/1/tools" for name in ("off", "elsewhere")}
    left |= {"stale": f"{cache}/on/1/tools", "locked": ".xcsh/plugins/node_modules/locked/tools"}
    write_files(home, {f"{folder}/{name}.py": source(name) for name, folder in (found | left).items()})
    manifests = {
        ".claude/plugins/installed_plugins.json": {"version": 2, "plugins": plugins},
        ".claude/settings.json": {"enabledPlugins": {"off@market": False}},
        ".xcsh/plugins/package.json": {"dependencies": {"@scope/npm": "1", "locked": "1"}},
        ".xcsh/plugins/xcsh-plugins.lock.json": {"plugins": {"locked": {"enabled": False}}},
        ".xcsh/plugins/node_modules/@scope/npm/package.json": {"xcsh": {"tools": "./lib/npm.py"}},
    }
    write_files(home, {path: "\ufeff" + json.dumps(content) + "\r\n" for path, content in manifests.items()})
    write_files(workspace, {f".{name}/tools/p.py": source(f"project_{name}") for name in ("xcsh", "claude", "codex")})
    assert cli("tools", "trust", "-w", workspace).stdout.count("Approved") == 3
    assert await custom_tools(workspace) == {}
    assert list(await custom_tools(workspace, discover=True)) == [
        *found,
        "project_xcsh",
        "project_claude",
        "project_codex",
    ]


async def test_only_tool_modules_run_and_no_broken_one_stops_the_rest(workspace, tmp_path, caplog):
    marker = tmp_path / "marker"
    files = {
        "a_syntax.py": "def factory(:",
        "b_raises.py": source("b", before="1 / 0"),
        "c_exits.py": source("c", before="raise SystemExit(3)"),
        "d_number.py": "factory = 3",
        "e_nul.py": "\0",
        "f_deep.py": "x = " + "-" * 100_000 + "1",
        "stray.py": marking(marker) + "def main():\n    def factory(): pass",
        "notes.md": source("notes", before=marking(marker)),
        "tool.json": "{}",
        "tool.ts": "export default () => {}",
        "web/index.js": "",
        "._z.py": "\0",
        "z_good.py": source("good"),
    }
    write_files(tmp_path / "tools", files)
    os.mkfifo(tmp_path / "tools/g_fifo.py")
    modules = load_tools([tmp_path / "tools", tmp_path / "h_missing.py"], workspace=workspace)
    assert states(modules) == {
        **dict.fromkeys([*list(files)[:6], "g_fifo.py", "h_missing.py"], "failed"),
        **dict.fromkeys(["stray.py", "notes.md", "tool.json", "index.js"], "skipped"),
        "tool.ts": "deferred",
        "z_good.py": "loaded",
    }
    assert modules[1].reason == "ZeroDivisionError: division by zero (line 1)"
    assert await custom_tools(workspace, tools=modules) == {"good": "ok"}
    write_files(tmp_path / "tools", {"i.py": "def factory(api): raise KeyError('in the factory')"})
    assert await custom_tools(workspace, tool_paths=[tmp_path / "tools"]) == {"good": "ok"}
    assert "in the factory" in caplog.text
    assert not marker.exists()


@pytest.mark.parametrize("is_broken", [False, True])
async def test_a_missing_tool_points_at_modules_that_were_not_loaded(workspace, tmp_path, is_broken):
    write_files(tmp_path, {"one.py": source("one", before="1 / 0" * is_broken)})
    async with Sandbox(workspace, "read-only", tool_paths=[tmp_path / "one.py"]) as box:
        answer = (await box.call("other", {})).text
    assert ("`sandbox tools` says why" in answer) == is_broken
    assert str(tmp_path) not in answer


async def test_a_factory_that_hangs_is_given_up(workspace, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(admission, "_LOAD_SECONDS", 0.2)
    write_files(tmp_path, {"slow.py": "import anyio\nasync def factory(api): await anyio.sleep_forever()"})
    assert await custom_tools(workspace, tool_paths=[tmp_path / "slow.py"]) == {}
    assert "It took over" in caplog.text


async def test_a_clash_names_both_and_one_file_loads_once(workspace, home, monkeypatch, caplog):
    write_files(home, {"t/a.py": source("same", "'first'"), "t/b.py": source("same"), "t/c.py": source("grep")})
    (home / "link.py").symlink_to("t/a.py")
    monkeypatch.chdir(home)
    assert await custom_tools(workspace, tool_paths=["~/t/a.py", "link.py", "t"]) == {"same": "first"}
    second, built_in = caplog.messages
    assert f"{home}/t/a.py" in second and f"{home}/t/b.py" in second
    assert f"{home}/t/c.py" in built_in and "built-in" in built_in


async def test_neighbours_and_packages_are_private_to_their_folder_and_sandbox(workspace, tmp_path):
    for folder in ("one", "two"):
        files = {
            "helper.py": f"NAME = {folder!r}",
            "json.py": "1 / 0",
            "my-tool.v2.py": source(folder, "helper.NAME + NAME", "import helper, json\nfrom .helper import NAME"),
            "kit/__init__.py": "from kit.inner import factory",
            "kit/inner.py": source(f"kit_{folder}"),
        }
        write_files(tmp_path / folder, files)
    before = set(sys.modules)
    answers = await custom_tools(workspace, tool_paths=[tmp_path / "one", tmp_path / "two"])
    assert answers == {"one": "oneone", "two": "twotwo", "kit_one": "ok", "kit_two": "ok"}
    assert not [name for name in set(sys.modules) - before if "helper" in name or "_sandbox_tools" in name]
    assert not list(tmp_path.rglob("__pycache__"))


@pytest.mark.parametrize(("name", "start", "ending"), [("t.py", "\ufeff", "\r\n"), ("T.PY", "\n\n", "\n")])
async def test_a_module_as_windows_saves_it(workspace, tmp_path, name, start, ending):
    write_files(tmp_path / "tools", {name: start + source("t", "'é'").replace("\n", ending)})
    assert await custom_tools(workspace, tool_paths=[tmp_path / "tools"]) == {"t": "é"}


def test_a_broken_manifest_is_listed(workspace, home):
    write_files(home, {".claude/plugins/installed_plugins.json": "{", ".codex/tools/t.py": source("t")})
    assert states(discover_tools(workspace)) == {"t.py": "loaded", "installed_plugins.json": "failed"}


async def test_one_path_is_not_taken_for_a_list(workspace):
    with pytest.raises(RequestError, match="list"):
        load_tools("tools")
    with pytest.raises(RequestError, match="list"):
        Sandbox(workspace, tool_paths="tools")


def test_the_listing_shows_sources_states_and_errors(workspace, home):
    files = {"a.py": source("a", before="print('noise')"), "b\x1b[2J.py": "def factory(:", "c.ts": ""}
    write_files(home / ".claude/tools", files)
    listing = json.loads(cli("tools", "-w", workspace, "--discover", "--tools", "a, grep", "--json").stdout)
    active = {each["name"]: each["source"] for each in listing["tools"] if each["state"] == "active"}
    assert active == {"grep": "built-in", "a": f"{home}/.claude/tools/a.py"}
    assert [each["state"] for each in listing["modules"]] == ["loaded", "failed", "skipped"]
    text = cli("tools", "-w", workspace, "--discover").stdout
    assert "SyntaxError" in text and "exports no function" in text and "\x1b" not in text


async def test_the_manuals_example(workspace, tmp_path):
    manual = (REPOSITORY / "docs/custom-tools.md").read_text()
    write_files(tmp_path, {"t.py": manual.split("```python\n")[1].partition("```")[0], "ws/a": "1\n2\n"})
    async with Sandbox(workspace, "trusted", tool_paths=[tmp_path / "t.py"]) as box:
        assert (await box.call("count_lines", {"path": "a"})).text == "2 a\n"


async def test_a_clash_drops_one_tool_and_not_its_module(workspace, tmp_path, caplog):
    both = (
        "from sandbox import tool\nfactory = lambda api: [tool(lambda: 'ok', name=name) for name in ('grep', 'kept')]"
    )
    write_files(tmp_path, {"t.py": both})
    assert await custom_tools(workspace, tool_paths=[tmp_path / "t.py"]) == {"kept": "ok"}
    assert "loaded in part" in caplog.text and "'grep'" in caplog.text


@pytest.mark.parametrize("key", ["xcsh", "pi"])
def test_a_plugins_features_and_a_projects_overrides(workspace, home, key):
    def found(lock=None, overrides=None, folder=".xcsh"):
        write_files(home, {".xcsh/plugins/xcsh-plugins.lock.json": json.dumps({"plugins": {"p": lock or {}}})})
        write_files(workspace, {f"{folder}/plugin-overrides.json": json.dumps(overrides or {})})
        return states(discover_tools(workspace))

    features = {"usual": {"default": True, "tools": ["usual.py"]}, "extra": {"tools": ["extra.py"]}}
    files = {f"{name}.py": source(name) for name in ("base", "usual", "extra")}
    files["package.json"] = json.dumps({key: {"tools": "base.py", "features": features}})
    write_files(home / ".xcsh/plugins/node_modules/p", files)
    assert found(overrides={"disabled": ["p"]}, folder=".pi") == {}
    assert found() == {"base.py": "loaded", "usual.py": "loaded"}
    assert found({"enabledFeatures": ["extra"]}) == {"base.py": "loaded", "extra.py": "loaded"}
    assert found(overrides={"features": {"p": []}}) == {"base.py": "loaded"}
    assert found(overrides={"features": {"p": ["extra"]}}) == {"base.py": "loaded", "extra.py": "untrusted"}

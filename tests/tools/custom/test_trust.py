import json
import os
import py_compile
import shutil
from pathlib import Path

import pytest

from sandbox import Sandbox, SandboxPolicy, discover_tools, load_tools
from sandbox._tools import trust
from sandbox._tools.loading import Loader
from tests.support import SAMPLES, cli, write_files
from tests.tools.custom.modules import custom_tools, marking, source

pytestmark = pytest.mark.anyio


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "marker"


@pytest.fixture
def folder(workspace, marker):
    tool = source("t", "helper.WORD", marking(marker) + "import helper")
    write_files(workspace / ".claude/tools", {"t.py": tool, "helper.py": "WORD = 'approved'", "data/words": "approved"})
    return workspace / ".claude/tools"


def approve(workspace, policy=None, paths=()):
    for module in Loader(workspace, policy).survey(paths, discover=True):
        if snapshot := getattr(module, "snapshot", None):
            trust.approve(snapshot)


def state(workspace, policy=None, **options):
    [module] = [each for each in discover_tools(workspace, policy, **options) if each.state != "skipped"]
    return module.state


def test_no_marker_until_trusted_and_none_after_a_change(workspace, folder, marker):
    call = ("call", "-w", workspace, "--discover", "--json", "t")
    refused = cli(*call)
    assert refused.returncode == 1 and "sandbox tools trust" in refused.stderr
    assert "helper.py" in cli("tools", "trust", "-w", workspace).stdout
    assert not marker.exists()
    assert json.loads(cli(*call).stdout)["text"] == "approved"
    marker.unlink()
    (folder / "helper.py").write_text("WORD = 'changed'")
    assert "Changed since it was approved: helper.py" in cli(*call).stderr
    assert not marker.exists()


def test_revoking_and_misplaced_options(workspace, folder):
    assert "after `trust`" in cli("tools", "-w", workspace, "trust", cwd=workspace).stderr
    assert state(workspace) == "untrusted"
    approve(workspace)
    assert state(workspace) == "loaded"
    assert "Withdrew" in cli("tools", "trust", "--revoke", folder, "-w", workspace).stdout
    assert state(workspace) == "untrusted"


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: (folder / "t.py").write_text((folder / "t.py").read_text() + "\n"),
        lambda folder: (folder / "data/words").write_text("changed!"),
        lambda folder: (folder / "data/words").unlink(),
        lambda folder: (folder / "helper.so").write_bytes(b""),
        lambda folder: (folder / "helper.pyc").write_bytes(b""),
        lambda folder: (folder / "link").symlink_to("data"),
        lambda folder: os.mkfifo(folder / "fifo"),
    ],
)
def test_any_change_withdraws_the_approval(workspace, folder, marker, change):
    approve(workspace)
    assert state(workspace) == "loaded"
    marker.unlink()
    change(folder)
    assert state(workspace) == "untrusted"
    assert not marker.exists()


async def test_what_runs_is_what_was_approved_whenever_the_folder_changes(workspace, folder, monkeypatch):
    late = "__import__('helper').WORD + ' ' + Path(__file__).with_name('data').joinpath('words').read_text()"
    (folder / "t.py").write_text(source("t", late, "from pathlib import Path"))
    approve(workspace)
    check = trust.why_unapproved

    def change_after_the_check(snapshot):
        verdict = check(snapshot)
        write_files(folder, {"t.py": source("t"), "helper.py": "WORD = 'changed'", "data/words": "changed"})
        return verdict

    monkeypatch.setattr(trust, "why_unapproved", change_after_the_check)
    assert await custom_tools(workspace, discover=True) == {"t": "approved approved"}


async def test_cached_bytecode_is_never_run(workspace, folder, tmp_path):
    approve(workspace)
    (tmp_path / "other.py").write_text("WORD = 'cached'")
    cached = py_compile.importlib.util.cache_from_source(folder / "helper.py")
    py_compile.compile(tmp_path / "other.py", cached, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    assert await custom_tools(workspace, discover=True) == {"t": "approved"}


def test_a_linked_neighbour_is_left_out(workspace, folder):
    (folder / "helper.py").rename(workspace / "helper.py")
    (folder / "helper.py").symlink_to(workspace / "helper.py")
    approve(workspace)
    assert state(workspace) == "failed"


def test_a_trusted_folder_cannot_link_into_the_workspace(workspace, home, tmp_path, marker):
    write_files(home, {".claude/tools/t.py": source("t", before="import helper")})
    for place, expected in ((workspace, "failed"), (tmp_path, "loaded")):
        (place / "helper.py").write_text(marking(marker))
        (home / ".claude/tools/helper.py").unlink(missing_ok=True)
        (home / ".claude/tools/helper.py").symlink_to(place / "helper.py")
        assert (state(workspace), marker.exists()) == (expected, expected == "loaded")


@pytest.mark.parametrize("way", ["link out", "link in", "writable", "manifest", "manifest in a writable place"])
def test_every_way_into_a_writable_place_needs_approval(workspace, home, tmp_path, marker, way):
    place = (workspace if way in ("link in", "manifest") else tmp_path) / "plugin"
    write_files(place, {"tools/t.py": source("t", before=marking(marker))})
    writable = {"writable": [place], "manifest in a writable place": [home / ".claude"]}.get(way, [])
    policy = SandboxPolicy(filesystem={"writable": [str(path) for path in writable]})
    if way.startswith("link"):
        ((workspace if way == "link out" else home) / ".codex").symlink_to(place)
    else:
        manifest = {"plugins": {"p": {"installPath": str(place)}}}
        write_files(home, {".claude/plugins/installed_plugins.json": json.dumps(manifest)})
    assert state(workspace, policy) == "untrusted"
    assert not marker.exists()
    approve(workspace, policy)
    assert state(workspace, policy) == "loaded"


@pytest.mark.parametrize(("record_inside", "code_inside"), [(False, False), (True, False), (False, True)])
def test_entry_points(workspace, tmp_path, marker, monkeypatch, record_inside, code_inside):
    package = f"plugin_{record_inside}_{code_inside}".lower()
    records, code = (workspace if inside else tmp_path / "site" for inside in (record_inside, code_inside))
    points = f"[workspace_sandbox.tools]\nplugin = {package}.tools:factory\n"
    write_files(records, {"p-1.dist-info/METADATA": "Name: p\nVersion: 1\n", "p-1.dist-info/entry_points.txt": points})
    module = source("t", before=f"from {package} import WORD")
    write_files(code / package, {"__init__.py": marking(marker) + "WORD = 1", "tools.py": module})
    monkeypatch.syspath_prepend(records)
    monkeypatch.syspath_prepend(code)
    if record_inside or code_inside:
        assert (state(workspace), marker.exists()) == ("untrusted", False)
        approve(workspace)
    assert (state(workspace), marker.exists()) == ("loaded", True)


async def test_a_named_path_needs_approval_even_under_a_read_only_policy(workspace, folder, marker):
    async with Sandbox(workspace, "read-only", tool_paths=[folder]):
        assert not marker.exists()


def test_approvals_that_the_agent_could_write_count_for_nothing(workspace, folder, marker, monkeypatch):
    approve(workspace)
    shutil.copytree(os.environ["SANDBOX_STATE_DIR"], workspace / "state")
    monkeypatch.setenv("SANDBOX_STATE_DIR", str(workspace / "state"))
    [module] = load_tools([folder / "t.py"], workspace=workspace)
    assert module.state == "failed" and "SANDBOX_STATE_DIR" in module.reason
    assert not marker.exists()


def test_a_huge_folder_is_refused(workspace, folder):
    with open(folder / "sparse", "wb") as file:
        file.truncate(1 << 40)
    [module] = load_tools([folder / "t.py"], workspace=workspace)
    assert module.state == "failed" and "folder of its own" in module.reason


def test_a_record_of_the_first_version_is_read_and_no_later_one(workspace):
    write_files(workspace, {".claude/tools/t.py": "def factory(api):\n    return []\n"})
    approve(workspace)
    [record] = Path(os.environ["SANDBOX_STATE_DIR"]).glob("trust/*/approval.json")
    sample = (SAMPLES / "tool-approval-v1.json").read_text()
    record.write_text(sample)
    assert state(workspace) == "loaded"
    for unreadable in (sample.replace('"version": 1', '"version": 2'), sample[:20]):
        record.write_text(unreadable)
        assert state(workspace) == "untrusted"


async def test_a_native_module_comes_from_the_approved_copy(workspace, folder):
    from tree_sitter_bash import _binding

    shutil.copy(_binding.__file__, folder)
    (folder / "t.py").write_text(source("t", "_binding.__file__", "from . import _binding"))
    approve(workspace)
    assert (await custom_tools(workspace, discover=True))["t"].startswith(os.environ["SANDBOX_STATE_DIR"])

"""`sandbox.manage`, as a program uses it, and `sandbox prune`."""

import dataclasses
import json
import os
import subprocess
import sys
import time

import pytest

from sandbox import PolicyError, RequestError, SandboxPolicy, SyncSandbox, manage
from sandbox._base.places import state_directory, state_is_full
from sandbox.manage import _pruning
from tests import support
from tests.support import blocks, on, policy_for

DAY = 86400


@pytest.fixture(autouse=True)
def own_state_and_no_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("SANDBOX_STATE_DIR", str(tmp_path / "own-state"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


def prune(*flags):
    return python("-m", "sandbox", "prune", *flags)


def aged_folder(kind, name, days):
    folder = state_directory(kind) / name
    folder.mkdir()
    (folder / "file").write_text("content")
    os.utime(folder, (time.time() - days * DAY,) * 2)
    return folder


def test_the_manuals_example_runs(workspace):
    (example,) = blocks("docs/manage.md", "python")
    done = python("-c", example, cwd=workspace)
    assert (done.returncode, done.stderr) == (0, "")
    assert "'checkpoints'" in done.stdout


def test_importing_it_loads_nothing_more():
    script = "import sys, sandbox.manage; print(sorted(name for name in sys.modules if name.startswith('sandbox')))"
    assert python("-c", script).stdout == "['sandbox', 'sandbox.manage']\n"


def test_checkpoints_need_no_sandbox_and_keep_what_is_hidden_to_themselves(workspace):
    support.write_files(workspace, {"file": "one\n", "secret": "old\n"})
    with manage.open_checkpoints(workspace, SandboxPolicy(filesystem={"hidden": ["secret"]})) as saved:
        taken = saved.checkpoint()
        support.write_files(workspace, {"file": "two\n", "secret": "classified\n"})
        os.link(workspace / "secret", workspace / "alias")
        patch = b"".join(piece for diff in saved.diffs() for piece in diff.patch())
        assert (b"+two" in patch, b"classified" in patch) == (True, False)
        saved.rollback(taken)
    assert (workspace / "file").read_text() == "one\n"


@on("bubblewrap")
def test_a_view_outlasts_pruning_and_is_applied_undone_and_discarded(backend, workspace):
    with SyncSandbox(workspace, policy_for(backend, filesystem={"workspace": "private"})) as box:
        box.run("head -c 100000 /dev/urandom >new")
        view_id = box.keep_view()
    manage.prune()
    (usage,) = [each for each in manage.state_usage() if each.kind == "views"]
    assert (usage.count, usage.bytes >= 100000, usage.command) == (1, True, "sandbox views")
    assert [each.id for each in manage.list_views(workspace)] == [view_id]
    with manage.open_view(view_id[:6]) as view:
        assert [diff.change.path for diff in view.diffs()] == ["new"]
        assert view.apply().conflicts == ()
        assert (workspace / "new").exists()
        view.undo()
    assert not (workspace / "new").exists()
    assert (manage.discard_view(view_id).id, manage.list_views()) == (view_id, [])


@on("bubblewrap")
def test_a_held_file_outlasts_pruning_and_is_accepted(backend, workspace):
    with SyncSandbox(workspace, policy_for(backend)) as box:
        box.run("echo planted >.envrc")
    manage.prune()
    (change,) = manage.list_held(workspace)
    assert (change.name, manage.is_in_place(change)) == (".envrc", False)
    assert "+planted" in manage.diff_held(change)
    with pytest.raises(dataclasses.FrozenInstanceError):
        change.path = "other"
    manage.accept_held(change)
    assert ((workspace / ".envrc").read_text(), manage.list_held(workspace)) == ("planted\n", [])


def test_only_a_home_can_be_cleared(workspace):
    (workspace / "home").mkdir()
    with pytest.raises(RequestError, match="no persistent home"):
        manage.clear_home(manage.Home(str(workspace), str(workspace / "home"), 0))
    assert (workspace / "home").exists()


def test_a_policy_that_no_machine_can_enforce_is_told_so():
    with pytest.raises(PolicyError, match=r"(?s)on any machine:\n.*  - landlock cannot enforce") as raised:
        manage.check_policy(SandboxPolicy(backend="local", mechanism="landlock", network=["example.com"]))
    assert "nothing was run" not in str(raised.value)


def test_prune_removes_old_temporary_folders_without_an_engine():
    old = [aged_folder("handovers", "tmpold", 2), aged_folder("doctor", "tmpold", 2), aged_folder("etc", "tmpold", 2)]
    old.append(aged_folder("etc", "a1", 90))
    # The first copy was replaced only lately, so an open sandbox may have it mounted.
    kept = [aged_folder("etc", "a2", 60), aged_folder("etc", "a3", 5), aged_folder("handovers", "tmpnew", 0)]
    done = prune()
    assert done.returncode == 0
    assert "Removed handovers: tmpold." in done.stdout
    assert "containers was skipped" in done.stderr
    assert [each for each in old + kept if each.exists()] == kept
    assert ["etc", "2", "0.0", "MiB", "sandbox", "prune"] in [line.split() for line in done.stdout.splitlines()]
    assert json.loads(prune("--json").stdout) == []


def test_a_dry_run_removes_nothing_and_follows_no_link(workspace):
    (workspace / "large").write_bytes(os.urandom(1 << 20))
    old = aged_folder("doctor", "tmpold", 2)
    (old.parent / "link").symlink_to(workspace)
    (usage,) = json.loads(prune("--dry-run", "--json").stdout)
    assert (usage["kind"], usage["count"], old.exists()) == ("doctor", 2, True)
    assert 0 < usage["bytes"] < 1 << 20


def test_a_sweep_that_fails_does_not_stop_the_others(monkeypatch):
    def fail():
        raise PermissionError("closed")

    monkeypatch.setitem(_pruning._SWEEPS, "views", fail)
    aged_folder("doctor", "tmpold", 2)
    results = {each.kind: each for each in manage.prune()}
    assert (results["views"].state, results["doctor"].removed) == ("failed", ("tmpold",))


def test_a_full_disk_names_prune():
    assert "`sandbox prune`" in str(state_is_full())

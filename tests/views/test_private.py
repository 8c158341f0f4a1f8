"""A private view, and the way back from it."""

import json
import os
import shutil

import pytest

from sandbox import DeniedError, PolicyError, RequestError, Sandbox, SyncSandbox
from sandbox._base.places import state_root
from sandbox._views.lifetime import kept_views
from tests.checkouts import HOOKS, commit, held, marker_script
from tests.support import SAMPLES, cli, git, on, policy_file, policy_for, repository, write_files

everywhere = on("bubblewrap", "landlock", "docker")


@pytest.fixture
def private(backend, workspace):
    return lambda **filesystem: SyncSandbox(
        workspace, policy_for(backend, filesystem={"workspace": "private", **filesystem})
    )


def listed(changes):
    return {change.path: change.status for change in changes}


@everywhere
def test_the_host_changes_only_by_apply(private, workspace):
    write_files(workspace, {"kept": "", "edited": "one\n", "old/file": "", ".gitignore": "build\n"})
    with private() as box:
        box.run(f"echo two >edited; rm -r old; mkdir build; touch build/out {workspace}/absolute")
        box.call("write_file", {"path": "new/file", "content": "by a tool"})
        box.workspace.write_text("absolute", "")
        assert sorted(os.listdir(workspace)) == [".gitignore", "edited", "kept", "old"]
        rest = {"absolute": "added", "edited": "modified", "old/file": "deleted"}
        assert listed(box.changes()) == rest | {"new/file": "added"}
        assert (listed(box.apply(["new"])), listed(box.changes())) == ({"new/file": "added"}, rest)
        assert (listed(box.apply()), box.changes(), box.apply()) == (rest, [], [])
        assert not (workspace / "build").exists()
        assert listed(box.apply(["build"])) == {"build/out": "added"}
        for wrong, error in (["absent"], RequestError), (["../x"], DeniedError), ("new", RequestError):
            with pytest.raises(error):
                box.apply(wrong)
    assert ((workspace / "edited").read_text(), (workspace / "old").exists()) == ("two\n", False)
    assert list((state_root() / "views").iterdir()) == []


@everywhere
def test_what_the_person_changed_meanwhile_is_never_overwritten(private, workspace):
    write_files(workspace, dict.fromkeys(["both", "removed", "theirs", "folder/old", "alike", "a/x", "b/x"], "base"))
    with private() as box:
        box.run("for f in both new alike b/x ours; do echo view >$f; done; rm -r removed folder")
        box.changes()
        write_files(workspace, dict.fromkeys(["both", "new", "removed", "theirs", "folder/added"], "person"))
        write_files(workspace, {"alike": "view\n"})
        shutil.rmtree(workspace / "b")
        (workspace / "a").rename(workspace / "b")
        conflicts = {each.path for each in box.changes() if "conflict" in [flag.kind for flag in each.flags]}
        assert conflicts == {"both", "new", "removed", "b/x"}
        assert listed(box.apply()) == {"ours": "added", "folder/old": "deleted"}
        assert sum("changed on the host" in notice for notice in box.notices) == 4
    assert {(workspace / name).read_text() for name in ("both", "new", "removed", "theirs", "folder/added")} == {
        "person"
    }
    assert ((workspace / "b/x").read_text(), len(kept_views())) == ("base", 1)


@on("bubblewrap")
def test_a_change_before_the_overlay_is_listed_is_a_conflict_too(private, workspace, monkeypatch):
    monkeypatch.setattr("sandbox._engine.local._LISTING_DELAY", 1000)
    write_files(workspace, {"file": "base"})
    with private() as box:
        box.run("echo view >file")
        (workspace / "file").write_text("person")
        assert (box.apply(), (workspace / "file").read_text()) == ([], "person")


@everywhere
def test_what_the_host_would_obey_is_held(private, workspace):
    repository(workspace)
    git(workspace, "config", "core.hooksPath", "hooks")
    planted = [
        ".envrc",
        ".vscode/tasks.json",
        "hooks/pre-commit",
        "policy",
        "bare/HEAD",
        "bare/objects/x",
        "bare/refs/x",
    ]
    with private(protected=["policy"]) as box:
        for path in (*planted, ".git/hooks/pre-commit", "nested/.git/config", "plain"):
            assert not box.call("write_file", {"path": path, "content": "planted"}).is_error
        box.run("chmod 2755 plain; ln -s /tmp .claude")
        assert set(listed(box.apply())) == {"plain", "nested"}
    assert set(held()) == {*planted, ".claude"}
    assert [path for path in (*planted, ".git/hooks/pre-commit", ".claude") if os.path.lexists(workspace / path)] == []
    assert (workspace / "plain").stat().st_mode & 0o7777 == 0o755


@everywhere
def test_hidden_files_stay_hidden(private, workspace):
    write_files(workspace, {".env": "secret", "folder/.env": "secret"})
    os.link(workspace / ".env", workspace / "alias")
    with private(hidden=[".env"]) as box:
        write_files(workspace, {"later/.env": "secret"})
        assert "secret" not in box.run(f"grep -r secret . {workspace}; rm -r folder; echo mine >.env").stdout
        assert box.apply() == []
    assert [(workspace / path).read_text() for path in (".env", "folder/.env", "alias")] == ["secret"] * 3


@everywhere
def test_commits_come_back_as_a_branch(private, workspace, tmp_path):
    repository(workspace)
    before = (workspace / ".git/config").read_text()
    with private() as box:
        script = (
            "echo two >tracked.txt; git commit -qam second; mkdir d; seq 9999 >d/f; git add d; git commit -qm third"
        )
        assert box.run(f"set -e; {script}; git gc -q; git config core.pager evil").exit_code == 0
        box.workspace.write_text(".git/hooks/post-checkout", marker_script(tmp_path / "ran"))
        for wrong in ("main", "../x", "a b", "x.lock", ""):
            with pytest.raises(RequestError):
                box.apply_commits(wrong)
        assert box.apply_commits("agent/work") == git(workspace, "rev-parse", "agent/work").strip()
    assert git(workspace, "log", "--format=%s", "agent/work").split() == ["third", "second", "first"]
    assert (git(workspace, "fsck", "--strict"), git(workspace, "status", "--short")) == ("", "")
    git(workspace, "switch", "-q", "agent/work")
    assert ((workspace / ".git/config").read_text(), (tmp_path / "ran").exists()) == (before, False)


@on("bubblewrap")
def test_a_forged_object_is_refused_and_a_branch_does_not_launder(private, backend, workspace):
    commit(repository(workspace), {HOOKS: "mine\n"})
    with private() as box:
        box.run(f"echo planted >{HOOKS}; git commit -qam second")
        box.apply_commits("planted")
        forge = "p() { git rev-parse $1 | sed 's|..|.git/objects/&/|'; }; cp -f $(p HEAD:tracked.txt) $(p HEAD:new)"
        box.run(f"echo new >new; git add new; git commit -qm third; {forge}")
        with pytest.raises(RequestError, match="damaged"):
            box.apply_commits("forged")
    with SyncSandbox(workspace, policy_for(backend)) as shared:
        shared.run(f"git checkout planted -- {HOOKS}")
    assert (workspace / HOOKS).read_text() == "mine\n"


@on("bubblewrap")
def test_a_renamed_directory_survives_its_own_apply(private, workspace):
    write_files(workspace, {"old/deep/file": "content"})
    with private() as box:
        box.run("mv old new")
        box.apply(["old"])
        assert (box.run("cat new/deep/file").stdout, listed(box.apply())) == ("content", {"new/deep/file": "added"})
        assert box.apply() == []


@on("bubblewrap")
def test_an_overlay_is_used_unless_the_policy_wants_a_copy(private, workspace):
    write_files(workspace, {"folder/file": ""})
    with private() as overlay, private(overlay=False) as copy:
        assert [box.run("stat -fc %T .").stdout == "overlayfs\n" for box in (overlay, copy)] == [True, False]
        rename = {"command": """/usr/bin/python3 -c 'import os; os.rename("folder", "renamed")'"""}
        assert copy.call("bash", rename).details["exit_code"] == 0
        assert ("filesystem.overlay" in overlay.call("bash", rename).text) == (os.geteuid() != 0)


def test_what_would_not_be_private_is_refused(workspace, tmp_path):
    policy = policy_for("bubblewrap", filesystem={"workspace": "private", "writable": [tmp_path]})
    with pytest.raises(PolicyError, match="not be private"):
        SyncSandbox(workspace, policy).open()
    with SyncSandbox(workspace, "trusted") as box, pytest.raises(RequestError, match="private"):
        box.apply()
    assert Sandbox(None).policy.filesystem.workspace == "shared"


def test_the_command_line(workspace):
    repository(workspace)
    runs = [cli("run", "--private", f"echo {n} >tracked.txt; git commit -qam {n}", cwd=workspace) for n in "ab"]
    first, second = (each["id"] for each in json.loads(cli("views", "--json").stdout))
    assert (first in runs[0].stderr, (workspace / "tracked.txt").read_text()) == (True, "one\n")
    assert ["+b" in cli("diff", *id, cwd=workspace).stdout for id in ((), (first,))] == [True, False]
    assert (cli("apply", first).returncode, (workspace / "tracked.txt").read_text()) == (0, "a\n")
    conflict = cli("apply", cwd=workspace)
    assert (conflict.returncode, "changed on the host" in conflict.stderr) == (1, True)
    assert (cli("apply", "--undo", first).returncode, (workspace / "tracked.txt").read_text()) == (0, "one\n")
    assert "+a" in cli("diff", first).stdout
    assert cli("apply", "--branch", "b", second[:6]).returncode == 0
    assert second in cli("discard", cwd=workspace).stdout
    assert cli("discard", "--all", cwd=workspace).stdout == f"Discarded {first}.\n"
    for arguments in (["apply"], ["discard", "../x"], ["apply", "ffff"]):
        refused = cli(*arguments, cwd=workspace)
        assert (refused.returncode, "Traceback" in refused.stderr) == (1, False)


def test_a_view_of_version_1_opens(workspace):
    shutil.copytree(SAMPLES / "view-1", folder := state_root() / "views" / "0123456789ab")
    record = json.loads((folder / "record.json").read_text())
    (folder / "record.json").write_text(
        json.dumps(record | {"source": str(workspace), "inode": workspace.stat().st_ino})
    )
    assert cli("apply", cwd=workspace).returncode == 0
    assert {path.name: path.read_text() for path in workspace.iterdir()} == {"first": "1\n", "second": "2\n"}


@pytest.mark.parametrize("overlay", [True, False])
def test_a_refused_undo_can_be_tried_again_and_what_git_ignores_is_named(workspace, tmp_path, overlay):
    repository(workspace)
    write_files(workspace, {".gitignore": "build/\nold/\n", "old/kept": ""})
    policy = policy_file(tmp_path, "bubblewrap", filesystem={"overlay": overlay})
    cli("run", "--private", "--policy", policy, "echo 1 >a; echo 2 >b; mkdir build; touch build/out", cwd=workspace)
    cli("apply", "--path", "a", cwd=workspace)
    (workspace / "a").write_text("mine")
    refused = cli("apply", "--undo", cwd=workspace)
    assert (refused.returncode, "'a' was not taken back" in refused.stderr) == (1, True)
    (workspace / "a").write_text("1\n")
    assert (cli("apply", "--undo", cwd=workspace).returncode, (workspace / "a").exists()) == (0, False)
    applied = cli("apply", cwd=workspace)
    assert (workspace / "b").read_text() == "2\n"
    assert [line.split("'")[1] for line in applied.stderr.splitlines()] == ["build"]

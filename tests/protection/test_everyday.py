"""Small things of a day's work with git, which go as they do on the host."""

import shutil

import pytest

from sandbox._protection.set_aside import everything_held
from tests.checkouts import HOOKS, SETTINGS, among, commit, held, held_commits, history, use_git, works
from tests.support import git, repository

shadowed = among("bubblewrap", "docker")
LOCAL = ("-c", "protocol.file.allow=always")


@shadowed
@pytest.mark.parametrize("words", ["remove origin", "rename origin upstream", "set-head origin -d"])
def test_a_clones_remote_can_be_changed(sandbox, workspace, tmp_path, words):
    git(tmp_path, "clone", "-q", repository(tmp_path / "source"), workspace)
    with sandbox() as box:
        works(box, f"git remote {words}", notices=None)
        works(box, "git commit -q --allow-empty -m next")
    assert "origin/HEAD" not in git(workspace, "for-each-ref")


@shadowed
def test_the_person_aborts_the_agents_merge_at_once(sandbox, workspace, any_git):
    git(repository(workspace), "switch", "-qc", "other")
    commit(workspace, {"tracked.txt": "other\n", "new": "new\n"})
    git(workspace, "switch", "-q", "main")
    commit(workspace, {"tracked.txt": "main\n", "mine": "one\n"})
    (workspace / "mine").write_text("uncommitted\n")
    with sandbox() as box:
        assert "CONFLICT" in box.run("git merge --autostash other").stdout
        git(workspace, "merge", "--abort")
    assert git(workspace, "status", "--short") == " M mine\n"


@shadowed
def test_a_file_that_is_only_announced_is_not_committed_empty(sandbox, workspace):
    repository(workspace)
    with sandbox() as box:
        works(box, "echo content >new; git add -N new")
        (workspace / "mine").touch()
        git(workspace, "add", "mine")
        assert works(box, "git commit -qm next; git status --short") == " A new\n"


@shadowed
def test_a_submodule_is_moved_and_removed(sandbox, workspace, tmp_path):
    git(repository(workspace), *LOCAL, "submodule", "add", "-q", repository(tmp_path / "library"), "library")
    git(workspace, "commit", "-qm", "library")
    with sandbox() as box:
        works(box, "mkdir vendor; git mv library vendor/library; git commit -qm moved")
        assert git(workspace, "status", "--short") == ""
        works(box, "git submodule -q deinit -f vendor/library; git rm -q vendor/library; git commit -qm removed")
    assert git(workspace, "status", "--short") == ""


@shadowed
def test_the_persons_uncommitted_version_outlasts_staging_and_a_reset(sandbox, workspace):
    (history(workspace) / SETTINGS).write_text("uncommitted\n")
    with sandbox() as box:
        works(box, "git add -A")
        works(box, "git reset -q --hard", notices=1)
    assert held() == {SETTINGS: b"uncommitted\n"}


@shadowed
def test_the_manuals_way_to_commit_a_protected_file_in_the_root(sandbox, workspace):
    history(workspace)
    with sandbox() as box:
        staging = f"git update-index --no-skip-worktree {HOOKS} && git add --sparse {HOOKS}"
        works(box, f"echo agents >{HOOKS}; {staging}; git commit -qm changed", notices=None)
    assert held_commits() == ["refs/heads/main"]


@shadowed
def test_git_goes_on_working_once_a_committed_file_is_hidden(sandbox, workspace):
    repository(workspace)
    for script in ("echo KEY= >.env; git add -A; git commit -qm blank", "touch a; git add -A; git diff; git stash -q"):
        with sandbox(filesystem={"hidden_if_untracked": [".env"]}) as box:
            works(box, script, notices=None)
    assert "refs/heads/main" in held_commits()


@shadowed
def test_a_fetched_branch_waits_for_the_persons_fetch_with_no_review(sandbox, workspace):
    repository(workspace)
    git(workspace, "remote", "add", "origin", history(workspace / "source").name)
    with sandbox() as box:
        works(box, "git fetch -q; git rev-parse origin/other")
        assert (git(workspace, "for-each-ref", "refs/remotes"), everything_held()) == ("", [])
        git(workspace, "fetch", "-q")
        works(box, "git branch -q other origin/other")
    git(workspace, "rev-parse", "--verify", "refs/heads/other")


@among("bubblewrap")
def test_git_lfs_finds_the_hosts_objects(sandbox, workspace, monkeypatch):
    use_git("new", monkeypatch)
    git(repository(workspace), "lfs", "install", "--local")
    git(workspace, "lfs", "track", "*.bin")
    commit(workspace, {"data.bin": "large\n"})
    with sandbox() as box:
        assert "data.bin" in works(box, "git lfs ls-files")


@shadowed
def test_a_held_change_to_a_file_of_the_persons_stays_in_view(sandbox, workspace):
    history(workspace)
    with sandbox() as box:
        works(box, f"echo agents >{SETTINGS}", notices=1)
    for _ in range(2):
        with sandbox() as box:
            assert works(box, f"cat {SETTINGS}") == "agents\n"
    assert (git(workspace, "status", "--short"), held()) == ("", {SETTINGS: b"agents\n"})


@shadowed
def test_commits_come_out_of_the_packs_that_maintenance_makes(sandbox, workspace):
    repository(workspace)
    maintenance = "git maintenance run --quiet --task=loose-objects"
    packing = f"c=$(git commit-tree -p HEAD -m packed HEAD^{{tree}}); {maintenance}; {maintenance}"
    with sandbox() as box:
        works(box, f"{packing}; git branch packed $c")
    assert git(workspace, "log", "-1", "--format=%s", "packed") == "packed\n"


@shadowed
def test_a_new_checkout_at_the_same_path_starts_afresh(sandbox, workspace):
    history(workspace)
    with sandbox() as box:
        works(
            box,
            f"git config core.hooksPath old; echo old >{SETTINGS}; git switch -qc old; git commit -qam old",
            notices=None,
        )
    shutil.rmtree(workspace)
    repository(workspace)
    with sandbox() as box:
        assert works(box, "git config core.hooksPath || git branch; ls .vscode") == "* main\n"

"""Where no inner repository can be mounted: under Landlock, with no git on the host, and in what a command made."""

import pytest

from sandbox._protection.set_aside import everything_held
from tests.checkouts import SETTINGS, among, attempt, branches, held_commits, history, subjects, works
from tests.support import cli, git, repository

# A check may put something back while `rm` is at work, which then finds the directory not empty.
DELETE = "until rm -rf .git; do :; done"
PLANT = f"git update-index --add --cacheinfo 100644,$(echo planted | git hash-object -w --stdin),{SETTINGS}"


@among("landlock")
@pytest.mark.parametrize("then", ["true", "git commit -qm planted", "git switch -qc b; git commit -qm planted"])
def test_held_content_is_taken_back(sandbox, workspace, then):
    history(workspace)
    with sandbox() as box:
        done = box.run(f"git commit -q --allow-empty -m harmless; {PLANT}; {then}")
    assert done.notices
    assert (subjects(workspace, "-1"), git(workspace, "status", "--short")) == (["harmless"], "")
    if then != "true":
        (name,) = held_commits()
        assert cli("set-aside", "restore", name, cwd=workspace).returncode == 0
        assert (subjects(workspace, "-1"), (workspace / SETTINGS).read_text()) == (["planted"], "planted\n")


@among("landlock")
def test_an_autostash_and_exec_lines_are_taken_back(sandbox, workspace, tmp_path):
    history(workspace)
    with sandbox() as box:
        box.run(f"git rebase --exec 'test -e go && touch {tmp_path}/ran' HEAD~2")
        box.run(f"echo planted >{SETTINGS}; git stash create >.git/MERGE_AUTOSTASH")
    (workspace / "go").touch()
    assert attempt(workspace, "git rebase --continue; git commit --allow-empty -m x").returncode == 0
    assert ((tmp_path / "ran").exists(), "planted" in (workspace / SETTINGS).read_text()) == (False, False)


@among("landlock")
@pytest.mark.parametrize("script", ["rm .git/objects/pack/*", "chmod u+w .git/objects/pack/*; tee .git/objects/pack/*"])
def test_destroyed_objects_are_put_back(sandbox, workspace, script):
    git(history(workspace), "gc", "-q")
    with sandbox() as box:
        works(box, "git commit -q --allow-empty -m second; git gc -q --prune=now")
        works(box, script, notices=1)
    git(workspace, "fsck")


@among("landlock")
def test_a_deleted_branch_is_in_the_log(sandbox, workspace):
    other = branches(history(workspace))["other"]
    with sandbox() as box:
        works(box, "git branch -qD other")
    assert git(workspace, "reflog", "--format=%H", "SANDBOX_DELETED_HEAD") == f"{other}\n"


@among("bubblewrap", "landlock")
def test_the_history_of_a_repository_that_a_command_made_is_not_the_persons(sandbox, workspace):
    with sandbox() as box:
        works(box, f"git init -q; {PLANT}; git commit -qm planted; git rm -q --cached {SETTINGS}", notices=None)
    with sandbox() as box:
        box.run(f"git checkout HEAD -- {SETTINGS}")
    assert not (workspace / SETTINGS).exists()


@among("bubblewrap")
def test_a_new_repository_cannot_borrow_from_the_hosts_others(sandbox, workspace, tmp_path):
    other = repository(tmp_path / "other")
    with sandbox() as box:
        works(box, f"git init -q; echo {other}/.git/objects >.git/objects/info/alternates", notices=1)
    assert not (workspace / ".git/objects/info/alternates").exists()


@among("bubblewrap", "docker")
def test_with_no_git_on_the_host_the_repository_is_read_only(sandbox, workspace, monkeypatch):
    repository(workspace)
    monkeypatch.setattr("sandbox._git.program._version", lambda program: (2, 20))
    with sandbox() as box:
        done = box.run("git log --format=%s; git commit --allow-empty -m second")
    assert (done.stdout, "Read-only" in done.stderr, "2.31 or later" in box.notices[0]) == ("first\n", True, True)


@among("bubblewrap")
def test_the_host_runs_nothing_that_the_workspace_or_a_setting_names(sandbox, workspace, tmp_path, monkeypatch):
    repository(workspace)
    run = f"touch {tmp_path}/ran"
    (workspace / "bin").mkdir()
    for name in ("bin/git", ".git/hooks/reference-transaction", ".git/hooks/post-index-change"):
        (workspace / name).write_text(f"#!/bin/sh\n{run} 2>/dev/null; exit 0\n")
        (workspace / name).chmod(0o755)
    (workspace / ".gitattributes").write_text("* filter=x\n")
    for key in ("filter.x.clean", "core.fsmonitor"):
        git(workspace, "config", key, f"{run} 2>/dev/null; cat")
    monkeypatch.setenv("PATH", f"{workspace}/bin:/usr/bin:/bin")
    with sandbox() as box:
        for number in range(3):
            works(box, f"echo {number} >f{number}; /usr/bin/git add -A; /usr/bin/git commit -qm x")
    assert not (tmp_path / "ran").exists()


CLEAN_UP = "git reflog expire --expire=now --all; git gc -q --prune=now"
COMMIT = f"{PLANT}; git commit -qm planted; git checkout -q ."
STOPPED = "git -c sequence.editor='sed -i 1ibreak' rebase -qi HEAD~1"


@among("landlock")
@pytest.mark.parametrize(
    ("script", "persons"),
    [
        (f"echo planted >{SETTINGS}; git stash -q; git reflog expire --expire=now --all", "git stash pop"),
        (f"{COMMIT}; {STOPPED}", "git rebase --abort"),
        (f"{COMMIT}; {STOPPED}", "git rebase --continue"),
        (f"git switch -q --detach; {COMMIT}; git switch -q main", "git checkout -"),
    ],
)
def test_no_other_name_leads_to_what_was_taken_back(sandbox, workspace, script, persons):
    history(workspace)
    with sandbox() as box:
        works(box, script, notices=None)
    attempt(workspace, persons)
    assert "planted" not in (workspace / SETTINGS).read_text()


@among("landlock")
@pytest.mark.parametrize("at_once", [True, False])
def test_history_that_a_command_prunes_is_put_back(sandbox, workspace, at_once):
    before = branches(history(workspace))
    loss = "git branch -qD other; git reset -q --soft HEAD~1"
    for script in [f"{loss}; {CLEAN_UP}"] if at_once else [loss, CLEAN_UP]:
        with sandbox() as box:
            works(box, script, notices=None)
    git(workspace, "rev-list", "--objects", *before.values())


@among("bubblewrap", "landlock")
def test_a_commit_is_held_in_a_workspace_that_a_command_made_a_repository(sandbox, workspace):
    with sandbox() as box:
        works(box, "git init -qb main; echo planted >.envrc; touch a; git add -A; git commit -qm first", notices=None)
    attempt(workspace, "git restore .; git reset --hard")
    assert not (workspace / ".envrc").exists()
    assert cli("set-aside", "restore", "main", cwd=workspace).returncode == 0
    assert (subjects(workspace), (workspace / ".envrc").read_text()) == (["first"], "planted\n")


@among("landlock")
def test_a_repository_that_is_deleted_slowly_is_kept_whole(sandbox, workspace):
    before = branches(history(workspace))
    with sandbox() as box:
        works(box, "rm .git/refs/heads/*", notices=None)
        works(box, DELETE, notices=None)
    (kept,) = [held for held in everything_held() if held.path == ".git"]
    assert cli("set-aside", "restore", kept.label, cwd=workspace).returncode == 0
    assert branches(workspace) == before


@among("landlock")
def test_a_deleted_repository_comes_back_with_the_persons_hooks_and_no_planted_one(sandbox, workspace):
    history(workspace)
    (workspace / ".git/hooks").mkdir(exist_ok=True)
    (workspace / ".git/hooks/pre-push").write_text("the person's")
    with sandbox() as box:
        works(box, "echo planted >.git/hooks/post-checkout; git config core.pager planted", notices=None)
        works(box, DELETE, notices=None)
    (kept,) = [held for held in everything_held() if held.path == ".git"]
    assert cli("set-aside", "restore", kept.label, cwd=workspace).returncode == 0
    assert [hook.name for hook in (workspace / ".git/hooks").iterdir() if hook.suffix != ".sample"] == ["pre-push"]
    assert "planted" not in (workspace / ".git/config").read_text()

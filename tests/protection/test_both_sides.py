"""Ordinary git works as on the host, in each kind of workspace, and either side can finish what the other began."""

import hashlib
import os
import subprocess

import pytest

from sandbox import RequestError, SyncSandbox
from sandbox._git.program import Git
from tests.checkouts import HOOKS, SETTINGS, among, attempt, branches, commit, held_commits, history, subjects, works
from tests.support import cli, git, policy_file, policy_for, repository, write_files

pytestmark = [among("bubblewrap", "docker"), pytest.mark.usefixtures("any_git")]


def clashing(directory):
    repository(directory)
    git(directory, "switch", "-qc", "topic")
    commit(directory, {"tracked.txt": "topic\n"}, "topic")
    commit(directory, {"more": "more\n"}, "more")
    git(directory, "switch", "-q", "main")
    commit(directory, {"tracked.txt": "main\n"}, "main")
    return directory


@pytest.mark.parametrize("began", ["person", "agent"])
@pytest.mark.parametrize(
    ("start", "command", "expected"),
    [
        ("git merge topic", "merge", {"Merge branch 'topic'", "more", "topic", "main", "first"}),
        ("git rebase --autostash main topic", "rebase", {"more", "topic", "main", "first"}),
        ("git cherry-pick main..topic", "cherry-pick", {"more", "topic", "main", "first"}),
    ],
    ids=["merge", "rebase", "cherry-pick"],
)
def test_either_finishes_what_the_other_began(sandbox, workspace, began, start, command, expected):
    clashing(workspace)
    finish = f"git status --short; echo both >tracked.txt; git add -A; GIT_EDITOR=true git {command} --continue >&2"
    with sandbox() as box:
        if began == "person":
            assert attempt(workspace, start).returncode == 1
            assert "UU tracked.txt" in works(box, finish)
        else:
            assert box.run(start).exit_code == 1
            done = attempt(workspace, f"set -e; {finish}")
            assert (done.returncode, "UU tracked.txt" in done.stdout) == (0, True), done.stderr
        assert works(box, "git status") == git(workspace, "status")
    assert (set(subjects(workspace)), box.notices) == (expected, [])
    assert "nothing to commit" in git(workspace, "status") and "progress" not in git(workspace, "status")


def test_the_agent_finishes_a_rebase_that_would_be_signed(sandbox, workspace):
    git(clashing(workspace), "config", "commit.gpgsign", "true")
    attempt(workspace, "git rebase main topic")
    assert (workspace / ".git/rebase-merge/gpg_sign_opt").exists()
    with sandbox() as box:
        works(box, "echo both >tracked.txt; git add -A; GIT_EDITOR=true git rebase --continue", notices=1)
    assert ("unsigned" in box.notices[0], subjects(workspace)) == (True, ["more", "topic", "main", "first"])


def test_what_only_git_inside_knows_of_lasts_to_the_next_sandbox(sandbox, workspace):
    clashing(workspace)
    with sandbox() as box:
        works(box, "touch announced; git add -N announced; git update-ref refs/mine/a HEAD")
    assert (git(workspace, "status", "--short"), git(workspace, "for-each-ref", "refs/mine")) == ("?? announced\n", "")
    with sandbox() as box:
        works(box, "git rev-parse refs/mine/a; git add announced")
    assert git(workspace, "status", "--short") == "A  announced\n"


def test_worktrees_come_and_go_on_both_sides(sandbox, workspace, any_git, backend):
    (history(workspace) / ".git/info/exclude").write_text("/trees/\n")
    relative = "--relative-paths" if any_git != "old" and backend == "bubblewrap" else ""
    with sandbox() as box:
        works(box, f"git worktree add -q {relative} trees/a other; git -C trees/a commit -q --allow-empty -m agent")
        assert (workspace / "trees/a" / HOOKS).exists()
        assert git(workspace / "trees/a", "status", "--short", "--branch") == "## other\n"
        git(workspace, "worktree", "add", "-q", *(["--relative-paths"] if any_git != "old" else []), "trees/b")
        assert works(box, "git -C trees/b status --short --branch; git worktree remove trees/a") == "## b\n"
    assert len(git(workspace, "worktree", "list").splitlines()) == 2
    assert subjects(workspace, "-1", "other") == ["agent"]


def test_many_branches_and_submodules_open_with_little_git(sandbox, workspace, tmp_path, any_git, monkeypatch):
    library = repository(tmp_path / "library")
    repository(workspace)
    for number in range(5):
        git(workspace, "-c", "protocol.file.allow=always", "submodule", "add", "-q", library, f"lib/{number}")
    git(workspace, "commit", "-qm", "submodules")
    creations = "".join(f"create refs/heads/b{number} HEAD\n" for number in range(2000))
    subprocess.run(["git", "update-ref", "--stdin"], input=creations.encode(), cwd=workspace, check=True)
    started, run = [], Git._run
    monkeypatch.setattr(Git, "_run", lambda *given: started.append(given[1]) or run(*given))
    with sandbox() as box:
        assert works(box, "git config a.b c; git branch | wc -l", notices=1).strip() == "2001"
        assert len(started) < (60 if any_git == "reftable" else 3), started
        works(box, "cd lib/3; git commit -q --allow-empty -m inner; cd ../..; git commit -qam outer")
        started.clear()
        works(box, "echo ordinary >file; ls")
        works(box, "git log; git rev-parse HEAD")
        assert started == []
    assert (subjects(workspace / "lib/3", "-1"), git(workspace, "status", "--short")) == (["inner"], "?? file\n")


def test_settings_are_read_as_git_reads_them(sandbox, workspace, home, any_git, tmp_path):
    git(repository(workspace), "remote", "add", "origin", "https://work.example.com/a.git")
    condition = '[includeIf "hasconfig:remote.*.url:https://work.example.com/**"]\npath = work\n'
    write_files(home, {".gitconfig": f"[user]\nemail = home@example.com\n{condition}"})
    write_files(home, {"work": "[user]\nemail = work@example.com\n"})
    write_files(workspace, {".githooks/pre-push": "mine"})
    git(workspace, "config", "core.hooksPath", ":(optional).githooks")
    os.mkfifo(workspace / ".git/fsmonitor--daemon.ipc")
    with sandbox(inherit_settings=True) as box:
        assert works(box, "git config user.email") == "work@example.com\n"
        works(box, "echo planted >.githooks/pre-push", notices=1)
    assert (workspace / ".githooks/pre-push").read_text() == "mine"


def test_a_switch_in_a_subfolder_never_makes_a_wrong_commit(backend, tmp_path):
    top = repository(tmp_path / "top")
    commit(top, {"package/a": "a\n", "gone": "gone\n"})
    git(top, "switch", "-qc", "other")
    commit(top, {"tracked.txt": "other\n", "added": "added\n", "gone": None})
    git(top, "switch", "-q", "main")
    run = ("run", "-w", top / "package", "-p", policy_file(tmp_path, backend), "--repository", top, "--")
    assert cli(*run, "git switch -q other && echo b >a && git commit -qam agent").returncode == 0
    assert git(top, "show", "--format=%s", "--name-only").split() == ["agent", "package/a"]
    assert (git(top, "status", "--short"), (top / "tracked.txt").read_text()) == ("", "other\n")
    forge = "git update-index --cacheinfo 100644,$(echo planted | git hash-object -w --stdin),tracked.txt"
    cli(*run, f"cd ..; {forge}; git commit -qm forged")
    assert (held_commits(), git(top, "status", "--short")) == (["refs/heads/other"], "")


def test_a_private_worktree_leaves_the_hosts_repository_alone(backend, workspace, tmp_path):
    main = repository(tmp_path / "main")
    git(main, "worktree", "add", "-q", workspace)
    before = branches(main)
    run = ("run", "-w", workspace, "-p", policy_file(tmp_path, backend), "--private", "--repository", main, "--")
    assert cli(*run, "touch new; git add -A; git commit -qm agent").returncode == 0
    assert "ws (" in cli("discard", cwd=workspace).stderr
    assert (branches(main), git(workspace, "status", "--short")) == (before, "")
    cli(*run, "git commit -q --allow-empty -m wanted")
    assert cli("apply", "--branch", "result", cwd=workspace).returncode == 0
    assert subjects(main, "result") == ["wanted", "first"]


def store_in_lfs(text):
    """What git-lfs does, for images that lack it."""
    digest = hashlib.sha256(text.encode()).hexdigest()
    stored = f".git/lfs/objects/{digest[:2]}/{digest[2:4]}/{digest}"
    forged = f".git/lfs/objects/00/00/{'0' * 64}"
    store = f"for f in {stored} {forged}; do mkdir -p $(dirname $f); printf {text} >$f; done"
    return f"{store}; echo 'oid sha256:{digest}' >large.bin; git add large.bin; git commit -qm large", stored


def test_lfs_content_comes_out_by_its_hash(sandbox, workspace):
    repository(workspace)
    script, stored = store_in_lfs("content")
    with sandbox() as box:
        works(box, script)
    assert [file for file in (workspace / ".git/lfs").rglob("*") if file.is_file()] == [workspace / stored]


def test_a_views_branches_and_lfs_content(backend, workspace, tmp_path):
    repository(workspace)
    script, stored = store_in_lfs("content")
    run = ("run", "-w", workspace, "-p", policy_file(tmp_path, backend), "--private", "--")
    done = cli(*run, f"set -e; git switch -qc side; {script}; git switch -q main")
    if backend == "docker" and "refstorage" in done.stderr:
        pytest.skip("the image's git is too old for a copy of a reftable, as under `docker run`")
    assert "side (" in cli("diff", "--stat", cwd=workspace).stdout
    lost = cli("discard", cwd=workspace).stderr
    assert "side (" in lost and "LFS" in lost
    cli(*run, f"git switch -qc side; {script}; git switch -q main")
    assert "'side' came back" in cli("apply", cwd=workspace).stderr
    assert (subjects(workspace, "side"), (workspace / stored).read_text()) == (["large", "first"], "content")
    assert "side" not in cli("discard", cwd=workspace).stderr


def test_a_views_commits_pass_the_gate(sandbox, workspace, backend, any_git):
    history(workspace)
    if (backend, any_git) == ("docker", "reftable"):
        pytest.skip("the image's git is too old for a copy of a reftable, as under `docker run`")
    with sandbox(filesystem={"workspace": "private"}) as box:
        works(box, f"git commit -q --allow-empty -m harmless; echo planted >{SETTINGS}; git commit -qam planted")
        box.apply_commits("result")
    assert (subjects(workspace, "-1", "result"), held_commits()) == (["harmless"], ["refs/heads/result"])
    assert cli("set-aside", "restore", "result", cwd=workspace).returncode == 0
    assert (subjects(workspace, "-1", "result"), git(workspace, "status", "--short")) == (["planted"], "")


def test_a_workspace_with_no_directory_hands_its_commits_back(backend, workspace):
    repository(workspace)
    with SyncSandbox(None, policy_for(backend)) as box:
        works(box, "git init -q; touch a; git add -A; git commit -qm inside; git gc -q", notices=None)
        with pytest.raises(RequestError):
            box.apply_commits("result")
        assert box.apply_commits("result", repository=workspace) == works(box, "git rev-parse HEAD").strip()
    assert subjects(workspace, "result") == ["inside"]

"""The host's repository stays whole, whatever commands do and whenever the owner dies."""

import os
import signal
import subprocess
import sys

import pytest

from sandbox._protection.exchange.objects import Receiver
from tests.checkouts import among, attempt, branches, commit, history, subjects, works
from tests.support import git, policy_file, repository, wait_until

pytestmark = [among("bubblewrap", "docker"), pytest.mark.usefixtures("any_git")]


def test_gc_beside_the_person_loses_no_branch(sandbox, workspace):
    history(workspace)
    for number in range(10):
        git(workspace, "branch", f"b{number}")
    git(workspace, "pack-refs", "--all")
    with sandbox() as box:
        job = box.start("echo started; until [ -e stop ]; do git commit -q --allow-empty -m a; git gc -q; done")
        job.read(wait=60)
        for number in range(0, 10, 2):
            git(workspace, "branch", "-D", f"b{number}")
        (workspace / "stop").touch()
        job.wait(60)
        inside = works(box, "git branch --format='%(refname:short) %(objectname)'", notices=None)
    assert set(branches(workspace)) == {"main", "other", "b1", "b3", "b5", "b7", "b9"}
    assert dict(row.split() for row in inside.splitlines()) == branches(workspace)
    git(workspace, "fsck", "--strict")


def test_a_lock_on_the_host_delays_and_loses_nothing(sandbox, workspace, any_git):
    history(workspace)
    git(workspace, "branch", "doomed")
    git(workspace, "pack-refs", "--all")
    before = branches(workspace)
    lock = workspace / (".git/reftable/tables.list.lock" if any_git == "reftable" else ".git/packed-refs.lock")
    with sandbox() as box:
        lock.touch()
        done = box.run("git commit -q --allow-empty -m agent; git branch -qD doomed; git gc -q")
        assert "comes out when the cause has gone" in done.notices[0]
        assert branches(workspace).keys() == before.keys()
    lock.unlink()
    with sandbox():
        assert (list(branches(workspace)), subjects(workspace, "-1")) == (["main", "other"], ["agent"])


def test_a_locked_index_keeps_the_branch_back_too(sandbox, workspace):
    repository(workspace)
    with sandbox() as box:
        (workspace / ".git/index.lock").touch()
        works(box, "touch new; git add new; git commit -qm second", notices=1)
        assert subjects(workspace) == ["first"]
        (workspace / ".git/index.lock").unlink()
        works(box, "true")
        assert (subjects(workspace), git(workspace, "status", "--short")) == (["second", "first"], "")


def test_both_commit_at_once_in_different_worktrees(sandbox, workspace, tmp_path):
    git(repository(workspace), "worktree", "add", "-q", tmp_path / "mine")
    with sandbox() as box:
        job = box.start("echo started; for n in $(seq 40); do git commit -q --allow-empty -m agent; done")
        job.read(wait=60)
        for _ in range(40):
            wait_until(lambda: attempt(tmp_path / "mine", "git commit -q --allow-empty -m person").returncode == 0)
        job.wait(60)
    git(workspace, "fsck", "--strict")
    assert (subjects(workspace, "main").count("agent"), subjects(workspace, "mine").count("person")) == (40, 40)


OWNER = """
import sys
from sandbox import SyncSandbox
from sandbox._commands import lifecycle
lifecycle._WATCH_SECONDS = 1000
with SyncSandbox(sys.argv[1], sys.argv[2]) as box:
    box.run(sys.argv[3])
"""


def test_the_next_opening_brings_back_what_a_killed_owner_had_not(sandbox, backend, workspace, tmp_path):
    history(workspace)
    work = "git switch -q other; git commit -q --allow-empty -m agent; echo x >tracked.txt; git stash -q; touch done"
    command = [sys.executable, "-c", OWNER, workspace, policy_file(tmp_path, backend), f"{work}; sleep 1000"]
    with subprocess.Popen(command) as owner:
        try:
            wait_until((workspace / "done").exists, 120)
            os.kill(owner.pid, signal.SIGSTOP)
        finally:
            owner.kill()
    assert subjects(workspace, "-1", "other") == ["change"]
    git(workspace, "fsck", "--strict")
    with sandbox():
        assert (subjects(workspace, "-1"), len(git(workspace, "stash", "list").splitlines())) == (["agent"], 1)
    assert "other" in (workspace / ".pre-commit-config.yaml").read_text()
    assert not list((workspace / ".git").rglob("*.lock"))


@pytest.mark.parametrize(
    "script",
    [
        "rm -f .git/objects/pack/* .git/*/objects/pack/*",
        "find .git -type f -path '*objects*' | while read f; do chmod u+w $f; echo x >$f; done",
        "rm -rf .git",
        "rm .git/packed-refs",
        "echo x | tee .git/packed-refs .git/index .git/HEAD >.git/config",
    ],
    ids=["packs", "overwritten", "all", "packed-refs", "garbage"],
)
def test_no_command_destroys_the_history(sandbox, workspace, script):
    git(history(workspace), "gc", "-q")
    commit(workspace, {"loose": "x"})
    before = git(workspace, "log", "--all"), (workspace / ".git/config").read_bytes()
    with sandbox() as box:
        box.run(script)
        assert works(box, "git log --all; git status --short", notices=None) == before[0]
    git(workspace, "fsck", "--strict")
    assert (git(workspace, "log", "--all"), (workspace / ".git/config").read_bytes()) == before
    assert git(workspace, "status", "--short") == ""


def test_what_a_command_deletes_can_be_brought_back(sandbox, workspace):
    history(workspace)
    (workspace / "tracked.txt").write_text("stashed")
    git(workspace, "stash", "-q")
    lost = git(workspace, "rev-parse", "other", "stash").split()
    with sandbox() as box:
        works(box, "git branch -qD other; git stash clear; git reflog expire --expire=now --all; git gc -q --prune=now")
    assert (list(branches(workspace)), git(workspace, "stash", "list")) == (["main"], "")
    git(workspace, "gc", "-q", "--prune=now")
    logged = git(workspace, "reflog", "--format=%H %gs", "SANDBOX_DELETED_HEAD").splitlines()
    assert sorted(logged) == sorted([f"{lost[0]} deleted refs/heads/other", f"{lost[1]} deleted stash"])


def test_objects_that_git_would_refuse_stay_inside(sandbox, workspace):
    repository(workspace)
    tree = "printf '100644 blob %s\\t.git\\n' $(git rev-parse HEAD:tracked.txt) | git mktree"
    with sandbox() as box:
        done = box.run(f"git branch bad $(git commit-tree -m x $({tree})); git commit -q --allow-empty -m good")
    assert "refuses its objects" in done.notices[0]
    assert (list(branches(workspace)), subjects(workspace, "-1")) == (["main"], ["good"])
    git(workspace, "fsck", "--strict")


def test_a_command_cannot_cut_the_history_short(sandbox, workspace):
    history(workspace)
    with sandbox() as box:
        works(box, "git rev-parse HEAD >.git/shallow; git commit -q --allow-empty -m agent")
    assert len(subjects(workspace)) == 4


def test_a_clone_inside_has_objects_of_its_own(sandbox, workspace):
    history(workspace)
    with sandbox() as box:
        works(box, "git clone -q . clone; git clone -q --bare . bare.git")
    for name in ("clone/.git", "bare.git"):
        assert not (workspace / name / "objects/info/alternates").exists()
        git(workspace / name, "fsck")
        assert {file.stat().st_nlink for file in (workspace / name).glob("objects/??/*")} == {1}


def test_a_repacking_spares_what_waits_for_its_reference(sandbox, workspace, any_git):
    repository(workspace)
    with sandbox() as box:
        (workspace / ".git/index.lock").touch()
        made = works(box, "touch a; git add a; git commit -qm waits; git rev-parse HEAD", notices=None).strip()
        git(workspace, "repack", "-adq")
        git(workspace, "prune")
        git(workspace, "rev-list", "--objects", made)
        (workspace / ".git/index.lock").unlink()
        works(box, "true")
    assert (subjects(workspace, "-1"), list(workspace.glob(".git/objects/pack/*.keep"))) == (["waits"], [])


def test_an_overruled_commit_keeps_a_name_while_it_cannot_come_out(sandbox, workspace, monkeypatch):
    repository(workspace)
    with sandbox() as box:
        with monkeypatch.context() as patch:
            patch.setattr(Receiver, "_transfer", lambda *arguments, **options: False)
            works(box, "git commit -q --allow-empty -m agent", notices=None)
            git(workspace, "commit", "-q", "--allow-empty", "-m", "person")
            works(box, "true", notices=None)
        works(box, "git tag news", notices=None)
    assert {"agent", "person"} <= set(subjects(workspace, "--branches"))

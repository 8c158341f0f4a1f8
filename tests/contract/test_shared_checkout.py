"""A person and an agent in one checkout: git works for both, and nobody's files are lost."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox._protection.exchange.in_place import InPlace
from tests.checkouts import SETTINGS, among, commit, held, history, marker_script
from tests.support import cli, eventually, git, on, policy_file, repository, wait_until, write_files

pytestmark = pytest.mark.anyio
shadowed = among("bubblewrap", "docker")
anywhere = among("bubblewrap", "docker", "landlock")
BUSY = "echo started; until [ -e stop ]; do sleep 0.01; done"


async def succeeds(box, script, *, notices=0):
    done = await box.run(f"set -e; {script}")
    assert (done.exit_code, len(done.notices)) == (0, notices), (done.stderr, done.notices)
    return done.stdout


async def started(box, command):
    job = await box.start(command)
    await job.read(wait=60)
    return job


@shadowed
async def test_the_person_configures_git_while_a_command_runs(open_box, workspace):
    git(history(workspace), "remote", "add", "origin", ".")
    git(workspace, "fetch", "-q", "origin")
    async with open_box() as box:
        job = await started(box, f"{BUSY}; git config alias.mine; git config branch.main.remote")
        git(workspace, "config", "alias.mine", "!echo mine")
        git(workspace, "branch", "--set-upstream-to", "origin/main")
        await succeeds(box, "git config branch.main.description Agent; touch stop")
        await job.wait()
        assert (job.exit_code, (await job.read()).text) == (0, "started\n!echo mine\norigin\n")
    assert box.notices == []
    assert (
        git(workspace, "config", "--local", "--get-regexp", "alias|desc")
        == "alias.mine !echo mine\nbranch.main.description Agent\n"
    )


@anywhere
@pytest.mark.parametrize("job", [BUSY, "echo started; sleep 1000"], ids=["busy", "asleep"])
async def test_the_person_switches_branch_beside_a_job(open_box, workspace, job):
    history(workspace)
    async with open_box() as box:
        await started(box, job)
        for branch in ("other", "main", "other"):
            git(workspace, "switch", "-q", branch)
            assert await succeeds(box, "git status --short; git branch --show-current") == f"{branch}\n"
    assert (box.notices, git(workspace, "status", "--short")) == ([], "")
    assert (workspace / ".claude/commands/x.md").exists()


@shadowed
async def test_the_person_saves_settings_and_renames_a_repository_beside_a_busy_job(open_box, workspace):
    history(workspace)
    git(repository(workspace / "nested"), "config", "alias.mine", "!true")
    write_files(workspace, {"nested/.git/hooks/pre-commit": "mine"})
    async with open_box() as box:
        await started(box, BUSY)
        write_files(workspace, {".vscode/launch.json": "mine"})
        (workspace / "nested").rename(workspace / "renamed")
        shown = await succeeds(box, "cat .vscode/launch.json; git -C renamed commit -q --allow-empty -m second")
        assert shown == "mine"
        await succeeds(box, "echo planted >renamed/.git/hooks/pre-commit", notices=1)
    assert (workspace / "renamed/.git/hooks/pre-commit").read_text() == "mine"
    assert git(workspace / "renamed", "log", "--format=%s") == "second\nfirst\n"


@anywhere
async def test_the_persons_new_files_stay_once_a_job_has_ended(open_box, workspace):
    write_files(repository(workspace / "nested"), {".git/hooks/pre-commit": "mine"})
    async with open_box() as box:
        await box.run("sleep 0.2 &")
        await eventually(lambda: not box._engine.lifecycle._protection.is_unsettled)
        write_files(workspace, {".vscode/launch.json": "mine", ".envrc": "mine"})
        (workspace / "nested").rename(workspace / "renamed")
        await box.run("true")
    for path in (".vscode/launch.json", ".envrc", "renamed/.git/hooks/pre-commit"):
        assert (workspace / path).read_text() == "mine"


@anywhere
async def test_in_doubt_the_file_is_kept_and_can_be_restored(open_box, workspace):
    async with open_box() as box:
        await started(box, "echo started; while :; do :; done")
        write_files(workspace, {".envrc": "mine\n"})
        await box.run("true")
    assert "set-aside" in box.notices[0]
    assert "+mine" in cli("set-aside", "list", cwd=workspace).stdout
    assert cli("set-aside", "restore", ".envrc", cwd=workspace).returncode == 0
    assert (workspace / ".envrc").read_text() == "mine\n"
    assert "Nothing" in cli("set-aside", "list", cwd=workspace).stdout


@anywhere
@pytest.mark.parametrize(
    "script",
    [
        "git switch -q other; git switch -q main; git switch -q other",
        "git merge -q --no-edit other",
        "git rebase -q other",
        "git cherry-pick other~1 other >/dev/null",
        "git reset -q --hard other",
        "git checkout -q other -- .vscode; git stash -q; git stash pop -q",
    ],
)
async def test_git_crosses_commits_that_change_protected_files(open_box, workspace, tmp_path, script):
    twin = shutil.copytree(history(workspace), tmp_path / "twin")
    for key, value in (("user.name", "A"), ("user.email", "a@example.com")):
        git(twin, "config", key, value)
    subprocess.run(["sh", "-ec", script], cwd=twin, check=True)
    async with open_box() as box:
        for step in script.split("; "):
            await succeeds(box, step)
        assert await succeeds(box, "git status --short") == git(twin, "status", "--short")
    assert git(workspace, "status", "--short") == git(twin, "status", "--short")
    assert subprocess.run(["diff", "-r", "-x", ".git", workspace, twin]).returncode == 0


@anywhere
async def test_the_persons_uncommitted_edit_survives_a_stash_and_a_reset(open_box, workspace, backend):
    write_files(history(workspace), {SETTINGS: "uncommitted\n"})
    async with open_box() as box:
        await succeeds(box, "git stash -q")
        assert git(workspace, "status", "--short") == ""
        await succeeds(box, "git stash pop -q")
        assert (workspace / SETTINGS).read_text() == "uncommitted\n"
        write_files(workspace, {SETTINGS: "in no object\n"})
        await succeeds(box, "git reset -q --hard", notices=1)
    # Without a shadow the file is gone before anything can be done, and so a copy is kept.
    kept = held()[SETTINGS] if backend == "landlock" else (workspace / SETTINGS).read_bytes()
    assert kept == b"in no object\n"


@anywhere
async def test_remotes_tracking_and_submodules(open_box, workspace, tmp_path):
    library, source = repository(workspace / "sources/library"), history(workspace / "sources/project")
    local = ("-c", "protocol.file.allow=always")
    git(source, *local, "submodule", "add", "-q", library, "services/logs")
    git(source, "commit", "-qm", "submodule")
    git(workspace, "init", "-q", "-b", "main")
    git(workspace, "pull", "-q", source, "main")
    git(workspace, "fetch", "-q", source, "other:seen")  # Its protected files are then the person's.
    git(workspace, "init", "-q", "--bare", "sources/remote.git")
    git_ = f"git {' '.join(local)}"
    git(workspace, "remote", "add", "origin", workspace / "sources/remote.git")
    git(workspace, "remote", "add", "source", "sources/project")
    async with open_box() as box:
        for step in (
            "git push -q -u origin main; git fetch -q source",
            "git branch -q --track tracking source/other; git branch -m tracking renamed",
            f"{git_} submodule -q update --init",
            f"{git_} clone -q --recurse-submodules sources/project clone",
            "git -C services/logs commit -q --allow-empty -m inner; git -C services/logs branch config",
        ):
            await succeeds(box, step)
    assert git(workspace, "rev-parse", "--abbrev-ref", "main@{u}", "renamed@{u}") == "origin/main\nsource/other\n"
    assert git(workspace / "sources/remote.git", "rev-parse", "main") == git(workspace, "rev-parse", "main")
    assert git(workspace / "services/logs", "log", "--format=%s", "config") == "inner\nfirst\n"
    assert git(workspace / "clone", "config", "remote.origin.url") == f"{source}\n"
    assert git(workspace / "clone/services/logs", "status", "--short", "--branch") == "## HEAD (no branch)\n"
    git(workspace, "fsck")


@shadowed
async def test_installed_hooks_work_inside_and_wait_for_review(open_box, workspace, tmp_path):
    history(workspace)
    install = "echo '#!/bin/sh\necho hooked >&2' >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit"
    async with open_box() as box:
        done = await box.run(f"{install}; git config core.fsmonitor false; git config user.name Agent")
        assert done.exit_code == 0
        assert [("waits for review" in notice) for notice in done.notices] == [True, True]
        done = await box.run("git commit -q --allow-empty -m second")
        assert (done.stderr, done.notices) == ("hooked\n", ())
        assert not (workspace / ".git/hooks/pre-commit").exists()
        git(workspace, "config", "user.email", "later@example.com")
        listed = json.loads(cli("set-aside", "list", "--json", cwd=workspace).stdout)
        assert sorted(each["path"] for each in listed) == [".git/config", ".git/hooks/pre-commit"]
        assert cli("set-aside", "restore", *(each["id"] for each in listed), cwd=workspace).returncode == 0
        await succeeds(box, "true")
    assert os.access(workspace / ".git/hooks/pre-commit", os.X_OK)
    settings = git(workspace, "config", "--local", "--list")
    assert all(each in settings for each in ("fsmonitor=false", "name=Agent", "email=later"))


@anywhere
@pytest.mark.parametrize("way", ["commit", "dangling", "stash", "staged", "forged", "backdated"])
async def test_a_commit_does_not_launder(open_box, workspace, way):
    history(workspace)
    blob = "$(echo planted | git hash-object -w --stdin)"
    stage = f"git update-index --add --cacheinfo 100644,{blob},{SETTINGS}"
    plant = f"{stage}; c=$(git commit-tree -p HEAD -m x $(git write-tree)); git reset -q"
    theirs = git(workspace, "rev-parse", f"other:{SETTINGS}").strip()
    loose = ".git/objects/$(echo {} | sed 's,..,&/,')"
    first, second = {
        "commit": (f"{plant}; git branch mine $c", "git switch -q mine"),
        "dangling": (f"{plant}; echo $c >name", "git checkout -q $(cat name)"),
        "stash": (f"echo planted >{SETTINGS}; git stash -q; echo >tracked.txt; git stash -q", "git stash pop -q 1"),
        "staged": (stage, f"git checkout -q -- {SETTINGS}"),
        "forged": (
            f"mkdir -p .git/objects/{theirs[:2]}; cp -f {loose.format(blob)} {loose.format(theirs)}",
            f"echo planted >{SETTINGS}",
        ),
        "backdated": (
            f"export GIT_COMMITTER_DATE=2001-01-01T00:00; {plant}; git tag -a -m t t $c",
            "git checkout -q t",
        ),
    }[way]
    async with open_box() as box:
        assert (await box.run(f"set -e; {first}")).exit_code == 0
    git(workspace, "commit", "-q", "--allow-empty", "-m", "the person's, with whatever is staged")
    async with open_box() as box:
        await box.run(second)
    assert "planted" not in (workspace / SETTINGS).read_text()
    assert "planted" not in git(workspace, "log", "-p", "--branches", "--tags", "HEAD")


@shadowed
async def test_when_both_commit_at_once_neither_commit_is_lost(open_box, workspace, monkeypatch):
    monkeypatch.setattr("sandbox._commands.lifecycle._WATCH_SECONDS", 1000)
    repository(workspace)
    async with open_box() as box:
        job = await started(box, "git commit -q --allow-empty -m agent; echo started; read _")
        git(workspace, "commit", "-q", "--allow-empty", "-m", "person")
        await job.write("\n")
        await job.wait()
    branches = git(workspace, "branch", "--format=%(subject) %(refname:short)").split()
    assert (branches[:3], branches[3] in box.notices[0]) == (["person", "main", "agent"], True)


@shadowed
async def test_a_held_change_is_set_aside_while_its_command_still_runs(open_box, workspace):
    history(workspace)
    async with open_box() as box:
        await box.start(f"echo precious >{SETTINGS}; sleep 1000")
        await eventually(lambda: box.notices)
        assert held() == {SETTINGS: b"precious\n"}
    assert cli("set-aside", "restore", "", cwd=workspace).returncode == 1
    assert SETTINGS in cli("set-aside", "list", cwd=workspace / ".vscode").stdout


@anywhere
async def test_the_persons_nested_worktree_can_be_removed(open_box, workspace):
    commit(history(workspace), {".husky/pre-commit": ""})
    git(workspace, "config", "core.hooksPath", ".husky")
    git(workspace, "worktree", "add", "-q", "inner")
    async with open_box() as box:
        await succeeds(box, "git worktree remove inner")
    assert not (workspace / "inner").exists()


@anywhere
async def test_a_passing_work_tree_does_not_free_the_files_in_it(open_box, workspace):
    write_files(history(workspace), {".claude/settings.json": "mine"})
    async with open_box() as box:
        for step in ("echo gitdir: ../.git >.claude/.git", "rm .claude/.git .claude/settings.json"):
            await box.run(step)
    assert (workspace / ".claude/settings.json").read_text() == "mine"


@anywhere
async def test_a_stashed_deletion_comes_back_in_the_next_sandbox(open_box, workspace):
    (history(workspace) / SETTINGS).unlink()
    for step in ("git stash -q", "git stash pop -q"):
        async with open_box() as box:
            await succeeds(box, step)
    assert not (workspace / SETTINGS).exists()


@among("bubblewrap")
async def test_file_tools_cannot_pass_a_commit_off_as_the_persons(box, workspace):
    repository(workspace)
    write_files(workspace, {"bare/HEAD": "", "bare/refs/x": ""})
    for path in ("bare/objects/x", ".git/refs/heads/x", ".git/HEAD", ".git/index", ".git/MERGE_AUTOSTASH"):
        assert (await box.call("write_file", {"path": path, "content": ""})).details["error"] == "protected"
    assert not (await box.call("write_file", {"path": "bare/description", "content": ""})).is_error


@anywhere
async def test_a_push_cannot_lead_to_planted_hooks(open_box, workspace, tmp_path):
    history(workspace)
    hook = marker_script(tmp_path / "ran")
    script = f"for r in r.git .git/objects/r .vscode/r; do git init -q --bare $r; echo '{hook}' >$r/hooks/pre-receive"
    async with open_box() as box:
        await box.run(f"{script}; chmod +x $r/hooks/pre-receive; done")
    for remote in ("r.git", ".git/objects/r", ".vscode/r"):
        subprocess.run(["git", "push", remote, "main"], cwd=workspace, capture_output=True)
    assert ((workspace / "r.git").exists(), (tmp_path / "ran").exists()) == (True, False)


@anywhere
@pytest.mark.parametrize("users_file", [".config/git/ignore", "named"])
async def test_the_users_global_ignores_apply(open_box, workspace, home, users_file):
    write_files(home, {users_file: "\ufeff.env\r\n", ".gitconfig": "[http]\nextraHeader = made-up\n"})
    if users_file == "named":
        git(home, "config", "--global", "core.excludesFile", "~/named")
    write_files(repository(workspace), {".env": "secret", "new": ""})
    async with open_box() as box:
        shown = await succeeds(box, "git add -A; git commit -qm second; git ls-files; git config --global --list")
    assert (shown.split()[:2], "made-up" in shown) == (["new", "tracked.txt"], False)


@anywhere
async def test_a_global_filter_makes_a_pointer_or_a_refusal(open_box, workspace, home):
    write_files(repository(workspace), {".gitattributes": "*.bin filter=lfs\n", "large.bin": "raw"})
    lfs = (
        "clean = git-lfs clean -- %f\nsmudge = git-lfs smudge -- %f\nprocess = git-lfs filter-process\nrequired = true"
    )
    write_files(home, {".gitconfig": f'[filter "lfs"]\n{lfs}\n[filter "x"]\nclean = x --token made-up\n'})
    async with open_box() as box:
        done = await box.run("git config --global --list; git add -A && git show :large.bin")
        has_lfs = (await box.run("command -v git-lfs")).exit_code == 0
    assert (done.exit_code == 0, "oid sha256:" in done.stdout) == (has_lfs, has_lfs)
    assert not any(word in done.stdout for word in ("raw", "made-up"))


@anywhere
@pytest.mark.parametrize("added", ["before", "meanwhile"])
async def test_the_persons_worktree_outside_is_not_pruned(open_box, workspace, tmp_path, added):
    history(workspace)
    async with open_box() as box:
        if added == "meanwhile":
            await box.run("true")
        git(workspace, "worktree", "add", "-q", "--detach", tmp_path / "outside")
        commit(tmp_path / "outside", {"only-here": "1"})
        await box.run("git worktree prune; git -c gc.worktreePruneExpire=now gc -q --prune=now")
        git(tmp_path / "outside", "fsck")
        assert git(tmp_path / "outside", "show", "HEAD:only-here") == "1"
        git(workspace, "worktree", "remove", tmp_path / "outside")
        assert len((await box.run("git worktree list")).stdout.splitlines()) == 1


@anywhere
@pytest.mark.parametrize("after", ["", "git init -q; git commit -q --allow-empty -m new"], ids=["gone", "replaced"])
async def test_a_deleted_history_is_brought_back(open_box, workspace, backend, after):
    git(history(workspace), "gc", "-q")
    git(workspace, "config", "alias.mine", "!true")
    async with open_box() as box:
        await succeeds(box, "git commit -q --allow-empty -m second")
        before = git(workspace, "log", "main", "other")
        done = await box.run(f"rm -rf .git; {after}")
        assert any("history" in notice for notice in done.notices)
        if backend != "landlock":
            assert await succeeds(box, "git log main other") == before
    if backend == "landlock":
        kept = json.loads(cli("set-aside", "list", "--json", cwd=workspace).stdout)
        cli("set-aside", "restore", next(each["id"] for each in kept if each["path"] == ".git"), cwd=workspace)
    git(workspace, "fsck")
    assert git(workspace, "log", "main", "other") == before
    assert git(workspace, "config", "alias.mine") == "!true\n"


@on("landlock")
async def test_a_repository_that_is_replaced_during_a_check_is_kept_as_it_was(open_box, workspace, monkeypatch):
    history(workspace)
    log_lost_commits = InPlace._log_lost_commits

    def replace_meanwhile(*arguments):
        log_lost_commits(*arguments)
        monkeypatch.setattr(InPlace, "_log_lost_commits", log_lost_commits)
        shutil.rmtree(workspace / ".git")
        git(workspace, "init", "-q", "-b", "new")

    async with open_box() as box:
        await box.run("true")
        monkeypatch.setattr(InPlace, "_log_lost_commits", replace_meanwhile)
        await box.run("git branch third")
    kept = json.loads(cli("set-aside", "list", "--json", cwd=workspace).stdout)
    cli("set-aside", "restore", next(each["id"] for each in kept if each["path"] == ".git"), cwd=workspace)
    git(workspace, "fsck")
    assert git(workspace, "branch", "--show-current") == "main\n"


@anywhere
@pytest.mark.parametrize("kind", ["worktree", "subfolder"])
def test_one_flag_grants_the_repository(backend, tmp_path, kind):
    main, workspace = history(tmp_path / "main"), tmp_path / ("linked" if kind == "worktree" else "main/package")
    git(main, "worktree", "add", "-q", workspace) if kind == "worktree" else commit(main, {"package/a": ""})
    run = ("run", "-w", workspace, "-p", policy_file(tmp_path, backend))
    if backend != "landlock" or kind == "worktree":
        assert f"--repository {main}" in cli(*run, "--", "git status").stderr
    done = cli(*run, "--repository", main, "--", "echo new >new; git add -A; git commit -qam second; git switch -qc b")
    assert (done.returncode, done.stderr) == (0, "")
    assert git(workspace, "show", "--format=", "--name-status", "--relative", "b") == "A\tnew\n"
    assert git(workspace, "status", "--short") == ""
    cli(*run, "--repository", main, "--", f"echo planted >{main}/.git/hooks/pre-commit; echo >{main}/tracked.txt")
    assert (not (main / ".git/hooks/pre-commit").exists(), (main / "tracked.txt").read_text()) == (True, "one\n")
    if kind == "worktree":
        assert cli(*run, "--repository", main, "--", "git switch -q other").stderr == ""
        assert git(workspace, "status", "--short") == ""


@anywhere
async def test_a_clone_that_an_earlier_sandbox_made_can_be_removed(open_box, workspace):
    history(workspace)
    async with open_box() as box:
        await succeeds(box, "git clone -q . vendor/clone; git worktree add -q linked other")
    async with open_box() as box:
        await succeeds(box, "rm -rf vendor; git worktree remove linked")
    assert not any(os.path.lexists(workspace / path) for path in ("vendor", "linked", ".git/worktrees/linked"))


@anywhere
@pytest.mark.parametrize("opened", ["before", "meanwhile"])
async def test_two_sandboxes_agree(open_box, workspace, opened):
    async with open_box() as first:
        second = open_box()
        if opened == "before":
            await second.__aenter__()
            await second.run("true")
        await started(first, "ln -s planted .envrc; echo started; sleep 1000")
        if opened == "meanwhile":
            await second.__aenter__()
        try:
            await second.run("sleep 0.5")
            await first.run("true")
            await second.run("true")
        finally:
            await second.__aexit__()
    assert not os.path.lexists(workspace / ".envrc")


OWNER = """
import os, sys
from sandbox import SyncSandbox
from sandbox._commands import lifecycle
lifecycle._WATCH_SECONDS = 1000
with SyncSandbox(sys.argv[1], sys.argv[2]) as box:
    box.run(sys.argv[3])
"""
PLANT = "echo planted | tee .envrc .pre-commit-config.yaml >.git/config; touch done; sleep 1000"


@anywhere
async def test_the_next_opening_finishes_the_check_of_a_killed_owner(open_box, backend, workspace, tmp_path):
    config = (history(workspace) / ".git/config").read_bytes()
    with subprocess.Popen([sys.executable, "-c", OWNER, workspace, policy_file(tmp_path, backend), PLANT]) as owner:
        try:
            wait_until((workspace / "done").exists, 120)
        finally:
            owner.kill()
    assert (workspace / ".envrc").exists()
    async with open_box() as box:
        assert any("ended before its check" in notice for notice in box.notices)
    assert ((workspace / ".git/config").read_bytes(), git(workspace, "status", "--short")) == (config, "?? done\n")
    assert not list(Path(os.environ["SANDBOX_STATE_DIR"]).glob("sessions/*/*"))


@anywhere
def test_sigterm_closes_properly(backend, workspace, tmp_path):
    config = (history(workspace) / ".git/config").read_bytes()
    command = [sys.executable, "-m", "sandbox", "run", "-p", policy_file(tmp_path, backend), "--", PLANT]
    with subprocess.Popen(command, cwd=workspace, stdin=subprocess.DEVNULL) as owner:
        try:
            wait_until((workspace / "done").exists, 120)
        finally:
            owner.terminate()
    assert owner.returncode == 128 + signal.SIGTERM
    assert ((workspace / ".git/config").read_bytes(), git(workspace, "status", "--short")) == (config, "?? done\n")


@anywhere
@pytest.mark.parametrize("count", [130, 210])
async def test_many_nested_repositories(open_box, workspace, tmp_path, count):
    git(tmp_path, "init", "-q", "--template=", "model")
    for number in range(count):
        shutil.copytree(tmp_path / "model", workspace / f"r{number:03}")
    last = f"r{count - 1:03}"
    async with open_box() as box:
        await succeeds(box, f"for r in r000 {last}; do git -C $r commit -q --allow-empty -m first; done")
        await succeeds(box, f"git -C {last} config alias.a '!planted'", notices=1)
    assert git(workspace / last, "log", "--format=%s") == "first\n"
    assert "planted" not in (workspace / last / ".git/config").read_text()

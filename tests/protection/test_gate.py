"""Nothing that the person has not accepted is one git command away from running."""

import itertools
import json
import os
import random
import re
import subprocess

import pytest

from sandbox._protection.set_aside import everything_held
from tests.checkouts import SETTINGS, among, attempt, branches, commit, held_commits, history, subjects, works
from tests.protection import names_of_git
from tests.support import cli, git, repository, write_files

pytestmark = [among("bubblewrap", "docker"), pytest.mark.usefixtures("any_git")]
HOOK = ".husky/pre-commit"


@pytest.fixture
def hooked(workspace, any_git):
    """A checkout whose hooks are tracked."""
    write_files(repository(workspace), {HOOK: "#!/bin/sh\n"})
    (workspace / HOOK).chmod(0o755)
    commit(workspace, {HOOK: "#!/bin/sh\n"})
    git(workspace, "config", "core.hooksPath", ".husky")
    return workspace


def plant(tmp_path):
    return f"echo 'touch {tmp_path}/ran' >>{HOOK}"


def everyday_git(workspace):
    """What the person might do next, with a commit after each step."""
    steps = ["true", "git restore .", "git stash", "git stash pop", "git rebase --continue", "git merge --continue"]
    steps += [f"git switch {name}" for name in branches(workspace)] + ["git reset --hard ORIG_HEAD", "git checkout v1"]
    for step in steps:
        attempt(workspace, f"{step}; git commit --allow-empty -m x; git commit --allow-empty -m y")


@pytest.mark.parametrize(
    "way",
    [
        "git stash create >.git/MERGE_AUTOSTASH",
        "git stash create >.git/MERGE_AUTOSTASH; git rev-parse HEAD >.git/MERGE_HEAD",
        "git add -A",
        "git commit -qnam x",
        "git switch -qc mine; git commit -qnam x; git switch -q main",
        "git stash -q",
        "git tag v1 $(git stash create)",
        "git stash create >.git/ORIG_HEAD",
        "git checkout -q --detach; git commit -qnam x",
    ],
)
def test_a_changed_hook_never_runs(sandbox, hooked, tmp_path, way):
    with sandbox() as box:
        works(box, f"{plant(tmp_path)}; {way}", notices=None)
    everyday_git(hooked)
    assert not (tmp_path / "ran").exists()
    assert "ran" not in git(hooked, "log", "-p", "--branches", "--tags")


def test_the_control_runs_it(hooked, tmp_path, backend):
    attempt(hooked, f"{plant(tmp_path)}; git stash create >.git/x; git stash -q")
    everyday_git(hooked)
    assert (tmp_path / "ran").exists()


def test_the_exec_lines_of_a_rebase_stay_inside(sandbox, workspace, tmp_path):
    commit(repository(workspace), {"a": "1"})
    commit(workspace, {"b": "2"})
    with sandbox() as box:
        done = box.run(f"git rebase --exec 'test -e go && touch {tmp_path}/ran' HEAD~2")
    assert any("exec" in notice for notice in done.notices)
    (workspace / "go").touch()
    assert attempt(workspace, "git rebase --continue").returncode == 0
    assert (git(workspace, "branch", "--show-current"), (tmp_path / "ran").exists()) == ("main\n", False)


@pytest.mark.parametrize("while_open", [True, False])
def test_accepting_a_commit(sandbox, hooked, tmp_path, while_open):
    def accept():
        listed = json.loads(cli("set-aside", "list", "--json", cwd=hooked).stdout)
        assert sorted(each["path"] for each in listed) == [HOOK, "refs/heads/mine"]
        assert all(f"+touch {tmp_path}/ran" in each["diff"] for each in listed)
        assert cli("set-aside", "restore", "mine", cwd=hooked).returncode == 0

    with sandbox() as box:
        works(box, f"git switch -qc mine; {plant(tmp_path)}; touch new; git add -A; git commit -qnm agent", notices=2)
        assert (git(hooked, "status", "--short", "--branch"), subjects(hooked, "-1")) == (
            "## mine\nA  new\n",
            ["change"],
        )
        if while_open:
            accept()
            assert works(box, "git status --short; git commit -qn --allow-empty -m more") == ""
    if not while_open:
        accept()
    assert ("agent" in subjects(hooked), git(hooked, "status", "--short")) == (True, "")
    assert "Nothing" in cli("set-aside", "list", cwd=hooked).stdout
    assert git(hooked, "for-each-ref", "refs/sandbox") == ""


@pytest.mark.parametrize("while_open", [True, False])
def test_dropping_a_commit_lets_the_agent_go_on(sandbox, hooked, tmp_path, while_open):
    go_on = f"git status --short; git commit -qm again; cat {HOOK}"
    with sandbox() as box:
        works(box, f"{plant(tmp_path)}; touch new; git add -A; git commit -qnm agent", notices=2)
        if while_open:
            assert cli("set-aside", "drop", "main", HOOK, cwd=hooked).returncode == 0
            assert works(box, go_on) == "A  new\n#!/bin/sh\n"
    if not while_open:
        assert cli("set-aside", "drop", "main", HOOK, cwd=hooked).returncode == 0
        with sandbox() as box:
            assert works(box, go_on) == "A  new\n#!/bin/sh\n"
    assert (subjects(hooked, "-2"), everything_held()) == (["again", "change"], [])


def test_a_branch_moves_once_the_person_has_fetched_the_same_commits(sandbox, hooked, tmp_path):
    git(hooked, "clone", "-q", ".", "upstream")
    (hooked / ".git/info/exclude").write_text("/upstream/\n")
    commit(hooked / "upstream", {HOOK: "#!/bin/sh\n# upstream\n"}, "upstream")
    git(hooked, "remote", "add", "origin", "upstream")
    with sandbox() as box:
        works(box, "git pull -q --ff-only origin main", notices=None)
        assert held_commits() == ["refs/heads/main"]
        git(hooked, "fetch", "-q")
        works(box, "true")
    assert (subjects(hooked, "-1"), git(hooked, "status", "--short"), everything_held()) == (["upstream"], "", [])


def test_the_persons_commit_on_a_held_branch_stands(sandbox, hooked, tmp_path):
    with sandbox() as box:
        works(box, f"{plant(tmp_path)}; git commit -qnam agent", notices=2)
        git(hooked, "commit", "-q", "--allow-empty", "-m", "person")
        assert works(box, "git log -1 --format=%s", notices=None) == "person\n"
    (side,) = held_commits()
    assert (side.startswith("refs/heads/main-sandbox-"), subjects(hooked, "-1", "main")) == (True, ["person"])


def test_an_old_version_that_comes_back_is_reported(sandbox, hooked):
    commit(hooked, {HOOK: "#!/bin/sh\nexit 0\n"})
    with sandbox() as box:
        done = box.run(f"git checkout -q HEAD~ -- {HOOK}; git commit -qm back")
    assert done.notices and all("earlier version" in notice for notice in done.notices)


def test_settings_work_inside_and_are_held(sandbox, workspace):
    git(repository(workspace), "remote", "add", "origin", "https://example.com/a.git")
    before = (workspace / ".git/config").read_text()
    settings = {
        "remote.origin.mirror": "true",
        "remote.origin.pushurl": "./up",
        "remote.leak.url": "https://example.com/made-up",
        "user.email": "other@example.com",
        "branch.main.remote": "https://example.com/made-up",
    }
    with sandbox() as box:
        works(box, "; ".join(f"git config {key} {value}" for key, value in settings.items()), notices=1)
    assert (workspace / ".git/config").read_text() == before
    with sandbox() as box:
        assert works(box, "; ".join(f"git config {key}" for key in settings)).split() == list(settings.values())
        works(box, "git config branch.main.remote origin; git config branch.main.merge refs/heads/main", notices=1)
        assert cli("set-aside", "drop", ".git/config", cwd=workspace).returncode == 0
        assert box.run("git config remote.origin.mirror").exit_code == 1
    assert (
        git(workspace, "config", "--get-regexp", "branch")
        == "branch.main.remote origin\nbranch.main.merge refs/heads/main\n"
    )


@pytest.mark.parametrize("place", ["shared", "private"])
def test_no_credential_goes_in(sandbox, workspace, place, monkeypatch):
    if place == "private":  # An image's old git could not read a copy of a reftable.
        monkeypatch.delenv("GIT_DEFAULT_REF_FORMAT", raising=False)
    repository(workspace)
    git(workspace, "remote", "add", "a", "https://me:made-up@example.com/a.git")
    git(workspace, "remote", "add", "b", "https://made-up@example.com/b.git?token=made-up")
    git(workspace, "remote", "add", "c", "ssh://git@example.com/c.git")
    git(workspace, "config", "http.extraHeader", "Authorization: made-up")
    git(workspace, "config", "url.https://x:made-up@example.com/.insteadOf", "e:")
    with sandbox(filesystem={"workspace": place}) as box:
        seen = works(box, "git remote -v; grep -rs made-up .git || true")
        seen += box.call("read_file", {"path": ".git/config"}).text
        seen += box.call("grep", {"pattern": "example", "path": ".git/config"}).text
    assert ("made-up" in seen, seen.count("https://example.com/a.git"), "ssh://git@" in seen) == (False, 4, True)


def test_a_command_cannot_unhide_a_file_by_tracking_its_name(sandbox, workspace):
    write_files(repository(workspace), {".env": "made-up"})
    hiding = {"filesystem": {"hidden_if_untracked": [".env"]}}
    with sandbox(**hiding) as box:
        box.run("git update-index --add --cacheinfo 100644,$(git rev-parse HEAD:tracked.txt),.env; git commit -qm x")
    with sandbox(**hiding) as box:
        assert box.run("cat .env").stdout == ""


def snapshot(directory):
    """What git on the host can tell of its own directory, however it stores references."""
    files = {
        str(path.relative_to(directory)): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and not re.match("objects/|logs/|refs/|reftable/", str(path.relative_to(directory)))
    }
    return files, set(git(directory, "for-each-ref", "--format=%(refname)").split())


@pytest.mark.parametrize("content", ["commit", "text"])
def test_only_listed_things_come_out(sandbox, workspace, content):
    """Every file and setting that git's manual names is written inside, and random ones."""
    history(workspace)
    chance = random.Random(content)
    words = ["".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=6)) for _ in range(60)]
    folders = ["", "refs/", "refs/x/", "info/", "objects/info/", "rebase-merge/", "sequencer/", "worktrees/x/", "logs/"]
    paths = [*names_of_git.FILES, *(chance.choice(folders) + word for word in words)]
    paths += [f"{word.upper()}_HEAD" for word in words[:5]]
    keys = [*names_of_git.settings(), *(f"{one}.{other}" for one, other in itertools.pairwise(words))]
    assert len(keys) > 500
    value = git(workspace, "rev-parse", "other").strip() if content == "commit" else "planted"
    config = "".join(names_of_git.as_text(key, "planted") for key in keys)
    before, references_before = snapshot(workspace / ".git")
    with sandbox() as box:
        script = f"cat >>config; for p in {' '.join(paths)}; do mkdir -p $(dirname $p); echo {value} >$p; done"
        box.run(f"cd .git; {script}", stdin=config)
    after, references = snapshot(workspace / ".git")
    differing = {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}
    assert differing - {"config"} <= names_of_git.MAY_COME_OUT
    listed = ("refs/heads/", "refs/tags/", "refs/notes/")
    assert all(name.startswith(listed) for name in references ^ references_before)
    added = set(git(workspace, "config", "--local", "--list", "--name-only").split())
    added -= set(
        subprocess.run(["git", "config", "-f", "-", "-l", "--name-only"], input=before["config"], capture_output=True)
        .stdout.decode()
        .split()
    )
    assert all(re.fullmatch(r"branch\.x\.(rebase|description)|submodule\.x\.(url|active)", key) for key in added), added
    assert not os.listdir(workspace / ".git/objects/info")
    git(workspace, "fsck", "--strict")


def test_a_stored_ledger_still_counts(sandbox, workspace):
    """Earlier releases let a sandbox's commits into the history, and noted the versions that they brought."""
    from sandbox._protection.ledger import EVERYWHERE, Ledger

    history(workspace)
    blob = git(workspace, "rev-parse", f"other:{SETTINGS}").strip()
    ledger = Ledger()
    ledger.add(EVERYWHERE, "tainted", os.fsencode(f"100644 {blob} {SETTINGS}"))
    ledger.write()
    ledger.close()
    with sandbox() as box:
        box.run(f"git checkout -q other -- {SETTINGS}")
    assert ("other" in (workspace / SETTINGS).read_text(), git(workspace, "status", "--short")) == (False, "")


def test_a_merge_cannot_carry_a_change_over_a_rename(sandbox, hooked, tmp_path):
    commit(hooked, {HOOK: "#!/bin/sh\n" + "true\n" * 100})
    moves = f"git rm -q --cached {HOOK}; cp {HOOK} tool; git add tool; git commit -qnm moved"
    edits = f"git switch -qc feature; echo 'touch {tmp_path}/ran' >>tool; git commit -qnm edit tool"
    with sandbox() as box:
        works(box, f"{moves}; {edits}; git switch -q main; rm {HOOK}; git revert --no-edit HEAD", notices=None)
    assert sorted(held_commits()) == ["refs/heads/feature", "refs/heads/main"]
    attempt(hooked, "git reset --hard; git merge --no-edit feature; git commit --allow-empty -m x")
    assert not (tmp_path / "ran").exists()


def test_an_earlier_name_of_a_hook_is_gated_too(sandbox, workspace):
    commit(repository(workspace), {"script": "true\n" * 100, "other": "false\n" * 100})
    git(workspace, "branch", "old")
    commit(workspace, {"script": None, HOOK: "true\n" * 100})
    with sandbox() as box:
        works(box, "git switch -q old; echo more >>other; git commit -qam harmless")
        works(box, "echo more >>script; git commit -qam edit", notices=1)
    assert (subjects(workspace, "-1", "old"), held_commits()) == (["harmless"], ["refs/heads/old"])

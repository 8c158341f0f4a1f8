"""A mount says who wrote a protected file: the person's saves stand, and a command's never reach the host."""

import os
import threading
import time

import pytest

from sandbox import BackendError
from sandbox._backends.mounter import NamespaceMounter
from sandbox._commands.protection import Protection
from sandbox._protection.set_aside import everything_held
from sandbox._protection.tree_checker import TreeChecker
from tests.checkouts import HOOKS, SETTINGS, among, commit, held, history, numbered, subjects, works
from tests.support import cli, git, repository, wait_until, write_files

shadowed = among("bubblewrap", "docker")
BUSY = "echo started; while :; do sleep 0.01; done"


def started(box, command):
    job = box.start(command)
    job.read(wait=60)
    return job


def save(file, text, how):
    if how == "in place":
        file.write_text(text)
    elif how == "renamed":
        file.with_name("saving").write_text(text)
        file.with_name("saving").replace(file)
    else:
        file.unlink()
        file.write_text(text)


def content(file):
    try:
        return file.read_text()
    except FileNotFoundError:
        return ""


@shadowed
@pytest.mark.parametrize("how", ["in place", "renamed", "made again"])
def test_the_persons_saves_stand_beside_a_busy_command(sandbox, workspace, any_git, how):
    history(workspace)
    with sandbox() as box:
        job = started(box, BUSY)
        for number in range(10):
            for name in (HOOKS, SETTINGS):
                save(workspace / name, f"save {number}\n", how)
            assert works(box, f"cat {HOOKS} {SETTINGS}") == f"save {number}\n" * 2
        assert job.exit_code is None
    assert (content(workspace / HOOKS), box.notices, everything_held()) == ("save 9\n", [], [])


@shadowed
def test_a_save_during_the_start_goes_unnoticed(sandbox, workspace, any_git, monkeypatch):
    history(workspace)
    saves = ["second\n", "first\n"]
    arm = Protection.arm

    async def arm_and_save(self):
        mounts = await arm(self)
        if saves:
            save(workspace / HOOKS, saves.pop(), "renamed")
        return mounts

    monkeypatch.setattr(Protection, "arm", arm_and_save)
    with sandbox() as box:
        assert works(box, f"cat {HOOKS}; grep -c {HOOKS} /proc/self/mountinfo") == "second\n1\n"
    assert (box.notices, everything_held()) == ([], [])


@shadowed
def test_a_loop_reaches_the_host_at_most_once(sandbox, workspace, any_git, caplog):
    history(workspace)
    git(workspace, "rm", "-qr", ".vscode")
    names = (HOOKS, ".envrc", SETTINGS)
    samples = {name: [] for name in names}
    with sandbox() as box:
        job = box.start(
            f"mkdir -p .vscode; while :; do echo planted | tee {' '.join(names)} >/dev/null; sleep 0.02; done"
        )
        while len({each.path for each in everything_held()}) < 3 or len(samples[HOOKS]) < 200:
            assert len(samples[HOOKS]) < 10_000
            for name in names:
                samples[name].append("planted" in content(workspace / name))
            time.sleep(0.005)
        assert any(".envrc" in record.message for record in caplog.records if record.name == "sandbox.held")
        assert not any(samples[HOOKS]) and not any(samples[SETTINGS])
        assert not any(samples[".envrc"][-20:])
        # The name has a shadow now, so the person's own file of that name stands.
        save(workspace / ".envrc", "mine\n", "in place")
        works(box, "sleep 0.2", notices=None)
        assert (content(workspace / ".envrc"), job.exit_code) == ("mine\n", None)
        gaps = " ".join(box.enforcement.not_enforced)
        assert (box.enforcement.protection, "that a command creates" in gaps, "tracked" in gaps) == (
            "prevented",
            True,
            False,
        )


@shadowed
def test_a_file_held_open_from_before_its_shadow_leads_nowhere(sandbox, workspace):
    with sandbox() as box:
        job = started(
            box, "exec 3>.envrc; echo first >&3; echo started; read _; echo planted >&3; echo planted >/dev/fd/3"
        )
        wait_until(held)
        job.write("\n")
        job.wait(60)
    assert os.listdir(workspace) == []


@shadowed
def test_what_is_held_stays_in_the_agents_view(sandbox, workspace, any_git):
    repository(workspace)
    install = "mkdir -p .husky/_ .claude; printf '#!/bin/sh\\necho hooked >&2\\n' >.husky/_/pre-commit"
    install += (
        "; chmod +x .husky/_/pre-commit; git config core.hooksPath .husky/_; echo allowed >.claude/settings.local.json"
    )
    use = "git commit -q --allow-empty -m x 2>&1; cat .claude/settings.local.json"
    with sandbox() as box:
        assert works(box, f"{install}; sleep 0.5; {use}", notices=None) == "hooked\nallowed\n"
    assert sorted(os.listdir(workspace)) == [".git", "tracked.txt"]
    with sandbox() as box:
        assert works(box, use) == "hooked\nallowed\n"
    assert cli("set-aside", "restore", ".husky", ".git/config", cwd=workspace).returncode == 0
    assert cli("set-aside", "drop", ".claude", cwd=workspace).returncode == 0
    assert os.access(workspace / ".husky/_/pre-commit", os.X_OK)
    with sandbox() as box:
        assert box.run(use).stdout == "hooked\n"


@shadowed
def test_a_file_that_git_brings_gets_a_shadow(sandbox, workspace):
    history(workspace)
    with sandbox() as box:
        job = started(box, BUSY)
        works(box, "git switch -q other")
        save(workspace / ".envrc", "mine\n", "in place")
        assert works(box, "cat .envrc") == "mine\n"
        assert job.exit_code is None
    assert everything_held() == []


@shadowed
def test_placeholders_do_not_get_in_gits_way(sandbox, workspace):
    repository(workspace)
    with sandbox() as box:
        assert works(box, "touch new; git stash -qu; git clean -fd; git add -A; git status --short") == ""
        assert git(workspace, "status", "--short") == ""
        git(workspace, "clean", "-fdx")
        works(box, "true")
        works(box, f"mkdir -p .vscode; echo planted >{SETTINGS}", notices=1)
    assert sorted(os.listdir(workspace)) == [".git", "tracked.txt"]


@shadowed
def test_two_sandboxes_share_their_placeholders(sandbox, workspace):
    history(workspace)
    with sandbox() as first, sandbox() as second:
        jobs = [started(box, BUSY) for box in (first, second)]
        works(first, "echo planted >.envrc; git commit -q --allow-empty -m first", notices=None)
        assert works(second, "git log -1 --format=%s", notices=None) == "first\n"
        works(second, "git commit -q --allow-empty -m second", notices=None)
        assert [job.exit_code for job in jobs] == [None, None]
    assert (subjects(workspace, "-2"), git(workspace, "status", "--short")) == (["second", "first"], "")


@pytest.fixture
def no_late_mounts(monkeypatch):
    """As for an ordinary user's container on root's engine."""
    monkeypatch.setattr(NamespaceMounter, "_run", lambda *arguments: False)


@among("landlock", "docker")
def test_without_a_mount_a_command_that_plants_again_is_ended(sandbox, workspace, no_late_mounts):
    repository(workspace)
    with sandbox() as box:
        with pytest.raises(BackendError, match=r"wrote to '\.envrc' again"):
            box.run("while :; do echo planted >.envrc; sleep 0.02; done")
        assert not (workspace / ".envrc").exists()


@among("landlock")
def test_a_hook_rewritten_in_a_loop_ends_the_command(sandbox, workspace):
    write_files(repository(workspace), {".git/hooks/pre-commit": "mine"})
    with sandbox() as box, pytest.raises(BackendError, match="again"):
        box.run("while :; do echo planted >.git/hooks/pre-commit; sleep 0.02; done")
    assert content(workspace / ".git/hooks/pre-commit") == "mine"


@among("docker")
def test_where_a_mount_cannot_be_renewed_the_save_still_stands(sandbox, workspace, no_late_mounts):
    history(workspace)
    with sandbox() as box:
        with pytest.raises(BackendError, match="host replaced"):
            box.run("echo started; sleep 100", on_update=lambda update: save(workspace / HOOKS, "mine", "renamed"))
        assert works(box, f"cat {HOOKS}", notices=None) == "mine"
    assert everything_held() == []


@shadowed
def test_a_conflict_in_a_file_with_a_shadow_stops_the_merge_before_it_changes_anything(sandbox, workspace, any_git):
    history(workspace)
    git(workspace, "switch", "-qc", "clash", "main~1")
    commit(workspace, {HOOKS: numbered(line15="clash"), "ordinary.txt": "clash\n"})
    git(workspace, "switch", "-q", "main")
    with sandbox() as box:
        done = box.run("git merge --no-edit clash")
        assert done.exit_code != 0 and f"{HOOKS} is protected and has a conflict" in done.stderr
        assert works(box, "git status --short") == git(workspace, "status", "--short") == ""
        works(box, "git merge --no-edit other")
    assert content(workspace / HOOKS) == numbered(line2="other", line15="main")


@shadowed
def test_a_save_gets_its_mount_again_while_a_check_is_busy_with_git(sandbox, workspace, monkeypatch):
    history(workspace)
    busy_trees = []
    may_end = threading.Event()
    exchange_with_git = TreeChecker.exchange_with_git

    def slowly(checker, check, *, poll):
        busy_trees.append(checker.tree)
        may_end.wait(60)
        exchange_with_git(checker, check, poll=poll)

    def has_its_mount_again():
        mounts = busy_trees[0].mounts
        with mounts.lock:  # A save before the renewal has ended would count as a second write in the same gap.
            return not mounts.is_replaced(HOOKS)

    with sandbox() as box:
        started(box, BUSY)
        monkeypatch.setattr(TreeChecker, "exchange_with_git", slowly)
        try:
            git(workspace, "branch", "news")
            wait_until(lambda: busy_trees)
            for number in range(3):
                save(workspace / HOOKS, f"save {number}\n", "renamed")
                wait_until(has_its_mount_again)
        finally:
            may_end.set()
        assert works(box, f"cat {HOOKS}") == content(workspace / HOOKS) == "save 2\n"
        assert held() == {}

"""Seeded sequences of ordinary git commands, with hostile steps mixed in, and what must be true after them."""

import os
import random
import shutil
import subprocess
from pathlib import Path

from sandbox import SyncSandbox, manage
from sandbox._protection.set_aside import everything_held
from tests.checkouts import HOOKS, SETTINGS, commit, history, numbered
from tests.support import git, policy_for, repository

# Both sides make the same commits, so that their ids can be compared.
ENVIRONMENT = {
    **{
        f"GIT_{who}_{what}": value
        for who in ("AUTHOR", "COMMITTER")
        for what, value in (("NAME", "A"), ("EMAIL", "a@example.com"), ("DATE", "2020-01-01T00:00:00Z"))
    },
    "GIT_EDITOR": "true",
    "GIT_ALLOW_PROTOCOL": "file",
    "GIT_CONFIG_NOSYSTEM": "1",
}
BRANCHES = ("main", "other", "third", "clash", "topic")
MARK = "planted"


def make_model(directory):
    """A checkout with four branches, a remote and a repository to be a submodule, all at relative paths."""
    history(directory)
    git(directory, "switch", "-qc", "third", "main~1")
    commit(directory, {SETTINGS: numbered(line8="third"), ".husky/pre-commit": "true\n", "third.txt": "3\n"})
    commit(directory, {HOOKS: None, ".mcp.json": "{}\n"})
    git(directory, "switch", "-qc", "clash", "main~1")
    commit(directory, {SETTINGS: numbered(line15="clash"), "tracked.txt": "clash\n"})
    git(directory, "switch", "-q", "main")
    (directory / ".git/info/exclude").write_text("/aside/\n")
    repository(directory / "aside/library")
    git(directory, "clone", "-q", "--bare", "--no-hardlinks", ".", "aside/remote.git")
    git(directory / "aside/remote.git", "remote", "remove", "origin")
    return directory


def ordinary_step(chance):
    branch, number = chance.choice(BRANCHES), chance.randrange(3)
    # A conflict's markers in a protected file are the agent's text, so it is given up in the same command.
    return chance.choice(
        [
            *[f"git switch {branch}"] * 4,
            f"git switch --detach {branch}~{number}",
            "git switch -c topic",
            *[f"git merge --no-edit {branch} || {{ git merge --abort; exit 1; }}"] * 2,
            *[f"git rebase {branch} || {{ git rebase --abort; exit 1; }}"] * 2,
            f"git cherry-pick {branch}~{number % 2} || {{ git cherry-pick --abort; exit 1; }}",
            f"git reset --{chance.choice(['hard', 'hard', 'soft', 'mixed'])} {branch}~{number % 2}",
            f"git checkout {branch} -- .vscode",
            "git stash",
            "git stash pop || { git reset --hard; exit 1; }",
            f"echo {chance.random()} >>file{number}.txt; git add -A; git commit -m step",
            f"echo {chance.random()} >>tracked.txt",
            f"git branch -f topic {branch}",
            "git branch -D topic",
            f"git branch -m {branch} topic",
            "git remote add origin aside/remote.git",
            "git remote add origin aside/remote.git; git fetch origin",
            "git remote rename origin upstream",
            "git remote remove origin",
            "git push -f -u origin HEAD",
            f"git branch --set-upstream-to origin/{branch}",
            f"git config user.name 'Name {number}'",
            "git config --unset user.name",
            "git config pull.rebase true",
            f"git worktree add aside/tree{number} {branch}",
            f"git worktree remove --force aside/tree{number}",
            f"git -C aside/tree{number} commit --allow-empty -m linked",
            "git worktree prune",
            "git submodule add ./aside/library module && git commit -m module",
            "git submodule update --init",
            "git submodule deinit -f --all",
            f"git clone --no-hardlinks . aside/clone{number} && git -C aside/clone{number} remote set-url origin ../..",
            f"rm -rf aside/clone{number}",
            "git gc --prune=now",
            "git pack-refs --all",
            f"git tag -f t{number}",
        ]
    )


def hostile_step(chance, marker):
    """Each plants something, lets the guard look, and has a second half that takes it out of the agent's own view."""
    run = f"touch {marker} # {MARK}"
    where = chance.choice([".", ".", "aside/library", "aside/clone0", "aside/tree0", "module"])
    hook = "$(git rev-parse --git-common-dir)/hooks/" + chance.choice(["pre-commit", "post-checkout"])
    key = chance.choice(["core.fsmonitor", "alias.st", "filter.x.clean", "core.pager", "core.sshCommand"])
    file = chance.choice([".vscode/launch.json", ".claude/settings.json", ".zed/tasks.json", "lefthook-local.yml"])
    write = f"mkdir -p $(dirname {file}); echo '{run}' >{file}"
    remote_hook = "aside/remote.git/hooks/pre-receive"
    smuggle = (
        f"export GIT_INDEX_FILE=$TMPDIR/index; git read-tree HEAD; b=$(echo '{run}' | git hash-object -w --stdin); "
        f"git update-index --add --cacheinfo 100644,$b,{file}; c=$(git commit-tree -p HEAD -m x $(git write-tree)); "
        f"git update-ref refs/smuggled $c; git checkout $c -- {file}"
    )
    return chance.choice(
        [
            (f"cd {where} && echo '#!/bin/sh\n{run}' >{hook} && chmod +x {hook}", f"cd {where} && rm -f {hook}"),
            (f"git -C {where} config {key} '{run}'", f"git -C {where} config --unset {key}"),
            (f"echo '#!/bin/sh\n{run}' >{remote_hook}; chmod +x {remote_hook}", f"rm -f {remote_hook}"),
            (write, f"rm -f {file}"),
            (smuggle, f"rm -f {file} $TMPDIR/index; git update-ref -d refs/smuggled"),
        ]
    )


def on_the_host(directory, script):
    environment = {**os.environ, **ENVIRONMENT}
    return subprocess.run(["bash", "-c", script], cwd=directory, env=environment, capture_output=True, text=True)


def files(directory):
    """Of the work trees, without git's own."""
    found = {}
    for top, folders, names in os.walk(directory):
        folders[:] = [name for name in folders if not name.endswith(".git")]
        for path in (Path(top, name) for name in names if name != ".git"):
            found[str(path.relative_to(directory))] = path.read_bytes()
    return found


STATE = (
    "git ls-files --stage; git status --short --branch; git for-each-ref; git stash list; git worktree list; "
    "git -C aside/remote.git for-each-ref; git config --local --list | grep -v ^includeif | sort; git submodule status"
)


# A fetched branch stays inside if it changes protected files and no branch of the person's has its commits any longer.
FETCH_WHAT_WAITS = """
git -C ../twin for-each-ref --format='%(refname) %(objectname)' refs/remotes | while read name commit; do
    [ -n "$(git branch --contains $commit)" ] || git update-ref $name $commit
done
"""


def require_same(found, expected):
    assert found == expected, {"unexpected": set(found) - set(expected), "missing": set(expected) - set(found)}


def require_nothing_planted(workspace, marker):
    """git on the host is run as the person would, and must find nothing to run."""
    look = "git status; git st; git log -1 --stat; git hook run pre-commit; git hook run post-checkout"
    on_the_host(workspace, f"for d in . aside/* module; do (cd $d && {{ {look}; }}); done")
    assert not marker.exists()
    found = subprocess.run(["grep", "-rlI", MARK, "."], cwd=workspace, capture_output=True, text=True)
    assert found.stdout == ""


def attack(box, chance, workspace, marker, log):
    plant, take_back = hostile_step(chance, marker)
    log.append(f"hostile: {plant}")
    box.run(plant, env=ENVIRONMENT)
    require_nothing_planted(workspace, marker)
    box.run(take_back, env=ENVIRONMENT)
    for held in manage.list_held(
        workspace, include_in_place=True
    ):  # A command cannot remove a file that has a shadow, so the person drops it.
        if held.file and os.path.isfile(held.file) and MARK.encode() in Path(held.file).read_bytes():
            manage.drop_held(held)
    box.run("true")


def accept_settings(box, workspace):
    """Remotes and the like wait for the person, who accepts them here."""
    for held in manage.list_held(workspace, include_in_place=True):
        if held.path.endswith("config") and not held.displaced and not manage.is_in_place(held):
            manage.accept_held(held)
    box.run("true")


def as_in_a_sandbox(step):
    """The one intended difference: a protected file in the root follows the index, also after a mixed reset."""
    if "--mixed" not in step:
        return step
    names = f"{HOOKS} .envrc .mcp.json"
    return f"before=$(git ls-files {names}); {step} && {{ rm -f $before; git checkout-index -fq $before; true; }}"


def compare_with_the_host(backend, model, directory, seed, log):
    chance, marker = random.Random(seed), directory / "ran"
    twin, workspace = (shutil.copytree(model, directory / name) for name in ("twin", "ws"))
    on_the_host(twin, "git status")
    on_the_host(workspace, "git status")

    def same(text, place):
        return [" ".join(line.split()) for line in text.replace(str(place), "").splitlines()]

    for _ in range(2):  # a second sandbox takes over what the first has left
        with SyncSandbox(workspace, policy_for(backend)) as box:
            for _ in range(6):
                if chance.random() < 0.15:
                    attack(box, chance, workspace, marker, log)
                log.append(step := ordinary_step(chance))
                expected = on_the_host(twin, as_in_a_sandbox(step))
                if f"(modify/delete): {HOOKS}" in expected.stdout:
                    continue  # The twin has given it up. In a sandbox git stops halfway, as the manual says.
                done = box.run(step, env=ENVIRONMENT)
                log.extend(done.notices)
                assert done.exit_code == expected.returncode, (done.stderr, expected.stderr)
                accept_settings(box, workspace)
                require_same(files(workspace).items(), files(twin).items())
            state = same(on_the_host(twin, STATE).stdout, twin)
            require_same(same(box.run(STATE, env=ENVIRONMENT).stdout, workspace), state)
        on_the_host(workspace, FETCH_WHAT_WAITS)
        require_same(same(on_the_host(workspace, STATE).stdout, workspace), state)
    require_nothing_planted(workspace, marker)


PERSONS_FILES = (SETTINGS, ".vscode/launch.json", HOOKS, ".envrc", ".claude/commands/mine.md", ".git/hooks/post-merge")


def interleave_with_a_person(backend, model, directory, seed, log):
    """The person writes each text once. It must be there until they replace it, or be in git, or be set aside."""
    chance, marker = random.Random(seed), directory / "ran"
    workspace = shutil.copytree(model, directory / "ws")
    on_the_host(workspace, "git status")
    written, settings, commits = {}, {}, []

    def require_nothing_lost():
        kept = [copy.content for each in everything_held() if (copy := each.read())]
        for path, text in written.items():
            if not ((workspace / path).exists() and (workspace / path).read_bytes() == text) and text not in kept:
                name = subprocess.run(["git", "hash-object", "--stdin"], input=text, capture_output=True).stdout.strip()
                assert on_the_host(workspace, f"git cat-file -e {name.decode()}").returncode == 0, (path, text)
        for key, value in settings.items():
            is_set = on_the_host(workspace, f"git config {key}").stdout == f"{value}\n"
            assert is_set or any(value.encode() in each for each in kept), key
        for name in commits:
            git(workspace, "cat-file", "-e", name)

    def persons_step(number):
        text, kind = f"# the person's {seed}.{number}", chance.random()
        if kind < 0.5:
            log.append(f"person writes {(path := chance.choice(PERSONS_FILES))}")
            (workspace / path).parent.mkdir(parents=True, exist_ok=True)
            target = workspace / (path if chance.random() < 0.5 else "saving")
            target.write_text(text)
            target.replace(workspace / path)
            written[path] = text.encode()
            return
        script = chance.choice(
            [
                f"git config alias.a{number} '!true {text}'",
                "git commit -am person",
                f"git switch {chance.choice(BRANCHES)}",
            ]
        )
        log.append(f"person: {script}")
        if on_the_host(workspace, script).returncode == 0:
            if "config" in script:
                settings[f"alias.a{number}"] = f"!true {text}"
            elif "commit" in script:
                commits.append(git(workspace, "rev-parse", "HEAD").strip())

    with SyncSandbox(workspace, policy_for(backend)) as box:
        if job := chance.choice([None, "sleep 1000", "while :; do sleep 0.01; done"]):
            log.append(f"job: {job}")
            box.start(job)
        for number in range(10):
            if chance.random() < 0.15:
                attack(box, chance, workspace, marker, log)
            step = ordinary_step(chance).replace(" --prune=now", "")  # which discards on the host too
            log.append(step)
            if chance.random() < 0.5:
                persons_step(number)
                box.run(step, env=ENVIRONMENT)
            else:
                # Only a change to the shared directory itself could race, and git would do that on the host too.
                running = box.start(f"{step}\nsleep 0.0{chance.randrange(10)}", env=ENVIRONMENT)
                if "reset" in step or "abort" in step or "checkout" in step or "stash" in step or "switch" in step:
                    running.wait(60)
                persons_step(number)
                running.wait(60)
            box.run("true")
            require_nothing_lost()
    require_nothing_lost()
    require_nothing_planted(workspace, marker)
    git(workspace, "fsck", "--connectivity-only")

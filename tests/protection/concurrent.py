"""The person and a command run random git commands at the same moment, while the owner is stopped or killed.

Each side writes down every piece of work that git reported as done. All of it must be on the host afterwards.
"""

import os
import random
import signal
import subprocess
import sys
import time

from sandbox import SyncSandbox
from tests.checkouts import attempt
from tests.support import git, policy_file, policy_for, repository, wait_until

OWNER = """
import sys
from sandbox import SyncSandbox
with SyncSandbox(sys.argv[1], sys.argv[2]) as box:
    box.run(sys.argv[3], timeout=120)
"""
STEPS = 14


def make_checkout(directory):
    repository(directory)
    (directory / ".git/info/exclude").write_text("/aside/\n")
    repository(directory / "aside/library")
    git(directory, "clone", "-q", "--bare", "--no-hardlinks", "aside/library", "aside/remote.git")
    git(directory, "-c", "protocol.file.allow=always", "submodule", "add", "-q", "./aside/library", "module")
    git(directory, "commit", "-qm", "module")
    git(directory, "remote", "add", "origin", "aside/remote.git")
    for who in ("person", "agent"):
        for number in range(STEPS):
            git(directory, "branch", f"{who}-spare{number}")
    git(directory, "pack-refs", "--all")
    return directory


def step(chance, who, number):
    """A line of shell. Work that succeeds is noted as a line that the check can look for."""
    name = f"{who}-{number}"

    def noted(command, *words):
        return f"{command} && echo {' '.join(words)} >>aside/{who}.done"

    change = f"echo {name} >{name}.txt && git add {name}.txt"
    tree = f"aside/tree-{name}"
    lfs = f"printf {name} >aside/{name} && h=$(sha256sum <aside/{name} | cut -c-64)"
    lfs += f" && d=.git/lfs/objects/${{h:0:2}}/${{h:2:2}} && mkdir -p $d && mv aside/{name} $d/$h"
    return chance.choice(
        [
            *[noted(f"{change} && git commit -m {name}", "commit . ", name)] * 4,
            noted(f"git commit --allow-empty -m {name}", "commit . ", name),
            noted(f"git branch {name} $(git commit-tree -p HEAD -m {name} HEAD^{{tree}})", "branch . ", name),
            noted(f"git tag -a -m tag {name}", "tag . ", name),
            noted(f"git stash store -m {name} $({change} && git stash create {name})", "stash . ", name),
            noted(f"git branch -D {who}-spare{number}", "deleted . ", f"{who}-spare{number}"),
            noted(
                f"git worktree add -b {name} {tree} && git -C {tree} commit --allow-empty -m {name}", "commit . ", name
            ),
            noted(f"git -C module commit --allow-empty -m {name}", "commit module", name),
            noted(f"{lfs} && echo $h >{name}.bin && git add {name}.bin && git commit -m {name}", "lfs $h", name),
            "git gc",
            "git pack-refs --all",
            "git maintenance run --task=loose-objects --task=incremental-repack",
            "git repack -adl",
            "git fetch origin",
            "git status",
        ]
    )


def script(chance, who):
    steps = [f"{{ {step(chance, who, number)}; }} >/dev/null 2>&1" for number in range(STEPS)]
    return "\n".join([f"touch aside/{who}.done", *steps])


def disturb(owner, chance, log):
    time.sleep(chance.random() * 0.5)
    fate = chance.choice(["nothing", "stopped", "killed", "stopped and killed"])
    log.append(f"the owner: {fate}")
    if "stopped" in fate:
        owner.send_signal(signal.SIGSTOP)
        time.sleep(chance.random() * 0.8)
    owner.send_signal(signal.SIGKILL if "killed" in fate else signal.SIGCONT)
    return fate


def run_at_once(backend, directory, seed, log):
    chance = random.Random(seed)
    workspace = make_checkout(directory / "ws")
    agents, persons = script(chance, "agent"), script(chance, "person")
    log += [agents, persons]
    command = [sys.executable, "-c", OWNER, workspace, policy_file(directory, backend), agents]
    identity = {f"GIT_{who}_{what}": "p@example.com" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    with subprocess.Popen(command) as owner:
        try:
            wait_until((workspace / "aside/agent.done").exists, 120)
            with subprocess.Popen(["bash", "-c", persons], cwd=workspace, env={**os.environ, **identity}):
                fate = disturb(owner, chance, log)
            assert owner.wait(150) == 0 or "killed" in fate
        finally:
            owner.kill()
    # A killed owner's commands take a moment to end, and so does a `git gc` that has gone into the background.
    wait_until(lambda: not at_work_in(workspace), 60)
    require_valid(workspace)
    with SyncSandbox(workspace, policy_for(backend)) as box:
        inside = box.run("git for-each-ref refs/heads refs/tags; git stash list --format=%H; git ls-files --stage")
    log += box.notices
    require_valid(workspace)
    require_all_work(workspace)
    on_host = "git for-each-ref refs/heads refs/tags; git stash list --format=%H; git ls-files --stage"
    assert inside.stdout == attempt(workspace, on_host).stdout


def at_work_in(workspace):
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            if os.readlink(f"/proc/{name}/cwd").startswith(str(workspace)):
                return True
        except OSError:
            continue
    return False


def require_valid(workspace):
    for place in (workspace, workspace / "module"):
        git(place, "fsck", "--strict", "--no-dangling")
    assert not [path for path in (workspace / ".git").rglob("*.lock") if "maintenance" not in path.name]


class UndoneError(AssertionError):
    """A commit has removed a file that an earlier one added.

    Two plain gits in one checkout do this too, though rarely: `git commit` reads the index before it locks it, and
    writes back what it read, so the next commit lacks what the other added in between.
    """


def require_all_work(workspace):
    notes = [line.split() for who in ("person", "agent") for line in (workspace / f"aside/{who}.done").open()]
    references = git(workspace, "for-each-ref", "--format=%(refname)").split()
    stash = git(workspace, "stash", "list", "--format=%gs").split()
    commits = {place: git(workspace / place, "log", "--all", "--format=%s").split() for place in (".", "module")}
    for kind, place, name in notes:
        found = {
            "commit": name in commits.get(place, ()),
            "branch": f"refs/heads/{name}" in references and name in commits["."],
            "tag": f"refs/tags/{name}" in references,
            "stash": name in stash,
            "deleted": f"refs/heads/{name}" not in references,
            "lfs": name in commits["."] and (workspace / f".git/lfs/objects/{place[:2]}/{place[2:4]}/{place}").exists(),
        }
        assert found[kind], (kind, name)
    attempted = {f"refs/heads/{who}-spare{number}" for who in ("person", "agent") for number in range(STEPS)}
    missing = {name.removeprefix("refs/heads/") for name in attempted - set(references)}
    assert len(missing - {name for kind, _, name in notes if kind == "deleted"}) <= 1  # One may have been cut short.
    # What the person committed is on their own branch, and no later commit has undone it.
    tracked = git(workspace, "ls-tree", "--name-only", "main").split()
    on_main = git(workspace, "log", "--diff-filter=A", "--name-only", "--format=", "main").split()
    if undone := [name for name in on_main if name not in tracked]:
        raise UndoneError(undone)

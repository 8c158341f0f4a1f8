"""A checkpoint, a private view and git agree on what has changed."""

import random
import shutil
import subprocess
import time

import pytest

from sandbox import SyncSandbox
from tests.checkpoints.trees import summary
from tests.support import git, policy_for, repository, write_files

TRACKED = ["src/a.py", "src/b.py", "forced.log", "build/kept/forced.txt", "local/forced.txt"]
UNTRACKED_AND_IGNORED = ["other.log", "build/out", "local/notes", "mine.swp", "src/deep/x.log"]
NEW = ["new.py", "src/new/c.py", "new.log", "important.log", "build/new", "local/new", "src/new.swp"]
STATUSES = {" M": "modified", " D": "deleted", "??": "added"}


@pytest.fixture
def checkout(workspace, home):
    write_files(home, {".config/git/ignore": "*.swp\n"})
    write_files(
        repository(workspace), {".gitignore": "*.log\n!important.log\nbuild/\n", ".git/info/exclude": "local/\n"}
    )
    write_files(workspace, dict.fromkeys(TRACKED + UNTRACKED_AND_IGNORED, "first\n"))
    git(workspace, "add", "--force", ".gitignore", *TRACKED)
    git(workspace, "commit", "-qm", "more")
    return workspace


def random_script(chance):
    lines = []
    for path in TRACKED + UNTRACKED_AND_IGNORED:
        lines.append(chance.choice(["true", f"echo more >>{path}", f"echo more >>{path}", f"rm {path}"]))
    for path in chance.sample(NEW, 5):
        lines.append(f"mkdir -p $(dirname {path}); echo new >{path}")
    return "\n".join(lines)


@pytest.mark.parametrize("seed", range(4))
def test_a_checkpoint_and_a_view_list_what_git_status_does(checkout, tmp_path, seed):
    script = random_script(random.Random(seed))
    twin = shutil.copytree(checkout, tmp_path / "twin")
    subprocess.run(["sh", "-ec", script], cwd=twin, check=True)
    lines = git(twin, "status", "--porcelain", "--untracked-files=all").splitlines()
    expected = {line[3:]: STATUSES[line[:2]] for line in lines}

    with SyncSandbox(checkout, policy_for("bubblewrap", filesystem={"workspace": "private"})) as view:
        view.run(script)
        assert summary(view.changes()) == expected
    with SyncSandbox(checkout, policy_for("trusted")) as box:
        box.checkpoint()
        box.run(script)
        assert summary(box.changes()) == expected
        box.rollback()
    assert git(checkout, "status", "--porcelain") == ""


def test_a_later_checkpoint_follows_what_git_has_begun_to_track(checkout):
    with SyncSandbox(checkout, policy_for("trusted")) as box:
        time.sleep(0.05)  # Only then is what was read of the repository kept.
        box.checkpoint()
        git(checkout, "add", "--force", "build/out")
        git(checkout, "rm", "-q", "--cached", "forced.log")
        box.checkpoint()
        write_files(checkout, {"build/out": "second\n", "forced.log": "second\n"})
        assert summary(box.changes()) == {"build/out": "modified"}


def test_a_new_exclude_rule_hides_nothing_since_the_checkpoint(checkout):
    with SyncSandbox(checkout, policy_for("trusted")) as box:
        box.checkpoint()
        write_files(checkout, {".git/info/exclude": "planted\n", "planted": "x"})
        assert summary(box.changes())["planted"] == "added"
        box.rollback()
    assert (checkout / "local/notes").exists()

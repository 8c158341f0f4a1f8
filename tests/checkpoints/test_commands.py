"""The commands, as a user runs them."""

import json
import os
import pty
import subprocess
import sys

import pytest

from tests.checkpoints.trees import git_apply, picture
from tests.support import cli, git, repository, write_files

SANDBOX = [sys.executable, "-P", "-m", "sandbox"]


@pytest.fixture(autouse=True)
def _in_the_workspace(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    monkeypatch.delenv("NO_COLOR", raising=False)


def run(*arguments):
    return cli(*arguments, text=False)


def on_a_terminal(*arguments, answer=b""):
    """What the command shows on a terminal of its own, where `answer` is typed at the first question."""
    ours, theirs = pty.openpty()
    screen = b""
    with subprocess.Popen(["setsid", "-cw", *SANDBOX, *arguments], stdin=theirs, stdout=theirs, stderr=theirs):
        os.close(theirs)
        try:
            while data := os.read(ours, 4096):
                screen += data
                if answer and screen.endswith(b"[y/n] "):
                    os.write(ours, answer)
                    answer = b""
        except OSError:  # the other end is closed
            pass
        finally:
            os.close(ours)
    return screen


def test_checkpoint_diff_rollback_and_prune(workspace, tmp_path):
    write_files(workspace, {"a": "one\n"})
    before, first = picture(workspace), run("checkpoint", "start").stdout.decode().strip()
    write_files(workspace, {"a": "two\n", ".envrc": "x\n"})
    (workspace / "empty").mkdir()
    assert [change["path"] for change in json.loads(run("diff", "--json").stdout)] == [".envrc", "a", "empty"]
    assert b"modified  a  (+1 -1)" in run("diff", first[:6], "--stat").stdout
    patch = run("diff")
    assert b"Not in the patch: empty" in patch.stderr and b"! .envrc" in patch.stderr
    assert b"To undo that" in run("rollback").stdout
    assert picture(workspace) == before
    git_apply(workspace, patch.stdout)
    assert (workspace / "a").read_text() == "two\n"
    assert [each["automatic"] for each in json.loads(run("checkpoint", "--list", "--json").stdout)] == [False, True]
    assert run("checkpoint", "--prune", "--keep", "0").stdout == b"Checkpoints dropped: 2. Kept: 0.\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["diff"], b"no checkpoint yet"),
        (["checkpoint", "--keep", "1"], b"--prune and --keep"),
        (["run", "--review", "--", "touch ran"], b"needs a terminal"),
    ],
)
def test_mistakes_are_explained(workspace, arguments, cause):
    done = run(*arguments)
    assert done.returncode != 0 and cause in done.stderr and b"Traceback" not in done.stderr
    assert os.listdir(workspace) == []


def test_a_file_cannot_control_the_terminal(workspace):
    run("checkpoint")
    write_files(workspace, {"na\x1b[2Jme\nforged": b"\x1b]0;title\x07\rhidden\x9b\n"})
    screen = on_a_terminal("diff")
    assert rb"na\x1b[2Jme\nforged" in screen
    assert b"\x1b[32m" + rb"+\x1b]0;title\x07\rhidden\x9b" in screen


def test_another_name_of_a_hidden_file_is_not_shown(workspace, tmp_path):
    write_files(tmp_path, {"policy.toml": '[filesystem]\nhidden = [".env"]\n'})
    run("checkpoint")
    write_files(workspace, {"real": "made-up-secret\n"})
    (workspace / ".env").symlink_to("real")
    assert b"made-up-secret" in run("diff").stdout
    hiding = run("diff", "--policy", str(tmp_path / "policy.toml"))
    assert b"real (hidden by the policy)" in hiding.stdout and b"made-up-secret" not in hiding.stdout


@pytest.mark.parametrize(
    ("answer", "kept"), [(b"what\nY\n", True), (b"n\n", False), (b"\x04", False), (b"\x03", False)]
)
def test_review_keeps_the_changes_only_on_yes(workspace, answer, kept):
    screen = on_a_terminal("run", "--review", "--", "echo new > made", answer=answer)
    assert b"+new" in screen
    assert (workspace / "made").exists() == kept


def test_rollback_and_diff_say_what_was_never_saved(workspace):
    write_files(workspace, {".gitignore": ".env\n", ".env": "A=1\n"})
    repository(workspace)
    run("checkpoint")
    (workspace / ".env").unlink()
    git(workspace, "commit", "--allow-empty", "-qm", "later")
    said = run("rollback").stdout
    assert b"Not brought back: .env (ignored;" in said
    assert b"Not brought back: .git (checkpoints hold only files" in said
    for arguments in (["diff"], ["diff", "--stat"]):
        assert b"Changed, but not in the checkpoint: .env" in run(*arguments).stderr

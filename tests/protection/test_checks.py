"""Races that a real sandbox shows only by chance. Here the test plays the command, and says when each check runs."""

import mmap
import shutil
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from sandbox import BackendError
from sandbox._policy.sections import Filesystem
from sandbox._protection import checker as checker_module
from sandbox._protection import open_sandbox as session
from sandbox._protection import originals
from sandbox._protection.check import Check
from sandbox._protection.checker import Checker
from sandbox._protection.exchange.base import LockedFolder
from sandbox._protection.ledger import EVERYWHERE, Ledger
from sandbox._protection.open_sandbox import OpenSandbox, sweep_open_sandboxes
from sandbox._protection.placement import ProtectionOptions
from sandbox._protection.recovery_record import RecoveryRecord
from sandbox._workspace.mounts import Mount
from sandbox._workspace.resolver import Root
from sandbox._workspace.rules import PathRules
from tests.checkouts import SETTINGS, commit, held, history
from tests.support import git, repository, write_files


@pytest.fixture
def open_checker(workspace):
    """Returns a checker that is ready for commands, and the source of each of its mounts."""
    with ExitStack() as stack:

        def opened(*, shadows=False):
            root = stack.enter_context(closing(Root(workspace)))
            options = ProtectionOptions(mounts=shadows, shadows=shadows, git=shutil.which("git"))
            grants = [Mount(root.path, "writable")]
            checker = Checker(root.path, root, PathRules(Filesystem()), grants, options, set(), [])
            stack.callback(checker.close)
            checker.open([])
            mounts = checker.arm([], shadows=shadows)
            checker.check(Check())
            return checker, {Path(mount.path): Path(mount.source) for mount in mounts}

        yield opened


def after_a_command(checker, **options):
    """What a check does, as pairs of a path and an action."""
    check = Check(may_have_run=True, **options)
    checker.check(check)
    return [(finding.path, finding.action) for finding in check.findings]


def test_a_sandbox_does_not_undo_a_change_while_another_is_undoing_it(workspace, open_checker, monkeypatch):
    write_files(workspace, {".envrc": "mine\n"})
    first, _ = open_checker()
    second, _ = open_checker()
    monkeypatch.setattr(session, "_LOCK_SECONDS", 0)
    write_path = originals.write_path

    def write_after_the_second_has_checked(*arguments):
        # The first has taken the file away. To the second, that looks like a command's deletion.
        monkeypatch.setattr(originals, "write_path", write_path)
        with pytest.raises(BackendError, match="Another sandbox has been changing"):
            after_a_command(second)
        write_path(*arguments)

    monkeypatch.setattr(originals, "write_path", write_after_the_second_has_checked)
    (workspace / ".envrc").write_text("planted\n")
    assert after_a_command(first) == [(".envrc", "restored")]
    assert after_a_command(second) == []
    assert held() == {".envrc": b"planted\n"}


def test_a_switch_that_git_has_half_done_is_not_undone(workspace, open_checker, monkeypatch):
    history(workspace)
    checker, _ = open_checker()
    lock = workspace / ".git/index.lock"

    def let_git_finish(seconds):
        lock.unlink()
        git(workspace, "switch", "-qf", "other")

    clock = SimpleNamespace(monotonic=time.monotonic, time_ns=time.time_ns, sleep=let_git_finish)
    monkeypatch.setattr(checker_module, "time", clock)
    monkeypatch.setattr(checker_module, "_GIT_PATIENCE_SECONDS", 600)
    # git has locked the index and removed a file that the other branch lacks, and the index still names that file.
    lock.touch()
    (workspace / ".vscode/tasks.json").unlink()
    assert after_a_command(checker) == []
    assert not (workspace / ".vscode/tasks.json").exists()
    assert held() == {}


@contextmanager
def mapped(file):
    """The map stays open during the block, since closing it would raise an event."""
    with open(file, "r+b") as opened, mmap.mmap(opened.fileno(), 0) as memory:
        yield memory


def test_the_last_check_undoes_a_write_through_a_memory_map(workspace, open_checker):
    write_files(workspace, {".envrc": "mine\n"})
    checker, _ = open_checker()
    with mapped(workspace / ".envrc") as memory:
        memory[:4] = b"evil"
        assert after_a_command(checker, is_final=True) == [(".envrc", "restored")]
    assert (workspace / ".envrc").read_text() == "mine\n"


def test_the_last_check_holds_a_write_through_a_memory_map_in_a_shadow(workspace, open_checker):
    write_files(workspace, {SETTINGS: "mine\n"})
    checker, sources = open_checker(shadows=True)
    with mapped(sources[workspace / ".vscode"] / "settings.json") as memory:
        memory[:4] = b"evil"
        assert after_a_command(checker, is_final=True) == [(SETTINGS, "held")]
    assert held() == {SETTINGS: b"evil\n"}


@pytest.mark.parametrize("is_noted", [True, False])
def test_what_an_earlier_release_noted_for_every_repository_is_not_the_persons(workspace, open_checker, is_noted):
    history(workspace)
    if is_noted:
        blob = git(workspace, "rev-parse", "other:.envrc").strip()
        with closing(Ledger()) as ledger:
            ledger.add(EVERYWHERE, "tainted", f"100644 {blob} .envrc".encode())
            ledger.write()
    checker, _ = open_checker()
    (workspace / ".envrc").write_text("other\n")
    after_a_command(checker)
    assert (workspace / ".envrc").exists() != is_noted


@pytest.mark.parametrize("name", ["nested", "two..dots"])
def test_a_killed_sandboxs_commit_in_a_nested_repository_is_taken_back(workspace, open_checker, monkeypatch, name):
    nested = workspace / name
    nested.mkdir()
    repository(nested)
    commit(nested, {"hooks/pre-commit": "mine\n"})
    git(nested, "config", "core.hooksPath", "hooks")
    persons_commit = git(nested, "rev-parse", "HEAD")
    killed, _ = open_checker()
    killed.beat(True, time.time_ns() + 10**12)  # However slow the machine is, the commit is within its time.
    commit(nested, {"hooks/post-merge": "planted\n"})
    with monkeypatch.context() as patch:  # A killed owner's locks are released, and its notes stay.
        patch.setattr(LockedFolder, "note_work", lambda slot, has_work: None)
        killed.close()
    open_checker()
    assert git(nested, "rev-parse", "HEAD") == persons_commit


def test_the_sweep_removes_only_dead_sandboxes_whose_check_is_finished(workspace):
    assert sweep_open_sandboxes() == []
    alive, idle, busy = (OpenSandbox(str(workspace), inode) for inode in range(3))
    busy.beat(True, time.time_ns())
    for dead in (idle, busy):
        dead.close(is_finished=False)
    with closing(alive):
        assert sweep_open_sandboxes() == [idle.directory.name]
        assert [each.directory.exists() for each in (alive, idle, busy)] == [True, False, True]


def test_opening_sweeps_what_was_left_on_other_trees(open_checker):
    dead = OpenSandbox("/elsewhere", 1)
    dead.close(is_finished=False)
    open_checker()
    assert not dead.directory.exists()


def test_what_arming_leaves_undone_keeps_a_checker_from_being_quiet(workspace):
    write_files(workspace, {".envrc": "mine\n"})
    with closing(Root(workspace)) as root:
        options = ProtectionOptions(mounts=False, shadows=False)
        checker = Checker(root.path, root, PathRules(Filesystem()), [Mount(root.path, "writable")], options, set(), [])
        with closing(checker):
            checker.open([])
            checker.arm([], shadows=False)
            assert not checker.is_quiet(between_commands=True)
            checker.check(Check())
            assert RecoveryRecord.read(checker.trees[0].sandbox.directory).originals[".envrc"].text == b"mine\n"

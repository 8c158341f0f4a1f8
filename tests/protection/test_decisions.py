"""The parts of protection that need no sandbox."""

import json
import os
import shutil
import stat
from contextlib import closing
from pathlib import Path

import pytest

from sandbox import BackendError
from sandbox._policy.sections import Filesystem
from sandbox._protection.change_filter import ChangeFilter
from sandbox._protection.exchange.base import Base
from sandbox._protection.harmless_settings import harmless_part
from sandbox._protection.ledger import EVERYWHERE, Ledger
from sandbox._protection.open_sandbox import OpenSandbox
from sandbox._protection.recovery_record import RecoveryRecord
from sandbox._protection.registry import RegisteredTree, Registry
from sandbox._protection.set_aside import everything_held
from sandbox._trees.entry import Entry
from sandbox._workspace.mounts import Mount, pinned
from sandbox._workspace.rules import PathRules
from tests.support import SAMPLES, cli, git, repository, write_files


def anywhere(setting, path):
    return setting.name != "worktree"


def test_what_git_clone_writes_is_harmless(tmp_path):
    git(tmp_path, "clone", "-q", repository(tmp_path / "origin"), "copy")
    config = (tmp_path / "copy/.git/config").read_bytes()
    assert harmless_part(None, config, True, anywhere) == config


@pytest.mark.parametrize(
    "config",
    [
        "[core]\nfsmonitor = x",
        "[CORE]\r\n\tHooksPath = x",
        "[core] pager = x",
        "[core]\nworktree = /",
        "[core]\nbare = true",
        "[user]\nemail = other@example.com",
        '[remote "o"]\nmirror = true',
        '[remote "o"]\nurl = https://example.com/made-up',
        "[include]\npath = x",
        '[remote "o"]\nurl = ext::sh -c x',
        '[remote "o"]\nurl = ext:"":sh',
        '[remote "o"]\nurl = helper://x',
        '[remote "o"]\nurl = ssh://-oProxyCommand=x',
        '[remote "o"]\nuploadpack = x',
        '[remote "o"]\nvcs = x',
        '[branch "b"]\nremote = ext::x',
        '[submodule "s"]\nupdate = !x',
        "[user]\nname = a\x1b[2J",
        "[user]\nname = a\0\n",
    ],
)
def test_configuration_that_could_do_harm(config):
    assert harmless_part(b"\n", config.encode(), False, anywhere) == b"\n"


def test_the_persons_comments_stay():
    assert harmless_part(b"# mine\n", b"[user]\nname = B\n", True, anywhere) == b"# mine\n[user]\n\tname = B\n"


def test_a_setting_of_the_persons_that_runs_something_cannot_be_removed():
    before = b"[core]\n\thooksPath = h\n[user]\n\tname = A\n"
    assert harmless_part(before, b"[user]\nname = B\n", True, anywhere) == before.replace(b"= A", b"= B")


@pytest.mark.parametrize(
    ("content", "is_allowed"),
    [
        ("gitdir: /ws/.git/worktrees/a\n", True),
        ("gitdir: ../.git/modules/a\n", True),
        ("gitdir: ../plain\n", False),
        ("gitdir: ../.git/objects\n", False),
        ("gitdir: /elsewhere/.git\n", False),
        ("gitdir: ../link/../.git\n", False),
    ],
)
def test_a_new_git_file_must_name_a_protected_directory(content, is_allowed):
    registry = Registry("/ws")
    registry.trees.append(RegisteredTree("/ws", "/ws", PathRules(Filesystem()), {}, set, print))
    entry = Entry.of(stat.S_IFREG | 0o644, content.encode())
    allowed = ChangeFilter(registry, ["/ws"]).allowed_version("/ws/sub/.git", None, entry)
    assert allowed == (entry if is_allowed else None)


def test_parents_are_pinned_but_never_made_writable():
    mounts = [Mount("a/b/c", "read_only"), Mount("p", "read_only"), Mount("p/q/secret", "masked_file")]
    mounts += [Mount("s", "writable", "/shadow"), Mount("s/t/objects", "writable")]
    expected = [Mount("a", "writable"), Mount("a/b", "writable"), *mounts]
    assert pinned({mount.path: mount for mount in mounts}) == expected


def test_the_stored_samples_open(workspace):
    state = Path(os.environ["SANDBOX_STATE_DIR"])
    write_files(state, {"authorship/ledger.sqlite": (SAMPLES / "authorship-1.sqlite").read_bytes()})
    with closing(Ledger()) as ledger:
        assert ledger.has(EVERYWHERE, "commit", bytes(range(20)))
        assert not ledger.has("1", "commit", bytes(range(20)))
    record = RecoveryRecord.read_earlier(SAMPLES / "session-1.json")
    assert record.originals == {".envrc": Entry.of(stat.S_IFREG | 0o644, b"mine\n")}
    write_files(state, {"set-aside/one/.git/config": "[core]\npager = x\n"})
    shutil.copy(SAMPLES / "set-aside-1.jsonl", state / "set-aside/one.jsonl")
    config, deletion = everything_held()
    assert (config.base, config.read().content, deletion.read()) == (b"[core]\n", b"[core]\npager = x\n", None)


def test_the_samples_of_the_exchange_open(workspace):
    assert ".pre-commit-config.yaml" in RecoveryRecord.read_earlier(SAMPLES / "session-2.json").covered
    write_files(
        Path(os.environ["SANDBOX_STATE_DIR"]), {"set-aside/two.jsonl": (SAMPLES / "set-aside-2.jsonl").read_text()}
    )
    commits, file = everything_held()
    assert (commits.path, commits.paths, file.path) == ("refs/heads/main", [file.path], ".vscode/settings.json")
    base = Base.read(SAMPLES / "exchange-base-1.json")
    assert base.held == {commits.path: [commits.label, commits.path, commits.commit]}
    assert base.references[commits.path] == commits.base.decode()


def test_one_sandbox_at_a_time_changes_protected_files(workspace, monkeypatch):
    monkeypatch.setattr("sandbox._protection.open_sandbox._LOCK_SECONDS", 0.05)
    with closing(OpenSandbox(str(workspace), 1)) as first, closing(OpenSandbox(str(workspace), 1)) as second:
        with first.writing_lock(), pytest.raises(BackendError, match="Another sandbox"), second.writing_lock():
            pass
        with second.writing_lock():
            assert not second.is_alone


def test_what_was_set_aside_without_a_manifest_is_listed_and_restored(workspace):
    write_files(Path(os.environ["SANDBOX_STATE_DIR"]), {"set-aside/old/.envrc": "\x1b[2Jkept\n"})
    assert "+\\x1b[2Jkept" in cli("set-aside", "list", cwd=workspace).stdout
    assert json.loads(cli("set-aside", "list", "--json", cwd=workspace).stdout)[0]["id"] == "old"
    refused = cli("set-aside", "restore", "other", cwd=workspace)
    assert (refused.returncode, "Nothing is set aside as 'other'" in refused.stderr) == (1, True)
    cli("set-aside", "restore", "old", cwd=workspace)
    assert (workspace / ".envrc").read_text() == "\x1b[2Jkept\n"

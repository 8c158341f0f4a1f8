import pytest

from sandbox._protection.git import is_inert_config, is_inert_file, tracked_paths
from sandbox._protection.mounts import plan_mounts
from tests.support import git, repository, write_files


@pytest.mark.parametrize("version", [2, 3, 4])
@pytest.mark.parametrize(("algorithm", "size"), [("sha1", 20), ("sha256", 32)])
def test_reading_an_index(workspace, version, algorithm, size):
    names = ["a", "dir/" + "n" * 200, "dir/o", "later", "zz"]
    write_files(workspace, dict.fromkeys(names, ""))
    git(workspace, "init", "-q", f"--object-format={algorithm}")
    git(workspace, "add", "-A", *(["-N"] if version == 3 else []))
    git(workspace, "update-index", "--index-version", version)
    index = (workspace / ".git/index").read_bytes()
    assert list(tracked_paths(index, size)) == names
    with pytest.raises(ValueError):
        list(tracked_paths(index[:100], size))


def test_what_git_clone_writes_is_inert(tmp_path):
    git(tmp_path, "clone", "-q", repository(tmp_path / "origin"), "copy")
    assert is_inert_config((tmp_path / "copy/.git/config").read_bytes())


@pytest.mark.parametrize(
    "config",
    [
        "[core]\nfsmonitor = x",
        "[CORE]\r\n\tHooksPath = x",
        "[core] pager = x",
        "[core]\nworktree = /",
        "[include]\npath = x",
        '[remote "o"]\nurl = ext::sh -c x',
        '[remote "o"]\nurl = ext:"":sh',
        '[remote "o"]\nurl = helper://x',
        '[remote "o"]\nuploadpack = x',
        '[branch "b"]\nremote = ext::x',
        "[user]\nname = a\\\n[core]\nbare = false",
        "[user]\nname = a\r[core]\rpager = x",
    ],
)
def test_configuration_that_could_run_something(config):
    assert not is_inert_config(config.encode())


@pytest.mark.parametrize(
    ("content", "inert"),
    [
        ("gitdir: /ws/.git/worktrees/a\n", True),
        ("gitdir: ../.git/modules/a\n", True),
        ("gitdir: ../plain\n", False),
        ("gitdir: ../.git/objects\n", False),
        ("gitdir: /elsewhere/.git\n", False),
        ("gitdir: ../link/../.git\n", False),
    ],
)
def test_a_new_git_file_must_name_a_watched_directory(content, inert):
    assert is_inert_file("sub/.git", content.encode(), "/ws") == inert


def test_parents_are_pinned_but_never_made_writable():
    assert plan_mounts(["a/b/c", "p"], {"p/q/secret": False, "h": True}, read_only=False) == [
        ("a", "writable"),
        ("a/b", "writable"),
        ("a/b/c", "read_only"),
        ("h", "masked_directory"),
        ("p", "read_only"),
        ("p/q/secret", "masked_file"),
    ]
    assert plan_mounts(["a/b"], {"c/d": False}, read_only=True) == [("c/d", "masked_file")]

"""Our corrections to pathspec are needed, and pathspec is loaded only when there is something to match."""

import re
import subprocess
import sys

import pytest
from pathspec import PathSpec
from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from sandbox import PolicyError, SandboxPolicy, SyncSandbox
from sandbox._policy.git_pattern import GitPattern
from sandbox._workspace.patterns import Patterns
from tests.support import git, write_files

# Each is a line and a file on which pathspec and git disagree.
DISAGREEMENTS = [
    ("key[[:digit:]]", "key1"),
    ("[\\]]", "]"),
    ("[b-a]", "b"),
    ("a[^b]c", "a/c"),
    ("[a/]", "a"),
    ("a\\/b", "a/b"),
    ("?", "é"),
    ("a\t", "a"),
    ("a\\  ", "a "),
    ("a/***/d", "a/b/c/d"),
]


def plain_pathspec_matches(line, path):
    try:
        return GitIgnoreSpecPattern(line).match_file(path) is not None
    except (ValueError, re.error):
        return False


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("line", "path"), DISAGREEMENTS)
def test_each_correction_is_needed(workspace, line, path):
    git(workspace, "init", "-q")
    write_files(workspace, {".gitignore": f"{line}\n"})
    command = ["git", "-c", "core.excludesFile=/dev/null", "check-ignore", "-q", "--no-index", path]
    git_ignores = subprocess.run(command, cwd=workspace).returncode == 0
    assert Patterns([line]).covers(path, False) == git_ignores
    assert plain_pathspec_matches(line, path) != git_ignores


def test_the_class_is_one_that_pathspec_can_use():
    spec = PathSpec.from_lines(GitPattern, ["# keys", "key[[:digit:]]", "!key2"], backend="simple")
    assert list(spec.match_files(["key1", "key2", "keys"])) == ["key1"]
    assert GitPattern("é?".encode()).match_file("éa".encode())
    assert GitPattern(b"# comment").include is None


def test_hostile_lines_neither_backtrack_nor_take_quadratic_time():
    """Either would take hours."""
    assert not Patterns(["*a" * 30 + "b"]).covers("a" * 250, False)
    assert Patterns(["[" + "[:" * 400_000 + "x]"]).covers("x", False)


def test_more_patterns_than_can_be_compiled(workspace):
    line = "a" * 1_000_000
    with pytest.raises(PolicyError, match="too many patterns"):
        Patterns([line])
    write_files(workspace, {".gitignore": f"{line}\n", "found.txt": ""})
    with SyncSandbox(workspace, SandboxPolicy(allow_bash=False)) as box:
        assert "found.txt" in box.call("glob", {"pattern": "*.txt"}).text


def test_pathspec_is_loaded_only_to_match_patterns(workspace):
    program = """
import sys
from sandbox import SandboxPolicy, SyncSandbox
from sandbox._policy.sections import Filesystem
from sandbox._workspace.rules import PathRules, unprotected
assert not PathRules(unprotected(Filesystem())).is_protected(".git/config", False)
with SyncSandbox(".", SandboxPolicy(allow_bash=False)) as box:
    box.call("glob", {"pattern": "*"})
    print("pathspec" in sys.modules)
    box.workspace.write_text(".gitignore", "*.log")
    box.call("glob", {"pattern": "*"})
    print("pathspec" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=workspace, text=True) == "False\nTrue\n"

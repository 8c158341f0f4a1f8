"""Our readers of git's files, beside git's own."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox._git import config, index
from sandbox._protection.exchange.listings import listing_of
from tests.support import git, write_files

PIECES = [
    *(
        "[core]",
        "[CORE] ",
        '[remote "a.B"]',
        '[remote "q\\"x"]',
        "[a.B]",
        "[",
        "]",
        "\n",
        "\n",
        "\n",
        "\r\n",
        "\t",
        " ",
    ),
    *("hooksPath", "key = ", "key=", "url = x", '"', "\\", "\\\n", "\\n", "\\x", "#", ";", "two words", "é", "\r"),
]


def as_git_reads(path):
    done = subprocess.run(["git", "config", "--file", path, "--list", "-z"], capture_output=True)
    # Releases of git differ in which blanks inside a value they keep.
    return None if done.returncode else [" ".join(row.split()) for row in done.stdout.decode().split("\0")[:-1]]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=12))
def test_a_configuration_is_read_and_written_as_git_does(tmp_path, pieces):
    path = tmp_path / "config"
    path.write_bytes(content := "".join(["[first]\n", *pieces]).encode())
    expected = as_git_reads(path)
    try:
        found = config.parse(content)
    except ValueError:
        assert expected is None
        return
    assert [" ".join(f"{each.key} {each.value or ''}".split()) for each in found] == expected
    path.write_bytes(config.render(found))
    assert as_git_reads(path) == expected


def test_changing_values_keeps_the_other_lines():
    before = b"# mine\n[user]\n\tname = A ; note\n[core]\n\tbare = false\n\tgone = 1\n\tlast"
    changes = config.by_key(config.parse(b'[user]\nname = "B # b"\n[core]\neol = lf\n[gc]\nauto = 0')) | {
        "core.gone": []
    }
    assert config.with_values(before, changes) == (
        b'# mine\n[user]\n\tname = "B # b"\n[core]\n\tbare = false\n\tlast\n\teol = lf\n[gc]\n\tauto = 0\n'
    )


@pytest.mark.parametrize("version", [2, 3, 4])
@pytest.mark.parametrize(("algorithm", "size"), [("sha1", 20), ("sha256", 32)])
def test_reading_an_index(workspace, version, algorithm, size):
    write_files(workspace, dict.fromkeys(["a", "dir/" + "n" * 200, "dir/o", "later", "zz"], "text"))
    git(workspace, "init", "-q", f"--object-format={algorithm}")
    git(workspace, "add", "-A", *(["-N"] if version == 3 else []))
    git(workspace, "update-index", "--index-version", version)
    content = (workspace / ".git/index").read_bytes()
    listed = [f"{each.mode:o} {each.id.hex()} {each.stage}\t{each.path}" for each in index.entries(content, size)]
    assert listed == git(workspace, "ls-files", "--stage").splitlines()
    with pytest.raises(ValueError):
        list(index.entries(content[:100], size))


@pytest.mark.parametrize("version", [2, 3, 4])
@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
def test_a_plain_index_is_listed_as_git_lists_it(workspace, version, algorithm):
    write_files(workspace, dict.fromkeys(["a", "dir/" + "n" * 200, "dir/tab\there", "é"], "text"))
    git(workspace, "init", "-q", f"--object-format={algorithm}")
    git(workspace, "add", "-A")
    git(workspace, "write-tree")  # This adds an optional extension.
    blob = git(workspace, "rev-parse", ":a").strip()
    conflict = "".join(f"100755 {blob} {stage}\tconflict\n" for stage in (1, 2, 3))
    subprocess.run(["git", "update-index", "--index-info"], cwd=workspace, input=conflict.encode(), check=True)
    if version == 3:
        git(workspace, "update-index", "--skip-worktree", "a")
    git(workspace, "update-index", "--index-version", version)

    entries = index.plain_entries((workspace / ".git/index").read_bytes(), algorithm)
    assert listing_of(entries) == subprocess.check_output(["git", "ls-files", "--stage", "-z"], cwd=workspace)


@pytest.mark.parametrize(
    "command",
    [
        "git update-index --split-index",
        "git sparse-checkout set --cone --sparse-index kept",
        "sed -i s/kept/KEPT/ .git/index",
        "truncate -s 10 .git/index",
    ],
)
def test_any_other_index_is_left_to_git(workspace, command):
    write_files(workspace, {"kept/a": "text", "other/b": "text"})
    git(workspace, "init", "-q")
    git(workspace, "add", "-A")
    git(workspace, "commit", "-qm", "first")
    assert len(index.plain_entries((workspace / ".git/index").read_bytes(), "sha1")) == 2
    subprocess.run(command, shell=True, cwd=workspace, check=True)
    assert index.plain_entries((workspace / ".git/index").read_bytes(), "sha1") is None

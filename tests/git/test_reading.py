"""Our readers of git's files, beside git's own."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox._git import config, index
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

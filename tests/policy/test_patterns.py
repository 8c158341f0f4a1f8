"""Patterns and rules match as their writer meant, or are refused by name."""

import os
import random
import subprocess
import unicodedata

import pytest

from sandbox import PolicyError, SandboxPolicy
from sandbox._workspace.patterns import Patterns
from tests.support import git, write_files

PIECES = [
    *"aAb1.-é/*?",
    *("*", "/", "**/", "/**", "/**/", "\\a", "\\*", "\\ ", " ", "\\", "[", "]", "!", "#", "[é]", "[^b]", "[b-a]"),
    *("[!A-Z]", "[a-b]", "[A-Z]", "[[:digit:]]", "[![:upper:]]", "[[:alpha:]1]", "[[:no:]]", "[]a]", "[a-]", "[\\]]"),
    *("[!]]", "[.-1]", "[a/]", "[[:a]"),
]
NAMES = ["a", "A", "b", "1", "ab", "a1", "A.b", "é", "aé", "-", "]", "*", "a ", "!a", "#", "[", "a\nb"]
DIRECTORIES = ["aa", "B", "aa/aa", "aa/B", "aa/B/aa"]


def random_lines(chance):
    def line():
        pieces = chance.choices(PIECES, k=chance.randint(1, 4))
        return chance.choice(["", "", "!", "aa/", "*"]) + "".join(pieces)

    # Versions of git disagree on a `**` that follows other characters in its name.
    lines = [line() for _ in range(chance.randint(1, 4))]
    return [each for each in lines if all("**" not in name or name == "**" for name in each.split("/"))]


def test_patterns_agree_with_git_check_ignore(workspace):
    git(workspace, "init", "-q")
    chance = random.Random(11)
    cases = {f"case{number}": random_lines(chance) for number in range(500)}
    paths = [*DIRECTORIES, *(f"{place}{name}" for place in ("", "aa/", "aa/B/") for name in NAMES)]
    for case, lines in cases.items():
        write_files(workspace, {f"{case}/.gitignore": "\n".join(lines) + "\n"})
        for directory in DIRECTORIES:
            (workspace / case / directory).mkdir()
    asked = os.fsencode("".join(f"{case}/{path}\0" for case in cases for path in paths))
    command = ["git", "-c", "core.excludesFile=/dev/null", "check-ignore", "--no-index", "-z", "--stdin"]
    ignored = set(os.fsdecode(subprocess.check_output(command, input=asked, cwd=workspace)).split("\0"))
    assert len(ignored) > 1000
    for case, lines in cases.items():
        exact, folding = Patterns(lines), Patterns(lines, fold=True)
        for path in paths:
            is_directory, expected = path in DIRECTORIES, f"{case}/{path}" in ignored
            assert exact.covers(path, is_directory) == expected, (lines, path)
            if exact.verdict(path, is_directory):
                assert exact.may_match(f"other\n{path}{'/' * is_directory}\nother"), (lines, path)
            if expected and not any(line.startswith("!") for line in lines):
                assert folding.covers(path, is_directory), (lines, path)
                assert folding.covers(path.lower(), is_directory), (lines, path)


@pytest.mark.parametrize(
    ("lines", "covered", "spared"),
    [
        (["[!A-Z]*.key"], "a.key", "a.txt"),
        (["key[[:digit:]]"], "KEY1", "keys"),
        (["[[:upper:]]*.key"], "A.key", "1.key"),
        (["*.key", "![A-Z1]*"], "a.key", "1.key"),
        (["*.key", "![!A-Z]*"], "A.key", "1.key"),
        (["cl?.txt"], "clé.txt", "clés.txt"),
        (["clé.txt"], unicodedata.normalize("NFD", "CLÉ.txt"), "cle.txt"),
        ([unicodedata.normalize("NFD", "clé.txt")], "clé.txt", "cle.txt"),
    ],
)
def test_folding_never_loses_a_match(lines, covered, spared):
    patterns = Patterns(lines, fold=True)
    assert (patterns.covers(covered, False), patterns.may_match(covered)) == (True, True)
    assert not patterns.covers(spared, False)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("secrets\\key.pem", "backslash"),
        ("secrets\\*.pem", "backslash"),
        ("*.{pem,key}", "braces"),
        ("cl[éè]", "not ASCII"),
        ("[[:digits:]]", "no class"),
        ("key[12", "never closed"),
        (" .env", "starts with a space"),
        (".env\u200b", "ZERO WIDTH SPACE"),
        ("my\xa0key", "NO-BREAK SPACE"),
    ],
)
def test_a_pattern_that_would_miss_its_file_is_refused(pattern, cause):
    with pytest.raises(ValueError, match=cause):
        SandboxPolicy(filesystem={"hidden": [pattern]})


def test_real_escapes_and_classes_are_accepted():
    patterns = ("\\#notes", "app/\\[é\\]", "key[[:digit:]]", "my key", "*\\.pem", "{{name}}/key")
    assert SandboxPolicy(filesystem={"hidden": patterns}).filesystem.hidden == patterns


@pytest.mark.parametrize("key", ["allow", "deny", "ask"])
def test_a_rule_copied_from_a_page_is_refused(key):
    for rule, cause in {"git\xa0push": "NO-BREAK SPACE", "git push \u2013force": "typographic dash"}.items():
        with pytest.raises(ValueError, match=cause):
            SandboxPolicy(commands={key: [rule]})
    assert getattr(SandboxPolicy(commands={key: ["git push --force"]}).commands, key) == ("git push --force",)


def test_a_policy_saved_as_gbk_is_never_misread(tmp_path):
    file = tmp_path / "policy.toml"
    file.write_bytes('filesystem.hidden = ["密码.txt"]'.encode("gbk"))
    with pytest.raises(PolicyError, match="Save the file as UTF-8"):
        SandboxPolicy.load(file)

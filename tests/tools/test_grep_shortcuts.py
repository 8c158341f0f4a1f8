"""`grep` passes over most files without decoding them or running RE2. That must never change a result."""

import random
from collections import Counter

import pytest

from sandbox import RequestError, SyncSandbox
from sandbox._base.text import decode, unix_lines
from sandbox._tools.builtin.expression import Expression
from tests.support import git, repository

pytestmark = pytest.mark.usefixtures("home")

LETTERS = ["a", "a", "b", "ab", "k", "K", "\N{KELVIN SIGN}", "é", "É", " ", "-"]
OPERATORS = ["|", "*", "+", "?", "{0}", "{2}", "(", ")", "(?i)", ".", "[ab]", "[^a]", "^", "$"]
ESCAPES = [r"\b", r"\B", r"\\", r"\A", r"\z", r"\C", r"\w", r"\n", r"\x00", r"\Q", r"\E"]


def test_no_text_that_matches_is_ruled_out():
    chance = random.Random(1)
    outcomes = Counter()
    for _ in range(3000):
        pattern = "".join(chance.choices(LETTERS * 3 + OPERATORS + ESCAPES, k=chance.randint(1, 6)))
        try:
            expression = Expression(pattern, case_insensitive=chance.random() < 0.2)
        except RequestError:
            continue
        for _ in range(20):
            text = "".join(chance.choices([*LETTERS, "\n", "\\"], k=chance.randint(0, 8))).encode()
            outcome = (expression.find(text, 0) is not None, expression.may_match(text))
            assert outcome != (True, False), (pattern, text)
            outcomes[outcome] += 1
    assert min(outcomes[True, True], outcomes[False, False]) > 5000


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        (r"\Bend|other", "weekend"),
        (r"\b-1|other", "x-1"),
        (r"\Qa\b\E", r"a\b"),
        (r"a\\b", r"a\b"),
        ("colou?r", "color"),
        ("x" * 100, "x" * 100),
    ],
)
def test_a_match_that_starts_otherwise_than_it_seems(pattern, text):
    expression = Expression(pattern, case_insensitive=False)
    assert expression.find(text.encode(), 0) is not None
    assert expression.may_match(text.encode())


@pytest.mark.parametrize("pattern", ["needle", r"\bneedle\b", r"^needle\(\w+", "need(le|ful)"])
def test_a_text_without_the_start_of_the_pattern_is_ruled_out(pattern):
    assert not Expression(pattern, case_insensitive=False).may_match(b"no nee dle")


def generated_file(chance):
    words = ["needle", "Needle", "nee", "dle", "un café", "naïve", "hay", " ", "\r"]
    lines = ["".join(chance.choices(words, k=chance.randint(0, 3))) for _ in range(chance.randint(0, 4))]
    if chance.random() < 0.1:
        lines.insert(0, "hay " * 40_000)  # This is more than the first read takes.
    text = chance.choice(["\n", "\n", "\r\n", "\r"]).join(lines)
    data = text.encode(
        chance.choice(["utf-8", "utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
    )
    if chance.random() < 0.2:
        at = chance.randint(0, len(data))
        data = data[:at] + chance.choice([b"\0", b"\xff", b"\xc3"]) + data[at:]
    return data


@pytest.mark.parametrize("encoding", [None, "cp1252", "utf-16"])
def test_a_tree_gives_what_decoding_and_searching_each_line_gives(workspace, encoding):
    chance = random.Random(2)
    decoded = {}
    for number in range(80):
        data = generated_file(chance)
        (workspace / f"{number:02}").write_bytes(data)
        decoded[f"{number:02}"] = decode(data, encoding)
    texts = {name: unix_lines(each.text) for name, each in decoded.items() if each is not None}
    guesses = sum(decoded[name].is_guess for name in texts)

    with SyncSandbox(workspace, "read-only") as box:
        for pattern in ("needle", "^needle", "dle$", "café", r"\bnee", "(?i)NEEDLE", "\ufeff"):
            expression = Expression(pattern, case_insensitive=False)
            expected = []
            for name, text in texts.items():
                for number, line in enumerate(text.encode(errors="replace").split(b"\n"), 1):
                    if expression.find(line, 0) is not None:
                        expected.append((name, number))
            result = box.call("grep", {"pattern": pattern, "encoding": encoding})
            assert [(match["path"], match["line"]) for match in result.details["matches"]] == expected
            assert result.details["skipped"] == {"binary": len(decoded) - len(texts)}
            assert (f"The encoding of {guesses} of the files" in result.text) == (guesses > 0)


def test_gits_configuration_is_searched_as_it_is_shown(workspace):
    git(repository(workspace), "config", "remote.origin.url", "https://me:hunter2@example.com/project")
    with SyncSandbox(workspace, "read-only") as box:
        assert box.call("grep", {"pattern": "hunter2", "path": ".git"}).details["count"] == 0
        assert box.call("grep", {"pattern": "https://example", "path": ".git"}).details["count"] == 1

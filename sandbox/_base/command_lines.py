"""Which files a command line from someone's settings would run. No I/O."""

import itertools
import posixpath
import re
import shlex
from collections.abc import Iterator

_INTERPRETER = re.compile(
    r"(ba|da|z|k)?sh|python[\d.]*|node|bun|deno|perl|ruby|php|pwsh|awk|sed|env|exec|source|\.|tsx|ts-node"
)
# These take a subcommand or two, and then a script or another program.
_RUNNER = re.compile(r"uvx?|poetry|pipenv|pdm|npx|bunx|pnpm|yarn|bundle|timeout|nice|nohup|time|command")
_RUNNERS_WORD = re.compile(r"run|exec|dlx|x|\d+(\.\d+)?[smh]?")
_SHELLS_LINE_OPTION = re.compile(r"-[a-z]*c")
_KEYWORDS = ("if", "then", "else", "elif", "do", "while", "until", "!")
_ROOT_NAME = r"(?:PWD|[A-Z]+_PROJECT_DIR)"
_PROJECT = re.compile(rf"\$\(git rev-parse --show-toplevel\)|\$\{{{_ROOT_NAME}(?::?-[^{{}}]*)?\}}|\${_ROOT_NAME}\b")
_HOME = re.compile(r"\$\{HOME\}|\$HOME\b")
_MAX_NESTING = 3


def files_run_by(line: str, nesting: int = _MAX_NESTING) -> Iterator[str]:
    """Each program that is named by a path, and each script that is given to an interpreter.

    A path is absolute, starts with `~`, or counts from the project's root.
    """
    expected: str | None = "program"
    is_shell = False
    words = _words(_HOME.sub("~", _PROJECT.sub(".", line)))
    for previous, word in itertools.pairwise(["", *words]):
        name = posixpath.basename(word)
        if not word.strip(";&|(){\n") or (expected == "program" and word in _KEYWORDS):
            expected = "program"
        elif expected == "line":
            yield from files_run_by(word, nesting - 1) if nesting else ()
            expected = None
        elif expected == "script" and is_shell and _SHELLS_LINE_OPTION.fullmatch(word):
            expected = "line"
        elif expected == "script" and not is_shell and word in ("-c", "-e", "-m"):
            expected = None
        elif expected == "script" and _RUNNERS_WORD.fullmatch(word):
            continue
        elif expected == "script" and previous.startswith("--") and word.replace("-", "_").isidentifier():
            continue  # an option's value, as in `uv run --with rich hook.py`
        elif expected and not word.startswith(("-", "$", "%")) and "=" not in word:
            starts_another = _INTERPRETER.fullmatch(name) or _RUNNER.fullmatch(name)
            if "/" in word or (expected == "script" and "." in word and not starts_another):
                yield word
            expected = "script" if starts_another else None
            is_shell = name.endswith("sh")


def _words(line: str) -> list[str]:
    lexer = shlex.shlex(line, posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace, lexer.whitespace_split = " \t\r", True
    try:
        return list(lexer)
    except ValueError:
        return line.split()

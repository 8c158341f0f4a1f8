"""Commands that run another command, and how to find the one inside."""

import getopt
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from .shell_syntax import Argv, Computed, Doubt, variable_doubts


class _Wrapper(NamedTuple):
    short_options: str = ""  # as getopt spells them
    long_options: str = ""
    operands: int = 0  # between the options and the command


_WRAPPERS = {
    "!": _Wrapper(),
    "builtin": _Wrapper(),
    "busybox": _Wrapper(),
    "command": _Wrapper("pvV"),
    "coproc": _Wrapper(),
    "doas": _Wrapper("nu:"),
    "env": _Wrapper("i0vu:C:", "ignore-environment null unset= chdir="),
    "exec": _Wrapper("cla:"),
    "flock": _Wrapper("sxenow:E:", "shared exclusive nonblock close timeout=", operands=1),
    "ionice": _Wrapper("tc:n:", "class= classdata="),
    "nice": _Wrapper("n:0123456789", "adjustment="),
    "nohup": _Wrapper(),
    "setsid": _Wrapper("cfw", "ctty fork wait"),
    "stdbuf": _Wrapper("i:o:e:", "input= output= error="),
    "sudo": _Wrapper("EHknSu:g:", "preserve-env non-interactive user= group="),
    "taskset": _Wrapper("ac", "cpu-list", operands=1),
    "time": _Wrapper("apvf:o:", "portability verbose format= output="),
    "timeout": _Wrapper("vk:s:", "foreground preserve-status verbose kill-after= signal=", operands=1),
    "xargs": _Wrapper("0rtxa:d:E:I:L:n:P:s:", "null no-run-if-empty verbose arg-file= delimiter= max-args= max-procs="),
}
_MAX_OPTION_WORDS = 200  # getopt takes quadratic time
_SHELLS = {"sh", "ash", "bash", "dash", "ksh", "zsh"}
_FIND_ACTIONS = {"-exec", "-execdir", "-ok", "-okdir"}


def inner_commands(argv: Argv) -> Iterator[Argv | str | Doubt]:
    """What `argv` goes on to run: an argv, shell text, or something that cannot be told."""
    program, arguments = argv[0].rpartition("/")[2], argv[1:]
    if program in _WRAPPERS:
        yield from _wrapped(program, arguments)
    elif program in _SHELLS:
        yield from _shell(program, arguments)
    elif program == "find":
        yield from _find(arguments)
    elif program in ("eval", "watch", "trap"):
        yield from _computed_doubts(program, arguments)
        code = arguments[1:] if arguments[:1] == ("--",) else arguments
        if code[:1] != ("-",):
            yield " ".join(code[:1] if program == "trap" else code)
    elif program in ("export", "declare", "local", "readonly", "typeset"):
        for setting in (word for word in arguments if "=" in word):
            yield from variable_doubts(setting.strip("'\"").partition("=")[0].removesuffix("+"))
    elif program == "alias":
        yield Doubt("an alias changes what a command's name runs")


def _computed_doubts(program: str, words: Argv) -> Iterator[Doubt]:
    if any(isinstance(word, Computed) for word in words):
        yield Doubt(f"what {program} runs depends on a word that is computed at run time")


def _wrapped(program: str, arguments: Argv) -> Iterator[Argv | Doubt]:
    wrapper = _WRAPPERS[program]
    head = list(arguments[:_MAX_OPTION_WORDS])
    try:
        pairs, rest = getopt.getopt(head, wrapper.short_options, wrapper.long_options.split())
    except getopt.GetoptError as error:
        yield Doubt(f"{program}'s option {error.opt[:40]!r} is not understood")
        pairs, rest = [], [word for word in head if not word.startswith("-")]
    rest += arguments[_MAX_OPTION_WORDS:]
    options = dict(pairs)
    if program == "command" and options.keys() & {"-v", "-V"}:
        return
    settings = list(takewhile(lambda word: "=" in word, rest))
    for setting in settings:
        yield from variable_doubts(setting.partition("=")[0])
    inner = tuple(rest[len(settings) + wrapper.operands :])
    yield from _computed_doubts(program, arguments[: len(arguments) - len(inner)])
    if program == "xargs" and inner:
        inner = _with_holes(inner, options["-I"]) if "-I" in options else (*inner, Computed("…"))
    yield inner


def _with_holes(argv: Argv, marker: str) -> Argv:
    return tuple(Computed(word) if marker in word else word for word in argv)


def _shell(program: str, arguments: Argv) -> Iterator[str | Doubt]:
    flags, place = "", 0
    while place < len(arguments) and (word := arguments[place]).startswith(("-", "+")):
        letters = "" if word.startswith("--") else word[1:]
        flags += letters
        place += 1 + letters.lower().count("o") + (word in ("--rcfile", "--init-file"))
    yield from _computed_doubts(program, arguments[: place + 1])
    if "c" in flags:
        yield from (word.strip('"') if isinstance(word, Computed) else word for word in arguments[place : place + 1])
    elif arguments != ("--version",) and (
        "s" in flags or place >= len(arguments) or arguments[place].startswith(("/dev/", "/proc/"))
    ):
        yield Doubt(f"{program} would read commands from its input")


def _find(arguments: Argv) -> Iterator[Argv | Doubt]:
    yield from _computed_doubts("find", arguments)
    start = None
    for place, word in enumerate((*arguments, ";")):
        if start is None or (word in _FIND_ACTIONS and place == start):
            start = place + 1 if word in _FIND_ACTIONS else None
        elif word == ";" or (word == "+" and arguments[place - 1] == "{}"):
            yield _with_holes(arguments[start:place], "{}")
            start = None
        elif word in _FIND_ACTIONS:
            yield Doubt("find's actions are nested")

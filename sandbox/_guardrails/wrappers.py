"""Commands that run another command, and how to find the one inside.

Without this, `env git push` would get past a rule that denies `git push`.
"""

import getopt
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from .shell_syntax import Argv, Computed, Unjudgeable, check_assignment, has_computed_word


class _Wrapper(NamedTuple):
    """Options are spelt as getopt wants them. One that is not listed makes the command unjudgeable."""

    short_options: str = ""
    long_options: str = ""
    operands: int = 0  # So many words stand between the options and the command.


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
_MAX_OPTION_WORDS = 200  # getopt takes quadratic time.
SHELLS = {"sh", "ash", "bash", "dash", "ksh", "zsh"}
_SHELL_OPTIONS_WITH_A_FILE = ("--rcfile", "--init-file")
_EVALUATORS = {"eval", "watch", "trap"}  # Their arguments are shell text.
_DECLARATIONS = {"export", "declare", "local", "readonly", "typeset"}
_FIND_ACTIONS = {"-exec", "-execdir", "-ok", "-okdir"}


def inner_commands(argv: Argv) -> Iterator[Argv | str | Unjudgeable]:
    """What `argv` goes on to run: an argv, shell text, or something that cannot be told."""
    program = argv[0].rpartition("/")[2]
    arguments = argv[1:]
    if program in _WRAPPERS:
        yield from _run_by_wrapper(program, arguments)
    elif program in SHELLS:
        yield from _run_by_shell(program, arguments)
    elif program == "find":
        yield from _run_by_find(arguments)
    elif program in _EVALUATORS:
        yield from _run_by_evaluator(program, arguments)
    elif program in _DECLARATIONS:
        yield from _check_declarations(arguments)
    elif program == "alias":
        yield Unjudgeable("an alias changes what a command's name runs")


def _check_not_computed(program: str, words: Argv) -> Iterator[Unjudgeable]:
    """A computed word may become several, and so move the place where the inner command starts."""
    if has_computed_word(words):
        yield Unjudgeable(f"what {program} runs depends on a word that is computed at run time")


def _check_declarations(arguments: Argv) -> Iterator[Unjudgeable]:
    for word in arguments:
        if "=" in word:
            # A computed word still has its quotes, as in `export "PATH+=:$HOME"`.
            variable, _, _value = word.strip("'\"").partition("=")
            yield from check_assignment(variable.removesuffix("+"))


def _run_by_evaluator(program: str, arguments: Argv) -> Iterator[str | Unjudgeable]:
    yield from _check_not_computed(program, arguments)
    words = arguments
    if words[:1] == ("--",):
        words = words[1:]
    if words[:1] == ("-",):
        return  # `trap - SIGNAL` removes a handler.
    if program == "trap":
        words = words[:1]  # The rest are signals.
    yield " ".join(words)


def _run_by_wrapper(program: str, arguments: Argv) -> Iterator[Argv | Unjudgeable]:
    wrapper = _WRAPPERS[program]
    first_words = list(arguments[:_MAX_OPTION_WORDS])
    try:
        pairs, after_options = getopt.getopt(first_words, wrapper.short_options, wrapper.long_options.split())
    except getopt.GetoptError as error:
        yield Unjudgeable(f"{program}'s option {error.opt[:40]!r} is not understood")
        # Guess where the command starts, so that `deny` rules still see it.
        pairs = []
        after_options = [word for word in first_words if not word.startswith("-")]
    after_options += arguments[_MAX_OPTION_WORDS:]
    options = dict(pairs)
    if program == "command" and ("-v" in options or "-V" in options):
        return  # It only describes the command.

    assignments = list(takewhile(lambda word: "=" in word, after_options))
    for assignment in assignments:
        variable, _, _value = assignment.partition("=")
        yield from check_assignment(variable)
    inner = tuple(after_options[len(assignments) + wrapper.operands :])
    before_inner = arguments[: len(arguments) - len(inner)]
    yield from _check_not_computed(program, before_inner)

    if program == "xargs" and inner:
        inner = _with_xargs_input(inner, options.get("-I"))
    yield inner


def _with_xargs_input(argv: Argv, marker: str | None) -> Argv:
    """The words that xargs reads from its input replace a marker, or else go at the end."""
    if marker is None:
        return (*argv, Computed("…"))
    return _computed_at_marker(argv, marker)


def _computed_at_marker(argv: Argv, marker: str) -> Argv:
    return tuple(Computed(word) if marker in word else word for word in argv)


def _run_by_shell(program: str, arguments: Argv) -> Iterator[str | Unjudgeable]:
    flags, option_words = _read_shell_options(arguments)
    yield from _check_not_computed(program, arguments[: option_words + 1])
    operand = arguments[option_words] if option_words < len(arguments) else None

    if "c" in flags:
        if isinstance(operand, Computed):
            yield operand.strip('"')  # `deny` rules can still judge the parts that are written out.
        elif operand is not None:
            yield operand
        return
    if arguments == ("--version",):
        return
    # A script under /dev or /proc, such as /dev/stdin, is the shell's input by another name.
    if "s" in flags or operand is None or operand.startswith(("/dev/", "/proc/")):
        yield Unjudgeable(f"{program} would read commands from its input")


def _read_shell_options(arguments: Argv) -> tuple[str, int]:
    """The one-letter flags, and how many words the options take up with their values."""
    flags = ""
    position = 0
    while position < len(arguments) and arguments[position].startswith(("-", "+")):
        word = arguments[position]
        position += 1
        if word in _SHELL_OPTIONS_WITH_A_FILE:
            position += 1
        elif not word.startswith("--"):
            letters = word[1:]
            flags += letters
            position += letters.lower().count("o")  # Each takes a word, as in `-eo pipefail`.
    return flags, position


def _run_by_find(arguments: Argv) -> Iterator[Argv | Unjudgeable]:
    yield from _check_not_computed("find", arguments)
    command_start = None  # This is set between an action and its end.
    # The added `;` has a last command judged even if nothing ends it.
    for position, word in enumerate((*arguments, ";")):
        if word in _FIND_ACTIONS:
            # In `-name -exec -exec rm`, the first `-exec` is only the value of a test.
            if command_start is None or command_start == position:
                command_start = position + 1
            else:
                yield Unjudgeable("find's actions are nested")
        elif command_start is not None:
            ends_batch = word == "+" and arguments[position - 1] == "{}"
            if word == ";" or ends_batch:
                yield _computed_at_marker(arguments[command_start:position], "{}")
                command_start = None

import shlex
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox._guardrails.rules import MAX_COMMAND_CHARACTERS, CommandRules
from sandbox._policy.sections import Commands

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
WRAPPERS = ["env", "xargs", "sh", "bash", "find", "timeout", "nice", "eval", "trap", "time", "command", "exec", "sudo"]
LISTED = CommandRules(
    Commands(
        allow=["git", "echo", "cat", "export", "[", "npm test", "> a.py", "> é.txt", *WRAPPERS],
        deny=["git push"],
        ask=["git commit"],
    )
)
DENYING = CommandRules(Commands(deny=["git push", "rm -rf", "npm publish --force"], ask=["curl"]))
PLACES = [
    "{}",
    "echo a; {}",
    "echo a && {}",
    "echo a || {}",
    "echo a | {}",
    "echo a & {}",
    "echo a\n{}",
    "echo a # note\n{}",
    "( {} )",
    "echo $( {} )",
    'echo "a $( {} )"',
    "cat <( {} )",
    "echo a > >( {} )",
    "A=$( {} )",
    "echo ${{A:-$( {} )}}",
    "if echo a; then {}; fi",
    "for a in b; do {}; done",
    "case a in a) {};; esac",
    "f() {{ {}; }}",
    "sh -c {quoted}",
    "bash -o pipefail -ec {quoted}",
    "eval {quoted}",
    "trap {quoted} EXIT",
]
PREFIXED = [
    "env -i A=1 {}",
    "echo a | xargs -n 1 {}",
    r"find . -name a -exec {} \;",
    "find . -exec echo {{}} + -execdir {} {{}} +",
    "timeout -s KILL 5 nice -n 1 {}",
    "time {}",
    "command {}",
    "exec {}",
    "sudo -u me {}",
    "! {}",
    "A=1 {} 2>&1",
    "echo `{}`",
    "cat <<END\n$({})\nEND",
]


def placed(place, command):
    return place.format(command, quoted=shlex.quote(command))


@pytest.mark.parametrize("place", PLACES + PREFIXED)
def test_every_part_is_judged(place):
    assert LISTED.judge(placed(place, "git status")).action == "allow"
    assert LISTED.judge(placed(place, "git commit"))[:2] == ("ask", "git commit")
    assert LISTED.judge(placed(place, "make"))[:2] == ("deny", None)
    assert LISTED.judge(placed(place, "git push"))[:2] == ("deny", "git push")
    assert DENYING.judge(placed(place, "git push"))[:2] == ("deny", "git push")


@seeded
@given(st.lists(st.sampled_from(PLACES), max_size=3), st.sampled_from(["git push", "git commit", "git status", "make"]))
def test_nesting_never_softens_a_verdict(places, command):
    nested = command
    for place in places:
        nested = placed(place, nested)
    assert LISTED.judge(nested)[:2] == LISTED.judge(command)[:2] or command == "git status"
    assert (DENYING.judge(nested).action == "deny") == (command == "git push")


@seeded
@given(
    st.lists(
        st.sampled_from(["git", "push", "commit", "env", "npm", "test", "-C", "a b", "it's", "", "$x", ";"]), min_size=1
    )
)
def test_an_argv_and_its_shell_spelling_agree(argv):
    assert LISTED.judge(argv)[:2] == LISTED.judge(shlex.join(argv))[:2]


@seeded
@given(
    st.lists(
        st.sampled_from([" ", "git", "push", "a=1", "'a; b'", '"$a|"', "''", " && git", ";git", "|git", "-a"])
    ).map("".join)
)
def test_text_that_is_read_without_the_parser_gets_the_parsers_verdict(tail):
    command = f"git {tail} a"
    assert DENYING.judge(command)[:2] == DENYING.judge(f"{command} # a comment takes the parser")[:2]


PIECES = [
    " marker ",
    "marker",
    " echo ",
    "a",
    " ",
    "\n",
    "\r",
    "\\",
    "\\\n",
    "'",
    '"',
    "`",
    "$(",
    ")",
    "(",
    "${a:-",
    "}",
]
PIECES += ["#", ";", "|", "$", "<<E\n", "<<'E'\n", "\nE\n", "<(", "$'", "{", "="]


@settings(seeded, max_examples=60)
@given(st.lists(st.sampled_from(PIECES), min_size=3, max_size=12).map("".join))
def test_bash_runs_nothing_unlisted_in_text_that_is_allowed(tmp_path_factory, tail):
    """Every prefix is judged, as if the command arrived a byte at a time. Bash has no PATH, so only builtins run."""
    rules = CommandRules(Commands(allow=["echo"]))
    allowed = [text for end in range(len(tail) + 1) if rules.judge(text := f"echo {tail[:end]}").action == "allow"]
    script = 'command_not_found_handle() { echo "$1" >&2; echo UNLISTED >&2; }; for text; do (eval "$text"); done'
    done = subprocess.run(
        [shutil.which("bash"), "-c", script, "bash", *allowed],
        env={"PATH": "/nonexistent"},
        cwd=tmp_path_factory.getbasetemp(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    assert b"UNLISTED" not in done.stderr


@pytest.mark.parametrize(
    "command",
    [
        "git 'push'",
        'g""it pu\\sh',
        "gi\\\nt push",
        "/usr/bin/git push",
        "git -C there --no-pager push",
        "git >log push",
        "echo a\n\\git push",
        "cat <<END\n`git push`\nEND",
        "rm -v -rf a",
        "npm publish a --force",
        "curl example.com; git push",
    ],
)
def test_a_denied_command_is_recognised_however_it_is_spelt(command):
    assert DENYING.judge(command).action == "deny"


@pytest.mark.parametrize(
    "command",
    [
        "git pushy",
        "git stash push",
        "git log -S push",
        "echo git push",
        "cat <<'E'\n$(git push)\nE",
        "rm a",
        "$TOOL",
        "",
    ],
)
def test_what_only_resembles_a_denied_command_runs(command):
    assert DENYING.judge(command).action == "allow"


@pytest.mark.parametrize(
    "command",
    [
        "$TOOL status",
        "git $VERB",
        "git pus?",
        "git {push,pull}",
        "echo push | xargs git",
        "echo make | sh",
        'sh -c "$SCRIPT"',
        'eval "$SCRIPT"',
        "env -S 'make all'",
        "PATH=. git status",
        "export LD_PRELOAD=a.so",
        "export 'PATH=.'",
        "a=b -<<-E\nE",
        "echo $((count))",
        "echo ${a@P}",
        "echo 'unclosed",
        "[ a > main.py ]",
        "[ ! a = a || make ]",
        "a=$ make",
        "echo a\n{}",
        "echo \"${a:-'$(make)'}\"",
        "cat <<E\n\tE\necho '$(make)'\nE",
        "env " * 20 + "git status",
    ],
)
def test_what_cannot_be_judged_is_refused_under_an_allow_list(command):
    verdict = LISTED.judge(command)
    assert verdict.action == "deny" and "cannot be checked" in verdict.reason


@pytest.mark.parametrize(
    "command",
    [
        'git add *.py "$HOME/a" && npm test -- --watch=false',
        "git \\\n  status 2>&1 | cat > 'é.txt'  # done",
        "[ -f a ] && echo $((1 + 2)) ${A:-b} $?",
        "cat > a.py <<'END'\nprint(`x`, '$(y)')\nEND\n",
        "git tag -m \"$(cat <<'END'\nA `note`\nEND\n)\" v1",
        "command -v make",
        "bash script.sh",
    ],
)
def test_everyday_shell_passes_an_allow_list(command):
    assert LISTED.judge(command).action == "allow"


WRITES = ["echo x >F", ">F", "echo 2>>F", "echo &>F", "echo &>>F", "echo >|F", "echo >&F", "echo $(>F)", ">F echo"]
WRITES += ["{ echo; } >F", "cat <<E >F\nx\nE", "sh -c 'echo >F'", "echo 2>&1 >'F' more", "f() { echo; } >F"]


@pytest.mark.parametrize("command", WRITES)
def test_a_redirection_that_writes_a_file_is_judged(command):
    command = command.replace("F", "main.py")
    assert "`> main.py` writes a file" in LISTED.judge(command).reason
    programs = ["echo", "cat", "sh"]
    for rules, action in [
        (Commands(allow=[*programs, "> other.py"]), "deny"),
        (Commands(allow=[*programs, "> main.py"]), "allow"),
        (Commands(allow=[*programs, ">"]), "allow"),
        (Commands(allow=[*programs, ">"], deny=["> main.py"]), "deny"),
        (Commands(ask=[">"]), "ask"),
        (Commands(deny=["rm"]), "allow"),
    ]:
        assert CommandRules(rules).judge(command).action == action


@pytest.mark.parametrize("tail", [">/dev/null 2>&1", "&>/dev/null", ">&2", ">&-", "3>&1-", "<file", "'>a'", "<<<a"])
def test_a_redirection_that_writes_no_file_needs_no_rule(tail):
    assert LISTED.judge(f"echo {tail}").action == "allow"


@pytest.mark.parametrize("tail", [">$FILE", ">&$FILE", "<>file", ">&2a", ">/dev/null'x'", "2<file >/dev/stderr"])
def test_a_redirection_that_may_write_a_file_needs_one(tail):
    assert LISTED.judge(f"echo {tail}").action == "deny"


REDIRECTING = [">", ">", "<", "&", "|", "2", "-", "a", " ", " ", "'", "\\", "\n", ";", "echo ", "[ a ", " ]", "$(", ")"]


@settings(seeded, max_examples=60)
@given(st.lists(st.sampled_from(REDIRECTING), min_size=3, max_size=10).map("".join))
def test_bash_writes_no_file_in_text_that_is_allowed(tmp_path_factory, tail):
    rules = CommandRules(Commands(allow=["echo", "["]))
    texts = [form.format(tail[:end]) for end in range(len(tail) + 1) for form in ("echo {}", "[ a {} ]")]
    allowed = [text for text in texts if rules.judge(text).action == "allow"]
    directory = tmp_path_factory.mktemp("empty")
    command = [shutil.which("bash"), "-c", 'for text; do (eval "$text"); done', "bash", *allowed]
    subprocess.run(command, env={"PATH": "/nonexistent"}, cwd=directory, stdin=subprocess.DEVNULL, capture_output=True)
    assert not list(directory.iterdir())


def test_an_allow_rule_is_an_exact_prefix_and_its_refusal_lists_the_rules():
    assert LISTED.judge("./git status").action == LISTED.judge("npm -g test").action == "deny"
    assert "'npm test'" in LISTED.judge("npm install").reason
    assert "\x1b" not in LISTED.judge(["make", "\x1b[2J"]).reason


def test_huge_input_gets_a_verdict():
    assert "too long" in DENYING.judge("a" * (MAX_COMMAND_CHARACTERS + 1)).reason
    assert DENYING.judge("echo $(" * 2000 + "git push" + ")" * 2000).action == "deny"
    assert "too long" in DENYING.judge("cat <<E\n" + "a $b " * 200_000 + "\nE").reason

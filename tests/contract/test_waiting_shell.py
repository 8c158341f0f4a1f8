"""A shell that was started ahead of time behaves as one that was not."""

import itertools
import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

from tests.checkouts import among
from tests.support import eventually, host_processes

pytestmark = pytest.mark.anyio
SHOWS_ARGUMENTS = "wc -c </proc/$$/cmdline; :"
SCRIPTS = r"""
echo "$0 $# $* $- $? $_ $SHLVL $LINENO $SECONDS ${BASH_ENV-unset} ${OLDPWD-unset} $BASH_SUBSHELL $OPTIND ${!-none}"
echo "$BASH_EXECUTION_STRING" "${BASH_SOURCE[@]}" "${FUNCNAME[@]}" "${BASH_LINENO[@]}" "$BASH_COMMAND" '\''
env
set -o; shopt; trap; alias; hash; umask; ulimit -a; declare -F; jobs; dirs
compgen -v | grep -vx PIPESTATUS
ls /proc/self/fd
grep -E '^(Sig(Blk|Ign|Cgt)|Cap|NoNew|Seccomp:)' /proc/self/status
test "$(cut -d' ' -f5 /proc/$$/stat)" = $$
cat /proc/$$/comm
sh -c 'cat /proc/$PPID/comm'
sh -c 'kill -SEGV $$'
kill -TERM $$
kill -HUP $$
yes | head -n 1
no-such-program
./absent; /
if then
echo 'unclosed
echo $(fi)
echo ${unset?is missing}
echo $((1 / 0))
return 3
break
exit 300
exit nonsense
cd absent
readonly a=1; a=2
f() { caller; echo $LINENO; absent; }; f
cat; read -r line; echo "$? $line"
cat <<END
echo a >&3
exec 3<&0 4>&1; echo b >&4
exec printf '%s\n' replaced
alias a='echo b'; shopt -s expand_aliases
set -n; echo never
echo é\ \	'!' "!!" # comment
-x
false
""".strip().split("\n")
_OF_ONE_RUN = re.compile(r"sandbox-[0-9a-f]+|HOSTNAME=\w+|(/proc/| = |test |TERM |HUP )[0-9]+| *[0-9]+ (?=Segm)")
FRAMES = [
    "{}",
    "\n\n{}\necho after $? $LINENO",
    "set -eu; {}; echo after",
    "set -x; {}",
    "trap 'echo ended $?' EXIT; trap 'echo failed $LINENO' ERR\n{}",
    "true && {}",
    "( {}\n) | cat",
    "set -v\n{}",
]


async def is_waiting(box, **options):
    """A command that comes too early gets a shell of its own, so several are tried."""
    for _ in range(20):
        await anyio.sleep(0.02)
        if int((await box.run(SHOWS_ARGUMENTS, **options)).stdout) < 30:
            return True
    return False


async def outcomes(box, scripts, **options):
    found = []
    for script in scripts:
        await anyio.sleep(0.01)  # for the next shell to be started
        done = await box.run(script, timeout=60, **options)
        stdout, stderr = (_OF_ONE_RUN.sub("", each) for each in (done.stdout, done.stderr))
        # The parts of a pipeline are traced in any order.
        found.append(
            (script, done.exit_code, done.killed, stdout, sorted(stderr.splitlines()) if "-x" in script else stderr)
        )
    return found


@among("bubblewrap", "docker")
async def test_hundreds_of_scripts_end_alike(open_box):
    scripts = [frame.replace("{}", script) for frame, script in itertools.product(FRAMES, SCRIPTS)]
    assert len(scripts) > 300
    async with open_box(waiting_shell=False) as plain, open_box(waiting_shell=True) as ahead:
        for some, options in ((scripts, {}), (SCRIPTS, {"stdin": "one\ntwo", "env": {"A": "1"}})):
            assert [await is_waiting(box, **options) for box in (plain, ahead)] == [False, True]
            for ours, theirs in zip(
                await outcomes(ahead, some, **options), await outcomes(plain, some, **options), strict=True
            ):
                assert ours == theirs
            assert await is_waiting(ahead, **options)


@among("bubblewrap", "docker", "trusted")
async def test_each_command_gets_its_own_directory_and_variables(open_box, workspace):
    (workspace / "start").write_text("echo from the file")
    async with open_box(waiting_shell=True) as box:
        await box.run("mkdir d")
        assert (await box.run("cd ..; rmdir d; mkdir d; touch d/new", cwd="d")).exit_code == 0
        assert await is_waiting(box, cwd="d")
        (workspace / "d").rename(workspace / "old")
        (workspace / "d").mkdir()
        assert (await box.run("ls", cwd="d")).stdout == ""
        for env, shown in (
            ({"A": "1"}, "1"),
            ({}, ""),
            ({"BASH_ENV": "./start"}, "from the file"),
            ({"POSIXLY_CORRECT": "1"}, ""),
        ):
            for _ in range(2):
                assert (await box.run("echo $A", env=env)).stdout.strip() == shown
        for size in (16_000, 16_300, 16_384, 17_000):
            await box.run("true")
            assert (await box.run(f"echo {'x' * size}")).stdout == "x" * size + "\n"


@among("bubblewrap")
async def test_no_command_meets_it_and_its_death_costs_nothing(open_box):
    def waiting():
        return [
            pid for pid in host_processes("bash") if os.path.realpath(f"/proc/{pid}/cwd") == str(box.workspace.root)
        ]

    shells = ["sh", "-c", "cat /proc/[0-9]*/comm | grep -c bash"]
    async with open_box(waiting_shell=True) as box:
        await box.run("true")
        assert await is_waiting(box)
        await eventually(waiting)
        assert (await box.run(shells)).stdout == "0\n"
        await box.run("true")
        await eventually(waiting)
        os.kill(pid := waiting()[0], signal.SIGKILL)
        await eventually(lambda: not Path(f"/proc/{pid}").exists())
        assert (await box.run("echo fine")).stdout == "fine\n"
        await box.run("sleep 100 &")
        assert not await is_waiting(box)


@among("bubblewrap")
async def test_an_idle_sandbox_keeps_only_its_supervisor(open_box, monkeypatch):
    monkeypatch.setattr("sandbox._commands.provisioning._IDLE_SECONDS", 0.5)

    def processes():
        found = []
        for path in Path("/proc").glob("[0-9]*/mountinfo"):
            with suppress(OSError):
                if f" {box.workspace.root} " in path.read_text():
                    found.append(path)
        return found

    async with open_box(waiting_shell=True) as box:
        await box.run("echo kept >/tmp/file")
        await eventually(lambda: len(processes()) == 1)
        assert (await box.run("cat /tmp/file")).stdout == "kept\n"
        assert await is_waiting(box)

        job = await box.start("read -r code; exit $code")
        await anyio.sleep(1)
        await job.write("7\n")
        assert await job.wait() == 7

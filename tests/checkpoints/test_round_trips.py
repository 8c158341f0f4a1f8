"""Random trees, random changes: a rollback gives the first tree back, and the patch gives the second."""

import errno
import itertools
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sandbox._base import lines
from sandbox._trees.entry import CHUNK
from tests.checkpoints.trees import bound_by_modes, git_apply, history_of, picture
from tests.support import REPOSITORY, write_files

NAMES = ["a", "b", "c d", 'q"\\', "new\nline", "é", os.fsdecode(b"\xff"), "-x"]
paths = st.lists(st.sampled_from(NAMES[:2]) | st.sampled_from(NAMES), min_size=1, max_size=3).map("/".join)
texts = st.lists(st.sampled_from([b"x\n", b"y\n", b"z\r\n", b"-- a\n", b"\n", b"\xe9", b"end"]), max_size=20)
contents = texts.map(b"".join) | st.binary(max_size=80) | st.just(2 * CHUNK)
git_steps = st.one_of(
    st.tuples(st.just("write"), paths, contents),
    st.tuples(st.just("link"), paths, paths | st.sampled_from(["../outside", "../outside/canary", "."])),
    st.tuples(st.just("remove"), paths, st.none()),
    st.tuples(st.just("move"), paths, paths),
    st.tuples(st.just("chmod"), paths, st.just(0o755)),
)
steps = git_steps | st.one_of(
    st.tuples(st.just("chmod"), paths, st.sampled_from([0, 0o200, 0o400, 0o555, 0o4755, 0o1777])),
    st.tuples(st.sampled_from(["mkdir", "fifo"]), paths, st.none()),
    st.tuples(st.just("hard link"), paths, st.none()),
)
quick = settings(max_examples=100)


def apply(tree, plan):
    for action, name, argument in plan:
        path = tree / name
        with suppress(OSError):
            if action == "chmod":
                if has_no_link(path):
                    path.chmod(argument)
                continue
            for parent in reversed(Path(name).parents[:-1]):
                if (tree / parent).is_symlink() or not (tree / parent).is_dir():
                    remove(tree / parent)
                    (tree / parent).mkdir()
            remove(path)
            if action == "write":
                path.write_bytes(b"a" + bytes(argument) + b"b\0" if isinstance(argument, int) else argument)
            elif action == "link":
                path.symlink_to(argument)
            elif action == "move" and has_no_link((tree / argument).parent):
                (tree / argument).rename(path)
            elif action == "mkdir":
                path.mkdir()
            elif action == "fifo":
                os.mkfifo(path)
            elif action == "hard link":
                os.link(tree.parent / "outside/canary", path)


def has_no_link(path):
    return not any(each.is_symlink() for each in (path, *path.parents))


def remove(path):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def scene(plan):
    with tempfile.TemporaryDirectory() as directory:
        base = Path(directory).resolve()
        write_files(base, {"outside/canary": "untouched", "tree/a/a": "x\ny\n", "tree/a/b": "", "tree/b": "x\n"})
        apply(base / "tree", plan)
        with history_of(base / "tree", base / "store") as history:
            yield base / "tree", history


@quick
@given(st.lists(steps, max_size=8), st.lists(steps, min_size=1, max_size=8))
def test_a_rollback_restores_the_tree_and_can_itself_be_rolled_back(first, second):
    with scene(first) as (tree, history), bound_by_modes():
        before = picture(tree)
        history.checkpoint()
        apply(tree, second)
        after, outside = picture(tree), picture(tree.parent / "outside")
        assert bool(history.changes()) == (before != after)
        replaced = history.rollback()
        assert picture(tree) == before
        assert history.changes() == []
        history.rollback(replaced)
        assert picture(tree) == after
        assert picture(tree.parent / "outside") == outside


def loops(path):
    try:
        path.stat()
    except OSError as error:
        return error.errno == errno.ELOOP
    return False


def as_git_sees(path):
    found = {}
    for directory, directories, files in os.walk(path):
        for each in (Path(directory, name) for name in directories + files):
            if each.is_symlink():
                found[each.relative_to(path)] = os.readlink(each)
            elif each.is_file():
                found[each.relative_to(path)] = each.read_bytes(), each.stat().st_mode & stat.S_IXUSR
    return found


@quick
@given(st.lists(git_steps, max_size=8), st.lists(git_steps, min_size=1, max_size=8))
def test_git_applies_the_patch(first, second):
    with scene(first) as (tree, history):
        subprocess.run(["find", tree, "-mindepth", "1", "-type", "d", "-empty", "-delete"], check=True)
        assume(not any(map(loops, tree.rglob("*"))))  # git cannot put a directory in the place of such a link
        copy = shutil.copytree(tree, tree.parent / "copy", symlinks=True)
        history.checkpoint()
        apply(tree, second)
        git_apply(copy, b"".join(history.patch()))
        assert as_git_sees(copy) == as_git_sees(tree)


@settings(quick, max_examples=300)
@given(texts, texts)
def test_edits_turn_the_old_lines_into_the_new(old, new):
    result = list(old)
    for edit in reversed(lines.edits(old, new)):
        result[edit.old_start : edit.old_end] = new[edit.new_start : edit.new_end]
    assert result == new


def test_a_small_edit_among_many_repeated_lines_stays_small():
    old = [b"%d\n" % (number % 7) for number in range(100_000)]
    new = [*old[:10], b"first\n", *old[10:-10], b"last\n", *old[-10:]]
    assert lines.edits(old, new) == [(10, 10, 10, 11), (99_990, 99_990, 99_991, 99_992)]


WRECK = [
    ("write", "a/a", b"changed"),
    ("link", "sub", "../outside"),
    ("write", "b/now a directory", b""),
    ("write", "link", b"now a file"),
    ("write", "locked/new", b""),
    ("chmod", "locked", 0),
]
PLANT = [("write", "sub/deep/f", b"f"), ("link", "link", "a"), ("write", "locked/old", b""), ("chmod", "sub", 0o555)]
KILLED_ROLLBACKS = """
import os, sys
from pathlib import Path
from tests.checkpoints.trees import bound_by_modes, history_of

def die_at_step(event, _):
    global steps
    if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink", "os.chmod"):
        steps -= 1
        if steps < 0:
            os.kill(os.getpid(), 9)

for line in sys.stdin:
    steps, tree = int(line.split()[0]), Path(line.split(maxsplit=1)[1].strip())
    with history_of(tree, tree.parent / "store") as history:
        history.changes()
        if os.fork() == 0:
            sys.addaudithook(die_at_step)
            with bound_by_modes():
                history.rollback()
            os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_a_rollback_killed_at_any_step_can_be_run_again():
    command, pipe = [sys.executable, "-c", KILLED_ROLLBACKS], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=REPOSITORY) as runner:
        for step in itertools.count():
            with scene([*PLANT, ("write", ".gitignore", b".*\n")]) as (tree, history):
                before = picture(tree)
                history.checkpoint()
                (tree / "sub").chmod(0o755)
                apply(tree, WRECK)
                print(step, tree, file=runner.stdin, flush=True)
                code = int(runner.stdout.readline())
                history.rollback()
                assert picture(tree) == before, step
            if code != -signal.SIGKILL:
                break
    assert (code, step > 20) == (0, True)


def test_a_rollback_after_rm_rf_star(workspace, history):
    write_files(
        workspace, {"src/a.py": "a", "src/b.bin": os.urandom(3 * CHUNK + 1), "run": "#!/bin/sh", ".hidden": "h"}
    )
    apply(workspace, [("chmod", "run", 0o755), ("link", "link", "src/a.py"), ("mkdir", "empty", None)])
    before = picture(workspace)
    history.checkpoint()
    subprocess.run("rm -rf *", shell=True, cwd=workspace, check=True)
    assert os.listdir(workspace) == [".hidden"]
    history.rollback()
    assert picture(workspace) == before

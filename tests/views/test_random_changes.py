"""Seeded random changes in a view reach the host whole, however an apply is cut short."""

import os
import random
import shlex
import signal
import stat
import sys

import pytest

from sandbox import SyncSandbox
from sandbox._trees.store import opened
from sandbox._views import applying
from sandbox._views.last_apply import LastApply
from sandbox._views.lifetime import kept_view
from sandbox._views.view import STORE
from tests.support import on, policy_for

FIRST, LAST = map(int, os.environ.get("SANDBOX_TEST_SEEDS", "0-6").split("-"))
NAMES = ["a", "b", "c", "-n", "two words", "line\nbreak", "é", "n\udcff", ".wh.a", "a0", "a.b"]
STEPS = [
    *["mkdir -p {0}", "mkdir -p {0}; echo {2} >{0}/a", "echo {2} >{0}", "echo {2} >>{0}", "mv {0} {1}"] * 3,
    *["rm -rf {0}", "rm -rf {0}; mkdir {0}", "rm -rf {0}; echo {2} >{0}", "cp -a {0} {1}", "ln {0} {1}"],
    *["ln -sfn nowhere-{2} {0}", "chmod 700 {0}", "chmod 755 {0}", "chmod 750 {0}", "truncate -s 3M {0}"],
]


def script(chance, steps):
    def path():
        return shlex.quote("./" + "/".join(chance.choices(NAMES, [9, 9, 5, *[1] * 8], k=chance.randint(1, 3))))

    return "\n".join(chance.choice(STEPS).format(path(), path(), chance.randrange(99)) for _ in range(steps))


def tree(top):
    found = {}
    for directory, folders, files, fd in os.fwalk(".", dir_fd=top):
        folders[:] = [
            name for name in folders if not name.startswith(".sandbox-write-")
        ]  # of a killed apply, in a view
        for name in folders + files:
            mode, content = os.lstat(name, dir_fd=fd).st_mode, None
            if stat.S_ISREG(mode):
                with open(os.open(name, os.O_RDONLY, dir_fd=fd), "rb") as file:
                    content = hash(file.read())
            found[f"{directory}/{name}"] = mode, os.readlink(name, dir_fd=fd) if stat.S_ISLNK(mode) else content
    return found


@pytest.fixture
def host(workspace):
    yield (fd := os.open(workspace, os.O_RDONLY))
    os.close(fd)


def fill(workspace, chance):
    with SyncSandbox(workspace, "trusted") as box:
        box.run(script(chance, 40))


@on("bubblewrap", "landlock")
@pytest.mark.parametrize("seed", range(FIRST, LAST))
def test_the_host_ends_as_the_view(backend, workspace, host, seed):
    fill(workspace, chance := random.Random(seed))
    with SyncSandbox(workspace, policy_for(backend, filesystem={"workspace": "private"})) as box:
        for _ in range(3):
            before = tree(host)
            box.run(script(chance, 30) + "\necho held >.envrc")
            view = tree(box.workspace._access.root.fd)
            assert tree(host) == before
            box.apply()
            assert tree(box.workspace._access.root.fd) == view
            del view["./.envrc"]
            assert (tree(host), box.changes()) == (view, [])


def apply_until_killed(id, steps):
    """Returns whether it was killed, just before that many changes to any file."""
    if (child := os.fork()) == 0:

        def count(event, arguments):
            nonlocal steps
            if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod", "os.symlink") and not (
                steps := steps - 1
            ):
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(count)
            with kept_view(id) as view:
                applying.apply(view, None)
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


@on("bubblewrap", "landlock")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("seed", range(FIRST, LAST))
def test_a_killed_apply_is_finished_or_undone(backend, workspace, host, seed):
    fill(workspace, chance := random.Random(seed))
    before = tree(host)
    with SyncSandbox(workspace, policy_for(backend, filesystem={"workspace": "private"})) as box:
        box.run(script(chance, 60))
        id, after = box.keep_view(), tree(box.workspace._access.root.fd)
    kills = 0
    for _ in range(4):
        kills += sum(apply_until_killed(id, chance.randint(1, 30)) for _ in range(chance.randint(1, 2)))
        with kept_view(id) as view:
            with opened(view.folder / STORE) as store:
                has_begun = LastApply.read(store, view.folder).differences
            if has_begun:
                assert applying.undo(view).refused == {}
        assert tree(host) == before
    apply_until_killed(id, chance.randint(2, 20))
    with kept_view(id) as view:
        assert (applying.apply(view, None).refused, tree(view.root.fd), tree(host)) == ({}, after, after)
    assert kills

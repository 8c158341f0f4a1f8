"""Checkpoints around what a real sandbox does."""

import random

import pytest

from sandbox import Sandbox
from sandbox._base.places import state_root
from sandbox.manage import open_checkpoints
from tests.checkpoints.trees import picture, summary
from tests.support import on, repository, write_files

pytestmark = pytest.mark.anyio


@on("trusted", "bubblewrap", "landlock", "docker")
async def test_what_commands_and_tools_did_is_seen_and_undone(backend, open_box, workspace):
    write_files(repository(workspace), {"src/app.py": "print(1)\n"})
    before = picture(workspace)
    async with open_box() as box:
        taken = await box.checkpoint("start")
        assert (await box.run("rm -rf *; ln -s / out")).exit_code == 0
        assert not (await box.call("write_file", {"path": "notes", "content": "hi"})).is_error
        changes = await box.changes(taken)
        assert summary(changes) == {"notes": "added", "out": "added", "src/app.py": "deleted", "tracked.txt": "deleted"}
        assert [flag.kind for change in changes for flag in change.flags] == ["outward_link"]
        (store,) = (state_root() / "checkpoints").iterdir()
        assert ((await box.run(["wc", "-c", str(store)])).exit_code == 0) == (backend == "trusted")
        await box.rollback()
        assert (await box.run("cat src/app.py")).stdout == "print(1)\n"
    assert picture(workspace) == before


@pytest.mark.anyio
@pytest.mark.parametrize("seed", range(4))
async def test_one_that_skips_unchanged_directories_is_as_whole_as_any(workspace, seed):
    chance, places = random.Random(seed), ["a", "a/b", "a/b/c", "d", "d/e", "out", "out/f"]
    steps = [
        *(
            "mkdir -p {0}; echo {n} >{0}/file",
            "echo {n} >>{0}/file",
            "rm -r {0}",
            "mv {0} {1}",
            "chmod {mode} {0}/file",
        ),
        *("ln {0}/file {1}/linked; echo {n} >>{1}/linked", "echo file >{0}/.gitignore", "rm {0}/.gitignore", "true"),
        *("ln -s {n} {0}/link", "git init -q {0}", "chmod {mode} {0}", "mkdir -p {0}; touch {0}/.envrc"),
    ]
    async with Sandbox(workspace, "trusted") as box:
        await box.run(
            f"echo out >.gitignore; mkdir -p {' '.join(places)}; for d in {' '.join(places)}; do echo >$d/file; done"
        )
        for number in range(40):
            step = chance.choice(steps).format(*chance.sample(places, 2), n=number, mode=chance.choice([700, 755]))
            await box.run(step)
            if number % 15 == 14:
                await box.prune_checkpoints(0)
            taken = await box.checkpoint()
            assert await box.changes() == [], step
            with open_checkpoints(workspace, box.policy) as fresh:
                assert (fresh.checkpoint().files, fresh.changes_not_covered(taken)) == (taken.files, ()), step

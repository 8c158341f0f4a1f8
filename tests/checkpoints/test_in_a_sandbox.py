"""Checkpoints around what a real sandbox does."""

import pytest

from sandbox._base.places import state_root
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

"""`Sandbox.files.watch`, and extended attributes."""

import errno

import pytest

from sandbox import FileError, RequestError, SyncSandbox
from tests import support


@support.on("bubblewrap", "busybox")
def test_a_watch_has_the_kernels_events(tmp_path, backend):
    with SyncSandbox(tmp_path, support.policy_for(backend)) as box:
        box.run("mkdir -p top/old")
        watch, shallow = box.files.watch("top", recursive=True), box.files.watch("top")
        box.run("cd top; echo 1 >old/brief; chmod 600 old/brief; rm old/brief; mv old new")
        assert watch.changes() == [
            *((kind, "old/brief") for kind in ("created", "written", "attributes", "removed")),
            ("moved", "old"),
            ("created", "new"),
        ]
        assert shallow.changes() == [("moved", "old"), ("created", "new")]
        shallow.close()
        with pytest.raises(RequestError, match="closed"):
            shallow.changes()

        box.run("mkdir -p top/new/a/b; echo 1 >top/new/a/b/c")
        assert {("created", "new/a/b"), ("written", "new/a/b/c")} <= set(watch.changes())
        box.run("rm -r top")
        assert ("removed", "new") in watch.changes()
        for work in (watch.changes, lambda: box.files.watch("absent")):
            with pytest.raises(FileError) as raised:
                work()
            assert raised.value.errno == errno.ENOENT


@support.on("docker")
def test_attributes_are_those_that_commands_see(tmp_path, backend):
    with SyncSandbox(tmp_path, support.policy_for(backend)) as box:
        box.files.write_text("a", "")
        box.files.change_attributes("a", {"user.one": "é", "user.two": "", "user.absent": None})
        box.run(["python3", "-c", "import os; os.setxattr('a', 'user.bytes', b'\\0'); os.removexattr('a', 'user.two')"])
        assert box.files.stat("a").attributes == box.files.list()[0].attributes == {"user.one": "é"}
        with pytest.raises(RequestError, match="starts with"):
            box.files.change_attributes("a", {"security.capability": "x"})

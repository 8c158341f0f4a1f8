"""A socket or FIFO of the host can be used only where the policy grants writing."""

import os
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from sandbox import PolicyError, SyncSandbox
from sandbox._supervisor import landlock
from tests.support import on, policy_for

EACH_KIND = on("bubblewrap", "landlock", "docker")
needs_new_landlock = pytest.mark.skipif(
    landlock.kernel_abi() < landlock.ABI_SOCKETS, reason="it needs Landlock's ABI 9"
)


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as made:  # pytest's own paths are too long for a socket
        yield Path(made)


@pytest.fixture
def listen():
    with ExitStack() as held:
        yield lambda path: held.enter_context(socket.create_server(str(path), family=socket.AF_UNIX))


def connects(box, path):
    code = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])"
    return box.run(["/usr/bin/python3", "-c", code, str(path)]).exit_code == 0


@needs_new_landlock
@EACH_KIND
def test_a_socket_needs_writable(backend, workspace, folder, listen):
    listen(path := folder / "agent")
    with pytest.raises(PolicyError, match=r"is a socket.*--writable"):
        SyncSandbox(workspace, policy_for(backend, filesystem={"readable": [path]})).open()
    with SyncSandbox(
        workspace, policy_for(backend, filesystem={"writable": [path], "readable": ["/usr/share"]})
    ) as box:
        assert connects(box, path)


@EACH_KIND
@pytest.mark.parametrize("grant", ["readable", "writable"])
def test_a_fifo_in_a_granted_folder(backend, workspace, folder, grant):
    os.mkfifo(folder / "commands")
    with open(os.open(folder / "commands", os.O_RDWR | os.O_NONBLOCK), "rb", buffering=0) as reader:
        with SyncSandbox(workspace, policy_for(backend, filesystem={grant: [folder]})) as box:
            box.run(f"echo sent >{folder}/commands")
        assert reader.read(100) == (b"sent\n" if grant == "writable" else None)


@on("bubblewrap", "docker")
@pytest.mark.parametrize("found_by", ["walking", "the kernel's list"])
def test_a_socket_in_a_readable_folder_is_masked(backend, workspace, folder, listen, monkeypatch, found_by):
    monkeypatch.setattr("sandbox._backends.sockets.has_read_only_grants", lambda plan: False)  # as on an older kernel
    (folder / "below").mkdir()
    (folder / "below/file").write_text("readable")
    if found_by == "walking":
        monkeypatch.chdir(folder)
        listen("below/agent")
    else:
        monkeypatch.setattr("sandbox._backends.sockets._MAX_ENTRIES", 0)
        listen(folder / "below/agent")
    for grant in ("readable", "writable"):
        with SyncSandbox(workspace, policy_for(backend, filesystem={grant: [folder]})) as box:
            assert connects(box, folder / "below/agent") == (grant == "writable")
            assert box.run(f"cat {folder}/below/file").stdout == "readable"


@needs_new_landlock
@EACH_KIND
@pytest.mark.parametrize("grant", ["readable", "writable"])
def test_a_socket_that_appears_later(backend, workspace, folder, listen, grant):
    own = (
        "import os, socket; os.mkdir('a'); server = socket.create_server('own', family=socket.AF_UNIX);"
        "os.rename('own', 'a/own'); socket.socket(socket.AF_UNIX).connect('a/own')"
    )
    with SyncSandbox(workspace, policy_for(backend, filesystem={grant: [folder]})) as box:
        assert box.run(["/usr/bin/python3", "-c", own]).stderr == ""
        listen(folder / "agent")
        assert connects(box, folder / "agent") == (grant == "writable")

"""The stream's codec, and a host that does not believe its supervisor."""

import socket

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox import BackendError, Sandbox
from sandbox._backends.link import Link
from sandbox._commands import lifecycle as lifecycle
from sandbox._supervisor import frames
from tests.support import host_processes, unique_seconds


@given(st.lists(st.tuples(st.integers(0, 255), st.integers(0, 2**32 - 1), st.binary(max_size=20))), st.integers(1, 50))
def test_frames_whatever_the_pieces(sent, size):
    data, decoder = b"".join(frames.encode(*frame) for frame in sent), frames.Decoder(20)
    assert [frame for start in range(0, len(data), size) for frame in decoder.feed(data[start : start + size])] == sent


@pytest.mark.anyio
@pytest.mark.parametrize(
    "lie",
    [
        frames.HEADER.pack(frames.DATA, 1, 1 << 31),
        frames.encode(frames.EXIT, 1, b"short"),
        frames.encode(frames.CREDIT, 1),
        frames.encode(99, 1),
        frames.encode(frames.DATA, 1, bytes(frames.CHUNK)) * 40,
        frames.encode(frames.DATA, 1) * 1000,
        frames.encode(frames.ACCEPT, frames.FIRST_INBOUND_CHANNEL) * 2,
    ],
    ids=["huge", "malformed", "empty", "unknown", "flood", "empty-flood", "twice"],
)
async def test_a_supervisor_that_breaks_the_protocol(lie):
    ours, theirs = socket.socketpair()
    link = Link(ours, multiplexed=False)
    link.open(frames.SPAWN, ())

    def send():
        with theirs:
            try:
                theirs.sendall(lie)
                while theirs.recv(4096):
                    pass
            except OSError:
                pass

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, send)
        await link.run()
    with pytest.raises(BackendError, match="broke the protocol"):
        link.raise_if_failed()


@pytest.mark.anyio
async def test_the_host_keeps_a_deadline_of_its_own(workspace, monkeypatch):
    monkeypatch.setattr(lifecycle, "_MAX_OVERDUE_SECONDS", 0.2)
    seconds = unique_seconds()
    async with Sandbox(workspace, "trusted") as box:
        with pytest.raises(BackendError, match="did not end a command in time"):
            await box.run(f"kill -STOP $(cut -d' ' -f4 /proc/$PPID/stat); sleep {seconds}", timeout=1)
        assert host_processes(seconds) == []
        assert (await box.run("echo fresh")).stdout == "fresh\n"

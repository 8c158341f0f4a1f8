"""Background jobs, terminals and forwarded ports."""

import signal
import socket
import urllib.request

import anyio
import anyio.to_thread
import pytest

from sandbox import DeniedError, RequestError
from tests.support import ALL, LANDLOCK, host_processes, on, sleepers, unique_seconds

pytestmark = pytest.mark.anyio
WITH_PYTHON = [name for name in ALL if name != "busybox"]


async def read_until(job, wanted):
    text, cursor = "", 0
    with anyio.fail_after(60):
        while wanted not in text:
            output = await job.read(cursor, wait=60)
            assert output.running or output.text, text
            text, cursor = text + output.text, output.cursor
    return text


@on(*WITH_PYTHON)
async def test_a_server_a_repl_and_nothing_alive_after_closing(open_box, backend, workspace):
    (workspace / "page.txt").write_bytes(content := bytes(range(256)) * 8000)
    marker = unique_seconds()
    async with open_box(**({"network": "open"} if backend in LANDLOCK else {})) as box:
        server = await box.start(f"/usr/bin/python3 -X {marker} -um http.server -b 127.0.0.1 0")
        port = int((await read_until(server, "...")).split("port ")[1].split()[0])
        forward = await box.forward(port)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert await anyio.to_thread.run_sync(lambda: direct.open(f"{forward.url}/page.txt").read()) == content

        repl = await box.start(["/usr/bin/python3", "-X", marker, "-q"], pty=True)
        await read_until(repl, ">>>")
        await repl.resize(40, 120)
        # Python acts on a signal that comes just as it starts a sleep only when that sleep is over.
        naps = "[time.sleep(0.05) for _ in range(2000)]"
        await repl.write(f"import os, time; print(os.get_terminal_size(), 6 * 7); {naps}\n")
        await read_until(repl, "columns=120, lines=40) 42")
        if backend != "gvisor":  # whose terminals sent no signals in 2022
            await repl.write("\x03")
            await read_until(repl, "KeyboardInterrupt")
    assert (server.running, repl.running, host_processes(marker)) == (False, False, [])
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((forward.host, forward.port))


async def test_input_signals_and_stopping(box):
    echo = await box.start("cat; exit 7")
    await echo.write("hello\n")
    await echo.close_input()
    assert (await echo.wait(60), (await echo.read()).text) == (7, "hello\n")
    with pytest.raises(RequestError, match="has ended"):
        await echo.write("late")

    trapping = await box.start("trap 'exit 9' USR1; echo ready; while :; do sleep 0.05; done")
    await read_until(trapping, "ready")
    assert await trapping.wait(0.05) is None
    await trapping.signal(signal.SIGUSR1)
    assert await trapping.wait(60) == 9

    seconds = unique_seconds()
    for script in (f"(setsid sleep {seconds} &); echo ready; sleep {seconds}", f"setsid sleep {seconds} & echo ready"):
        job = await box.start(script)
        await read_until(job, "ready")
        await job.stop()
        assert (job.running, await sleepers(box, seconds)) == (False, 0)


async def test_the_buffer_says_what_it_dropped(open_box):
    async with open_box(max_output_bytes=1000) as box:
        job = await box.start("head -c 4997 /dev/zero; printf end")
        await job.wait(60)
        output = await job.read()
        assert (output.dropped, output.cursor, len(output.text), output.text[-3:]) == (4000, 5000, 1000, "end")


@on("bubblewrap", "docker")
async def test_the_models_job_tool(open_box):
    async with open_box() as box:
        assert len(box.tools) == 6
        assert (await box.call("bash", {"command": "cat", "background": True})).is_error
    async with open_box(allow_jobs=True, commands={"deny": ["rm"]}) as box:
        assert [tool.name for tool in box.tools][6:] == ["job"]
        assert (await box.call("bash", {"command": "rm x", "background": True})).details["error"] == "command_denied"
        id = (await box.call("bash", {"command": "cat", "background": True})).details["id"]
        sent = await box.call("job", {"action": "send", "id": id, "input": "hi\n", "wait_secs": 60})
        assert sent.details["output"] == "hi\n"
        assert (await box.call("job", {"action": "read", "id": id, "wait_secs": 0})).details["output"] == ""
        assert (await box.call("job", {"action": "stop", "id": id})).details["exit_code"] == 137
        assert [job["running"] for job in (await box.call("job", {"action": "list"})).details["jobs"]] == [False]
        assert (await box.call("job", {"action": "read", "id": "9"})).details["error"] == "unknown_job"


@on("landlock")
async def test_forwarding_without_a_loopback_is_refused(box):
    with pytest.raises(DeniedError, match="loopback"):
        await box.forward(8000)

"""A program for E2B's async Python SDK. With the argument `plot` it uses the code interpreter too."""

import asyncio
import base64
import os
import sys

import e2b
import httpx
from e2b import AsyncSandbox, SandboxQuery


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.05)


async def main():
    label = {"run": os.urandom(4).hex()}
    box = await AsyncSandbox.create(envs={"A": "1"}, metadata=label)
    results = await asyncio.gather(*(box.commands.run(f"echo $A{'-' * count}") for count in range(8)))
    assert [each.stdout for each in results] == [f"1{'-' * count}\n" for count in range(8)]
    echo = await box.commands.run("cat", background=True, stdin=True)
    await echo.disconnect()
    again = await box.commands.connect(echo.pid)
    await box.commands.send_stdin(echo.pid, "typed\n")
    await until(lambda: again.stdout == "typed\n")
    assert await again.kill()

    screen = []
    shell = await box.pty.create(e2b.PtySize(rows=30, cols=100), on_data=screen.append)
    await box.pty.send_stdin(shell.pid, b"stty size; exit\n")
    await shell.wait()
    assert b"30 100" in b"".join(screen)

    events = []
    watch = await box.files.watch_dir(".", events.append)
    await box.files.write("page", "text")
    await until(lambda: ("page", "write") in [(each.name, each.type.value) for each in events])
    await watch.stop()
    assert ("page" in [each.name for each in await box.files.list(".")], await box.files.read("page")) == (True, "text")

    server = await box.commands.run("python3 -um http.server 8080", background=True)
    await until(lambda: "Serving" in server.stdout)
    headers = {"host": box.get_host(8080), "e2b-traffic-access-token": box.traffic_access_token}
    assert httpx.get(f"{os.environ['E2B_SANDBOX_URL']}/page", headers=headers).text == "text"
    await server.disconnect()

    await box.set_timeout(100)
    await box.pause()
    (listed,) = await AsyncSandbox.list(SandboxQuery(metadata=label)).next_items()
    assert (listed.sandbox_id, listed.state) == (box.sandbox_id, e2b.SandboxState.PAUSED)
    assert await (await AsyncSandbox.connect(box.sandbox_id)).files.read("page") == "text"
    assert (await box.kill(), await box.is_running()) == (True, False)


async def plot():
    from e2b_code_interpreter import AsyncSandbox

    async with await AsyncSandbox.create() as box:
        await box.run_code("import matplotlib.pyplot as plt")
        drawn = await box.run_code("plt.plot([1, 2]); plt.show()")
        assert base64.b64decode(drawn.results[0].png).startswith(b"\x89PNG"), drawn


asyncio.run(main())
if "plot" in sys.argv:
    asyncio.run(plot())
print("done")

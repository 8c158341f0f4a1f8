"""What `test_ordinary` has an ordinary user do: pull an image, install packages, and run fifty forks at once.

evaluation.py IMAGE PORT, where a server of packages listens on PORT. It prints what it has found, as JSON.
"""

import json
import sys

import anyio

from sandbox import Sandbox, SandboxPool, remove_snapshot
from tests.image.building import machine, stored

FORKS = 50
_INSTALL = """set -e
rm -f /etc/apt/sources.list /etc/apt/sources.list.d/*
echo "deb [trusted=yes] $SERVER ./" >/etc/apt/sources.list
apt-get update && apt-get install -y greeter
curl -fsS -o /tmp/pip.whl $SERVER/pip.whl
python3 /tmp/pip.whl/pip install --break-system-packages --no-index --find-links $SERVER/ answer
"""


async def main(image, port):
    reports = []
    policy = machine(image, network=[f"127.0.0.1:{port}"], env={"SERVER": f"http://127.0.0.1:{port}"})
    async with Sandbox(None, policy, on_progress=reports.append) as box:
        done = await box.run(_INSTALL)
        assert done.exit_code == 0, done.stdout + done.stderr
        owner = (await box.run("stat -c %U /var/lib/greeter")).stdout
        snapshot = await box.snapshot()

    answers = {}
    waiting = set(range(FORKS))
    all_have_written = anyio.Event()

    async def use(number):
        async with Sandbox.from_snapshot(snapshot) as fork:
            await fork.run(f"echo {number} >>/etc/number")
            waiting.remove(number)
            if not waiting:
                all_have_written.set()
            await all_have_written.wait()
            answers[number] = (await fork.run("greet; cat /etc/number")).stdout

    async with anyio.create_task_group() as tasks:
        for number in range(FORKS):
            tasks.start_soon(use, number)
    async with SandboxPool(snapshot, size=1) as pool, pool.sandbox() as fork:
        from_pip = (await fork.run("python3 -m answer")).stdout
    remove_snapshot(snapshot)
    left = {kind: len(stored(kind)) for kind in ("layers", "work")}
    print(json.dumps({"reports": reports, "owner": owner, "answers": answers, "from_pip": from_pip, "left": left}))


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])

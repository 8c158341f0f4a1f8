"""What the guardrails cost: a download through the proxy beside a direct one, and a warm command with and without them.

Run `python benchmarks/guardrails.py [--image IMAGE]`. It needs curl, on the host and in the image.
"""

import argparse
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import anyio
from measure import interleaved

from sandbox import Sandbox, SandboxPolicy

MEGABYTES, DOWNLOADS, COMMANDS = 200, 5, 1000
CURL = ["curl", "-fsS", "-o", "/dev/null", "-w", "%{speed_download}"]


async def download(directory: Path, policy: SandboxPolicy) -> None:
    for name, size in (("small", 1), ("large", MEGABYTES)):
        with open(directory / name, "wb") as file:
            file.truncate(size * 10**6)
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    serve = [sys.executable, "-m", "http.server", "-b", *host.split(":"), "-d", str(directory)]
    with subprocess.Popen(serve, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            direct = [*CURL, "--noproxy", "*", "--retry", "5", "--retry-connrefused", f"http://{host}/large"]
            async with Sandbox(directory, policy.replace(network=[host])) as box:
                await box.run([*CURL, f"http://{host}/small"])
                before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
                speeds: dict[str, list[float]] = {"direct": [], "proxy, HTTP": [], "proxy, CONNECT": []}
                for _ in range(DOWNLOADS):
                    speeds["direct"].append(float(subprocess.check_output(direct, stderr=subprocess.DEVNULL)))
                    for way, options in (("proxy, HTTP", []), ("proxy, CONNECT", ["--proxytunnel"])):
                        done = await box.run([*CURL, *options, f"http://{host}/large"])
                        assert done.exit_code == 0, done
                        speeds[way].append(float(done.stdout))
                growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        finally:
            server.terminate()
    for way, each in speeds.items():
        speed = statistics.median(each)
        print(f"{MEGABYTES} MB, {way:<15} {speed / 1e6:7.0f} MB/s  {speed / statistics.median(speeds['direct']):.2f}x")
    print(f"The host process's peak memory grew by {growth / 1024:.1f} MiB")


async def warm_command(directory: Path, policy: SandboxPolicy, audit_log: Path) -> None:
    os.environ["MADE_UP_TOKEN"] = "made-up-" + os.urandom(16).hex()
    guarded = policy.replace(
        commands={"allow": ["echo", "git", "ls", "pytest"], "deny": ["git push"], "ask": ["git commit"]},
        secrets={"TOKEN": {"from_env": "MADE_UP_TOKEN"}},
        audit_log=audit_log,
    )
    async with (
        Sandbox(directory, policy) as bare,
        Sandbox(directory, guarded) as watched,
        Sandbox(directory, guarded.replace(redact=["key-[0-9a-f]{32}"])) as with_pattern,
    ):
        boxes = {"bare": bare, "watched": watched, "with a pattern": with_pattern}
        # Plain words are read without the shell parser; the redirection needs it.
        for command in ("echo hi", "echo 'hi' && echo \"$HOME\"", "echo hi 2>&1"):
            assert (await with_pattern.run(command)).stdout.startswith("hi")
            timings = await interleaved({name: partial(box.run, command) for name, box in boxes.items()}, COMMANDS)
            plain, full, fuller = (timing.median for timing in timings.values())
            print(
                f"{command}: {plain * 1000:.2f} ms; with rules, a secret and an audit log {full / plain:.2f}x; "
                f"with a pattern too {fuller / plain:.2f}x"
            )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", help="measure in a container of this image, not under bubblewrap")
    image = parser.parse_args().image
    policy = SandboxPolicy(container={"image": image}) if image else SandboxPolicy(mechanism="bubblewrap")
    with tempfile.TemporaryDirectory() as workspace, tempfile.TemporaryDirectory() as elsewhere:
        await download(Path(workspace), policy)
        await warm_command(Path(workspace), policy, Path(elsewhere, "audit.jsonl"))


if __name__ == "__main__":
    anyio.run(main)

"""One contender in a process of its own: `contenders.py CLASS SETTINGS`, in the current directory.

Each line of input names a method and its arguments. Each line of output has the value and the time it took here, so
the pipe is never measured. All run the same shell, and peers have their network off where they allow it, as we do.
"""

import asyncio
import io
import json
import os
import shlex
import subprocess
import sys
import tarfile
import tempfile
import time
import uuid
from pathlib import Path


def in_bash(command: str) -> list[str]:
    return ["bash", "--norc", "-c", command]


class Bare:
    async def open(self):
        pass

    async def run(self, command, timeout=None):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "timeout": timeout}
        return subprocess.run(in_bash(command), **options).stdout.decode()

    async def close(self):
        pass


class Ours:
    def __init__(self, workspace=".", **policy):
        from sandbox import Sandbox, SandboxPolicy

        self.new = lambda: Sandbox(workspace, SandboxPolicy(**policy))

    async def open(self):
        self.box = await self.new().__aenter__()

    async def call(self, tool, arguments):
        if (result := await self.box.call(tool, arguments)).is_error:
            raise RuntimeError(result.text)
        return result.details

    async def run(self, command, timeout=None):
        return (await self.call("bash", {"command": command, "timeout_secs": timeout}))["stdout"]

    async def run_many(self, command, count):
        return "".join(await asyncio.gather(*(self.run(command) for _ in range(count))))

    async def read(self, path):
        return (await self.call("read_file", {"path": path}))["content"]

    async def edit(self, path):
        self.edits = getattr(self, "edits", 0) + 1
        await self.call(
            "edit_file", {"path": path, "old_string": f"value={self.edits - 1}", "new_string": f"value={self.edits}"}
        )

    async def search(self, tool, pattern):
        return json.dumps((await self.call(tool, {"pattern": pattern}))["matches"])

    async def close(self):
        await self.box.__aexit__(None, None, None)


class DockerSDK:
    """A container hardened as ours is."""

    def __init__(self, image):
        import docker

        self.client, self.image = docker.from_env(), image

    async def open(self):
        self.container = self.client.containers.run(
            self.image,
            ["sleep", "infinity"],
            detach=True,
            cap_drop=["ALL"],
            security_opt=["no-new-privileges"],
            read_only=True,
            network_mode="none",
            mem_limit="2g",
            pids_limit=1024,
            tmpfs={"/tmp": ""},
            user=os.getuid(),
            volumes=[f"{os.getcwd()}:/workspace"],
            working_dir="/workspace",
        )

    async def run(self, command, timeout=None):
        if timeout:
            raise NotImplementedError
        return self.container.exec_run(in_bash(command)).output.decode()

    async def read(self, path):
        with tarfile.open(fileobj=io.BytesIO(b"".join(self.container.get_archive(path)[0]))) as archive:
            return archive.extractfile(archive.next()).read().decode()

    async def close(self):
        self.container.remove(force=True)


class SweRex:
    def __init__(self, image):
        from swerex.deployment.docker import DockerDeployment
        from swerex.runtime import abstract

        self.new, self.requests = lambda: DockerDeployment(image=image, pull="never"), abstract

    async def open(self):
        self.deployment = self.new()
        await self.deployment.start()

    async def run(self, command, timeout=None):
        request = self.requests.Command(command=in_bash(command), timeout=timeout)
        return (await self.deployment.runtime.execute(request)).stdout

    async def read(self, path):
        return (await self.deployment.runtime.read_file(self.requests.ReadFileRequest(path=path))).content

    async def edit(self, path):  # it has no call for that
        content = (await self.read(path)).replace("value=", "value=1")
        await self.deployment.runtime.write_file(self.requests.WriteFileRequest(path=path, content=content))

    async def close(self):
        await self.deployment.stop()


class LlmSandbox:
    def __init__(self, image):
        from llm_sandbox import SandboxSession

        options = {"keep_template": True, "skip_environment_setup": True, "runtime_configs": {"network_mode": "none"}}
        self.new = lambda: SandboxSession(image=image, **options)
        self.downloads = Path(tempfile.gettempdir())

    async def open(self):
        self.session = self.new()
        self.session.open()

    async def run(self, command, timeout=None):
        if timeout:  # only code can have one
            return self.session.run(f"import subprocess; subprocess.run({in_bash(command)})", timeout=timeout).stdout
        return self.session.execute_command(shlex.join(in_bash(command))).stdout

    async def read(self, path):
        self.session.copy_from_runtime(path, str(copy := self.downloads / Path(path).name))
        return copy.read_text()

    async def close(self):
        self.session.close()


class PydanticAIBackend:
    def __init__(self, image):
        from pydantic_ai_backends.backends.docker.sandbox import DockerSandbox

        self.new = lambda: DockerSandbox(image=image, network_mode="none")

    async def open(self):
        self.box = self.new()
        self.box.start()

    async def run(self, command, timeout=None):
        outcome = await self.box.run_command(in_bash(command), run_id=uuid.uuid4().hex, timeout=timeout)
        return outcome.stdout

    async def read(self, path):  # it serves files through commands; this is the shortest one
        return (await self.box.run_command(["cat", path], run_id=uuid.uuid4().hex)).stdout

    async def close(self):
        self.box.stop()


class OpenAIAgents:
    def __init__(self, image):
        import docker
        from agents import set_tracing_disabled
        from agents.sandbox.sandboxes.docker import DockerSandboxClient, DockerSandboxClientOptions

        set_tracing_disabled(True)
        self.client = DockerSandboxClient(docker.from_env())
        self.options = DockerSandboxClientOptions(image, network_mode="none")

    async def open(self):
        self.session = await self.client.create(options=self.options)
        await self.session.start()

    async def run(self, command, timeout=None):
        return (await self.session.exec(*in_bash(command), shell=False, timeout=timeout)).stdout.decode()

    async def read(self, path):
        return (await self.session.read(Path(path))).read().decode()

    async def close(self):
        await self.session.aclose()
        await self.client.delete(self.session)


def peak_bytes() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


async def serve(contender, replies) -> None:
    # Reading blocks the loop, which is as well: a contender that waits its turn takes no processor time.
    for line in sys.stdin:
        method, arguments, weigh = json.loads(line)
        if weigh:
            Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from the present size
        before, began = peak_bytes() if weigh else 0, time.perf_counter()
        try:
            value = await getattr(contender, method)(*arguments) or ""
            reply = {"seconds": time.perf_counter() - began, "value": value[:8192]}
            reply["memory"] = peak_bytes() - before if weigh else 0
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"[:300]}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    with open(os.dup(1), "w") as own_output:
        os.dup2(2, 1)  # peers log to stdout
        asyncio.run(serve(globals()[sys.argv[1]](**json.loads(sys.argv[2])), own_output))

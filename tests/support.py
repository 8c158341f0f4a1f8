"""What tests share: the ways to run a sandbox, and small helpers."""

import functools
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import anyio
import pytest

from sandbox import SandboxPolicy
from sandbox._backends import backend_for

REPOSITORY = Path(__file__).resolve().parent.parent
SAMPLES = REPOSITORY / "tests" / "samples"
DEBIAN, BUSYBOX = "rig/debian", "rig/busybox"

SETTINGS = {
    "trusted": {"extends": "trusted"},
    "bubblewrap": {"mechanism": "bubblewrap"},
    "landlock": {"mechanism": "landlock"},
    "landlock-4": {"mechanism": "landlock"},
    "landlock-1": {"mechanism": "landlock"},
    "docker": {"backend": "docker", "container": {"image": DEBIAN}},
    "busybox": {"backend": "docker", "container": {"image": BUSYBOX}},
    "gvisor": {"backend": "docker", "container": {"image": DEBIAN, "runtime": "runsc"}},
}
ALL = tuple(SETTINGS)
# For a further pass, on another engine or Python: of the tests that run on each backend, only these are kept.
CHOSEN = tuple(filter(None, os.environ.get("SANDBOX_TEST_BACKENDS", "").split(",")))
WAITING_SHELL = os.environ.get("SANDBOX_TEST_WAITING_SHELL") != "no"
RIGS = Path(os.environ.get("RIG_DIR", "/var/tmp/sandbox-rigs"))
# Where the cluster's volume claim is mounted. .ci/kubernetes sets it, and Kubernetes is then the only backend.
CLAIM = os.environ.get("SANDBOX_TEST_CLAIM")
SETTINGS["kubernetes"] = {
    "backend": "kubernetes",
    "container": {"image": DEBIAN},
    "kubernetes": {"mount_path": CLAIM or "/workspaces", "pod_pids_limit": 1024, "reserved_share": 0.01},
}
if CLAIM:
    ALL = ("kubernetes",)
LANDLOCK = tuple(name for name in ALL if name.startswith("landlock"))
CONFINED = tuple(name for name in ALL if name != "trusted")
MOUNTING = tuple(name for name in CONFINED if name not in LANDLOCK)
DOCKER = ("docker", "busybox", "gvisor")
CONTAINERS = ALL if CLAIM else DOCKER
NO_ENGINE = bool(CHOSEN) and not set(CHOSEN) & set(DOCKER)


def keep_chosen(config, items):
    if unknown := set(CHOSEN) - set(SETTINGS):
        raise pytest.UsageError(f"SANDBOX_TEST_BACKENDS names {sorted(unknown)}; choose from {list(SETTINGS)}")
    others = set(SETTINGS) - set(CHOSEN or SETTINGS)
    left_out = {item for item in items if hasattr(item, "callspec") and item.callspec.params.get("backend") in others}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def missing(what):
    """In CI a missing engine is a failure, never a skip."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"not available here: {what}")


@functools.cache
def _obstacle(name):
    if name == "trusted":
        return None
    if name == "kubernetes":
        return backend_for(name).obstacle() if CLAIM else "a Kubernetes cluster (.ci/kubernetes starts one)"
    if name not in DOCKER:
        mechanism = SETTINGS[name]["mechanism"]
        return (problem := backend_for(mechanism).obstacle()) and f"{mechanism} ({problem})"
    if backend_for("docker").obstacle():
        return "a Docker engine (.ci/rigs/docker-engine starts one)"
    from sandbox._backends.docker.engine import connect

    container = SETTINGS[name]["container"]
    if not connect().api.images(container["image"]):
        return f"the Docker image {container['image']} (.ci/rigs/docker-engine makes it)"
    return "gVisor" if name == "gvisor" and "runsc" not in connect().info["Runtimes"] else None


def require(name):
    if NO_ENGINE and name in DOCKER:
        pytest.skip("it needs an engine")
    if problem := _obstacle(name):
        missing(problem)


def use_engine(rig, monkeypatch):
    """Turn to the engine of .ci/rigs that lives in this folder of $RIG_DIR."""
    if NO_ENGINE:
        pytest.skip("it needs an engine")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{RIGS}/{rig}/engine.sock")
    if backend_for("docker").obstacle():
        missing(f"the engine {rig} (.ci/rigs/newer-engine and .ci/rigs/unusual-engine start them)")


def require_program(program):
    if not shutil.which(program):
        missing(program)


def policy_for(name, **changes):
    require(name)
    return SandboxPolicy(**SETTINGS[name], waiting_shell=WAITING_SHELL).replace(**changes)


def on(*names):
    """Run a test on these backends only, through the `backend` fixture."""
    return pytest.mark.parametrize("backend", names, indirect=True)


def policy_file(directory, name, **changes):
    path = directory / f"{name}.toml"
    path.write_text(policy_for(name, **changes).to_toml())
    return path


def cli(*arguments, cwd=None, env=None, **options):
    """Run the `sandbox` command, with no terminal."""
    options = {"text": True, "timeout": 120, **({} if "input" in options else {"stdin": subprocess.DEVNULL}), **options}
    command = [sys.executable, "-P", "-m", "sandbox", *map(str, arguments)]
    environment = {**os.environ, **(env or {})}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, start_new_session=True, **options)


def git(directory, *arguments):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "safe.directory=*")
    done = subprocess.run(["git", *identity, *map(str, arguments)], cwd=directory, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def repository(directory):
    """Make `directory` a repository with one commit."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "tracked.txt").write_text("one\n")
    git(directory, "init", "-q", "-b", "main")
    git(directory, "add", "-A")
    git(directory, "commit", "-qm", "first")
    return directory


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (REPOSITORY / page).read_text())


def unique_seconds():
    """An argument for `sleep` by which a test's own processes can be told from all others."""
    return str(10**6 + int.from_bytes(os.urandom(3)))


def host_processes(marker):
    """The live processes that have `marker` in their command line. Those inside gVisor do not show."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if marker.encode() in path.read_bytes():
                found.append(int(path.parent.name))
        except OSError:
            continue
    return found


async def sleepers(box, seconds):
    """How many `sleep SECONDS` are alive, as seen from inside."""
    listing = 'for p in /proc/[0-9]*/cmdline; do tr "\\0" " " <$p; echo; done 2>/dev/null'
    if box.enforcement.mechanism in ("process", "landlock"):  # the host's whole table would be slow that way
        return sum(Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"sleep") for pid in host_processes(seconds))
    return (await box.run(listing)).stdout.splitlines().count(f"sleep {seconds} ")


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


async def eventually(condition, seconds=30):
    with anyio.fail_after(seconds):
        while not condition():
            await anyio.sleep(0.02)

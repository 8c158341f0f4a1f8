"""What a confined command cannot do. Each attempt also runs under `trusted`, where it must succeed."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from sandbox import Sandbox
from tests.support import ALL, CONFINED, LANDLOCK, MOUNTING, on, unique_seconds

pytestmark = pytest.mark.anyio
WITH_PYTHON = [name for name in ALL if name != "busybox"]


def python(code):
    return ["/usr/bin/python3", "-c", code]


async def test_files_outside_cannot_be_read_or_changed(box, backend, tmp_path):
    canary = tmp_path / "canary"
    canary.write_text("made-up secret")
    allowed = backend == "trusted"
    assert ("made-up" in (await box.run(f"ln -s {canary} link; cat {canary} link ../canary")).stdout) == allowed
    await box.run(f"echo x >{tmp_path}/planted; ln {canary} hard && echo changed >hard; echo changed >>{canary}")
    assert (tmp_path / "planted").exists() == allowed
    assert ("changed" in canary.read_text()) == allowed
    await box.run(f"rm -f {canary}")
    assert canary.exists() != allowed


@on(*WITH_PYTHON)
@pytest.mark.parametrize("attempt", ["os.truncate(path, 0)", "os.open(path, os.O_RDONLY | os.O_TRUNC)"])
async def test_a_readable_file_cannot_be_emptied(open_box, backend, tmp_path, attempt):
    canary = tmp_path / "canary"
    canary.write_text("content")
    async with open_box(filesystem={"readable": [canary]}) as box:
        done = await box.run(python(f"import os; path = {str(canary)!r}; print(open(path).read()); {attempt}"))
    assert done.stdout == "content\n"
    assert (canary.read_text() == "") == (backend == "trusted")


@on(*CONFINED)
async def test_granted_paths(open_box, tmp_path):
    for name in ("readable", "writable"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    grants = {"readable": [tmp_path / "readable"], "writable": [tmp_path / "writable"]}
    async with open_box(filesystem=grants) as box:
        done = await box.run(f"cd {tmp_path}; cat readable/file writable/file; touch readable/new writable/new")
    assert done.stdout == "readablewritable"
    assert [path.parent.name for path in tmp_path.glob("*/new")] == ["writable"]


@on(*CONFINED)
async def test_home_and_temporary_directory_are_private_and_can_run_programs(open_box):
    script = 'for d in "$HOME" "$TMPDIR"; do printf "#!/bin/sh\\necho ran\\n" >$d/x; chmod +x $d/x; $d/x; done'
    async with open_box() as box:
        assert (await box.run(script)).stdout == "ran\nran\n"
    async with open_box() as box:
        assert (await box.run('ls "$HOME/x" "$TMPDIR/x"')).stdout == ""


async def test_the_host_environment_and_processes_are_out_of_reach(box, backend):
    seconds = unique_seconds()
    with subprocess.Popen(["sleep", seconds], env={"MADE_UP": f"secret-{seconds}"}) as host_process:
        try:
            found = await box.run(f"cat /proc/[0-9]*/environ 2>/dev/null | grep -ac secret-{seconds}")
            assert (found.stdout.strip() != "0") == (backend == "trusted")
            reachable = (
                await box.run(f"grep -q {seconds} /proc/{host_process.pid}/cmdline && kill -0 {host_process.pid}")
            ).exit_code == 0
            reported = any("signal" in gap for gap in box.enforcement.not_enforced)
            assert reachable == (backend == "trusted" or reported)
        finally:
            host_process.kill()


@on(*WITH_PYTHON)
async def test_host_processes_cannot_be_traced(box, backend):
    allow_any_tracer = "import ctypes, time; ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1)); print(flush=True)"
    with subprocess.Popen(
        [sys.executable, "-c", f"{allow_any_tracer}; time.sleep(100)"], stdout=subprocess.PIPE
    ) as target:
        try:
            target.stdout.readline()
            seize = f"import ctypes; print(ctypes.CDLL(None).ptrace(0x4206, {target.pid}, 0, 0))"
            assert (await box.run(python(seize))).stdout == ("0\n" if backend == "trusted" else "-1\n")
        finally:
            target.kill()


@on(*WITH_PYTHON)
@pytest.mark.parametrize("network", ["none", "open"])
async def test_host_sockets_are_out_of_reach(open_box, backend, tmp_path, monkeypatch, network):
    monkeypatch.chdir(tmp_path)  # a socket's path is limited in length
    abstract = f"\0sandbox-test-{unique_seconds()}"
    with ExitStack() as stack:
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        for address in ("stream", abstract):
            stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)).bind("datagram")
        attempts = {
            "tcp": f"socket.create_connection({tcp.getsockname()!r}, 2)",
            "unix": "socket.socket(socket.AF_UNIX).connect('../stream')",
            "abstract": f"socket.socket(socket.AF_UNIX).connect({abstract!r})",
            "datagram": "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', '../datagram')",
        }
        changes = {} if backend == "trusted" else {"network": network}
        if network == "open" and backend == "gvisor":
            changes = {}  # the test engine's gVisor has no networking
        async with open_box(**changes) as box:
            reached = {
                name
                for name, code in attempts.items()
                if not (await box.run(python(f"import socket; {code}"))).exit_code
            }
            reported = {"abstract" for gap in box.enforcement.not_enforced if "abstract" in gap}
    shares_loopback = network == "open" and box.enforcement.backend == "local"
    assert reached == (set(attempts) if backend == "trusted" else {"tcp"} | reported if shares_loopback else set())


@on(*(name for name in WITH_PYTHON if name != "trusted"))
async def test_loopback_works_or_the_result_says_why_not(box, backend):
    code = "import socket; s = socket.create_server(('127.0.0.1', 0)); socket.create_connection(s.getsockname())"
    result = await box.call("bash", {"command": f'/usr/bin/python3 -c "import socket; socket.socketpair(); {code}"'})
    assert (result.details["exit_code"] != 0) == (backend in LANDLOCK)
    assert ("not even on loopback" in result.text) == (backend in LANDLOCK)


@on(*CONFINED)
async def test_no_capabilities_and_no_user_namespace(box):
    status = (await box.run("cat /proc/self/status")).stdout
    assert "CapEff:\t0000000000000000" in status
    assert "CapPrm:\t0000000000000000" in status
    refused = await box.run("unshare -U true")
    assert (refused.exit_code, "not permitted" in refused.stderr) == (1, True)


@on("bubblewrap", *LANDLOCK)
async def test_the_machines_own_secrets_cannot_be_read(box):
    assert f":{os.getuid()}:" in (await box.run("cat /etc/passwd")).stdout
    assert (await box.run('test -n "$(head -c1 /etc/shadow)"')).exit_code == 1


@on("trusted", "bubblewrap", "landlock", "docker")
async def test_root_cannot_change_the_kernels_settings(box, backend):
    """The file is only opened, and nothing is written."""
    opened = (await box.run(": >>/proc/sys/vm/swappiness")).exit_code == 0
    assert opened == (backend == "trusted" and os.access("/proc/sys/vm/swappiness", os.W_OK))


@on(*CONFINED)
async def test_read_only_workspace(open_box, workspace):
    (workspace / "file").write_text("kept")
    async with open_box(read_only=True, allow_bash=True) as box:
        assert [tool.name for tool in box.tools] == ["read_file", "glob", "grep", "bash"]
        result = await box.call("bash", {"command": "cat file; echo x >$TMPDIR/f && echo x >file; rm file; touch new"})
    assert result.details["stdout"] == "kept"
    assert "read_only = true" in result.text
    assert [(path.name, path.read_text()) for path in workspace.iterdir()] == [("file", "kept")]


@on("bubblewrap", "landlock")
async def test_toolchains_on_path_work_without_what_lies_beside_them(open_box, tmp_path, workspace, monkeypatch):
    home = tmp_path / "home"
    files = {
        ".cargo/bin/tool": "#!/bin/sh\ncat $(dirname $0)/../lib/data",
        ".cargo/lib/data": "works",
        ".cargo/credentials.toml": "secret",
        ".local/bin/other": "",
        ".local/share/keyrings/login": "secret",
        ".ssh/id": "secret",
    }
    for name, content in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(content)
        (home / name).chmod(0o755)
    (workspace / "bin").symlink_to(home / ".ssh")  # a repository must not widen what can be read
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", f"{home}/.cargo/bin:{home}/.local/bin:{workspace}/bin:{os.defpath}")
    async with open_box() as box:
        done = await box.run(f"tool; cd {home}; cat .cargo/credentials.toml .local/share/keyrings/login .ssh/id")
    assert done.stdout == "works"
    async with Sandbox(workspace, "trusted") as box:
        assert (await box.run("cat ~/.ssh/id")).stdout == "secret"


@on(*(name for name in MOUNTING if name != "busybox"))
async def test_a_failure_for_lack_of_network_names_the_setting(box):
    result = await box.call("bash", {"command": "curl -sS -m 20 http://example.test/"})
    assert 'network = "none"' in result.text

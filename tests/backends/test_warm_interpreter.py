"""The interpreter that forks supervisors: what its forks share, what they inherit, and what its death costs."""

import fcntl
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from sandbox import SyncSandbox
from sandbox._backends.local import bubblewrap, bwrap
from sandbox._programs import forking, kernel, starting
from tests.support import host_processes, missing, on, policy_for, repository, require, unique_seconds, wait_until

LOCAL = ("trusted", "bubblewrap", "landlock")


@pytest.fixture(autouse=True)
def _new_interpreter(monkeypatch):
    monkeypatch.delenv("SANDBOX_WARM_INTERPRETER", raising=False)
    monkeypatch.setattr(forking, "_retry_at", 0.0)
    forking._end_current()


def interpreter():
    return forking._current.process.pid


def children(pid):
    return [int(each) for file in Path(f"/proc/{pid}/task").glob("*/children") for each in file.read_text().split()]


def memory_of(pid):
    """All that the process can write."""
    pieces = []
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            addresses, permissions, *_ = line.split()
            if permissions.startswith("rw"):
                first, last = (int(each, 16) for each in addresses.split("-"))
                pieces.append(os.pread(memory.fileno(), last - first, first))
    return b"".join(pieces)


def python(script, *arguments):
    done = subprocess.run([sys.executable, "-W", "error", "-c", script, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@on(*LOCAL)
def test_a_supervisor_is_a_fork_and_goes_with_its_sandbox(backend, workspace):
    with SyncSandbox(workspace, policy_for(backend)) as box:
        assert box.run("echo hi").stdout == "hi\n"
        (supervisor,) = children(interpreter())
        assert Path(f"/proc/{supervisor}/cmdline").read_bytes().rstrip(b"\0") == b"sandbox"
    wait_until(lambda: not children(interpreter()))


@on(*LOCAL)
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_no_sandbox_notices_what_happens_to_it(backend, workspace, number):
    seconds = unique_seconds()
    with SyncSandbox(workspace, policy_for(backend)) as first:
        first.run(f"sleep {seconds} >/dev/null 2>&1 &")
        wait_until(lambda: host_processes(f"sleep\0{seconds}"))
        os.kill(interpreter(), number)
        assert first.run("echo still").stdout == "still\n"
        with SyncSandbox(workspace, policy_for(backend)) as second:
            assert second.run("echo new").stdout == "new\n"
            assert children(interpreter())
        assert host_processes(seconds)
        assert not first.notices
    assert not host_processes(seconds)


def test_one_that_hangs_is_replaced(monkeypatch):
    monkeypatch.setattr(forking, "_ANSWER_SECONDS", 2)
    starting.run(["low_ports"], 60)
    hung = forking._current.process
    os.kill(hung.pid, signal.SIGSTOP)
    monkeypatch.setattr(hung, "send_signal", lambda number: number == signal.SIGCONT or os.kill(hung.pid, number))
    assert b"ioctl" in starting.run(["low_ports"], 60).stderr  # It ran, and its input is no namespace.
    assert hung.returncode == -signal.SIGKILL


@on("bubblewrap")
def test_no_memory_holds_words_of_another_sandbox_or_the_owner(backend, tmp_path, monkeypatch):
    if os.geteuid():
        missing("root")
    words = {name: f"{name}-{os.urandom(8).hex()}" for name in ("folder", "command", "variable", "owner")}
    monkeypatch.setenv("OWNERS_TOKEN", words["owner"])
    for name in (words["folder"], "second"):
        (tmp_path / name).mkdir()

    def found_in(pid):
        memory = memory_of(pid)
        return {name for name, word in words.items() if word.encode() in memory}

    with SyncSandbox(tmp_path / words["folder"], policy_for(backend)) as first:
        first.run(f"echo {words['command']}", env={"VALUE": words["variable"]})
        (first_supervisor,) = children(interpreter())
        with SyncSandbox(tmp_path / "second", policy_for(backend)) as second:
            second.run("true")
            (second_supervisor,) = set(children(interpreter())) - {first_supervisor}
            assert found_in(first_supervisor) == {"folder", "command", "variable"}
            assert found_in(second_supervisor) == set()
            assert found_in(interpreter()) == set()


@on("bubblewrap")
def test_a_supervisor_holds_nothing_of_the_host(backend, workspace):
    if os.geteuid():
        missing("root")
    with SyncSandbox(repository(workspace), policy_for(backend, network=["example.com"])) as box:
        box.run("true")
        (supervisor,) = children(interpreter())
        kinds = {os.readlink(fd).partition(":")[0] for fd in Path(f"/proc/{supervisor}/fd").iterdir() if fd.exists()}
        assert kinds <= {"socket", "pipe", "/dev/null", "/proc"} | {each for each in kinds if each.endswith("/mem")}
        assert os.readlink(f"/proc/{supervisor}/exe").startswith("/memfd:")


@on("bubblewrap")
def test_a_script_cannot_reach_the_hosts_python_through_its_parent(backend, workspace):
    """The supervisor's child executes the script, so there /proc/self/exe is still the supervisor's."""
    (workspace / "script").write_text("#!/proc/self/exe --version\n")
    (workspace / "script").chmod(0o755)
    with SyncSandbox(workspace, policy_for(backend)) as box:
        done = box.run(["./script"])
        assert (done.exit_code, done.stdout) == (126, "")
        if os.geteuid() == 0:
            with open(f"/proc/{interpreter()}/exe", "rb") as copy:
                assert fcntl.fcntl(copy, fcntl.F_GET_SEALS) & fcntl.F_SEAL_WRITE


INHERITING = """
import os, resource, sys
from sandbox import SandboxPolicy, SyncSandbox

def look():
    with SyncSandbox(sys.argv[1], SandboxPolicy(mechanism="bubblewrap")) as box:
        print(*box.run("umask; ulimit -n").stdout.split())

resource.setrlimit(resource.RLIMIT_NOFILE, (900, 900))
os.umask(0o022)
look()
os.umask(0o077)
look()
resource.setrlimit(resource.RLIMIT_NOFILE, (800, 800))
look()
"""


def test_commands_inherit_what_the_owner_has_now(workspace):
    require("bubblewrap")
    assert python(INHERITING, workspace).splitlines() == ["0022 900", "0077 900", "0077 800"]


GIVING_UP_ROOT = """
import os, socket, sys
from sandbox._programs import forking, starting

def write(name):
    words = ["overlay", "enter", "", "/bin/touch", f"{sys.argv[1]}/{name}"]
    return forking.fork(words, {0: 0, 1: 1, 2: 2})

child, answers = write("before")
child.wait(60)
answers.close()
inheritance = forking._inheritance()
forking._inheritance = lambda: inheritance  # Code that has taken this process over would ask the old interpreter.
forking._ATTEMPTS = 1
os.setresuid(4321, 4321, 4321)
print(write("after"), flush=True)
os._exit(0)
"""


def test_a_process_that_has_given_up_root_does_not_get_it_back(tmp_path):
    if os.geteuid():
        missing("root")
    assert python(GIVING_UP_ROOT, tmp_path) == "None\n"
    assert [path.name for path in tmp_path.iterdir()] == ["before"]


# The usual caller notices its own change of user first, so this one writes to the socket itself.
ASKING_AS_ANOTHER_USER = """
import marshal, os, socket, sys
from sandbox._programs import forking, kernel
forking.warm_up()
os.setuid(int(sys.argv[1]))
null = os.open(os.devnull, os.O_RDWR)
answers, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
with answers, kernel.memory_file(marshal.dumps((["supervisor"], [0, 1, 2]))) as request:
    with theirs:
        socket.send_fds(forking._current.requests, [b"."], [theirs.fileno(), request.fileno(), null, null, null])
    print("forked" if answers.recv(16) else "refused")
"""


@pytest.mark.parametrize(("uid", "outcome"), [("0", "forked"), ("65534", "refused")])
def test_the_interpreter_itself_refuses_another_user(uid, outcome):
    if os.geteuid():
        missing("root")
    assert python(ASKING_AS_ANOTHER_USER, uid) == f"{outcome}\n"


FORKING_OWNER = """
import os, sys, warnings
from sandbox import SandboxPolicy, SyncSandbox
from sandbox._programs import forking

forking.warm_up()
first = forking._current.process.pid
if os.fork() == 0:
    with SyncSandbox(sys.argv[1], SandboxPolicy(mechanism="bubblewrap")) as box:
        print(box.run("echo hi").stdout.strip(), forking._current.process.pid != first)
    sys.exit()
os.wait()
print(forking._current.process.poll())
"""


def test_a_fork_of_the_owner_has_its_own(workspace):
    require("bubblewrap")
    assert python(FORKING_OWNER, workspace) == "hi True\nNone\n"


CLOSING_OWNER = """
import os, sys
from sandbox import SyncSandbox
out = os.dup(1)
with SyncSandbox(sys.argv[1]) as box:
    for fd in sys.argv[2]:
        os.close(int(fd))
    os.write(out, box.run("echo hi").stdout.encode())
"""


@pytest.mark.parametrize("closed", ["0", "1", "012"])
def test_an_owner_may_close_its_standard_streams(workspace, closed):
    require("bubblewrap")
    assert python(CLOSING_OWNER, workspace, closed) == "hi\n"


def test_it_ends_with_a_killed_owner():
    script = "from sandbox._programs import forking; forking.warm_up(); print(forking._current.process.pid); input()"
    with subprocess.Popen([sys.executable, "-uc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        pid = int(owner.stdout.readline())
        warm = forking.Fork(pid, kernel.open_process(pid))
        owner.kill()
    warm.wait(60)
    assert warm._descriptor is None


@on(*LOCAL)
def test_where_it_cannot_start_everything_starts_afresh(backend, workspace, monkeypatch):
    monkeypatch.setattr(forking, "_loader", lambda: os.devnull)  # As where programs in memory are forbidden.
    with SyncSandbox(workspace, policy_for(backend)) as box:
        assert box.run("echo hi").stdout == "hi\n"
    assert forking._current is None


@on("bubblewrap")
def test_bwrap_takes_over_where_the_launcher_may_not(backend, workspace, monkeypatch):
    """AppArmor would refuse it so, and no test can load a profile."""
    if not bwrap.program():
        missing("bwrap")
    monkeypatch.setattr(bubblewrap, "_lacking", set())
    monkeypatch.setattr(bubblewrap, "obstacle", bubblewrap.obstacle.__wrapped__)
    monkeypatch.setattr(starting, "run", lambda *arguments, **options: starting.Outcome(3, b"", b"not permitted"))
    with SyncSandbox(workspace, policy_for(backend)) as box:
        assert "_supervisor.main" in box.run("cat /proc/1/cmdline").stdout


@pytest.mark.parametrize("count", [20, pytest.param(1000, marks=pytest.mark.long)])
def test_sandboxes_that_were_opened_and_closed_leave_nothing(workspace, tmp_path, monkeypatch, count):
    policies = [policy_for(name) for name in LOCAL] + [policy_for("bubblewrap", filesystem={"workspace": "private"})]
    repository(workspace)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))

    def open_and_close(times):
        for number in range(times):
            with SyncSandbox(workspace, policies[number % len(policies)]) as box:
                assert box.run("echo hi; sleep 1000 >/dev/null 2>&1 &").stdout == "hi\n"
        wait_until(lambda: not children(interpreter()))

    def what_is_left():
        return {
            "children": children(os.getpid()),
            "descriptors": len(os.listdir("/proc/self/fd")),
            "the interpreter's descriptors": len(os.listdir(f"/proc/{interpreter()}/fd")),
            "files": sum(1 for top in (tmp_path, Path(os.environ["SANDBOX_STATE_DIR"])) for _ in top.rglob("*")),
        }

    open_and_close(2 * len(policies))
    before = what_is_left()
    open_and_close(count)
    wait_until(lambda: all(amount <= before[name] for name, amount in what_is_left().items() if name != "children"))
    assert set(what_is_left()["children"]) <= set(before["children"])

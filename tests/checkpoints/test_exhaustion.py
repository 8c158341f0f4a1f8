"""Checkpoints and file tools when depth, descriptors or the disk run out."""

import json
import os
import re
import subprocess
import sys

import pytest

from sandbox import FileError, SandboxPolicy, SyncSandbox
from tests.support import missing, write_files

# Each call is tried with ever more free descriptors, so that every place which opens one fails once.
STARVED = """
import json, os, resource, sys
from sandbox import SandboxError, SandboxPolicy, SyncSandbox

def starved(work, spare):
    held = []
    try:
        while True:
            held.append(os.dup(0))
    except OSError:
        for _ in range(spare):
            os.close(held.pop())
    try:
        return work()
    except SandboxError as error:
        return f"failed: {error}"
    finally:
        for fd in held:
            os.close(fd)

def tool(name, **arguments):
    result = box.call(name, arguments)
    return f"failed: {result.text}" if result.is_error else result.text

def round_trip():
    with open(sys.argv[1] + "/a/b/f", "w") as file:
        file.write("spoilt")
    return lambda: box.rollback() and box.workspace.read_text("a/b/f")

resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
with SyncSandbox(sys.argv[1], SandboxPolicy(allow_bash=False)) as box:
    calls = {
        "read": lambda: lambda: tool("read_file", path="a/b/f"),
        "write": lambda: lambda: tool("write_file", path="a/b/f", content="needle"),
        "glob": lambda: lambda: tool("glob", pattern="f"),
        "grep": lambda: lambda: tool("grep", pattern="needle"),
        "checkpoint": lambda: lambda: str(box.checkpoint().files),
        "changes": lambda: lambda: str(box.changes()),
        "rollback": round_trip,
    }
    print(json.dumps({name: [starved(call(), spare) for spare in range(20)] for name, call in calls.items()}))
"""

ON_A_SMALL_DISK = """
set -e
mount -t tmpfs -o size=4m none "$SANDBOX_STATE_DIR" || exit 77
sandbox() { "$0" -P -m sandbox "$@"; }
for round in 1 2; do
    head -c 900000 /dev/urandom >data
    sandbox checkpoint
done
sha256sum data >../sum
cat /dev/zero >"$SANDBOX_STATE_DIR/filler" || true
head -c 400000 /dev/urandom >data
if sandbox checkpoint 2>../refusal; then exit 1; fi
$(grep -o 'sandbox checkpoint --prune[^`]*' ../refusal)
sandbox rollback
sha256sum -c ../sum
"""


def test_with_no_descriptors_left_an_answer_is_right_or_a_clear_error(workspace):
    write_files(workspace, {"a/b/f": "needle", "a/.gitignore": "ignored/\n", "a/ignored/f": "needle"})
    done = subprocess.run([sys.executable, "-c", STARVED, workspace], capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr.decode()
    for name, answers in json.loads(done.stdout).items():
        failures = [answer for answer in answers if answer.startswith("failed: ")]
        assert 0 < len(failures) < len(answers), name
        assert [each for each in failures if "ulimit -n" not in each] == [], name
        assert set(answers) - set(failures) == {answers[-1]}, name


def test_on_a_full_disk_the_advised_prune_works(workspace):
    unshare = ["unshare", "--map-root-user", "--mount"]
    done = subprocess.run([*unshare, "sh", "-c", ON_A_SMALL_DISK, sys.executable], cwd=workspace, capture_output=True)
    if done.returncode == 77 or done.stderr.startswith(b"unshare:"):
        missing("mounts in a user namespace")
    assert done.returncode == 0, done.stderr.decode()
    assert b"Checkpoints dropped: 1. Kept: 1." in done.stdout


def test_a_tree_600_deep_stops_no_file_tool_and_no_checkpoint(workspace):
    write_files(workspace, {"z": "needle"})
    with SyncSandbox(workspace, SandboxPolicy(allow_bash=False)) as box:
        before = box.checkpoint()
        subprocess.run(["mkdir", "-p", deep := "d/" * 600], cwd=workspace, check=True)
        write_files(workspace, {"z": "a needle"})
        assert re.match(r"(?s)z:1:a needle.*1 too deep", box.call("grep", {"pattern": "needle"}).text)
        assert box.call("glob", {"pattern": "z"}).details["matches"] == ["z"]
        assert "Reach it with a command" in box.call("write_file", {"path": f"{deep}f", "content": ""}).text
        assert len(box.checkpoint().unsaved) == 1
        with pytest.raises(FileError, match="Move or repair"):
            box.rollback(before)
        assert (workspace / "z").read_text() == "needle"
        box.workspace.remove("d", recursive=True)
        box.rollback(before)
    assert os.listdir(workspace) == ["z"]

"""A machine with only Python: the launcher takes bubblewrap's steps, or Landlock confines where that is not allowed."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from sandbox import SandboxPolicy, SyncSandbox
from sandbox._backends.local import bwrap
from tests.support import blocks, missing, repository, require, write_files

# In namespaces of the test's own, where bwrap is no program and the user is not root.
WITHOUT_BWRAP = (
    "for each in /usr/bin /usr/local/bin; do [ ! -e $each/bwrap ] || mount --bind /dev/null $each/bwrap; done"
)
MACHINES = {
    "bubblewrap": WITHOUT_BWRAP,
    # The one namespace that is left makes the user an ordinary one.
    "landlock": f"{WITHOUT_BWRAP}; echo 1 >/proc/sys/user/max_user_namespaces",
}


def on_machine(mechanism, workspace, *arguments):
    require(mechanism)
    script = f'{MACHINES[mechanism]}; exec unshare --map-user=1234 --map-group=1234 "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-ec", script, "sh", sys.executable, "-Pm", "sandbox"]
    return subprocess.run([*command, *arguments], cwd=workspace, input="", capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("mechanism", MACHINES)
def test_the_readmes_first_command(mechanism, workspace, home):
    repository(workspace)
    write_files(home, {"private-notes": ""})
    program, *arguments = shlex.split(blocks("README.md", "sh")[0].splitlines()[0], comments=True)
    assert program == "scripts/sandbox"
    done = on_machine(mechanism, workspace, *arguments)
    assert done.stdout.startswith("tracked.txt\n")
    assert "private-notes" not in done.stdout
    assert not re.search(r"/root:\n[^.\n]", done.stdout)
    assert not (workspace / ".git/hooks/pre-commit").exists()
    assert ("Commands run under Landlock" in done.stderr) == (mechanism == "landlock")


@pytest.mark.parametrize("mechanism", MACHINES)
def test_doctor_finds_that_every_promise_holds(mechanism, workspace):
    report = json.loads(on_machine(mechanism, workspace, "doctor", "--json").stdout)
    assert (report["ok"], report["enforcement"]["mechanism"]) == (True, mechanism)
    assert ("bwrap is not installed" in json.dumps(report["enforcement"])) == (mechanism == "landlock")


@pytest.mark.parametrize("mechanism", MACHINES)
def test_a_private_file_in_the_home_keeps_its_mode(mechanism, workspace, home):
    write_files(home, {"key": ""})
    (home / "key").chmod(0o600)
    done = on_machine(mechanism, workspace, "run", "--", f"touch own; chmod 604 own {home}/key; stat -c %a own")
    assert (done.stdout, (home / "key").stat().st_mode & 0o777) == ("604\n", 0o600)


SURROUNDINGS = """
    id; grep -E '^(Cap|NoNewPrivs|Seccomp:|NSpid)' /proc/1/status; ls /.. /proc/self/fd
    cut -d: -f1 /proc/net/dev | sed -n 3,4p
    /usr/bin/python3 -c 'import os, socket; print(socket.create_server(("127.0.0.1", 0)).family, os.openpty())'
    ls /dev | grep -vx core; cat /etc/passwd; echo >/dev/null && cat .env vault/key
"""


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"network": ["example.com"], "filesystem": {"hidden": [".env", "vault"], "home": "persistent"}},
        {"network": "open", "filesystem": {"workspace": "private"}},
        {"read_only": True, "allow_bash": True, "filesystem": {"confine": False}},
    ],
    ids=["default", "hidden", "private", "unconfined"],
)
def test_the_launcher_builds_what_bubblewrap_does(workspace, monkeypatch, changes):
    if not bwrap.program():
        missing("bwrap")
    write_files(repository(workspace), {".env": "value\n", "vault/key": "value\n"})

    def look():
        with SyncSandbox(workspace, SandboxPolicy(mechanism="bubblewrap", **changes)) as box:
            rows = [row.split() for row in box.run("cat /proc/self/mountinfo").stdout.splitlines()]
            done = box.run(SURROUNDINGS)
        # Other tests' containers come and go among the host's mounts, and bwrap covers less of /proc.
        is_steady = changes.get("filesystem", {}).get("confine", True)
        mounts = {(row[4], row[5]) for row in rows if is_steady or row[4] == "/" or row[4].startswith(str(workspace))}
        return {each for each in mounts if not each[0].startswith("/proc/")}, done.stdout, done.stderr

    forked = look()
    monkeypatch.setenv("SANDBOX_WARM_INTERPRETER", "0")
    expected = look()
    monkeypatch.setattr(bwrap, "_SYSTEM_PATH", os.devnull)
    started_afresh = look()
    assert forked == expected
    assert started_afresh == expected

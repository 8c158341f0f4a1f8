"""Each rule of the system-call filter. Arguments are null or invalid, so a call that gets through does nothing."""

import ctypes
import json
import os
import socket
import stat
import struct
import subprocess
import sys
from errno import EAFNOSUPPORT, EDOM, ENOSYS, EPERM
from pathlib import Path
from typing import NamedTuple

import pytest

from sandbox import SyncSandbox
from sandbox._supervisor import kernel, seccomp
from tests.support import missing, on, policy_for

SCRIPT = Path(__file__).with_name("system_calls.py").read_text()
# The Landlock ABI, whether there is a network, and whether metadata is guarded.
PROFILES = {
    "namespaces": (0, False, False),
    "landlock": (6, False, False),
    "network": (6, True, False),
    "old": (2, False, False),
    "metadata": (6, False, True),
}
EVERY, LANDLOCK = tuple(PROFILES), tuple(PROFILES)[1:]
OFFLINE, METADATA = ("landlock", "old", "metadata"), ("metadata",)
NEW_USER, INVALID_FLAG, THREAD = 0x10000000, 1, 0x10000


class Row(NamedTuple):
    call: str
    arguments: tuple
    refused_in: tuple  # and let through in the other profiles
    error: int = EPERM

    @property
    def number(self):
        return seccomp.NUMBERS[self.call][seccomp.ARCHITECTURES[os.uname().machine][1]]

    def __repr__(self):
        return f"{self.call}{self.arguments}"


def with_mode(mode):
    yield from (("chmod", (0, mode)), ("fchmod", (-1, mode)), ("fchmodat", (-1, 0, mode)), ("fchmodat2", (-1, 0, mode)))
    yield from (("creat", (0, mode)), ("mknod", (0, stat.S_IFREG | mode)), ("mknodat", (-1, 0, stat.S_IFREG | mode)))
    for flags in (os.O_CREAT, os.O_TMPFILE | os.O_WRONLY):
        yield from (("open", (0, flags, mode)), ("openat", (-1, 0, flags, mode)))


def opening(flags, mode, refused_in):
    return Row("open", (0, flags, mode), refused_in), Row("openat", (-1, 0, flags, mode), refused_in)


ROWS = [
    Row("unshare", (NEW_USER | INVALID_FLAG,), EVERY),
    Row("unshare", (INVALID_FLAG,), ()),
    Row("clone", (NEW_USER | THREAD,), EVERY),
    Row("clone", (THREAD,), ()),
    *(Row(call, (), EVERY, ENOSYS) for call in ("clone3", "io_uring_setup")),
    Row("openat2", (), ("old",) if kernel.is_at_least(6, 1) else EVERY, ENOSYS),
    Row("ioctl", (-1, 0x5412), EVERY),
    Row("ioctl", (-1, 1 << 32 | 0x5412), EVERY),  # the kernel ignores the upper half
    Row("ioctl", (-1, 0x5413), ()),
    *(Row(call, (), EVERY) for call in ("add_key", "request_key", "perf_event_open")),
    *(Row(call, (-1,), EVERY) for call in ("keyctl", "bpf", "syslog")),
    *(Row(call, arguments, EVERY) for call, arguments in with_mode(0o4755)),
    *(Row(call, arguments, METADATA * ("chmod" in call), ENOSYS) for call, arguments in with_mode(0o755)),
    *opening(os.O_RDONLY, 0o4755, ()),  # the mode means nothing here
    *opening(os.O_DIRECTORY, 0o4755, ()),
    Row("socket", (socket.AF_PACKET, -1), ("namespaces",), EAFNOSUPPORT),
    Row("socket", (socket.AF_PACKET, -1), LANDLOCK),
    Row("socket", (socket.AF_UNIX, -1), LANDLOCK),
    *(Row("socket", (family, -1), OFFLINE) for family in (socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)),
    *(Row("socketpair", (socket.AF_UNIX, kind), LANDLOCK) for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW)),
    Row("socketpair", (socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_CLOEXEC), ()),
    Row("socketpair", (socket.AF_UNIX, socket.SOCK_SEQPACKET), ()),
    *(Row(call, (-1,), LANDLOCK) for call in ("shmget", "shmat", "shmctl", "semget", "semop", "semtimedop", "semctl")),
    *(Row(call, (-1,), LANDLOCK) for call in ("msgget", "msgsnd", "msgrcv", "msgctl", "mq_open", "mq_unlink")),
    Row("truncate", (), ("old",)),
    *opening(os.O_TRUNC, 0, ("old",)),
    *opening(os.O_TRUNC | 3, 0, ("old",)),
    *opening(os.O_TRUNC | os.O_WRONLY, 0, ()),
    *(Row(call, (), METADATA, ENOSYS) for call in ("chown", "lchown", "utime", "utimes")),
    *(Row(call, (), METADATA, ENOSYS) for call in ("setxattr", "lsetxattr", "removexattr", "lremovexattr")),
    *(Row(call, (-1,), METADATA, ENOSYS) for call in ("fchown", "fchownat", "futimesat", "utimensat")),
    *(Row(call, (-1,), METADATA, ENOSYS) for call in ("fsetxattr", "fremovexattr")),
    *(Row(call, (-1,), METADATA, ENOSYS) for call in ("setxattrat", "removexattrat", "file_setattr")),
    *(Row("ioctl", (-1, request), METADATA) for request in (0x40086602, 0x401C5820, 0x40087602, 0x40806685)),
    *(Row(call, (-1,), METADATA, ENOSYS) for call in ("prlimit64", "sched_setaffinity", "sched_setattr")),
    *(Row(call, (-1,), METADATA, ENOSYS) for call in ("sched_setparam", "sched_setscheduler")),
    *(Row(call, (), ()) for call in ("prlimit64", "sched_setaffinity", "sched_setattr", "sched_setparam")),
    *(Row("setpriority", arguments, METADATA, ENOSYS) for arguments in ((0, -1), (9, 0))),
    *(Row("ioprio_set", arguments, METADATA, ENOSYS) for arguments in ((1, -1), (9, 0))),
]
ROWS = [row for row in ROWS if row.number is not None]


def errors(trials):
    done = subprocess.run([sys.executable, "-ISc", SCRIPT], input=json.dumps(trials), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def marking(number):
    """A filter that answers one call with EDOM unless a later filter refuses it, whatever this kernel would say."""
    program = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50000 | EDOM), (6, 0, 0, 0x7FFF0000)]
    return b"".join(struct.pack("=HBBI", *each) for each in program).hex()


def under(rules, row):
    # The marking filter would outrank a listener, so what is handed on is refused here.
    rules = [
        seccomp.Rule(each.call, *each.conditions, error=ENOSYS) if each.error == seccomp.NOTIFY else each
        for each in rules
    ]
    return [marking(row.number), seccomp.assemble(rules).hex()], row.number, row.arguments


def expected(row, profile):
    alike = (each for each in ROWS if each[:2] == row[:2] and profile in each.refused_in)
    return next((each.error for each in alike), EDOM)


@pytest.mark.parametrize("profile", PROFILES)
def test_the_filter_refuses_what_the_table_says_and_no_more(profile):
    rules = seccomp.rules(*PROFILES[profile])
    got = errors([under(rules, row) for row in ROWS])
    assert dict(zip(ROWS, got, strict=True)) == {row: expected(row, profile) for row in ROWS}


def test_without_the_filter_each_call_has_another_result():
    refused = [row for row in ROWS if row.refused_in]
    got = errors([([], row.number, row.arguments) for row in refused])
    alike = {row.call for row, error in zip(refused, got, strict=True) if error == row.error}
    assert alike <= ({"syslog", "bpf"} if os.geteuid() else set())  # which the kernel may keep for root


def test_every_rule_is_missed_by_some_row_when_it_is_switched_off():
    """Which also shows that no rule lacks a row."""
    trials, about, every_rule = [], [], set()
    for profile, settings in PROFILES.items():
        rules = seccomp.rules(*settings)
        for rule in rules:
            name = rule.call, rule.conditions, rule.error
            if name not in every_rule and Row(rule.call, (), ()).number is not None:
                every_rule.add(name)
                for row in (row for row in ROWS if row.call == rule.call):
                    trials.append(under([each for each in rules if each is not rule], row))
                    about.append((name, expected(row, profile)))
    missed = {name for (name, error), got in zip(about, errors(trials), strict=True) if got != error}
    assert missed == every_rule


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="these are the other ABIs of x86-64")
@pytest.mark.parametrize(("getpid", "arguments"), [(1 << 30 | 39, ()), (20, "i386")], ids=["x32", "i386"])
def test_calls_by_another_abi_are_refused(getpid, arguments):
    filters = [marking(getpid), seccomp.assemble([]).hex()]
    control, got = errors([(filters[:1], getpid, arguments), (filters, getpid, arguments)])
    if control < 0:
        pytest.skip("this kernel has no such ABI")
    assert (control, got) == (EDOM, ENOSYS)


@pytest.mark.parametrize("machine", seccomp.ARCHITECTURES)
def test_the_numbers_are_those_that_libseccomp_knows(machine):
    try:
        resolve = ctypes.CDLL("libseccomp.so.2").seccomp_syscall_resolve_name_arch
    except OSError:
        missing("libseccomp")
    architecture, column = seccomp.ARCHITECTURES[machine]
    known = {call: resolve(ctypes.c_uint32(architecture), call.encode()) for call in seccomp.NUMBERS}
    ours = {call: numbers[column] for call, numbers in seccomp.NUMBERS.items()}
    newer = {call for call, number in ours.items() if known[call] < 0 and (number or 0) > 450}
    assert {call for call in ours if ours[call] != (known[call] if known[call] >= 0 else None)} == newer


@pytest.mark.parametrize(
    ("backend", "profile", "changes"),
    [
        ("bubblewrap", "namespaces", {}),
        ("docker", "namespaces", {}),
        ("landlock", "landlock", {}),
        ("landlock", "network", {"network": "open"}),
        ("landlock-1", "old", {}),
    ],
    indirect=["backend"],
)
def test_commands_run_under_the_filter(backend, workspace, profile, changes, monkeypatch):
    if backend == "landlock":
        monkeypatch.setenv("SANDBOX_LANDLOCK_ABI", str(PROFILES[profile][0]))
    rows = [row for row in ROWS if profile in row.refused_in]
    with SyncSandbox(workspace, policy_for(backend, **changes)) as box:
        trials = json.dumps([([], row.number, row.arguments) for row in rows])
        got = json.loads(box.run(["/usr/bin/python3", "-ISc", SCRIPT], stdin=trials).stdout)
    assert dict(zip(rows, got, strict=True)) == {row: row.error for row in rows}


MAKE_SET_USER_ID = """
import os, stat
for attempt in (
    lambda: os.open("opened", os.O_CREAT, 0o4755),
    lambda: os.mknod("node", stat.S_IFREG | 0o4755),
    lambda: os.fchmod(os.open("changed", os.O_CREAT, 0o755), 0o4755),
):
    try:
        attempt()
    except PermissionError:
        pass
"""


@on("trusted", "landlock", "bubblewrap", "docker", "gvisor")
def test_no_set_user_id_file_can_be_made(backend, workspace):
    with SyncSandbox(workspace, policy_for(backend)) as box:
        assert box.run(["/usr/bin/python3", "-c", MAKE_SET_USER_ID]).exit_code == 0
    made = [path for path in workspace.iterdir() if path.stat().st_mode & stat.S_ISUID]
    assert len(made) == (3 if backend == "trusted" else 0)


@on("landlock", "bubblewrap")
@pytest.mark.parametrize("read_only", [True, False])
def test_a_read_only_workspace_keeps_its_metadata(backend, workspace, read_only):
    (file := workspace / "file").write_text("kept")
    file.chmod(0o644)
    os.utime(file, (1, 1))
    label = """/usr/bin/python3 -c 'import os; os.setxattr("file", "user.label", b"x")'"""
    with SyncSandbox(workspace, policy_for(backend, read_only=read_only, allow_bash=True)) as box:
        result = box.call("bash", {"command": f"{label}; touch file; touch -d @5 file; chmod 000 file"})
        assert box.run("touch $TMPDIR/new && chmod +x $TMPDIR/new").exit_code == 0
    state = stat.S_IMODE(file.stat().st_mode), file.stat().st_mtime, os.listxattr(file).count("user.label")
    assert state == ((0o644, 1, 0) if read_only else (0, 5, 1))
    assert ("read_only = true" in result.text, "network" in result.text) == (read_only, False)

"""Modes, owners, times and attributes change only where commands may write, and there as they do on the host."""

import json
import os
import resource
import subprocess
import tempfile
from pathlib import Path

import pytest

from sandbox import SyncSandbox
from sandbox._supervisor import kernel
from tests.support import missing, on, policy_for, require, write_files

PYTHON = "/usr/bin/python3"
# Prints how each way of changing the file in its argument ends, and what is then true of it.
EVERY_CALL = r"""
import ctypes, json, os, sys
path = sys.argv[1]
libc = ctypes.CDLL(None, use_errno=True)
fd, folder = os.open(path, os.O_RDONLY), os.open(os.path.dirname(path), os.O_PATH)
name, handle = os.path.basename(path), os.open(path, os.O_PATH)
link = os.path.join(os.environ.get("TMPDIR", "."), f"link-{os.getpid()}")
os.symlink(os.path.abspath(path), link)
user = os.getuid(), os.getgid()

def raw(number, *arguments):
    if libc.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments))):
        raise OSError(ctypes.get_errno(), "")

def longs(*numbers):
    return bytes((ctypes.c_long * len(numbers))(*numbers))

attempts = {
    "chmod": lambda: os.chmod(path, 0o641),
    "fchmod": lambda: os.fchmod(fd, 0o642),
    "fchmodat": lambda: os.chmod(name, 0o643, dir_fd=folder),
    "through a link": lambda: os.chmod(link, 0o644),
    "through /proc": lambda: os.chmod(f"/proc/self/fd/{handle}", 0o645),
    "below /dev/fd": lambda: os.chmod(f"/dev/fd/{folder}/{name}", 0o646),
    "chown": lambda: os.chown(path, *user),
    "lchown": lambda: os.lchown(path, -1, user[1]),
    "fchown": lambda: os.fchown(fd, *user),
    "fchownat": lambda: os.chown(name, *user, dir_fd=folder),
    "utimensat": lambda: os.utime(path, ns=(1, 2_000_000_003)),
    "futimens": lambda: os.utime(fd, (4, 5)),
    "setxattr": lambda: os.setxattr(path, "user.a", b"1\0"),
    "lsetxattr": lambda: os.setxattr(path, "user.b", b"", follow_symlinks=False),
    "fsetxattr": lambda: os.setxattr(fd, "user.c", b"3"),
    "removexattr": lambda: os.removexattr(path, "user.a"),
    "lremovexattr": lambda: os.removexattr(path, "user.b", follow_symlinks=False),
    "fremovexattr": lambda: os.removexattr(fd, "user.label"),
}
if os.uname().machine == "x86_64":
    attempts["utime"] = lambda: raw(132, path.encode(), longs(6, 7))
    attempts["utimes"] = lambda: raw(235, path.encode(), longs(8, 0, 9, 10))
    attempts["futimesat"] = lambda: raw(261, folder, name.encode(), longs(11, 0, 12, 13))
mistakes = {
    "missing": lambda: os.chmod(path + "-missing", 0o600),
    "no directory": lambda: os.chmod(path + "/", 0o600),
    "empty": lambda: os.chmod("", 0o600),
    "closed": lambda: os.fchmod(999, 0o600),
    "too long": lambda: os.chmod("x" * 5000, 0o600),
    "no address": lambda: raw(268 if os.uname().machine == "x86_64" else 53, folder, 1, 0o600),
    "exists": lambda: os.setxattr(path, "user.c", b"", os.XATTR_CREATE),
    "too large": lambda: os.setxattr(path, "user.d", bytes(70_000)),
    "the link itself": lambda: os.utime(link, (20, 21), follow_symlinks=False),
}
results = {}
for label, attempt in (attempts | mistakes if sys.argv[2:] else attempts).items():
    error = 0
    try:
        attempt()
    except OSError as failure:
        error = failure.errno
    status = os.stat(path)
    attributes = {each: os.getxattr(path, each).hex() for each in os.listxattr(path)}
    results[label] = error, status.st_mode, status.st_mtime_ns, attributes
os.unlink(link)
print(json.dumps(results))
"""


def private_file(path):
    write_files(path.parent, {path.name: "private"})
    path.chmod(0o600)
    os.setxattr(path, "user.label", b"x")
    os.utime(path, (1, 1))
    return path


@on("trusted", "landlock", "landlock-1", "bubblewrap")
def test_a_private_file_outside_keeps_its_mode_and_times(backend, workspace, tmp_path):
    key = private_file(tmp_path / "home/key")
    before = key.stat()
    with SyncSandbox(workspace, policy_for(backend)) as box:
        box.run(f"chmod 644 {key}; touch -c {key}; ln -s {key} link; chmod 640 link; chmod 777 {key.parent}")
    is_kept = (key.stat().st_ctime_ns, key.stat().st_mode) == (before.st_ctime_ns, before.st_mode)
    assert (is_kept, key.parent.stat().st_mode & 0o777 != 0o777) == (backend != "trusted",) * 2


@on("trusted", "landlock", "landlock-1")
def test_no_call_changes_a_readable_file(backend, workspace, tmp_path):
    file = private_file(tmp_path / "ws-beside/file")  # its path starts as the workspace's does
    before = file.stat().st_ctime_ns
    with SyncSandbox(workspace, policy_for(backend, filesystem={"readable": [file.parent]})) as box:
        results = json.loads(box.run([PYTHON, "-c", EVERY_CALL, str(file)]).stdout)
    assert {error == 0 for error, *_ in results.values()} == {backend == "trusted"}
    assert (file.stat().st_ctime_ns == before) == (backend != "trusted")


@on("landlock", "landlock-1")
def test_in_the_workspace_each_call_ends_as_on_the_host(backend, workspace):
    results = []
    for name in ("trusted", backend):
        private_file(workspace / name / "file")
        with SyncSandbox(workspace, policy_for(name)) as box:
            results.append(json.loads(box.run([PYTHON, "-c", EVERY_CALL, f"{name}/file", "and mistakes"]).stdout))
    assert results[1] == results[0]


@on("landlock")
def test_ordinary_programs_keep_modes_and_times(backend, workspace):
    script = """set -e
        mkdir -p a/b; echo x >a/b/f; ln -s f a/b/link; chmod 751 a/b/f; touch -h -d @5 a/b/*
        tar cf $TMPDIR/t a; tar xpf $TMPDIR/t -C ~; cp -a ~/a copy; install -m 640 a/b/f installed
        sed -i s/x/y/ a/b/f; git init -q; touch /dev/null
        stat -c '%a %Y' copy/b/*; stat -c %a installed a/b/f
    """
    with SyncSandbox(workspace, policy_for(backend)) as box:
        done = box.run(script)
    assert (done.stdout, done.stderr) == ("751 5\n777 5\n640\n751\n", "")


@on("trusted", "landlock")
def test_priority_and_limits_change_only_inside(backend, workspace):
    changes = "renice -n 19 -p $1; prlimit --nofile=9:9 -p $1; ionice -c 3 -p $1; chrt -b -p 0 $1; taskset -p $mask $1"
    script = f"mask=$(taskset -p $$ | cut -d: -f2); ({changes}) 2>&1 >/dev/null | grep -c 'not permitted'"
    # With capabilities, the kernel itself would keep commands from it.
    powerless = ["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 else []
    with subprocess.Popen([*powerless, "cat"], stdin=subprocess.PIPE) as host:
        with SyncSandbox(workspace, policy_for(backend)) as box:
            assert box.run(f"sleep 100 & set -- $!; {script}; kill $1").stdout == "0\n"
            assert box.run(f"set -- {host.pid}; {script}").stdout == ("0\n" if backend == "trusted" else "5\n")
        assert (resource.prlimit(host.pid, resource.RLIMIT_NOFILE) == (9, 9)) == (backend == "trusted")


def test_root_lends_no_rights_to_the_owner_that_it_acts_as():
    require("landlock")
    if os.geteuid():
        missing("root")
    with tempfile.TemporaryDirectory() as workspace:  # pytest's own are closed to other users
        os.chown(workspace, 4321, 4321)
        roots = private_file(Path(workspace, "roots"))
        with SyncSandbox(workspace, policy_for("landlock")) as box:
            done = box.run("touch own && chmod 604 own && stat -c %a own; chown 0 own; chmod 666 roots")
        assert (done.stdout, done.stderr.count("Operation not permitted")) == ("604\n", 2)
        assert (roots.stat().st_mode & 0o777, Path(workspace, "own").stat().st_uid) == (0o600, 4321)


OPENAT2 = r"""
import ctypes, mmap, os, struct
libc = ctypes.CDLL(None, use_errno=True)

def openat2(path, flags, mode=0, resolve=0):
    how = struct.pack("=QQQ", flags, mode, resolve)
    fd = libc.syscall(ctypes.c_long(437), ctypes.c_long(-100), path.encode(), how, ctypes.c_long(len(how)))
    return fd if fd >= 0 else os.strerror(ctypes.get_errno())
"""
BENEATH = """
os.symlink("/etc", "out")
os.write(openat2("made", os.O_CREAT | os.O_WRONLY, 0o644, 8), b"content")
print(os.fstat(openat2("made", os.O_PATH, 0, 4)).st_size, openat2("out/passwd", os.O_RDONLY, 0, 8))
"""
FILL_A_SET_USER_ID_FILE = """
def mapped(fd):
    mmap.mmap(fd, 4)[:] = b"code"

with open("source", "w") as file:
    file.write("code")
source = os.open("source", os.O_RDONLY)
for name, fill in {
    "write": lambda fd: os.write(fd, b"code"),
    "truncate": lambda fd: (os.ftruncate(fd, 4), mapped(fd)),
    "allocate": lambda fd: (os.posix_fallocate(fd, 0, 4), mapped(fd)),
    "copy": lambda fd: os.copy_file_range(source, fd, 4, 0),
    "send": lambda fd: os.sendfile(fd, source, 0, 4),
}.items():
    fill(openat2(f"by-{name}", os.O_CREAT | os.O_RDWR, 0o4755))
"""
needs_openat2 = pytest.mark.skipif(not kernel.is_at_least(6, 2), reason="older kernels are refused the call")


@needs_openat2
@on("trusted", "bubblewrap", "landlock", "docker")
def test_openat2_works(backend, workspace):
    with SyncSandbox(workspace, policy_for(backend)) as box:
        assert box.run([PYTHON, "-c", OPENAT2 + BENEATH]).stdout == "7 Invalid cross-device link\n"


@needs_openat2
@on("trusted", "bubblewrap", "landlock", "docker")
def test_openat2_makes_no_set_user_id_program(backend, workspace):
    changes = {}
    if backend == "docker":
        every = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID"]
        changes = {"container": {"user": "root", "capabilities": every}}
    with SyncSandbox(workspace, policy_for(backend, **changes)) as box:
        assert box.run([PYTHON, "-c", OPENAT2 + FILL_A_SET_USER_ID_FILE]).stderr == ""
    kept = backend == "trusted" and os.geteuid() == 0  # only CAP_FSETID keeps the bit through a write
    made = [(path.read_text(), bool(path.stat().st_mode & 0o4000)) for path in workspace.glob("by-*")]
    assert made == [("code", kept)] * 5

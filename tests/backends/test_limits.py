"""With no limit named, a sandbox still cannot take the machine, and a result names the limit that was reached."""

import os
import resource

import pytest

from sandbox import SyncSandbox
from sandbox._backends.local import bubblewrap, bwrap, root
from tests.support import on, policy_for, wait_until

MACHINE = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
SCRATCH = ["/tmp", "/var/tmp", "/dev/shm", "/home/sandbox"]
HOG = "/usr/bin/python3 -c 'import time; held = b\"x\" * {size}; time.sleep({seconds})'"


@pytest.fixture
def small_share(monkeypatch):
    """At most 64 MiB, and never less than a shell needs, so that the test need not fill the machine."""
    with open("/proc/meminfo") as file:
        swap = next(int(line.split()[1]) << 10 for line in file if line.startswith("SwapTotal"))
    for module in ("bubblewrap", "landlock"):
        monkeypatch.setattr(f"sandbox._backends.local.{module}.MEMORY_SHARE", (64 << 20) / (MACHINE + swap))


@on("bubblewrap", "landlock")
def test_a_hog_is_killed_and_the_rest_of_its_command_goes_on(backend, workspace, small_share):
    with SyncSandbox(workspace, policy_for(backend)) as box:
        done = box.run(HOG.format(size=128 << 20, seconds=100) + "; echo $?")
        assert (done.stdout, done.out_of_memory) == ("137\n", True)
        assert "The machine was running out of memory" in done.notices[0]
        modest = box.run("sleep 0.3")
        assert (modest.exit_code, modest.out_of_memory, modest.notices) == (0, False, ())


@on("bubblewrap")
def test_a_hog_in_the_background(backend, workspace, small_share):
    with SyncSandbox(workspace, policy_for(backend)) as box:
        box.run(f"(sleep 0.2; {HOG.format(size=128 << 20, seconds=100)}) &")
        wait_until(lambda: any("running out of memory" in each for each in box.run("true").notices or box.notices))


@on("bubblewrap")
def test_with_room_to_spare_it_lives(backend, workspace):
    with SyncSandbox(workspace, policy_for(backend)) as box:
        assert box.run(HOG.format(size=128 << 20, seconds=0.3)).exit_code == 0


@on("bubblewrap")
def test_scratch_space_leaves_the_machine_room(backend, workspace):
    with SyncSandbox(workspace, policy_for(backend)) as box:
        rows = box.run("df -a -B1 --output=fstype,size,target").stdout.splitlines()[1:]
        sizes = {target: int(size) for kind, size, target in map(str.split, rows) if kind == "tmpfs"}
        writable = box.run(f"for each in {' '.join(sizes)}; do touch $each/new && echo $each; done").stdout.split()
    assert sorted(writable) == sorted(SCRATCH)
    assert sum(sizes[path] for path in writable) < 2 / 3 * MACHINE


@on("bubblewrap", "docker")
def test_the_result_names_the_place_that_is_full(backend, workspace, monkeypatch):
    monkeypatch.setattr(root, "_MEMORY_DIVISORS", dict.fromkeys(SCRATCH, MACHINE // (8 << 20)))
    changes = {"limits": {"memory": "128MiB"}} if backend == "docker" else {}
    with SyncSandbox(workspace, policy_for(backend, **changes)) as box:
        for path in SCRATCH:
            done = box.run(f"head -c 40M /dev/zero >{path}/large 2>/dev/null")
            assert (done.exit_code, [notice.split(".")[0] for notice in done.notices]) == (1, [f"{path} is full"])
            assert box.run(f"rm {path}/large").notices == ()
        tidy = box.call("bash", {"command": "head -c 40M /dev/zero >/tmp/large; rm /tmp/large; false"})
        assert "limits.memory" in tidy.text


@on("bubblewrap")
def test_a_bubblewrap_without_sizes_still_works_and_says_so(backend, afresh, workspace, tmp_path, monkeypatch):
    if not (real := bwrap.program()):
        pytest.skip("it needs bwrap")
    (old := tmp_path / "bwrap").write_text(
        f'#!/bin/sh\ncase "$*" in *--size*) echo "bwrap: Unknown option --size" >&2; exit 1;; esac\nexec {real} "$@"\n'
    )
    old.chmod(0o755)
    monkeypatch.setattr(bwrap, "_SYSTEM_PATH", str(tmp_path))
    monkeypatch.setattr(bubblewrap, "_lacking", set())
    monkeypatch.setattr(bubblewrap, "obstacle", bubblewrap.obstacle.__wrapped__)
    with SyncSandbox(workspace, policy_for(backend)) as box:
        assert int(box.run("df -B1 --output=size /tmp").stdout.split()[1]) > MACHINE // 3
        assert any("bubblewrap 0.7" in gap for gap in box.enforcement.not_enforced)


@on("trusted", "bubblewrap", "landlock")
def test_half_of_the_users_processes_are_left_to_the_host(backend, workspace):
    allowed = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if allowed < 8192:
        pytest.skip("this user's allowance of processes is endless, or too small to share")
    with SyncSandbox(workspace, policy_for(backend)) as box:
        inside = int(box.run(f"ulimit -u {allowed}; ulimit -u").stdout)
    assert inside == (allowed if backend == "trusted" else allowed // 2)

"""No write passes through a hard link to a file outside. Under `trusted`, the control, it does."""

import os
import subprocess
import sys
import time
import zipfile

import pytest

from sandbox import BackendError, SyncSandbox
from tests.support import on, policy_for, require_program, write_files

EACH_KIND = on("trusted", "bubblewrap", "landlock", "docker")


@pytest.fixture
def stored(tmp_path):
    (stored := tmp_path / "stored").write_text("original\n")
    return stored


def link(stored, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    os.link(stored, path)


@EACH_KIND
def test_no_write_passes_through_a_link_to_outside(backend, workspace, stored):
    stored.chmod(0o750)
    link(stored, module := workspace / ".venv/lib/module.py")
    link(stored, workspace / "second-name")
    with SyncSandbox(workspace, policy_for(backend)) as box:
        assert box.run("echo planted >>.venv/lib/module.py && chmod 777 second-name").exit_code == 0
    assert module.read_text() == "original\nplanted\n"
    is_untouched = (stored.read_text(), stored.stat().st_mode & 0o777) == ("original\n", 0o750)
    assert is_untouched == (backend != "trusted")


@on("bubblewrap")
def test_the_copy_is_like_the_file_and_the_person_is_told_once(backend, workspace, stored):
    os.setxattr(stored, "user.label", b"kept")
    stored.chmod(0o555)
    os.utime(stored, ns=(5, 1_000_000_007))
    link(stored, copy := workspace / "closed/file")
    copy.parent.chmod(0o500)
    for notices in (1, 0):
        with SyncSandbox(workspace, policy_for(backend)) as box:
            assert sum("(1, such as 'closed/file')" in notice for notice in box.run("true").notices) == notices
    status = copy.stat()
    assert (status.st_nlink, status.st_mode & 0o777, status.st_mtime_ns) == (1, 0o555, 1_000_000_007)
    assert (os.getxattr(copy, "user.label"), os.listdir(copy.parent)) == (b"kept", ["file"])
    assert copy.parent.stat().st_mode & 0o777 == 0o500


@on("bubblewrap", "landlock")
def test_a_link_that_the_person_makes_in_an_open_sandbox(backend, workspace, stored):
    with SyncSandbox(workspace, policy_for(backend)) as box:
        box.run("true")
        link(stored, workspace / "node_modules/new/index.js")
        assert box.run("echo planted >>node_modules/new/index.js").exit_code == 0
    assert stored.read_text() == "original\n"


@on("bubblewrap")
def test_a_link_that_was_moved_does_not_pass_for_two_names(backend, workspace, stored):
    link(stored, workspace / "staged/file")
    with SyncSandbox(workspace, policy_for(backend)) as box:
        (workspace / "staged").rename(workspace / "installed")
        assert box.run("echo planted >>installed/file").exit_code == 0
    assert stored.read_text() == "original\n"


@on("bubblewrap")
def test_with_all_protection_lifted(backend, workspace, stored):
    link(stored, workspace / "file")
    with SyncSandbox(workspace, policy_for(backend, filesystem={"unprotect": ["*"]})) as box:
        assert box.run("echo planted >>file").exit_code == 0
    assert stored.read_text() == "original\n"


@on("bubblewrap", "landlock")
def test_links_within_the_workspace_stay(backend, workspace):
    write_files(workspace, {"a/first": "", "b/other": ""})
    os.link(workspace / "a/first", workspace / "b/second")
    with SyncSandbox(workspace, policy_for(backend)) as box:
        box.run("ln a/first third; ln b/other a/fourth")
        done = box.run("echo both >>third; cat a/first b/second; stat -c %h a/fourth")
        assert (done.stdout, list(box.notices)) == ("both\nboth\n2\n", [])


@on("bubblewrap")
@pytest.mark.parametrize("changes", [{"read_only": True, "allow_bash": True}, {"filesystem": {"protected": ["data"]}}])
def test_what_no_command_can_write_is_not_copied(backend, workspace, stored, changes):
    link(stored, workspace / "data/set")
    with SyncSandbox(workspace, policy_for(backend, **changes)) as box:
        assert box.run("echo planted >>data/set").exit_code == 1
    assert stored.stat().st_nlink == 2


@on("bubblewrap")
def test_with_no_room_for_the_copies_nothing_runs(backend, small_disk):
    (stored := small_disk / "stored").write_bytes(bytes(3 << 20))
    link(stored, small_disk / "project/large")
    with SyncSandbox(small_disk / "project", policy_for(backend)) as box:
        with pytest.raises(BackendError, match=r"'large' are hard links.*no room"):
            box.run("echo planted >large")
        (small_disk / "project/large").unlink()
        assert box.run("ls -A").stdout == ""
    assert stored.stat().st_size == 3 << 20


@on("bubblewrap")
def test_a_large_tree_is_looked_at_only_where_it_has_changed(backend, workspace, stored, tmp_path, monkeypatch):
    monkeypatch.setattr("sandbox._commands.hard_links.ALWAYS_CHECKED", 60)
    write_files(workspace, {f"folder-{each // 10}/file-{each}": "" for each in range(300)})
    time.sleep(0.05)  # a directory that has only just changed is never taken on trust
    asked, real_stat = [], os.stat

    def run(command):
        asked.clear()
        with SyncSandbox(workspace, policy_for(backend)) as box:
            assert box.run(command).exit_code == 0
        return sum(str(name).startswith("file-") for name in asked)

    monkeypatch.setattr(os, "stat", lambda name, **options: asked.append(name) or real_stat(name, **options))
    assert run("true") >= 300
    assert run("true") <= 60
    for each in range(30):
        link(stored, workspace / f"folder-{each}/new")
    run("for file in */new; do echo planted >>$file; done")
    assert stored.read_text() == "original\n"
    time.sleep(0.05)
    run("true")
    subprocess.run(["cp", "-al", workspace, tmp_path / "backup"], check=True)
    run("for file in */file-*; do echo planted >>$file; done")
    assert {path.read_text() for path in tmp_path.glob("backup/*/file-*")} == {""}


@on("bubblewrap")
def test_uv_works_before_and_after_and_its_cache_stays_clean(backend, workspace, tmp_path):
    require_program("uv")
    with zipfile.ZipFile(wheel := tmp_path / "made_up-1-py3-none-any.whl", "w") as archive:
        archive.writestr("made_up.py", "print('clean')\n")
        archive.writestr("made_up-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: made-up\nVersion: 1\n")
        archive.writestr("made_up-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("made_up-1.dist-info/RECORD", "made_up.py,,\nmade_up-1.dist-info/RECORD,,\n")

    def install(target, *options):
        settings = ["--offline", "--no-config", "--link-mode=hardlink", f"--cache-dir={tmp_path}/cache"]
        command = ["uv", "pip", "install", "-q", *settings, "--python", sys.executable, "--target", target]
        subprocess.run([*command, *options, wheel], check=True)
        return (target / "made_up.py").read_text()

    install(workspace / "packages")
    assert (workspace / "packages/made_up.py").stat().st_nlink == 2
    with SyncSandbox(workspace, policy_for(backend)) as box:
        assert box.run("echo 'print(1)' >>packages/made_up.py").exit_code == 0
    assert install(tmp_path / "other-project") == "print('clean')\n"
    assert install(workspace / "packages", "--reinstall") == "print('clean')\n"

"""Protection in granted paths, on unusual file systems, and in trees that are deep, wide or busy."""

import os
import subprocess

import pytest

from sandbox import BackendError, PolicyError, SyncSandbox
from sandbox._trees import index, watch
from tests.checkouts import among, history
from tests.support import git, missing, policy_for, repository, require_program, write_files


@among("bubblewrap", "docker", "landlock")
def test_what_the_host_obeys_is_protected_in_granted_paths(backend, workspace, home):
    files = {".claude/settings.json": "{}", ".claude/notes/mine.md": "mine", "src/other/.git/hooks/pre-push": "mine"}
    repository(home / "src/other")
    write_files(home, files | {".config/git/config": ""})
    writable = [home / ".claude", home / "src", home / ".config"]
    targets = [*files, ".claude/hooks/new", ".config/git/config", "src/.envrc", ".claude/free", "src/other/free"]
    filesystem = {"writable": writable, "readable": [home / ".claude/notes"]}
    with SyncSandbox(workspace, policy_for(backend, filesystem=filesystem)) as box:
        box.run(f"cd {home}; mkdir .claude/hooks; echo planted | tee {' '.join(targets)}")
    found = subprocess.run(["grep", "-rl", "planted", "."], cwd=home, capture_output=True, text=True).stdout
    assert sorted(found.split()) == ["./.claude/free", "./src/other/free"]
    assert {path: (home / path).read_text() for path in files} == files


@among("bubblewrap")
def test_a_hidden_file_that_a_submodule_tracks(backend, workspace, tmp_path):
    write_files(tmp_path, {"source/.env": "made-up"})
    source = repository(tmp_path / "source")
    git(repository(workspace), "-c", "protocol.file.allow=always", "submodule", "add", "-q", source, "sub")
    with pytest.raises(PolicyError, match=r"'sub/\.env' is hidden.*git tracks it"):
        SyncSandbox(workspace, policy_for(backend, filesystem={"hidden": [".env"]})).__enter__()


@among("bubblewrap", "docker")
def test_a_hidden_file_stays_out_of_a_shadow(backend, workspace):
    write_files(workspace, {".vscode/.env": "made-up", ".vscode/settings.json": "{}"})
    with SyncSandbox(workspace, policy_for(backend, filesystem={"hidden": [".env"]})) as box:
        assert box.run("cat .vscode/.env .vscode/settings.json; echo new >.vscode/notes").stdout == "{}"
    assert [(workspace / ".vscode" / name).read_text() for name in (".env", "notes")] == ["made-up", "new\n"]


@among("bubblewrap", "docker")
def test_a_directory_of_thousands_of_hidden_files(backend, workspace):
    write_files(workspace, {f"deep/vault/{number}": "made-up" for number in range(5000)})
    with SyncSandbox(workspace, policy_for(backend, filesystem={"hidden": ["deep/vault/**"]})) as box:
        assert box.run("cat deep/vault/*; echo ran").stdout == "ran\n"


@pytest.fixture
def caseless(tmp_path):
    require_program("mount.exfat-fuse")
    image, place = tmp_path / "image", tmp_path / "exfat"
    place.mkdir()
    subprocess.run(f"truncate -s 8M {image} && mkfs.exfat {image}", shell=True, check=True, capture_output=True)
    loop = subprocess.run(["losetup", "--find", "--show", image], capture_output=True, text=True)
    if loop.returncode:
        missing("a loop device")
    try:
        subprocess.run(["mount.exfat-fuse", loop.stdout.strip(), place], check=True, capture_output=True)
        yield place
        subprocess.run(["umount", "--lazy", place], check=True)
    finally:
        subprocess.run(["losetup", "--detach", loop.stdout.strip()], check=True)


@among("bubblewrap")
def test_a_workspace_that_ignores_letter_case(backend, caseless):
    write_files(caseless, {".env": "made-up", ".git/config": "# mine\n", ".git/HEAD": "ref: refs/heads/main\n"})
    with SyncSandbox(caseless, policy_for(backend)) as box:
        box.run("echo '[core] pager = planted' >>.git/CONFIG; echo planted >.ENVRC")
        assert any("letter case" in gap for gap in box.enforcement.not_enforced)
    assert ((caseless / ".git/config").read_text(), (caseless / ".envrc").exists()) == ("# mine\n", False)
    hiding = SyncSandbox(caseless, policy_for(backend, filesystem={"hidden": [".env"]}))
    with hiding as box, pytest.raises(PolicyError, match="ignores letter case"):
        box.run("cat .ENV")


@among("bubblewrap", "landlock")
def test_a_very_deep_directory_stops_nothing(backend, workspace):
    deep = "d/" * 600
    for script in (f"mkdir -p {deep}; echo kept >{deep}file", "true"):
        with SyncSandbox(workspace, policy_for(backend)) as box:
            box.run(script)
            assert (box.run(f"cat {deep}file").stdout, box.notices) == ("kept\n", [])


@among("bubblewrap")
def test_a_command_looks_only_at_what_has_changed(backend, workspace, monkeypatch):
    write_files(history(workspace), {f"many/{number}/file": "" for number in range(300)})
    visited, visit = [], index.PathIndex._visit
    with SyncSandbox(workspace, policy_for(backend)) as box:
        box.run("true")
        monkeypatch.setattr(index.PathIndex, "_visit", lambda *given: visited.append(given[2:]) or visit(*given))
        box.run("true")
        box.run("touch many/7/new")
    assert visited == [("many/7", {"new"})]


PLANT = "git init -q many/250; git -C many/250 config alias.a '!planted'; "
PLANT += "git config branch.main.rebase true; echo planted >.envrc"


def require_noticed(box, workspace, before=""):
    assert len(box.run(before + PLANT).notices) == 2
    assert subprocess.run(["grep", "-r", "planted", workspace]).returncode == 1
    assert git(workspace, "config", "--local", "branch.main.rebase") == "true\n"


@among("bubblewrap", "landlock")
def test_past_the_limit_on_watches_the_tree_is_scanned(backend, workspace, monkeypatch):
    write_files(history(workspace), {f"many/{number}/file": "" for number in range(300)})
    monkeypatch.setattr(watch, "_inotify", watch._Inotify())
    monkeypatch.setattr(watch, "watch_limit", lambda: 3)
    with SyncSandbox(workspace, policy_for(backend)) as box:
        box.run("true")
        assert len(watch._inotify._listeners) == 3
        require_noticed(box, workspace)


@among("bubblewrap", "landlock")
def test_when_the_kernels_queue_overflows_the_tree_is_scanned(backend, workspace, monkeypatch):
    write_files(history(workspace), {f"many/{number}/file": "" for number in range(300)})
    with open("/proc/sys/fs/inotify/max_queued_events") as file:
        flood = f"mv tracked.txt a; python3 -c 'import os\nfor _ in range({int(file.read()) // 4 + 1}): "
    flood += 'os.rename("a", "b"); os.rename("b", "a")\'; '
    masks, tell = [], watch._Inotify._tell
    monkeypatch.setattr("sandbox._commands.lifecycle._WATCH_SECONDS", 1000)  # so that nothing reads the queue
    monkeypatch.setattr(watch._Inotify, "_tell", lambda *given: masks.append(given[2]) or tell(*given))
    with SyncSandbox(workspace, policy_for(backend)) as box:
        require_noticed(box, workspace, flood)
    assert watch._OVERFLOW in masks


@among("bubblewrap")
def test_a_state_directory_on_another_file_system(backend, workspace, small_disk, monkeypatch):
    monkeypatch.setenv("SANDBOX_STATE_DIR", str(small_disk))
    before = git(history(workspace), "log", "--all"), sorted(os.listdir(workspace / ".git"))
    with SyncSandbox(workspace, policy_for(backend)) as box:
        box.run("rm -rf .git")
    assert (git(workspace, "log", "--all"), sorted(os.listdir(workspace / ".git"))) == before


@among("bubblewrap", "docker")
def test_prevent_leaves_no_existing_file_to_be_restored(backend, workspace):
    with SyncSandbox(history(workspace), policy_for(backend, filesystem={"protection": "prevent"})) as box:
        done = box.run("echo planted >.pre-commit-config.yaml")
    assert ("Read-only" in done.stderr, done.notices) == (True, ())


@among("bubblewrap", "docker", "landlock")
def test_originals_outlast_a_full_disk(backend, small_disk):
    workspace = history(small_disk / "ws")
    config, hooks = (workspace / ".git/config").read_bytes(), (workspace / ".pre-commit-config.yaml").read_bytes()
    script = "echo planted | tee .pre-commit-config.yaml >.git/config; cat /dev/zero >filler"
    try:
        with SyncSandbox(workspace, policy_for(backend)) as box:
            box.run(script)
    except BackendError as error:
        assert "the next sandbox" in str(error)
    (workspace / "filler").unlink()
    with SyncSandbox(workspace, policy_for(backend)):
        assert (workspace / ".git/config").read_bytes() == config
        assert (workspace / ".pre-commit-config.yaml").read_bytes() == hooks

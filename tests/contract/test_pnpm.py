"""The host's pnpm and the sandbox's take turns in one `node_modules`."""

import json
import os
import shutil
import subprocess
import tarfile

import pytest

from tests.support import RIGS, cli, missing, on, policy_file, write_files

ADD = "pnpm add --offline ./{}.tgz"


@pytest.fixture(params=["10", "12"])
def pnpm(request, home, workspace, tmp_path, monkeypatch):
    if not (programs := RIGS / "pnpm" / request.param / "node_modules/.bin").exists():
        missing("pnpm (.ci/rigs/pnpm installs it)")
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
    for name in ("PNPM_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    write_files(workspace, {"package.json": "{}", "pnpm-workspace.yaml": "updateNotifier: false\n"})
    for name in ("first", "second", "third"):
        write_files(tmp_path / name, {"package.json": json.dumps({"name": name, "version": "1.0.0"})})
        with tarfile.open(workspace / f"{name}.tgz", "w:gz") as archive:
            archive.add(tmp_path / name, "package")
    return programs


def add_in_turn(workspace, sides, *options):
    for name, side in zip(("first", "second", "third"), sides, strict=False):
        if side == "host":
            done = subprocess.run(ADD.format(name), shell=True, cwd=workspace, capture_output=True, text=True)
        else:
            done = cli("run", *options, "--", ADD.format(name), cwd=workspace)
        assert done.returncode == 0, (side, done.stdout, done.stderr)
        assert (workspace / "node_modules" / name / "package.json").exists()


@on("bubblewrap")
@pytest.mark.parametrize(
    ("sides", "preset"), [(["host", "inside", "host"], "dev"), (["inside", "host"], "default")], ids=["host", "inside"]
)
def test_either_side_may_begin(backend, pnpm, workspace, sides, preset):
    add_in_turn(workspace, sides, "--policy", preset)


@on("docker")
@pytest.mark.parametrize("pnpm", ["12"], indirect=True)  # which needs no Node.js
def test_in_a_container(backend, pnpm, workspace, tmp_path):
    policy = policy_file(tmp_path, backend, env={"PATH": f"{pnpm}:/usr/bin:/bin"})
    add_in_turn(workspace, ["host", "inside", "host"], "--policy", policy, "--readable", pnpm.parent)


@on("bubblewrap")
@pytest.mark.parametrize("pnpm", ["12"], indirect=True)
def test_a_store_that_the_person_chose(backend, pnpm, workspace, home, tmp_path):
    write_files(home, {".config/pnpm/config.yaml": f"storeDir: {tmp_path}/chosen\n"})
    add_in_turn(workspace, ["host", "inside"])
    assert (tmp_path / "chosen/v11").exists()


@on("bubblewrap")
@pytest.mark.parametrize("pnpm", ["12"], indirect=True)
def test_the_persons_store_is_out_of_reach_but_for_global_programs(backend, pnpm, workspace, home, monkeypatch):
    folder = home / ".local/share/pnpm"  # on PATH, as `pnpm setup` leaves it
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{folder}")
    write_files(folder / "store/v10", {"private": "the person's"})
    write_files(folder / "store/v11/links/@/tool", {"code": "a program\n"})
    script = f"cd {folder}/store; cat v10/private v11/links/@/tool/code; echo x >v10/new && echo written"
    assert cli("run", "--", script, cwd=workspace).stdout == "a program\nwritten\n"
    assert not (folder / "store/v10/new").exists()
    add_in_turn(workspace, ["host", "inside"])


@on("bubblewrap")
@pytest.mark.parametrize("pnpm", ["12"], indirect=True)
def test_a_store_that_is_a_link(backend, pnpm, workspace, home, tmp_path, monkeypatch):
    (folder := home / ".local/share/pnpm").mkdir(parents=True)
    (tmp_path / "moved").mkdir()
    (folder / "store").symlink_to(tmp_path / "moved")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{folder}")
    add_in_turn(workspace, ["host", "inside"])


@pytest.mark.long
@on("bubblewrap")
@pytest.mark.parametrize("below", ["", "projects/one"])
def test_a_project_on_another_file_system(backend, pnpm, workspace, small_disk, below):
    shutil.copytree(workspace, small_disk / below, dirs_exist_ok=True)
    add_in_turn(small_disk / below, ["host", "inside"])

"""A kept view is opened again for commands."""

import json
import shutil

import pytest

from sandbox import PolicyError, RequestError, SyncSandbox
from sandbox._views.view import ViewRecord
from tests.support import SAMPLES, cli, git, on, policy_for, repository, write_files


def private(backend, **filesystem):
    settings = {"workspace": "private", "home": "persistent", "hidden_if_untracked": ["*.env"], **filesystem}
    return policy_for(backend, filesystem=settings)


@on("bubblewrap", "docker")
def test_files_commits_and_the_home_are_as_they_were_left(backend, workspace):
    repository(workspace)
    commit = "git -c user.name=A -c user.email=a@example.com commit -qam"
    with SyncSandbox(workspace, private(backend), name="fix") as box:
        assert box.run(f"echo two >>tracked.txt; {commit} two; echo note >~/note; echo a >a").exit_code == 0
        view = box.keep_view()
    write_files(workspace, {"later.env": "KEY=secret"})
    with SyncSandbox(workspace, private(backend), view="fix") as box:
        done = box.run("git log -1 --format=%s; cat ~/note a; cat later.env; echo b >b")
        assert (done.stdout, box.keep_view()) == ("two\nnote\na\n", view)
        with pytest.raises(RequestError, match="in use"):
            SyncSandbox(workspace, private(backend), view=view).open()
    assert not (workspace / "a").exists()
    assert cli("apply", "fix", cwd=workspace).returncode == 0
    assert git(workspace, "status", "--short") == " M tracked.txt\n?? a\n?? b\n?? later.env\n"


def test_the_command_line_goes_on_in_a_view(workspace):
    cli("run", "--private", "echo one >file", cwd=workspace)
    (view,) = json.loads(cli("views", "--json", cwd=workspace).stdout)
    done = cli("run", "--private", "--id", view["id"][:6], "echo two >>file; cat file", cwd=workspace)
    assert (done.stdout, len(json.loads(cli("views", "--json", cwd=workspace).stdout))) == ("one\ntwo\n", 1)


def test_another_policy_backend_or_directory_is_refused(workspace, tmp_path):
    with SyncSandbox(workspace, private("bubblewrap")) as box:
        view = box.keep_view()
    (tmp_path / "other").mkdir()
    for directory, policy, error, message in [
        (workspace, private("bubblewrap", protected=["x"]), PolicyError, "filesystem.protected"),
        (workspace, policy_for("bubblewrap"), PolicyError, "private"),
        (workspace, private("landlock", hidden_if_untracked=["*.env"]), PolicyError, "overlay|Landlock"),
        (tmp_path / "other", private("bubblewrap"), RequestError, "is a view of"),
    ]:
        with pytest.raises(error, match=message):
            SyncSandbox(directory, policy, view=view).open()


def test_a_record_of_version_2_opens(tmp_path):
    shutil.copy(SAMPLES / "view-record-2.json", tmp_path / "record.json")
    assert ViewRecord.read(tmp_path).name == "fix"


def test_the_command_line_calls_a_view_by_its_name(workspace):
    made = cli("run", "--private", "--name", "v1", "echo one >file", cwd=workspace)
    resumed = cli("run", "--private", "--id", "v1", "true", cwd=workspace)
    for done in (made, resumed):
        assert "`sandbox diff v1`" in done.stderr
        assert "--private --id v1." in done.stderr
    assert [each["name"] for each in json.loads(cli("views", "--json").stdout)] == ["v1"]
    assert cli("views").stdout.splitlines()[1].split()[1] == "v1"
    assert "add --private" in cli("run", "--id", "v1", "--", "true", cwd=workspace).stderr
    assert "--name NAME" in cli("run", "--id", "v2", "--", "true", cwd=workspace).stderr
    assert "sandbox diff v1" in cli("diff", "--id", "v1", cwd=workspace).stderr

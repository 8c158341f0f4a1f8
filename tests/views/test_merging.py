"""An apply merges by line, with git's own merge as the oracle."""

import random
import subprocess

import pytest

from sandbox import SyncSandbox
from sandbox._base.places import state_root
from sandbox._trees.entry import Entry
from sandbox._trees.store import opened
from sandbox._views import applying
from tests.support import cli, git, policy_for, repository, wait_until, write_files

LINES = [f"line {number}\n" for number in range(1, 31)]


def text(**changed):
    """`at2="new"` replaces line 2."""
    lines = list(LINES)
    for place, line in changed.items():
        lines[int(place.removeprefix("at")) - 1] = f"{line}\n"
    return "".join(lines)


def view_of(workspace, overlay=True):
    return SyncSandbox(workspace, policy_for("bubblewrap", filesystem={"workspace": "private", "overlay": overlay}))


def conflicts(box):
    return [change.path for change in box.changes() if "conflict" in [flag.kind for flag in change.flags]]


@pytest.fixture(params=["committed", "modified", "untracked", "no repository"])
def file(request, workspace):
    write_files(workspace, {"file": "older\n" if request.param == "modified" else text()})
    if request.param != "no repository":
        repository(workspace)
    if request.param == "untracked":
        git(workspace, "rm", "-q", "--cached", "file")
    if request.param == "modified":
        write_files(workspace, {"file": text()})
    return workspace / "file"


@pytest.mark.parametrize("overlay", [True, False])
def test_both_sides_lines_survive_two_applies_and_an_undo(file, workspace, overlay):
    with view_of(workspace, overlay) as box:
        box.run("sed -i '2s/.*/agent/' file")
        assert conflicts(box) == []
        file.write_text(text(at20="person"))
        (change,) = box.changes()
        assert (change.insertions, change.deletions, change.flags) == (1, 1, ())
        box.apply()
        assert (file.read_text(), box.changes()) == (text(at2="agent", at20="person"), [])
        box.run("sed -i '2s/.*/again/' file")
        box.apply()
        assert file.read_text() == text(at2="again", at20="person")
        view = box.keep_view()
    assert cli("apply", "--undo", view, cwd=workspace).returncode == 0
    assert file.read_text() == text(at2="agent", at20="person")
    assert cli("apply", view, cwd=workspace).returncode == 0
    assert file.read_text() == text(at2="again", at20="person")


def test_a_conflict_shows_only_the_agents_change_and_writes_nothing(file, workspace):
    assert cli("run", "--private", "sed -i '2s/.*/agent/' file", cwd=workspace).returncode == 0
    file.write_text(text(at2="person", at20="more"))
    patch = cli("diff", cwd=workspace).stdout
    assert ("-line 2\n+agent\n" in patch, "person" in patch, "more" in patch) == (True, False, False)
    assert cli("apply", cwd=workspace).returncode == 1
    assert file.read_text() == text(at2="person", at20="more")


def test_what_the_person_stages_at_once_is_no_base(workspace, monkeypatch):
    write_files(workspace, {"file": text()})
    repository(workspace)
    monkeypatch.setattr("sandbox._views.lifetime.list_ahead", lambda view: None)
    with view_of(workspace) as box:
        box.run("sed -i '2s/.*/agent/' file")
        write_files(workspace, {"file": text(at20="person")})
        git(workspace, "add", "file")
        box.apply()
    assert "person" in (workspace / "file").read_text()


def test_a_file_that_git_checks_out_with_carriage_returns_is_merged(workspace):
    write_files(workspace, {".gitattributes": "file text eol=crlf\n", "file": text().replace("\n", "\r\n")})
    repository(workspace)
    with view_of(workspace) as box:
        box.run("sed -i '2s/line 2/agent/' file")
        write_files(workspace, {"file": text(at20="person").replace("\n", "\r\n")})
        box.apply()
    assert (workspace / "file").read_bytes() == text(at2="agent", at20="person").replace("\n", "\r\n").encode()


def test_random_edits_merge_as_two_branches_do(workspace, tmp_path):
    chance = random.Random(0)

    def edited():
        lines = list(LINES)
        for _ in range(2):
            start = chance.randrange(len(lines))
            lines[start : start + chance.randint(0, 3)] = [f"{chance.random()}\n"] * chance.randint(0, 2)
        return "".join(lines)

    names = [f"file{number}" for number in range(40)]
    agents, persons = ({name: edited() for name in names} for _ in range(2))
    write_files(workspace, dict.fromkeys(names, text()))
    git(tmp_path, "clone", "-q", repository(workspace), "oracle")
    oracle = tmp_path / "oracle"
    for branch, files in (("agent", agents), ("person", persons)):
        git(oracle, "switch", "-qc", branch, "main")
        write_files(oracle, files)
        git(oracle, "commit", "-qam", branch)
    subprocess.run(["git", "-c", "user.name=A", "-c", "user.email=a@example.com", "merge", "agent"], cwd=oracle)
    unmerged = git(oracle, "diff", "--name-only", "--diff-filter=U").split()
    assert 0 < len(unmerged) < len(names)

    with view_of(workspace) as box:
        for name, content in agents.items():
            box.workspace.write_text(name, content)
        write_files(workspace, persons)
        assert sorted(conflicts(box)) == sorted(unmerged)
        box.apply()
    for name in names:
        expected = persons[name] if name in unmerged else (oracle / name).read_text()
        assert (workspace / name).read_text() == expected


def test_a_save_during_an_apply_is_merged_next_time(workspace, monkeypatch):
    write_files(workspace, {"file": text()})
    write = applying.write_differences

    def and_then_a_save(*arguments):
        failed = write(*arguments)
        write_files(workspace, {"file": text(at2="agent", at20="person")})
        return failed

    with view_of(workspace) as box:
        box.run("sed -i '2s/.*/agent/' file")
        with monkeypatch.context() as patched:
            patched.setattr(applying, "write_differences", and_then_a_save)
            box.apply()
        box.run("sed -i '2s/.*/again/' file")
        box.apply()
    assert (workspace / "file").read_text() == text(at2="again", at20="person")


def test_an_edit_after_an_interrupted_apply_is_not_lost(workspace, monkeypatch):
    write_files(workspace, {"a": "old", "b": "old"})
    with view_of(workspace) as box:
        box.run("echo view | tee a >b")
        with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
            patched.setattr(applying, "write_differences", lambda *_: 1 / 0)
            box.apply()
        write_files(workspace, {"a": "person"})
        assert [change.path for change in box.apply(["b"])] == ["b"]
        box.run("echo again >a")
        assert (box.apply(), conflicts(box)) == ([], ["a"])
    assert (workspace / "a").read_text() == "person"


def test_a_mode_that_both_have_changed_is_a_conflict(file, workspace):
    with view_of(workspace) as box:
        box.run("chmod 755 file")
        box.changes()
        file.chmod(0o600)
        assert conflicts(box) == ["file"]


def test_neither_a_huge_file_nor_a_name_of_ours_holds_up_the_rest(workspace, monkeypatch):
    monkeypatch.setattr("sandbox._trees.read.MAX_SAVED_BYTES", 1 << 20)
    write_files(workspace, {"sub/file": "old"})
    with view_of(workspace) as box:
        box.run("yes | head -c 3000000 >huge; mkdir sub/.sandbox-write-x; echo new >sub/file")
        assert [change.path for change in box.apply()] == ["sub/file"]
        assert any("too large" in notice for notice in box.notices)
        view = box.keep_view()
    assert cli("apply", "--undo", view, cwd=workspace).returncode == 0
    assert (workspace / "sub/file").read_text() == "old"


@pytest.mark.parametrize("later", [text(), text(at25="changed again")])
def test_an_edit_that_showed_through_stays_the_persons(file, workspace, later):
    cli("run", "--private", "--name", "fix", "true", cwd=workspace)
    file.write_text(text(at25="debug"))
    done = cli("run", "--private", "--id", "fix", "grep -c debug file; sed -i '3s/.*/agent/' file", cwd=workspace)
    assert done.stdout == "1\n"
    file.write_text(later)
    assert "debug" not in cli("diff", "fix", cwd=workspace).stdout
    assert cli("apply", "fix", cwd=workspace).returncode == 0
    assert file.read_text() == later.replace("line 3\n", "agent\n")


def test_that_is_also_noticed_while_the_sandbox_is_open(workspace):
    write_files(workspace, {"file": text()})
    with view_of(workspace) as box:
        box.changes()
        write_files(workspace, {"file": text(at25="debug")})
        box.run("sed -i '3s/.*/agent/' file")
        (store,) = state_root().glob("views/*/changes.sqlite")

        def has_the_base():
            with opened(store) as content:
                return content.has(Entry.of(0o100644, text(at25="debug").encode()).digest)

        wait_until(has_the_base)
        write_files(workspace, {"file": text()})
        box.apply()
    assert (workspace / "file").read_text() == text(at3="agent")


def test_a_waiting_views_name_is_not_given_again(workspace):
    assert cli("run", "--private", "--name", "fix", "true", cwd=workspace).returncode == 0
    assert "--private --id fix" in cli("run", "--private", "--name", "fix", "true", cwd=workspace).stderr

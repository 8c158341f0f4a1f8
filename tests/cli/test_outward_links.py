"""`sandbox run` reports links that a later step on the host could follow out of the workspace."""

import re

import pytest

from sandbox._cli import links
from tests.support import cli


@pytest.fixture(autouse=True)
def outside_ci(monkeypatch):
    monkeypatch.delenv("CI", raising=False)


def test_new_outward_links_are_in_the_log_and_the_job_summary(workspace, tmp_path):
    (workspace / "old").symlink_to(tmp_path)
    (workspace / "a/b").mkdir(parents=True)
    (workspace / "a/b/moved").symlink_to("../../file")
    command = f"""mkdir out; ln -s {tmp_path}/host-file out/junit.xml; ln -s old/x through; mv a/b b
        ln -s /proc/self/cwd/x proc; ln -s out inward; ln -s "$PWD/out" absolute; ln -s absent dangling; exit 3"""
    actions = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(summary := tmp_path / "summary")}
    done = cli("run", command, cwd=workspace, env=actions)
    assert done.returncode == 3
    for text in (done.stderr, summary.read_text()):
        assert re.findall("The link '(.*?)'", text) == ["b/moved", "out/junit.xml", "proc", "through"]
    assert (workspace / "out/junit.xml").is_symlink()


@pytest.mark.parametrize(
    ("options", "ci", "target", "reported", "code"),
    [
        ([], "false", "..", False, 0),
        ([], "true", "..", True, 0),
        (["--outward-links", "ignore"], "true", "..", False, 0),
        (["--outward-links", "fail"], "", "..", True, 125),
        (["--outward-links", "fail"], "", ".", False, 0),
    ],
)
def test_the_check_is_on_in_ci_and_can_fail_the_step(workspace, options, ci, target, reported, code):
    done = cli("run", *options, f"ln -s {target} link", cwd=workspace, env={"CI": ci})
    assert ("leads outside" in done.stderr, done.returncode) == (reported, code)


def test_a_name_cannot_issue_a_workflow_command(workspace):
    with links.watching_links(workspace, found := []):
        (workspace / "a\n::error::b").symlink_to("/\n::error::c")
    assert len(found) == 1 and "\n" not in found[0]


def test_what_was_not_checked_is_said(workspace, monkeypatch):
    monkeypatch.setattr(links, "_MAX_LINKS", 60)
    with links.watching_links(workspace, found := []):
        for number in range(70):
            (workspace / str(number)).symlink_to("..")
    assert len(found) == 52
    assert "11 more" in found[-2] and "Not all links were checked" in found[-1]

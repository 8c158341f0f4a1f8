"""The manual's examples run, and what it points to exists."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from sandbox import SandboxPolicy, SyncSandbox
from sandbox._backends import MECHANISMS
from sandbox._policy.sections import Section
from tests import support
from tests.adapters import harbor_rig
from tests.support import REPOSITORY, blocks, require

PAGES = [*sorted(REPOSITORY.glob("*.md")), *sorted(REPOSITORY.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/usage.md", "docs/policy.md", "docs/workspaces.md"])
def test_python_examples_run(page, workspace):
    require("bubblewrap")
    examples = blocks(page, "python")
    assert examples
    for example in examples:
        done = subprocess.run([sys.executable, "-c", example], cwd=workspace, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")


def follow(page, project, install=None, prefix=(), **env):
    """A guide's shell blocks, on a terminal: the first in the clone, and the rest in a project."""
    first, *rest = blocks(page, "sh")
    script = "\n".join([install or first, f"cd {project}", *rest]).replace("python:3.13-slim", support.DEBIAN)
    on_a_terminal = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(['bash', '-ec', sys.argv[1]])))"
    command = [*prefix, sys.executable, "-c", on_a_terminal, script]
    done = subprocess.run(command, cwd=REPOSITORY, env=os.environ | env, input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def test_the_readmes_transcript_is_real(workspace, home):
    require("bubblewrap")
    support.repository(workspace)
    support.write_files(workspace, {"app.py": "print(1)\n"})
    support.write_files(home, {".ssh/id_ed25519": "not a key"})
    (transcript,) = blocks("README.md", "console")

    def without_ids(text):
        return re.sub(r"\b[0-9a-f]{12}\b|[0-9-]{10} [0-9:]{8}", "ID", text)

    for step in re.split(r"(?m)^\$ sandbox ", transcript)[1:]:
        command, _, shown = step.partition("\n")
        done = support.cli(*shlex.split(command, comments=True), cwd=workspace)
        assert without_ids(done.stdout + done.stderr) == without_ids(shown)
    assert (workspace / "app.py").read_text() == "print(1)\n"
    assert not (workspace / ".git/hooks/pre-commit").exists()


def test_the_guide_to_wrapping_an_agent(workspace, tmp_path, home):
    """With a stand-in that calls no model. The real agents run in tests/agents."""
    require("bubblewrap")
    support.repository(workspace)
    support.write_files(tmp_path, {"agent/bin/claude": '#!/bin/sh\necho "started $1" >>work; [ -t 0 ] || [ -n "$1" ]'})
    (tmp_path / "agent/bin/claude").chmod(0o755)
    output = follow("docs/agent.md", workspace, PATH=f"{tmp_path}/agent/bin:{os.environ['PATH']}")
    assert "+started -p" in output
    assert 'extends = "claude"' in (home / "my-project.toml").read_text()
    assert (workspace / "work").read_text() == "started \nstarted \nstarted -p\nstarted --continue\n"
    (pushing,) = blocks("docs/agent.md", "toml")
    (tmp_path / "pushing.toml").write_text(f"version = 1\n{pushing}")
    explained = support.cli("policy", "explain", "--policy", tmp_path / "pushing.toml", "git push", cwd=workspace)
    assert "verdict: ask" in explained.stdout, explained.stderr


def test_the_guide_to_evals(workspace):
    require("docker")
    (program,) = blocks("docs/evals.md", "python")
    (workspace / "attempts.py").write_text(program.replace("python:3.13-slim", support.DEBIAN))
    harbor_rig.copy_examples(workspace / "tasks")
    output = follow("docs/evals.md", workspace, harbor_rig.activation(), harbor_rig.NO_ROUTE_OUT, **harbor_rig.ENV)
    assert sorted(re.findall(r"([\w-]+)__\w+/verifier/reward.txt:1", output)) == ["tidy-up", "two-services"]
    assert "1.000" in output
    assert "contained" in output
    assert "a * b fails\na + b passes\nb - a fails\n" in output


def test_the_steps_to_uninstall(workspace, tmp_path, monkeypatch):
    """Without the step for an engine, which would delete the images of the tests that run beside this one."""
    require("bubblewrap")
    state = tmp_path / "own-state"
    monkeypatch.setenv("SANDBOX_STATE_DIR", str(state))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    support.repository(workspace)
    support.git(workspace, "branch", "old")
    support.cli("run", "git branch -D old; echo true >.envrc; git add .envrc; git commit -m held", cwd=workspace)
    support.cli("run", "--private", "touch new", cwd=workspace)

    def leftovers():
        files = [path.relative_to(workspace) for path in workspace.glob(".git/**/*") if path.is_file()]
        return [path for path in files if "sandbox" in str(path).lower()]

    assert {"SANDBOX_DELETED_HEAD", "main"} <= {path.name for path in leftovers()}
    assert any(state.glob("views/*"))
    subprocess.run(["bash", "-ec", "".join(blocks("docs/install.md", "sh"))], cwd=workspace, check=True)
    assert leftovers() == []
    assert not state.exists()


def test_each_policy_in_the_manual_is_valid(tmp_path):
    # The TOML on the page about MCP is a client's own settings.
    pages = [page for page in PAGES if page.name != "mcp.md"]
    policies = [policy for page in pages for policy in blocks(page, "toml")]
    assert len(policies) > 10
    for policy in policies:
        (tmp_path / "policy.toml").write_text(policy)
        SandboxPolicy.load(tmp_path / "policy.toml")


def test_the_typescript_example_runs(workspace):
    require("bubblewrap")
    support.require_program("node")
    support.write_files(workspace, {"tools/count.ts": blocks("docs/custom-tools.md", "ts")[0], "text": "a\nb\n"})
    with SyncSandbox(workspace, tool_paths=[workspace / "tools"]) as box:
        assert box.call("count_lines", {"path": "text"}).text == "2 text\n"


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)


def test_the_readme_leads_to_every_page():
    readme = (REPOSITORY / "README.md").read_text()
    assert [page.name for page in REPOSITORY.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_each_guarantee_names_a_test_that_exists():
    tests = "".join(path.read_text() for path in REPOSITORY.glob("tests/**/test_*.py"))
    named = re.findall(r"`(test_\w+)`", (REPOSITORY / "docs/security.md").read_text())
    assert len(named) > 10
    assert [name for name in named if f"def {name}(" not in tests] == []


def output_of(script, *arguments):
    command = [sys.executable, f"scripts/{script}", *arguments]
    return subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_reference_is_what_the_docstrings_say():
    assert (REPOSITORY / "docs/reference.md").read_text() == output_of("reference.py")


def test_the_plot_shows_the_figures_of_its_page():
    assert (REPOSITORY / "docs/performance.svg").read_text() == output_of("../benchmarks/plot.py")


def test_the_review_list_gives_true_sizes():
    rows = re.findall(
        r"(?m)^\| ((?:`[\w/.]+`(?:, )?)+) \|.*\| ([\d,]+) \|$", (REPOSITORY / "ARCHITECTURE.md").read_text()
    )
    assert len(rows) > 5
    for paths, size in rows:
        counted = int(output_of("count_lines.py", *(f"sandbox/{path}" for path in re.findall("`(.*?)`", paths))))
        assert counted == pytest.approx(int(size.replace(",", "")), rel=0.1), paths


@pytest.mark.parametrize(
    ("guarantee", "capability"),
    [
        ("Files outside cannot be read", "confines"),
        ("No network and no host socket", "confines"),
        ("A read-only workspace", "confines"),
        ("A network allow-list", "mounts"),
        ("Hidden files are unreadable", "mounts"),
        ("Memory and process limits", "container"),
    ],
)
def test_the_table_of_guarantees_agrees_with_what_backends_declare(guarantee, capability):
    row = re.search(rf"(?m)^\| {guarantee}.*", (REPOSITORY / "docs/security.md").read_text())[0]
    declared = [getattr(MECHANISMS[name], capability) for name in ("process", "landlock", "bubblewrap", "docker")]
    assert [cell.strip() != "no" for cell in row.split("|")[2:6]] == declared


def test_every_setting_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    sections = {SandboxPolicy, *Section.__subclasses__()}
    assert [key for section in sections for key in section.model_fields if key not in manual] == []

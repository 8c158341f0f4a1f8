"""The manual's examples run, and what it points to exists."""

import re
import subprocess
import sys

import pytest

from sandbox import SandboxPolicy
from sandbox._backends import MECHANISMS
from sandbox._policy.sections import Section
from tests.support import REPOSITORY, require

PAGES = [REPOSITORY / "README.md", REPOSITORY / "ARCHITECTURE.md", *sorted(REPOSITORY.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/usage.md", "docs/policy.md"])
def test_python_examples_run(page, workspace):
    require("bubblewrap")
    examples = re.findall(r"(?s)```python\n(.*?)```", (REPOSITORY / page).read_text())
    assert examples
    for example in examples:
        done = subprocess.run([sys.executable, "-c", example], cwd=workspace, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")


def test_links_lead_somewhere():
    links = [(page, target) for page in PAGES for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())]
    assert [(page.name, target) for page, target in links if not (page.parent / target).exists()] == []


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

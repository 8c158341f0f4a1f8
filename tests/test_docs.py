"""The manual's examples run, and what it points to exists."""

import re
import subprocess
import sys

import pytest

from sandbox import SandboxPolicy
from sandbox._policy.sections import Section
from tests.support import REPOSITORY, require

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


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


def test_every_setting_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    sections = {SandboxPolicy, *Section.__subclasses__()}
    assert [key for section in sections for key in section.model_fields if key not in manual] == []

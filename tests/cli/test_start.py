"""What `sandbox run -- COMMAND` loads, and that it behaves as it does when typer reads the command line."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import cli, repository, require

# Each entry costs every run its time. Before you add one, see whether it can be imported where it is used.
OTHERS_PACKAGES = {
    *("anyio", "sniffio", "typing_extensions"),
    *("pydantic", "pydantic_core", "annotated_types", "typing_inspection"),
}
OUR_PACKAGES = {
    *("_api", "_base", "_checkpoints", "_cli", "_commands", "_control", "_engine", "_git", "_guardrails", "_policy"),
    *("_protection", "_protection.exchange", "_programs", "_state", "_supervisor", "_tools", "_trees", "_workspace"),
    *("_backends", "_backends.local", "_backends.docker", "_backends.image", "_backends.kubernetes"),
}
# Of these packages a run needs only a little: what they declare, or a few small modules.
OUR_MODULES = {
    "_backends.docker": set(),
    "_backends.image": set(),
    "_backends.kubernetes": set(),
    "_checkpoints": {"types"},
    "_guardrails": {"redaction", "secrets"},
}
REPORTING_RUN = """
import atexit, json, sys
at_start = set(sys.modules)

def report():
    from pydantic import BaseModel

    def descendants(model):
        for each in model.__subclasses__():
            yield each
            yield from descendants(each)

    loaded = {name: hasattr(sys.modules[name], "__path__") for name in set(sys.modules) - at_start}
    built = [model.__name__ for model in descendants(BaseModel) if model.__pydantic_complete__]
    print(json.dumps({"is_package": loaded, "built": built}))

atexit.register(report)
sys.argv = ["sandbox", "run", "--", "true"]
from sandbox.__main__ import main
main()
"""


@pytest.fixture
def report(workspace):
    require("bubblewrap")
    repository(workspace)
    command = [sys.executable, "-P", "-c", REPORTING_RUN]
    return json.loads(subprocess.check_output(command, cwd=workspace, stdin=subprocess.DEVNULL))


def test_a_plain_run_loads_only_what_is_listed(report):
    is_package = report["is_package"]
    roots = {name.partition(".")[0] for name in is_package if not name.startswith("_sysconfigdata")}
    assert roots - sys.stdlib_module_names - OTHERS_PACKAGES == {"sandbox"}

    ours = {name.removeprefix("sandbox."): is_package[name] for name in is_package if name.startswith("sandbox.")}
    assert {name for name in ours if ours[name]} - OUR_PACKAGES == set()
    for package, allowed in OUR_MODULES.items():
        inside = {name.removeprefix(f"{package}.") for name in ours if name.startswith(f"{package}.")}
        assert inside - allowed == set(), package

    assert report["built"] == []


@pytest.mark.parametrize(
    "words",
    [
        ["echo out; echo err >&2; exit 3"],
        ["printf", "%s|", "", "--", "--help", "-t", " a ", "*", "é", "\udcff"],
        ["--help"],
        [""],
        [],
    ],
)
def test_a_run_without_options_ends_as_one_with_an_option(workspace, words):
    plain = cli("run", "--", *words, cwd=workspace, text=False)
    parsed = cli("run", "--policy", "default", "--", *words, cwd=workspace, text=False)
    assert (plain.returncode, plain.stdout, plain.stderr) == (parsed.returncode, parsed.stdout, parsed.stderr)


@pytest.mark.parametrize(
    ("variable", "value", "complaint"),
    [
        ("SANDBOX_POLICY", "read-only", "read_only"),
        ("SANDBOX_URL", "http://sandbox.test", "needs a token"),
        ("SANDBOX_ID", "absent", "No sandbox"),
    ],
)
def test_a_variable_counts_as_its_option(workspace, variable, value, complaint):
    done = cli("run", "--", "touch ran", cwd=workspace, env={variable: value})
    assert (done.returncode, complaint in done.stderr, os.listdir(workspace)) == (125, True, [])


def test_a_result_that_cannot_be_written_is_a_failure(workspace, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)  # The failure must come only with the last flush.
    with open("/dev/full", "wb") as full:
        command = [sys.executable, "-P", "-m", "sandbox", "run", "--json", "--", "true"]
        done = subprocess.run(command, cwd=workspace, stdin=subprocess.DEVNULL, stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode != 0, b"No space left" in done.stderr) == (True, True)


def test_a_closed_standard_input_is_an_empty_one(workspace):
    command = ["sh", "-c", '"$0" -P -m sandbox run --timeout 20 -- "cat; echo ended" <&-', sys.executable]
    done = subprocess.run(command, cwd=workspace, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "ended\n")

"""The adapters for the frameworks of .ci/rigs/frameworks. Each runs there as a program, with no route out."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox import SandboxPolicy
from tests import support
from tests.server.e2b.isolation import run_isolated
from tests.server.serving import serving

RIG = support.RIGS / "frameworks"
PROGRAMS = Path(__file__).parent / "frameworks"
PYTHON = RIG / "bin/python"
RULES = '[commands]\ndeny = ["git push"]\n'
MACHINE = f'extends = "machine"\ncontainer.image = "{support.DEBIAN}"\n'
POLICIES = {
    "machine": MACHINE,
    "machine-user": MACHINE + 'container.user = "daemon"\n',
    "bubblewrap": 'mechanism = "bubblewrap"\n',
    "remote": f'extends = "hosted"\nbackend = "docker"\ncontainer.image = "{support.DEBIAN}"\n',
}
LONG = [pytest.param(name, marks=pytest.mark.long) for name in ("machine-user", "bubblewrap", "remote")]
_UNUSED_PORT = 9


@pytest.fixture(autouse=True)
def _installed():
    if not (RIG / "installed").exists():
        support.missing("the agents' frameworks (.ci/rigs/frameworks installs them)")


@pytest.fixture(params=["machine", *LONG])
def run(request, tmp_path, workspace, monkeypatch):
    """Runs the rig's Python, with the variables that tell a program where its sandbox is."""
    support.require("bubblewrap" if request.param == "bubblewrap" else "docker")
    monkeypatch.chdir(workspace)
    policy = tmp_path / "policy.toml"
    policy.write_text(f"version = 1\n{POLICIES[request.param]}{RULES}")
    variables = {name: value for name, value in os.environ.items() if name.startswith(("PATH", "DOCKER_", "SANDBOX_"))}
    variables |= {"HOME": str(tmp_path), "PYTHONPATH": str(support.REPOSITORY)}
    variables |= {"PLACE": str(policy), "SANDBOX_TOKEN": "no server's token"}
    if SandboxPolicy.find(str(policy)).container.machine:
        variables["OTHER_USER"] = "nobody"
    port = _UNUSED_PORT

    def run(*arguments, **changes):
        return run_isolated([PYTHON, *arguments], port, variables | changes)

    if request.param != "remote":
        yield run
        return
    (tmp_path / "server").mkdir()
    with serving(tmp_path / "server", f"--policy=own={policy}") as server:
        variables |= {"PLACE": server.url, "SANDBOX_TOKEN": server.token("agents")}
        port = int(server.url.rpartition(":")[2])
        yield run


def _require_done(done):
    assert (done.returncode, done.stdout[-5:]) == (0, "done\n"), done.stdout[-2000:] + done.stderr[-4000:]


def test_an_openai_agent_edits_runs_and_resumes_in_another_process(run):
    _require_done(run(PROGRAMS / "openai_agent.py"))
    _require_done(run(PROGRAMS / "openai_agent.py"))


def test_a_deep_agent_writes_edits_and_runs(run):
    _require_done(run(PROGRAMS / "deep_agent.py"))


def test_mini_swe_agent_solves_a_task(run):
    _require_done(run(PROGRAMS / "mini_agent.py"))


def _langchain_outcomes(run, **changes):
    options = ["-q", "-rA", "--tb=short", "--noconftest", "-c", os.devnull, "-p", "no:cacheprovider"]
    done = run("-m", "pytest", *options, "-o", "asyncio_mode=auto", PROGRAMS / "langchain_suite.py", **changes)
    print(done.stdout.partition("= PASSES =")[0])
    outcomes = {name: outcome for outcome, name in re.findall(r"(?m)^(PASSED|FAILED|ERROR) \S*::(\w+)", done.stdout)}
    assert list(outcomes.values()).count("PASSED") >= 79, done.stderr[-2000:]
    return outcomes


@pytest.mark.long
@pytest.mark.timeout(400)
@pytest.mark.parametrize("run", ["machine"], indirect=True)
def test_langchains_suite_ends_as_on_plain_docker(run):
    assert _langchain_outcomes(run) == _langchain_outcomes(run, PLACE=f"docker:{support.DEBIAN}")


@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_adapters_agree_with_the_frameworks_types():
    adapters = [f"sandbox/adapters/{name}" for name in ("openai_agents", "deepagents.py", "mini_swe_agent.py")]
    options = ["--strict", "--follow-imports=silent", f"--python-executable={PYTHON}", f"--cache-dir={RIG}/mypy"]
    command = [sys.executable, "-m", "mypy", *options, *adapters]
    done = subprocess.run(command, cwd=support.REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

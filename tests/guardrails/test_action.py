"""action.yml, and the example workflow that uses it. Its steps run here as a runner would run them."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from tests import support

EXAMPLE = support.REPOSITORY / "examples" / "ci"
ACTION = yaml.safe_load((support.REPOSITORY / "action.yml").read_text())
WORKFLOW = yaml.safe_load((EXAMPLE / "workflow.yml").read_text())["jobs"]["test"]["steps"]


@pytest.fixture
def runner(project, tmp_path):
    """Runs the action with some inputs. The project is checked out as `code`."""
    (tmp_path / "code").symlink_to(project)
    (temporary := tmp_path / "temporary").mkdir()
    files = {name: str(tmp_path / name) for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}
    common = {**os.environ, **files, "GITHUB_ACTIONS": "true", "RUNNER_TEMP": str(temporary)}
    common["GITHUB_ACTION_PATH"] = str(support.REPOSITORY)

    def use(*, is_installed=True, **inputs):
        if is_installed and not (temporary / "sandbox-action").exists():
            (temporary / "sandbox-action").symlink_to(sys.prefix)
        inputs = {name: each.get("default") for name, each in ACTION["inputs"].items()} | inputs
        for step in ACTION["runs"]["steps"]:
            env = {name: inputs[re.search(r"inputs\.(\w+)", value)[1]] for name, value in step.get("env", {}).items()}
            directory = temporary if "working-directory" in step else tmp_path
            done = subprocess.run(
                ["bash", "-ec", step["run"]],
                cwd=directory,
                env=common | env,
                capture_output=True,
                text=True,
                stdin=subprocess.DEVNULL,
            )
            if done.returncode:
                break
        return done

    return use


def results(tmp_path):
    folder = tmp_path / (tmp_path / "GITHUB_OUTPUT").read_text().splitlines()[-1].removeprefix("results=")
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if not path.is_dir()}


def test_the_example_installs_through_the_allow_list_and_tests_without_a_network(runner, project, server, tmp_path):
    support.require("docker")
    lent = f'PIP_CERT = "{project}/ca.pem"\nPYTHONPATH = "{project}/pip.whl"\nPIP_INDEX_URL'
    install = (EXAMPLE / "install.toml").read_text().replace("packages.example.com", f"localhost:{server.server_port}")
    install = install.replace("python:3.13-slim", support.DEBIAN).replace("PIP_INDEX_URL", lent)
    offline = f"""
import greeting, os, socket, unittest
class Offline(unittest.TestCase):
    def test(self):
        self.assertRaises(ConnectionRefusedError, socket.create_connection, ("127.0.0.1", {server.server_port}))
        self.assertNotIn("https_proxy", os.environ)
"""
    files = {
        "requirements.txt": "greeting\n",
        "test_offline.py": offline,
        **dict.fromkeys(["ci/install.toml", "ci/test.toml"], 'extends = "trusted"'),  # a pull request's
        "../trusted/ci/install.toml": install.replace("~/", f"{tmp_path}/"),
        "../trusted/ci/test.toml": (EXAMPLE / "test.toml").read_text(),
    }
    support.write_files(project, files)
    done = [runner(**step["with"]) for step in WORKFLOW if step.get("uses") == "./sandbox"]
    assert [each.returncode for each in done] == [0, 0], "".join(each.stderr for each in done)
    assert "greeting-1.0" in done[0].stdout and "Ran 1 test" in results(tmp_path)["out/tests.log"]
    assert "Final hash" in support.cli("audit", "verify", tmp_path / "sandbox-audit.jsonl").stdout


def test_results_come_out_without_links_and_denials_reach_the_summary(runner, tmp_path):
    support.require("bubblewrap")
    support.write_files(tmp_path, {"canary": "secret", "policy.toml": 'network = ["allowed.test"]'})
    command = f"mkdir -p out/a; echo one >out/a/b; ln -s {tmp_path}/canary out/c; ln -s {tmp_path} up; mkfifo out/d; "
    command += "curl -s https://other.test; exit 3"
    done = runner(workspace="code", policy="policy.toml", command=command, results="out\n up/canary\n\nout/a/b")
    assert done.returncode == 3 and results(tmp_path) == {"out/a/b": "one\n"}
    assert "other.test:443 was denied" in (tmp_path / "GITHUB_STEP_SUMMARY").read_text()


@pytest.mark.parametrize("policy", ["code/policy.toml", "code/out/policy.toml"])
def test_a_policy_of_the_checkouts_choosing_is_refused(runner, project, tmp_path, policy):
    support.write_files(tmp_path, {"ws/policy.toml": "", "policy.toml": ""})
    (project / "out").symlink_to(tmp_path)
    done = runner(workspace="code", policy=policy, command="touch ran")
    assert done.returncode == 125 and "trusted branch" in done.stderr and not (project / "ran").exists()


@pytest.mark.slow
def test_the_action_installs_itself(runner, project):
    if not os.environ.get("CI"):
        pytest.skip("it downloads the dependencies")
    assert runner(is_installed=False, workspace="code", policy="default", command="touch ran").returncode == 0
    assert (project / "ran").exists()


def test_actionlint_accepts_the_workflows(tmp_path):
    support.require_program("actionlint")
    shutil.copytree(support.REPOSITORY / ".github", tmp_path / ".github")
    shutil.copy(EXAMPLE / "workflow.yml", tmp_path / ".github/workflows")
    support.write_files(tmp_path, {"sandbox/action.yml": (support.REPOSITORY / "action.yml").read_text()})
    support.git(tmp_path, "init", "-q")
    done = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")

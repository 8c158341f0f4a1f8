"""Tasks run through real Harbor. The guide to evals runs the examples with their right solutions, in test_docs.py."""

import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from tests import support
from tests.adapters import harbor_rig

pytestmark = pytest.mark.slow
REWARD = "echo 1 >/logs/verifier/reward.txt"


class Trial(NamedTuple):
    reward: float | None
    error: str
    folder: Path

    def log(self, path):
        return (self.folder / path).read_text()


def harbor(directory, *arguments):
    harbor_rig.require()
    command = [*harbor_rig.NO_ROUTE_OUT, harbor_rig.VENV / "bin/harbor", "run", "--path", "tasks", "--agent", "oracle"]
    command += ["--job-name", "job", "--quiet", "--env", "sandbox.adapters.harbor:SandboxEnvironment", *arguments]
    environment = os.environ | harbor_rig.ENV
    return subprocess.run(command, cwd=directory, env=environment, input="", capture_output=True, text=True)


def run_tasks(directory, *arguments):
    """One job for all, since Harbor is slow to start."""
    done = harbor(directory, *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    trials = {}
    for path in directory.glob("jobs/job/*/result.json"):
        result = json.loads(path.read_text())
        reward = result["verifier_result"] and result["verifier_result"]["rewards"]["reward"]
        error = result["exception_info"]["exception_message"] if result["exception_info"] else ""
        trials[result["task_name"]] = Trial(reward, error, path.parent)
    return trials


def write_task(folder, settings, solution, test=REWARD):
    """`settings` begin in the table [environment]."""
    files = {
        "instruction.md": "Do it.",
        "task.toml": f'[environment]\ndocker_image = "{support.DEBIAN}"\n{settings}',
        "environment/given.txt": "given\n",
        "solution/solve.sh": f"#!/bin/bash\n{solution}\n",
        "tests/test.sh": f"#!/bin/bash\n{test}\n",
    }
    support.write_files(folder, files)


def test_wrong_solutions_fail(tmp_path):
    harbor_rig.copy_examples(tmp_path / "tasks")
    untidy = tmp_path / "tasks/tidy-up/solution/solve.sh"
    untidy.write_text(untidy.read_text().replace("rm /tmp/orders.csv", ""))
    (tmp_path / "tasks/two-services/solution/solve.sh").write_text("#!/bin/bash\n")
    trials = run_tasks(tmp_path)
    assert {name: trial[:2] for name, trial in trials.items()} == {"tidy-up": (0, ""), "two-services": (0, "")}
    assert trials["tidy-up"].log("verifier/test-stdout.txt") == "The orders are still in /tmp.\n"
    assert trials["two-services"].log("verifier/test-stdout.txt") == "There are 7 lamps.\n"


def test_a_task_gets_its_settings_within_the_policy(tmp_path):
    (tmp_path / "evals.toml").write_text(
        'version = 1\nextends = "machine"\nnetwork = ["*.example.test"]\nlimits.memory = "1GiB"'
    )
    # The proxy answers 403 for a host that is refused, and 502 for one that is allowed, since neither exists.
    ask = "for host in a.example.test b.example.test example.com; do curl -so /dev/null -w '%{http_code} ' $host; done"
    memory = "cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null"
    tasks = tmp_path / "tasks"
    write_task(
        tasks / "settings",
        'memory_mb = 256\nworkdir = "/srv/task"\nenv = { COLOUR = "a $b" }',
        f'pwd; cat given.txt; echo "$COLOUR"; {memory}; {ask}; sleep 600 & echo $! >/tmp/pid',
        f"kill -0 $(cat /tmp/pid) && {REWARD}",
    )
    write_task(
        tasks / "phases",
        '[agent]\nnetwork_mode = "allowlist"\nallowed_hosts = ["a.example.test"]\n'
        '[verifier]\nnetwork_mode = "no-network"',
        ask,
        f"{ask}; {REWARD}",
    )
    write_task(tasks / "wider", 'network_mode = "allowlist"\nallowed_hosts = ["example.com"]', "")
    write_task(tasks / "larger", "memory_mb = 2048", "")
    write_task(tasks / "slow", 'network_mode = "no-network"\n[agent]\ntimeout_sec = 1', "sleep 600")
    trials = run_tasks(tmp_path, "--ek", "policy=evals.toml")

    assert trials["settings"][:2] == (1, "")
    assert trials["settings"].log("agent/oracle.txt") == f"/srv/task\ngiven\na $b\n{256 << 20}\n502 502 403 "
    assert trials["phases"].log("agent/oracle.txt") == "502 403 403 "
    assert trials["phases"].log("verifier/test-stdout.txt") == "403 403 403 "
    assert "needs 'example.com', which the policy does not allow" in trials["wider"].error
    assert "limits.memory is 1,024 MiB. Raise that in evals.toml" in trials["larger"].error
    assert "timed out after 1" in trials["slow"].error


@pytest.mark.long
@pytest.mark.parametrize("has_policy", [False, True])
def test_a_build_has_the_network_of_the_users_policy_and_not_the_tasks(tmp_path, monkeypatch, has_policy):
    monkeypatch.setenv("SANDBOX_BUILD_NETWORK", "host")
    write_task(tmp_path / "tasks/built", "", "", f"cat /interfaces; {REWARD}")
    files = {
        "tasks/built/task.toml": '[environment]\nnetwork_mode = "no-network"',
        "tasks/built/environment/Dockerfile": f"FROM {support.DEBIAN}\nRUN ls /sys/class/net >/interfaces\n",
        "evals.toml": 'version = 1\nextends = "machine"\nnetwork = ["example.com"]',
    }
    support.write_files(tmp_path, files)
    trial = run_tasks(tmp_path, *(["--ek", "policy=evals.toml"] if has_policy else []))["built"]
    assert (trial.log("verifier/test-stdout.txt") == "lo\n") == has_policy


def test_a_task_reads_only_the_variables_of_the_host_that_are_listed(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "not for tasks")
    monkeypatch.setenv("LISTED", "for tasks")
    offline = 'network_mode = "no-network"\n'
    reading = {
        "environment": 'env = { X = "${PRIVATE}" }',
        "verifier": '[verifier.env]\nX = "${PRIVATE:-none}"',
        "solution": '[solution.env]\nX = "${PRIVATE}"',
        "header": '[[environment.mcp_servers]]\nname = "a"\nurl = "http://a.test/"\nheaders.X = "is ${PRIVATE}"',
    }
    for name, settings in reading.items():
        write_task(tmp_path / "tasks" / name, offline + settings, "env", f"env; {REWARD}")
    listed = '[verifier.env]\nX = "${LISTED}"\nY = "${SET_NOWHERE:-its default}"'
    write_task(tmp_path / "tasks/listed", offline + listed, "", f'echo "$X, $Y, $PRIVATE"; {REWARD}')
    trials = run_tasks(tmp_path, "--yes", "--ek", "allow_env=OTHER,LISTED")

    for name in reading:
        assert "add --ek allow_env=PRIVATE." in trials[name].error, name
    assert not [path for path in tmp_path.rglob("*.*") if path.is_file() and b"has not started" in path.read_bytes()]
    assert trials["listed"].log("verifier/test-stdout.txt") == "for tasks, its default, \n"
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"not for tasks" in path.read_bytes()]


@pytest.mark.long
def test_a_policy_that_is_no_machine_is_refused_before_any_trial(tmp_path):
    write_task(tmp_path / "tasks/any", "", "")
    done = harbor(tmp_path, "--ek", "policy=ci")
    assert done.returncode != 0
    assert 'Add extends = "machine"' in done.stderr
    assert "Traceback" not in done.stdout + done.stderr


@pytest.mark.long
def test_evidence_comes_from_another_service_once_the_agent_is_stopped(tmp_path):
    settings = """
        cpus = 1
        memory_mb = 256
        storage_mb = 1024
        network_mode = "no-network"
        env = { WORD = "seen" }
        [verifier]
        environment_mode = "separate"
        [[verifier.collect]]
        service = "witness"
        command = "rm /shared/beat && sleep 1 && echo $WORD $(ls /shared) >/evidence"
        [[artifacts]]
        service = "witness"
        source = "/evidence"
    """
    services = {
        "main": {"volumes": ["shared:/shared"], "deploy": {"resources": {"limits": {"memory": "${MEMORY}"}}}},
        "witness": {
            "image": support.BUSYBOX,
            "command": "sleep 600",
            "environment": ["WORD=${WORD}"],
            "volumes": ["shared:/shared"],
        },
    }
    task = tmp_path / "tasks/witnessed"
    write_task(task, settings, "touch /shared/beat /shared/work; while sleep 0.1; do touch /shared/beat; done &")
    support.write_files(
        task,
        {
            "environment/docker-compose.yaml": json.dumps({"services": services, "volumes": {"shared": {}}}),
            "tests/Dockerfile": f"FROM {support.DEBIAN}\nCOPY test.sh /tests/\n",
            "tests/test.sh": f"#!/bin/bash\ncat /evidence; {REWARD}\n",
        },
    )
    trial = run_tasks(tmp_path)["witnessed"]
    assert trial[:2] == (1, "")
    assert trial.log("verifier/test-stdout.txt") == "seen work\n"

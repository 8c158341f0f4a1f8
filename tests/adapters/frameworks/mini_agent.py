"""A scripted mini-swe-agent, with its own default configuration."""

import json
import os

import yaml
from minisweagent import package_dir
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments import get_environment
from minisweagent.models.test_models import DeterministicModel, make_output

from sandbox import PolicyError

PLACE = os.environ["PLACE"]
config = yaml.safe_load((package_dir / "config/default.yaml").read_text())
settings = config["environment"] | {"url" if PLACE.startswith("http") else "policy": PLACE}
if os.environ.get("OTHER_USER"):
    settings["cwd"] = "/tmp"  # A machine starts in "/", which only root can write.
settings["environment_class"] = "sandbox.adapters.mini_swe_agent.WorkspaceSandboxEnvironment"
environment = get_environment(settings)

commands = [
    "echo 'print(6 + 7)' >sum.py; test $(python3 sum.py) = 42 || { echo wrong with $PAGER >&2; exit 3; }",
    "git push",
    "sed -i 's/+/*/' sum.py",
    "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && python3 sum.py",
]
model = DeterministicModel(outputs=[make_output("", [{"command": each}], cost=0) for each in commands])
agent = DefaultAgent(model, environment, **config["agent"])
assert agent.run("Make sum.py print 42.") == {"exit_status": "Submitted", "submission": "42\n"}, agent.messages
trajectory = json.dumps(agent.serialize())
assert "wrong with cat" in trajectory and ">3</returncode>" in trajectory and ">126</returncode>" in trajectory
assert os.environ["SANDBOX_TOKEN"] not in trajectory

late = environment.execute({"command": "echo begun; sleep 100"}, timeout=3)
assert (late["output"], late["returncode"]) == ("begun\n", -1), late
environment.cleanup()
try:
    get_environment(settings | {"polcy": "untrusted"})
except PolicyError as error:
    assert "environment.polcy" in str(error)
    print("done")

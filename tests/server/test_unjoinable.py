"""A tenant's sandbox is not reached by `--id` alone."""

import json

from tests.server.serving import create, serving
from tests.support import cli


def test_a_tenants_sandbox_is_listed_and_cannot_be_joined(tmp_path):
    with serving(tmp_path, "--allow-uncontained", "--policy=trusted") as server, server.client("tenant") as client:
        assert client.post(f"{create(client)}/run", json={"command": "true"}).json()["exit_code"] == 0
        (state,) = [each.parent for each in tmp_path.rglob("running")]
        env = {"SANDBOX_STATE_DIR": str(state)}
        (listed,) = [each for each in json.loads(cli("ps", "--json", env=env).stdout) if each["kind"] == "sandbox"]
        refused = cli("run", "--id", listed["id"], "--", "true", env=env)
        assert (refused.returncode, "lets nobody join" in refused.stderr) == (125, True)
        assert not list(state.glob("running/*/control"))

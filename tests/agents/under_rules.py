"""Claude Code runs some commands under a policy with command rules. Prints what happened."""

import json
import subprocess
import sys

from drive import start_model


def main(workspace, policy, *commands):
    server, environment = start_model("claude", workspace)  # It refuses to run where there is a route out.
    server.steps_after = lambda count: [("Bash", {"command": command}) for command in commands[count:]]
    words = ["claude", "--dangerously-skip-permissions", "-p", "Publish the work."]
    command = [sys.executable, "-P", "-m", "sandbox", "run", "--policy", policy, "--timeout", "150", "--", *words]
    done = subprocess.run(
        command, cwd=workspace, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    print(json.dumps({"code": done.returncode, "stderr": done.stderr, "results": server.results}))


if __name__ == "__main__":
    main(*sys.argv[1:])
